"""The arguments, help layout and connection that all commands share."""

import time
from typing import Annotated, Any

import typer

from nvl.cli import durations, times
from nvl.cli.render.output import note
from nvl.client import Client
from nvl.common.tls import silence_grpc
from nvl.options.spec import MAX_SECONDS

Nodes = Annotated[
    str, typer.Argument(metavar="NODES", help="A Slurm hostlist, such as r001-n[01-04,07].")
]

OnlyRacks = Annotated[
    list[str] | None,
    typer.Option("--rack", metavar="RACK", help="Only this rack. You can repeat this flag."),
]

DryRun = Annotated[
    bool, typer.Option("--dry-run", help="Print what would happen, and change nothing.")
]


def duration(flag: str, summary: str) -> Any:
    """An option whose value is in seconds."""
    return typer.Option(
        flag, metavar="TIME", parser=durations.seconds, help=f"{summary} {durations.HELP}"
    )


def start_time(summary: str) -> Any:
    """The option --at, whose value is in Unix seconds."""
    return typer.Option("--at", metavar="TIME", parser=_to_come, help=f"{summary} {times.HELP}")


def _to_come(text: str) -> float:
    """A time that has passed is more likely a mistake, in its date or zone, than a wish for now."""
    ahead = (at := times.future(text)) - time.time()
    if not -60 <= ahead <= MAX_SECONDS:
        when = "has passed" if ahead < 0 else "is over a year away"
        raise typer.BadParameter(f"{text[:80]!r} {when}")
    return at


def group(summary: str, *, completion: bool = False) -> typer.Typer:
    # Plain help: markup would eat the brackets of a hostlist.
    return typer.Typer(
        help=summary,
        no_args_is_help=True,
        add_completion=completion,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )


def examples(*lines: str) -> str:
    """A help epilog. The backspace keeps its lines from being filled."""
    return "\b\nExamples:\n" + "\n".join(f"  {line}" for line in lines)


def is_utf8(text: str) -> bool:
    """Python passes on an argument's undecodable bytes as lone surrogates."""
    return text.encode(errors="ignore").decode() == text


def connect() -> Client:
    silence_grpc()
    return Client(on_outage=lambda error: note(f"Trying again for up to 5 minutes: {error}"))
