"""The Shells service: who may have a shell where, and for how long."""

import asyncio
import contextlib
import secrets
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from typing import NamedTuple

from nvl.common.service import run_together
from nvl.controller.agents.control import Control, Unanswered
from nvl.controller.agents.shell_relay import Pace, ShellRelay
from nvl.controller.rpc.interceptor import Context, Forbidden, TooLarge, caller, first
from nvl.controller.rpc.rate_limits import allowances
from nvl.controller.store.writer import Writer
from nvl.core.scheduling.explain import reason_of
from nvl.core.state import inputs
from nvl.core.state.job import Job, JobState
from nvl.core.state.view import ClusterView
from nvl.proto.v1 import shells_pb2 as pb
from nvl.proto.v1.shells_pb2_grpc import ShellsServicer

_MAX_SHELLS, _MAX_SHELLS_OF_A_USER = 512, 128
#: Each is an event to commit. Past this rate, a user's shells wait their turn.
_OPENINGS_A_SECOND, _BURST = 10, 128
_MAX_COMMAND_BYTES, _MAX_TERM_CHARACTERS = 128 << 10, 100
_SILENCE_SECONDS = 30
_DIAL_SECONDS = 15
_ATTEND_SECONDS, _WAITING_LOOK_SECONDS, _LOOK_SECONDS = 5, 0.2, 1


class _Place(NamedTuple):
    rank: int
    node: str
    launch: int


class Shells(ShellsServicer):
    def __init__(self, writer: Writer, control: Control) -> None:
        self._writer, self._control = writer, control
        self._pace = Pace(writer)
        self._openings = allowances(_OPENINGS_A_SECOND, _BURST)
        self._counts = Counter[str]()
        #: By node and order's id, the shells whose agents have yet to call.
        self._ordered: dict[tuple[str, str], ShellRelay] = {}

    async def OpenShell(  # type: ignore[override]
        self, messages: AsyncIterator[pb.ShellMessage], context: Context
    ) -> None:
        user, request = caller(context).name, (await first(messages)).request
        _check(request)
        async with self._writer.reading() as cluster:
            job = _own_job(cluster, request.job, user)
            request.job, is_interactive = job.id, job.spec.interactive
        if request.is_prompt and not is_interactive:
            raise inputs.Invalid(f"{job.name} is not interactive, so it has no prompt")
        relay = ShellRelay(self._pace)
        with self._counted(user), contextlib.ExitStack() as stack:
            stack.callback(relay.finish)
            await run_together(
                relay.serve_user(messages, context, request.silence_seconds or _SILENCE_SECONDS),
                self._conduct(request, user, relay),
                *([self._attend(request.job, relay)] if is_interactive else []),
            )

    async def ServeShell(  # type: ignore[override]
        self, messages: AsyncIterator[pb.ShellMessage], context: Context
    ) -> None:
        node = caller(context).name
        relay = self._ordered.pop((node, (await first(messages)).order_id), None)
        if relay is None:
            raise inputs.NotFound(f"no such shell is waiting for {node}")
        await relay.serve_agent(node, messages, context)

    @contextlib.contextmanager
    def _counted(self, user: str) -> Iterator[None]:
        if self._counts[user] >= _MAX_SHELLS_OF_A_USER:
            raise TooLarge(f"{user} has {_MAX_SHELLS_OF_A_USER} shells, the most; close one")
        if self._counts.total() >= _MAX_SHELLS:
            raise TooLarge(f"the cluster has {_MAX_SHELLS} shells, the most; try again later")
        self._counts[user] += 1
        try:
            yield
        finally:
            self._counts -= Counter([user])

    async def _attend(self, job_id: str, relay: ShellRelay) -> None:
        while True:
            if not relay.over.is_set():
                self._writer.post(inputs.Attended(job_id))
            await asyncio.sleep(_ATTEND_SECONDS)

    async def _conduct(self, request: pb.ShellRequest, user: str, relay: ShellRelay) -> None:
        await asyncio.sleep(self._openings[user].spend())
        place = await self._await_place(request, relay)
        # Before the order, so that nothing runs that is not on record.
        await self._writer.apply(inputs.ShellOpened(request.job, place.node, _what(request, place)))
        order = pb.ShellOrder(
            id=secrets.token_hex(16),
            job_id=request.job,
            user=user,
            launch=place.launch,
            plan=request.plan,
        )
        await run_together(relay.over.wait(), self._follow(order, place, relay))
        assert relay.end is not None
        if request.is_prompt and relay.end.HasField("status"):
            await self._writer.apply(inputs.PromptEnded(request.job, relay.end.status))
        await relay.to_user.put(pb.ShellMessage(end=relay.end))
        # The user closes the stream. If we did, a write of theirs could fail before they read this.
        await asyncio.Event().wait()

    async def _await_place(self, request: pb.ShellRequest, relay: ShellRelay) -> _Place:
        """Only an interactive job is waited for, since it lasts only while its user is there."""
        told = ""
        while True:
            async with self._writer.reading() as cluster:
                job = cluster.job(request.job)
                if job.state is JobState.RUNNING:
                    place = _place(job, request)
                    if self._control.is_attached(place.node):
                        self._check_agent(place.node)
                        return place
                    why = f"rank {place.rank} is on {place.node}, whose agent is not connected"
                else:
                    why = _not_running(cluster, job)
                if job.is_finished or not job.spec.interactive:
                    raise inputs.Refused(why)
            if why != told:
                await relay.to_user.put(pb.ShellMessage(waiting=(told := why)))
            await asyncio.sleep(_WAITING_LOOK_SECONDS)

    def _check_agent(self, node: str) -> None:
        if not self._control.has_shells(node):
            raise inputs.Refused(
                f"the agent of {node} is of an older release, which has no shells; upgrade it"
            )

    async def _follow(self, order: pb.ShellOrder, place: _Place, relay: ShellRelay) -> None:
        """Order the shell, and end it with its rank, since a node that has died says nothing."""
        self._ordered[place.node, order.id] = relay
        try:
            self._control.order_shell(place.node, order)
            await asyncio.wait_for(relay.has_agent.wait(), _DIAL_SECONDS)
            problem = ""
            while not problem:
                await asyncio.sleep(_LOOK_SECONDS)
                async with self._writer.reading() as cluster:
                    problem = _why_gone(cluster, order.job_id, place)
        except Unanswered as error:
            problem = f"the agent of {place.node} {error}"
        except TimeoutError:
            problem = f"the agent of {place.node} did not answer in {_DIAL_SECONDS} s"
        finally:
            self._ordered.pop((place.node, order.id), None)
        relay.finish(pb.ShellEnd(problem=problem))


