"""Asking the operating system about its kernel and its file systems."""

import os
from pathlib import Path
from typing import NamedTuple, Protocol


class Space(NamedTuple):
    """What an ordinary user may still have. A total of 0 means that there is no such limit."""

    free_bytes: int
    total_bytes: int
    free_files: int
    total_files: int


class System(Protocol):
    #: A file system's answers can hang, so they must stay off the event loop.
    blocks: bool

    def kernel(self) -> str: ...

    def space(self, path: str) -> Space:
        """It asks the file server, and makes an automounter mount the path. Raises OSError."""

    def real_path(self, path: str) -> str: ...

    def mount_table(self) -> str:
        """In the form of /proc/self/mountinfo."""


class LocalSystem:
    blocks = True

    def kernel(self) -> str:
        return os.uname().release

    def space(self, path: str) -> Space:
        seen = os.statvfs(path)
        unit = seen.f_frsize
        return Space(seen.f_bavail * unit, seen.f_blocks * unit, seen.f_favail, seen.f_files)

    def real_path(self, path: str) -> str:
        return os.path.realpath(path)

    def mount_table(self) -> str:
        return os.fsdecode(Path("/proc/self/mountinfo").read_bytes())
