"""Fetching the GPUs' last hour from a node: for a person, and for each of the node's incidents."""

import asyncio
import contextlib
import time
from collections.abc import Iterable
from typing import Any

from nvl.common.tables import HISTORY_SECONDS, HISTORY_STEP_SECONDS, MAX_HISTORY_SAMPLES
from nvl.controller.agents.control import Control, Unanswered
from nvl.controller.store.interface import StoreError
from nvl.controller.store.writer import Writer
from nvl.core.state.alert import Incident
from nvl.core.state.hardware import GpuSample
from nvl.core.state.inputs import HistoryRead
from nvl.core.state.view import ClusterView
from nvl.proto.v1 import hardware_pb2

_INCIDENT_SECONDS = 600
_MAX_INCIDENT_SAMPLES = 256
_LOOK_SECONDS = 1
_AT_ONCE = 8


class HistoryReader:
    def __init__(self, writer: Writer, control: Control) -> None:
        self._writer, self._control = writer, control

    async def read(self, node: str) -> list[GpuSample]:
        """By the controller's clock. Raises `Unanswered`."""
        history, ahead_seconds = await self._control.read_history(node)
        now = time.time()
        samples = (_sample(each, ahead_seconds) for each in history.samples[-MAX_HISTORY_SAMPLES:])
        return [sample for sample in samples if now - 2 * HISTORY_SECONDS < sample.at <= now + 1]

    async def run(self) -> None:
        """A node that died is asked when it is back, if that is within the hour."""
        while True:
            await asyncio.sleep(_LOOK_SECONDS)
            async with self._writer.reading() as cluster:
                due = [*_lacking_history(cluster)]
            for start in range(0, len(due), _AT_ONCE):
                await asyncio.gather(*map(self._attach, due[start : start + _AT_ONCE]))

    async def _attach(self, incident: Incident) -> None:
        since = incident.opened_at - _INCIDENT_SECONDS - HISTORY_STEP_SECONDS
        with contextlib.suppress(Unanswered, StoreError):
            samples = await self.read(incident.parts[0].node)
            before = [sample for sample in samples if since < sample.at <= incident.opened_at]
            await self._writer.apply(
                HistoryRead(incident.number, (*before[-_MAX_INCIDENT_SAMPLES:],))
            )


def _lacking_history(cluster: ClusterView) -> Iterable[Incident]:
    for incident in reversed(cluster.incidents.all.values()):
        if incident.opened_at < cluster.now.unix - HISTORY_SECONDS:
            return
        node = incident.parts[0].node if len(incident.parts) == 1 else ""
        if incident.history is None and node in cluster.nodes and cluster.is_heard(node):
            yield incident


def _sample(message: hardware_pb2.GpuSample, ahead_seconds: float) -> GpuSample:
    known = {field.name: value for field, value in message.ListFields()}
    known |= {"gpu": message.gpu, "at": round(message.at.seconds - ahead_seconds)}
    return GpuSample(**known)


def sample_to_proto(sample: GpuSample) -> hardware_pb2.GpuSample:
    fields: dict[str, Any] = sample._asdict() | {"at": {"seconds": sample.at}}
    return hardware_pb2.GpuSample(**fields)
