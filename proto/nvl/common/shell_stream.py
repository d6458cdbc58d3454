"""One end of a shell's stream, the user's or the agent's: several pipes over one gRPC call.

A sender never has more than a window of bytes under way on a pipe. So a receiver can always read
its call, and a pipe that nobody empties holds up no other pipe, no resize and no news of the end.
"""

import asyncio
import contextlib
import socket
import struct
from collections.abc import AsyncIterator, Awaitable, Callable

import grpc

from nvl.common.errors import NvlError
from nvl.common.service import run_together, wait_for_event
from nvl.proto.v1.shells_pb2 import Piece, ShellMessage, ShellPlan

CHUNK_BYTES = 64 << 10
MAX_CONNECTIONS = 64
#: A command's pipes: its input and output, and its errors.
STANDARD, ERRORS = 0, 1
#: What is under way to a terminal is still shown after Ctrl-C, and connections are many.
_WINDOW_BYTES, _COMMAND_WINDOW_BYTES = 256 << 10, 1 << 20
#: How long a connection has to take what came before the news that its other end broke.
_LAST_WORDS_SECONDS = 1

Call = grpc.aio.StreamStreamCall[ShellMessage, ShellMessage]
#: Returns up to so many bytes, and none at the end.
Read = Callable[[int], Awaitable[bytes]]
Write = Callable[[bytes], Awaitable[object]]


class ShellStream:
    def __init__(self, call: Call, plan: ShellPlan) -> None:
        self._call = call
        is_piped = not (plan.port or plan.HasField("terminal"))
        self.window_bytes = _COMMAND_WINDOW_BYTES if is_piped else _WINDOW_BYTES
        self.pipes: dict[int, Pipe] = {}
        # A call takes one write at a time, and is cancelled with any task that is writing to it.
        self._outbox = asyncio.Queue[ShellMessage](1)

    def add_pipe(self, number: int) -> "Pipe":
        pipe = self.pipes[number] = Pipe(self, number)
        return pipe

    async def send(self, message: ShellMessage) -> None:
        await self._outbox.put(message)

    async def keep_sending(self) -> None:
        """Never returns. Once the call has ended, it drops everything, and `messages` says why."""
        while True:
            with contextlib.suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):
                await self._call.write(await self._outbox.get())

    async def messages(self) -> AsyncIterator[ShellMessage]:
        """All but the pieces of open pipes, which it hands to them."""
        async for message in self._call:
            if message.HasField("piece") and (pipe := self.pipes.get(message.piece.pipe)):
                pipe.take(message.piece)
            else:
                yield message


class Pipe:
    def __init__(self, stream: ShellStream, number: int) -> None:
        self._stream, self.number = stream, number
        self._room_bytes = stream.window_bytes
        self._has_room = asyncio.Event()
        self._arrived = bytearray()
        #: What has arrived that the sender has yet to be told was passed on.
        self._held_bytes = 0
        self._has_arrivals = asyncio.Event()
        self._is_over = False
        #: Set once the other side has closed its connection, with `problem` if that broke.
        self.closed = asyncio.Event()
        self.problem = ""

    def take(self, piece: Piece) -> None:
        self._held_bytes += len(piece.data)
        if self._held_bytes > self._stream.window_bytes:
            raise NvlError(f"more than {self._stream.window_bytes:,} bytes were sent ahead")
        self._arrived += piece.data
        self._room_bytes += piece.taken_bytes
        self._is_over |= piece.is_last or piece.is_closed
        self._has_room.set()
        self._has_arrivals.set()
        if piece.is_closed:
            self.problem = piece.problem
            self.closed.set()

    async def tell(self, piece: Piece) -> None:
        piece.pipe = self.number
        await self._stream.send(ShellMessage(piece=piece))

    async def send_from(self, read: Read) -> None:
        """Until `read` has no more."""
        while True:
            while not self._room_bytes:
                await wait_for_event(self._has_room, None)
            data = await read(min(self._room_bytes, CHUNK_BYTES))
            self._room_bytes -= len(data)
            await self.tell(Piece(data=data, is_last=not data))
            if not data:
                return

    async def deliver_to(self, write: Write) -> None:
        """Until the other side has no more."""
        taken_bytes = 0
        while self._arrived or not self._is_over:
            if not self._arrived:
                await wait_for_event(self._has_arrivals, None)
                continue
            data = bytes(self._arrived[: self._stream.window_bytes // 4])
            del self._arrived[: len(data)]
            await write(data)
            taken_bytes += len(data)
            if taken_bytes >= self._stream.window_bytes // 4 and not self._is_over:
                self._held_bytes -= taken_bytes
                await self.tell(Piece(taken_bytes=taken_bytes))
                taken_bytes = 0

    async def carry(self, connection: socket.socket) -> str:
        """Both ways until both have ended, and then closes it. Returns why it broke, if it did."""
        loop, delivered = asyncio.get_running_loop(), asyncio.Event()

        async def inward() -> None:
            await self.deliver_to(lambda data: loop.sock_sendall(connection, data))
            delivered.set()
            if not self.problem:
                connection.shutdown(socket.SHUT_WR)

        async def both_ways() -> None:
            async with asyncio.TaskGroup() as group:
                group.create_task(inward())
                group.create_task(self.send_from(lambda most: loop.sock_recv(connection, most)))

        async def until_broken() -> None:
            await self.closed.wait()
            if not self.problem:
                await asyncio.Event().wait()
            await wait_for_event(delivered, _LAST_WORDS_SECONDS)

        problem = "its shell has ended"
        with connection:
            try:
                connection.setblocking(False)
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                await run_together(both_ways(), until_broken())
                problem = self.problem
            except* OSError:
                problem = "the connection was reset"
            finally:
                if problem:
                    # A reset, so that what was cut short is not taken for whole.
                    connection.setsockopt(
                        socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0)
                    )
        return problem
