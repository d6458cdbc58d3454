"""The supervisor: the parent process of one run, which outlives the agent.

It ends only when every process of the run has. It starts as `python -I -S supervisor.py
RUNS_FOLDER`, and imports only modules that are built in and quick to load. Its input is a socket,
which brings descriptors: a marshalled `SupervisorSpec`, the control FIFO, and perhaps one that need
only stay open. A run's folder holds:

    control    a FIFO that this process reads; the line `stop GRACE_SECONDS` stops the run,
               `warn SIGNAL` warns it, once until `withdraw`, and `copy PATH_IN_HEX` names a
               standby's output file
    output.N   the run's output from byte N on; only the last two such files are retained
    copy       how much of that has gone to the job's own file
    prepared   there once the prolog has succeeded, so that shells may open
    group      the agent's note of the command's control group, which this process removes
    exceeded   there once the run has been killed for exceeding a limit
    unstarted  there if the command never began
    report     the agent's socket for the run's own reports, which is given to the job's user
    released   the agent's note that the run has left nothing on the GPUs
    stopped    the agent's note that it has stopped the run
    warned     the agent's note that it has warned the run
    epilog     the byte of the output at which the epilog's begins
    unfit      `prolog` or `epilog`, if that has said that the node must take no work
    exit       blank from the start, and `STATUS UNIX_TIME` once all is over, followed by
               ` memory` or ` pids` if the run was killed for exceeding that limit
    hosted     there if a host of `nvlctl run` supervises the run, in place of this program. It is
               given only `control` and `exit`, and writes ` unstarted` after the time

A newer agent adopts an older supervisor, so these files and orders may only be added to.
"""

import _socket
import contextlib
import marshal
import os
import pwd
import select
import signal
import sys
import time

if __name__ == "__main__":
    sys.path.append(__file__.rsplit("/", 4)[0])

from nvl.agent.runs import processes, shared_memory, spawn
from nvl.agent.runs.control_groups import Group
from nvl.agent.runs.limit_watch import LimitWatch
from nvl.agent.runs.output_copy import Copier

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from nvl.agent.runs.supervisor_spec import CommandSpec, SupervisorSpec

_PR_SET_CHILD_SUBREAPER = 36
EXIT_FILE_BYTES = 64
_UNFIT, _PROLOG_FAILED = 99, 125
_LOOK_AGAIN_MS = 200


class Output:
    """Drops what cannot be written: a full disk must not stop a job."""

    def __init__(self, folder: str, limit_bytes: int, copier: Copier) -> None:
        self.copier = copier
        self._folder = folder
        self._file_bytes = limit_bytes // 2
        self._files: list[str] = []
        self._descriptor = -1
        self.offset = 0
        self._room = 0
        self._is_empty = False

    def write(self, data: bytes) -> None:
        self.copier.write(data)
        written = 0
        with contextlib.suppress(OSError):
            if self._room <= 0:
                self._begin_file()
            written = os.write(self._descriptor, data)
            self._is_empty = False
        self.offset += len(data)
        self._room -= written
        if written < len(data):
            # The next file's name shows readers what is missing.
            self._room = 0
            with contextlib.suppress(OSError):
                self._begin_file()

    def _begin_file(self) -> None:
        path = f"{self._folder}/output.{self.offset}"
        if self._is_empty:
            os.rename(self._files[-1], path)
            self._files[-1], self._room = path, self._file_bytes
            return
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        if self._descriptor >= 0:
            os.close(self._descriptor)
        self._descriptor, self._room, self._is_empty = descriptor, self._file_bytes, True
        self._files.append(path)
        if len(self._files) > 2:
            os.unlink(self._files.pop(0))


