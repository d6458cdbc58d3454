"""The Operator service's lists, which come in pages."""

from collections.abc import Iterable, MutableSequence
from itertools import islice, takewhile
from typing import Final, TypeVar

from google.protobuf.message import Message

from nvl.controller.api import outside_views, views
from nvl.controller.api.forecasts import expected_starts
from nvl.controller.api.pages import fill_page
from nvl.controller.rpc.interceptor import Context, caller
from nvl.controller.store.writer import Writer
from nvl.core.scheduling import forecast
from nvl.core.scheduling.explain import Waits
from nvl.core.state.events import EventKind
from nvl.core.state.inputs import Invalid
from nvl.core.state.job import Job
from nvl.core.state.node import natural
from nvl.core.state.outside_job import OutsideJob
from nvl.core.state.view import ClusterView
from nvl.proto.v1 import operator_pb2 as pb

M = TypeVar("M", bound=Message)

#: Half of what a client accepts.
_UNPAGED_DETAIL_BYTES = 32 << 20
LAUNCH_FIELDS: Final = ("command", "directory", "image", "output_pattern")


class ListCalls:
    _writer: Writer

    async def ListJobs(self, request: pb.ListJobsRequest, context: Context) -> pb.ListJobsResponse:
        reader, answer, size = caller(context), pb.ListJobsResponse(), 0
        async with self._writer.reading() as cluster:
            jobs = [job for job in cluster.jobs.values() if not job.allocation]
            placed: dict[str, Job | OutsideJob] = {_place_of(job): job for job in jobs}
            placed |= {f"~{len(key):03} {key}": job for key, job in cluster.outside_jobs.items()}
            first = forecast.jobs_to_book(cluster).values()
            is_due = any(_place_of(job) > request.page_token for job in first)
        starts = await expected_starts(self._writer) if is_due else {}
        waits: Waits = {}

        def add(cluster: ClusterView, job: Job | OutsideJob) -> int:
            nonlocal size
            latest = cluster.jobs.get(job.id) or cluster.outside_jobs.get(job.id)
            if latest is None or (request.unfinished and latest.is_finished):
                return 0
            if isinstance(latest, OutsideJob):
                view = outside_views.job_view(cluster, latest, reader)
            else:
                view = views.job_summary(cluster, latest, reader, waits)
                views.set_place_in_queue(cluster, view, starts)
            if request.brief or size > _UNPAGED_DETAIL_BYTES:
                for field in LAUNCH_FIELDS:
                    view.ClearField(field)
            answer.jobs.append(view)
            size += (own := view.ByteSize())
            return own

        answer.next_page_token = await fill_page(self._writer, request, placed, add)
        return answer

    async def ListNodes(
        self, request: pb.ListNodesRequest, context: Context
    ) -> pb.ListNodesResponse:
        token = request.page_token if request.HasField("page_token") else None
        view = await self.GetTopology(pb.GetTopologyRequest(page_token=token), context)
        placed = [node for rack in view.racks for node in rack.nodes]
        return pb.ListNodesResponse(
            nodes=[*placed, *view.unplaced], next_page_token=view.next_page_token
        )

    async def GetTopology(self, request: pb.GetTopologyRequest, _: Context) -> pb.Topology:
        answer = pb.Topology()
        async with self._writer.reading() as cluster:
            racks = {f"{natural(n)} {n}": rack.id for n, rack in cluster.racks_by_name().items()}

        def add(cluster: ClusterView, rack_id: str) -> int:
            rack = cluster.racks.get(rack_id)
            return _append(answer.racks, views.rack_summary(cluster, rack)) if rack else 0

        answer.next_page_token = await fill_page(self._writer, request, racks, add)
        if not answer.next_page_token:
            async with self._writer.reading() as cluster:
                answer.unplaced.extend(views.unplaced(cluster))
        return answer

    async def ListIncidents(
        self, request: pb.ListIncidentsRequest, _: Context
    ) -> pb.ListIncidentsResponse:
        answer = pb.ListIncidentsResponse()
        async with self._writer.reading() as cluster:
            placed = {f"{number:020}": each for number, each in cluster.incidents.all.items()}
        answer.next_page_token = await fill_page(
            self._writer,
            request,
            placed,
            lambda _, each: _append(answer.incidents, views.incident_summary(each)),
        )
        return answer

    async def ListAlerts(self, request: pb.ListAlertsRequest, _: Context) -> pb.ListAlertsResponse:
        answer = pb.ListAlertsResponse()
        async with self._writer.reading() as cluster:
            placed = {
                f"{each.starts_at:020.6f} {key}": each for key, each in cluster.alerts.items()
            }
        answer.next_page_token = await fill_page(
            self._writer, request, placed, lambda _, each: _append(answer.alerts, views.alert(each))
        )
        return answer

    async def ListEvents(self, request: pb.ListEventsRequest, _: Context) -> pb.ListEventsResponse:
        check_event_kinds(request.kinds)
        racked = None
        if request.rack:
            async with self._writer.reading() as cluster:
                racked = {node.name for node in cluster.nodes_in(request.rack)}
        newer = takewhile(lambda e: e.sequence > request.after, reversed(self._writer.events))
        job, node, actor, kinds = request.job, request.node, request.actor, {*request.kinds}
        chosen = (
            event
            for event in newer
            if job in ("", event.job, event.job_id)
            and actor in ("", event.actor)
            and (not node or node in event.nodes)
            and (not kinds or event.kind in kinds)
            and (not racked or not racked.isdisjoint(event.nodes))
        )
        limit = None if request.page_token else request.limit or None
        placed = {f"{event.sequence:020}": event for event in islice(chosen, limit)}
        answer = pb.ListEventsResponse(latest=self._writer.last_event)
        answer.next_page_token = await fill_page(
            self._writer,
            request,
            placed,
            lambda _, each: _append(answer.events, views.event(each)),
        )
        return answer


def _place_of(job: Job) -> str:
    return f"{job.number:020} {job.id}"


def check_event_kinds(kinds: Iterable[str]) -> None:
    if unknown := sorted({*kinds} - {*EventKind}):
        raise Invalid(f"no event is of the kind {unknown[0][:80]!r}; use {', '.join(EventKind)}")


def _append(items: MutableSequence[M], item: M) -> int:
    items.append(item)
    return item.ByteSize()
