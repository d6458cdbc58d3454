"""`nvlctl check`: test idle nodes with the site's checks, or with a command."""

import contextlib
import signal
import sys
import time
from enum import StrEnum, auto
from pathlib import Path
from typing import Annotated

import typer

from nvl.cli.arguments import Nodes, connect, duration, examples
from nvl.cli.commands import inherited
from nvl.cli.render import check_views
from nvl.cli.render.output import Format, Output, emit, note, plain
from nvl.client import POLL_SECONDS, Client, own_umask
from nvl.common.errors import BadInput, NvlError
from nvl.common.hostlist import expand
from nvl.proto.v1 import checks_pb2 as pb
from nvl.proto.v1.checks_pb2_grpc import ChecksStub

app = typer.Typer()


class Scope(StrEnum):
    NODE = auto()
    PAIR = auto()
    RACK = auto()


@app.command(
    epilog=examples(
        "nvlctl check run r001-n[01-18]",
        "nvlctl check run r001-n[01-18] --check nccl",
        "nvlctl check run r001-n[01-18] --scope pair -- torchrun all_reduce.py",
    )
)
def run(
    nodes: Nodes,
    command: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[-- COMMAND...]",
            help="A command to run as you. It passes if it exits with 0. If its rank 0 prints a "
            "number last, higher is better.",
        ),
    ] = None,
    check: Annotated[
        str, typer.Option(metavar="NAME", help="The check to run. Default: each of the site's.")
    ] = "",
    scope: Annotated[
        Scope | None,
        typer.Option(case_sensitive=False, help="What one trial runs on. For a command: node."),
    ] = None,
    time_limit: Annotated[
        float | None, duration("--time", "How long one trial may take. For a command: 10m.")
    ] = None,
    tolerance: Annotated[
        float | None,
        typer.Option(
            metavar="SHARE", help="How far a number may be below its peers'. For a command: 0.1."
        ),
    ] = None,
    chdir: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="The command's directory. Default: the current one."),
    ] = None,
    output: Output = Format.TABLE,
) -> None:
    """Test nodes, and wait for the result. Exit with 1 unless every node has passed."""
    if check and command:
        raise BadInput("give either --check or a command")
    if chdir and not command:
        raise BadInput("--chdir is only for a command; give one after --")
    request = pb.StartCheckRequest(
        nodes=expand(nodes), scope=scope or "", timeout_seconds=time_limit, tolerance=tolerance
    )
    if command:
        request.directory, request.umask = inherited.directory_of(chdir), own_umask()
        request.command.extend(command)
        request.environment.update(inherited.environment_with([]) | {"PWD": request.directory})
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    with connect() as client:
        runs = []
        for name in [check] if check or command else _configured(client):
            request.check = name
            runs.append(plain(_run_to_end(client, request)))
    report = check_views.together(runs)
    emit(output, report, check_views.report)
    if report["suspects"] or report["problems"] or report["untested"]:
        raise typer.Exit(1)


def _configured(client: Client) -> list[str]:
    checks = ChecksStub(client.channel).ListChecks(pb.ListChecksRequest()).checks
    if names := [check.name for check in checks if check.configured]:
        return names
    raise BadInput(
        "the controller's config defines no check; give a command after --, or --check with one "
        f"of {', '.join(check.name for check in checks)}"
    )


def _run_to_end(client: Client, request: pb.StartCheckRequest) -> pb.CheckRun:
    checks = ChecksStub(client.channel)
    run, told = checks.StartCheck(request), 0
    asked = pb.CheckRunRequest(id=run.id)
    try:
        while not run.finished:
            if run.rounds != told:
                note(f"{run.check}: round {(told := run.rounds)}")
            time.sleep(POLL_SECONDS)
            run = client.patiently(checks.GetCheckRun, asked)
    except (KeyboardInterrupt, SystemExit):
        with contextlib.suppress(NvlError):
            checks.StopCheck(asked)
            note(f"{run.check}: stopped, with no verdict")
        raise
    return run


@app.command("list", epilog=examples("nvlctl check list"))
def list_checks(output: Output = Format.TABLE) -> None:
    """List the site's checks, and the others that come with nvlctl."""
    with connect() as client:
        checks = ChecksStub(client.channel).ListChecks(pb.ListChecksRequest()).checks
    emit(output, [*map(plain, checks)], check_views.listing)
