"""What the node's counters show of a run: whether its traffic has stopped, and its load."""

from collections.abc import Mapping
from dataclasses import dataclass

from nvl.agent.runs.load import LoadWatch
from nvl.common.tables import BLIND, Table
from nvl.proto.v1 import control_pb2 as pb

#: A lower rate is background traffic, and no sign of work.
_BUSY_BYTES_PER_SECOND = 10e6
#: Traffic has collapsed below this share of the usual.
_COLLAPSED = 0.01
#: The usual rate is an average over about this many seconds of work.
_MEMORY_SECONDS = 600
_STALE_SECONDS = 60


@dataclass(eq=False)
class _Flow:
    """All that the node sends on one network."""

    table: Table
    usual: float = 0
    busy_seconds: float = 0
    #: None while its counters cannot tell.
    is_busy: bool | None = None
    rate: float = 0

    def state(self, now: float) -> bool | None:
        return self.is_busy if now - self.table.read_at_seconds < _STALE_SECONDS else None

    def take(self, table: Table) -> None:
        last, seconds = self.table, table.read_at_seconds - self.table.read_at_seconds
        if seconds <= 0:
            return
        self.table, self.is_busy = table, None
        if not table.same_shape(last):
            return
        pairs = list(zip(last.column("tx_bytes"), table.column("tx_bytes"), strict=True))
        rises = [after - before for before, after in pairs if before <= after < BLIND]
        self.rate = rate = sum(rises) / seconds
        if rate >= max(_BUSY_BYTES_PER_SECOND, _COLLAPSED * self.usual):
            self.is_busy, self.busy_seconds = True, self.busy_seconds + seconds
            weight = min(1, seconds / min(self.busy_seconds, _MEMORY_SECONDS))
            self.usual += weight * (rate - self.usual)
        elif rises and len(rises) >= sum(min(pair) < BLIND for pair in pairs):
            # A counter that has just gone blind, or back to zero, may be the one that is busy.
            self.is_busy = False


class TrafficWatch:
    """Follows the traffic of one run."""

    def __init__(self, learning_seconds: float) -> None:
        self._learning_seconds = learning_seconds
        self._flows: dict[str, _Flow] = {}
        self._busy_at: float | None = None
        self._longest_seconds = 0.0
        #: When it last had any traffic or output, and how much output that was.
        self._stirred_at: float | None = None
        self._output_bytes = 0
        self._load = LoadWatch()

    def describe(
        self, tables: Mapping[str, Table], now: float, progress: pb.Progress, output_bytes: int = 0
    ) -> None:
        """Call after the run's own steps have been filled in, which say more than its traffic."""
        for kind in ("links", "ports"):
            if (table := tables.get(kind)) and "tx_bytes" in table.columns:
                self._flows.setdefault(kind, _Flow(table)).take(table)
        fresh = {k: t for k, t in tables.items() if now - t.read_at_seconds < _STALE_SECONDS}
        rates = {k: f.rate for k, f in self._flows.items() if k in fresh and f.is_busy is not None}
        self._load.describe(fresh, rates, now, progress.load)
        known = [self._flows[kind] for kind in rates]
        if not progress.HasField("training"):
            self._describe_idle_time(now, progress)
        is_stirring = any(flow.is_busy for flow in known) or output_bytes != self._output_bytes
        is_blind = not known or any(f.busy_seconds and f not in known for f in self._flows.values())
        if is_stirring or is_blind or self._stirred_at is None:
            self._stirred_at, self._output_bytes = now, output_bytes
        if not (is_blind or progress.HasField("idle_seconds") or progress.training.phase == "done"):
            progress.quiet_seconds = now - self._stirred_at

    def _describe_idle_time(self, now: float, progress: pb.Progress) -> None:
        """Sets nothing until the usual rate is known, or while a busy counter cannot be read."""
        states = [flow.state(now) for flow in self._flows.values() if flow.busy_seconds]
        if not any(states) and None in states:
            self._busy_at = None
            return
        if self._busy_at is None:
            self._busy_at = now
        if not any(flow.busy_seconds >= self._learning_seconds for flow in self._flows.values()):
            self._busy_at = now
            return
        if any(states):
            self._longest_seconds = max(self._longest_seconds, now - self._busy_at)
            self._busy_at = now
        progress.idle_seconds = now - self._busy_at
        progress.longest_idle_seconds = self._longest_seconds
