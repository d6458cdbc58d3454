"""Running a short command that may hang."""

import asyncio
import contextlib
import os
import signal
import subprocess
from collections.abc import Mapping, Sequence


async def output_of(
    command: Sequence[str],
    seconds: float,
    given: bytes = b"",
    environment: Mapping[str, str] | None = None,
) -> bytes:
    """Raises OSError unless it succeeds in time. Its text reads on from the command's name."""
    try:
        child = await asyncio.create_subprocess_exec(
            *command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=environment,
            start_new_session=True,
        )
    except OSError as error:
        raise OSError(f"cannot be run ({error.strerror})") from None
    try:
        async with asyncio.timeout(seconds):
            output, _ = await child.communicate(given)
    except TimeoutError:
        raise OSError(f"did not answer within {seconds:g} s") from None
    finally:
        if child.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
    if child.returncode:
        raise OSError(f"exited with status {child.returncode}")
    return output
