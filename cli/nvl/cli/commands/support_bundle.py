"""`nvlctl support-bundle`: gather evidence for someone else to read, with secrets removed."""

import functools
import io
import json
import platform
import re
import subprocess
import sys
import tarfile
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from nvl.cli.arguments import connect, examples
from nvl.cli.commands import doctor_checks
from nvl.cli.commands.config import MODELS, Kind
from nvl.cli.commands.doctor import AgentFile, ControllerFile
from nvl.cli.files import outputs
from nvl.cli.render.output import Data, Format, Output, count, emit, line, note, plain
from nvl.client import Client
from nvl.common.config import NOT_TOML, load_config, read_table
from nvl.common.errors import BadInput, NvlError
from nvl.common.files import replace_file
from nvl.common.sections import canonical_key
from nvl.common.service import release
from nvl.proto.v1 import fabric_pb2
from nvl.proto.v1 import operator_pb2 as pb
from nvl.proto.v1.fabric_pb2_grpc import FabricStub

app = typer.Typer()

_REMOVED = "(removed)"
_MOST_IN_FULL = 50
_LOG_LINES = 5000
#: Keys whose values are what users and sites run, or what that printed, or look like a credential.
_PRIVATE = re.compile(
    r".*(command|wrapper|password|secret|token|credentials?)|image|last_lines|output_pattern"
    r"|username|env"
)
_URL = re.compile(r"\b([a-z][a-z0-9+]*://)(?:[^\s/]*@)?([^\s/?#\"']*)[^\s\"']*", re.IGNORECASE)
_HOST = re.compile(r"\s*([a-z]+://)(?:.*@)?([^/?#]*).*", re.IGNORECASE | re.DOTALL)

_Source = Callable[[], Any]


@app.command("support-bundle", epilog=examples("nvlctl support-bundle evidence.tar.gz"))
def support_bundle(
    file: Annotated[
        Path | None,
        typer.Argument(
            metavar="[FILE]", help="The archive to write. Default: nvlctl-support-TIME.tar.gz."
        ),
    ] = None,
    agent_config: AgentFile = None,
    controller_config: ControllerFile = None,
    output: Output = Format.TABLE,
) -> None:
    """Gather the cluster's state, and this machine's configs and logs, without secrets."""
    name = time.strftime("nvlctl-support-%Y%m%dT%H%M%SZ", time.gmtime())
    file = file or Path(f"{name}.tar.gz")
    outputs.check_replaceable(file, outputs.BUNDLE)
    configs = doctor_checks.config_files(agent_config, controller_config)
    found: dict[str, Any] = {}
    missing = {}
    for part, source in _sources(configs):
        try:
            found[part] = source()
        except (NvlError, OSError, ValueError, subprocess.SubprocessError) as error:
            missing[part] = str(error)
    found["about"] = {"nvlctl": release(), "system": platform.platform(), "missing": missing}
    # An error about a config quotes the wrong value, which may be a secret in the wrong place.
    files = "|".join([r"\.toml", *(re.escape(str(path)) for path in configs.values())])
    config_error = re.compile(rf"((?:{files}): (?:[\w.-]+: |{re.escape(NOT_TOML)})?).*", re.DOTALL)
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as archive:
        for part, content in found.items():
            data = json.dumps(
                without_secrets(content, config_error), indent=1, default=str
            ).encode()
            entry = tarfile.TarInfo(f"{name}/{part}.json")
            entry.size, entry.mtime = len(data), int(time.time())
            archive.addfile(entry, io.BytesIO(data))
    replace_file(file, packed.getvalue())
    for part, cause in missing.items():
        note(f"The bundle has no {part}: {cause}")
    made = {"file": str(file), "parts": [*found], "missing": missing}
    emit(output, made, lambda _: line(f"Wrote {count(len(found), 'part')} to {file}."))


def without_secrets(content: Any, config_error: re.Pattern[str]) -> Any:
    """A URL keeps only its host, since a login, a path or a query can each be a secret."""
    if isinstance(content, dict):
        return {
            key: _REMOVED if value and _is_private(key) else without_secrets(value, config_error)
            for key, value in content.items()
        }
    if isinstance(content, list | tuple):
        return [without_secrets(item, config_error) for item in content]
    if not isinstance(content, str):
        return content
    if whole := _HOST.fullmatch(content):
        return whole[1] + whole[2]
    return _URL.sub(r"\1\2", config_error.sub(rf"\1{_REMOVED}", content))


def _config(kind: Kind, path: Path) -> Any:
    """In one that is not valid, a key says nothing of what its text is, so all text goes."""

    def shape(content: Any) -> Any:
        if isinstance(content, dict):
            return {key: shape(value) for key, value in content.items()}
        if isinstance(content, list):
            return [*map(shape, content)]
        return _REMOVED if isinstance(content, str) else content

    table = read_table(path)
    try:
        load_config(path, MODELS[kind])
    except BadInput:
        return shape(table)
    return table


def _is_private(key: str) -> bool:
    return bool(_PRIVATE.fullmatch(canonical_key(key)))


def _sources(configs: Mapping[Kind, Path]) -> Iterator[tuple[str, _Source]]:
    yield "doctor", lambda: [result._asdict() for result in doctor_checks.examine(configs)]
    for kind, path in configs.items():
        yield f"{kind}-config", functools.partial(_config, kind, path)
        if kind is not Kind.CLIENT:
            yield f"{kind}-log", functools.partial(_journal, f"--unit=nvl-{kind}")
    if Kind.AGENT in configs:
        yield "kernel-log", functools.partial(_journal, "--dmesg", "--grep=NVRM|nvidia|mlx5")
        probe = [sys.executable, "-m", "nvl.agent.main", "probe", "-o", "json"]
        yield "probe", lambda: json.loads(_output_of(*probe))
    if Kind.CLIENT in configs:
        yield "cluster", _cluster


def _output_of(*command: str) -> str:
    done = subprocess.run(command, capture_output=True, timeout=60, check=True)
    return done.stdout.decode(errors="replace")


def _journal(*flags: str) -> list[object]:
    """Our own lines are JSON, and are taken apart so that their fields can be removed."""

    def entry(text: str) -> object:
        try:
            return json.loads(text[text.index("{") :])
        except ValueError:
            return text

    text = _output_of("journalctl", "--output=short-iso", f"--lines={_LOG_LINES}", *flags)
    return [*map(entry, text.splitlines())]


def _cluster() -> Data:
    with connect() as client:
        api = client.operator
        fabric = FabricStub(client.channel).GetFabricStatus(fabric_pb2.GetFabricStatusRequest())
        return {
            "status": plain(client.status()),
            "topology": plain(client.topology()),
            "inventory": plain(client.inventory()),
            "agents": plain(api.ListAgents(pb.ListAgentsRequest()))["agents"],
            "jobs": [*map(plain, client.jobs(brief=True))],
            "alerts": [*map(plain, client.alerts())],
            "events": [*map(plain, client.events())],
            "fabric": plain(fabric),
            **_in_full(client),
        }


def _in_full(client: Client) -> Data:
    api = client.operator
    incidents = client.incidents()[-_MOST_IN_FULL:]
    unhealthy = [node for node in client.nodes() if node.health != pb.HEALTH_HEALTHY][
        :_MOST_IN_FULL
    ]
    return {
        "incidents": [
            plain(api.GetIncident(pb.GetIncidentRequest(name=str(each.number))))
            for each in incidents
        ],
        "unwell_nodes": [plain(api.GetNode(pb.GetNodeRequest(name=n.name))) for n in unhealthy],
    }