def _check(request: pb.ShellRequest) -> None:
    plan = request.plan
    if not request.job:
        raise inputs.Invalid("a shell's stream must start with a request that names a job")
    if request.silence_seconds and not 1 <= request.silence_seconds <= _SILENCE_SECONDS:
        raise inputs.Invalid(f"silence_seconds must be from 1 to {_SILENCE_SECONDS}")
    if plan.port > 0xFFFF:
        raise inputs.Invalid(f"{plan.port} is not a port; they are from 1 to 65535")
    if plan.port and (plan.command or plan.HasField("terminal") or request.is_prompt):
        raise inputs.Invalid("a forwarded port takes no command or terminal, and is no prompt")
    if any("\0" in word for word in (*plan.command, plan.terminal.name)):
        raise inputs.Invalid("the command or TERM holds a NUL character")
    if plan.command and not plan.command[0]:
        raise inputs.Invalid("the command's first word is empty")
    if len(plan.terminal.name) > _MAX_TERM_CHARACTERS:
        raise inputs.Invalid(f"TERM is longer than {_MAX_TERM_CHARACTERS} characters")
    if plan.ByteSize() > _MAX_COMMAND_BYTES:
        raise inputs.Invalid(f"the command is over {_MAX_COMMAND_BYTES:,} bytes; use a script")


def _own_job(cluster: ClusterView, name: str, user: str) -> Job:
    """No role lets one act as another user, so an operator is refused like anyone else."""
    outside = cluster.outside_job(name)
    job = None if outside else cluster.job(name)
    if job is None or job.allocation or job.group:
        if job and job.group:
            raise inputs.Refused(
                f"{name} belongs to Kubernetes; use `kubectl exec` or `kubectl port-forward`"
            )
        raise inputs.Refused(
            f"{name} belongs to Slurm; use `srun --jobid JOBID --overlap --pty bash`"
        )
    if job.spec.user != user:
        raise Forbidden(f"{job.name} belongs to {job.spec.user}, who alone may have a shell in it")
    return job


def _place(job: Job, request: pb.ShellRequest) -> _Place:
    if request.HasField("node") and request.node not in job.ranks:
        raise inputs.Invalid(
            f"{job.name} has no rank on {request.node[:80]!r}; `nvlctl job show` lists its nodes"
        )
    rank = job.ranks.index(request.node) if request.HasField("node") else request.rank
    if rank >= len(job.ranks):
        raise inputs.Invalid(f"{job.name} has no rank {rank}; its last is {len(job.ranks) - 1}")
    return _Place(rank, job.ranks[rank], job.launches[rank])


def _not_running(cluster: ClusterView, job: Job) -> str:
    how = "has ended" if job.is_finished else "is waiting"
    return f"{job.name} {how}: {reason_of(cluster, job)[1]}"


def _why_gone(cluster: ClusterView, job_id: str, place: _Place) -> str:
    job, node = cluster.jobs.get(job_id), cluster.nodes.get(place.node)
    if job is None:
        return "the job is no longer on record"
    if job.state is not JobState.RUNNING:
        return _not_running(cluster, job)
    if (job.ranks[place.rank], job.launches[place.rank]) != (place.node, place.launch):
        return f"rank {place.rank} has started again, on {job.ranks[place.rank]}: {job.reason}"
    return f"{place.node} is silent" if node is None or node.silent else ""


def _what(request: pb.ShellRequest, place: _Place) -> str:
    """Viewers read events, and may not see commands."""
    plan, where = request.plan, f"beside rank {place.rank}, on {place.node}"
    if plan.port:
        return f"forwarded port {plan.port} {where}"
    return f"{'opened a terminal' if plan.HasField('terminal') else 'ran a command'} {where}"
