"""The arguments, help layout and connection that all commands share."""

from typing import Annotated, Any

import typer

from nvl.cli import durations
from nvl.cli.render.output import note
from nvl.client import Client
from nvl.common.tls import silence_grpc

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


def number(summary: str, least: float, most: float, metavar: str = "X") -> Any:
    """An option whose value is a float. typer's own range lets NaN through."""

    def check(value: float | None) -> float | None:
        if value is not None and not least <= value <= most:
            raise typer.BadParameter(f"must be from {least:,.10g} to {most:,.10g}, not {value:g}")
        return value

    return typer.Option(callback=check, metavar=metavar, help=summary)


def examples(*lines: str) -> str:
    """A help epilog. The backspace keeps its lines from being filled."""
    return "\b\nExamples:\n" + "\n".join(f"  {line}" for line in lines)


def connect() -> Client:
    silence_grpc()
    return Client(on_outage=lambda error: note(f"Trying again for up to 5 minutes: {error}"))
