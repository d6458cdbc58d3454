"""What the writer has committed, and the history may not have yet.

While such a record is in the store's window, the next term would find it there. One that leaves
the window first is *spilled*: the commit that deletes it also stores it under another key, until
the history has it. So nothing is lost in a crash, and a usual commit writes nothing more.
"""

from collections.abc import Iterable, Mapping
from itertools import islice
from typing import NamedTuple

from nvl.controller.store import codec
from nvl.controller.store.archive import entries
from nvl.controller.store.archive.entries import Entry
from nvl.core.state.events import Event
from nvl.core.state.records import Changes, name_of
from nvl.core.state.view import ClusterView

SPILLED = "unarchived/"
#: While more than this is spilled, further records are lost to the history.
MAX_SPILLED_BYTES = 64 << 20
# Few enough for one transaction of etcd.
_DELETED_AT_ONCE = 64

#: By their keys in the store.
Entries = Mapping[str, Entry]


class Owed(NamedTuple):
    """What one commit does to them."""

    added: Entries
    gone: Iterable[str]
    #: To be committed with it.
    records: Mapping[str, bytes | None]
    has_lost: bool


class Unarchived:
    def __init__(
        self, cluster: ClusterView, events: Iterable[Event], stored: Mapping[str, bytes]
    ) -> None:
        """At first, the whole window."""
        records = (*cluster.finished.values(), *cluster.outside_jobs.values())
        self._entries: dict[str, Entry] = {}
        self._unwritten: dict[str, None] = {}
        self._released: dict[str, None] = {}
        self.spilled_bytes = 0
        #: Whether some have been lost, until the history has taken note of that.
        self.has_lost = False
        self._add(_spilled_in(stored))
        # These are encoded again, since loading may have filled in some of their fields.
        self._add(entries.of_records((*records, *cluster.incidents.all.values()), {}))
        self._add(entries.of_events(events, stored))

    def plan(
        self, changes: Changes, records: Mapping[str, bytes | None], stored: Mapping[str, bytes]
    ) -> Owed:
        """`records` is the commit of these changes, and `stored` is what came before it."""
        added = entries.of_records(changes.records.values(), records)
        added |= entries.of_events(changes.events, records)
        leaving, gone = [], [key for key, value in records.items() if value is None]
        for record in filter(entries.is_over, changes.deleted):
            key, value = codec.key(type(record), name_of(record)), codec.encode(record)
            if key in self._entries or value != stored.get(key):
                leaving.append(Entry(entries.key_of(record), value))
        for key in gone:
            entry = added.pop(key, None) or self._entries.get(key)
            if entry and key.startswith(codec.key(Event, "")):
                leaving.append(entry)
        is_full = self.spilled_bytes > MAX_SPILLED_BYTES
        spilled = {} if is_full else {SPILLED + entry.key: entry for entry in leaving}
        released = islice(self._released, 0 if changes.is_urgent else _DELETED_AT_ONCE)
        writes = dict.fromkeys(released) | {key: entry.value for key, entry in spilled.items()}
        return Owed(added | spilled, gone, writes, is_full and bool(leaving))

    def apply(self, owed: Owed) -> None:
        """Call once it has been committed."""
        for key in owed.gone:
            self._remove(key)
        for key in owed.records:
            self._released.pop(key, None)
        self._add(owed.added)
        self.has_lost |= owed.has_lost

    def unwritten(self) -> Entries:
        return {key: self._entries[key] for key in self._unwritten}

    def note_written(self, written: Entries) -> None:
        for key, entry in written.items():
            if self._entries.get(key) is entry:
                self._unwritten.pop(key, None)

    def written(self) -> Entries:
        return {key: entry for key, entry in self._entries.items() if key not in self._unwritten}

    def release(self, safe: Entries) -> None:
        """Any controller that leads next will find these in its history."""
        for key, entry in safe.items():
            if self._entries.get(key) is entry:
                self._remove(key)
                if key.startswith(SPILLED):
                    self._released[key] = None

    def _add(self, added: Entries) -> None:
        for key, entry in added.items():
            self._remove(key)
            self._entries[key], self._unwritten[key] = entry, None
            self.spilled_bytes += len(entry.value) * key.startswith(SPILLED)

    def _remove(self, key: str) -> None:
        if entry := self._entries.pop(key, None):
            self._unwritten.pop(key, None)
            self.spilled_bytes -= len(entry.value) * key.startswith(SPILLED)


def entries_in(stored: Mapping[str, bytes]) -> list[Entry]:
    """All that a store's or a backup's records hold for the history."""
    records = entries.of_records(codec.decode_core(stored), {})
    events = entries.of_events(codec.decode_all(Event, stored), stored)
    return [*(_spilled_in(stored) | records | events).values()]


def _spilled_in(stored: Mapping[str, bytes]) -> dict[str, Entry]:
    keys = (key for key in stored if key.startswith(SPILLED))
    return {key: Entry(key.removeprefix(SPILLED), stored[key]) for key in keys}
