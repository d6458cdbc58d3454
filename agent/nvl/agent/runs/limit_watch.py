"""Noticing that a run has exceeded a limit of its own, and not the machine's or another group's.

The supervisor imports this module, so it may import only built-in modules.
"""

import contextlib
import os
import select

from nvl.agent.runs.control_groups import MEMORY, PIDS, Group, is_v1, read, write


class LimitWatch:
    """Call `look` whenever one of `alarms` is ready. That also makes it quiet again."""

    def __init__(self, group: Group) -> None:
        self.group = group
        #: Descriptors, and the events to poll them for.
        self.alarms: dict[int, int] = {}
        #: The controller whose limit the run has exceeded.
        self.exceeded = ""
        self._counts: dict[str, _Events | _V1Shortages] = {}
        for controller in filter(group.paths.__contains__, (MEMORY, PIDS)):
            with contextlib.suppress(OSError):
                self._counts[controller] = counts = _counts_of(controller, group.paths[controller])
                self.alarms[counts.descriptor] = counts.poll_for

    def look(self) -> str:
        for controller, counts in self._counts.items():
            try:
                if counts.is_exceeded():
                    self.exceeded = self.exceeded or controller
            except OSError:
                # Someone has removed the group, and its files would now poll as ready for ever.
                self.alarms.pop(counts.descriptor, None)
        return self.exceeded

    def close(self) -> None:
        for counts in self._counts.values():
            counts.close()


def _counts_of(controller: str, path: str) -> "_Events | _V1Shortages":
    if controller == PIDS:
        return _RefusedForks(path)
    # `oom` counts only this group's own limit. `max` rises for page cache too, and `oom_kill` for
    # any killer's victim.
    return _V1Shortages(path) if is_v1(path) else _Events(f"{path}/memory.events.local", b"oom")


class _Events:
    """One of the counts in a file of events."""

    poll_for = select.POLLPRI

    def __init__(self, path: str, name: bytes) -> None:
        self.descriptor, self._name = os.open(path, os.O_RDONLY), name
        self._seen = 0

    def is_exceeded(self) -> bool:
        words = os.pread(self.descriptor, 4096, 0).split()
        before, self._seen = self._seen, int(words[words.index(self._name) + 1])
        return self._seen > before

    def close(self) -> None:
        os.close(self.descriptor)


class _RefusedForks(_Events):
    """Under v1, and in older kernels, the count includes forks that a group above has refused."""

    def __init__(self, path: str) -> None:
        super().__init__(f"{path}/pids.events", b"max")
        self._path, self._limit = path, int(read(f"{path}/pids.max"))

    def is_exceeded(self) -> bool:
        if not super().is_exceeded():
            return False
        with contextlib.suppress(FileNotFoundError):
            return int(read(f"{self._path}/pids.peak")) >= self._limit
        # Before Linux 6.1 there is no peak, and some of the processes may have ended by now.
        is_full = int(read(f"{self._path}/pids.current")) >= self._limit
        return is_full or not _has_limit_above(self._path)


def _has_limit_above(path: str) -> bool:
    while os.path.exists(limit := f"{(path := os.path.dirname(path))}/pids.max"):
        if read(limit).strip() != "max":
            return True
    return False


class _V1Shortages:
    """v1 tells a group of its own shortages and of those of every group above it.

    The empty group around the run's is told, and first, of all but the run's own.
    """

    poll_for = select.POLLIN

    def __init__(self, path: str) -> None:
        self._outer = _subscribe(os.path.dirname(path))
        self.descriptor = _subscribe(path)
        self._own = 0

    def is_exceeded(self) -> bool:
        for descriptor, sign in ((self.descriptor, 1), (self._outer, -1)):
            with contextlib.suppress(BlockingIOError):
                self._own += sign * os.eventfd_read(descriptor)
        return self._own > 0

    def close(self) -> None:
        os.close(self._outer)
        os.close(self.descriptor)


def _subscribe(path: str) -> int:
    with open(f"{path}/memory.oom_control", "rb", buffering=0) as subject:
        descriptor = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        write(f"{path}/cgroup.event_control", f"{descriptor} {subject.fileno()}")
    return descriptor
