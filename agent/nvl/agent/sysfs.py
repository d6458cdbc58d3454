"""The agent's window on /sys."""

import os
from pathlib import Path
from typing import Protocol


class Sysfs(Protocol):
    """Paths are relative to /sys."""

    #: Reads go to firmware and can hang, so they must stay off the event loop.
    blocks: bool

    def read(self, path: str) -> bytes:
        """Raises OSError."""

    def names(self, path: str) -> list[str]:
        """A folder's entries; none if it cannot be listed."""

    def real_path(self, path: str) -> str: ...


class SysfsFolder:
    blocks = True

    def __init__(self, root: Path) -> None:
        self._root = str(root)

    def read(self, path: str) -> bytes:
        descriptor = os.open(f"{self._root}/{path}", os.O_RDONLY | os.O_NONBLOCK)
        try:
            return os.read(descriptor, 4096)
        finally:
            os.close(descriptor)

    def names(self, path: str) -> list[str]:
        try:
            return sorted(os.listdir(f"{self._root}/{path}"))
        except OSError:
            return []

    def real_path(self, path: str) -> str:
        return os.path.realpath(f"{self._root}/{path}")
