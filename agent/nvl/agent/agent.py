"""The agent's core: it builds the node's reports, and acts on the controller's assignments."""

import asyncio
import contextlib
import time

import structlog

from nvl.agent.config import AgentConfig
from nvl.agent.gpus.power import Boost
from nvl.agent.health.monitor import Machine, Monitor
from nvl.agent.imex.daemon import Imex
from nvl.agent.outside.pod_files import PodFiles
from nvl.agent.outside.server import LocalServer
from nvl.agent.repair import Repairs
from nvl.agent.runs import reconcile
from nvl.agent.runs.launch import MEMBERSHIP_VARIABLE
from nvl.agent.runs.output import RunOutput
from nvl.agent.runs.processes import mark_of
from nvl.agent.runs.run import Run
from nvl.agent.runs.runner import GpuUsers, Runner
from nvl.agent.runs.traffic import TrafficWatch
from nvl.agent.serving import ServerWatch
from nvl.agent.shells.shells import Shells
from nvl.agent.stacks.gather import Target, gather
from nvl.common.service import run_together
from nvl.proto.v1 import control_pb2 as pb
from nvl.proto.v1 import stacks_pb2 as pb_stacks

log = structlog.get_logger()


class Agent:
    """It works with or without a controller. `Uplink` connects it to one."""

    def __init__(self, config: AgentConfig, machine: Machine) -> None:
        self.config = config
        #: Set when the report may have changed.
        self.changed = asyncio.Event()
        self.monitor = monitor = Monitor(config, machine, self.changed.set)
        users = GpuUsers(monitor.gpu_users, self._users_after_a_run)
        self._boost = Boost(config.state_dir, machine.boot_id, machine.power, self.changed.set)
        self._member, self._generation = pb.Member(), ("", 0)
        self.runner = Runner(config, machine.boot_id, users, self._on_run_change)
        self.shells = Shells(config, self.runner)
        self._imex = Imex(config.imex, self._is_idle, self.changed.set)
        self.local = LocalServer(config.node, monitor, self.runner, self.changed.set)
        self._pod = PodFiles(config, self.changed.set)
        #: For the next controller, whose store may have gone back in time. To report each new
        #: generation would have every member of a group call during a swap.
        self._last_pod_run = self._pod.latest
        #: With the run, or the outside scheduler's job, whose traffic it is.
        self._traffic: tuple[Run | str, TrafficWatch] | None = None
        monitor.is_busy = self.runner.has_live_run
        self._repairs = Repairs(config, machine.boot_id, monitor, self.changed.set)
        self._server = ServerWatch(self._has_live_run, self.changed.set)
        self._boot_id = machine.boot_id
        self._stamp = (0, 0, 0)
        self._inquiry = 0
        self._answered_inquiry = 0
        self._cleared = monitor.gpus.cleared
        self._asked = asyncio.Event()

    async def run(self) -> None:
        with contextlib.closing(self._pod):
            await run_together(
                self.monitor.run(),
                self.runner.run(),
                self.shells.run(),
                self._repairs.run(),
                self._server.run(),
                self._read_when_asked(),
                self._boost.run(),
                self._imex.run(),
                self.local.run(),
            )

    def urgent_state(self) -> object:
        """When this changes, `progress` should not wait for the next heartbeat."""
        run = self.runner.current
        workers = run.workers if run else self._pod.workers
        return workers and workers.urgent_state, self._boost.limits

    def progress(self) -> pb.Progress | None:
        if (run := self.runner.current) is None or run.record.is_check:
            return self._outside_progress()
        progress = pb.Progress(job_id=run.record.job_id, launch=run.record.launch)
        progress.power_limit_watts, progress.most_power_watts = self._boost.limits
        progress.problem = self._boost.problem
        if run.end is not None and not run.record.launch:
            lines = run.end.last_lines.strip().splitlines()
            progress.problem = f"it ended with status {run.end.status}"
            progress.standby_output = lines[-1] if lines else ""
        if run.workers and run.workers.have_reported:
            run.workers.describe(progress)
        if run.end is None and run.record.launch:
            self._with_traffic(run, progress)
        return progress

    def _outside_progress(self) -> pb.Progress | None:
        member, workers = self._pod.member, self._pod.workers
        if member is None:
            watched = self.local.orders.watched_job if self.local.orders else ""
            return self._with_traffic(watched, pb.Progress(job_id=watched)) if watched else None
        progress = pb.Progress(job_id=member.job.id, launch=member.launch)
        if workers and workers.have_reported:
            workers.describe(progress)
        return self._with_traffic(f"{member.job.id}.{member.launch}", progress)

    def _with_traffic(self, whose: Run | str, progress: pb.Progress) -> pb.Progress:
        if self._traffic is None or self._traffic[0] != whose:
            self._traffic = whose, TrafficWatch(self.config.jobs.usual_traffic_seconds)
        output = RunOutput(whose.folder).end if isinstance(whose, Run) else 0
        self._traffic[1].describe(self.monitor.tables(), time.monotonic(), progress, output)
        return progress

    async def stacks(self, request: pb_stacks.StacksRequest) -> pb_stacks.NodeStacks:
        run, node = self.runner.current, self.config.node
        if request.slurm_job:
            variables = {"SLURM_JOB_ID": request.slurm_job, "SLURMD_NODENAME": node}
            target = Target(environment=variables, uid=request.uid)
        elif request.pod_uid:
            variables = {"NVL_JOB_ID": request.job_id, "NVL_NODE": node} if request.job_id else {}
            target = Target(environment=variables, pod_uid=request.pod_uid)
        elif run and run.end is None and run.record.job_id == request.job_id:
            variables = {MEMBERSHIP_VARIABLE: str(run.membership_path)}
            target = Target(mark_of(str(run.folder)), variables)
        else:
            return pb_stacks.NodeStacks(problems=["the job has no run there"])
        return await gather(target)

    def _has_live_run(self) -> bool:
        run = self.runner.current
        return run is not None and run.end is None

    def _on_run_change(self) -> None:
        member, is_live = self._member, self._has_live_run()
        self._boost.want(member.boost_watts if is_live else {}, may_boost=member.may_boost)
        self.shells.review(member)
        self.changed.set()

    def report(self) -> pb.Report:
        """Without `hello` and `hardware`, which a stream need not repeat."""
        health, host, repairs = self.monitor.gpus.health, self.monitor.host, self._repairs
        repairing = "a repair command is running" if repairs.is_running else ""
        problem = self.runner.problem or self._pod.problem or self._imex.problem
        reports_gpu_use = repairs.commands or self.config.maintenance or self.config.imex.nodes_file
        return pb.Report(
            boot_id=self._boot_id,
            not_ready=repairing or health.not_ready or problem,
            conditions=[finding.to_proto() for finding in (*health.conditions, *host.conditions)],
            host_faults=host.faults(),
            unchecked_parts=host.unchecked,
            logged=[
                pb.LoggedFinding(boot_id=boot_id, sequence=sequence, finding=finding.to_proto())
                for boot_id, sequence, finding in self.monitor.journal.waiting
            ],
            runs=self.runner.report(),
            census=self.runner.run_history(),
            port_taken=self.runner.port_taken or self._pod.port_taken,
            answered_inquiry=self._answered_inquiry,
            line_counts=self.monitor.line_counts,
            cleared=self.monitor.gpus.cleared,
            tasks=list(repairs.commands),
            task_end=repairs.end,
            gpus_in_use=bool(reports_gpu_use and self.monitor.gpu_users()),
            imex_running=self._imex.is_running,
            hosts=[pb.RunHost(job_id=host.job_id, uid=host.uid) for host in self.runner.hosts],
            has_failed_hook=self.local.has_failed_hook,
            pod_run=self._last_pod_run,
            serving=self._server.seen,
            actions={name: each.reboots for name, each in self.config.maintenance.items()},
            can_check=True,
            uncontained=self.runner.uncontained,
            check_run=self.runner.report_check(),
        )

    def assign(self, assignment: pb.Assignment) -> None:
        if (stamp := reconcile.newer_stamp(assignment, self._stamp)) is None:
            log.warning("assignment_ignored", cause="it is older", last=self._stamp)
            return
        self._stamp = stamp
        member = assignment.member
        if assignment.HasField("member"):
            log.info(
                "assigned", job=member.job.name, generation=member.job.generation, rank=member.rank
            )
        if self.monitor.journal.acknowledge(assignment.acknowledged):
            self.monitor.save_journal_soon()
        if (inquiry := assignment.inquiry or member.inquiry) not in (0, self._inquiry):
            self._inquiry = inquiry
            self._asked.set()
        if assignment.cleared > self._cleared:
            self._cleared = assignment.cleared
            self.monitor.clear()
            self.runner.clear()
            self._asked.set()
        job = member.job if member.launch else assignment.outside.pod.job
        if (job.id, job.generation) != self._generation:
            self._generation = job.id, job.generation
            self.monitor.journal.note_new_run()
        self._member = member
        self.local.assign(assignment)
        self._pod.assign(assignment)
        self.runner.assign(assignment)
        self._imex.assign(assignment.rack if assignment.HasField("rack") else None)
        self._repairs.assign(assignment)
        self._server.assign(member)

    def lose_controller(self) -> None:
        self._imex.assign(None)
        self.local.channel = None
        self._last_pod_run = self._pod.latest

    async def _users_after_a_run(self) -> frozenset[int] | None:
        """A run's shells count as on its GPUs, so no other run starts until they have ended."""
        shells = await self.shells.left_behind()
        users = await self.monitor.fresh_gpu_users()
        return None if users is None else users | shells

    async def _is_idle(self) -> bool:
        users = await self.monitor.fresh_gpu_users()
        return users == frozenset() and not self.runner.has_live_member()

    async def _read_when_asked(self) -> None:
        """Answer an inquiry, or `nvlctl node clear`, only after a reading that began later."""
        gpus = self.monitor.gpus
        while True:
            await self._asked.wait()
            self._asked.clear()
            inquiry, cleared = self._inquiry, self._cleared
            await self.monitor.refresh()
            self._answered_inquiry = inquiry
            if gpus.cleared != cleared:
                gpus.cleared = cleared
                gpus.save()
            self.changed.set()
