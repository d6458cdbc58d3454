"""Printing a job's output as it arrives."""

import json
import sys
from collections.abc import Iterable

from nvl.client import Lines
from nvl.common.text import printable


def print_text(batches: Iterable[Lines], *, prefixed: bool, raw: bool) -> None:
    for batch in batches:
        prefix = b"[%d] " % batch.rank if prefixed else b""
        for data in batch.lines:
            text = data if raw else printable(data.decode(errors="replace")).encode()
            sys.stdout.buffer.write(prefix + text + b"\n")
        sys.stdout.flush()


def print_json_lines(batches: Iterable[Lines]) -> None:
    for batch in batches:
        print("\n".join(_entries(batch)), flush=True)


def print_json_array(batches: Iterable[Lines]) -> None:
    """It is closed even after an error, so that what could be read can be parsed."""
    separator = "\n  "
    sys.stdout.write("[")
    try:
        for batch in batches:
            sys.stdout.write(separator + ",\n  ".join(_entries(batch)))
            separator = ",\n  "
    finally:
        print("\n]")


def _entries(batch: Lines) -> list[str]:
    source = json.dumps({"rank": batch.rank, "node": batch.node, "generation": batch.generation})
    return [
        f'{source[:-1]}, "line": {json.dumps(data.decode(errors="replace"))}}}'
        for data in batch.lines
    ]
