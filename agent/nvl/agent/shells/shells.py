"""Carrying out the controller's orders for shells, each of which lasts no longer than its run."""

import asyncio
import contextlib
import secrets
import signal
import time

import grpc
import structlog

from nvl.agent.config import AgentConfig
from nvl.agent.runs import launch
from nvl.agent.runs.control_groups import Group
from nvl.agent.runs.run import Run
from nvl.agent.runs.runner import Runner
from nvl.agent.shells.command import Command
from nvl.agent.shells.port import Port
from nvl.agent.shells.process import SHELL_VARIABLE, clean_up
from nvl.agent.shells.spec import ShellSpec
from nvl.common.errors import NvlError
from nvl.common.leader_watch import dial
from nvl.common.service import run_together, wait_for_event
from nvl.common.shell_stream import ShellStream
from nvl.proto.v1.control_pb2 import Member
from nvl.proto.v1.shells_pb2 import ShellEnd, ShellMessage, ShellOrder, ShellPlan
from nvl.proto.v1.shells_pb2_grpc import ShellsStub

log = structlog.get_logger()

_MAX_SHELLS = 32
#: Twice as many orders are taken, so that the rest can be told why they are refused.
_MAX_ORDERS = 2 * _MAX_SHELLS
_GRACE_SECONDS = 1.0
#: How long a run may take to start, besides its prolog, and after how long the user is told.
_START_SECONDS, _QUIET_SECONDS = 60, 2
_LOOK_SECONDS = 0.05


class _Shell:
    def __init__(self, order: ShellOrder) -> None:
        self.order = order
        self.run: Run | None = None
        self.work: Command | Port | None = None
        self.run_changed = asyncio.Event()

    @property
    def has_processes(self) -> bool:
        return self.work is not None and not self.work.process.status.done()


