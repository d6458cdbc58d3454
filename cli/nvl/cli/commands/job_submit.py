"""`nvlctl job submit`: its flags, and the job file that has the same flags as keys."""

import dataclasses
import os
import shlex
import uuid
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

import typer
from pydantic import BeforeValidator

from nvl.cli import durations, sizes
from nvl.cli.arguments import (
    DryRun,
    connect,
    duration,
    is_utf8,
)
from nvl.cli.commands import inherited, job_checks, job_flags
from nvl.cli.render import job_views
from nvl.cli.render.output import Format, emit, note, plain
from nvl.client import Client, own_umask
from nvl.common import output_files
from nvl.common.config import AnyCase, ConfigPath, Section, load_config
from nvl.common.errors import BadInput
from nvl.common.hostlist import expand
from nvl.options import messages
from nvl.options.spec import BadOption, JobSpec, Recovery, check_spec
from nvl.proto.v1 import operator_pb2 as pb


def _as_text(value: Any) -> Any:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        raise ValueError("put it in quotes, since as a number 3.10 would become 3.1")
    return str(value) if isinstance(value, int) else value


def _duration(value: Any) -> Any:
    try:
        durations.seconds(text := str(value))
    except typer.BadParameter as error:
        raise ValueError(str(error)) from None
    return text


def _hostlists(value: Any) -> Any:
    try:
        return _names(map(str, value if isinstance(value, list) else [value]))
    except BadInput as error:
        raise ValueError(str(error)) from None


def _names(hostlists: Iterable[str] | None) -> tuple[str, ...]:
    """An empty one is refused, since an unset variable must not come to mean the whole cluster."""
    return tuple(dict.fromkeys(name for each in hostlists or () for name in expand(each)))


Text = Annotated[str, BeforeValidator(_as_text)]
# Going through text refuses true as a number, and accepts "32".
Whole = Annotated[int, BeforeValidator(str)]
Hostlist = Annotated[tuple[str, ...], BeforeValidator(_hostlists)]
Words = BeforeValidator(lambda value: shlex.split(value) if isinstance(value, str) else value)


class JobFile(Section):
    """The keys of a job file. Each is named after its flag."""

    command: Annotated[list[Text], Words] | None = None
    name: Text | None = None
    nodes: Whole | None = None
    slice: Whole | None = None
    spares: Whole | None = None
    rack: Hostlist | None = None
    nodelist: Hostlist | None = None
    exclude: Hostlist | None = None
    priority: Whole | None = None
    restartable: bool | None = None
    preemptible: bool | None = None
    time: Annotated[str, BeforeValidator(_duration)] | None = None
    signal: str | None = None
    recovery: Annotated[Recovery, AnyCase] | None = None
    warm_spares: bool | None = None
    degradable: bool | None = None
    tensor_parallel: Whole | None = None
    retries: Whole | None = None
    chdir: ConfigPath | None = None
    image: str | None = None
    output: str | None = None
    env: dict[str, Text] = {}  # noqa: RUF012 (pydantic copies it)

    def check(self, path: Path) -> None:
        """Raise what `job submit` would refuse, whatever flags supplied the missing keys."""
        given = _by_parameter(self.model_dump(exclude_none=True, exclude={"chdir", "env"}))
        if self.time is not None:
            given["time_limit_seconds"] = durations.seconds(self.time)
        # A missing key gets the value that suits the others best, not the flag's default.
        lenient = JobSpec(
            name="job",
            user="",
            nodes=self.slice or 1,
            command=("true",),
            environment=self.env,
            recovery=Recovery.IN_PLACE,
            degradable=True,
        )
        try:
            check_spec(dataclasses.replace(lenient, **given))
        except BadOption as error:
            raise BadInput(f"{path}: {error}") from None


#: The keys whose parameter of `submit`, and field of `JobSpec`, has another name.
_RENAMED_KEYS = {
    "slice": "slice_size",
    "rack": "racks",
    "time": "time_limit_seconds",
    "signal": "warning_signal",
    "output": "output_pattern",
}


def _by_parameter(by_key: dict[str, Any]) -> dict[str, Any]:
    return {_RENAMED_KEYS.get(key, key): value for key, value in by_key.items()}


def _use_as_defaults(context: typer.Context, path: Path | None) -> None:
    """Flags override the job file. Its `env` goes in `context.meta`, since flags add to that."""
    if path is not None:
        given = load_config(path, JobFile).model_dump(exclude_none=True, mode="json")
        context.meta["env"] = given.pop("env")
        context.default_map = _by_parameter(given)


