"""Watching the node's hardware: NVML, the kernel log, RDMA ports and the host."""

import asyncio
import contextlib
import random
import time
from array import array
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field

import structlog

from nvl.agent.config import AgentConfig
from nvl.agent.findings import Finding
from nvl.agent.gpus import symptoms
from nvl.agent.gpus.last_hour import LastHour
from nvl.agent.gpus.power import NvmlPower, PowerSource
from nvl.agent.gpus.readings import GpuIdentity, NvmlReading
from nvl.agent.gpus.source import GpuSource
from nvl.agent.gpus.tables import GpuTable, link_table
from nvl.agent.gpus.watch import GpuWatch
from nvl.agent.health.journal import Journal
from nvl.agent.host.parts import SERIAL_FILE, UUID_FILE
from nvl.agent.host.system import LocalSystem, System
from nvl.agent.host.watch import HostWatch
from nvl.agent.kernel.kmsg import KernelLog
from nvl.agent.nics.sysfs import Sysfs, read_line
from nvl.agent.nics.watch import PortWatch
from nvl.common.errors import NvlError
from nvl.common.service import run_together
from nvl.common.tables import Table
from nvl.proto.v1 import hardware_pb2

log = structlog.get_logger()

JOURNAL_FILE = "kernel-log.json"
_READS_PER_TURN = 64
_READS_PER_FLUSH = 16384
# Far more records than a kernel holds. Only an endless flood gets this far.
_BACKLOG_FLUSHES = 128
_COUNT_SECONDS = 5
_LINK_ERRORS = ("errors", "discards", "recoveries")


@dataclass(frozen=True)
class Machine:
    """The parts of a node that the simulator replaces. The kernel log's path is in the config."""

    boot_id: str
    gpus: GpuSource
    sysfs: Sysfs
    power: PowerSource = field(default_factory=NvmlPower)
    system: System = field(default_factory=LocalSystem)


