"""What a node is made of, and its GPUs' past readings.

Their fields are the stored format: add only fields that have defaults.
"""

from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True, slots=True)
class Gpu:
    index: int
    uuid: str = ""
    name: str = ""
    pci: str = ""
    serial: str = ""
    link_count: int = 0
    vbios: str = ""


@dataclass(frozen=True, slots=True)
class Nic:
    name: str
    guid: str = ""
    link_layer: str = ""
    interface: str = ""
    firmware: str = ""


@dataclass(frozen=True, slots=True)
class Hardware:
    domain: str = ""
    standalone: bool = False
    chassis_serial: str = ""
    tray: int | None = None
    slot: int | None = None
    driver_version: str = ""
    gpus: tuple[Gpu, ...] = ()
    nics: tuple[Nic, ...] = ()
    kernel: str = ""
    host_serial: str = ""
    host_uuid: str = ""


class GpuSample(NamedTuple):
    """As in hardware.proto. A tuple is stored without its names, in a quarter of the room."""

    at: int
    gpu: int
    utilization_percent: int | None = None
    power_watts: int | None = None
    nvlink_sent_megabytes_per_second: int | None = None
    memory_used_mib: int | None = None
    temperature_celsius: int | None = None
    clock_mhz: int | None = None
    throttled_percent: int | None = None
