"""Reading and printing amounts of memory, as Slurm, systemd and Kubernetes write them."""

import re

import typer

_UNITS = {"k": 1 << 10, "m": 1 << 20, "g": 1 << 30, "t": 1 << 40}
_SIZE = re.compile(r"([0-9]{1,12}(?:\.[0-9]{1,9})?) ?(?:([kmgt])i?b?)?")
HELP = "Write it like 512M or 1.5T. The units are powers of 1,024, and a bare number is in M."


def size(text: str) -> int:
    if not (found := _SIZE.fullmatch(text.strip().lower())):
        raise typer.BadParameter(f"{text[:80]!r} is not an amount of memory. {HELP}")
    return int(float(found[1]) * _UNITS[found[2] or "m"])


def spell(count: int) -> str:
    unit = max((unit for unit in _UNITS if _UNITS[unit] <= count), key=_UNITS.__getitem__)
    return f"{round(count / _UNITS[unit], 2):g}{unit.upper()}"
