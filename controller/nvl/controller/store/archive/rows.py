"""The history's table, and how an entry becomes one of its rows."""

import json
import zlib
from dataclasses import replace
from typing import Any, NamedTuple

from nvl.controller.store import codec
from nvl.controller.store.archive import entries
from nvl.controller.store.archive.entries import Entry
from nvl.controller.store.archive.usage import Use, use_of
from nvl.core.state.alert import Incident
from nvl.core.state.events import Event
from nvl.core.state.job import Job

JOB, INCIDENT, EVENT = KINDS = "job", "incident", "event"

SCHEMA = (
    "CREATE TABLE entries (key TEXT NOT NULL UNIQUE, kind TEXT NOT NULL, at REAL NOT NULL, "
    "number INTEGER NOT NULL, rank REAL NOT NULL, began REAL, user TEXT, name TEXT, id TEXT, "
    "use TEXT, value NOT NULL, is_shared INTEGER NOT NULL)",
    "CREATE INDEX by_time ON entries (kind, at, number)",
    "CREATE INDEX by_name ON entries (name) WHERE name IS NOT NULL",
    "CREATE INDEX by_id ON entries (id) WHERE id IS NOT NULL",
    "CREATE INDEX unshared ON entries (at) WHERE NOT is_shared",
    "CREATE TABLE marks (name TEXT PRIMARY KEY, value NOT NULL)",
)


class Row(NamedTuple):
    """The table's columns, but for the last, which says whether etcd has had the row."""

    key: str
    kind: str
    #: When it ended.
    at: float
    number: int
    rank: float = 0
    began: float | None = None
    user: str | None = None
    #: None for a `nvlctl run`, which shows as a part of its outside job.
    name: str | None = None
    id: str | None = None
    #: A job's `Use`, after its checksum.
    use: str | None = None
    #: An event's is text, which SQL can search. The others are deflated.
    value: str | bytes = ""


def row_of(entry: Entry) -> Row:
    """Raises `DamagedRecord` or `LookupError`."""
    record = entries.decode(entry)
    if isinstance(record, Event):
        text = codec.encode(record).decode()
        return Row(entry.key, EVENT, record.at, record.sequence, value=text)
    if isinstance(record, Incident):
        at = record.alert.ends_at or record.opened_at
        row = Row(entry.key, INCIDENT, at, record.number, began=record.opened_at)
    else:
        if isinstance(record, Job):
            # Finishing erased it already, but this one may have come from a file.
            record.spec = replace(record.spec, environment={})
            began, at, number = record.submitted_at, record.finished_at or 0, record.number
        else:
            times = [stay.since for stay in record.stays.all]
            began = min([record.facts.submitted_at, *times])
            at, number = record.facts.ended_at or record.had_nodes_until or began, 0
        use = use_of(record, at)
        name, text = None if use.is_inner else record.name, json.dumps(use, separators=(",", ":"))
        row = Row(entry.key, JOB, at, number, 0, began, use.user, name, record.id, _summed(text))
    return row._replace(rank=entries.rank_of(record), value=zlib.compress(codec.encode(record)))


def entry_of(key: str, value: str | bytes) -> Entry:
    """Raises unless it is fit to `pack`, as do the next two. A damaged cell can be of any type."""
    key.encode()
    if not isinstance(value, str):
        return Entry(key, zlib.decompress(value))
    json.loads(value)
    return Entry(key, value.replace("\n", " ").encode())


def record_of(key: str, value: str | bytes) -> Any:
    return entries.decode(entry_of(key, value))


def use_in(_key: str, at: float, cell: str) -> tuple[float, Use]:
    if cell != _summed(text := cell[8:]):
        raise ValueError("its checksum is wrong")
    return float(at), Use(*json.loads(text))


def _summed(text: str) -> str:
    return f"{zlib.crc32(text.encode()):08x}{text}"
