"""Reading /sys, and the two facts about a port that it lacks: ethtool counters and routes."""

import os
import socket
from pathlib import Path
from typing import Protocol

from nvl.agent.nics.ethtool import Ethtool


class Sysfs(Protocol):
    """Paths are relative to /sys."""

    #: Reads go to firmware and can hang, so they must stay off the event loop.
    blocks: bool

    def read(self, path: str) -> bytes:
        """Raises OSError."""

    def names(self, path: str) -> list[str]:
        """A folder's entries; none if it cannot be listed."""

    def real_path(self, path: str) -> str: ...

    def statistics(self, interface: str) -> dict[str, int]:
        """A network interface's ethtool counters; none if they cannot be read."""

    def has_default_route(self, interface: str) -> bool: ...


class SysfsFolder:
    blocks = True

    def __init__(self, root: Path) -> None:
        self._root = str(root)
        self._ethtool = Ethtool()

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

    def statistics(self, interface: str) -> dict[str, int]:
        try:
            return self._ethtool.read(interface) if self._is_here(interface) else {}
        except OSError:
            return {}

    def has_default_route(self, interface: str) -> bool:
        """The preferred one only: DHCP may give every rail a default route of its own."""
        try:
            routes = [line.split() for line in Path("/proc/net/route").read_text().splitlines()]
            defaults = [(int(r[6]), r[0]) for r in routes if r[1] == r[7] == "00000000"]
            return bool(defaults) and min(defaults)[1] == interface and self._is_here(interface)
        except OSError:
            return False

    def _is_here(self, interface: str) -> bool:
        """The folder may be a copy from a machine whose eth0 is not ours."""
        index = self.read(f"class/net/{interface}/ifindex").strip()
        return index == b"%d" % socket.if_nametoindex(interface)


def read_bytes(sysfs: Sysfs, path: str) -> bytes:
    try:
        return sysfs.read(path)
    except OSError:
        return b""


def read_line(sysfs: Sysfs, path: str) -> str:
    """Empty if the file is unreadable or holds no plain text."""
    text = read_bytes(sysfs, path).decode(errors="replace").strip()[:64]
    return text if text.isprintable() else ""
