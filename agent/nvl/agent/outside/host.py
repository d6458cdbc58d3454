"""The host: the task that `nvlctl run` has srun start on each node of its allocation.

    python -m nvl.agent.outside.host JOB_ID COMMAND...

It waits for the node's agent to hand it a run, and starts the command inside Slurm's step, under a
supervisor like any other run's. So a swap needs nothing of slurmctld. It ends when its standard
input does, or when Slurm has asked the step to end and its run has. It needs only the standard
library, so that it can run in a container.
"""

import contextlib
import json
import os
import select
import signal
import socket
import sys
import time
from collections import Counter

from nvl.agent.outside import local_socket
from nvl.agent.runs import processes
from nvl.agent.runs.supervisor import Supervisor, become_subreaper
from nvl.agent.runs.supervisor_spec import CommandSpec

#: Begins a line on standard error that is for `nvlctl run`: `RANK STATUS`, with `-` for the status
#: of a member that has not finished its work. By these it can end while the controller is away.
NOTE = "\x1envl-host "

_PASSED_ON = (
    *(signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT),
    *(signal.SIGUSR1, signal.SIGUSR2, signal.SIGURG, signal.SIGXCPU, signal.SIGALRM),
)
_RECONNECT_SECONDS = 0.2
#: Long enough for a signal that Slurm sends to all of a step's processes to have reached them.
_SIGNAL_SECONDS = 0.1
#: A host in a container cannot be sure that it has reached the agent, so it takes no others.
_VARIABLES = {
    *(prefix + name for prefix in ("", "PET_") for name in ("NODE_RANK", "NNODES")),
    *(prefix + name for prefix in ("", "PET_") for name in ("MASTER_ADDR", "MASTER_PORT")),
    *("PET_NPROC_PER_NODE", "CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"),
}
#: Slurm's own describe the whole step, spares and all.
_SLURM_RANKS = ("SLURM_NODEID", "SLURM_PROCID")
_SLURM_SIZES = ("SLURM_NNODES", "SLURM_JOB_NUM_NODES", "SLURM_NTASKS", "SLURM_NPROCS")


class _Supervisor(Supervisor):
    """Slurm signals either all of a step's processes or only its tasks, by how it is set up. So a
    signal that the host got is passed on only if this process did not get it too.
    """

    def __init__(self, spec: CommandSpec, control: int, mark: int) -> None:
        self._got = Counter[int]()
        super().__init__(spec, None, control, mark)

    def _take_signals(self, data: bytes) -> None:
        self._got.update(data)

    def _obey(self, verb: bytes, argument: bytes) -> None:
        if verb != b"signal":
            super()._obey(verb, argument)
        elif self._got[number := int(argument)]:
            self._got[number] -= 1
        elif self._end is None:
            processes.send([self._leader], number)


class Host:
    def __init__(self, job_id: str, command: list[str]) -> None:
        self._job_id, self._command = job_id, command
        self._agent: socket.socket | None = None
        #: While there is a run: its supervisor, and its control FIFO.
        self._run: tuple[int, int] | None = None
        self._grace_seconds = 0.0
        self._has_input, self._is_ending, self._status = True, False, 0
        self._signals, wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
        for number in (*_PASSED_ON, signal.SIGCHLD):
            signal.signal(number, lambda *_: None)

    def serve(self) -> int:
        """Returns the status with which to exit."""
        while self._run or not self._is_ending:
            if not (self._agent or self._is_ending):
                with contextlib.suppress(OSError):
                    self._agent = local_socket.call({"ask": "host", "job_id": self._job_id}, 5)
            watched = [self._signals, *[0] * self._has_input]
            watched += [self._agent.fileno()] if self._agent else []
            ready, _, _ = select.select(
                watched, [], [], None if self._agent else _RECONNECT_SECONDS
            )
            if self._signals in ready:
                self._take_signals(os.read(self._signals, 256))
            elif 0 in ready and not os.read(0, 4096):
                self._has_input = False
                self._leave()
                self._order(f"stop {self._grace_seconds}")
            elif self._agent and self._agent.fileno() in ready:
                self._take_run(self._agent)
        return self._status if self._has_input else 0

    def _take_signals(self, numbers: bytes) -> None:
        if signal.SIGTERM in numbers:
            self._leave()
        if passed := [number for number in numbers if number in _PASSED_ON]:
            time.sleep(_SIGNAL_SECONDS)
            for number in passed:
                self._order(f"signal {number}")
        if self._run and (ended := os.waitpid(self._run[0], os.WNOHANG))[0]:
            os.close(self._run[1])
            self._run = None
            self._status = _as_shell_status(os.waitstatus_to_exitcode(ended[1])) * self._is_ending

    def _leave(self) -> None:
        """With its hosts gone, the controller knows that the members' ends are Slurm's doing."""
        self._is_ending = True
        if self._agent:
            self._agent.close()
            self._agent = None

    def _order(self, order: str) -> None:
        if self._run:
            os.write(self._run[1], f"{order}\n".encode())

    def _take_run(self, agent: socket.socket) -> None:
        try:
            message, descriptors, *_ = socket.recv_fds(agent, local_socket.MAX_MESSAGE_BYTES, 2)
        except OSError:
            message = b""
        if not message:
            agent.close()
            self._agent = None
            time.sleep(_RECONNECT_SECONDS)
            return
        order, (control, exit_file) = json.loads(message), descriptors
        self._grace_seconds = float(order["grace_seconds"])
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        if child := os.fork():
            self._run = child, control
            os.close(exit_file)
            return
        status = 1
        try:
            signal.set_wakeup_fd(-1)
            agent.close()
            status = self._supervise(_environment(order["environment"]), control, exit_file)
        finally:
            os._exit(_as_shell_status(status))

    def _supervise(self, environment: dict[str, str], control: int, exit_file: int) -> int:
        become_subreaper()
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        spec = CommandSpec(
            command=self._command,
            user="",
            allow_root=True,
            directory=".",
            environment=environment,
            grace_seconds=self._grace_seconds,
        )
        _note(environment, "-")
        mark = 0
        with contextlib.suppress(OSError):
            mark = processes.mark_of(os.path.dirname(environment["NVL_MEMBERSHIP"]))
        supervisor = _Supervisor(spec, control, mark)
        status, ended_at = supervisor.run()
        remark = "" if supervisor.has_begun() else " unstarted"
        os.pwrite(exit_file, f"{status} {ended_at}{remark}".encode(), 0)
        _note(environment, "-" if supervisor.was_stopped else str(_as_shell_status(status)))
        return 0 if supervisor.was_stopped else status


def _environment(given: dict[str, str]) -> dict[str, str]:
    own = {k: v for k, v in given.items() if k in _VARIABLES or k.startswith("NVL_")}
    if "NODE_RANK" in own:
        own |= dict.fromkeys(_SLURM_RANKS, own["NODE_RANK"])
        own |= dict.fromkeys(_SLURM_SIZES, own["NNODES"])
    return dict(os.environ) | own


def _note(environment: dict[str, str], status: str) -> None:
    """A standby's rank is only in its membership file, once it has one."""
    with contextlib.suppress(OSError, ValueError), open(environment["NVL_MEMBERSHIP"]) as file:
        for member in json.load(file)["members"]:
            if member["node"] == environment["NVL_NODE"]:
                os.write(2, f"{NOTE}{member['rank']} {status}\n".encode())


def _as_shell_status(status: int) -> int:
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    sys.exit(Host(sys.argv[1], sys.argv[2:]).serve())