class Supervisor:
    """Runs one command until all its processes have ended.

    `control` is the FIFO, if any. With no `output`, the command writes where this process does.
    With `limits`, it runs in that watch's control group, and is killed whole if it exceeds one.
    """

    def __init__(
        self,
        spec: "CommandSpec",
        output: Output | None,
        control: int | None,
        mark: int,
        limits: LimitWatch | None = None,
        on_exceeded: "Callable[[], None]" = lambda: None,
    ) -> None:
        self._on_exceeded = on_exceeded
        self._limits = limits or LimitWatch(Group({}))
        #: The controller whose limit ended the command.
        self.exceeded = ""
        self._grace_seconds, self._user = spec["grace_seconds"], spec["user"]
        self._output = output
        self._control = control
        self._kill_at: float | None = None
        self._limit_seconds = spec.get("limit_seconds")
        self.was_stopped = False
        self._warned: set[int] | None = None
        self._end: tuple[int, float] | None = None

        self._signals, wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        # The write end stays open here too, so that the pipe never reads as ended.
        self._pipe, sink = os.pipe()
        self._failure, failure = os.pipe()
        self._leader = self._limits.group.fork(complaints=sink)
        if self._leader == 0:
            for descriptor in (1, 2) if output else ():
                os.dup2(sink, descriptor)
            spawn.exec_command(spec, mark, failure)
        os.close(failure)
        os.set_blocking(self._pipe, False)
        signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
        for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGALRM):
            signal.signal(number, lambda *_: None)
        signal.setitimer(signal.ITIMER_REAL, self._limit_seconds or 0)

    def run(self) -> tuple[int, float]:
        """The command's exit status, and when it ended."""
        while self._reap():
            if self._end and not self._is_saving():
                self._stop(self._grace_seconds)
            timeout_ms: float | None = _LOOK_AGAIN_MS if self._end else None
            if self._kill_at is not None:
                timeout_ms = max(50, (self._kill_at - time.monotonic()) * 1000)
                if time.monotonic() >= self._kill_at:
                    processes.send(processes.descendants(), signal.SIGKILL)
            self._wait(timeout_ms)
        if self.exceeded:
            shared_memory.remove_files(self._limits.group, self._user)
        # The run's shells end with it.
        self._limits.group.remove()
        with contextlib.suppress(BlockingIOError):
            for _ in range(64):
                self._write(os.read(self._pipe, 65536))
        assert self._end
        return self._end

    def has_begun(self) -> bool:
        """Whether the command was run. Ask once, after its end."""
        return not os.read(self._failure, 1)

    def _is_saving(self) -> bool:
        """A wrapper may end at once when it is warned, while its children take their time."""
        return bool(self._warned and self._warned.intersection(processes.descendants()))

    def _wait(self, timeout_ms: float | None) -> None:
        poll, copier = select.poll(), self._output.copier if self._output else None
        if is_behind := copier and copier.is_behind:
            timeout_ms = min(timeout_ms or _LOOK_AGAIN_MS, _LOOK_AGAIN_MS)
        for descriptor in (None if is_behind else self._pipe, self._signals, self._control):
            if descriptor is not None:
                poll.register(descriptor, select.POLLIN)
        if (to_copier := copier.descriptor if copier else None) is not None:
            poll.register(to_copier, select.POLLOUT)
        for alarm in (alarms := {**self._limits.alarms}).items():
            poll.register(*alarm)
        for descriptor, _ in poll.poll(timeout_ms):
            if copier and descriptor == to_copier:
                copier.send()
            elif descriptor in alarms:
                self._enforce_limits()
            else:
                self._handle(descriptor, os.read(descriptor, 65536))

    def _enforce_limits(self) -> None:
        """There is no grace: the run has no room left in which to save anything."""
        if exceeded := self._limits.look():
            if self._end is None:
                self._end, self.exceeded = (-signal.SIGKILL, time.time()), exceeded
                self._on_exceeded()
            self._limits.group.kill()
            self._kill_at = time.monotonic()

    def _write(self, data: bytes) -> None:
        if self._output:
            self._output.write(data)

    def _handle(self, descriptor: int, data: bytes) -> None:
        if descriptor == self._pipe:
            self._write(data)
        elif descriptor == self._control:
            for verb, _, argument in (line.partition(b" ") for line in data.splitlines()):
                self._obey(verb, argument)
        else:
            self._take_signals(data)

    def _obey(self, verb: bytes, argument: bytes) -> None:
        self.was_stopped |= verb in (b"stop", b"warn")
        if verb == b"stop":
            self._stop(float(argument))
        elif verb == b"warn" and self._warned is None:
            self._warned = {*processes.to_warn(int(argument))}
            processes.send(sorted(self._warned), int(argument))
        elif verb == b"withdraw":
            self._warned = None
        elif verb == b"copy" and self._output:
            self._output.copier.name(bytes.fromhex(argument.decode()).decode())

    def _take_signals(self, data: bytes) -> None:
        if signal.SIGALRM in data and self._end is None:
            self._write(b"nvl-agent: stopped after %d s\n" % round(self._limit_seconds or 0))
            # Whatever status it now exits with, it has not done its work.
            self._end = -signal.SIGALRM, time.time()
        elif signal.SIGTERM in data:
            self.was_stopped = True
            self._stop(self._grace_seconds)

    def _reap(self) -> bool:
        """Whether any process is left. As a subreaper, we inherit those that daemonise."""
        try:
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == self._leader:
                    # It may have ended because of a limit, even with status 0.
                    self._enforce_limits()
                    self._end = self._end or (os.waitstatus_to_exitcode(ended[1]), time.time())
        except ChildProcessError:
            return False
        return True

    def _stop(self, grace_seconds: float) -> None:
        if self._kill_at is None:
            processes.send(processes.descendants(), signal.SIGTERM, signal.SIGCONT)
        deadline = time.monotonic() + grace_seconds
        self._kill_at = min(deadline, self._kill_at or deadline)


