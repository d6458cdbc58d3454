"""Getting the script's thread out of a generation that is over.

Severing its sockets ends most waits. If the thread does not leave by that, a signal raises an
exception in it. If that fails too, the launcher is asked for a new process.
"""

import contextlib
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import NoReturn

from nvl.trainer import sockets
from nvl.trainer.commits.copies import Copies
from nvl.trainer.errors import RESTART_STATUS, GenerationBroken, say
from nvl.trainer.meeting.mesh import Mesh

_SIGNAL = signal.SIGRTMIN + 7
#: An exception from outside can leave a library in a mess, so the thread first gets this long.
_SIGNAL_SECONDS = 1
_RESTART_SECONDS = 10


class Escape:
    def __init__(self, copies: Copies) -> None:
        self._copies, self._memory = copies, copies.buffers.memory
        self._thread = threading.get_ident()
        self._is_in_script = False
        self._generation = 0
        #: The mesh that has been severed, since when, and when the thread was last prodded.
        self._severed: Mesh | None = None
        self._since = self._prodded_at = 0.0
        self._may_signal = threading.current_thread() is threading.main_thread()
        if self._may_signal:
            signal.signal(_SIGNAL, self._take_signal)

    @contextlib.contextmanager
    def in_script(self) -> Iterator[None]:
        self._is_in_script = True
        try:
            yield
        finally:
            self._is_in_script = False

    def look(self, generation: int, mesh: Mesh | None) -> None:
        """For the watching thread."""
        if generation != self._generation:
            self._generation = self._memory.generation = generation
        now, mesh = time.monotonic(), mesh if mesh and mesh.transport.is_severed else None
        if mesh is not self._severed:
            self._severed, self._since, self._prodded_at = mesh, now, now
        if mesh is None or now < self._prodded_at + _SIGNAL_SECONDS:
            return
        self._prodded_at, frame = now, sys._current_frames()[self._thread]
        if _is_importing(frame):
            self._since = now
        elif now > self._since + _RESTART_SECONDS:
            place = f"{frame.f_code.co_filename}, line {frame.f_lineno}"
            self.restart(f"it is stuck in {place}")
        # A group may have connected since.
        sockets.sever(mesh.transport.servers)
        if self._is_in_script and self._may_signal:
            signal.pthread_kill(self._thread, _SIGNAL)

    def restart(self, why: str) -> NoReturn:
        try:
            say(f"rank {os.environ.get('RANK')} needs a new process, as {why}")
            self._copies.bequeath()
        finally:
            os._exit(RESTART_STATUS)

    def _take_signal(self, _: int, frame: FrameType | None) -> None:
        if self._is_in_script and self._severed and not _is_importing(frame):
            raise GenerationBroken("the members changed")


def _is_importing(frame: FrameType | None) -> bool:
    """A module that is left half imported may be of no more use."""
    return any(
        "importlib._bootstrap" in f.f_code.co_filename for f, _ in traceback.walk_stack(frame)
    )
