"""Reporting progress to the agent. Nothing here fails, and only the last report may block.

Each report has the worker's whole state, and one is sent each second. So it does no harm if some
are dropped, or if the agent restarts.
"""

import contextlib
import json
import os
import socket
import threading
import time
from collections.abc import Iterable
from dataclasses import dataclass, field

_BATCH_SECONDS, _REPEAT_SECONDS = 0.25, 1
_MOST_STEPS = 64


@dataclass
class _Generation:
    """Its times are on the monotonic clock."""

    number: int = 0
    source: str = ""
    lost: list[str] = field(default_factory=list)
    lost_after_step: int = 0
    checkpoint_request: int = 0
    saving_seconds: float = 0
    worked_at: float | None = None
    began_at: float | None = None
    saved_at: float | None = None
    undone_seconds: float = 0


class Reports:
    def __init__(self, gpu: int | None, tensor_parallel: int | None, *, is_elastic: bool) -> None:
        """There is no `tensor_parallel` where the script lays out its own model and collectives."""
        # Torchrun has a process for each GPU too, but stops them all when one dies.
        is_per_gpu = is_elastic and gpu is not None and tensor_parallel is not None
        self._fixed = {
            "gpu": gpu,
            "tensor_parallel": tensor_parallel or 1,
            "is_per_gpu": is_per_gpu,
            "times_waits": tensor_parallel is not None,
        }
        self._is_elastic = is_elastic
        self._phase, self._step, self._longest_seconds = "", 0, 0.0
        self._now = _Generation()
        self._steps: list[tuple[int, float, float]] = []
        self._sent_at = float("-inf")
        self._lock = threading.RLock()
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
        self._folder: int | None = None
        self._address = ""
        folder, name = os.path.split(os.environ.get("NVL_REPORT", ""))
        with contextlib.suppress(OSError):
            # A socket's own path must be short, but its folder can be reached by a descriptor.
            self._folder = os.open(folder, os.O_PATH | os.O_DIRECTORY)
            self._address = f"/proc/self/fd/{self._folder}/{name}"

    def enter(self, phase: str, generation: int | None = None) -> None:
        with self._lock:
            if generation not in (None, self._now.number):
                if self._steps:
                    self._send()
                self._now = _Generation(generation or 0)
            self._phase = phase
            self._send()

    def note_joined(self, step: int, source: str, undone_seconds: float = 0) -> None:
        with self._lock:
            self._now.undone_seconds = undone_seconds
            self._step, self._now.source, self._now.worked_at = step, source, time.monotonic()
            self.enter("training")

    def note_step(self, number: int, seconds: float, communication_seconds: float) -> None:
        with self._lock:
            now, generation = time.monotonic(), self._now
            if generation.began_at is None:
                # A first step may compile, and says nothing of how long the job usually pauses.
                generation.began_at = generation.worked_at
            elif generation.worked_at is not None:
                self._longest_seconds = max(self._longest_seconds, now - generation.worked_at)
            self._step, generation.worked_at = number, now
            # A step that began after a node seemed lost proves that it was not.
            if number > generation.lost_after_step + 1:
                generation.lost = []
            self._steps.append((number, round(seconds, 6), round(communication_seconds, 6)))
            del self._steps[:-_MOST_STEPS]
        self.send_if_due()

    def note_lost(self, nodes: Iterable[str]) -> None:
        with self._lock:
            self._now.lost, self._now.lost_after_step = [*self._now.lost, *nodes], self._step
            self._send()

    def note_checkpoint(self, request: int, seconds: float) -> None:
        with self._lock:
            self._now.saved_at, self._now.checkpoint_request = time.monotonic(), request
            self._now.saving_seconds += seconds
            self.enter("training")

    def note_saving(self, seconds: float) -> None:
        """Time that a commit has taken from training."""
        with self._lock:
            self._now.saving_seconds += seconds

    def note_saved(self, generation: int, taken_at: float) -> None:
        """A checkpoint of the state as it was at that time is now on disk."""
        with self._lock:
            if generation == self._now.number:
                self._now.saved_at = taken_at

    def send_if_due(self) -> None:
        if time.monotonic() - self._sent_at >= (_BATCH_SECONDS if self._steps else _REPEAT_SECONDS):
            with self._lock:
                self._send()

    def close(self) -> None:
        """Were this one dropped, a script that goes on to other work would seem stalled."""
        self._socket.settimeout(1)
        self.enter("done")
        if self._is_elastic and self._address:
            threading.Thread(target=self._repeat, name="nvl-done", daemon=True).start()
            return
        self._socket.close()
        if self._folder is not None:
            os.close(self._folder)

    def _repeat(self) -> None:
        """A new agent must learn that this worker will join no further generation."""
        while True:
            time.sleep(_REPEAT_SECONDS)
            self._send()

    def _send(self) -> None:
        now, generation = time.monotonic(), self._now
        steps, self._steps, self._sent_at = self._steps, [], now
        if not (self._address and self._phase):
            return

        def age(moment: float | None) -> float | None:
            return None if moment is None else round(now - moment, 6)

        report = self._fixed | {
            "phase": self._phase,
            "generation": generation.number,
            "step": self._step,
            "source": generation.source,
            "lost": generation.lost,
            "checkpoint_request": generation.checkpoint_request,
            "checkpoint_age_seconds": age(generation.saved_at),
            "saving_seconds": round(generation.saving_seconds, 6),
            "undone_seconds": round(generation.undone_seconds, 6),
            "idle_seconds": age(generation.worked_at),
            "longest_idle_seconds": round(self._longest_seconds, 6),
            "working_seconds": age(generation.began_at),
            "steps": steps,
        }
        with contextlib.suppress(OSError):
            self._socket.sendto(json.dumps(report).encode(), self._address)
