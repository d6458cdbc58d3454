"""The address at which a job's other members reach this node."""

import asyncio
import fcntl
import socket
import struct

from nvl.agent.config import AgentConfig

_SIOCGIFADDR = 0x8915


async def member_address(config: AgentConfig, controller: str) -> str:
    """By default, the address that this node reaches the controller from. Raises OSError."""
    if config.jobs.address:
        return config.jobs.address
    if interface := config.jobs.interface:
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as sock:
            try:
                answer = fcntl.ioctl(sock, _SIOCGIFADDR, struct.pack("40s", interface.encode()))
            except OSError as error:
                raise OSError(error.errno, f"{interface} has no IPv4 address") from None
        return socket.inet_ntoa(answer[20:24])
    host, _, port = controller.rpartition(":")
    loop = asyncio.get_running_loop()
    found = await loop.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_DGRAM)
    family, kind, _, _, target = found[0]
    with socket.socket(family, kind) as sock:
        # Connecting a datagram socket picks the route and sends nothing.
        sock.connect(target)
        return str(sock.getsockname()[0])
