"""Slurm's notation for lists of hosts, such as `r001-n[01-04,07]`."""

import itertools
import math
import re
from collections.abc import Iterable

from nvl.common.errors import BadInput
from nvl.common.text import shorten

MAX_HOSTS = 65536
_MAX_NAME_LENGTH = 255

_TOKEN = re.compile(r"([,\s]+)|([A-Za-z0-9_.@-]+)|\[([^\[\]]*)\]")
_RANGE = re.compile(r"\s*([0-9]{1,18})(?:-([0-9]{1,18}))?\s*")
_NUMBERED = re.compile(r"(.*?)([0-9]{1,18})")


def expand(hostlist: str) -> list[str]:
    """The hosts in order, duplicates kept. A range is padded like its low bound."""
    try:
        hosts: list[str] = []
        for parts in _items(hostlist):
            hosts += _multiply(parts, MAX_HOSTS - len(hosts))
        if not hosts:
            raise ValueError("it names no host")
    except ValueError as error:
        raise BadInput(
            f"bad hostlist {shorten(hostlist, 80)!r}: {error}. Write it like r001-n[01-04,07]"
        ) from None
    return hosts


def compress(hosts: Iterable[str]) -> str:
    """The hostlist that expands to these hosts in this order."""
    items = []
    split = [_split(host) for host in hosts]
    for (prefix, numbered), group in itertools.groupby(
        split, lambda host: (host[0], bool(host[1]))
    ):
        numbers = [number for _, number in group]
        if numbered and len(numbers) > 1:
            items.append(f"{prefix}[{_ranges(numbers)}]")
        else:
            items += [prefix + number for number in numbers]
    return ",".join(items)


# Fixed text, or the ranges in one pair of brackets, each with its width.
_Part = str | list[tuple[range, int]]


def _items(hostlist: str) -> list[list[_Part]]:
    items: list[list[_Part]] = [[]]
    position = 0
    while position < len(hostlist):
        token = _TOKEN.match(hostlist, position)
        if not token:
            char = hostlist[position]
            raise ValueError("its brackets do not pair up" if char in "[]" else f"it has {char!r}")
        if token[1]:
            items.append([])
        else:
            items[-1].append(token[2] or [_range(text) for text in token[3].split(",")])
        position = token.end()
    return [parts for parts in items if parts]


def _range(text: str) -> tuple[range, int]:
    found = _RANGE.fullmatch(text)
    if not found:
        raise ValueError(f"{shorten(text, 20)!r} is not a number or a range")
    low, high = int(found[1]), int(found[2] or found[1])
    if low > high:
        raise ValueError(f"the range {text} runs backwards")
    return range(low, high + 1), len(found[1])


def _multiply(parts: list[_Part], room: int) -> list[str]:
    if sum(len(part) if isinstance(part, str) else 1 for part in parts) > _MAX_NAME_LENGTH:
        raise ValueError(f"a name is longer than {_MAX_NAME_LENGTH} characters")
    groups = [part for part in parts if not isinstance(part, str)]
    if math.prod(sum(len(numbers) for numbers, _ in group) for group in groups) > room:
        raise ValueError(f"it names more than {MAX_HOSTS:,} hosts")
    choices = [
        [part]
        if isinstance(part, str)
        else [f"{number:0{width}}" for numbers, width in part for number in numbers]
        for part in parts
    ]
    return ["".join(choice) for choice in itertools.product(*choices)]


def _split(host: str) -> tuple[str, str]:
    found = _NUMBERED.fullmatch(host)
    return (found[1], found[2]) if found else (host, "")


def _ranges(numbers: list[str]) -> str:
    runs = [[numbers[0], numbers[0]]]
    for number in numbers[1:]:
        low, high = runs[-1]
        if number == f"{int(high) + 1:0{len(low)}}":
            runs[-1][1] = number
        else:
            runs.append([number, number])
    return ",".join(low if low == high else f"{low}-{high}" for low, high in runs)
