"""The flags `--since` and `--until`, by which commands ask the history."""

import time
from datetime import UTC, datetime
from typing import Annotated

import typer

from nvl.cli import times
from nvl.cli.render.output import note
from nvl.common.errors import BadInput

SINCE = typer.Option(
    "--since", metavar="TIME", parser=times.past, help=f"The start of the period. {times.HELP}"
)
Since = Annotated[float | None, SINCE]
Until = Annotated[
    float | None,
    typer.Option(
        "--until", metavar="TIME", parser=times.past, help="The end of the period. Default: now."
    ),
]


def check(since: float | None, until: float | None) -> None:
    if since is not None and since > time.time():
        raise BadInput("--since is in the future")
    if since is not None and until is not None and until <= since:
        raise BadInput("--until must come after --since; a length such as 2h means that long ago")


def note_gap(complete_since: float) -> None:
    start = datetime.fromtimestamp(complete_since, UTC)
    note(
        f"The history is complete only since {start:%Y-%m-%d %H:%M:%S}Z, so anything that ended "
        "before then may be missing."
    )
