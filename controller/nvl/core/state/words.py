"""Counts and lengths of time in words, for messages."""

from collections.abc import Sequence

_MINUTE, _HOUR, _DAY = 60, 3600, 86400


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def first_and_more(names: Sequence[str]) -> str:
    return names[0] + f" and {len(names) - 1:,} more" * (len(names) > 1)


def in_words(seconds: float) -> str:
    """Such as "90 s", "1 h 30 min" or "7 days": at most two units, rounded to the smaller."""
    if seconds < 2 * _MINUTE:
        return f"{seconds:.3g} s"
    step = 1 if seconds < _HOUR else _MINUTE if seconds < _DAY else _HOUR
    days, rest = divmod(round(seconds / step) * step, _DAY)
    parts = (
        (days, "day" if days == 1 else "days"),
        (rest // _HOUR, "h"),
        (rest % _HOUR // _MINUTE, "min"),
        (rest % _MINUTE, "s"),
    )
    return " ".join(f"{count:,} {unit}" for count, unit in parts if count)