class Shells:
    def __init__(self, config: AgentConfig, runner: Runner) -> None:
        self._config, self._runner = config, runner
        self._folder = config.state_dir.absolute() / "shells"
        self._member = Member()
        self._shells: dict[_Shell, asyncio.Task[None]] = {}
        for folder in self._folder.glob("*"):
            clean_up(folder)

    async def run(self) -> None:
        """When this is cancelled, every shell ends."""
        try:
            await asyncio.Event().wait()
        finally:
            for task in self._shells.values():
                task.cancel()
            await asyncio.gather(*self._shells.values(), return_exceptions=True)

    def review(self, member: Member) -> None:
        """Call whenever a run may have changed, with the latest assignment's member."""
        self._member = member
        for shell in self._shells:
            shell.run_changed.set()

    async def left_behind(self) -> frozenset[int]:
        """The supervisors of shells that outlast their runs, even after their time to end."""
        ending = [
            shell.work.process
            for shell in self._shells
            if shell.work and shell.has_processes and shell.run and shell.run.end is not None
        ]
        if ending:
            await asyncio.wait([each.status for each in ending], timeout=2 * _GRACE_SECONDS)
        return frozenset(each.pid for each in ending if not each.status.done())

    def open(self, order: ShellOrder, address: str, credentials: grpc.ChannelCredentials) -> None:
        """The shell has a connection of its own, so its bytes never queue before a report."""
        if len(self._shells) < _MAX_ORDERS:
            shell = _Shell(order)
            self._shells[shell] = asyncio.create_task(self._dial(shell, address, credentials))

    async def _dial(
        self, shell: _Shell, address: str, credentials: grpc.ChannelCredentials
    ) -> None:
        try:
            try:
                async with dial([address], credentials) as dialled:
                    call = ShellsStub(dialled.channels[address]).ServeShell()
                    stream = ShellStream(call, shell.order.plan)
                    await stream.send(ShellMessage(order_id=shell.order.id))
                    await run_together(
                        stream.keep_sending(), _listen(shell, stream), self._serve(shell, stream)
                    )
            except grpc.aio.AioRpcError as error:
                log.info("shell_dropped", job_id=shell.order.job_id, cause=error.details())
            except NvlError as error:
                log.warning("shell_dropped", job_id=shell.order.job_id, cause=str(error))
            if shell.work:
                await shell.work.process.status
        finally:
            del self._shells[shell]

    async def _serve(self, shell: _Shell, stream: ShellStream) -> None:
        try:
            end = ShellEnd(status=await self._carry_out(shell, stream))
        except NvlError as error:
            end = ShellEnd(problem=str(error))
        except OSError as error:
            end = ShellEnd(problem=f"{self._config.node} cannot open a shell: {error.strerror}")
        await stream.send(ShellMessage(end=end))
        # The controller closes the stream once it has all of it.
        await asyncio.Event().wait()

    async def _carry_out(self, shell: _Shell, stream: ShellStream) -> int:
        node, plan = self._config.node, shell.order.plan
        shell.run = run = await self._await_run(shell.order, stream)
        if sum(each.work is not None for each in self._shells) >= _MAX_SHELLS:
            raise NvlError(f"{node} already has {_MAX_SHELLS} shells, which is the most; close one")
        with contextlib.ExitStack() as held:
            spec = self._spec(plan, run)
            work = Port(spec, stream, held) if plan.port else Command(spec, plan, stream, held)
            held.callback(work.process.hang_up)
            shell.work = work
            log.info("shell_opened", job=run.record.job_name, user=run.record.user)

            async def relay() -> None:
                await stream.send(ShellMessage(opened_on=node))
                await work.run()

            await run_together(relay(), self._follow_run(shell, run))
        if (status := await asyncio.shield(work.process.status)) is None or plan.port:
            raise NvlError(f"the shell's process on {node} was killed, or could not start")
        if status == 128 + signal.SIGKILL:
            await self._check_not_killed_with(run)
        return status

    async def _check_not_killed_with(self, run: Run) -> None:
        """A shell dies with its run's group, before the run is known to have ended."""
        group = Group.of_run(str(run.folder))
        for _ in range(round(_GRACE_SECONDS / _LOOK_SECONDS)):
            if group.was_killed():
                raise self._ended(run)
            await asyncio.sleep(_LOOK_SECONDS)

    async def _await_run(self, order: ShellOrder, stream: ShellStream) -> Run:
        """An order can arrive before its run has started, or while the prolog prepares the node."""
        node, jobs = self._config.node, self._config.jobs
        began, has_told = time.monotonic(), False
        while (waited := time.monotonic() - began) < _START_SECONDS + jobs.hook_seconds:
            member, run = self._member, self._runner.current
            if run and _is_for(order, run) and member.launch == order.launch:
                if {member.job.user, run.record.user or order.user} != {order.user}:
                    raise NvlError(f"the job's run on {node} is not {order.user}'s")
                if member.job.HasField("host_uid") or run.record.is_check:
                    raise NvlError(f"the run on {node} is not of one of nvlctl's own jobs")
                self._check_lives(run)
                # A supervisor that this agent did not start may be too old to leave the note.
                has_prolog = jobs.prolog_command and run.started_for
                if not has_prolog or (run.folder / "prepared").exists():
                    return run
            if waited > _QUIET_SECONDS and not has_told:
                has_told = True
                await stream.send(ShellMessage(waiting=f"{node} is still starting the job"))
            await asyncio.sleep(_LOOK_SECONDS)
        raise NvlError(f"{node} has not started the job after {waited:.0f} s")

    async def _follow_run(self, shell: _Shell, run: Run) -> None:
        while True:
            self._check_lives(run)
            await wait_for_event(shell.run_changed, None)

    def _check_lives(self, run: Run) -> None:
        node = self._config.node
        if run.end is not None and run.end.not_started:
            raise NvlError(f"the job could not start on {node}: {run.end.last_lines.strip()}")
        if run.end is not None:
            raise self._ended(run)
        if run.is_stopping:
            raise NvlError(f"the job's run on {node} is being stopped")

    def _ended(self, run: Run) -> NvlError:
        has_exceeded = run.end.exceeded if run.end else run.is_over_limit
        why = ", since it exceeded a limit; `nvlctl job logs` says which" if has_exceeded else ""
        return NvlError(f"the job's run on {self._config.node} has ended{why}")

    def _spec(self, plan: ShellPlan, run: Run) -> ShellSpec:
        """As the rank would be started now, with another command."""
        member, config = Member(), self._config
        member.CopyFrom(self._member)
        job, folder = member.job, self._folder / secrets.token_hex(8)
        job.command[:] = plan.command
        grace = job.stop_grace_seconds if job.HasField("stop_grace_seconds") else _GRACE_SECONDS
        grace = min(grace, _GRACE_SECONDS)
        main = launch.spec(job, member, config.node, run.folder, config.jobs, grace)["main"]
        main["environment"][SHELL_VARIABLE] = f"{folder}/"
        # If the node's memory runs out, the kernel kills the shell's processes before the job's.
        main["oom_score_adj"] = 1000
        if plan.HasField("terminal"):
            main["environment"]["TERM"] = plan.terminal.name or "dumb"
            # They are the size of the terminal from which the job was submitted.
            for name in ("LINES", "COLUMNS"):
                main["environment"].pop(name, None)
        return ShellSpec(
            folder=str(folder),
            run_folder=str(run.folder),
            main=main,
            is_login=not plan.command,
            has_terminal=plan.HasField("terminal"),
            port=plan.port,
        )


def _is_for(order: ShellOrder, run: Run) -> bool:
    """A standby, whose launch is 0, has no rank to be beside."""
    return run.record.job_id == order.job_id and run.record.launch == order.launch > 0


async def _listen(shell: _Shell, stream: ShellStream) -> None:
    async for message in stream.messages():
        if shell.work and shell.has_processes:
            shell.work.take(message)
