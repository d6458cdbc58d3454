"""One run on this node: starting its supervisor, adopting it, and learning how it ended."""

import asyncio
import contextlib
import dataclasses
import json
import os
import signal
import subprocess
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from nvl.agent import state
from nvl.agent.runs.containment import remove_soon
from nvl.agent.runs.control_groups import MEMORY, PIDS, Group
from nvl.agent.runs.hosts import Host
from nvl.agent.runs.launch import MEMBERSHIP_FILE, MEMBERSHIP_VARIABLE, REPORT_SOCKET
from nvl.agent.runs.output import RunOutput
from nvl.agent.runs.processes import kill_strays
from nvl.agent.runs.supervisor import EXIT_FILE_BYTES
from nvl.agent.runs.supervisor_spec import SupervisorSpec
from nvl.agent.runs.waiting_supervisor import WaitingSupervisor
from nvl.agent.runs.worker_reports import Workers
from nvl.common.files import replace_file
from nvl.proto.v1 import control_pb2

_LAST_LINES, _LAST_BYTES = 20, 4096
_LIMITS = {MEMORY: control_pb2.LIMIT_MEMORY, PIDS: control_pb2.LIMIT_PROCESSES}


@dataclass(frozen=True)
class RunRecord:
    """What run.json holds. Its fields are a stored format."""

    #: Rises with each run on this node.
    number: int
    job_id: str
    #: 0 while it only stands by.
    launch: int
    epoch: int
    boot_id: str
    #: The processes that were on the GPUs before it began.
    gpu_users: Sequence[int] = ()
    #: The time between SIGTERM and SIGKILL, if its job overrides the site's.
    grace_seconds: float | None = None
    #: For a controller that has lost its record of the job.
    job_name: str = ""
    user: str = ""
    job_number: int = 0
    nodes: int = 0
    #: It is no job's, but a check's.
    is_check: bool = False


