"""Running as a systemd service: readiness, the watchdog, a clean stop, one copy at a time."""

import argparse
import asyncio
import contextlib
import fcntl
import gc
import os
import resource
import signal
import socket
import sys
from collections.abc import Coroutine, Iterator
from pathlib import Path
from typing import Any

from nvl.common.errors import NvlError


def release() -> str:
    # Slow to import, and few of `nvlctl`'s commands need it.
    from importlib import metadata

    return metadata.version("nvlctl")


def add_common_flags(parser: argparse.ArgumentParser, default_config: str) -> None:
    parser.add_argument("--version", action="version", version=f"%(prog)s {release()}")
    parser.add_argument(
        "-c",
        "--config",
        type=Path,
        default=Path(default_config),
        metavar="FILE",
        help="default: %(default)s",
    )


@contextlib.contextmanager
def exit_on_error(program: str) -> Iterator[None]:
    """Say why in one line, with no traceback."""
    try:
        yield
    except TimeoutError:
        # An OSError too, but a bug, and with no words of its own.
        raise
    except (NvlError, OSError) as error:
        print(f"{program}: {error}", file=sys.stderr)
        sys.exit(error.exit_code if isinstance(error, NvlError) else 1)


def notify(message: str) -> None:
    """Tell systemd, as sd_notify(3) does. Does nothing elsewhere."""
    address = os.environ.get("NOTIFY_SOCKET")
    if not address:
        return
    if address.startswith("@"):
        address = "\0" + address[1:]
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sock, contextlib.suppress(OSError):
        sock.sendto(message.encode(), socket.MSG_DONTWAIT, address)


@contextlib.contextmanager
def own_state_dir(path: Path, mode: int) -> Iterator[None]:
    """Make the folder if need be, and keep a second copy of the service out of it."""
    try:
        path.mkdir(mode, parents=True, exist_ok=True)
        descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    except OSError as error:
        raise NvlError(f"state_dir: cannot use {path}: {error.strerror}") from None
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise NvlError(f"state_dir: another process is using {path}; stop it first") from None
        yield
    finally:
        os.close(descriptor)


def raise_open_file_limit() -> None:
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def favour_latency() -> None:
    """For a process with thousands of streams, where Python's own pauses are the longest."""
    # The store's thread and gRPC's each wait this long for a busy loop, whenever they wake.
    sys.setswitchinterval(0.0001)
    # Few objects here are in cycles, and a full collection stops everything.
    gc.freeze()
    gc.set_threshold(20_000, 10, 100)


async def run_together(*parts: Coroutine[Any, Any, object]) -> None:
    """Run until the first part ends, stop the others, and raise whatever that one raised."""
    tasks = [asyncio.create_task(part) for part in parts]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    for task in done:
        task.result()


async def until_stopped(ready: asyncio.Event | None = None) -> None:
    """Report readiness, then feed the watchdog until SIGTERM or SIGINT."""
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    interval_seconds = int(os.environ.get("WATCHDOG_USEC", "0")) / 3e6 or None
    if ready:
        await ready.wait()
    notify("READY=1")
    while not await wait_for_event(stop, interval_seconds):
        notify("WATCHDOG=1")
    notify("STOPPING=1")


async def wait_for_event(event: asyncio.Event, timeout_seconds: float | None) -> bool:
    """Whether the event was set in time. Clears it for the next wait."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(timeout_seconds):
            await event.wait()
    was_set = event.is_set()
    event.clear()
    return was_set
