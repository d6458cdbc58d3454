"""The client's calls to the history. Times are Unix seconds, and None is no bound."""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any

import grpc
from google.protobuf.timestamp_pb2 import Timestamp

from nvl.proto.v1 import history_pb2 as pb
from nvl.proto.v1.history_pb2_grpc import ArchiveStub
from nvl.proto.v1.operator_pb2 import Event, Incident, Job

#: Is told since when the history is complete, if the period begins before that.
OnGap = Callable[[float], object] | None

#: A year of a large cluster takes longer to read than other calls may.
_TIMEOUT_SECONDS = 300


class History:
    """history.proto says what each call answers."""

    def __init__(self, channel: grpc.Channel) -> None:
        self._stub = ArchiveStub(channel)

    def jobs(
        self,
        since: float | None,
        until: float | None = None,
        user: str = "",
        *,
        brief: bool = False,
        on_gap: OnGap = None,
    ) -> Iterator[Job]:
        request = pb.ListPastJobsRequest(period=_period(since, until), user=user, brief=brief)
        pages = _pages(self._stub.ListPastJobs, request, on_gap)
        return (job for page in pages for job in page.jobs)

    def events(
        self,
        since: float | None,
        until: float | None = None,
        *,
        on_gap: OnGap = None,
        **filters: Any,
    ) -> Iterator[Event]:
        """`filters` are further fields of `ListPastEventsRequest`."""
        request = pb.ListPastEventsRequest(period=_period(since, until), **filters)
        pages = _pages(self._stub.ListPastEvents, request, on_gap)
        return islice((event for page in pages for event in page.events), request.limit or None)

    def incidents(
        self, since: float | None, until: float | None = None, *, on_gap: OnGap = None
    ) -> Iterator[Incident]:
        request = pb.ListPastIncidentsRequest(period=_period(since, until))
        pages = _pages(self._stub.ListPastIncidents, request, on_gap)
        return (incident for page in pages for incident in page.incidents)

    def incident(self, name: str, until: float | None = None) -> Incident:
        request = pb.GetPastIncidentRequest(name=name, until=_stamp(until))
        return self._stub.GetPastIncident(request, timeout=_TIMEOUT_SECONDS)

    def usage(
        self,
        since: float | None,
        until: float | None = None,
        user: str = "",
        *,
        on_gap: OnGap = None,
    ) -> Sequence[pb.UserUsage]:
        request = pb.GetUsageRequest(period=_period(since, until), user=user)
        return [*_ask(self._stub.GetUsage, request, on_gap).users]

    def failures(
        self, since: float | None, until: float | None = None, *, on_gap: OnGap = None
    ) -> Sequence[pb.PartFailures]:
        request = pb.GetFailureReportRequest(period=_period(since, until))
        return [*_ask(self._stub.GetFailureReport, request, on_gap).parts]


def _stamp(unix: float | None) -> Timestamp | None:
    return None if unix is None else Timestamp(seconds=int(unix // 1), nanos=int(unix % 1 * 1e9))


def _period(since: float | None, until: float | None) -> pb.Period:
    return pb.Period(since=_stamp(since), until=_stamp(until))


def _ask(call: Callable[..., Any], request: object, on_gap: OnGap) -> Any:
    answer = call(request, timeout=_TIMEOUT_SECONDS)
    if on_gap and answer.HasField("complete_since"):
        on_gap(answer.complete_since.ToMilliseconds() / 1000)
    return answer


def _pages(call: Callable[..., Any], request: Any, on_gap: OnGap) -> Iterator[Any]:
    while True:
        yield (page := _ask(call, request, on_gap))
        if not page.next_page_token:
            return
        request.page_token = page.next_page_token