class Run:
    def __init__(self, folder: Path, record: RunRecord) -> None:
        self.folder = folder
        self.record = record
        self.end: control_pb2.RunEnd | None = None
        self.is_stopping = self._has_file = False
        #: Whether this agent or an earlier one has stopped or warned it. After either, its exit
        #: status does not show whether its work is done.
        self.was_stopped = self.was_warned = False
        #: Whether it is under warning. None until this agent has told the supervisor either way.
        self._is_warned: bool | None = None
        #: The generation in its membership file.
        self.generation = record.launch
        #: The epoch and term of the controller that had it started, if this agent started it.
        self.started_for: tuple[int, int] | None = None
        #: From its start until NVML shows that it has left nothing on the GPUs.
        self.holds_gpus = False
        #: Why its prolog or epilog has said that the node must take no work.
        self.unfit_reason = ""
        # The supervisor is the FIFO's only reader, so our end shows an error once it is gone.
        self._control: int | None = None
        self._child: subprocess.Popen[bytes] | None = None
        #: Its workers' reports, for a job's run. The last ones are still there after its end.
        self.workers: Workers | None = None

    @classmethod
    def adopt(cls, folder: Path, boot_id: str, on_end: Callable[[], None]) -> Self | None:
        """None for a run that was being prepared when the agent died, and never began."""
        stored = state.load(folder / "run.json")
        if stored is None:
            return None
        known = {field.name for field in dataclasses.fields(RunRecord)}
        run = cls(folder, RunRecord(**{name: stored[name] for name in known & stored.keys()}))
        run.holds_gpus = run.record.boot_id == boot_id and not (folder / "released").exists()
        run.was_stopped = (folder / "stopped").exists()
        run.was_warned = (folder / "warned").exists()
        with contextlib.suppress(OSError, ValueError, KeyError):
            run.generation = json.loads(run.membership_path.read_bytes())["generation"]
        try:
            run._follow(on_end)
        except OSError:
            if not (folder / "exit").exists():
                return None
            run._read_end(rebooted=run.record.boot_id != boot_id)
        return run

    @property
    def membership_path(self) -> Path:
        return self.folder / MEMBERSHIP_FILE

    @property
    def is_over_limit(self) -> bool:
        return self.end is None and (self.folder / "exceeded").exists()

    def write_membership(self, content: bytes) -> None:
        replace_file(self.membership_path, content, mode=0o644)

    def listen(self, on_urgent: Callable[[], None]) -> None:
        """Open the socket for its workers' reports. The run goes on even if that fails."""
        with contextlib.suppress(OSError):
            self.workers = Workers(self.folder / REPORT_SOCKET, on_urgent)

    def promote(self, launch: int, membership: bytes) -> None:
        """Make a standby a member. The record is saved first, so a later agent knows that too."""
        record = dataclasses.replace(self.record, launch=launch)
        state.save(self.folder / "run.json", vars(record))
        self.record = record
        self.write_membership(membership)

    def start(
        self,
        membership: bytes,
        spec: SupervisorSpec,
        on_end: Callable[[], None],
        on_urgent: Callable[[], None] | None = None,
        supervisor: WaitingSupervisor | Host | None = None,
        contain: Callable[[], int | None] | None = None,
    ) -> None:
        """`contain` makes its control group, and may give a descriptor for the supervisor."""
        self.folder.mkdir()
        self.folder.chmod(0o711)
        if on_urgent:
            self.listen(on_urgent)
        self.write_membership(membership)
        os.mkfifo(self.folder / "control", 0o600)
        state.save(self.folder / "run.json", vars(self.record))
        supervisor = supervisor or WaitingSupervisor(self.folder.parent)
        with open(self.folder / "control", "r+b", buffering=0) as control:
            self._child = supervisor.process
            if contain and isinstance(supervisor, WaitingSupervisor):
                supervisor.start_run(spec, control.fileno(), contain())
            else:
                supervisor.start_run(spec, control.fileno())
            self._follow(on_end)
        self.holds_gpus = True

    def release_gpus(self) -> None:
        self.holds_gpus = False
        self._touch("released")

    def clear_unfit(self) -> None:
        self.unfit_reason = ""
        with contextlib.suppress(OSError):
            (self.folder / "unfit").unlink()

    def stop(self, grace_seconds: float) -> None:
        if not self.is_stopping:
            self.is_stopping = self.was_stopped = True
            self._touch("stopped")
            # A standby has nothing to save, and the node is wanted.
            own = self.record.grace_seconds if self.record.launch else 0
            self._send_order(f"stop {grace_seconds if own is None else own}")

    def warn(self, number: int) -> None:
        """The supervisor ignores a second warning, from any agent, until the first is withdrawn."""
        if not self._is_warned:
            self._is_warned = self.was_warned = True
            self._touch("warned")
            self._send_order(f"warn {number}")

    def withdraw_warning(self) -> None:
        if self.was_warned and self._is_warned is not False:
            self._is_warned = False
            self._send_order("withdraw")

    def copy_to(self, path: str) -> None:
        """For a run that began as a standby. The supervisor uses only the first path."""
        if path and not self._has_file:
            self._has_file = True
            # No longer path can be opened, and the order must arrive in one piece.
            self._send_order(f"copy {path[:4096].encode().hex()}")

    def _touch(self, name: str) -> None:
        with contextlib.suppress(OSError):
            (self.folder / name).touch()

    def _send_order(self, order: str) -> None:
        if self._control is not None:
            with contextlib.suppress(BrokenPipeError, BlockingIOError):
                os.write(self._control, f"{order}\n".encode())

    def detach(self) -> None:
        """Stop following the run. Its processes carry on."""
        if self.workers:
            self.workers.close()
        if self._control is not None:
            asyncio.get_running_loop().remove_reader(self._control)
            os.close(self._control)
            self._control = None

    def _follow(self, on_end: Callable[[], None]) -> None:
        """Raises OSError if the supervisor is gone."""

        def ended() -> None:
            self.detach()
            if self._child:
                self._child.wait()
            self._read_end(rebooted=False)
            on_end()

        self._control = os.open(self.folder / "control", os.O_WRONLY | os.O_NONBLOCK)
        asyncio.get_running_loop().add_reader(self._control, ended)

    def _read_end(self, *, rebooted: bool) -> None:
        group = Group.of_run(str(self.folder))
        try:
            (status, at, remark), note = _read_exit(self.folder / "exit"), ""
        except (OSError, ValueError):
            if rebooted:
                self.end = control_pb2.RunEnd(at=time.time(), last_lines="rebooted")
                return
            kill_strays(str(self.folder), MEMBERSHIP_VARIABLE)
            status, at, remark = -signal.SIGKILL, time.time(), ""
            note = "nvl-agent: the run's supervisor was killed, so the run was too\n"
        finally:
            remove_soon(group)
        with contextlib.suppress(OSError):
            hook = (self.folder / "unfit").read_text()
            self.unfit_reason = f"a job's {hook} found it unfit; `nvlctl node clear` returns it"
            if hook == "prolog":
                self.end = control_pb2.RunEnd(at=at, last_lines="was found unfit by the prolog")
                return
        output, last_lines = RunOutput(self.folder), ""
        if self.record.is_check and not (self.folder / "unstarted").exists():
            with contextlib.suppress(OSError, ValueError):
                output.end = int((self.folder / "epilog").read_text())
        if status or self.record.is_check:
            last_lines = output.last_lines(_LAST_LINES, _LAST_BYTES)
        self.end = control_pb2.RunEnd(status=status, at=at, last_lines=last_lines + note)
        self.end.not_started = remark == "unstarted" or (self.folder / "unstarted").exists()
        if remark in group.paths:
            self.end.exceeded = _LIMITS[remark]


def _read_exit(path: Path) -> tuple[int, float, str]:
    """A host is its user's own process, and may have written anything."""
    with path.open("rb") as file:
        status, at, *rest = file.read(EXIT_FILE_BYTES).split()
    if not (abs(int(status)) < 256 and 0 < float(at) < 1e10):
        raise ValueError
    return int(status), float(at), b" ".join(rest).decode(errors="replace")
