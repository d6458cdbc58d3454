"""The Operator service's calls about jobs."""

import dataclasses
import functools
import secrets
import time
from collections.abc import Sequence

from nvl.common import output_files
from nvl.controller.agents.control import Control
from nvl.controller.agents.idle_gpus import idle_gpus
from nvl.controller.agents.stacks import StackReader, has_stopped
from nvl.controller.agents.telemetry import Telemetry
from nvl.controller.api import outside_views, training_views, views
from nvl.controller.api.archive_calls import ArchiveCalls
from nvl.controller.api.forecasts import expected_starts
from nvl.controller.rpc.interceptor import Context, Forbidden, caller
from nvl.controller.store import receipts
from nvl.controller.store.writer import Writer
from nvl.core.scheduling import forecast
from nvl.core.state import inputs
from nvl.core.state.job import Job, JobState
from nvl.core.state.outside_job import OutsideJob
from nvl.core.state.policy import MAX_GENERATIONS
from nvl.core.state.suspects import Stacks
from nvl.core.state.view import ClusterView
from nvl.options import messages
from nvl.options.spec import BadOption, JobSpec, Recovery
from nvl.proto.v1 import control_pb2
from nvl.proto.v1 import operator_pb2 as pb


class JobCalls:
    _writer: Writer
    _control: Control
    _telemetry: Telemetry
    _stacks: StackReader
    _past: ArchiveCalls

    async def SubmitJob(self, request: pb.SubmitJobRequest, context: Context) -> pb.Job:
        submit = submission(request, context)
        await self._writer.apply(submit)
        return await self.GetJob(pb.GetJobRequest(name=submit.job_id), context)

    async def PreviewSubmit(self, request: pb.SubmitJobRequest, context: Context) -> pb.Preview:
        submit, reader = submission(request, context), caller(context)

        def show(cluster: ClusterView) -> pb.Job:
            job = views.job_in_full(cluster, cluster.job(submit.job_id), reader)
            views.set_place_in_queue(cluster, job, forecast.expected_starts(cluster, job.id))
            return job

        job, events = await self._writer.rehearse(submit, show)
        return pb.Preview(events=map(views.event, events), job=job)

    async def UpdateJob(self, request: pb.UpdateJobRequest, context: Context) -> pb.Job:
        only_checkpoint = pb.UpdateJobRequest(name=request.name, checkpointed=True)
        async with self._writer.reading() as cluster:
            job = _own_job(cluster, request.name, context, allows_run=request == only_checkpoint)
            job_id, now = job.id, cluster.now.unix
        if request.checkpointed:
            await self._writer.apply(inputs.Checkpointed(job_id, now))
        update = inputs.Update(
            job_id,
            caller(context).name,
            request.restartable if request.HasField("restartable") else None,
            request.priority if request.HasField("priority") else None,
            request.time_limit_seconds if request.HasField("time_limit_seconds") else None,
            views.is_operator(caller(context)),
        )
        await self._writer.apply(update)
        return await self.GetJob(pb.GetJobRequest(name=job_id), context)

    async def GetJob(self, request: pb.GetJobRequest, context: Context) -> pb.Job:
        try:
            return await self._recent_job(request, context)
        except inputs.NotFound as missing:
            return await self._past.job(request.name, caller(context), missing)

    async def _recent_job(self, request: pb.GetJobRequest, context: Context) -> pb.Job:
        async with self._writer.reading() as cluster:
            if outside := cluster.outside_job(request.name):
                view = outside_views.job_view(cluster, outside, caller(context), in_full=True)
            else:
                view = views.job_in_full(cluster, cluster.job(request.name), caller(context))
            for node in cluster.known_nodes(name for part in view.slices for name in part.nodes):
                job, idle = idle_gpus(cluster, node, self._telemetry.table(node.name, "gpus"))
                if idle and job == view.name and view.state == pb.JOB_STATE_RUNNING:
                    view.idle_gpus.add(node=node.name, gpus=idle)
        if request.with_forecast:
            starts = await expected_starts(self._writer, until=view.id)
            async with self._writer.reading() as cluster:
                views.set_place_in_queue(cluster, view, starts)
        if view.steps.HasField("slowest"):
            slowest = view.steps.slowest
            gpus = self._telemetry.readings(slowest.node, "gpus")
            slowest.evidence.extend(training_views.throttling(gpus))
        return view

    async def CancelJob(self, request: pb.CancelJobRequest, context: Context) -> pb.Job:
        async with self._writer.reading() as cluster:
            job_id = _own_job(cluster, request.name, context).id
        await self._writer.apply(inputs.Cancel(job_id, caller(context).name))
        return await self.GetJob(pb.GetJobRequest(name=job_id), context)

    async def ReleaseJob(self, request: pb.ReleaseJobRequest, context: Context) -> pb.Job:
        async with self._writer.reading() as cluster:
            job_id = _own_job(cluster, request.name, context).id
        await self._writer.apply(inputs.Release(job_id, caller(context).name))
        return await self.GetJob(pb.GetJobRequest(name=job_id), context)

    async def GetStacks(self, request: pb.GetStacksRequest, context: Context) -> pb.Stacks:
        async with self._writer.reading() as cluster:
            job, generation = _job_to_read(cluster, request.name, context)
            is_running = (
                job.has_nodes if isinstance(job, OutsideJob) else job.state is JobState.RUNNING
            )
            if request.saved or not is_running:
                if saved := cluster.stacks.get(job.id):
                    return _stacks_view(saved, is_saved=True)
                what = "has not stalled" if is_running else "is not running, and has not stalled"
                raise inputs.Refused(f"{job.name} {what}, so it has no saved stacks")
            is_stalled = has_stopped(cluster, job)
        diagnosis = await self._stacks.diagnose(job.id, is_stalled=is_stalled)
        return _stacks_view(Stacks(job.id, generation, time.time(), diagnosis))

    async def ReadLog(self, request: pb.ReadLogRequest, context: Context) -> pb.ReadLogResponse:
        async with self._writer.reading() as cluster:
            job = _own_job(cluster, request.name, context)
            generation = request.generation or job.generation
            node = _node_that_ran(job, request.rank, generation)
            launch = job.launches[request.rank] if generation == job.generation else 0
            may_yet_start = job.state is JobState.RUNNING and generation == job.generation
            launches = _possible_launches(job, request.rank, generation)
            is_silent = node in cluster.nodes and cluster.nodes[node].silent
        asked = control_pb2.LogRequest(
            job_id=job.id,
            user=job.spec.user,
            generation=generation,
            offset=request.offset,
            tail_lines=request.tail_lines if request.HasField("tail_lines") else None,
        )
        try:
            if is_silent:
                raise inputs.Refused(f"the output is on {node}, which is silent")
            chunk = await self._control.read_log(node, asked)
            # A lower launch is an earlier run of the job.
            if chunk.launch < max(launch, 1):
                if may_yet_start:
                    return pb.ReadLogResponse(node=node)
                raise inputs.Refused(f"the output is gone from {node}, or the rank never started")
        except inputs.Refused as error:
            if not request.reads_files:
                raise
            files = _files(job, request.rank, node, launches)
            return pb.ReadLogResponse(node=node, unavailable=str(error), files=files)
        return pb.ReadLogResponse(
            node=node,
            launch=chunk.launch,
            data=chunk.data,
            offset=chunk.offset,
            complete=chunk.complete,
            kept_from=chunk.kept_from,
            copy=chunk.copy if chunk.HasField("copy") else None,
            files=_files(job, request.rank, node, [chunk.launch]),
        )


