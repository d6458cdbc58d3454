"""Making the node's processes match its assignment."""

import asyncio
import contextlib
import functools
import shutil
import signal
import time
from collections.abc import Awaitable, Callable, Iterator
from typing import NamedTuple

import structlog

from nvl.agent.config import AgentConfig
from nvl.agent.runs import launch, master_port, reconcile
from nvl.agent.runs.containment import Containment, remove_soon
from nvl.agent.runs.control_groups import GROUP_FILE, Group
from nvl.agent.runs.history import RunHistory
from nvl.agent.runs.hosts import HOSTED_FILE, Host
from nvl.agent.runs.output import RunOutput, copy_of
from nvl.agent.runs.run import Run
from nvl.agent.runs.waiting_supervisor import WaitingSupervisor
from nvl.common.files import replace_file
from nvl.options.spec import JOB_ID
from nvl.proto.v1 import control_pb2 as pb

log = structlog.get_logger()

_RETRY_SECONDS = 5
_WAITING_DELAY_SECONDS = 0.1


class GpuUsers(NamedTuple):
    """The ids of the processes on the node's GPUs, or None where NVML cannot tell."""

    last: Callable[[], frozenset[int] | None]
    fresh: Callable[[], Awaitable[frozenset[int] | None]]


class Runner:
    def __init__(
        self, config: AgentConfig, boot_id: str, gpu_users: GpuUsers, on_change: Callable[[], None]
    ) -> None:
        self._config, self._burn_in = config.jobs, config.repair.burn_in_command
        self._node = config.node
        self._history = RunHistory(config.state_dir / "census.json", config.node)
        self._release_seconds = config.gpus.release_seconds
        self._gpu_users = gpu_users
        self._boot_id = boot_id
        self._on_change = on_change
        self._folder = config.state_dir.absolute() / "runs"
        self._folder.mkdir(exist_ok=True)
        self._folder.chmod(0o711)
        self._containment = Containment(config.jobs, config.state_dir)
        self._assignment: pb.Assignment | None = None
        self._membership = b""
        #: Set while this node has rank 0 of a generation that it cannot begin.
        self.port_taken: pb.PortTaken | None = None
        self._retry: asyncio.TimerHandle | None = None
        self._disk_problem = self._gpu_problem = ""
        self._ended = asyncio.Event()
        self._waiting_supervisor: WaitingSupervisor | None = None
        self._waiting_timer: asyncio.TimerHandle | None = None
        #: Oldest first.
        self.hosts: list[Host] = []

        self._runs: list[Run] = []
        for folder in self._folder.iterdir():
            if run := Run.adopt(folder, boot_id, self._converge):
                self._runs.append(run)
            else:
                remove_soon(Group.of_run(str(folder)))
                shutil.rmtree(folder, ignore_errors=True)
        self._runs.sort(key=lambda run: run.record.number)
        for run in self._live():
            run.listen(on_change)
            log.info("run_adopted", job_id=run.record.job_id, launch=run.record.launch)
        self._adopted_without_group = [
            run
            for run in self._live()
            if not run.record.is_check
            and not any((run.folder / name).exists() for name in (GROUP_FILE, HOSTED_FILE))
        ]

    @property
    def uncontained(self) -> str:
        """Why runs here get no limits on their memory and processes. Empty if they get both."""
        is_older = any(run.end is None for run in self._adopted_without_group)
        return self._containment.problem or "its present run began without limits" * is_older

    @property
    def problem(self) -> str:
        """Why no run can be started here."""
        return self._disk_problem or self._gpu_problem or self._unfit_reason

    @property
    def _unfit_reason(self) -> str:
        last = self._runs[-1] if self._runs else None
        return last.unfit_reason if last and last.record.boot_id == self._boot_id else ""

    def has_live_run(self) -> bool:
        return bool(self._live())

    def has_live_member(self) -> bool:
        """A standby's run is not a member's."""
        return any(run.record.launch for run in self._live())

    @property
    def current(self) -> Run | None:
        """The run that the assignment asks for. Before the first assignment, the live one."""
        if (assignment := self._assignment) is None:
            return next(reversed(self._live()), None)
        return reconcile.wanted_run(assignment, self._runs, self._boot_id)

    async def run(self) -> None:
        """When this is cancelled, the runs carry on."""
        mending = asyncio.create_task(self._containment.run())
        try:
            while True:
                self._ended.clear()
                for run in self._holding_gpus():
                    await self._await_release(run)
                await self._ended.wait()
        finally:
            mending.cancel()
            for timer in filter(None, (self._retry, self._waiting_timer)):
                timer.cancel()
            if self._waiting_supervisor:
                self._waiting_supervisor.kill()
            for run in self._runs:
                run.detach()

    @contextlib.contextmanager
    def hosted_by(self, host: Host) -> Iterator[None]:
        self.hosts.append(host)
        try:
            self._converge()
            yield
        finally:
            self.hosts.remove(host)
            self._on_change()

    def clear(self) -> None:
        """For `nvlctl node clear`: forget whatever the runs left behind."""
        for run in self._runs:
            run.clear_unfit()
        for run in self._holding_gpus():
            run.release_gpus()

    async def _await_release(self, run: Run) -> None:
        """A container's processes are not the supervisor's, and can outlive a run on its GPUs."""
        began, wait = time.monotonic(), 0.05
        while run.holds_gpus:
            users = await self._gpu_users.fresh()
            left = None if users is None else sorted(users.difference(run.record.gpu_users))
            if left == []:
                break
            if time.monotonic() - began >= self._release_seconds:
                what = f"process {left[0]} still uses" if left else "NVML cannot tell who uses"
                self._gpu_problem = f"{what} its GPUs after a job's end"
                self._converge()
            await asyncio.sleep(wait := min(2 * wait, 1))
        run.release_gpus()
        self._gpu_problem = ""
        self._converge()

    def assign(self, assignment: pb.Assignment) -> None:
        member = assignment.member
        if assignment.HasField("member") and not (
            JOB_ID.fullmatch(member.job.id) and member.rank < len(member.job.members)
        ):
            log.error("assignment_malformed", job=member.job.name)
            return
        if assignment.HasField("standby") and not JOB_ID.fullmatch(assignment.standby.id):
            log.error("assignment_malformed", job=assignment.standby.name)
            return
        self._assignment = assignment
        self._converge()
        if (
            _wants_supervisor(assignment) != bool(self._waiting_supervisor)
            and not self._waiting_timer
        ):
            self._waiting_timer = asyncio.get_running_loop().call_later(
                _WAITING_DELAY_SECONDS, self._update_waiting_supervisor
            )

    def _update_waiting_supervisor(self) -> None:
        self._waiting_timer = None
        if self._assignment and _wants_supervisor(self._assignment):
            with contextlib.suppress(OSError):
                self._waiting_supervisor = self._waiting_supervisor or WaitingSupervisor(
                    self._folder
                )
        elif supervisor := self._waiting_supervisor:
            self._waiting_supervisor = None
            supervisor.kill()

    def report(self) -> list[pb.Run]:
        return reconcile.report(self._of_jobs())

    def report_check(self) -> pb.Run | None:
        """The run that is stopping if there is one, and otherwise the latest."""
        return next(iter(reconcile.report([r for r in self._runs if r.record.is_check])), None)

    def _of_jobs(self) -> list[Run]:
        return [run for run in self._runs if not run.record.is_check]

    def run_history(self) -> pb.Census | None:
        is_wanted = self._assignment is not None and self._assignment.wants_census
        return self._history.report(self._of_jobs()) if is_wanted else None

    def read_log(self, request: pb.LogRequest) -> pb.LogChunk:
        runs = [
            run
            for run in self._runs
            if run.record.job_id == request.job_id
            and 0 < run.record.launch <= request.generation
            and not _is_another_users(run, request.user)
        ]
        if not runs:
            return pb.LogChunk(id=request.id)
        run = runs[-1]
        output = RunOutput(run.folder)
        if request.HasField("tail_lines"):
            offset = output.first_retained(output.offset_of_last(request.tail_lines))
        else:
            offset = output.first_retained(request.offset)
        data = output.read(offset)
        return pb.LogChunk(
            id=request.id,
            data=data,
            offset=offset,
            launch=run.record.launch,
            complete=run.end is not None and offset + len(data) >= output.end,
            kept_from=output.start,
            copy=copy_of(run.folder),
        )

    def _live(self) -> list[Run]:
        return [run for run in self._runs if run.end is None]

    def _holding_gpus(self) -> list[Run]:
        return [run for run in self._runs if run.end is not None and run.holds_gpus]

    def _converge(self) -> None:
        if holding := self._holding_gpus():
            self._ended.set()
        if assignment := self._assignment:
            member, job = assignment.member, reconcile.job_of(assignment)
            if not self._free_job_id(job, assignment.stop_grace_seconds):
                self._on_change()
                return
            wanted = self.current
            is_new_generation = member.launch and (
                not wanted or (wanted.end is None and wanted.generation < job.generation)
            )
            self.port_taken = master_port.check(assignment, member) if is_new_generation else None
            if self.port_taken:
                self._on_change()
                return
            if standby := reconcile.to_promote(assignment, self._runs, self._boot_id):
                self._promote(standby, member)
            awaits_gpus = bool(holding) and not self._gpu_problem
            orders = reconcile.decide(
                assignment, self._runs, self._boot_id, awaits_gpus=awaits_gpus
            )
            for run in orders.stop:
                run.stop(assignment.stop_grace_seconds)
            if orders.keep:
                self._update_membership(orders.keep, job)
                if member.launch and not job.HasField("host_uid"):
                    orders.keep.copy_to(launch.output_path(job, member, self._node))
            elif orders.start:
                self._start(assignment, job)
            # Any other run may be of a job that the controller does not know, and must go on.
            if (current := self.current) and current.end is None:
                if member.warning in signal.Signals.__members__:
                    current.warn(signal.Signals[member.warning])
                else:
                    current.withdraw_warning()
        self._on_change()

    def _free_job_id(self, job: pb.JobPlan, grace_seconds: float) -> bool:
        """Whether no run is left of another user's job that had the same id, and was forgotten."""
        others = [
            r for r in self._runs if r.record.job_id == job.id and _is_another_users(r, job.user)
        ]
        for run in others:
            if run.end is None:
                run.stop(grace_seconds)
            elif not run.holds_gpus:
                self._forget(run)
        return not any(run in self._runs for run in others)

    def _forget(self, run: Run) -> None:
        self._runs.remove(run)
        if not run.record.is_check:
            self._history.forget(run)
        shutil.rmtree(run.folder, ignore_errors=True)

    def _promote(self, run: Run, member: pb.Member) -> None:
        content = launch.membership(member.job)
        try:
            run.promote(member.launch, content)
            self._membership, run.generation = content, member.job.generation
        except OSError as error:
            self._note_problem(error)
        log.info("run_promoted", job=member.job.name, rank=member.rank, launch=member.launch)

    def _update_membership(self, run: Run, job: pb.JobPlan) -> None:
        content = launch.membership(job)
        if content != self._membership and job.generation >= run.generation:
            try:
                run.write_membership(content)
                self._membership, run.generation = content, job.generation
            except OSError as error:
                self._note_problem(error)

    def _start(self, assignment: pb.Assignment, job: pb.JobPlan) -> None:
        member, is_hosted = assignment.member, job.HasField("host_uid")
        host = next((h for h in self.hosts if (h.job_id, h.uid) == (job.id, job.host_uid)), None)
        if is_hosted and host is None:
            return
        users = sorted(self._gpu_users.last() or ())
        run = reconcile.new_run(assignment, self._runs, self._boot_id, self._folder, users)
        unfit_reason = self._unfit_reason
        self._runs.append(run)
        if self._gpu_problem or unfit_reason:
            run.unfit_reason = unfit_reason
            cause = f"could not start its run ({self._gpu_problem or unfit_reason})"
            run.end = pb.RunEnd(at=time.time(), last_lines=cause)
            return
        self._membership = launch.membership(job)
        grace_seconds = assignment.stop_grace_seconds
        spec = launch.spec(job, member, self._node, run.folder, self._config, grace_seconds)
        if job.HasField("check"):
            launch.make_check(spec, job.check, self._burn_in)
        # The burn-in is the site's own command, and may mean to fill the node's memory.
        contain = functools.partial(self._containment.contain, spec, job.memory_bytes)
        limit = None if job.check.is_burn_in else contain
        supervisor, self._waiting_supervisor = self._waiting_supervisor, None
        try:
            ready = supervisor if supervisor and supervisor.is_waiting else None
            starter = host if is_hosted else ready
            run.start(self._membership, spec, self._converge, self._on_change, starter, limit)
            log.info("run_started", job=job.name, rank=member.rank, launch=member.launch)
        except OSError as error:
            if supervisor:
                supervisor.kill()
            run.detach()
            remove_soon(Group.of_run(str(run.folder)))
            cause = f"could not start its run ({error.strerror})"
            run.end = pb.RunEnd(at=time.time(), last_lines=cause)
            self._note_problem(error)
        # Checks are many, and must not push jobs' output off the node.
        checks = [old for old in self._runs[:-1] if old.record.is_check and not old.holds_gpus]
        for old in (*checks, *self._of_jobs()[: -self._config.keep_runs]):
            self._forget(old)

    def _note_problem(self, error: OSError) -> None:
        if not self._disk_problem:
            log.error("cannot_run_jobs", folder=str(self._folder), cause=error.strerror)
        self._disk_problem = f"its agent cannot run jobs in {self._folder}: {error.strerror}"
        if self._retry:
            self._retry.cancel()
        self._retry = asyncio.get_running_loop().call_later(_RETRY_SECONDS, self._try_again)

    def _try_again(self) -> None:
        trial = self._folder / "trial"
        try:
            replace_file(trial, bytes(65536))
            trial.unlink()
        except OSError as error:
            self._note_problem(error)
        else:
            self._disk_problem = ""
            self._converge()


def _wants_supervisor(assignment: pb.Assignment) -> bool:
    """Only a spare keeps one waiting. In an outside scheduler's rack, its host does that."""
    return assignment.is_spare and not assignment.HasField("outside")


def _is_another_users(run: Run, user: str) -> bool:
    return bool(user) and run.record.user not in ("", user)
