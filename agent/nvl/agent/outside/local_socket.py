"""Calling the agent from its own node. Its callers start often, so this imports little.

Each message is one JSON object. The socket has no file, so it needs no setting, and a container
that shares the host's network reaches it with no mount.
"""

import json
import os
import socket
import struct
from typing import Any

MAX_MESSAGE_BYTES = 1 << 16


def address_of(node: str) -> str:
    return f"\0nvl-agent/{node}"


def own_node() -> str:
    return os.environ.get("SLURMD_NODENAME") or socket.gethostname().partition(".")[0]


def peer_uid(connection: socket.socket) -> int:
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    return int(struct.unpack("iII", credentials)[1])


def call(request: dict[str, Any], seconds: float) -> socket.socket:
    """Send the request. Raises OSError."""
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    try:
        connection.settimeout(seconds)
        connection.connect(address_of(own_node()))
        # While the agent is down, anyone could take its address.
        if peer_uid(connection) not in (0, os.geteuid(), _hidden_uid()):
            raise PermissionError(0, "another user's program has the agent's socket")
        connection.send(json.dumps(request).encode())
    except OSError:
        connection.close()
        raise
    return connection


def ask(request: dict[str, Any], seconds: float) -> dict[str, Any]:
    """Raises OSError."""
    with call(request, seconds) as connection:
        if not (answer := connection.recv(MAX_MESSAGE_BYTES)):
            raise ConnectionResetError(0, "it closed the connection")
    return dict(json.loads(answer))


def _hidden_uid() -> int | None:
    """In a container with its own user ids, the id that the host's root appears to have."""
    with open("/proc/self/uid_map") as mapping, open("/proc/sys/kernel/overflowuid") as overflow:
        return None if mapping.read().split()[:2] == ["0", "0"] else int(overflow.read())
