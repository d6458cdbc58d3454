"""The agent's side of a forwarded port. A process of the user's makes each connection."""

import asyncio
import contextlib
import socket

from nvl.agent.shells.process import ShellProcess
from nvl.agent.shells.spec import ShellSpec
from nvl.common.errors import NvlError
from nvl.common.service import run_together
from nvl.common.shell_stream import MAX_CONNECTIONS, Pipe, ShellStream
from nvl.proto.v1.shells_pb2 import Piece, ShellMessage


class Port:
    def __init__(self, spec: ShellSpec, stream: ShellStream, held: contextlib.ExitStack) -> None:
        """Starts that process. `held` closes what it opens. Raises OSError."""
        self._stream = stream
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        held.enter_context(self._socket).setblocking(False)
        with theirs:
            self.process = ShellProcess(spec, [theirs.fileno()] * 3)
        self._wanted = asyncio.Queue[Pipe]()
        self._count = 0

    def take(self, message: ShellMessage) -> None:
        if message.piece.is_new:
            if self._count >= MAX_CONNECTIONS:
                raise NvlError(f"more than {MAX_CONNECTIONS} connections were asked for at once")
            self._count += 1
            self._wanted.put_nowait(self._stream.add_pipe(message.piece.pipe))

    async def run(self) -> None:
        """Until the user's process ends."""
        await run_together(self._make_connections(), asyncio.wait([self.process.status]))

    async def _make_connections(self) -> None:
        async with asyncio.TaskGroup() as group:
            while True:
                pipe = await self._wanted.get()
                try:
                    group.create_task(self._carry(pipe, await self._connect()))
                except OSError as error:
                    await self._close(pipe, str(error))

    async def _connect(self) -> socket.socket:
        loop, answered = asyncio.get_running_loop(), asyncio.Event()
        self._socket.send(b".")
        loop.add_reader(self._socket, answered.set)
        try:
            await answered.wait()
        finally:
            loop.remove_reader(self._socket)
        problem, descriptors, *_ = socket.recv_fds(self._socket, 200, 1)
        if not descriptors:
            raise OSError(problem.decode(errors="replace").strip() or "no connection was made")
        return socket.socket(fileno=descriptors[0])

    async def _carry(self, pipe: Pipe, connection: socket.socket) -> None:
        await self._close(pipe, await pipe.carry(connection))

    async def _close(self, pipe: Pipe, problem: str) -> None:
        await pipe.tell(Piece(is_closed=True, problem=problem))
        del self._stream.pipes[pipe.number]
        self._count -= 1