def _note(folder: str, name: str, text: str = "") -> None:
    with contextlib.suppress(OSError), open(f"{folder}/{name}", "x") as file:
        file.write(text)


def run_with_hooks(spec: "SupervisorSpec", output: Output, control: int) -> str:
    """Returns what the exit file is to hold.

    The epilog runs whatever came before it, and only its deadline stops it.
    """
    folder, mark = spec["folder"], processes.mark_of(spec["folder"])

    def hook(name: str, command: "CommandSpec", orders: int | None) -> bool:
        supervisor = Supervisor(command, output, orders, mark)
        status, _ = supervisor.run()
        if supervisor.was_stopped:
            # Its checks were killed under it, so its status says nothing about the node.
            return False
        if status:
            output.write(f"nvl-agent: the site's {name} failed with status {status}\n".encode())
        if status == _UNFIT:
            _note(folder, "unfit", name)
        elif status and name == "prolog":
            _note(folder, "unstarted")
        return not status

    if "notice" in spec:
        output.write(f"nvl-agent: {spec['notice']}\n".encode(errors="replace"))
    group, exceeded = Group.of_run(folder), ""
    is_ready = "prolog" not in spec or hook("prolog", spec["prolog"], control)
    # The file is open only between the hooks, which may mount and unmount its file system.
    output.copier.allow()
    if is_ready:
        if "prolog" in spec:
            _note(folder, "prepared")
        supervisor = Supervisor(
            spec["main"],
            output,
            control,
            mark,
            LimitWatch(group),
            lambda: _note(folder, "exceeded"),
        )
        end = supervisor.run()
        if exceeded := supervisor.exceeded:
            limit = spec["limits"][exceeded]
            output.write(f"nvl-agent: killed for exceeding its limit of {limit}\n".encode())
        if not supervisor.has_begun():
            _note(folder, "unstarted")
    else:
        group.remove()
        end = _PROLOG_FAILED, time.time()
    output.copier.finish()
    if epilog := spec.get("epilog"):
        _note(folder, "epilog", str(output.offset))
        epilog["environment"]["NVL_EXIT_STATUS"] = str(end[0])
        hook("epilog", epilog, None)
    return f"{end[0]} {end[1]} {exceeded}"


def become_subreaper() -> None:
    spawn.libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def main() -> None:
    copier = Copier()
    become_subreaper()
    # The first look-up of a user loads the means for it.
    with contextlib.suppress(KeyError):
        pwd.getpwuid(0)
    agent = _socket.socket(fileno=0)
    _, rights, *_ = agent.recvmsg(1, _socket.CMSG_SPACE(12), _socket.MSG_CMSG_CLOEXEC)
    os.dup2(os.open(os.devnull, os.O_RDONLY), agent.detach())
    if not rights:
        return
    spec_file, control, *_ = memoryview(rights[0][2]).cast("i")
    with open(spec_file, "rb") as file:
        spec: SupervisorSpec = marshal.loads(file.read())
    folder = spec["folder"]
    # Its space is claimed now, so that the status can be written even if the disk fills.
    exit_file = os.open(f"{folder}/exit", os.O_WRONLY | os.O_CREAT, 0o600)
    os.write(exit_file, b" " * EXIT_FILE_BYTES)

    copier.prepare(spec.get("output_copy"), folder)
    output = Output(folder, spec["output_limit_bytes"], copier)
    os.pwrite(exit_file, run_with_hooks(spec, output, control).encode(), 0)
    os.fdatasync(exit_file)


if __name__ == "__main__":
    main()
