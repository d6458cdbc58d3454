"""The Archive service, and the look-ups that the Operator service passes on to the history."""

import copy
import math
import time
from collections import ChainMap
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, cast

from google.protobuf.timestamp_pb2 import Timestamp

from nvl.common.identity import Identity
from nvl.controller.api import outside_views, views
from nvl.controller.api.list_calls import LAUNCH_FIELDS, check_event_kinds
from nvl.controller.rpc.interceptor import Context, caller
from nvl.controller.store.archive import entries, failures, marks, queries, rows, usage
from nvl.controller.store.archive.database import Connection
from nvl.controller.store.archive.keeper import Archive
from nvl.controller.store.archive.queries import Period, Place
from nvl.controller.store.interface import StoreError
from nvl.controller.store.paced_reads import in_turns, read_in_turns
from nvl.controller.store.writer import Writer
from nvl.core.state.alert import Incident
from nvl.core.state.inputs import Invalid, NotFound
from nvl.core.state.job import Job
from nvl.core.state.outside_job import OutsideJob
from nvl.core.state.view import ClusterView
from nvl.proto.v1 import history_pb2 as pb
from nvl.proto.v1 import operator_pb2
from nvl.proto.v1.history_pb2_grpc import ArchiveServicer

T = TypeVar("T")

_MAX_NAMED_INCIDENTS = 20


class ArchiveCalls(ArchiveServicer):
    """What has not ended is read from the cluster first. What ends meanwhile is then in both
    places, and never in neither.
    """

    def __init__(self, writer: Writer, archive: Archive) -> None:
        self._writer, self._archive = writer, archive

    async def job(self, name: str, reader: Identity, missing: NotFound) -> operator_pb2.Job:
        """`missing` is what the window said, and stands if the history has no such job either."""

        def find(db: Connection) -> tuple[Job | OutsideJob, dict[str, Job]] | None:
            job = queries.job(db, name)
            return (job, queries.runs_of(db, [job])) if job else None

        job, runs = await self._look_up(find, missing)
        async with self._writer.reading() as cluster:
            return _job_view(cluster, job, runs, reader, in_full=True)

    async def incident(self, name: str, missing: NotFound) -> operator_pb2.Incident:
        found = await self._look_up(lambda db: queries.incident(db, name, math.inf), missing)
        return views.incident_in_full(found)

    async def ListPastJobs(
        self, request: pb.ListPastJobsRequest, context: Context
    ) -> pb.ListPastJobsResponse:
        period, after, reader = _period(request.period), _place(request.page_token), caller(context)

        def find(db: Connection) -> tuple[queries.Page, dict[str, Job]]:
            page = queries.jobs(db, period, request.user, after)
            return page, queries.runs_of(db, page.records)

        (page, runs), start = await self._scan(find, rows.JOB, period, after)
        answer = pb.ListPastJobsResponse(next_page_token=_token(page), complete_since=start)

        def add(cluster: ClusterView, job: Job | OutsideJob) -> None:
            view = _job_view(cluster, job, runs, reader, in_full=False)
            for field in LAUNCH_FIELDS if request.brief else ():
                view.ClearField(field)
            answer.jobs.append(view)

        await self._in_turns(page.records, add)
        return answer

    async def ListPastEvents(
        self, request: pb.ListPastEventsRequest, _: Context
    ) -> pb.ListPastEventsResponse:
        period, after = _period(request.period), _place(request.page_token)
        check_event_kinds(request.kinds)
        nodes = [[request.node]] if request.node else []
        if request.rack:
            async with self._writer.reading() as cluster:
                nodes.append([node.name for node in cluster.nodes_in(request.rack)])
        where = queries.event_condition(
            period.until, request.job, request.actor, request.kinds, nodes
        )
        page, start = await self._scan(
            lambda db: queries.events(db, period.since, where, request.limit, after),
            rows.EVENT,
            period,
            after,
        )
        answer = pb.ListPastEventsResponse(next_page_token=_token(page), complete_since=start)
        await self._in_turns(page.records, lambda _, each: answer.events.append(views.event(each)))
        return answer

    async def ListPastIncidents(
        self, request: pb.ListPastIncidentsRequest, _: Context
    ) -> pb.ListPastIncidentsResponse:
        period, after = _period(request.period), _place(request.page_token)
        still_open = await self._open_incidents(period.until, lambda incident: incident)

        def find(db: Connection) -> queries.Page:
            page = queries.incidents(db, period, after)
            if page.end is None:
                live = queries.not_superseded(db, {k: r for k, (r, _) in still_open.items()})
                page.records.extend(each for key, (_, each) in still_open.items() if key in live)
            return page

        page, start = await self._scan(find, rows.INCIDENT, period, after)
        answer = pb.ListPastIncidentsResponse(next_page_token=_token(page), complete_since=start)
        await self._in_turns(
            page.records, lambda _, each: answer.incidents.append(views.incident_summary(each))
        )
        return answer

    async def GetPastIncident(
        self, request: pb.GetPastIncidentRequest, _: Context
    ) -> operator_pb2.Incident:
        name, until = request.name, _unix(request.until) if request.HasField("until") else math.inf
        still_open = await self._open_incidents(until, lambda incident: incident)
        found = [each for _, each in still_open.values() if queries.is_named(each, name)]
        found += filter(
            None, [await self._archive.scan(lambda d: queries.incident(d, name, until))]
        )
        if not found:
            raise NotFound(
                f"{name[:80]!r} had no incident by then; `nvlctl incident list --since` shows them"
            )
        async with self._writer.reading():
            return views.incident_in_full(max(found, key=lambda incident: incident.opened_at))

    async def GetUsage(self, request: pb.GetUsageRequest, _: Context) -> pb.GetUsageResponse:
        period, now = _period(request.period), time.time()
        unfinished: dict[str, tuple[float, usage.Use]] = {}

        def note(_: ClusterView, job: Job | OutsideJob) -> None:
            if not job.is_finished:
                unfinished[entries.key_of(job)] = entries.rank_of(job), usage.use_of(job, now)

        await read_in_turns(self._writer, lambda c: c.jobs, note)
        await read_in_turns(self._writer, lambda c: c.outside_jobs, note)
        totals, start = await self._scan(
            lambda db: queries.use_by_user(db, period, unfinished), rows.JOB, period
        )
        answer = pb.GetUsageResponse(complete_since=start)
        for user, total in sorted(totals.items(), key=lambda item: (-item[1].held, item[0])):
            if request.user in ("", user):
                answer.users.add(
                    user=user,
                    gpu_hours=_hours(total.held),
                    spare_gpu_hours=_hours(total.spare),
                    jobs=total.jobs,
                    goodput=round(total.useful / total.measured, 4) if total.measured else None,
                    goodput_gpu_hours=_hours(total.measured),
                )
        return answer

    async def GetFailureReport(
        self, request: pb.GetFailureReportRequest, _: Context
    ) -> pb.GetFailureReportResponse:
        period, now = _period(request.period), time.time()
        still_open = await self._open_incidents(period.until, lambda i: [*failures.faults_of(i)])

        def report(db: Connection) -> list[pb.PartFailures]:
            return [*map(_part_failures, queries.failure_report(db, period, now, still_open))]

        parts, start = await self._scan(report, rows.INCIDENT, period)
        return pb.GetFailureReportResponse(parts=parts, complete_since=start)

    async def _open_incidents(
        self, until: float, take: Callable[[Incident], T]
    ) -> dict[str, tuple[float, T]]:
        """By its key, the rank of each, and what `take` makes of it."""
        found = {}

        def note(_: ClusterView, incident: Incident) -> None:
            if incident.opened_at < until:
                found[entries.key_of(incident)] = entries.rank_of(incident), take(incident)

        await read_in_turns(self._writer, lambda cluster: cluster.incidents.open, note)
        return found

    async def _scan(
        self,
        query: Callable[[Connection], T],
        kind: str,
        period: Period,
        after: Place | None = None,
    ) -> tuple[T, Timestamp | None]:
        """With the answer's `complete_since`."""
        is_merging = self._archive.is_merging

        def ask(db: Connection) -> tuple[T, Timestamp | None]:
            known = 0 if after or is_merging else marks.complete_since(db, kind)
            start = 0 if after else known or time.time()
            return query(db), views.timestamp(start) if start > max(0, period.since) else None

        return await self._archive.scan(ask)

    async def _look_up(self, query: Callable[[Connection], T | None], missing: NotFound) -> T:
        try:
            found = await self._archive.look_up(query)
        except StoreError as error:
            raise NotFound(f"{missing}. It may be in the history, but {error}") from None
        if found is None:
            raise missing
        return found

    async def _in_turns(self, records: list[Any], add: Callable[[ClusterView, Any], None]) -> None:
        by_place = {str(place): record for place, record in enumerate(records)}
        await in_turns(self._writer, [*by_place.values()], add)


