"""The shape of an NVL72 rack, and the names that simulated and replayed racks are given."""

from dataclasses import dataclass

TRAYS_PER_RACK = 18
GPU_ADDRESSES = ("0008:01:00", "0009:01:00", "0018:01:00", "0019:01:00")
LINKS_PER_GPU = 18
#: Each has two chips, and link N of every GPU ends at chip N.
SWITCH_TRAYS = 9


@dataclass(frozen=True)
class Place:
    #: From 1, as in names.
    rack: int
    #: From 0, as NVML counts.
    tray: int

    @property
    def rack_name(self) -> str:
        return f"r{self.rack:03}"

    @property
    def name(self) -> str:
        return f"{self.rack_name}-n{self.tray + 1:02}"

    @property
    def chassis_serial(self) -> str:
        return f"182{self.rack:010}"

    @property
    def slot(self) -> int:
        return self.tray + 10

    @property
    def switch_names(self) -> list[str]:
        return [f"{self.rack_name}-sw{number + 1}" for number in range(SWITCH_TRAYS)]

    def board_serial(self, gpu: int) -> str:
        """Two GPUs share a board."""
        return f"156{self.rack:06}{self.tray:02}{gpu // 2:02}"

    def nic_guid(self, rail: int) -> str:
        return f"a088c2{self.rack:04x}{self.tray:02x}{rail:04x}"


def places(racks: int) -> list[Place]:
    return [Place(rack + 1, tray) for rack in range(racks) for tray in range(TRAYS_PER_RACK)]
