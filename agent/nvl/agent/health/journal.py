"""Storing one-off findings across restarts and reboots, until the controller has them."""

import dataclasses
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import structlog

from nvl.agent import state
from nvl.agent.findings import Finding, Scope, Verdict
from nvl.agent.gpus.readings import NvmlReading
from nvl.agent.health import old_lines
from nvl.agent.kernel import gpu_exceptions, xid
from nvl.agent.kernel.gpu_exceptions import Crash
from nvl.common.codes import GPU_RESET

log = structlog.get_logger()

MAX_WAITING = 64
_MAX_COUNTED = 64
_MAX_ACTIVE = 32
_MAX_OLD = 256
# Of each verdict, at most this many different findings are reported in one quiet period.
_MAX_DISTINCT = 32
_QUIET_SECONDS = 30
_FATAL_QUIET_SECONDS = 1
_DEGRADED_SECONDS = 86400


class Entry(NamedTuple):
    #: As in LoggedFinding.
    boot_id: str
    sequence: int
    finding: Finding


class Journal:
    def __init__(
        self,
        path: Path,
        boot_id: str,
        on_line: Callable[[Finding], None] = lambda _: None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """`on_line` sees every new line's finding, repeats too."""
        self._path = path
        self._boot_id = boot_id
        self._on_line = on_line
        self._clock = clock
        stored = state.load(path) or {"has_caught_up": False}
        this_boot = stored if stored.get("boot_id") == boot_id else {}
        self._cursor: int = this_boot.get("cursor", -1)
        #: Whether the log has ever been read to its end here. None if that was only for Xids.
        self._has_caught_up: bool | None = stored.get("has_caught_up")
        #: By "CODE PCI", or "other" past the bound: how many lines this boot has had.
        self.counts = Counter[str](this_boot.get("counts", {}))
        self.waiting = _entries(stored.get("waiting", []))
        active = _entries([*this_boot.get("fatal", []), *this_boot.get("milder", [])])
        times = zip(active, this_boot.get("times") or [0] * len(active), strict=True)
        #: For a controller that has lost its records: this boot's active findings, and those that
        #: ended others, each with its time. Oldest first.
        self._active: dict[Entry, float] = dict(
            sorted(times, key=lambda pair: (pair[1], pair[0].sequence))
        )
        #: Lines from before the agent first ran, which wait for a reading to be checked against.
        self._old = {f.key: f for f in map(Finding.from_stored, this_boot.get("old", []))}
        self._crashes = {
            pci: [Crash(**fields) for fields in crashes]
            for pci, crashes in this_boot.get("crashes", {}).items()
        }
        self._scanner = xid.Scanner()
        self._enqueued_at: dict[Verdict, dict[object, float]] = {v: {} for v in Verdict}
        self._suppressed: Finding | None = None
        self._own_sequence = 0
        self._unsaved = False

    @property
    def worst(self) -> Verdict:
        """The worst verdict among this boot's active findings."""
        return max((entry.finding.verdict for entry in self._active), default=Verdict.IGNORE)

    def take(self, sequence: int, line: str) -> bool:
        """Returns whether there is a new finding to report. Repeats are only counted."""
        finding = self._scan(sequence, line)
        return finding is not None and self._take_line(sequence, finding)

    def take_backlog(self, sequence: int, line: str) -> None:
        """A line that was already there when the agent started."""
        if (finding := self._scan(sequence, line)) is None:
            return
        if self._has_caught_up or (self._has_caught_up is None and not xid.is_without_xid(finding)):
            self._take_line(sequence, finding)
        else:
            _take_old(self._old, finding)

    def end_backlog(self) -> None:
        """Saves at once: lines logged from now on count in full, even if the agent is killed."""
        self._unsaved |= not self._has_caught_up
        self._has_caught_up = True
        self.save()

    def check_old_lines(self, reading: NvmlReading) -> bool:
        """Returns whether there were any."""
        if not self._old:
            return False
        lines, self._old, self._unsaved = self._old.values(), {}, True
        # The controller may have had later lines meanwhile, so these cannot keep their sequences.
        for finding in filter(None, (old_lines.check(line, reading) for line in lines)):
            self.add(finding)
        return True

    def add(self, finding: Finding) -> bool:
        """Add a finding from a reading. The monotonic clock numbers these for a whole boot."""
        if finding.code == GPU_RESET:
            self.forget_repeats()
        self._own_sequence = max(self._own_sequence + 1, time.monotonic_ns() // 1000)
        self._unsaved = True
        return self._enqueue(Entry(f"{self._boot_id}/nvml", self._own_sequence, finding))

    def resend_active(self) -> None:
        """Queue the active findings again. A controller skips those whose sequence it has."""
        self.acknowledge({})

    def acknowledge(self, cursors: Mapping[str, int]) -> bool:
        """Returns whether that changed what is waiting."""
        since = self._clock() - _DEGRADED_SECONDS
        self._active = {
            entry: at
            for entry, at in self._active.items()
            if at > since or entry.finding.verdict is not Verdict.DEGRADED
        }
        entries = [*(entry for entry in self._active if entry not in self.waiting), *self.waiting]
        unacknowledged = [
            entry for entry in entries if entry.sequence > cursors.get(entry.boot_id, -1)
        ]
        has_changed, self.waiting = unacknowledged != self.waiting, unacknowledged
        self._unsaved |= has_changed
        return has_changed

    def note_new_run(self) -> None:
        """A run's first application fault is reported, even if it repeats the last run's."""
        self._enqueued_at[Verdict.APP_FAULT].clear()
        self._suppressed = None
        for crashes in self._crashes.values():
            crashes[-1].is_over = True

    def release_application_fault(self) -> bool:
        """Report the latest, if it was suppressed as a repeat. Returns whether it was."""
        self._enqueued_at[Verdict.APP_FAULT].clear()
        return self._suppressed is not None and self.add(self._suppressed)

    def note_remediation(self) -> None:
        """Remediation has succeeded. A finding that needs a reboot stays active until then."""
        self._forget(lambda entry: entry.finding.remedy != "reboot")

    def clear(self) -> None:
        """For `nvlctl node clear`: forget what the controller has already acknowledged."""
        self.forget_repeats()
        self._old, self._crashes = {}, {}
        self._forget(lambda entry: entry not in self.waiting)

    def forget_repeats(self) -> None:
        """The node starts afresh, so the next line of any kind is reported."""
        self._scanner, self._suppressed = xid.Scanner(), None
        for times in self._enqueued_at.values():
            times.clear()

    def save(self) -> None:
        """Need not precede sending: a line read again has the same sequence, and counts once."""
        if not self._unsaved:
            return
        fatal = [entry for entry in self._active if entry.finding.verdict is Verdict.FATAL]
        milder = [entry for entry in self._active if entry not in fatal]
        stored = {
            "boot_id": self._boot_id,
            "cursor": self._cursor,
            "has_caught_up": self._has_caught_up,
            "counts": self.counts,
            "waiting": _stored(self.waiting),
            "fatal": _stored(fatal),
            "milder": _stored(milder),
            "times": [self._active[entry] for entry in (*fatal, *milder)],
            "old": [dataclasses.asdict(finding) for finding in self._old.values()],
            "crashes": {pci: [*map(vars, crashes)] for pci, crashes in self._crashes.items()},
        }
        try:
            state.save(self._path, stored, durable=bool(self.waiting))
        except OSError as error:
            log.warning("journal_not_saved", path=str(self._path), cause=error.strerror)
        self._unsaved = False

    def _scan(self, sequence: int, line: str) -> Finding | None:
        if sequence <= self._cursor:
            return None
        finding = self._scanner.take(line)
        # Read again by itself, a line that only repeated the one before would look new.
        if finding or not self._scanner.is_midway:
            self._cursor, self._unsaved = sequence, True
        return finding

    def _take_line(self, sequence: int, finding: Finding) -> bool:
        key = f"{finding.code} {finding.pci}"
        self.counts[key if key in self.counts or len(self.counts) < _MAX_COUNTED else "other"] += 1
        self._on_line(finding)
        has_changed = not self._is_side_effect(finding) and self._enqueue(
            Entry(self._boot_id, sequence, finding)
        )
        if repeated := gpu_exceptions.take(self._crashes, finding, self._clock()):
            has_changed |= self.add(repeated)
        return has_changed

    def _is_side_effect(self, finding: Finding) -> bool:
        """A failed GPU makes the driver complain without naming it, as if of the whole node."""
        if finding.pci or finding.scope is not Scope.RECOVERY:
            return False
        known = (entry.finding for entry in self._active)
        return any(f.pci and f.verdict is Verdict.FATAL and not f.drains for f in known)

    def _enqueue(self, entry: Entry) -> bool:
        finding, now = entry.finding, self._clock()
        quiet = _FATAL_QUIET_SECONDS if finding.verdict is Verdict.FATAL else _QUIET_SECONDS
        times = self._enqueued_at[finding.verdict]
        while times and now - times[oldest := next(iter(times))] >= quiet:
            del times[oldest]
        is_repeat = finding.key in times or len(times) >= _MAX_DISTINCT
        if finding.verdict is Verdict.APP_FAULT:
            self._suppressed = finding if is_repeat else None
        if is_repeat:
            return False
        times[finding.key] = now
        self.waiting.append(entry)
        self._add_active(entry, now)
        if len(self.waiting) > MAX_WAITING:
            self.waiting.remove(dropped := _least_needed(self.waiting))
            # Sent later, out of its order, it would make the controller skip those before it.
            self._active.pop(dropped, None)
        return True

    def _add_active(self, entry: Entry, now: float) -> None:
        finding = entry.finding
        if finding.verdict < Verdict.DEGRADED and not _is_an_end(finding):
            return
        for earlier in list(self._active):
            known = earlier.finding
            if known.key == finding.key and finding.verdict is Verdict.FATAL:
                return
            if known.key == finding.key:
                del self._active[earlier]
            elif _ends(finding, known):
                del self._active[earlier]
                # If it comes back, that is not a repeat.
                self._enqueued_at[known.verdict].pop(known.key, None)
        self._active[entry] = now
        if len(self._active) > _MAX_ACTIVE:
            del self._active[_least_needed(list(self._active))]

    def _forget(self, is_fixed: Callable[[Entry], bool]) -> None:
        """Saves at once, or a restart could bring them back."""
        self._active = {entry: at for entry, at in self._active.items() if not is_fixed(entry)}
        self._unsaved = True
        self.save()


def first_start_findings(lines: Iterable[str], reading: NvmlReading) -> list[Finding]:
    """What an agent that has never run here makes of the lines already in the kernel log."""
    old: dict[Any, Finding] = {}
    for finding in filter(None, map(xid.Scanner().take, lines)):
        _take_old(old, finding)
    checked = filter(None, (old_lines.check(line, reading) for line in old.values()))
    return [*{finding.key: finding for finding in checked}.values()]


def _take_old(old: dict[Any, Finding], finding: Finding) -> None:
    if finding.verdict >= Verdict.DEGRADED:
        if len(old) < _MAX_OLD * (2 if finding.verdict is Verdict.FATAL else 1):
            old.setdefault(finding.key, finding)
    elif finding.scope is Scope.RECOVERY:
        for key in [key for key, earlier in old.items() if _ends(finding, earlier)]:
            del old[key]


def _is_an_end(finding: Finding) -> bool:
    is_withdrawal = (finding.scope, finding.verdict) == (Scope.RECOVERY, Verdict.IGNORE)
    return is_withdrawal or finding.code == GPU_RESET


def _ends(later: Finding, earlier: Finding) -> bool:
    """By the controller's rules: a request that is fatal takes a reset to undo."""
    if later.code == GPU_RESET:
        return earlier.pci == later.pci or (not earlier.pci and earlier.remedy == "reset")
    is_same_request = (later.code, later.pci) == (earlier.code, earlier.pci)
    verdicts = {later.verdict, earlier.verdict}
    is_reversal = verdicts == {Verdict.IGNORE, Verdict.DEGRADED}
    return is_same_request and later.scope is Scope.RECOVERY and is_reversal


def _least_needed(entries: list[Entry]) -> Entry:
    """The first of the worst is likeliest to be the cause, so the last of the mildest goes."""
    return min(reversed(entries), key=lambda entry: entry.finding.verdict)


def _entries(stored: list[Any]) -> list[Entry]:
    return [Entry(boot, sequence, Finding.from_stored(fields)) for boot, sequence, fields in stored]


def _stored(entries: list[Entry]) -> list[Any]:
    return [(e.boot_id, e.sequence, dataclasses.asdict(e.finding)) for e in entries]
