"""The Relay service: the leader's side of telemetry workers, and which rack goes to which."""

import asyncio
import hashlib
from collections import Counter
from collections.abc import AsyncIterator, Callable

import structlog

from nvl.common.config import with_port
from nvl.controller.agents.telemetry import Feed, Telemetry
from nvl.controller.rpc.interceptor import Context, first
from nvl.core.state.inputs import Invalid
from nvl.proto.v1 import telemetry_pb2 as pb
from nvl.proto.v1.telemetry_pb2_grpc import RelayServicer

log = structlog.get_logger()

#: A worker sends every second, so one that is silent for this long is frozen or cut off.
_SILENCE_SECONDS = 10


class TelemetryWorkers:
    def __init__(self) -> None:
        #: By address, its open streams.
        self.streams: Counter[str] = Counter()
        self.on_change: Callable[[], None] = lambda: None

    def address_for(self, rack: str) -> str:
        """Empty for the leader itself. A worker that comes or goes moves only its own racks."""
        return max(
            self.streams,
            key=lambda address: hashlib.sha256(f"{address} {rack}".encode()).digest(),
            default="",
        )

    def count(self, address: str, change: int) -> None:
        self.streams += Counter({address: change})
        self.on_change()


class Relay(RelayServicer):
    def __init__(
        self, workers: TelemetryWorkers, telemetry: Telemetry, is_attached: Callable[[str], bool]
    ) -> None:
        self._workers, self._telemetry, self._is_attached = workers, telemetry, is_attached

    async def Forward(self, digests: AsyncIterator[pb.Digest], _: Context) -> pb.ForwardResponse:
        try:
            address = with_port((await first(digests)).address)
        except ValueError as error:
            raise Invalid(str(error)) from None
        feeds: dict[str, Feed] = {}
        self._workers.count(address, 1)
        log.info("worker_connected", address=address)
        try:
            while digest := await asyncio.wait_for(anext(digests, None), _SILENCE_SECONDS):
                self._take(digest, feeds)
        except TimeoutError:
            raise Invalid(f"the worker sent nothing for {_SILENCE_SECONDS} s") from None
        finally:
            self._workers.count(address, -1)
            log.info("worker_disconnected", address=address)
        return pb.ForwardResponse()

    def _take(self, digest: pb.Digest, feeds: dict[str, Feed]) -> None:
        self._telemetry.shed += digest.shed
        for node in digest.ended:
            if feed := feeds.pop(node, None):
                self._telemetry.drop(node, feed)
        for each in digest.samples:
            feed = feeds.get(each.node) or feeds.setdefault(each.node, Feed())
            feed.take(each.sample)
            # A worker knows nothing of revocations, but a revoked agent has no Control stream.
            if self._is_attached(each.node):
                self._telemetry.adopt(each.node, feed, each.sample)
