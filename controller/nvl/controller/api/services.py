"""The Services service."""

import secrets

from nvl.controller.api import views
from nvl.controller.api.job_calls import submission
from nvl.controller.rpc.interceptor import Context, Forbidden, caller
from nvl.controller.store.writer import Writer
from nvl.core.jobs import replicas
from nvl.core.scheduling.explain import reason_of
from nvl.core.services import replica_life, review
from nvl.core.services.replica_life import Member
from nvl.core.state.job import Job, JobState
from nvl.core.state.service import ScaleService, Service, StopService, SubmitService, UpdateService
from nvl.core.state.view import ClusterView
from nvl.proto.v1 import operator_pb2
from nvl.proto.v1 import services_pb2 as pb
from nvl.proto.v1.services_pb2_grpc import ServicesServicer


class Services(ServicesServicer):
    def __init__(self, writer: Writer) -> None:
        self._writer = writer

    async def SubmitService(self, request: pb.SubmitServiceRequest, context: Context) -> pb.Service:
        request.job.ClearField("id")
        job, has = submission(request.job, context), request.HasField
        command = SubmitService(
            job.job_id,
            job.spec,
            request.replicas,
            request.ready_path,
            request.ready_timeout_seconds if has("ready_timeout_seconds") else None,
            request.linger_seconds if has("linger_seconds") else None,
            job.is_by_operator,
        )
        if request.dry_run:
            view, events = await self._writer.rehearse(
                command, lambda copy: in_full(copy, copy.service(job.job_id), is_shown_command=True)
            )
            view.events.extend(map(views.event, events))
            return view
        await self._writer.apply(command)
        return await self.GetService(pb.ServiceRequest(name=job.job_id), context)

    async def GetService(self, request: pb.ServiceRequest, context: Context) -> pb.Service:
        async with self._writer.reading() as cluster:
            service = cluster.service(request.name)
            if request.brief:
                return _in_brief(cluster, service)
            is_shown = views.may_manage_for(caller(context), service.user)
            return in_full(cluster, service, is_shown_command=is_shown)

    async def ListServices(
        self, _: pb.ListServicesRequest, _context: Context
    ) -> pb.ListServicesResponse:
        async with self._writer.reading() as cluster:
            services = sorted(cluster.services.values(), key=lambda each: each.submitted_at)
            return pb.ListServicesResponse(services=[_summary(cluster, each) for each in services])

    async def ScaleService(self, request: pb.ScaleServiceRequest, context: Context) -> pb.Service:
        service = await self._own(request.name, context)
        await self._writer.apply(ScaleService(service.id, request.replicas, caller(context).name))
        return await self.GetService(pb.ServiceRequest(name=service.id), context)

    async def UpdateService(self, request: pb.UpdateServiceRequest, context: Context) -> pb.Service:
        service, has = await self._own(request.name, context), request.HasField
        if caller(context).name != service.user:
            raise Forbidden(f"{service.name} runs as {service.user}, so only they can update it")
        command = UpdateService(
            service.id,
            tuple(request.command),
            {**request.environment, "NVL_SECRET": secrets.token_hex(32)},
            request.directory,
            request.image if has("image") else None,
            request.memory_bytes if has("memory_bytes") else None,
            request.ready_path if has("ready_path") else None,
            request.ready_timeout_seconds if has("ready_timeout_seconds") else None,
        )
        await self._writer.apply(command)
        return await self.GetService(pb.ServiceRequest(name=service.id), context)

    async def StopService(self, request: pb.ServiceRequest, context: Context) -> pb.Service:
        service = await self._own(request.name, context)
        await self._writer.apply(StopService(service.id, caller(context).name))
        return await self.GetService(pb.ServiceRequest(name=service.id), context)

    async def _own(self, name: str, context: Context) -> Service:
        async with self._writer.reading() as cluster:
            service = cluster.service(name)
        if not views.may_manage_for(caller(context), service.user):
            raise Forbidden(f"{service.name} belongs to {service.user}; ask them or an operator")
        return service


def _state(service: Service) -> pb.ServiceState.ValueType:
    state = pb.SERVICE_STATE_UPDATING if service.previous else pb.SERVICE_STATE_RUNNING
    state = pb.SERVICE_STATE_UPDATE_STOPPED if service.update_problem else state
    return pb.SERVICE_STATE_STOPPED if service.stopped_at else state


def _endpoint(job: Job) -> str:
    host = f"[{job.master_addr}]" if ":" in job.master_addr else job.master_addr
    return f"{host}:{job.service_port}"


def _in_brief(cluster: ClusterView, service: Service) -> pb.Service:
    endpoints = map(_endpoint, replicas.listed(cluster, service))
    return pb.Service(name=service.name, id=service.id, state=_state(service), endpoints=endpoints)


def _summary(cluster: ClusterView, service: Service) -> pb.Service:
    return pb.Service(
        name=service.name,
        id=service.id,
        user=service.user,
        state=_state(service),
        reason=review.explain(cluster, service),
        wanted=service.replicas,
        ready=len(replicas.listed(cluster, service)),
        nodes=service.latest.spec.nodes,
        revision=service.latest.number,
        ready_path=service.latest.ready_path,
        ready_timeout_seconds=service.ready_seconds,
        linger_seconds=service.linger_seconds,
        submitted_at=views.timestamp(service.submitted_at),
    )


def in_full(cluster: ClusterView, service: Service, *, is_shown_command: bool) -> pb.Service:
    view, listed = _summary(cluster, service), {j.id for j in replicas.listed(cluster, service)}
    view.command.extend(service.latest.spec.command if is_shown_command else ())
    for member in replica_life.members(cluster, service):
        replica = _replica(cluster, member, is_listed=member.job.id in listed)
        (view.replicas if member.replica.left_at is None else view.leaving).append(replica)
    view.endpoints.extend(replica.endpoint for replica in view.replicas if replica.ready)
    return view


def _replica(cluster: ClusterView, member: Member, *, is_listed: bool) -> pb.ServiceReplica:
    job, replica = member
    view = pb.ServiceReplica(
        job=job.name,
        ready=is_listed,
        state=operator_pb2.JobState.Value(f"JOB_STATE_{job.shown_state.name}"),
        revision=replica.revision,
        generation=job.generation,
    )
    if job.state is JobState.RUNNING:
        view.endpoint, view.rack = _endpoint(job), cluster.rack_name(job.slices[0].rack_id)
        view.nodes.extend(job.ranks)
    if not is_listed:
        view.reason = replica.left_for or _why_unlisted(cluster, member)
    return view


def _why_unlisted(cluster: ClusterView, member: Member) -> str:
    job = member.job
    own = reason_of(cluster, job)[1]
    if job.state is not JobState.RUNNING or job.id in cluster.troubles:
        trouble = cluster.troubles.get(job.id)
        if not trouble or trouble.withheld or trouble.backing_off:
            return own
    why = replicas.why_not_ready(cluster, job) or "one of its agents is not connected"
    return f"{why}; {own}" if job.generation > 1 else why