class Monitor:
    def __init__(
        self, config: AgentConfig, machine: Machine, on_change: Callable[[], None]
    ) -> None:
        self._config = config
        self._machine = machine
        self._on_change = on_change
        self.gpus = GpuWatch(config.gpus, config.state_dir / "gpus.json", machine.boot_id)
        journal = config.state_dir / JOURNAL_FILE
        self.journal = Journal(journal, machine.boot_id, self._take_line)
        self._gpu_table, self.last_hour = GpuTable(), LastHour(config.state_dir / "last-hour.json")
        self.host = HostWatch(config.host, machine.system, machine.sysfs, on_change)
        self._host_facts = hardware_pb2.Hardware(
            kernel=machine.system.kernel(),
            host_serial=read_line(machine.sysfs, SERIAL_FILE),
            host_uuid=read_line(machine.sysfs, UUID_FILE),
        )
        #: The journal's counts, copied seldom so that a flood of lines does not flood the reports.
        self.line_counts: dict[str, int] = {}
        #: Whether a job has a run here.
        self.is_busy: Callable[[], bool] = lambda: False
        #: Set when an error counter moves.
        self.errors_moved = asyncio.Event()

        self._backlog_read, self._gpus_read = asyncio.Event(), asyncio.Event()
        self._nvml_lock = asyncio.Lock()
        self._ports = PortWatch(config.ports, machine.sysfs, on_change, self.errors_moved.set)
        self._saving: asyncio.TimerHandle | None = None
        self._counted_at = float("-inf")
        try:
            self._kernel_log = KernelLog(config.gpus.kernel_log)
        except OSError as error:
            raise NvlError(
                f"gpus.kernel_log: cannot read {config.gpus.kernel_log} ({error.strerror}); "
                "the agent needs it to see Xids, so run it as root"
            ) from None

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        try:
            await self._read_backlog()
            loop.add_reader(self._kernel_log, self._read_kernel_log, _READS_PER_TURN)
            await run_together(
                self._watch_gpus(), self._ports.run(self._interval), self._watch_host()
            )
        finally:
            loop.remove_reader(self._kernel_log)
            self._kernel_log.close()
            self._save_journal()
            self.gpus.save()
            self.last_hour.save()
            self.host.close()
            await self._machine.gpus.close()

    async def refresh(self) -> None:
        """Read the GPUs and the kernel log now."""
        await self._read_gpus()
        self._read_kernel_log(_READS_PER_FLUSH)
        if self.journal.release_application_fault():
            self._on_change()

    def clear(self) -> None:
        """For `nvlctl node clear`: forget the past, and accept the hardware as it now is."""
        self.gpus.clear()
        self.journal.clear()

    @contextlib.asynccontextmanager
    async def nvml_closed(self) -> AsyncIterator[None]:
        """The driver refuses to reset a GPU that NVML has open."""
        async with self._nvml_lock:
            await self._machine.gpus.close()
            yield
            self.gpus.expect_link_training()

    def gpu_users(self) -> frozenset[int] | None:
        """As of the last reading. None if that could not tell."""
        reading = self.gpus.reading
        if reading.problem and self._config.gpus.expected != 0:
            return None
        return frozenset(pid for gpu in reading.gpus for pid in gpu.users)

    async def fresh_gpu_users(self) -> frozenset[int] | None:
        await self._read_gpus()
        return self.gpu_users()

    def hardware(self) -> hardware_pb2.Hardware:
        gpus = [gpu.identity for gpu in self.gpus.reading.gpus]
        place = next((gpu for gpu in gpus if gpu.chassis_serial), GpuIdentity(0))
        view = hardware_pb2.Hardware(
            domain=self.gpus.health.domain,
            standalone=self.gpus.health.standalone,
            chassis_serial=place.chassis_serial,
            tray=place.tray,
            slot=place.slot,
            driver_version=self.gpus.reading.driver_version,
            nics=self._ports.nics(),
        )
        view.MergeFrom(self._host_facts)
        for gpu in gpus:
            view.gpus.add(
                index=gpu.index,
                uuid=gpu.uuid,
                name=gpu.name,
                pci=gpu.pci,
                serial=gpu.serial,
                link_count=gpu.link_count,
                vbios=gpu.vbios,
            )
        return view

    def tables(self) -> dict[str, Table]:
        """The latest of each table in telemetry.proto."""
        tables = {"ports": self._ports.table} if self._ports.table else {}
        if gpus := self._gpu_table.latest:
            tables |= {"gpus": gpus, "links": link_table(self.gpus)}
        return tables

    def save_journal_soon(self) -> None:
        """Soon and not now, so that a finding is on its way before the disk is waited for."""
        if self._saving is None:
            self._saving = asyncio.get_running_loop().call_later(0.1, self._save_journal)

    def _save_journal(self) -> None:
        if self._saving:
            self._saving.cancel()
        self._saving = None
        self.journal.save()

    async def _read_backlog(self) -> None:
        for _ in range(_BACKLOG_FLUSHES):
            for sequence, line in self._kernel_log.driver_records(_READS_PER_FLUSH):
                self.journal.take_backlog(sequence, line)
            if self._kernel_log.is_caught_up:
                break
            await asyncio.sleep(0)
        self.journal.end_backlog()
        self._backlog_read.set()
        self._on_change()

    def _read_kernel_log(self, max_reads: int) -> None:
        for sequence, line in self._kernel_log.driver_records(max_reads):
            if self.journal.take(sequence, line):
                self._on_change()
            self.save_journal_soon()

    def _take_line(self, finding: Finding) -> None:
        self.gpus.take_line(finding)
        self._gpu_table.take_line(finding)

    async def _watch_host(self) -> None:
        await self._ports.is_read.wait()
        await self.host.run(self._config.node, self._ports.devices)

    def _interval(self) -> float:
        """Uneven, so that neither a fleet nor a wrapping counter falls into step with it."""
        return self._config.sample_seconds * random.uniform(0.9, 1.1)

    async def _watch_gpus(self) -> None:
        while True:
            await self._read_gpus()
            self._gpus_read.set()
            self._take_line_counts()
            await asyncio.sleep(self._interval())

    def _take_line_counts(self) -> None:
        counts = {key: count for key, count in self.journal.counts.items() if count > 1}
        if counts != self.line_counts and time.monotonic() - self._counted_at > _COUNT_SECONDS:
            self.line_counts, self._counted_at = counts, time.monotonic()
            self._on_change()

    async def _read_gpus(self) -> None:
        # The first reading makes the node ready, so the kernel log's findings must come first.
        await self._backlog_read.wait()
        async with self._nvml_lock:
            reading = await self._machine.gpus.read()
        # A GPU that asks for a reset has logged why, and the two must be reported together.
        self._read_kernel_log(_READS_PER_TURN)
        last, last_health = self.gpus.reading, self.gpus.health
        for finding in self.gpus.take(reading, is_busy=self.is_busy()):
            self.journal.add(finding)
            self.save_journal_soon()
            self._on_change()
        self._gpu_table.take(reading, self.journal.counts)
        if self._gpu_table.latest:
            self.last_hour.add(self._gpu_table.latest)
        health = self.gpus.health
        is_starting = reading.problem or any(map(symptoms.is_joining, reading.gpus))
        if not (is_starting and health.not_ready) and self.journal.check_old_lines(reading):
            self.save_journal_soon()
            self._on_change()
        if health.not_ready != last_health.not_ready:
            log.info("readiness_changed", ready=not health.not_ready, cause=health.not_ready)
        if health != last_health or _identities_and_use(reading) != _identities_and_use(last):
            self._on_change()
        if last.gpus and _link_errors(reading) != _link_errors(last):
            self.errors_moved.set()

    async def first_readings(self, timeout_seconds: float) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout_seconds):
                await self._gpus_read.wait()
                await self.host.is_read.wait()


def _identities_and_use(reading: NvmlReading) -> list[tuple[GpuIdentity, bool]]:
    return [(gpu.identity, bool(gpu.users)) for gpu in reading.gpus]


def _link_errors(reading: NvmlReading) -> list["array[int]"]:
    return [
        values
        for gpu in reading.gpus
        for column, values in gpu.links.items()
        if column.endswith(_LINK_ERRORS)
    ]
