"""Reading moments in time: a date, or how far the moment is from now."""

import time
from datetime import datetime
from typing import Any

import typer

from nvl.cli import durations
from nvl.options.spec import MAX_SECONDS

HELP = (
    "Write it like 2026-03-01, 2026-03-01T14:30 or 2026-03-01T14:30Z, or as a length of time "
    "from now, like 2h or 30d. A time without a zone is local."
)


def start_time(summary: str) -> Any:
    """The option --at, whose value is in Unix seconds."""
    return typer.Option("--at", metavar="TIME", parser=_to_come, help=f"{summary} {HELP}")


def _to_come(text: str) -> float:
    """A time that has passed is more likely a mistake, in its date or zone, than a wish for now."""
    ahead = (at := future(text)) - time.time()
    if not -60 <= ahead <= MAX_SECONDS:
        when = "has passed" if ahead < 0 else "is over a year away"
        raise typer.BadParameter(f"{text[:80]!r} {when}")
    return at


def past(text: str) -> float:
    """Unix seconds. A length of time means that long ago."""
    return _moment(text, -1)


def future(text: str) -> float:
    """Unix seconds. A length of time means that long from now."""
    return _moment(text, 1)


def _moment(text: str, direction: int) -> float:
    written = text.strip().upper()
    if written == "NOW":
        return time.time()
    try:
        return datetime.fromisoformat(written).timestamp()
    except (ValueError, OverflowError, OSError):
        pass
    if text.strip().endswith("M") and written[:-1].isdecimal():
        raise typer.BadParameter(
            f"{text[:80]!r} could mean months or minutes. Write it like 30d or 5m."
        )
    # Slurm's forms of a length are left out: 2026-03 and 14:30 would be read as lengths.
    if written.endswith(("D", "H", "M", "S")):
        try:
            return time.time() + direction * durations.seconds(written)
        except typer.BadParameter:
            pass
    raise typer.BadParameter(f"{text[:80]!r} is not a time. {HELP}")
