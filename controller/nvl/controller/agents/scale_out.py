"""Running the scale-out detector, and telling the core of each change in what it blames."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator
from typing import NamedTuple

from nvl.controller.store.interface import StoreError
from nvl.controller.store.writer import Writer
from nvl.core.state.hardware import Hardware
from nvl.core.state.inputs import ScaleOutFault, ScaleOutFaultEnded
from nvl.core.state.view import ClusterView
from nvl.scaleout.cabling.leaves import Adapter, Cabling
from nvl.scaleout.detection.causes import Cause
from nvl.scaleout.detection.detector import Counters, Detector
from nvl.scaleout.detection.localise import ALERTS
from nvl.scaleout.detection.thresholds import Thresholds

_JUDGE_SECONDS = 1
# Figures move with every sample, and are not worth a commit each time.
_REFRESH_SECONDS = 60
# The core takes inputs that come together in one commit, which has a bounded size.
_INPUTS_AT_ONCE = 8


class _Place(NamedTuple):
    rack: str
    hardware: Hardware
    cleared: int


class _Told(NamedTuple):
    #: The parts of a fault whose change must reach the core at once.
    outline: object
    at: float


class ScaleOut:
    """Its clock is `time.monotonic`."""

    def __init__(self, writer: Writer, thresholds: Thresholds, cabling: Cabling) -> None:
        self._writer, self._cabling = writer, cabling
        # Laying a large fleet out afresh takes a while, so a thread does it, under this lock.
        self._lock = asyncio.Lock()
        self._begin(thresholds)

    def _begin(self, thresholds: Thresholds) -> None:
        detector = Detector(thresholds)
        detector.set_cabling(self._cabling)
        self._detector = detector
        self._places: dict[str, _Place] = {}
        self._jobs: dict[str, str] = {}
        self._has_restored = False
        self._told: dict[str, _Told] = {}

    def observe(self, node: str, table: Counters) -> None:
        self._detector.observe(node, table)

    @contextlib.asynccontextmanager
    async def reading(self) -> AsyncIterator[Detector]:
        async with self._lock:
            yield self._detector

    async def set_thresholds(self, thresholds: Thresholds) -> None:
        """A new detector carries on from the alerts, as after a restart."""
        async with self._lock:
            await asyncio.to_thread(self._begin, thresholds)

    async def set_cabling(self, cabling: Cabling) -> None:
        """Must not be cancelled: its thread would run on without the lock."""
        async with self._lock:
            self._cabling = cabling
            await asyncio.to_thread(self._detector.set_cabling, cabling)
            await self._follow_cluster()

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_JUDGE_SECONDS)
            # Whatever could not be stored is sent again the next time.
            with contextlib.suppress(StoreError):
                await self.judge(time.monotonic())

    async def judge(self, now: float) -> None:
        async with self._lock:
            await self._follow_cluster()
            causes = {cause.key: cause for cause in self._detector.judge(now)}
            current = causes.keys() | self._detector.undecided
            async with self._writer.reading() as cluster:
                firing = {key: a for key, a in cluster.alerts.items() if a.name in ALERTS}
            ended = [
                ScaleOutFaultEnded(a.name, a.subject, self._detector.is_shared(a.name, a.subject))
                for key, a in firing.items()
                if key not in current
            ]
        told = {}
        # New alerts go first, so that a fault is never without one while its blame widens.
        news: list[ScaleOutFault | ScaleOutFaultEnded] = []
        for key, cause in causes.items():
            last, outline = self._told.get(key) if key in firing else None, self._outline(cause)
            if last is None or last.outline != outline or now >= last.at + _REFRESH_SECONDS:
                news.append(fault_of(cause))
                last = _Told(outline, now)
            told[key] = last
        news += ended
        for start in range(0, len(news), _INPUTS_AT_ONCE):
            await asyncio.gather(*map(self._writer.apply, news[start : start + _INPUTS_AT_ONCE]))
        self._told = told

    def _outline(self, cause: Cause) -> object:
        jobs = set(map(self._jobs.get, cause.nodes))
        return cause.severity, cause.detection, cause.nodes, jobs

    async def _follow_cluster(self) -> None:
        async with self._writer.reading() as cluster:
            if not self._has_restored:
                self._detector.inherit(cluster.alerts.values())
                self._has_restored = True
            self._place_nodes(cluster)
        if self._detector.is_stale:
            await asyncio.to_thread(self._detector.rearrange)

    def _place_nodes(self, cluster: ClusterView) -> None:
        detector = self._detector
        self._jobs = {node: seat.job_id for node, seat in cluster.members.items()}
        detector.set_jobs(self._jobs)
        contacts = cluster.contacts.items()
        detector.absent = [
            n for n, contact in contacts if not contact.connected or n in cluster.silent
        ]
        for name in self._places.keys() - cluster.nodes.keys():
            detector.forget(name)
            del self._places[name]
        for name, node in cluster.nodes.items():
            rack = "" if node.rack_id is None else cluster.rack_name(node.rack_id)
            if (last := self._places.get(name)) == (rack, node.hardware, node.cleared):
                continue
            self._places[name] = _Place(rack, node.hardware, node.cleared)
            adapters = [Adapter(nic.name, nic.guid, nic.interface) for nic in node.hardware.nics]
            detector.place(name, rack, adapters)
            if last and last.cleared != node.cleared:
                detector.start_afresh(name)


def fault_of(cause: Cause) -> ScaleOutFault:
    return ScaleOutFault(
        cause.name, cause.labels, cause.severity, cause.annotations, cause.nodes, cause.detection
    )
