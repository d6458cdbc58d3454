"""Printing a job's output as it arrives."""

import json
import sys
from collections.abc import Iterable

from nvl.cli.render.output import emit_array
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
    emit_array(entry for batch in batches for entry in _entries(batch))


def _entries(batch: Lines) -> list[str]:
    source = json.dumps({"rank": batch.rank, "node": batch.node, "generation": batch.generation})
    return [
        f'{source[:-1]}, "line": {json.dumps(data.decode(errors="replace"))}}}'
        for data in batch.lines
    ]
