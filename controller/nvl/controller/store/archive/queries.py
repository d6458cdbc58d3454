"""Questions to the history. Each takes a connection for reading, and runs on a thread."""

import json
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

from nvl.controller.store.archive import entries, failures, rows, usage
from nvl.controller.store.archive.database import Connection
from nvl.controller.store.archive.rows import EVENT, INCIDENT, JOB
from nvl.core.state.alert import Incident
from nvl.core.state.job import Job
from nvl.core.state.outside_job import OutsideJob

_PAGE_ROWS, _PAGE_BYTES = 1000, 1 << 20


class Period(NamedTuple):
    since: float = 0
    until: float = math.inf


class Place(NamedTuple):
    """Of a row, in the order of time. A page begins after one."""

    at: float
    number: int = -1
    row: int = -1


class Page(NamedTuple):
    records: list[Any]
    #: None if it is the last.
    end: Place | None


class Condition(NamedTuple):
    sql: str
    values: Sequence[object]


def jobs(db: Connection, period: Period, user: str, after: Place | None) -> Page:
    where = Condition("name IS NOT NULL AND began < ? AND ? IN ('', user)", (period.until, user))
    return _page(db, JOB, where, after or Place(period.since))


def job(db: Connection, name_or_id: str) -> Job | OutsideJob | None:
    """An id comes before a name, and the latest before the rest."""
    for column in ("id", "name"):
        query = f"SELECT key, value FROM entries WHERE {column} = ? ORDER BY at DESC LIMIT 5"
        for found in db.execute(query, (name_or_id,)).fetchall():
            if isinstance(record := db.read(rows.record_of, *found), Job | OutsideJob):
                return record
    return None


def runs_of(db: Connection, records: Iterable[object]) -> dict[str, Job]:
    """By id, the `nvlctl run` of each of these that is an outside job and had one."""
    ids = (each.run_id for each in records if isinstance(each, OutsideJob) and each.run_id)
    return {run.id: run for run in (job(db, run_id) for run_id in ids) if isinstance(run, Job)}


def event_condition(
    until: float, job: str, actor: str, kinds: Collection[str], nodes: Iterable[Collection[str]]
) -> Condition:
    """An event must be about a node of each set in `nodes`."""
    parts: list[tuple[str, object]] = []
    listed = "(SELECT atom FROM json_each(?))"
    if job:
        parts.append(("? IN (json_extract(value, '$.job'), json_extract(value, '$.job_id'))", job))
    if actor:
        parts.append(("json_extract(value, '$.actor') = ?", actor))
    if kinds:
        parts.append((f"json_extract(value, '$.kind') IN {listed}", json.dumps([*kinds])))
    for names in nodes:
        about = f"EXISTS (SELECT 1 FROM json_each(entries.value, '$.nodes') WHERE atom IN {listed})"
        parts.append((about, json.dumps([*names])))
    # SQLite fails a query at a row that is not JSON. Such a row passes, so that it is counted.
    about = " AND ".join(sql for sql, _ in parts)
    sql = f"at < ? AND iif(json_valid(value), {about}, TRUE)" if parts else "at < ?"
    return Condition(sql, [until, *(value for _, value in parts)])


def events(db: Connection, since: float, where: Condition, limit: int, after: Place | None) -> Page:
    """`limit` has the first page begin so many events before the last."""
    if limit and after is None:
        query = f"SELECT at, number, rowid FROM entries WHERE kind = ? AND at >= ? AND {where.sql} "
        query += "ORDER BY at DESC, number DESC, rowid DESC LIMIT 1 OFFSET ?"
        found = db.execute(query, (EVENT, since, *where.values, limit)).fetchone()
        after = found and Place(*found)
    return _page(db, EVENT, where, after or Place(since))


def incidents(db: Connection, period: Period, after: Place | None) -> Page:
    where = Condition("began < ?", (period.until,))
    return _page(db, INCIDENT, where, after or Place(period.since))