def submit(
    context: typer.Context,
    command: job_flags.Command,
    name: Annotated[str, typer.Option(help="The job's name. No other unfinished job may have it.")],
    nodes: Annotated[int, typer.Option(help="How many nodes to use. Each runs the command once.")],
    slice_size: job_flags.SliceSize = None,
    spares: Annotated[
        int | None,
        typer.Option(
            help="Spare nodes for each slice. Default: 2 for slices of 16 or more, or else 0.",
        ),
    ] = None,
    racks: Annotated[
        list[str] | None,
        typer.Option("--rack", metavar="RACKS", help="Use only these racks, such as r[001-002]."),
    ] = None,
    nodelist: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NODES",
            help="Use only these nodes. An operator's job runs on them even if they are drained.",
        ),
    ] = None,
    exclude: Annotated[
        list[str] | None, typer.Option(metavar="NODES", help="Use none of these nodes.")
    ] = None,
    priority: Annotated[int, typer.Option(help="Jobs with a higher priority start first.")] = 0,
    restartable: Annotated[
        bool,
        typer.Option(
            "--restartable",
            help="Let nvlctl stop the job and start it elsewhere, to make room for another.",
        ),
    ] = False,
    preemptible: Annotated[
        bool,
        typer.Option(
            "--preemptible",
            help="Let the job borrow idle nodes, and be preempted when they are needed. "
            "Implies --restartable.",
        ),
    ] = False,
    time_limit_seconds: Annotated[
        float | None, duration("--time", "End the job after it has run this long.")
    ] = None,
    warning_signal: job_flags.WarningSignal = "",
    recovery: job_flags.RecoveryKind = Recovery.RESTART,
    warm_spares: job_flags.WarmSpares = False,
    degradable: job_flags.Degradable = False,
    tensor_parallel: job_flags.TensorParallel = None,
    retries: job_flags.Retries = 0,
    memory_bytes: Annotated[
        int | None,
        typer.Option(
            "--memory",
            metavar="SIZE",
            parser=sizes.size,
            help=f"The most memory to use on each node. {sizes.HELP}",
        ),
    ] = None,
    chdir: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="The job's working directory. Default: the current one."),
    ] = None,
    env: Annotated[
        list[str] | None,
        typer.Option(
            metavar="KEY=VALUE",
            help="Set a variable. The job also inherits your environment. May be repeated.",
        ),
    ] = None,
    image: Annotated[str, typer.Option(help="Run the command in this container image.")] = "",
    output_pattern: Annotated[
        str,
        typer.Option(
            "--output",
            metavar="PATTERN",
            help="Append output to this file: %x name, %j id, %u user, %N node, %t rank, "
            f"%g generation. Default: {output_files.DEFAULT_PATTERN}; /dev/null for none.",
        ),
    ] = "",
    file: Annotated[
        Path | None,
        typer.Option(
            "--file",
            "-f",
            is_eager=True,
            callback=_use_as_defaults,
            help="A TOML job file. Its keys are these flags and `command`. Flags override it.",
        ),
    ] = None,
    wait: Annotated[
        bool,
        typer.Option(
            "--wait",
            help="Wait for the job to end. Exit with 0 if it succeeded, or else 1.",
        ),
    ] = False,
    dry_run: DryRun = False,
    output: Annotated[
        Format, typer.Option("-o", case_sensitive=False, help="How to print the result.")
    ] = Format.TABLE,
) -> None:
    """Submit a job. Its command runs as you, once on each of its nodes."""
    if output_pattern.lower() in [*Format]:
        # `--output json` picks the format, as on every other command. ./json names a file.
        output, output_pattern = Format(output_pattern.lower()), ""
    # No shell expands ~ in a quoted pattern or a job file, and nobody wants a folder called ~.
    output_pattern = os.path.expanduser(output_pattern)
    if not is_utf8(output_pattern):
        raise BadInput("the output file's name is not valid UTF-8; choose another with --output")
    additions = [f"{key}={value}" for key, value in context.meta.get("env", {}).items()]
    directory = inherited.directory_of(chdir)
    spec = JobSpec(
        name=name,
        user="",
        nodes=nodes,
        command=tuple(command),
        slice_size=slice_size,
        spares=spares,
        priority=priority,
        restartable=restartable,
        preemptible=preemptible,
        retries=retries,
        directory=directory,
        environment=inherited.environment_with(additions + (env or [])) | {"PWD": directory},
        time_limit_seconds=time_limit_seconds,
        warning_signal=warning_signal,
        recovery=recovery,
        degradable=degradable,
        tensor_parallel=tensor_parallel,
        warm_spares=warm_spares,
        image=image,
        output_pattern=output_pattern,
        umask=own_umask(),
        memory_bytes=memory_bytes,
        racks=_names(racks),
        nodelist=_names(nodelist),
        exclude=_names(filter(None, exclude or ())),
    )
    try:
        check_spec(spec)
    except BadOption as error:
        raise BadInput(str(error)) from None
    request = messages.to_request(spec, uuid.uuid4().hex)
    job_checks.print_warnings(spec)
    with connect() as client:
        if dry_run:
            preview = plain(client.operator.PreviewSubmit(request))
            emit(output, preview["job"] | {"events": preview["events"]}, job_views.preview)
            return
        job = client.operator.SubmitJob(request)
        if wait:
            job = _wait(client, job)
    failed = wait and job.state != pb.JOB_STATE_SUCCEEDED
    emit(output, plain(job), job_views.in_full if failed else job_views.in_brief)
    if failed:
        raise typer.Exit(1)


def _wait(client: Client, submitted: pb.Job) -> pb.Job:
    for job in client.watch(submitted.id):
        if not job.HasField("finished_at"):
            note(job_views.sentence(plain(job)))
    return job
