"""Restoring a backup: working out the records that the store holds afterwards."""

import time
from collections.abc import Mapping
from dataclasses import replace

from nvl.common.errors import BadInput
from nvl.controller.store import codec
from nvl.controller.store.archive.unarchived import SPILLED
from nvl.controller.store.cabling import cabling_records, decode_cabling
from nvl.controller.store.interface import DamagedRecord, StoreError
from nvl.controller.store.outbox import Notification
from nvl.core.handlers import backup_merge
from nvl.core.state.cluster import Cluster
from nvl.core.state.events import Event, EventKind
from nvl.core.state.inputs import Instant
from nvl.core.state.job import Job
from nvl.core.state.policy import MAX_EVENTS, Policy
from nvl.core.state.records import Counters, name_of
from nvl.core.state.words import in_words
from nvl.formats.backup_file import Backup
from nvl.proto.v1 import backups_pb2 as pb

_Records = Mapping[str, bytes]


def check(backup: Backup) -> None:
    """Loads it as the next term will, so that one which could not be loaded is refused."""
    try:
        _load(backup.records, Instant(time.time(), 0))
        codec.decode_all(Event, backup.records)
        decode_cabling(backup.records)
    except (StoreError, LookupError, ValueError, AssertionError) as error:
        cause = error.cause if isinstance(error, DamagedRecord) else error
        raise BadInput(f"the backup is damaged ({cause}); nothing was changed") from None


def restored(
    backup: Backup, live: _Records, actor: str, unix: float | None = None
) -> tuple[_Records, pb.RestoreResponse]:
    """The backup must have passed `check`."""
    now = Instant(time.time() if unix is None else unix, 0)
    if is_older := _descends(live, backup.records):
        records, what = dict(live), "the store already had all of it, and is unchanged"
        cluster = _load(records, now)
    else:
        records, what = _merged(backup, live, now), "it was merged with the store's own records"
        cluster = _load(records, now)
        backup_merge.settle(cluster, {i for i in cluster.jobs if codec.key(Job, i) in live})
    age = in_words(round(max(0, now.unix - backup.made_at)))
    message = f"restored a backup that was {age} old: {what}"
    cluster.log(EventKind.STORE_RESTORED, message, actor=actor)
    changed = records | codec.encode_changes(cluster.changes)
    answer = pb.RestoreResponse(
        records=len(backup.records),
        nodes=len(cluster.nodes),
        unfinished_jobs=len(cluster.jobs) - len(cluster.finished),
        was_current=is_older,
    )
    return {key: value for key, value in changed.items() if value is not None}, answer


def _load(records: _Records, now: Instant) -> Cluster:
    return Cluster(Policy(), now, codec.decode_core(records))


def _descends(live: _Records, backup: _Records) -> bool:
    """Whether the live store is the backup's, carried on. Every change has its event."""
    ours, theirs = (next(iter(codec.decode_all(Counters, x)), Counters()) for x in (live, backup))
    last = codec.key(Event, theirs.event)
    if ours.event - MAX_EVENTS >= theirs.event:
        return ours.first_event_at == theirs.first_event_at != 0
    return last in backup and live.get(last) == backup[last]


def _merged(backup: Backup, live: _Records, now: Instant) -> dict[str, bytes]:
    """Notifications are the live store's alone: receivers have long had the backup's."""
    old, events = _load(backup.records, now), codec.decode_all(Event, backup.records)
    known, last = {*events}, old.counters.event
    for event in codec.decode_all(Event, live):
        if event not in known:
            events.append(replace(event, sequence=(last := last + 1)))
    merged = backup_merge.merge(old, _load(live, now), backup.made_at)
    old.counters.event = last
    unsent = codec.key(Notification, ""), SPILLED
    return {
        **{codec.key(type(record), name_of(record)): codec.encode(record) for record in merged},
        **{codec.key(Event, e.sequence): codec.encode(e) for e in events[-MAX_EVENTS:]},
        **{key: value for key, value in live.items() if key.startswith(unsent)},
        **(cabling_records(live) or cabling_records(backup.records)),
    }
