"""Running a short command that may hang."""

import asyncio
import contextlib
import os
import signal
import subprocess
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Any


@contextlib.asynccontextmanager
async def running(
    command: Sequence[str], **options: Any
) -> AsyncIterator[asyncio.subprocess.Process]:
    """Kills its process group unless it has ended by then. Raises OSError as `output_of` does."""
    try:
        child = await asyncio.create_subprocess_exec(*command, start_new_session=True, **options)
    except OSError as error:
        raise OSError(f"cannot be run ({error.strerror})") from None
    try:
        yield child
    finally:
        if child.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)


async def output_of(
    command: Sequence[str],
    seconds: float,
    given: bytes = b"",
    environment: Mapping[str, str] | None = None,
) -> bytes:
    """Raises OSError unless it succeeds in time. Its text reads on from the command's name."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    try:
        async with running(command, env=environment, **pipes) as child, asyncio.timeout(seconds):
            output, _ = await child.communicate(given)
    except TimeoutError:
        raise OSError(f"did not answer within {seconds:g} s") from None
    if child.returncode:
        raise OSError(f"exited with status {child.returncode}")
    return output