def submission(request: pb.SubmitJobRequest, context: Context) -> inputs.Submit:
    try:
        spec = messages.from_request(request, caller(context).name)
    except BadOption as error:
        raise inputs.Invalid(str(error)) from None
    if spec.output_pattern:
        pattern = output_files.settle(spec.output_pattern, spec.directory, spec.nodes)
        spec = dataclasses.replace(spec, output_pattern=pattern)
    job_id = request.id or receipts.unique("job")[:16].hex()
    return inputs.Submit(job_id, with_secret(spec), views.is_operator(caller(context)))


def with_secret(spec: JobSpec) -> JobSpec:
    """By it a job's members know each other. It is kept and erased with the environment."""
    environment = spec.environment | {"NVL_SECRET": secrets.token_hex(32)}
    return dataclasses.replace(spec, environment=environment)


def _own_job(cluster: ClusterView, name: str, context: Context, *, allows_run: bool = False) -> Job:
    outside = cluster.outside_job(name)
    job = cluster.run_of(outside) if outside else cluster.job(name)
    if job is None or ((job.allocation or job.group) and not allows_run):
        whose = cluster.policy.outside.title if cluster.policy.outside else "an outside scheduler"
        raise inputs.Refused(
            f"{name} belongs to {whose}, which has its output and is the one to change or cancel it"
        )
    if not views.may_manage(caller(context), job):
        raise Forbidden(f"{job.name} belongs to {job.spec.user}; ask them or an operator")
    return job


