"""Host memory for commits: how much there is, and buffers that are used again."""

import contextlib
import mmap
import re
import threading
import time
import weakref
from pathlib import Path

import torch
from torch.cuda import _pin_memory_utils as pinning

from nvl.trainer.errors import TrainerError
from nvl.trainer.worker_memory import WorkerMemory

_CGROUPS = Path("/sys/fs/cgroup")


class Buffer:
    def __init__(self, memory: WorkerMemory, offset: int, size: int) -> None:
        self.offset, self.size = offset, size
        self._map = mmap.mmap(
            memory.descriptor, size, mmap.MAP_SHARED | mmap.MAP_POPULATE, offset=offset
        )
        self.view = memoryview(self._map)
        #: It is free when these have gone. A thread that was abandoned may keep one for a while.
        self.users = weakref.WeakSet[object]()
        self._pinned_at = 0

    def pin(self) -> None:
        """A GPU copies to such memory at full speed."""
        if not self._pinned_at:
            self._pinned_at = torch.frombuffer(self.view, dtype=torch.uint8).data_ptr()
            pinning.pin_memory(self._pinned_at, self.size)

    def release(self) -> None:
        if self._pinned_at:
            pinning.unpin_memory(self._pinned_at)
        self._map.madvise(mmap.MADV_REMOVE)


class Buffers:
    """For any thread."""

    def __init__(self, memory: WorkerMemory) -> None:
        self.memory = memory
        self.all: list[Buffer] = []
        #: Spent on new buffers, which says nothing of what later commits will cost.
        self.allocating_seconds = 0.0
        self._lock = threading.Lock()

    def take(self, size: int, user: object, *, is_pinned: bool = False) -> Buffer:
        began = time.perf_counter()
        with self._lock:
            free = [each for each in self.all if not each.users]
            fitting = [each for each in free if size <= each.size <= 2 * size + 2 * mmap.PAGESIZE]
            if not fitting:
                self._release(free)
            buffer = fitting[0] if fitting else self._allocate(size)
            buffer.users.add(user)
        if is_pinned:
            buffer.pin()
        self.allocating_seconds += time.perf_counter() - began
        return buffer

    def release_unused(self) -> None:
        with self._lock:
            self._release([each for each in self.all if not each.users])

    def _release(self, buffers: list[Buffer]) -> None:
        for buffer in buffers:
            self.all.remove(buffer)
            buffer.release()

    def _allocate(self, size: int) -> Buffer:
        check_room(size, "a copy of the state needs")
        try:
            # A state may grow a little.
            self.all.append(Buffer(self.memory, *self.memory.extend(size + size // 256 + 1)))
        except OSError as error:
            raise TrainerError(
                f"cannot have {in_units(size)} of host memory for a commit: {error.strerror}"
            ) from None
        return self.all[-1]


def check_room(size: int, who_needs: str) -> None:
    if size > (room := available()):
        raise TrainerError(
            f"{who_needs} {in_units(size)} of host memory, and only {in_units(room)} is available"
        )


def available() -> int:
    """On the node, and within the limits of this process's cgroups."""
    rooms = [available_to_cpus()]
    own = Path("/proc/self/cgroup").read_text().rpartition("0::/")[2].strip()
    for group in (Path(own), *Path(own).parents):
        # A group may have no such controller, or "max" for its limit.
        with contextlib.suppress(OSError, ValueError):
            limit, used = (
                int((_CGROUPS / group / f"memory.{n}").read_text()) for n in ("max", "current")
            )
            kinds = _numbers(_CGROUPS / group / "memory.stat")
            rooms.append(limit - used + kinds["active_file"] + kinds["inactive_file"])
    return min(rooms)


def available_to_cpus(root: Path = Path("/")) -> int:
    """On GB200, Linux counts each GPU's memory too, as a NUMA node that has no CPU."""
    kilobytes = _numbers(root / "proc/meminfo")["MemAvailable:"]
    for node in root.glob("sys/devices/system/node/node[0-9]*"):
        if not (node / "cpulist").read_text().strip():
            kinds = _numbers(node / "meminfo")
            kilobytes -= kinds["MemFree:"] + kinds["Active(file):"] + kinds["Inactive(file):"]
    return max(kilobytes, 0) * 1024


def in_units(size: int) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{max(size / 1e6, 0.1):.1f} MB"


def _numbers(path: Path) -> dict[str, int]:
    """By the word before each."""
    pairs = re.findall(r"(?m)(\S+) +(\d+)(?: kB)?$", path.read_text())
    return {name: int(number) for name, number in pairs}
