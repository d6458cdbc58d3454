"""The history's entries: stored records, under keys that a restore does not change.

A restore renumbers jobs, events and incidents, so no key has such a number in it. That makes it
harmless to write an entry twice, and lets any two histories be merged.
"""

import hashlib
import json
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple, TypeGuard

from nvl.controller.store import codec
from nvl.core.state.alert import Incident
from nvl.core.state.events import Event
from nvl.core.state.job import Job
from nvl.core.state.outside_job import OutsideJob
from nvl.core.state.records import name_of

Lasting = Job | OutsideJob | Incident

_KINDS: Mapping[str, type[Lasting | Event]] = {
    codec.key(kind, ""): kind for kind in (Job, OutsideJob, Incident, Event)
}
_END_OF_TIME = 1e10


class Entry(NamedTuple):
    key: str
    #: As the store has it.
    value: bytes


def is_over(record: object) -> TypeGuard[Lasting]:
    if isinstance(record, Incident):
        return record.alert.ends_at is not None
    return isinstance(record, Job | OutsideJob) and record.is_finished


def key_of(record: Lasting) -> str:
    """A group of pods that comes back has its old id, and a scheduler gives its ids out again."""
    if isinstance(record, Incident):
        return codec.key(Incident, f"{float(record.opened_at)!r} {record.alert.key}")
    if isinstance(record, Job):
        return codec.key(Job, f"{float(record.submitted_at)!r} {record.id}")
    stays = record.stays.all
    began = stays[0].since if stays else record.facts.submitted_at
    return codec.key(OutsideJob, f"{float(began)!r} {record.id}")


def rank_of(record: Lasting) -> float:
    """Of two records with one key, the higher knows more.

    A store that has gone back in time ends things a second time, and later than they really did.
    """
    if isinstance(record, Incident):
        progress, end = len(record.notes), record.alert.ends_at
    elif isinstance(record, Job):
        progress, end = record.generation, record.finished_at
    else:
        progress, end = record.facts.attempt, 1 if record.is_finished else None
    return progress * 2 * _END_OF_TIME - (end or _END_OF_TIME)


def of_records(records: Iterable[object], stored: Mapping[str, bytes | None]) -> dict[str, Entry]:
    """Those that are over, by their keys in the store. Any that `stored` lacks are encoded."""
    entries = {}
    for record in filter(is_over, records):
        key = codec.key(type(record), name_of(record))
        entries[key] = Entry(key_of(record), stored.get(key) or codec.encode(record))
    return entries


def of_events(events: Iterable[Event], stored: Mapping[str, bytes | None]) -> dict[str, Entry]:
    """As `of_records`. They must be in order, since one step can log the same thing twice."""
    entries, at, alike = {}, 0.0, Counter[str]()
    for event in events:
        if event.at != at:
            at, alike = event.at, Counter()
        alike[said := f"{event.kind} {event.actor} {event.job} {event.message}"] += 1
        digest = hashlib.blake2b(f"{alike[said]} {said}".encode(), digest_size=6).hexdigest()
        key, name = codec.key(Event, event.sequence), codec.key(Event, f"{at:.6f} {digest}")
        entries[key] = Entry(name, stored.get(key) or codec.encode(event))
    return entries


def decode(entry: Entry) -> Lasting | Event:
    """Raises `DamagedRecord`, or `KeyError` for a kind that the history does not hold."""
    kind = _KINDS[entry.key.partition("/")[0] + "/"]
    return codec.decode_all(kind, {entry.key: entry.value})[0]


def pack(entries: Iterable[Entry]) -> bytes:
    """One line of JSON, for a backup or for etcd."""
    return b"{%s}" % b",".join(b"%s:%s" % (json.dumps(k).encode(), v) for k, v in entries)


def unpack(batch: bytes) -> Iterator[Entry]:
    """Raises `ValueError`."""
    if not isinstance(records := json.loads(batch), dict):
        raise ValueError("a batch of the history is not a JSON object")
    return (Entry(key, json.dumps(value).encode()) for key, value in records.items())
