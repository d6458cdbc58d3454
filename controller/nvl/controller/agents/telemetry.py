"""The Telemetry service: keeps each node's latest counters, and feeds the scale-out detector."""

import random
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from nvl.common.tables import BLIND, Table, unpack
from nvl.controller.rpc.interceptor import Context, caller
from nvl.controller.rpc.rate_limits import Overload, allowances
from nvl.core.state.inputs import Invalid
from nvl.proto.v1 import operator_pb2, telemetry_pb2
from nvl.proto.v1.telemetry_pb2_grpc import TelemetryServicer

Kind = Literal["gpus", "links", "ports"]
_KINDS: tuple[Kind, ...] = ("gpus", "links", "ports")
_STALE_SECONDS = 60
_SAMPLES_A_SECOND, _BURST = 20, 100
#: In seconds: the least and the most.
_PAUSE = 15, 30
_SHORTEST_WINDOW_SECONDS = 0.001


class Window(NamedTuple):
    """How much each of a row's readable counters rose, and over how long."""

    seconds: float
    rises: dict[str, int]


@dataclass(frozen=True)
class _Latest:
    table: Table
    previous: Table | None
    received_at: float

    def window(self, row: int) -> Window | None:
        if self.previous is None or not self.previous.same_shape(self.table):
            return None
        seconds = self.table.read_at_seconds - self.previous.read_at_seconds
        before = self.previous.row(row)
        rises = {
            name: value - before[name]
            for name, value in self.table.row(row).items()
            if name in before and before[name] <= value < BLIND
        }
        return Window(seconds, rises) if seconds > 0 else None

    def total_rate(self, column: str) -> float | None:
        """How fast the column rises, over all rows that can be read."""
        before, table = self.previous, self.table
        if before is None or not before.same_shape(table) or column not in table.columns:
            return None
        pairs = zip(before.column(column), table.column(column), strict=True)
        rises = [new - old for old, new in pairs if old <= new < BLIND]
        seconds = table.read_at_seconds - before.read_at_seconds
        return sum(rises) / seconds if rises and seconds >= _SHORTEST_WINDOW_SECONDS else None


@dataclass
class Feed:
    """What one stream has delivered."""

    latest: dict[Kind, _Latest] = field(default_factory=dict)

    def take(self, sample: telemetry_pb2.Sample) -> None:
        for kind in _KINDS:
            if sample.HasField(kind):
                previous = self.latest[kind].table if kind in self.latest else None
                try:
                    table = unpack(getattr(sample, kind), previous)
                except ValueError as error:
                    raise Invalid(f"malformed sample: {error}") from None
                self.latest[kind] = _Latest(table, previous, time.monotonic())


class Telemetry(TelemetryServicer):
    def __init__(self, on_ports: Callable[[str, Table], None]) -> None:
        self._on_ports = on_ports
        self._overload = Overload()
        self._allowances = allowances(_SAMPLES_A_SECOND, _BURST)
        self.feeds: dict[str, Feed] = {}
        #: How many streams have been ended to shed load.
        self.shed = 0

    async def run(self) -> None:
        await self._overload.watch()

    async def Publish(
        self, samples: AsyncIterator[telemetry_pb2.Sample], context: Context
    ) -> telemetry_pb2.PublishResponse:
        node, feed = caller(context).name, Feed()
        allowance = self._allowances[node]
        try:
            async for sample in samples:
                if not (is_flood := allowance.spend()):
                    feed.take(sample)
                    self.adopt(node, feed, sample)
                # Reading a message is most of its cost, so only a sender that pauses saves any.
                if is_flood or self._overload.must_shed():
                    self.shed += 1
                    return telemetry_pb2.PublishResponse(pause_seconds=random.uniform(*_PAUSE))
        finally:
            self.drop(node, feed)
        return telemetry_pb2.PublishResponse()

    def adopt(self, node: str, feed: Feed, sample: telemetry_pb2.Sample) -> None:
        """Once the feed has taken the sample."""
        self.feeds[node] = feed
        if sample.HasField("ports"):
            self._on_ports(node, feed.latest["ports"].table)

    def drop(self, node: str, feed: Feed) -> None:
        if self.feeds.get(node) is feed:
            del self.feeds[node]

    def _fresh(self, node: str, kind: Kind) -> _Latest | None:
        latest = self.feeds.get(node, Feed()).latest.get(kind)
        return latest if latest and time.monotonic() - latest.received_at < _STALE_SECONDS else None

    def traffic(self, node: str, kind: Kind) -> tuple[float, float] | None:
        """The bytes a second that all of its links, or ports, send and receive."""
        if (latest := self._fresh(node, kind)) is None:
            return None
        sent, received = latest.total_rate("tx_bytes"), latest.total_rate("rx_bytes")
        return None if sent is None or received is None else (sent, received)

    def readings(self, node: str, kind: Kind) -> list[operator_pb2.Reading]:
        if (latest := self._fresh(node, kind)) is None:
            return []
        readings = []
        for row, name in enumerate(latest.table.rows):
            reading = operator_pb2.Reading(name=name)
            for column, value in latest.table.row(row).items():
                if value == BLIND:
                    reading.blind.append(column)
                else:
                    reading.values[column] = value
            if window := latest.window(row):
                for column in {"tx_bytes", "rx_bytes"} & window.rises.keys():
                    reading.values[f"{column}_per_second"] = window.rises[column] / window.seconds
            readings.append(reading)
        return readings

    def table(self, node: str, kind: Kind) -> Table | None:
        return latest.table if (latest := self._fresh(node, kind)) else None
