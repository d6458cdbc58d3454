"""The types of an NVML reading. They are plain data, which the NVML child process pickles."""

from array import array
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

#: The same as nvl.common.tables.MISSING, whose module would bring protobuf into the child.
MISSING = 2**64 - 1

GPU_COLUMNS = (
    "temperature_celsius",
    "power_milliwatts",
    "clock_events",
    "ecc_corrected",
    "ecc_uncorrected",
    "remapped_corrected",
    "remapped_uncorrected",
    "remap_pending",
    "remap_failed",
    "recovery_action",
    "clock_mhz",
    "utilization_percent",
    "memory_used_bytes",
    "memory_total_bytes",
)

#: Keys of `GpuReading.errors`: the calls that ask for each group of fields.
MEMORY_CALL = "nvmlDeviceGetFieldValues(memory)"
RECOVERY_CALL = "nvmlDeviceGetFieldValues(recovery action)"
LINKS_CALL = "nvmlDeviceGetFieldValues(links)"
COUNTERS_CALL = "nvmlDeviceGetFieldValues(link counters)"


class NvmlCode(IntEnum):
    """The return codes that the agent tells apart."""

    INVALID_ARGUMENT = 2
    NOT_SUPPORTED = 3
    NO_PERMISSION = 4
    DRIVER_NOT_LOADED = 9
    TIMEOUT = 10
    LIBRARY_NOT_FOUND = 12
    FUNCTION_NOT_FOUND = 13
    GPU_IS_LOST = 15
    RESET_REQUIRED = 16
    DRIVER_MISMATCH = 18
    STRUCT_VERSION_MISMATCH = 25
    #: The agent's own: it has closed NVML for `nvl-agent without-nvml`.
    CLOSED = -1


class FabricState(IntEnum):
    UNSUPPORTED = 0
    NOT_STARTED = 1
    IN_PROGRESS = 2
    COMPLETED = 3


@dataclass(frozen=True, slots=True)
class Fabric:
    state: int
    status: int
    #: Empty for the zero UUID, which is no domain.
    cluster_uuid: str
    clique: int
    health_mask: int | None = None
    health_summary: int | None = None


@dataclass(frozen=True, slots=True)
class GpuIdentity:
    index: int
    uuid: str = ""
    name: str = ""
    pci: str = ""
    serial: str = ""
    link_count: int = 0
    chassis_serial: str = ""
    tray: int | None = None
    slot: int | None = None
    vbios: str = ""


class PcieLink(NamedTuple):
    """The most is what the GPU and its slot can do together. 0 is unknown."""

    lanes: int = 0
    most_lanes: int = 0
    #: As of the last time that the GPU was busy or at full speed. An idle one slows its link.
    generation: int = 0
    most_generation: int = 0


@dataclass(slots=True)
class GpuReading:
    identity: GpuIdentity
    #: None where the driver has no such call, or it failed.
    fabric: Fabric | None = None
    #: By name in GPU_COLUMNS. What is unsupported is absent.
    values: dict[str, int] = field(default_factory=dict)
    #: By column, a value or MISSING for each link. Empty where NVLink is unsupported.
    links: dict[str, "array[int]"] = field(default_factory=dict)
    #: By call, the NVML code of each failure other than a lack of support.
    errors: dict[str, int] = field(default_factory=dict)
    #: It is partitioned, which turns its NVLinks off. Only asked while some are not up.
    is_mig: bool = False
    #: The ids of the processes that compute on it.
    users: tuple[int, ...] = ()
    #: False if NVML would not say how many links it has, so that it may have more than are listed.
    are_links_counted: bool = True
    #: A memory channel or a TPC will be replaced by a spare at the next reset.
    is_repair_pending: bool = False
    #: It has had more uncorrectable SRAM errors than NVIDIA's field diagnostic allows.
    is_past_sram_threshold: bool = False
    pcie: PcieLink = field(default_factory=PcieLink)

    @property
    def key(self) -> str:
        """The key of its history. Unlike an index, it stays when another GPU goes missing."""
        return self.identity.uuid or self.identity.pci or str(self.identity.index)


@dataclass(slots=True)
class NvmlReading:
    read_at_seconds: float
    driver_version: str = ""
    gpus: list[GpuReading] = field(default_factory=list)
    #: Why NVML as a whole could not be read.
    problem: str = ""
    #: NVML's own code for the problem, or TIMEOUT for a call that hung.
    problem_code: int = 0


class Limit(NamedTuple):
    """A GPU's power limit, and the most that it can be set to."""

    gpu: int
    uuid: str
    watts: float
    most_watts: float
