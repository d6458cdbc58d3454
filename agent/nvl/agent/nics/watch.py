"""Sampling the counters of the node's compute ports at regular intervals."""

import asyncio
import time
from array import array
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from nvl.agent.deadlines import Reader
from nvl.agent.nics import counters, rdma, roles
from nvl.agent.nics.sysfs import Sysfs
from nvl.agent.port_config import PortsConfig
from nvl.common.tables import Table
from nvl.proto.v1 import hardware_pb2

_REDISCOVER_SECONDS = 60
_SHORTEST_POLL_SECONDS = 0.05
#: Between samples further apart than this, a stall can wrap the wait counter to look like none.
_SPARSE_SECONDS = 2


class PortWatch:
    def __init__(
        self,
        config: PortsConfig,
        sysfs: Sysfs,
        on_change: Callable[[], None],
        on_errors: Callable[[], None],
    ) -> None:
        self._config = config
        self._sysfs = sysfs
        self._reader = Reader(config.read_timeout_seconds, blocks=sysfs.blocks)
        self._on_change = on_change
        self._on_errors = on_errors
        self._names: list[str] = []
        self._devices: dict[str, roles.Device] = {}
        self._inspected_at = float("-inf")
        self._has_unread = False
        self._watched: dict[str, counters.Totals] = {}
        self.table: Table | None = None
        #: Set once the ports have been read.
        self.is_read = asyncio.Event()

    def nics(self) -> list[hardware_pb2.Nic]:
        return [
            hardware_pb2.Nic(
                name=p.name,
                guid=p.guid,
                link_layer=p.link_layer,
                interface=p.interface,
                firmware=self._devices[p.device].firmware,
            )
            for p in (totals.port for totals in self._watched.values())
        ]

    def devices(self) -> list[str]:
        return [*dict.fromkeys(totals.port.device for totals in self._watched.values())]

    async def run(self, interval: Callable[[], float]) -> None:
        try:
            while True:
                last, table = self.table, await self.sample()
                self.table = table
                self.is_read.set()
                if last is None or last.rows != table.rows:
                    self._on_change()
                elif any(
                    table.column(name) != last.column(name) for name in counters.ERROR_COLUMNS
                ):
                    self._on_errors()
                await self._poll_waits(interval())
        finally:
            self._reader.close()

    async def sample(self, *, rediscover: bool = False) -> Table:
        await self._discover(
            rediscover or time.monotonic() > self._inspected_at + _REDISCOVER_SECONDS
        )
        watched = list(self._watched.values())
        readings = await self._reader.read(
            [(t.port.device, partial(rdma.read_port, self._sysfs, t.port)) for t in watched]
        )
        now, values = time.monotonic(), array("Q")
        for totals, reading in zip(watched, readings, strict=True):
            if reading and reading.state is None and totals.port.device not in self._names:
                # It has fallen off the bus.
                values.extend(totals.bare_row({"state": rdma.DOWN}))
            else:
                values.extend(totals.row(reading, now) if reading else totals.bare_row({}))
        return Table(tuple(self._watched), counters.COLUMNS, values, now)

    async def _discover(self, is_due: bool) -> None:
        if is_due:
            # Listing the class, unlike reading in it, asks no firmware.
            self._inspected_at, self._names = time.monotonic(), self._sysfs.names(rdma.CLASS)
        elif not self._has_unread:
            return
        due = [name for name in self._names if is_due or name not in self._devices]
        await self._reader.read([(name, partial(self._inspect, name)) for name in due])
        known = self._devices.copy()
        # A device that has gone keeps its place, unless it is back under another name.
        paths = {self._sysfs.real_path(f"{rdma.CLASS}/{n}/device"): n for n in self._names}
        devices = [d for n, d in known.items() if n in self._names or d.path not in paths]
        unread = [path for path, name in paths.items() if name not in known]
        self._has_unread = bool(unread)
        found = roles.classify(devices, self._config, unread)
        self._watched = {p.name: self._totals(p) for p in found if p.role is rdma.Role.COMPUTE}

    def _inspect(self, name: str) -> None:
        """Stores its own result, so that a device that is merely slow is found in the end."""
        device = roles.inspect(self._sysfs, name)
        if (known := self._devices.get(name)) is None:
            self._devices[name] = device
        elif device.ports:
            # A rail that slows down has a fault, and has not become the front end.
            self._devices[name] = replace(device, rate=max(device.rate, known.rate))

    def _totals(self, port: rdma.Port) -> counters.Totals:
        totals = self._watched.get(port.name)
        if totals is None or totals.port.guid != port.guid:
            return counters.Totals(port, self._config.wait_tick_bytes)
        # The old lists of files remember which of them must not be read again.
        known = {function.name: function for function in totals.port.functions if function.files}
        functions = tuple(known.get(function.name, function) for function in port.functions)
        totals.port = replace(port, files=totals.port.files or port.files, functions=functions)
        return totals

    async def _poll_waits(self, seconds: float) -> None:
        """Pass the time to the next sample, reading fast wait counters before they can wrap."""
        due = time.monotonic() + seconds
        # One early look at every port tells how fast each counter really runs.
        looks_at_all = seconds > _SPARSE_SECONDS
        while True:
            wraps = {
                totals: wrap
                for totals in self._watched.values()
                if (looks_at_all or totals.runs_fast) and (wrap := totals.wrap_seconds)
            }
            pause = max(_SHORTEST_POLL_SECONDS, min(wraps.values(), default=2 * seconds) / 2)
            if time.monotonic() + pause >= due:
                break
            await asyncio.sleep(pause)
            read = partial(rdma.read_counter, self._sysfs, column=rdma.WAIT)
            values = await self._reader.read(
                [(t.port.device, partial(read, t.port)) for t in wraps]
            )
            for totals, value in zip(wraps, values, strict=True):
                if value is not None:
                    totals.take_wait(value, time.monotonic())
            looks_at_all = False
        await asyncio.sleep(due - time.monotonic())
