"""Running the site's repair commands and maintenance actions when the controller asks for it."""

import asyncio
import contextlib
import shutil
import signal
from collections.abc import Callable

import structlog

from nvl.agent.config import AgentConfig
from nvl.agent.health.monitor import Monitor
from nvl.agent.runs.launch import MEMBERSHIP_VARIABLE, site_command
from nvl.agent.runs.run import Run, RunRecord
from nvl.agent.runs.supervisor_spec import SupervisorSpec
from nvl.proto.v1 import control_pb2 as pb

log = structlog.get_logger()

_GRACE_SECONDS = 10
_OUTPUT_BYTES = 1 << 20


class Repairs:
    """A repair command runs under a supervisor, as a job does. That enforces its deadline."""

    def __init__(
        self, config: AgentConfig, boot_id: str, monitor: Monitor, on_change: Callable[[], None]
    ) -> None:
        self._node = config.node
        self._boot_id = boot_id
        self._monitor = monitor
        self._on_change = on_change
        self._folder = config.state_dir.absolute() / "repair"
        commands = {
            pb.TASK_KIND_REMEDIATION: config.repair.remediation_command,
            pb.TASK_KIND_BURN_IN: config.repair.burn_in_command,
        }
        self.commands = {kind: command for kind, command in commands.items() if command}
        self._actions = config.maintenance
        self._assignment = pb.Assignment()
        self._assigned, self._ended = asyncio.Event(), asyncio.Event()
        self._run = run = Run.adopt(self._folder, boot_id, self._ended.set)
        self.is_running = run is not None and run.end is None
        #: Set only once the hardware has been read after the command.
        self.end: pb.TaskEnd | None = None

    def assign(self, assignment: pb.Assignment) -> None:
        self._assignment = assignment
        self._assigned.set()
        if self._run and not self._is_assigned(self._run):
            # An action may be flashing firmware, so only its deadline stops it.
            if not _is_action(self._run):
                self._run.stop(_GRACE_SECONDS)
            self.end = None

    async def run(self) -> None:
        try:
            if self._run and self._run.record.boot_id == self._boot_id:
                await self._run_to_end(self._run, None)
            while True:
                await self._assigned.wait()
                self._assigned.clear()
                task = self._assignment.task
                if self._command(task) and not (self._run and self._is_assigned(self._run)):
                    epoch, kind = self._assignment.stamp.epoch, pb.TaskKind.Name(task.kind)
                    self._run = Run(self._folder, RunRecord(task.id, kind, 0, epoch, self._boot_id))
                    await self._run_to_end(self._run, task)
        finally:
            if self._run:
                self._run.detach()

    def _command(self, task: pb.Task) -> tuple[str, ...]:
        if task.kind == pb.TASK_KIND_MAINTENANCE and task.action in self._actions:
            return self._actions[task.action].command
        return self.commands.get(task.kind, ())

    def _is_assigned(self, run: Run) -> bool:
        assignment = self._assignment
        is_same_store = run.record.epoch == assignment.stamp.epoch
        return run.record.number == assignment.task.id and (is_same_store or _is_action(run))

    async def _run_to_end(self, run: Run, task: pb.Task | None) -> None:
        """With no task, the run is one that was adopted."""
        self.end, self.is_running = None, run.end is None
        is_remediation = run.record.job_id == pb.TaskKind.Name(pb.TASK_KIND_REMEDIATION)
        may_reset = is_remediation and self.is_running
        # An open NVML would keep the command from resetting a GPU or unloading the driver.
        needs_driver = self.is_running and run.record.job_id != pb.TaskKind.Name(
            pb.TASK_KIND_BURN_IN
        )
        async with self._monitor.nvml_closed() if needs_driver else contextlib.nullcontext():
            if task:
                self._start(run, task)
            while run.end is None:
                await self._ended.wait()
                self._ended.clear()
        if may_reset and run.end.HasField("status") and run.end.status == 0:
            self._monitor.journal.note_remediation()
        self._monitor.journal.forget_repeats()
        await self._monitor.refresh()
        self.is_running = False
        self.end = pb.TaskEnd(
            id=run.record.number, problem=_problem(run.end), last_lines=run.end.last_lines
        )
        log.info("repair_ended", task=run.record.number, problem=self.end.problem)
        self._on_change()

    def _start(self, run: Run, task: pb.Task) -> None:
        # The node may have gained work, or lost its task, while NVML was being closed.
        if self._monitor.is_busy() or self._monitor.gpu_users() or not self._is_assigned(run):
            run.end = pb.RunEnd(last_lines="did not start, since the node was in use")
            return
        variables = {
            "NVL_NODE": self._node,
            "NVL_FINDING": task.cause.code,
            "NVL_REMEDY": task.cause.remedy,
            "NVL_PCI": task.cause.pci,
            "NVL_ACTION": task.action,
            MEMBERSHIP_VARIABLE: str(run.membership_path),
        }
        command = self._command(task)
        spec = SupervisorSpec(
            folder=str(run.folder),
            output_limit_bytes=_OUTPUT_BYTES,
            main=site_command(command, variables, max(1, task.seconds), _GRACE_SECONDS),
        )
        shutil.rmtree(self._folder, ignore_errors=True)
        try:
            run.start(b"{}", spec, self._ended.set)
            log.info("repair_started", task=task.id, command=list(command))
        except OSError as error:
            run.end = pb.RunEnd(last_lines=f"could not start ({error.strerror})")
        self._on_change()


def _is_action(run: Run) -> bool:
    return run.record.job_id == pb.TaskKind.Name(pb.TASK_KIND_MAINTENANCE)


def _problem(end: pb.RunEnd) -> str:
    if not end.HasField("status"):
        return end.last_lines
    if end.status == -signal.SIGALRM:
        return "ran past its deadline"
    if end.status < 0:
        return f"was killed by signal {-end.status}"
    return f"exited with status {end.status}" if end.status else ""
