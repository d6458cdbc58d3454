"""Kernel log findings, kept across restarts and reboots until the controller has stored them."""

import dataclasses
import time
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import structlog

from nvl.agent import state, xid
from nvl.agent.findings import Finding, Verdict

log = structlog.get_logger()

MAX_WAITING = 64
_MAX_REMEMBERED = 1024
_QUIET_SECONDS = 30
_FATAL_QUIET_SECONDS = 1


class Entry(NamedTuple):
    boot_id: str
    sequence: int
    finding: Finding


class Journal:
    def __init__(self, path: Path, boot_id: str) -> None:
        self._path = path
        self._boot_id = boot_id
        stored = state.load(path) or {}
        self._cursor: int = stored["cursor"] if stored.get("boot_id") == boot_id else -1
        self.waiting = [
            Entry(boot, sequence, Finding(**fields | {"verdict": Verdict(fields["verdict"])}))
            for boot, sequence, fields in stored.get("waiting", [])
        ]
        self._passed_on_at: dict[tuple[str, str, Verdict], float] = {}
        self._unsaved = False

    def take(self, sequence: int, line: str) -> bool:
        """Returns whether the line is news for the controller."""
        finding = xid.parse(line) if sequence > self._cursor else None
        if finding is None or finding.verdict is Verdict.IGNORE:
            return False
        self._cursor, self._unsaved = sequence, True
        if self._is_repeat(finding):
            return False
        self.waiting.append(Entry(self._boot_id, sequence, finding))
        if len(self.waiting) > MAX_WAITING:
            # The first of the worst is likeliest to be the cause, so the last of the mildest goes.
            self.waiting.remove(min(reversed(self.waiting), key=lambda e: e.finding.verdict))
        return True

    def acknowledge(self, cursors: Mapping[str, int]) -> None:
        kept = [entry for entry in self.waiting if entry.sequence > cursors.get(entry.boot_id, -1)]
        self._unsaved |= len(kept) < len(self.waiting)
        self.waiting = kept

    def save(self) -> None:
        """Need not precede sending: a line read again has the same sequence, and counts once."""
        if not self._unsaved:
            return
        waiting = [(e.boot_id, e.sequence, dataclasses.asdict(e.finding)) for e in self.waiting]
        try:
            stored = {"boot_id": self._boot_id, "cursor": self._cursor, "waiting": waiting}
            state.save(self._path, stored, durable=bool(waiting))
        except OSError as error:
            log.warning("journal_not_saved", path=str(self._path), cause=error.strerror)
        self._unsaved = False

    def _is_repeat(self, finding: Finding) -> bool:
        key, now = (finding.code, finding.pci, finding.verdict), time.monotonic()
        quiet = _FATAL_QUIET_SECONDS if finding.verdict is Verdict.FATAL else _QUIET_SECONDS
        if now - self._passed_on_at.get(key, -quiet) < quiet:
            return True
        if len(self._passed_on_at) >= _MAX_REMEMBERED:
            self._passed_on_at.clear()
        self._passed_on_at[key] = now
        return False
