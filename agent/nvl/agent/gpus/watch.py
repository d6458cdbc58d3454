"""Tracking the GPUs' health, counters and link history, and saving them across restarts."""

import dataclasses
import time
from array import array
from collections.abc import Callable
from pathlib import Path

import structlog

from nvl.agent import state
from nvl.agent.config import GpusConfig
from nvl.agent.findings import Finding, Scope, Verdict
from nvl.agent.gpus import counters, nvlink_trend
from nvl.agent.gpus.counters import Baseline
from nvl.agent.gpus.health import GpuHealth, GpuJudge, SeenHardware
from nvl.agent.gpus.nvlink_trend import History
from nvl.agent.gpus.readings import GpuReading, NvmlReading

log = structlog.get_logger()

# History and the counters that it was worked out from are saved together, so a crash in between
# loses nothing: the next start counts the same rises.
_SAVE_SECONDS = 10
_REVIEW_SECONDS = 600


class GpuWatch:
    def __init__(
        self, config: GpusConfig, path: Path, boot_id: str, clock: Callable[[], float] = time.time
    ) -> None:
        self._config = config
        self._path = path
        self._boot_id = boot_id
        self._clock = clock
        stored = state.load(path) or {}
        self._judge = GpuJudge(config, SeenHardware(**stored.get("seen", {})))
        self._history = History(**stored.get("history", {}))
        baselines = stored.get("baselines", {}) if stored.get("boot_id") == boot_id else {}
        self._baselines = {gpu: Baseline(**fields) for gpu, fields in baselines.items()}
        #: The last Assignment.cleared that was acted on.
        self.cleared: int = stored.get("cleared", 0)

        self.reading = NvmlReading(0)
        self.health = GpuHealth(not_ready="its GPUs have not been read yet")
        self._degrading: list[Finding] = []
        self._alarms: dict[tuple[str, int], int] = {}
        self._review_at = self._save_at = float("-inf")
        self._unsaved = False

    def take(self, reading: NvmlReading, *, is_busy: bool) -> list[Finding]:
        """Returns what has happened since the last reading. What holds now is in `health`."""
        # An agent's restart does not unsettle the links, if they had a baseline and are up now.
        is_first, was_settled = not self.reading.gpus, self._judge.is_settled
        health = self._judge.take(reading, is_busy=is_busy)
        is_settled = self._judge.is_settled and (was_settled or is_first)
        self.reading, now, findings = reading, reading.read_at_seconds, []
        self._unsaved |= self._judge.is_settled != was_settled
        for gpu in reading.gpus:
            baseline = self._baselines.setdefault(gpu.key, Baseline())
            changes = counters.advance(baseline, gpu, is_settled=is_settled)
            for pci, link in [alarm for alarm in self._alarms if alarm[0] == gpu.identity.pci]:
                changes.recoveries[link] += self._alarms.pop((pci, link))
            for link in changes.recoveries | changes.errors:
                rises = changes.recoveries[link], changes.errors[link]
                self._history.add(f"{gpu.key}/{link}", self._clock(), *rises)
                self._review_at, self._unsaved = now, True
            self._unsaved |= changes.needs_saving
            findings += changes.findings
        if now >= self._review_at and reading.gpus:
            self._review_at = now + _REVIEW_SECONDS
            self._degrading = nvlink_trend.review(
                self._history, reading.gpus, self._clock(), self._config
            )
        self.health = dataclasses.replace(health, conditions=(*health.conditions, *self._degrading))
        if self._unsaved and (findings or now >= self._save_at):
            self._save_at = now + _SAVE_SECONDS
            self.save()
        return findings

    def take_line(self, finding: Finding) -> None:
        """A kernel log alarm about a link's bit error rate counts as one recovery of that link."""
        if (finding.scope, finding.verdict) == (Scope.FABRIC, Verdict.DEGRADED):
            for alarm in ((finding.pci, link) for link in finding.links):
                if alarm in self._alarms or len(self._alarms) < 1024:
                    self._alarms[alarm] = self._alarms.get(alarm, 0) + 1

    def last_day(self, gpu: GpuReading) -> dict[str, "array[int]"]:
        """For each link, its recoveries and errors of the last 24 hours, where it counts any."""
        if "recoveries" not in gpu.links:
            return {}
        recoveries, errors = (array("Q", [0]) * gpu.identity.link_count for _ in range(2))
        for link in range(gpu.identity.link_count) if self._history.hours else ():
            rows = self._history.day(f"{gpu.key}/{link}", self._clock())
            recoveries[link] = min(sum(row[1] for row in rows), 2**63)
            errors[link] = min(sum(row[2] for row in rows), 2**63)
        return {"recoveries_last_day": recoveries, "errors_last_day": errors}

    def expect_link_training(self) -> None:
        self._judge.unsettle()
        self._judge.forget()

    def clear(self) -> None:
        """For `nvlctl node clear`: forget the past, and accept the hardware as it now is."""
        self._judge.seen, self._history = SeenHardware(), History()
        self._judge.forget()
        self._alarms.clear()
        self._review_at = float("-inf")

    def save(self) -> None:
        stored = {
            "boot_id": self._boot_id,
            "cleared": self.cleared,
            "seen": dataclasses.asdict(self._judge.seen),
            "history": vars(self._history),
            "baselines": {gpu: vars(baseline) for gpu, baseline in self._baselines.items()},
        }
        try:
            state.save(self._path, stored)
        except OSError as error:
            log.warning("gpu_history_not_saved", path=str(self._path), cause=error.strerror)
        self._unsaved = False
