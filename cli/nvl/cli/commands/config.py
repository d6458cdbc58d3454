"""`nvlctl config check`: validate a config file or a job file."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from nvl.agent.config import AgentConfig
from nvl.cli.arguments import examples
from nvl.cli.commands.job_file import JobFile
from nvl.cli.render.output import Format, Output, emit, line
from nvl.common.client import ClientConfig
from nvl.common.config import load_config, read_table
from nvl.common.sections import Section, canonical_key
from nvl.controller.config.controller import ControllerConfig
from nvl.controller.config.worker import WorkerConfig

app = typer.Typer()


class Kind(StrEnum):
    CLIENT = "client"
    AGENT = "agent"
    CONTROLLER = "controller"
    TELEMETRY = "telemetry"
    JOB = "job"


MODELS: dict[Kind, type[Section]] = {
    Kind.CLIENT: ClientConfig,
    Kind.AGENT: AgentConfig,
    Kind.CONTROLLER: ControllerConfig,
    Kind.TELEMETRY: WorkerConfig,
    Kind.JOB: JobFile,
}


def kind_of(path: Path) -> Kind:
    """The kind that knows most of the file's keys. The file's name breaks a tie."""
    keys = {*map(canonical_key, read_table(path))}
    return max(
        MODELS, key=lambda k: (len(keys & MODELS[k].model_fields.keys()), k in path.name.lower())
    )


@app.command(epilog=examples("nvlctl config check /etc/nvlctl/controller.toml"))
def check(
    file: Annotated[Path, typer.Argument(metavar="FILE")],
    kind: Annotated[
        Kind | None,
        typer.Option(case_sensitive=False, help="The kind of file. By default its keys decide."),
    ] = None,
    output: Output = Format.TABLE,
) -> None:
    """Check a config file or a job file, and the files that it names."""
    kind = kind or kind_of(file)
    if isinstance(loaded := load_config(file, MODELS[kind]), JobFile):
        loaded.check(file)
    emit(output, {"file": str(file), "kind": kind}, lambda _: line(f"{file}: a valid {kind} file"))
