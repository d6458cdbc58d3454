"""Reading the times in a trace, which are dates or numbers counted from its start."""

import re
from collections import Counter
from collections.abc import Collection, Mapping
from datetime import UTC, datetime
from enum import Enum

from nvl.common.errors import BadInput
from nvl.planning.traces.sheets import Sheet, Unreadable, cell

# As seconds from a trace's start this would be 31 years, so it is a Unix time.
_LEAST_UNIX = 1e9
_DATE = re.compile(
    r"(\d{4}|\d\d?)([-/.])(\d\d?)\2(\d{4}|\d\d?)"
    r"(?:,?[ T]+(\d\d?)(:[\d:.,]+)\s*([AP]M)?\s*(Z|UTC|[+-][\d:]+)?)?",
    re.ASCII | re.IGNORECASE,
)
#: Slurm's [DD-[HH:]]MM:SS.
_ELAPSED = re.compile(r"(?:(\d{1,5})-)?(?:(\d{1,6}):)?([0-5]?\d):([0-5]\d(?:\.\d+)?)", re.ASCII)


class Clock(Enum):
    """What a file's times are. The values complete a sentence about one of them."""

    RELATIVE = "a number from the trace's start"
    LOCAL = "a date without a time zone"
    ZONED = "a date with a time zone, or a Unix time"


class Times:
    """A sheet's times as seconds, which for dates are Unix times. With no zone they are UTC."""

    def __init__(self, sheet: Sheet, columns: Collection[str], unit_seconds: float = 1) -> None:
        self._sheet, self._unit_seconds = sheet, unit_seconds
        texts = [text for _, cells in sheet.rows for c in columns if (text := cells.get(c, ""))]
        dates = [*filter(None, map(_DATE.fullmatch, texts))]
        #: Where the day stands in a date whose year comes last, by the cells that leave no doubt.
        self._day_places = {
            place
            for date in dates
            for place in (1, 3)
            if len(date[4]) == 4 and int(date[place]) > 12
        }
        votes = Counter(Clock.ZONED if date[8] else Clock.LOCAL for date in dates)
        for number in filter(None, (re.fullmatch(r"(\d+)(\.\d*)?", text) for text in texts)):
            votes[self._clock_of(float(number[1]) * unit_seconds)] += 1
        self.clock = max(Clock, key=lambda clock: votes[clock])

    def read(self, place: str, cells: Mapping[str, str], column: str) -> float:
        text = cell(cells, column)
        if date := _DATE.fullmatch(text):
            moment = self._moment(place, column, date)
            clock = Clock.ZONED if moment.tzinfo else Clock.LOCAL
            seconds = moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
        elif ":" in text:
            raise Unreadable(f"{column} {text[:40]!r} is not a date such as 2025-02-01 09:00:00")
        else:
            seconds = self._sheet.number(place, cells, column) * self._unit_seconds
            # A very large end is how some write "never".
            is_far_end = column == "end_seconds" and self.clock is Clock.RELATIVE
            clock = Clock.RELATIVE if is_far_end else self._clock_of(seconds)
        if clock is not self.clock:
            raise Unreadable(f"{column} {text[:40]!r} is not {self.clock.value}, as the others are")
        return seconds

    def _clock_of(self, seconds: float) -> Clock:
        return Clock.ZONED if seconds >= _LEAST_UNIX else Clock.RELATIVE

    def _moment(self, place: str, column: str, date: re.Match[str]) -> datetime:
        first, mark, second, last, hour, rest, half, zone = date.groups("")
        if len(first) == 4:
            year, month, day = first, second, last
        elif len(last) == 4 and (mark == "." or self._day_places == {1}):
            day, month, year = first, second, last
        elif len(last) == 4 and self._day_places == {3}:
            month, day, year = first, second, last
        else:
            raise BadInput(
                f"{place}: the {column} {date[0][:40]} does not say which is its day and which "
                "its month; save dates as 2025-02-01 09:00:00"
            )
        hours = int(hour) % 12 + 12 * (half.upper() == "PM") if half else int(hour or 0)
        offset = "Z" if zone.isalpha() else zone
        try:
            return datetime.fromisoformat(f"{year}-{month:0>2}-{day:0>2}T{hours:02}{rest}{offset}")
        except ValueError:
            raise Unreadable(f"{column} {date[0][:40]!r} is not a date") from None


def duration(sheet: Sheet, place: str, cells: Mapping[str, str], column: str) -> float:
    """Seconds, or hours, minutes and seconds. Only for Slurm's `elapsed` is 10:00 ten minutes."""
    found = _ELAPSED.fullmatch(cell(cells, column))
    if not found or not (found[2] or column == "elapsed"):
        return sheet.number(place, cells, column)
    days, hours, minutes, seconds = map(float, found.groups("0"))
    return ((days * 24 + hours) * 60 + minutes) * 60 + seconds
