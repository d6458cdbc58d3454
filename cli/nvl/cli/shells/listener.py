"""Listening on this machine's loopback, and handing its user's connections to a forwarded port."""

import asyncio
import itertools
import os
import socket
import struct

from nvl.cli.render.output import note
from nvl.common.errors import NvlError
from nvl.common.shell_stream import MAX_CONNECTIONS, Pipe, ShellStream
from nvl.proto.v1.shells_pb2 import Piece

LOOPBACK = "127.0.0.1"
# From Linux's sock_diag(7).
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _REQUEST = 4, 20, 1
_HEADER, _OWNER_OFFSET = struct.Struct("=IHHII"), 80

Address = tuple[str, int]


def listen(port: int) -> socket.socket:
    try:
        listener = socket.create_server((LOOPBACK, port), backlog=4 * MAX_CONNECTIONS)
    except OSError as error:
        cause = os.strerror(error.errno or 0)
        raise NvlError(
            f"cannot listen on {LOOPBACK}:{port}: {cause}; choose another port with LOCAL:PORT"
        ) from None
    listener.setblocking(False)
    return listener


async def forward(listener: socket.socket, stream: ShellStream, target: str) -> None:
    """Never returns. Connections past the limit wait in the listener's backlog."""
    loop, room = asyncio.get_running_loop(), asyncio.Semaphore(MAX_CONNECTIONS)
    knows_owners = _owner(listener.getsockname(), ("0.0.0.0", 0)) == os.geteuid()
    if not knows_owners:
        note("This machine does not say whose a connection is, so any of its users can connect.")

    async def carry(pipe: Pipe, connection: socket.socket) -> None:
        problem = await pipe.carry(connection)
        if pipe.problem:
            note(f"{target}: {pipe.problem}")
        await pipe.tell(Piece(is_closed=True, problem=problem))
        await pipe.closed.wait()
        del stream.pipes[pipe.number]
        room.release()

    async with asyncio.TaskGroup() as group:
        for number in itertools.count():
            await room.acquire()
            connection, peer = await loop.sock_accept(listener)
            if knows_owners and _owner(peer, listener.getsockname()) not in (0, os.geteuid()):
                note("Refused a connection that is another user's, or was closed at once.")
                connection.close()
                room.release()
                continue
            pipe = stream.add_pipe(number)
            await pipe.tell(Piece(is_new=True))
            group.create_task(carry(pipe, connection))


def _owner(local: Address, remote: Address) -> int | None:
    """The user of the TCP socket with these ends. A login node's loopback is everyone's."""
    query = struct.pack("=BBHI", socket.AF_INET, socket.IPPROTO_TCP, 0, 0xFFFFFFFF)
    query += struct.pack("!HH", local[1], remote[1])
    query += struct.pack("=16s16s", socket.inet_aton(local[0]), socket.inet_aton(remote[0]))
    query += struct.pack("=Iq", 0, -1)
    header = _HEADER.pack(_HEADER.size + len(query), _SOCK_DIAG_BY_FAMILY, _REQUEST, 0, 0)
    try:
        with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
            kernel.send(header + query)
            answer = kernel.recv(4096, socket.MSG_DONTWAIT)
    except (AttributeError, OSError):
        return None
    if _HEADER.unpack_from(answer)[1] != _SOCK_DIAG_BY_FAMILY:
        return None
    user, inode = struct.unpack_from("=II", answer, _OWNER_OFFSET)
    # A socket that has been closed has no inode, and shows as root's.
    return int(user) if inode else None
