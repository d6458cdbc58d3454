"""Finding and shutting down the TCP sockets that torch opens internally.

No call of torch's cancels a gloo collective or a wait on a store. Shutting their sockets down does.
"""

import contextlib
import fcntl
import os
import re
import socket
import struct
from collections.abc import Collection, Iterator

Address = tuple[str, int]

_SIOCGIFADDR = 0x8915

#: The kernel's `sockaddr_in` and `sockaddr_in6`, each with its port and then its host.
_PACKED = {
    family: re.compile(b"(?s)(?=%s%s)" % (re.escape(struct.pack("H", family)), rest))
    for family, rest in {socket.AF_INET: b"(..)(.{4})", socket.AF_INET6: b"(..).{4}(.{16})"}.items()
}


def addresses_in(data: bytes) -> Iterator[Address]:
    """Gloo tells its peers where it listens by these structures. A false find matches no socket."""
    for family, pattern in _PACKED.items():
        for port, host in pattern.findall(data):
            yield _address((socket.inet_ntop(family, host), int.from_bytes(port)))


def sever(servers: Collection[Address]) -> None:
    """Shut down this process's connections to and from these listeners, and no others."""
    for sock in _open_sockets():
        with contextlib.suppress(OSError):
            if _address(sock.getpeername()) in servers or _address(sock.getsockname()) in servers:
                sock.shutdown(socket.SHUT_RDWR)


def route_to(host: str, port: int) -> tuple[str, str]:
    """Our address on the way to a host, and its own. No packet is sent."""
    family, kind, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as sock:
        sock.connect(address)
        return sock.getsockname()[0], sock.getpeername()[0]


def interface_with(host: str) -> str | None:
    """The one whose first IPv4 address this is."""
    with socket.socket() as sock:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):
                request = fcntl.ioctl(sock, _SIOCGIFADDR, struct.pack("40s", os.fsencode(name)))
                if socket.inet_ntoa(request[20:24]) == host:
                    return name
    return None


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return socket.create_server((host, port), family=family, backlog=socket.SOMAXCONN)


def _address(name: tuple[str, int]) -> Address:
    return name[0].removeprefix("::ffff:"), name[1]


def _open_sockets() -> Iterator[socket.socket]:
    """Yields copies, since the owner may close a descriptor, and another take its number."""
    for name in os.listdir("/proc/self/fd"):
        try:
            if not os.readlink(f"/proc/self/fd/{name}").startswith("socket:"):
                continue
            copy = os.dup(int(name))
        except OSError:
            continue
        try:
            # With this flag, Python leaves the blocking mode alone, which the copy shares.
            sock = socket.socket(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK, fileno=copy)
        except OSError:
            os.close(copy)
            continue
        with sock:
            protocol = sock.getsockopt(socket.SOL_SOCKET, socket.SO_PROTOCOL)
            if sock.family in (socket.AF_INET, socket.AF_INET6) and protocol == socket.IPPROTO_TCP:
                yield sock
