"""Parsing the JSON that users write, with errors that give the line and column."""

import json
import re
from typing import Any

from nvl.common.errors import BadInput

MAX_DEPTH = 32

# Everything up to the next bracket that is not inside a string, and then that bracket, if any.
_TO_BRACKET = re.compile(r'(?:[^][{}"]++|"(?:[^"\\]++|\\.)*+"?)*+(?:([\[{])|([]}]))?', re.DOTALL)


def parse(text: str) -> Any:
    if not text.strip():
        raise BadInput("it is empty")
    _check_depth(text)
    try:
        return json.loads(text, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        cause = error.msg.removesuffix(" at")
        raise BadInput(f"{_place(text, error.pos)}: not valid JSON: {cause}") from None
    except ValueError:
        raise BadInput("a number has too many digits") from None


def plain_key(key: str) -> str:
    """`Job ID`, `job-id` and `jobId` are all `job_id`."""
    return "_".join(re.findall(r"[^\W_]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", key).lower()))


def _check_depth(text: str) -> None:
    depth = 0
    for token in _TO_BRACKET.finditer(text):
        if token.lastindex:
            depth += 1 if token.lastindex == 1 else -1
            if depth > MAX_DEPTH:
                place = _place(text, token.end() - 1)
                raise BadInput(f"{place}: nested too deeply; the limit is {MAX_DEPTH} levels")


def _place(text: str, position: int) -> str:
    line, start = text.count("\n", 0, position) + 1, text.rfind("\n", 0, position)
    return f"line {line}, column {position - start}"


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        seen: set[str] = set()
        for key, _ in pairs:
            if key in seen:
                raise BadInput(f"an object has the key {key[:80]!r} twice")
            seen.add(key)
    return found
