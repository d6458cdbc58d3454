"""Joining this process's standard streams, and its terminal, to a command beside a rank."""

import asyncio
import contextlib
import os
import select
import signal
import sys
import termios
import tty
from collections.abc import Iterator
from typing import TextIO

from nvl.common.service import run_together, wait_for_event
from nvl.common.shell_stream import ERRORS, STANDARD, ShellStream
from nvl.proto.v1.shells_pb2 import ShellMessage, Terminal, TerminalSize

_FATAL_SIGNALS = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM)


def has_terminal() -> bool:
    return sys.stdin is not None and sys.stdin.isatty()


def describe_terminal() -> Terminal:
    name = os.environ.get("TERM", "")
    return Terminal(name=name if name.isascii() else "", size=_size())


def _size() -> TerminalSize:
    for descriptor in range(3):
        with contextlib.suppress(OSError):
            columns, rows = os.get_terminal_size(descriptor)
            if rows and columns:
                return TerminalSize(rows=rows, columns=columns)
    return TerminalSize(rows=24, columns=80)


async def join(stream: ShellStream, *, is_terminal: bool) -> None:
    """Until the command's output has ended."""
    with _raw_mode(is_wanted=is_terminal and has_terminal()):
        sizes = [_send_sizes(stream)] if is_terminal else []
        await run_together(_show_output(stream), _send_input(stream), *sizes)


@contextlib.contextmanager
def _raw_mode(*, is_wanted: bool) -> Iterator[None]:
    """Keys such as Ctrl-C then go to the other terminal. A signal restores this one, and kills."""
    modes = termios.tcgetattr(0) if is_wanted else None

    def restore() -> None:
        with contextlib.suppress(termios.error):
            if modes:
                termios.tcsetattr(0, termios.TCSANOW, modes)

    def die(number: int) -> None:
        restore()
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)

    # The loop's handlers wake it whichever thread the signal reaches.
    loop = asyncio.get_running_loop()
    handled = [each for each in _FATAL_SIGNALS if signal.getsignal(each) is not signal.SIG_IGN]
    for number in handled:
        loop.add_signal_handler(number, die, number)
    try:
        if modes:
            tty.setraw(0, termios.TCSADRAIN)
        yield
    finally:
        restore()
        for number in handled:
            loop.remove_signal_handler(number)


async def _send_sizes(stream: ShellStream) -> None:
    resized = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGWINCH, resized.set)
    while True:
        await stream.send(ShellMessage(size=_size()))
        await wait_for_event(resized, None)


async def _send_input(stream: ShellStream) -> None:
    await stream.pipes[STANDARD].send_from(_read_input)
    await asyncio.Event().wait()


async def _read_input(most_bytes: int) -> bytes:
    """The descriptor is shared with other processes, so it must not be made non-blocking."""
    if sys.stdin is None:
        return b""
    loop, readable = asyncio.get_running_loop(), asyncio.Event()
    # Files cannot be watched, and are always ready.
    with contextlib.suppress(PermissionError):
        loop.add_reader(0, readable.set)
        try:
            await readable.wait()
        finally:
            loop.remove_reader(0)
    return os.read(0, most_bytes)


async def _show_output(stream: ShellStream) -> None:
    async def show(number: int, file: TextIO | None) -> None:
        await stream.pipes[number].deliver_to(lambda data: asyncio.to_thread(_write, file, data))

    try:
        async with asyncio.TaskGroup() as group:
            group.create_task(show(STANDARD, sys.stdout))
            group.create_task(show(ERRORS, sys.stderr))
    except* OSError as errors:
        raise errors.exceptions[0] from None


def _write(file: TextIO | None, data: bytes) -> None:
    while file and data:
        try:
            data = data[os.write(file.fileno(), data) :]
        except BlockingIOError:
            select.select([], [file], [])
