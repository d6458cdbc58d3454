"""Starting and ending the simulator's processes, and never anyone else's."""

import contextlib
import os
import sys
import time
from collections.abc import Collection, Sequence
from pathlib import Path

import psutil

from nvl.agent.runs.control_groups import GROUP_FILE, Group
from nvl.agent.runs.hosts import HOSTED_FILE
from nvl.agent.runs.launch import MEMBERSHIP_VARIABLE
from nvl.agent.runs.processes import kill_strays
from nvl.agent.runs.waiting_supervisor import SUPERVISOR
from nvl.common.errors import NvlError
from nvl.common.files import replace_file

_DEATH_SECONDS = 30


class Daemon:
    """A Python module that runs in the background, found again by its pid file."""

    def __init__(self, folder: Path, name: str, arguments: Sequence[str]) -> None:
        self.name = name
        self.log = folder / f"{name}.log"
        self._pid_file = folder / f"{name}.pid"
        self._arguments = ["-P", "-m", *arguments]

    def start(self) -> None:
        environment = {k: v for k, v in os.environ.items() if k != "NOTIFY_SOCKET"}
        with self.log.open("ab") as log:
            pid = os.posix_spawn(
                sys.executable,
                [sys.executable, *self._arguments],
                environment,
                file_actions=[
                    (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0),
                    (os.POSIX_SPAWN_DUP2, log.fileno(), 1),
                    (os.POSIX_SPAWN_DUP2, log.fileno(), 2),
                ],
                setsid=True,
            )
        replace_file(self._pid_file, f"{pid}\n".encode(), mode=0o644)

    def process(self) -> psutil.Process | None:
        """None unless the pid still belongs to what was started."""
        try:
            process = psutil.Process(int(self._pid_file.read_text()))
            # A process has no command line for a moment while it starts, nor once it has died.
            while not (command := process.cmdline()) and _is_alive(process) and process.ppid() > 2:
                time.sleep(0.005)
        except (OSError, ValueError, psutil.Error):
            return None
        return process if command[1:] == self._arguments else None

    def kill(self) -> None:
        if process := self.process():
            _kill([process])
        self._pid_file.unlink(missing_ok=True)

    def check(self) -> None:
        if self.process() is None:
            last_lines = self.log.read_bytes()[-2000:].decode(errors="replace").splitlines()[-3:]
            raise NvlError("\n".join([f"the {self.name} stopped; {self.log} ends:", *last_lines]))


def kill_runs(state_dirs: Collection[Path]) -> None:
    """As a loss of power would: each run or repair command dies whole, and leaves no status."""
    folders = {path.resolve() for path in state_dirs}
    supervisors = [
        process
        for process in psutil.process_iter(["cmdline"])
        if len(command := process.info["cmdline"] or []) == 5
        and Path(command[3]).name == Path(SUPERVISOR).name
        # A repair command's supervisor is given the state folder itself.
        and not folders.isdisjoint((Path(command[4]), Path(command[4]).parent))
    ]
    # A stopped supervisor still inherits orphans, so none of its processes can slip away.
    for supervisor in supervisors:
        with contextlib.suppress(psutil.NoSuchProcess):
            supervisor.suspend()
    parents = {supervisor.pid for supervisor in supervisors}
    while parents and (children := _living_children(parents)):
        _kill(children)
    _kill(supervisors)
    # The hosts of `nvlctl run` are Slurm's processes, so only what they have started dies.
    for marker in (path for folder in folders for path in folder.glob(f"runs/*/{HOSTED_FILE}")):
        kill_strays(str(marker.parent), MEMBERSHIP_VARIABLE)
    deadline = time.monotonic() + _DEATH_SECONDS
    for record in (path for folder in folders for path in folder.glob(f"runs/*/{GROUP_FILE}")):
        group = Group.of_run(str(record.parent))
        while not group.try_to_remove() and time.monotonic() < deadline:
            time.sleep(0.005)


def _living_children(parents: Collection[int]) -> list[psutil.Process]:
    every = psutil.process_iter(["ppid"])
    return [process for process in every if process.info["ppid"] in parents and _is_alive(process)]


def _kill(processes: list[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    deadline = time.monotonic() + _DEATH_SECONDS
    while living := [process for process in processes if _is_alive(process)]:
        if time.monotonic() > deadline:
            raise NvlError(
                f"process {living[0].pid} is still there {_DEATH_SECONDS} s after SIGKILL"
            )
        time.sleep(0.005)
    for process in processes:
        with contextlib.suppress(ChildProcessError):
            os.waitpid(process.pid, os.WNOHANG)


def _is_alive(process: psutil.Process) -> bool:
    """A zombie whose other threads are still ending holds its files and ports."""
    try:
        return process.is_running() and (
            process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
        )
    except psutil.NoSuchProcess:
        return False