def incident(db: Connection, name: str, until: float) -> Incident | None:
    """The latest that had opened by then, of those that `is_named`."""
    query = "SELECT key, value FROM entries WHERE rowid = ?"
    number = int(name) if name.isascii() and name.isdecimal() and len(name) < 18 else None
    order = "SELECT rowid FROM entries WHERE kind = ? AND began < ? "
    order += "AND number = coalesce(?, number) ORDER BY began DESC"
    for row in db.execute(order, (INCIDENT, until, number)):
        found = db.read(rows.record_of, *db.execute(query, row).fetchone())
        if isinstance(found, Incident) and is_named(found, name):
            return found
    return None


def is_named(incident: Incident, name: str) -> bool:
    alert = incident.alert
    return name in ("", str(incident.number), *alert.subject.values(), *incident.nodes, alert.rack)


def not_superseded(db: Connection, ranks: Mapping[str, float]) -> set[str]:
    """Of these keys of unfinished records, those of which the history does not know more."""
    query = "SELECT key, rank FROM entries WHERE key IN (SELECT atom FROM json_each(?))"
    found = db.execute(query, (json.dumps([*ranks]),))
    return ranks.keys() - {key for key, rank in found if rank >= ranks[key]}


def use_by_user(
    db: Connection, period: Period, unfinished: Mapping[str, tuple[float, usage.Use]]
) -> dict[str, usage.Total]:
    """`unfinished` has the rank and use of each such job, by its key."""
    live = not_superseded(db, {key: rank for key, (rank, _) in unfinished.items()})
    query = "SELECT key, at, use FROM entries WHERE kind = ? AND at > ? AND began < ? "
    found = db.execute(query + "ORDER BY at DESC", (JOB, *period))
    past = filter(None, (db.read(rows.use_in, *row) for row in found if row[0] not in live))
    return usage.add_up(chain(((math.inf, unfinished[key][1]) for key in live), past), *period)


def failure_report(
    db: Connection,
    period: Period,
    now: float,
    still_open: Mapping[str, tuple[float, list[failures.Fault]]],
) -> list[failures.Line]:
    """`still_open` has the rank and faults of each such incident, by its key."""
    live = not_superseded(db, {key: rank for key, (rank, _) in still_open.items()})
    query = "SELECT key, value FROM entries WHERE kind = ? AND at >= ? AND began < ?"
    found = (row for row in db.execute(query, (INCIDENT, *period)) if row[0] not in live)
    closed = filter(None, (db.read(rows.record_of, *row) for row in found))
    faults = [fault for incident in closed for fault in failures.faults_of(incident)]
    faults += [fault for key in live for fault in still_open[key][1]]
    return failures.add_up(faults, *period, now)


def count(db: Connection) -> int:
    return int(db.execute("SELECT count(*) FROM entries").fetchone()[0])


def entries_after(db: Connection, row: int, limit: int) -> list[tuple[int, entries.Entry | None]]:
    """With their rows. None for one that is unreadable."""
    query = "SELECT rowid, key, value FROM entries WHERE rowid > ? ORDER BY rowid LIMIT ?"
    return [(at, db.read(rows.entry_of, *cells)) for at, *cells in db.execute(query, (row, limit))]


def _page(db: Connection, kind: str, where: Condition, after: Place) -> Page:
    query = "SELECT at, number, rowid, key, value FROM entries WHERE kind = ? AND at >= ? "
    query += f"AND (at, number, rowid) > (?, ?, ?) AND {where.sql} ORDER BY at, number, rowid"
    records, size = [], 0
    for *place, key, value in db.execute(query, (kind, after.at, *after, *where.values)):
        entry = db.read(rows.entry_of, key, value)
        record = entry and db.read(lambda *each: entries.decode(entries.Entry(*each)), *entry)
        if not (entry and record):
            continue
        records.append(record)
        if (size := size + len(entry.value)) >= _PAGE_BYTES or len(records) >= _PAGE_ROWS:
            return Page(records, Place(*place))
    return Page(records, None)
