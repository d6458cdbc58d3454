"""The user's end of a shell beside a job's rank."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import cast

import grpc

from nvl.client import Client
from nvl.common.errors import NvlError, Unreachable
from nvl.common.leader_channel import LeaderChannel, to_nvl_error
from nvl.common.service import run_together
from nvl.common.shell_stream import ERRORS, STANDARD, ShellStream
from nvl.common.tls import STREAM_OPTIONS
from nvl.proto.v1.shells_pb2 import Piece, ShellEnd, ShellMessage, ShellRequest
from nvl.proto.v1.shells_pb2_grpc import ShellsStub

_HEARTBEAT_SECONDS = 7.5


async def run_shell(
    client: Client,
    request: ShellRequest,
    work: Callable[[ShellStream, str], Awaitable[object]],
    on_waiting: Callable[[str], object] = lambda _: None,
) -> int:
    """Returns the command's status, or raises `NvlError`.

    Once the shell is open, `work` is given its stream and its node's name. A command's `work` must
    return when it has taken all the output. A port's is cancelled when the shell ends.
    """
    config, address = client.config, cast("LeaderChannel", client.channel).choose()
    credentials = config.tls.channel_credentials()
    async with grpc.aio.secure_channel(address, credentials, STREAM_OPTIONS) as channel:
        stream = ShellStream(ShellsStub(channel).OpenShell(), request.plan)
        for number in () if request.plan.port else (STANDARD, ERRORS):
            stream.add_pipe(number)
        await stream.send(ShellMessage(request=request))
        session = _Session(stream, address, on_waiting)
        await run_together(
            stream.keep_sending(),
            _keep_alive(stream, request.silence_seconds / 4 or _HEARTBEAT_SECONDS),
            session.listen(is_port=bool(request.plan.port)),
            session.work(work),
        )
        return session.status()


async def _keep_alive(stream: ShellStream, seconds: float) -> None:
    while True:
        await asyncio.sleep(seconds)
        await stream.send(ShellMessage())


class _Session:
    def __init__(
        self, stream: ShellStream, address: str, on_waiting: Callable[[str], object]
    ) -> None:
        self._stream, self._address, self._on_waiting = stream, address, on_waiting
        self._node = ""
        self._opened, self._over = asyncio.Event(), asyncio.Event()
        self._end: ShellEnd | NvlError = self._lost()

    def _lost(self) -> Unreachable:
        return Unreachable(f"the connection to the controller at {self._address} was lost")

    async def listen(self, *, is_port: bool) -> None:
        try:
            async for message in self._stream.messages():
                if message.HasField("waiting"):
                    self._on_waiting(message.waiting)
                elif message.HasField("opened_on"):
                    self._node = message.opened_on
                    self._opened.set()
                elif message.HasField("end"):
                    self._end = message.end
                    break
        except grpc.aio.AioRpcError as error:
            self._end = to_nvl_error(error, self._address, 0)
            # A write that fails hides the call's own status.
            is_hidden = error.code() is grpc.StatusCode.INTERNAL
            if is_hidden or (self._node and isinstance(self._end, Unreachable)):
                self._end = self._lost()
        self._over.set()
        if self._node and not is_port:
            # Output that has arrived is still shown, however the shell ended.
            for pipe in self._stream.pipes.values():
                pipe.take(Piece(is_last=True))
            await asyncio.Event().wait()

    async def work(self, work: Callable[[ShellStream, str], Awaitable[object]]) -> None:
        await self._opened.wait()
        await work(self._stream, self._node)
        await self._over.wait()

    def status(self) -> int:
        if isinstance(self._end, NvlError):
            raise self._end
        if not self._end.HasField("status"):
            raise NvlError(self._end.problem)
        return self._end.status
