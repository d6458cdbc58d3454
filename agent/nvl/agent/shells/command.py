"""The agent's side of a shell that runs a command, with pipes or a terminal."""

import asyncio
import contextlib
import fcntl
import os
import struct
import termios

from nvl.agent.shells.process import ShellProcess
from nvl.agent.shells.spec import ShellSpec
from nvl.common.service import run_together
from nvl.common.shell_stream import ERRORS, STANDARD, ShellStream
from nvl.proto.v1.shells_pb2 import ShellMessage, ShellPlan, TerminalSize

# Backspace erases a whole character. Python's termios lacks the name before 3.13.
_IUTF8 = 0o40000
_END_OF_INPUT, _END_AGAIN_SECONDS = b"\x04", 0.5


class _Descriptor:
    """Our end of a pipe or a terminal."""

    def __init__(self, number: int, held: contextlib.ExitStack) -> None:
        self.file = held.enter_context(open(number, "rb", buffering=0))  # noqa: SIM115
        os.set_blocking(number, False)
        self._readable = asyncio.Event()
        self._is_drying = False

    def dry_up(self) -> None:
        """Read only what is there. A process outside the shell may hold the other end for ever."""
        self._is_drying = True
        self._readable.set()

    async def read(self, most_bytes: int) -> bytes:
        loop, number = asyncio.get_running_loop(), self.file.fileno()
        while True:
            try:
                return os.read(number, most_bytes)
            except BlockingIOError:
                if self._is_drying:
                    return b""
            except OSError:
                # A terminal's way to say that its other end is closed.
                return b""
            self._readable.clear()
            loop.add_reader(number, self._readable.set)
            try:
                await self._readable.wait()
            finally:
                loop.remove_reader(number)

    async def write(self, data: bytes) -> None:
        loop, number, writable = asyncio.get_running_loop(), self.file.fileno(), asyncio.Event()
        while data:
            with contextlib.suppress(BlockingIOError):
                data = data[os.write(number, data) :]
            if data:
                writable.clear()
                loop.add_writer(number, writable.set)
                try:
                    await writable.wait()
                finally:
                    loop.remove_writer(number)


class Command:
    def __init__(
        self, spec: ShellSpec, plan: ShellPlan, stream: ShellStream, held: contextlib.ExitStack
    ) -> None:
        """Starts it. `held` closes what it opens. Raises OSError."""
        self._has_terminal = spec["has_terminal"]
        self._pipes = [stream.add_pipe(STANDARD), stream.add_pipe(ERRORS)]
        with contextlib.ExitStack() as given:
            if self._has_terminal:
                ours, terminal = os.openpty()
                given.callback(os.close, terminal)
                self._input = _Descriptor(ours, held)
                self._outputs, streams = [self._input], [terminal] * 3
                modes = termios.tcgetattr(terminal)
                modes[0] |= _IUTF8
                termios.tcsetattr(terminal, termios.TCSANOW, modes)
                self._resize(plan.terminal.size)
            else:
                ends, streams = [], []
                for is_input in (True, False, False):
                    ours, theirs = reversed(os.pipe()) if is_input else os.pipe()
                    given.callback(os.close, theirs)
                    ends.append(_Descriptor(ours, held))
                    streams.append(theirs)
                self._input, *self._outputs = ends
            self.process = ShellProcess(spec, streams)

    def take(self, message: ShellMessage) -> None:
        if message.HasField("size") and self._has_terminal and not self._input.file.closed:
            self._resize(message.size)

    def _resize(self, size: TerminalSize) -> None:
        packed = struct.pack("4H", min(size.rows, 0xFFFF), min(size.columns, 0xFFFF), 0, 0)
        fcntl.ioctl(self._input.file, termios.TIOCSWINSZ, packed)

    async def run(self) -> None:
        """Until its processes have ended, and all their output has been sent."""
        await run_together(self._feed(), self._send_output())

    async def _send_output(self) -> None:
        async with asyncio.TaskGroup() as group:
            for pipe, output in zip(self._pipes, self._outputs, strict=False):
                group.create_task(pipe.send_from(output.read))
            await asyncio.shield(self.process.status)
            for output in self._outputs:
                output.dry_up()

    async def _feed(self) -> None:
        with contextlib.suppress(OSError):
            await self._pipes[STANDARD].deliver_to(self._input.write)
            # A terminal cannot be half closed. Each Ctrl-D ends one read, and one that is typed
            # while a program changes the terminal's mode is lost.
            while self._has_terminal:
                await self._input.write(_END_OF_INPUT)
                await asyncio.sleep(_END_AGAIN_SECONDS)
            self._input.file.close()
        await asyncio.Event().wait()
