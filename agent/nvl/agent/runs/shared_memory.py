"""Removing the files in /dev/shm of a run that was killed with no chance to do that itself.

They would hold the node's memory until its next boot. The kernel knows which control group paid for
each page, so no other file is touched. The supervisor imports this module, so it may import only
built-in modules.
"""

import contextlib
import ctypes
import os
import pwd
import sys

from nvl.agent.runs.control_groups import MEMORY, Group
from nvl.agent.runs.spawn import libc

_F_GET_SEALS, _PROT_READ, _MAP_SHARED, _MAP_POPULATE = 1034, 1, 1, 0x8000
#: Of an entry of /proc/self/pagemap, the page's frame. Only root is shown it.
_FRAME = (1 << 55) - 1


def remove_files(group: Group, user: str) -> None:
    """Call once its processes have ended, and before the group is removed."""
    with contextlib.suppress(OSError, KeyError):
        maker = pwd.getpwnam(user).pw_uid, os.stat(group.paths[MEMORY]).st_ino
        for _, _, names, folder in os.fwalk("/dev/shm/"):
            for name in names:
                with contextlib.suppress(OSError):
                    if _maker_of(name, folder) == maker:
                        os.unlink(name, dir_fd=folder)


def _maker_of(name: str, folder: int) -> tuple[int, int] | None:
    """The file's owner, and the inode of the group that paid for its first page."""
    descriptor = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
    try:
        # Only a file in memory has seals. Of one on a disk, a mere reader pays for the pages.
        if libc.fcntl(descriptor, _F_GET_SEALS) < 0:
            return None
        offset = 0
        # Space that is allocated and not yet written counts as a hole.
        with contextlib.suppress(OSError):
            offset = os.lseek(descriptor, 0, os.SEEK_DATA)
        return os.fstat(descriptor).st_uid, _payer_of(descriptor, offset)
    finally:
        os.close(descriptor)


def _payer_of(descriptor: int, offset: int) -> int:
    libc.mmap.restype = ctypes.c_long
    words = 0, 1, _PROT_READ, _MAP_SHARED | _MAP_POPULATE, descriptor, offset
    if (address := libc.mmap(*map(ctypes.c_long, words))) == -1:
        return 0
    try:
        frame = _entry("/proc/self/pagemap", address // os.sysconf("SC_PAGE_SIZE")) & _FRAME
        return frame and _entry("/proc/kpagecgroup", frame)
    finally:
        libc.munmap(ctypes.c_long(address), ctypes.c_long(1))


def _entry(path: str, index: int) -> int:
    with open(path, "rb", buffering=0) as file:
        return int.from_bytes(os.pread(file.fileno(), 8, 8 * index), sys.byteorder)
