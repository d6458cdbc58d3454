"""Having the agent close NVML while a command resets a GPU or reloads the driver.

Both sides use locks on two files, so that neither waits for a process that has died. The command
holds the first for as long as it wants NVML closed. The NVML child holds the second while it lives.
"""

import fcntl
import os
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path

from nvl.common.errors import BadInput, NvlError

_WANTED, _OPEN = "nvml-wanted.lock", "nvml-open.lock"


class NvmlLock:
    def __init__(self, state_dir: Path) -> None:
        self._wanted, self._open = _open_lock(state_dir / _WANTED), state_dir / _OPEN

    def is_wanted(self) -> bool:
        is_free = _try(self._wanted, fcntl.LOCK_SH)
        fcntl.flock(self._wanted, fcntl.LOCK_UN)
        return not is_free

    def for_child(self) -> int:
        """A descriptor to hand on and close. Raises BlockingIOError if a command has the lock."""
        descriptor = _open_lock(self._open)
        if not _try(descriptor, fcntl.LOCK_SH):
            os.close(descriptor)
            raise BlockingIOError
        return descriptor


def run_without_nvml(state_dir: Path, command: Sequence[str], patience_seconds: float) -> int:
    """Returns the command's status, as a shell would."""
    deadline = time.monotonic() + patience_seconds
    for name, cause in (
        (_WANTED, "another `nvl-agent without-nvml` is still running"),
        (_OPEN, "the agent's NVML process has not ended, and may be stuck in the driver"),
    ):
        try:
            descriptor = _open_lock(state_dir / name)
        except OSError as error:
            raise NvlError(
                f"cannot open {state_dir / name} ({error.strerror}); run this as the agent's user"
            ) from None
        while not _try(descriptor, fcntl.LOCK_EX):
            if time.monotonic() > deadline:
                raise NvlError(f"nothing was run: after {patience_seconds:g} s, {cause}")
            time.sleep(0.05)
    try:
        status = subprocess.call(command)
    except OSError as error:
        raise BadInput(f"cannot run {command[0][:80]!r} ({error.strerror})") from None
    return status if status >= 0 else 128 - status


def _open_lock(path: Path) -> int:
    return os.open(path, os.O_RDONLY | os.O_CREAT, 0o600)


def _try(descriptor: int, kind: int) -> bool:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