def _job_view(
    cluster: ClusterView,
    job: Job | OutsideJob,
    runs: Mapping[str, Job],
    reader: Identity,
    *,
    in_full: bool,
) -> operator_pb2.Job:
    if isinstance(job, Job):
        return (views.job_in_full if in_full else views.job_summary)(cluster, job, reader)
    # Its view and verdict rest on its `nvlctl run`, which has left the window too.
    with_runs = copy.copy(cluster)
    with_runs.jobs = ChainMap(cast("Any", runs), cast("Any", cluster.jobs))
    return outside_views.job_view(with_runs, job, reader, in_full=in_full)


def _part_failures(line: failures.Line) -> pb.PartFailures:
    last, named = line.faults[-1], line.faults[-_MAX_NAMED_INCIDENTS:]
    part = last.part
    return pb.PartFailures(
        serial=part.serial,
        gpu_serial=part.gpu.serial if part.gpu else "",
        gpu_uuid=part.gpu.uuid if part.gpu else "",
        shared_part=part.name,
        chassis_serial=part.chassis_serial,
        node=part.node,
        cause=last.cause,
        failures=line.failures,
        downtime_hours=_hours(line.down_seconds),
        open=any(fault.until is None for fault in line.faults),
        last_opened_at=views.timestamp(last.since),
        incidents=[fault.number for fault in named],
        tickets=dict.fromkeys(fault.ticket for fault in named if fault.ticket),
    )


def _hours(seconds: float) -> float:
    return round(seconds / 3600, 6)


def _unix(stamp: Timestamp) -> float:
    return stamp.seconds + stamp.nanos / 1e9


def _period(period: pb.Period) -> Period:
    until = _unix(period.until) if period.HasField("until") else math.inf
    if until <= (since := _unix(period.since)):
        raise Invalid("the period is empty: its start, `since`, must come before `until`")
    return Period(since, until)


def _token(page: queries.Page) -> str:
    return " ".join(map(repr, page.end or ()))


def _place(token: str) -> Place | None:
    if not token:
        return None
    try:
        at, number, row = token.split()
        if max(len(number), len(row)) > 18:
            raise ValueError("too large for SQLite")
        return Place(float(at), int(number), int(row))
    except ValueError:
        raise Invalid("page_token must be empty, or the last answer's next_page_token") from None