def _job_to_read(cluster: ClusterView, name: str, context: Context) -> tuple[Job | OutsideJob, int]:
    """With its generation."""
    outside = cluster.outside_job(name)
    if outside is None or cluster.run_of(outside):
        job = _own_job(cluster, name, context, allows_run=True)
        return job, job.generation
    if not outside_views.may_manage(caller(context), outside):
        raise Forbidden(f"{outside.name} belongs to {outside.facts.user}; ask them or an operator")
    return outside, outside.facts.attempt + 1


def _stacks_view(gathered: Stacks, *, is_saved: bool = False) -> pb.Stacks:
    diagnosis = gathered.diagnosis
    return pb.Stacks(
        groups=[pb.StackGroup(**dataclasses.asdict(group)) for group in diagnosis.groups],
        suspects=diagnosis.suspects,
        evidence=diagnosis.suspects,
        remark=diagnosis.remark,
        problems=diagnosis.problems,
        reports=diagnosis.reports,
        generation=gathered.generation,
        gathered_at=views.timestamp(gathered.at),
        saved=is_saved,
    )


def _node_that_ran(job: Job, rank: int, generation: int) -> str:
    if job.is_unrecorded:
        raise inputs.Refused(
            f"the store has no record of {job.name}; by default, its output is in a folder "
            f"nvl-{job.name}-* under its directory"
        )
    if rank >= job.spec.nodes:
        raise inputs.Invalid(f"{job.name} has no rank {rank}; its last is {job.spec.nodes - 1}")
    if not job.history:
        raise inputs.Refused(f"{job.name} has not started, so it has no output")
    node = job.node_at(rank, generation)
    if node is None:
        known = f"{job.history[0].number} to {job.generation}"
        raise inputs.NotFound(f"{job.name} has no generation {generation} on record; try {known}")
    return node


def _possible_launches(job: Job, rank: int, generation: int) -> Sequence[int]:
    """The generations at which the rank's process of this one may have started, latest first."""
    if job.launches[rank] <= generation:
        return [job.launches[rank]]
    if job.spec.recovery is Recovery.RESTART:
        return [generation]
    arrivals = (g.number for g in job.history if g.number <= generation and rank in g.replaced)
    return range(generation, max(arrivals, default=1) - 1, -1)[:MAX_GENERATIONS]


def _files(job: Job, rank: int, node: str, launches: Sequence[int]) -> list[pb.OutputFile]:
    spec = job.spec
    pattern = output_files.settle(spec.output_pattern, spec.directory, spec.nodes)
    path_of = functools.partial(
        output_files.path_of, pattern, spec.directory, name=job.name, id=job.id, user=spec.user
    )
    return [
        pb.OutputFile(path=path, launch=launch, is_shared=output_files.is_shared(pattern))
        for launch in launches
        if (path := path_of(node=node, rank=rank, launch=launch))
    ]
