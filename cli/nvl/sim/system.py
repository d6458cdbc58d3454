"""A tray's kernel, its local disk, and the file system that it shares with the others."""

import errno
import os

from nvl.agent.host.system import Space
from nvl.sim.hardware import Hardware
from nvl.sim.layout import SHARED_MOUNT, HostTrouble

_BYTES, _FILES = 2 << 40, 100_000_000


class SimulatedSystem:
    blocks = False

    def __init__(self, hardware: Hardware) -> None:
        self._hardware = hardware

    def kernel(self) -> str:
        return "6.14.0-1008-nvidia-64k"

    def space(self, path: str) -> Space:
        troubles, is_shared = self._hardware.host_troubles, path == SHARED_MOUNT
        if is_shared and HostTrouble.MOUNT_DEAD in troubles:
            raise OSError(errno.ETIMEDOUT, os.strerror(errno.ETIMEDOUT))
        is_full = HostTrouble.DISK_FULL in troubles and not is_shared
        return Space(0 if is_full else _BYTES // 2, _BYTES, _FILES // 2, _FILES)

    def real_path(self, path: str) -> str:
        return path

    def mount_table(self) -> str:
        troubles = self._hardware.host_troubles
        access = "ro" if HostTrouble.DISK_READ_ONLY in troubles else "rw"
        root = f"25 1 259:2 / / rw,relatime - ext4 /dev/nvme0n1p2 {access},errors=remount-ro\n"
        shared = f"90 25 0:52 / {SHARED_MOUNT} rw,relatime - nfs4 files:/export rw,hard\n"
        return root + shared * (HostTrouble.MOUNT_MISSING not in troubles)
