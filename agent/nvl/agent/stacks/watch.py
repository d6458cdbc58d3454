"""Watching one process over a few samples, and summing them up as a ProcessStack's fields."""

import contextlib
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from nvl.agent.stacks import procfs, py_spy

_PY_SPY_SECONDS = 3


@dataclass
class Watch:
    """Its methods may never return, so each keeps what it learns as it goes."""

    pid: int
    parent: int
    samples: list[procfs.Sample]
    stacks: list[tuple[str, ...]] = field(default_factory=list)
    #: None until it has been read.
    environment: dict[str, str] | None = None
    has_gpu: bool = False
    is_python: bool = False
    has_ended: bool = False
    #: Why there is no stack.
    problem: str = "it was not read in time"
    _is_reading: bool = False
    _attempts: int = 0

    @property
    def is_loader(self) -> bool:
        return self.samples[-1].program == "pt_data_worker"

    @property
    def priority(self) -> tuple[bool, bool, bool, int]:
        """The lowest are the last to be left out."""
        last = self.samples[-1]
        return not last.has_collective_threads, last.letter not in "TtD", self.is_loader, self.pid

    def sample(self) -> None:
        try:
            self.samples.append(procfs.sample(self.pid))
        except (FileNotFoundError, ProcessLookupError):
            self.has_ended = True

    def read_stack(self) -> None:
        self.is_python = self.is_python or procfs.is_python(self.pid)
        # Any program may embed Python, so each gets one try.
        is_settled = bool(self.stacks) if self.is_loader else not self.is_python
        if self._is_reading or (self._attempts and is_settled):
            return
        self._is_reading = True
        self._attempts += 1
        try:
            self.stacks.append(py_spy.read(self.pid, self.samples[0].inner_pid, _PY_SPY_SECONDS))
            self.is_python = True
        except OSError as error:
            self.problem = str(error)
        self._is_reading = False

    def read_surroundings(self) -> None:
        with contextlib.suppress(OSError):
            self.has_gpu = procfs.has_gpu(self.pid)
        self.environment = procfs.environment(self.pid)

    def fields(self) -> dict[str, Any]:
        samples, stacks = [*self.samples], [*self.stacks]
        first, last = samples[0], samples[-1]
        wakeups = max(last.switches - first.switches, 0)
        state = _state([sample.letter for sample in samples], wakeups)
        gloo = [sample.is_gloo_busy for sample in samples if sample.is_gloo_busy is not None]
        rank = (self.environment or {}).get("RANK", "")
        cpu_share = (last.cpu_seconds - first.cpu_seconds) / max(last.at - first.at, 0.1)
        wait = Counter(sample.wait for sample in reversed(samples)).most_common(1)[0][0]
        return {
            "pid": self.pid,
            "parent": self.parent,
            "inner_pid": last.inner_pid,
            "program": last.program,
            "rank": int(rank) if rank.isdecimal() and len(rank) < 10 else None,
            "state": state,
            "wait": wait or None,
            "kernel_function": last.kernel_function if state == "STUCK" else "",
            "is_python": self.is_python,
            "frames": Counter(reversed(stacks)).most_common(1)[0][0] if stacks else (),
            # If it never ran, a stack that differs was misread.
            "has_moved": len({*stacks}) > 1 and bool(wakeups or state == "RUNNING"),
            "wakeups": min(wakeups, 2**32 - 1),
            "cpu_percent": max(round(100 * cpu_share), 0),
            "has_collective_threads": last.has_collective_threads,
            "is_gloo_busy": all(gloo) if gloo else None,
            "gloo_wakeups": abs(last.gloo_switches - first.gloo_switches) % 2**32 if gloo else None,
            "has_gpu": self.has_gpu,
        }


def _state(letters: list[str], wakeups: int) -> str:
    if {*letters} <= {"T", "t"}:
        return "STOPPED"
    if {*letters} == {"D"} and len(letters) > 1 and not wakeups:
        return "STUCK"
    return "RUNNING" if 2 * letters.count("R") > len(letters) else "BLOCKED"
