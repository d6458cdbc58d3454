"""Where a simulated cluster's files are, and the choices that `nvlctl sim` offers."""

import contextlib
import json
import os
from collections.abc import Iterator
from enum import StrEnum
from pathlib import Path

from nvl.common.errors import BadInput
from nvl.common.files import replace_file

MAX_RACKS = 256
NIC_NAMES = ("mlx5_0", "mlx5_1", "mlx5_2", "mlx5_3")
#: The file system that every simulated node mounts.
SHARED_MOUNT = "/shared"
#: In each node's folder.
AGENT_CONFIG = "agent.toml"


class NvmlTrouble(StrEnum):
    """The fields of a GPU that NVML fails to give."""

    MEMORY = "memory"
    RECOVERY = "recovery"
    LINKS = "links"
    COUNTERS = "counters"
    ALL = "all"


class SwitchTrouble(StrEnum):
    TIMEOUT = "timeout"
    LOGIN = "login"
    GARBAGE = "garbage"
    FAN = "fan"


class HostTrouble(StrEnum):
    DISK_FULL = "disk-full"
    DISK_READ_ONLY = "disk-read-only"
    MOUNT_DEAD = "mount-dead"
    MOUNT_MISSING = "mount-missing"
    MEMORY_ERRORS = "memory-errors"
    GPU_PCIE = "gpu-pcie"
    NIC_PCIE = "nic-pcie"
    OLD_DRIVER = "old-driver"


class BmcTrouble(StrEnum):
    TIMEOUT = "timeout"
    LOGIN = "login"
    GARBAGE = "garbage"
    #: It answers as another tray's BMC would, of a tray that is off.
    WRONG_TRAY = "wrong-tray"


class SimDir:
    def __init__(self, root: Path) -> None:
        self.root = root.resolve()
        #: Marks the folder as ours, and holds the number of racks.
        self.manifest = self.root / "sim.json"
        self.client_config = self.root / "nvlctl.toml"
        self.controller_config = self.root / "controller.toml"
        self.pki = self.root / "pki"
        self.nodes = self.root / "nodes"
        #: The switch trays' certificate, login and port, if they are served.
        self.switches = self.root / "switches"
        #: The same, of the BMCs.
        self.bmcs = self.root / "bmcs"

    @property
    def racks(self) -> int:
        racks = self.stored_racks()
        if racks is None:
            raise BadInput(
                f"{self.root} holds no simulated cluster; check --dir, or start one with `nvlctl "
                "sim up`"
            )
        return racks

    def stored_racks(self) -> int | None:
        """None if no simulated cluster has been here."""
        try:
            return int(json.loads(self.manifest.read_bytes())["racks"])
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (ValueError, KeyError, TypeError):
            raise BadInput(
                f"{self.manifest} is not the simulator's; choose another --dir"
            ) from None

    def store_racks(self, racks: int) -> None:
        replace_file(self.manifest, json.dumps({"racks": racks}).encode(), mode=0o644)

    @contextlib.contextmanager
    def socket_path(self) -> Iterator[str]:
        """Where the agents' host takes faults, by a path short enough for any socket."""
        descriptor = os.open(self.root, os.O_PATH | os.O_DIRECTORY)
        try:
            yield f"/proc/self/fd/{descriptor}/agents.sock"
        finally:
            os.close(descriptor)
