"""The numbers that the history's file keeps beside its rows, and above all where its gaps end."""

from collections.abc import Collection, Mapping
from sqlite3 import Connection

from nvl.controller.store.archive.rows import EVENT, INCIDENT, KINDS
from nvl.core.state.events import EventKind

_ENDINGS = tuple(map(str, (EventKind.JOB_SUCCEEDED, EventKind.JOB_FAILED, EventKind.JOB_CANCELLED)))


def get(db: Connection, name: str) -> float:
    """0 until it is set."""
    found = db.execute("SELECT value FROM marks WHERE name = ?", (name,)).fetchone()
    return found[0] if found and isinstance(found[0], int | float) else 0


def put(db: Connection, name: str, value: float) -> None:
    db.execute("REPLACE INTO marks VALUES (?, ?)", (name, value))


def complete_since(db: Connection, kind: str) -> float:
    """Nothing of that kind is known to be missing after this. 0 if the history is empty."""
    return get(db, f"gap_until/{kind}") or _beginning(db, kind)


def note_gap(db: Connection, until: float, kinds: Collection[str] = KINDS) -> None:
    """Call before rows go. The other kinds are marked too, since the rows tell where they begin."""
    for kind in KINDS:
        put(db, f"gap_until/{kind}", max(complete_since(db, kind), until * (kind in kinds)))


def note_backup(db: Connection, made_at: float, theirs: Mapping[str, float]) -> None:
    """Call before its rows come. `theirs` is its `complete_since`, for the kinds that it has."""
    for kind in KINDS:
        since = complete_since(db, kind)
        if kind in theirs and 0 < since <= made_at:
            since = min(since, theirs[kind])
        put(db, f"gap_until/{kind}", since or made_at)


def _beginning(db: Connection, kind: str) -> float:
    """A history begins with a store's window, which reaches back differently far for each kind."""
    first = "SELECT at, number, began FROM entries WHERE kind = ? ORDER BY at LIMIT 1"
    if (event := db.execute(first, (EVENT,)).fetchone()) is None:
        return 0
    since: float = event[0]
    if kind != EVENT and (own := db.execute(first, (kind,)).fetchone()):
        at, number, began = own
        ended = "SELECT 1 FROM entries WHERE kind = ? AND at < ? "
        ended += f"AND iif(json_valid(value), json_extract(value, '$.kind'), '') IN {_ENDINGS}"
        if kind == INCIDENT:
            has_first = "SELECT 1 FROM entries WHERE kind = ? AND number = 1"
            is_whole = number <= 1 or db.execute(has_first, (INCIDENT,)).fetchone()
            since = min(since, began) if is_whole else at
        elif at < since or db.execute(ended, (EVENT, at)).fetchone():
            since = at
    return since
