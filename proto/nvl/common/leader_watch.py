"""Finding the controller that leads, by watching the health that each one announces."""

import asyncio
import contextlib
import random
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Any

import grpc
import structlog

from nvl.common.service import wait_for_event
from nvl.common.tls import LEADER_SERVICE, STREAM_OPTIONS

log = structlog.get_logger()


class LeaderWatch:
    def __init__(self, channels: Mapping[str, grpc.aio.Channel]) -> None:
        self.channels = channels
        #: Those that say that they lead, the latest last: a frozen leader never takes it back.
        self._claims = dict.fromkeys(channels if len(channels) == 1 else ())
        self._changed = asyncio.Event()

    async def leader(self) -> str:
        while not self._claims:
            await wait_for_event(self._changed, None)
        return [*self._claims][-1]

    async def until_leader_changes(self, address: str) -> None:
        while await self.leader() == address:
            await wait_for_event(self._changed, None)

    async def watch(self, address: str) -> None:
        from grpc_health.v1 import health_pb2, health_pb2_grpc

        stub: Any = health_pb2_grpc.HealthStub(self.channels[address])
        told = False
        while True:
            try:
                async for answer in stub.Watch(
                    health_pb2.HealthCheckRequest(service=LEADER_SERVICE)
                ):
                    told = False
                    self._note(address, is_leading=answer.status == answer.SERVING)
            except grpc.aio.AioRpcError as error:
                if not told:
                    log.warning("controller_unreachable", controller=address, cause=error.details())
                told = True
            self._note(address, is_leading=False)
            await asyncio.sleep(random.uniform(0.25, 0.75))

    def _note(self, address: str, *, is_leading: bool) -> None:
        self._claims.pop(address, None)
        self._claims |= {address: None} if is_leading else {}
        self._changed.set()


@contextlib.asynccontextmanager
async def dial(
    addresses: Sequence[str], credentials: grpc.ChannelCredentials
) -> AsyncIterator[LeaderWatch]:
    async with contextlib.AsyncExitStack() as stack:
        channels = {
            address: await stack.enter_async_context(
                grpc.aio.secure_channel(address, credentials, STREAM_OPTIONS)
            )
            for address in addresses
        }
        controllers = LeaderWatch(channels)
        for address in channels if len(channels) > 1 else ():
            stack.callback(asyncio.create_task(controllers.watch(address)).cancel)
        yield controllers
