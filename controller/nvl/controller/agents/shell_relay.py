"""Passing a shell's messages between its user's stream and its agent's, at a bounded rate."""

import asyncio
import time
from collections.abc import AsyncIterator

from nvl.common.service import run_together
from nvl.common.shell_stream import CHUNK_BYTES
from nvl.controller.rpc.interceptor import Context, TooLarge
from nvl.controller.rpc.rate_limits import Allowance
from nvl.controller.store.writer import Writer
from nvl.core.state.inputs import Invalid, Refused
from nvl.core.state.records import Changes
from nvl.core.state.view import ClusterView
from nvl.proto.v1.shells_pb2 import ShellEnd, ShellMessage

#: Of all shells together. A message costs the controller much the same whatever its size.
_MESSAGES_A_SECOND, _BURST = 500, 10
_MAX_MESSAGE_BYTES = CHUNK_BYTES + 1024
#: Shells stand still for this long while a swap's assignments leave, and its processes start.
_SWAP_SECONDS = 0.1


class Pace:
    """Streams take turns, so a keystroke waits for at most one message of each busy stream."""

    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._allowance = Allowance(_MESSAGES_A_SECOND, _BURST)
        self._turn = asyncio.Lock()
        self._resume_at = 0.0
        writer.watchers.append(self._watch)

    def _watch(self, _: ClusterView, changes: Changes) -> None:
        # However many swaps there are, shells have half of the time.
        if changes.is_urgent and time.monotonic() > self._resume_at + _SWAP_SECONDS:
            self._resume_at = time.monotonic() + _SWAP_SECONDS

    async def admit(self, message: ShellMessage) -> None:
        if (size := message.ByteSize()) > _MAX_MESSAGE_BYTES:
            raise TooLarge(f"a shell's message of {size:,} bytes is over {_MAX_MESSAGE_BYTES:,}")
        async with self._turn:
            await asyncio.sleep(self._allowance.spend())
            # A commit's thread would have to share the interpreter with this work.
            async with self._writer.reading():
                pause_seconds = self._resume_at - time.monotonic()
            if pause_seconds > 0:
                await asyncio.sleep(pause_seconds)


class ShellRelay:
    """It holds one message each way, and reads no more until that has left."""

    def __init__(self, pace: Pace) -> None:
        self._pace = pace
        self.to_user = asyncio.Queue[ShellMessage](1)
        self._to_agent = asyncio.Queue[ShellMessage](1)
        self.has_agent = asyncio.Event()
        self._is_open = False
        #: Set with `end`, which is None if the user's stream was the first to go.
        self.over = asyncio.Event()
        self.end: ShellEnd | None = None

    def finish(self, end: ShellEnd | None = None) -> None:
        if not self.over.is_set():
            self.end = end
            self.over.set()
            # This frees the user's stream, if it is waiting for an agent that takes nothing.
            if self._to_agent.full():
                self._to_agent.get_nowait()

    async def serve_user(
        self, messages: AsyncIterator[ShellMessage], context: Context, silence_seconds: float
    ) -> None:
        await run_together(self._hear_user(messages, silence_seconds), _tell(context, self.to_user))

    async def serve_agent(
        self, node: str, messages: AsyncIterator[ShellMessage], context: Context
    ) -> None:
        self.has_agent.set()
        try:
            await run_together(
                self._hear_agent(messages), _tell(context, self._to_agent), self.over.wait()
            )
        finally:
            self.finish(ShellEnd(problem=f"the connection to the agent of {node} was lost"))

    async def _hear_user(self, messages: AsyncIterator[ShellMessage], seconds: float) -> None:
        while True:
            try:
                async with asyncio.timeout(seconds):
                    message = await anext(messages, None)
            except TimeoutError:
                raise Refused(f"the shell's user was not heard for {seconds:g} s") from None
            if message is None:
                return
            await self._pace.admit(message)
            kind = message.WhichOneof("kind")
            if kind and not (self._is_open and kind in ("piece", "size")):
                raise Invalid(f"a shell takes no `{kind}` from its user at this point")
            if kind and not self.over.is_set():
                await self._to_agent.put(message)

    async def _hear_agent(self, messages: AsyncIterator[ShellMessage]) -> None:
        async for message in messages:
            await self._pace.admit(message)
            if message.HasField("end"):
                self.finish(message.end)
                return
            self._is_open |= message.HasField("opened_on")
            await self.to_user.put(message)


async def _tell(context: Context, messages: asyncio.Queue[ShellMessage]) -> None:
    while True:
        await context.write(await messages.get())
