"""The state of one simulated tray, and the faults that change it."""

import time
import uuid
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from pydantic import TypeAdapter

from nvl.agent.findings import Verdict
from nvl.common.files import replace_file
from nvl.common.nvl72 import GPU_ADDRESSES
from nvl.sim.layout import NIC_NAMES, BmcTrouble, HostTrouble, NvmlTrouble, SwitchTrouble

TRAINING_SECONDS = 2.0
POWER_LIMIT_WATTS = 1200
#: Made up, so that a boost can be tried.
MOST_POWER_WATTS = 1400
_HOT_SPEED = 0.7


@dataclass(frozen=True)
class Fault:
    """What `nvlctl sim inject` asks for. Its parts take effect in this order."""

    clear: bool = False
    kmsg: tuple[str, ...] = ()
    #: The GPU that the next fields apply to.
    gpu: int = 0
    gpu_lost: bool = False
    link_down: int | None = None
    link_degrading: int | None = None
    recovery_action: int | None = None
    access_timeout: bool = False
    nvml_fails: NvmlTrouble | None = None
    gpu_reset: bool = False
    #: These two affect a whole rack.
    switch_chip: int | None = None
    switch_trouble: SwitchTrouble | None = None
    #: The NICs that the next fields apply to.
    nics: tuple[str, ...] = NIC_NAMES
    nic_loss: float | None = None
    nic_stall: float | None = None
    #: NVLink and NIC traffic stops, as when a job hangs.
    idle: bool = False
    #: The share of their speed that the GPUs lose.
    slow: float | None = None
    hot: bool = False
    host: HostTrouble | None = None
    bmc_trouble: BmcTrouble | None = None
    leak: bool = False
    silence: bool = False
    power_off: bool = False
    reboot: bool = False
    #: The faults above happen before an agent has ever run.
    first_install: bool = False


@dataclass(frozen=True)
class Injection:
    nodes: tuple[str, ...]
    fault: Fault


INJECTION = TypeAdapter(Injection)


@dataclass
class Ramp:
    """A total that grows steadily, so that it need only be worked out when it is read."""

    rate: float = 0
    total: float = 0
    since: float = 0

    def now(self) -> float:
        return self.total + self.rate * (time.monotonic() - self.since)

    def set_rate(self, rate: float) -> None:
        self.total, self.since, self.rate = self.now(), time.monotonic(), rate


@dataclass
class NicState:
    #: Each in seconds: for how long, in all, it has lost every packet or has been stalled.
    loss: Ramp = field(default_factory=Ramp)
    stall: Ramp = field(default_factory=Ramp)


@dataclass
class GpuState:
    is_lost: bool = False
    needs_reset: bool = False
    #: NVML's number for what it asks for, unless it needs a reset.
    recovery_action: int = 0
    has_access_timeout: bool = False
    nvml_troubles: set[NvmlTrouble] = field(default_factory=set)
    down_links: set[int] = field(default_factory=set)
    #: By link.
    recoveries: dict[int, int] = field(default_factory=dict)
    #: The `busy_seconds` at which its counters last began from zero.
    reset_at: float = 0
    power_limit_watts: float = POWER_LIMIT_WATTS


def _new_gpus() -> list[GpuState]:
    return [GpuState() for _ in GPU_ADDRESSES]


@dataclass
class Hardware:
    """Kept on disk, because hardware does not change when its agent is killed."""

    boot_id: str
    #: On the monotonic clock, which all processes share.
    booted_at: float
    is_on: bool = True
    is_cut_off: bool = False
    nics: dict[str, NicState] = field(default_factory=lambda: {n: NicState() for n in NIC_NAMES})
    gpus: list[GpuState] = field(default_factory=_new_gpus)
    training_seconds: float = TRAINING_SECONDS
    most_power_watts: float = MOST_POWER_WATTS
    #: For how long, in all, it has had no traffic.
    idle: Ramp = field(default_factory=Ramp)
    #: These five outlast a reboot.
    slowness: float = 0
    is_hot: bool = False
    host_troubles: set[HostTrouble] = field(default_factory=set)
    bmc_trouble: BmcTrouble | None = None
    has_leak: bool = False
    #: Its rack's, of which each tray has a copy.
    dead_chips: set[int] = field(default_factory=set)
    switch_trouble: SwitchTrouble | None = None
    #: This boot's latest kernel log records, and how many there have been.
    records: list[str] = field(default_factory=list)
    record_count: int = 0
    #: The worst that this boot has logged. Only a reboot ends it.
    worst: Verdict = Verdict.IGNORE

    @classmethod
    def running(cls) -> Self:
        """A tray that has been up for an hour."""
        return cls(str(uuid.uuid4()), time.monotonic() - 3600)

    @property
    def uptime_seconds(self) -> float:
        return time.monotonic() - self.booted_at

    @property
    def busy_seconds(self) -> float:
        until = self.idle.since if self.idle.rate else time.monotonic()
        return until - self.booted_at - self.idle.total

    @property
    def speed(self) -> float:
        return (1 - self.slowness) * (_HOT_SPEED if self.is_hot else 1)

    @property
    def is_link_training(self) -> bool:
        return self.uptime_seconds < self.training_seconds

    def boot(self) -> None:
        self.boot_id, self.booted_at, self.is_on = str(uuid.uuid4()), time.monotonic(), True
        self.records, self.record_count, self.worst = [], 0, Verdict.IGNORE
        self.gpus, self.idle = _new_gpus(), Ramp()
        for nic in self.nics.values():
            for ramp in (nic.loss, nic.stall):
                ramp.total, ramp.since = 0, self.booted_at

    def links_down(self, gpu: int) -> set[int]:
        return self.gpus[gpu].down_links | self.dead_chips

    def clear(self) -> None:
        self.is_cut_off, self.slowness, self.is_hot = False, 0, False
        self.host_troubles, self.bmc_trouble, self.has_leak = set(), None, False
        self.idle.set_rate(0)
        for gpu in self.gpus:
            gpu.has_access_timeout, gpu.nvml_troubles = False, set()
        for nic in self.nics.values():
            nic.loss.set_rate(0)
            nic.stall.set_rate(0)


_HARDWARE = TypeAdapter(Hardware)


def save_hardware(folder: Path, hardware: Hardware) -> None:
    replace_file(folder / "hardware.json", _HARDWARE.dump_json(hardware))
    replace_file(folder / "speed", b"%d\n" % round(100 * hardware.speed), mode=0o644)


def load_hardware(folder: Path) -> Hardware:
    return _HARDWARE.validate_json((folder / "hardware.json").read_bytes())
