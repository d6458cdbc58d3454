"""Sending telemetry to the leader or its worker. A failure here never ends the Control stream."""

import asyncio
import contextlib
import random

import grpc

from nvl.agent.config import AgentConfig
from nvl.agent.health.monitor import Monitor
from nvl.common.leader_watch import dial
from nvl.common.service import run_together, wait_for_event
from nvl.common.tables import Table, pack
from nvl.proto.v1 import telemetry_pb2 as pb
from nvl.proto.v1.telemetry_pb2_grpc import TelemetryStub

#: How long the leader is used in place of a worker that cannot be reached.
_FALLBACK_SECONDS = 60
_LONGEST_PAUSE_SECONDS = 300


class Publisher:
    def __init__(
        self,
        config: AgentConfig,
        monitor: Monitor,
        leader: grpc.aio.Channel,
        credentials: grpc.ChannelCredentials,
    ) -> None:
        self._config, self._monitor = config, monitor
        self._leader, self._credentials = leader, credentials
        self._worker = ""
        self._rerouted = asyncio.Event()

    def send_to(self, worker: str) -> None:
        """`worker` is a telemetry worker's address, or empty for the leader."""
        self._worker = worker
        self._rerouted.set()

    async def run(self) -> None:
        while True:
            self._rerouted.clear()
            await run_together(self._rerouted.wait(), self._follow_route(self._worker))

    async def _follow_route(self, worker: str) -> None:
        if not worker:
            await self._to_leader()
        async with dial([worker], self._credentials) as dialled:
            while await self._stream(dialled.channels[worker]):
                pass
        await run_together(asyncio.sleep(_FALLBACK_SECONDS), self._to_leader())

    async def _to_leader(self) -> None:
        while True:
            if not await self._stream(self._leader):
                await asyncio.sleep(self._config.send_seconds)

    async def _stream(self, channel: grpc.aio.Channel) -> bool:
        """Returns False if it broke, and True once any pause that it ended with is over."""
        await asyncio.sleep(random.uniform(0.2, 1) * self._config.sample_seconds)
        call = TelemetryStub(channel).Publish()
        sent: dict[str, Table] = {}
        try:
            # What a write raises once its call has ended.
            with contextlib.suppress(asyncio.InvalidStateError):
                while True:
                    await call.write(self._new_sample(sent))
                    await wait_for_event(self._monitor.errors_moved, self._config.send_seconds)
            await asyncio.sleep(min((await call).pause_seconds, _LONGEST_PAUSE_SECONDS))
        except grpc.aio.AioRpcError:
            return False
        finally:
            call.cancel()
        return True

    def _new_sample(self, sent: dict[str, Table]) -> pb.Sample:
        sample = pb.Sample()
        for kind, table in self._monitor.tables().items():
            last = sent.get(kind)
            if last is None or table.read_at_seconds > last.read_at_seconds:
                getattr(sample, kind).CopyFrom(pack(table, last))
                sent[kind] = table
        return sample
