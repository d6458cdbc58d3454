"""Reading and printing lengths of time, in the forms that people and Slurm use."""

import re

import typer

_UNITS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_NUMBER = r"[0-9]{1,9}(?:\.[0-9]{1,9})?"
_WITH_UNITS = re.compile(rf"(?:{_NUMBER} ?[dhms] ?)+")
_SLURM = re.compile(r"(?:([0-9]{1,6})-)?([0-9]{1,9}(?::[0-9]{1,2}){0,2})")

HELP = "Write it like 90s, 30m or 1d12h. Slurm's forms work too, so a bare number is minutes."


def seconds(text: str) -> float:
    written = text.strip().lower()
    if _WITH_UNITS.fullmatch(written):
        return sum(float(n) * _UNITS[unit] for n, unit in re.findall(rf"({_NUMBER}) ?(.)", written))
    if not (found := _SLURM.fullmatch(written)):
        raise typer.BadParameter(f"{text[:80]!r} is not a length of time. {HELP}")
    fields = found[2].split(":")
    units = "hms" if found[1] or len(fields) == 3 else "ms"
    clock = sum(int(field) * _UNITS[unit] for field, unit in zip(fields, units, strict=False))
    return int(found[1] or 0) * _UNITS["d"] + clock


def spell(length: float) -> str:
    """To the nearest second, in its two largest units."""
    parts, left = list[str](), round(length)
    for unit, size in _UNITS.items():
        count, left = divmod(left, size)
        if count or parts:
            parts.append(f"{count}{unit}" if count else "")
    return "".join(parts[:2]) or "0s"
