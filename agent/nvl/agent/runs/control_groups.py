"""A run's control group: entering it, emptying it and removing it.

Under cgroup v2 it is one folder. Under v1 it is a folder in each controller's hierarchy. The run's
shells have a second group beside it, which ends with it.
The supervisor imports this module, so it may import only built-in modules.
"""

import contextlib
import ctypes
import errno
import os
import signal
import time

from nvl.agent.runs import processes
from nvl.agent.runs.spawn import libc

#: The controllers, as the kernel names them.
MEMORY, PIDS = "memory", "pids"
#: In a run's folder: a line `CONTROLLER PATH` for each hierarchy in which the run has a group.
GROUP_FILE = "group"
#: Under v1, the limits are on a folder of this name, within an empty one that is also the run's.
INNER = "limited"
#: Of both versions, in an order in which they can be set.
_LIMIT_FILES = (
    "pids.max",
    "memory.max",
    "memory.swap.max",
    "memory.limit_in_bytes",
    "memory.memsw.limit_in_bytes",
    "memory.swappiness",
)
_REMOVE_SECONDS = 2
_SYS_CLONE3, _CLONE_INTO_CGROUP = 435, 1 << 33


def read(path: str) -> str:
    with open(path, "rb", buffering=0) as file:
        return os.fsdecode(file.read())


def write(path: str, value: object) -> None:
    """Unlike `open`, it never asks to create the file, so a missing one is reported as missing."""
    descriptor = os.open(path, os.O_WRONLY)
    try:
        os.write(descriptor, str(value).encode())
    finally:
        os.close(descriptor)


def is_v1(path: str) -> bool:
    return os.path.exists(f"{path}/tasks")


class Group:
    """With no paths, it stands for a run that has no group, and does nothing."""

    def __init__(self, paths: dict[str, str]) -> None:
        #: By controller.
        self.paths = paths
        self._folders = [*dict.fromkeys(paths.values())]

    @classmethod
    def of_run(cls, run_folder: str) -> "Group":
        try:
            lines = read(f"{run_folder}/{GROUP_FILE}").split("\n")[:-1]
        except (FileNotFoundError, NotADirectoryError):
            lines = []
        return cls({name: path for name, _, path in (line.partition(" ") for line in lines)})

    def as_file(self) -> bytes:
        return os.fsencode("".join(f"{name} {path}\n" for name, path in self.paths.items()))

    def doors(self) -> list[str]:
        """A process enters by writing 0 to each. Under v1, `tasks` can spare it a global lock."""
        return [f"{path}/{'tasks' if is_v1(path) else 'cgroup.procs'}" for path in self._folders]

    def join_as_shell(self) -> None:
        """For a caller with one thread. Raises OSError once the run's command has ended.

        Shells get the run's limits afresh, so that a careless command costs only itself.
        """
        shells = self.shells()
        for own, theirs in zip(self._folders, shells._folders, strict=True):
            os.makedirs(theirs, exist_ok=True)
            for name in _LIMIT_FILES:
                with contextlib.suppress(FileNotFoundError):
                    write(f"{theirs}/{name}", read(f"{own}/{name}"))
        for door in shells.doors():
            write(door, 0)
        # Asked last: a run that ends later finds this process, and kills it.
        if self.was_killed():
            raise OSError(errno.ESRCH, "the job's run has ended")

    def shells(self) -> "Group":
        return Group({name: f"{_top_of(path)}-shells" for name, path in self.paths.items()})

    def fork(self, complaints: int) -> int:
        """As `os.fork`, for a caller with one thread, but the child is in the group.

        A child that cannot enter it writes the reason to `complaints`, and goes on.
        """
        # It can be born in a group of v2, of which it has at most one.
        unified = next((path for path in self._folders if not is_v1(path)), "")
        if not unified or (pid := _fork_into(unified)) < 0:
            pid, unified = os.fork(), ""
        if pid == 0:
            try:
                for door in self.doors():
                    if os.path.dirname(door) != unified:
                        write(door, 0)
            except OSError as error:
                cause = f"cannot enter its control group: {error.strerror}"
                os.write(complaints, f"nvl-agent: this run has no limits: {cause}\n".encode())
        return pid

    def kill(self) -> None:
        """A process that is forking may need a second call, on a kernel without `cgroup.kill`."""
        for top in (*self._folders, *self.shells()._folders):
            with contextlib.suppress(OSError):
                write(f"{top}/pids.max", 0)
            with contextlib.suppress(OSError):
                write(f"{top}/cgroup.kill", 1)
                continue
            for path, _, _ in os.walk(top):
                with contextlib.suppress(OSError):
                    # A process of another namespace is listed as 0.
                    pids = filter(None, map(int, read(f"{path}/cgroup.procs").split()))
                    processes.send([*pids], signal.SIGKILL)

    def was_killed(self) -> bool:
        """Or removed."""
        try:
            if PIDS in self.paths:
                return read(f"{self.paths[PIDS]}/pids.max").strip() == "0"
        except OSError:
            return True
        return not all(map(os.path.exists, self._folders))

    def try_to_remove(self) -> bool:
        """False if it still has processes, which have then been sent SIGKILL."""
        is_busy = False
        for folder in (*self._folders, *self.shells()._folders):
            for path, _, _ in os.walk(_top_of(folder), topdown=False):
                try:
                    os.rmdir(path)
                except OSError as error:
                    is_busy |= error.errno == errno.EBUSY
        if is_busy:
            self.kill()
        return not is_busy

    def remove(self) -> None:
        """It gives up on a process that is stuck in the kernel. The agent then goes on trying."""
        seconds, deadline = 0.001, time.monotonic() + _REMOVE_SECONDS
        while not self.try_to_remove() and time.monotonic() < deadline:
            time.sleep(seconds := min(2 * seconds, 0.2))


def _top_of(path: str) -> str:
    return path.removesuffix(f"/{INNER}")


def _fork_into(path: str) -> int:
    """For a group of v2. Negative before Linux 5.7.

    To move a process under v2 takes a machine-wide lock, and can wait for an RCU grace period.
    One that is born in its group does neither. The C library has no wrapper for that.
    """
    try:
        descriptor = os.open(path, os.O_PATH)
    except OSError:
        return -1
    arguments = (ctypes.c_uint64 * 11)()
    arguments[0], arguments[4], arguments[10] = _CLONE_INTO_CGROUP, signal.SIGCHLD, descriptor
    size = ctypes.c_size_t(ctypes.sizeof(arguments))
    pid: int = libc.syscall(ctypes.c_long(_SYS_CLONE3), arguments, size)
    os.close(descriptor)
    return pid
