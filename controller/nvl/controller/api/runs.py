"""The Runs service, which `nvlctl run` calls: directly, or through its node's agent."""

import asyncio
import contextlib
from weakref import WeakValueDictionary

from nvl.common.identity import Role
from nvl.common.tls import CALLER_UID
from nvl.controller.api import outside_views
from nvl.controller.api.job_calls import with_secret
from nvl.controller.integrations.slurm.commands import SlurmError
from nvl.controller.integrations.tasks import Integrations
from nvl.controller.rpc.interceptor import Context, Forbidden, caller
from nvl.controller.store.writer import Writer
from nvl.core.outside import explain, requeues, runs
from nvl.core.scheduling.explain import reason_of
from nvl.core.state import inputs
from nvl.core.state.job import Job, JobState
from nvl.core.state.outside_job import OutsideJob
from nvl.core.state.reasons import JobReason
from nvl.core.state.records import Changes
from nvl.core.state.view import ClusterView
from nvl.options import messages
from nvl.options.spec import BadOption
from nvl.proto.v1 import runs_pb2 as pb
from nvl.proto.v1.runs_pb2_grpc import RunsServicer

_LONGEST_WAIT_SECONDS = 10
#: How long a run's last answer waits for its verdict to reach the scheduler, which takes none
#: once its job has ended.
_VERDICT_SECONDS = 2
#: Fewer than the bridge's own limit on reads, so that users cannot hold up a requeue.
_MOST_ASKING = 2


class Runs(RunsServicer):
    def __init__(self, writer: Writer, integrations: Integrations) -> None:
        self._writer, self._integrations = writer, integrations
        #: By the id of a job or of an outside job, set at its next change.
        self._changes: WeakValueDictionary[str, asyncio.Event] = WeakValueDictionary()
        self._asking = asyncio.Semaphore(_MOST_ASKING)
        writer.watchers.append(self._watch)

    def _watch(self, _: ClusterView, changes: Changes) -> None:
        for kind, name in changes.records if self._changes else ():
            if kind in (Job, OutsideJob) and (event := self._changes.pop(name, None)):
                event.set()

    async def StartRun(self, request: pb.RunRequest, context: Context) -> pb.RunState:
        if (bridge := self._integrations.slurm) is None:
            raise inputs.Refused("the controller's config has no [slurm] table")
        async with self._writer.reading() as cluster:
            if (known := cluster.outside_jobs.get(request.outside_id)) and known.has_nodes:
                _own_job(cluster, request, context)
        try:
            spec = with_secret(messages.from_request(request.options, ""))
            async with asyncio.timeout(_wait_seconds(request)), self._asking:
                await bridge.jobs.refresh(request.outside_id)
        except BadOption as error:
            raise inputs.Invalid(str(error)) from None
        except (SlurmError, TimeoutError) as error:
            return pb.RunState(reason=f"the controller cannot reach Slurm: {error or 'it is slow'}")
        async with self._writer.reading() as cluster:
            outside = _own_job(cluster, request, context)
            if outside.requeue and outside.run_token != request.options.id:
                return pb.RunState(reason=explain.state_of(cluster, outside)[1])
        await self._writer.apply(inputs.StartRun(request.outside_id, request.options.id, spec))
        async with self._writer.reading() as cluster:
            outside = _own_job(cluster, request, context)
            job = cluster.job(outside.run_id)
            state = _state(cluster, outside, job)
            state.nodes.extend(runs.nodes_to_host(cluster, job))
            return state

    async def FollowRun(self, request: pb.RunRequest, context: Context) -> pb.RunState:
        job_id, changed = request.known.job_id, asyncio.Event()
        async with self._writer.reading() as cluster:
            state = _current(cluster, request, context)
            if state == request.known:
                awaited = request.outside_id if cluster.jobs[job_id].is_finished else job_id
                changed = self._changes.setdefault(awaited, changed)
        if state == request.known:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(changed.wait(), _wait_seconds(request))
        return await self._answer(request, context)

    async def StopRun(self, request: pb.RunRequest, context: Context) -> pb.RunState:
        async with self._writer.reading() as cluster:
            _current(cluster, request, context)
        await self._writer.apply(inputs.StopRun(request.known.job_id))
        return await self._answer(request, context)

    async def _answer(self, request: pb.RunRequest, context: Context) -> pb.RunState:
        async with self._writer.reading() as cluster:
            state = _current(cluster, request, context)
        if state.HasField("exit_status") and (bridge := self._integrations.slurm):
            with contextlib.suppress(SlurmError, TimeoutError):
                await asyncio.wait_for(bridge.comments.write(request.outside_id), _VERDICT_SECONDS)
        return state


def _wait_seconds(request: pb.RunRequest) -> float:
    is_given = 0 < request.wait_seconds < _LONGEST_WAIT_SECONDS
    return request.wait_seconds if is_given else _LONGEST_WAIT_SECONDS


def _own_job(cluster: ClusterView, request: pb.RunRequest, context: Context) -> OutsideJob:
    job, who = cluster.outside_jobs.get(request.outside_id), caller(context)
    if job is None:
        name = request.outside_id[:80]
        raise inputs.Invalid(f"{name} is not running on any node that nvlctl watches")
    if who.role is Role.AGENT:
        uid = next((v for k, v in context.invocation_metadata() or () if k == CALLER_UID), None)
        # One that is being requeued has no nodes, while its old processes may still call.
        is_allowed = uid == str(job.facts.uid) and who.name in (job.facts.nodes or [who.name])
    else:
        is_allowed = outside_views.may_manage(who, job)
    if not is_allowed:
        raise Forbidden(f"{job.name} belongs to {job.facts.user}, and must be used from its nodes")
    return job


def _current(cluster: ClusterView, request: pb.RunRequest, context: Context) -> pb.RunState:
    outside, job = _own_job(cluster, request, context), cluster.jobs.get(request.known.job_id)
    if job is None:
        raise inputs.NotFound(f"the store has no record of this run in {outside.name}")
    # A job that only agents have told of has no allocation on record.
    is_found = not job.spec.command and job.spec.user == outside.facts.user
    if not (job.allocation.outside_id == outside.id if job.allocation else is_found):
        raise Forbidden(f"{job.name} is no run of {outside.name}")
    return _state(cluster, outside, job)


def _state(cluster: ClusterView, outside: OutsideJob, job: Job) -> pb.RunState:
    _, reason = reason_of(cluster, job)
    state = pb.RunState(job_id=job.id, generation=job.generation, reason=reason)
    state.has_lost_node = job.is_finished and runs.has_lost_node(cluster, outside)
    if job.state is JobState.SUCCEEDED:
        state.exit_status = 0
    elif job.is_finished and (outside.requeue or requeues.why_due(cluster, outside)):
        state.reason = explain.state_of(cluster, outside)[1]
    elif job.is_finished:
        has_crashed = job.reason_code in (JobReason.CRASHED, JobReason.NODE_FAULT)
        status = (job.crash.exit.status if job.crash and has_crashed else None) or 1
        state.exit_status = min(status if status > 0 else 128 - status, 255)
    return state
