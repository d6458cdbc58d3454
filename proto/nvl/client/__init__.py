"""A typed client for the controller. It takes and returns the messages of `nvl.proto.v1`.

    with Client() as nvl:
        job = nvl.submit("check", nodes=2, command=["./check.sh"], directory="/shared")
        print(nvl.wait(job.id).reason)

A call that fails raises `NvlError`: `BadInput`, `Denied` or `Unreachable` where those apply.
"""

import contextlib
import functools
import os
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, Self, TypeVar, cast

import grpc

from nvl.client.history import History
from nvl.client.logs import POLL_SECONDS, Lines, Reader
from nvl.common.client import ClientConfig, find_config
from nvl.common.config import load_config
from nvl.common.errors import BadInput, Denied, NvlError, Unreachable
from nvl.common.leader_channel import LeaderChannel
from nvl.proto.v1 import inventory_pb2, services_pb2
from nvl.proto.v1 import operator_pb2 as pb
from nvl.proto.v1.inventory_pb2_grpc import InventoryStub
from nvl.proto.v1.operator_pb2_grpc import OperatorStub
from nvl.proto.v1.services_pb2_grpc import ServicesStub

__all__ = [
    "POLL_SECONDS",
    "BadInput",
    "Client",
    "ClientConfig",
    "Denied",
    "Lines",
    "NvlError",
    "Unreachable",
]

T = TypeVar("T")
_GATHER_SECONDS = 15


class Client:
    """`operator` has every call of that service, and `channel` serves the other services' stubs."""

    def __init__(
        self,
        config: ClientConfig | str | os.PathLike[str] | None = None,
        *,
        patience_seconds: float = 300,
        on_outage: Callable[[Unreachable], object] = lambda _: None,
    ) -> None:
        """With no `config`, it finds one as `nvlctl` does.

        Calls that wait or follow survive a controller outage of up to `patience_seconds`.
        """
        if not isinstance(config, ClientConfig):
            config = find_config() if config is None else load_config(Path(config), ClientConfig)
        self._channel = LeaderChannel(config.controller, config.tls, config.timeout_seconds)
        self._patience_seconds, self._on_outage = patience_seconds, on_outage
        self.config = config
        self.channel = cast("grpc.Channel", self._channel)
        self.operator = OperatorStub(self.channel)
        #: Finished jobs, events, incidents and usage, by period.
        self.history = History(self.channel)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._channel.close()

    def submit(self, name: str, *, nodes: int, command: Sequence[str], **more: Any) -> pb.Job:
        """`more` are further fields of `SubmitJobRequest`. Only the umask is inherited."""
        fields = {"id": uuid.uuid4().hex, "umask": own_umask(), **more}
        return self.operator.SubmitJob(
            pb.SubmitJobRequest(name=name, nodes=nodes, command=command, **fields)
        )

    def job(self, name_or_id: str, *, with_forecast: bool = False) -> pb.Job:
        return self.operator.GetJob(pb.GetJobRequest(name=name_or_id, with_forecast=with_forecast))

    def jobs(self, *, brief: bool = False, unfinished: bool = False) -> Sequence[pb.Job]:
        """Oldest first. The arguments are as in `ListJobsRequest`."""
        request = pb.ListJobsRequest(brief=brief, unfinished=unfinished)
        return [job for page in _pages(self.operator.ListJobs, request) for job in page.jobs]

    def cancel(self, name_or_id: str) -> pb.Job:
        return self.operator.CancelJob(pb.CancelJobRequest(name=name_or_id))

    def release(self, name_or_id: str) -> pb.Job:
        return self.operator.ReleaseJob(pb.ReleaseJobRequest(name=name_or_id))

    def logs(
        self,
        name_or_id: str,
        *,
        rank: int | None = None,
        generation: int | None = None,
        tail: int | None = None,
        follow: bool = False,
        on_note: Callable[[str], object] = lambda _: None,
    ) -> Iterator[Lines]:
        """As `nvlctl job logs`. If some output cannot be read, this raises after the rest."""
        job = self.job(name_or_id)
        ranks = range(job.nodes) if rank is None else [rank]
        reader = Reader(self, job, ranks, generation, tail, on_note)
        return reader.lines(follow=follow)

    def stacks(self, name_or_id: str, *, saved: bool = False) -> pb.Stacks:
        request = pb.GetStacksRequest(name=name_or_id, saved=saved)
        seconds = self.config.timeout_seconds + _GATHER_SECONDS
        return self.operator.GetStacks(request, timeout=seconds)

    def watch(self, name_or_id: str) -> Iterator[pb.Job]:
        """The job now, after each change of its state or reason, and last as it finished."""
        job, last = self.job(name_or_id), None
        while True:
            if (news := (job.state, job.generation, job.reason)) != last:
                last = news
                yield job
            if job.HasField("finished_at"):
                return
            time.sleep(POLL_SECONDS)
            job = self.patiently(self.job, job.id)

    def wait(self, name_or_id: str) -> pb.Job:
        *_, job = self.watch(name_or_id)
        return job

    def service(self, name: str, *, brief: bool = False) -> services_pb2.Service:
        request = services_pb2.ServiceRequest(name=name, brief=brief)
        return ServicesStub(self.channel).GetService(request)

    def endpoints(self, name: str) -> Iterator[list[str]]:
        """A service's ready HOST:PORTs now, and after each change. It ends when the service stops.

        While the controller cannot be reached, the last list stands.
        """
        fetch = functools.partial(self.service, brief=True)
        service, last = fetch(name), None
        while True:
            if last != (last := [*service.endpoints]):
                yield last
            if service.state == services_pb2.SERVICE_STATE_STOPPED:
                return
            time.sleep(POLL_SECONDS)
            with contextlib.suppress(Unreachable):
                service = self.patiently(fetch, service.id)

    def nodes(self) -> Sequence[pb.Node]:
        pages = _pages(self.operator.ListNodes, pb.ListNodesRequest())
        return [node for page in pages for node in page.nodes]

    def drain(self, nodes: Sequence[str], reason: str, *, evict: bool = False) -> Sequence[pb.Node]:
        request = pb.DrainNodesRequest(nodes=nodes, reason=reason, evict=evict)
        return self.operator.DrainNodes(request).nodes

    def undrain(self, nodes: Sequence[str], *, reason: str = "") -> Sequence[pb.Node]:
        return self.operator.UndrainNodes(pb.UndrainNodesRequest(nodes=nodes, reason=reason)).nodes

    def status(self) -> pb.Status:
        return self.operator.GetStatus(pb.GetStatusRequest())

    def topology(self) -> pb.Topology:
        whole = pb.Topology()
        for page in _pages(self.operator.GetTopology, pb.GetTopologyRequest()):
            whole.MergeFrom(page)
        whole.ClearField("next_page_token")
        return whole

    def alerts(self) -> Sequence[pb.Alert]:
        pages = _pages(self.operator.ListAlerts, pb.ListAlertsRequest())
        return [alert for page in pages for alert in page.alerts]

    def incidents(self) -> Sequence[pb.Incident]:
        pages = _pages(self.operator.ListIncidents, pb.ListIncidentsRequest())
        return [incident for page in pages for incident in page.incidents]

    def inventory(self, racks: Sequence[str] = ()) -> inventory_pb2.ListInventoryResponse:
        """Of these racks, or of all."""
        whole, call = (
            inventory_pb2.ListInventoryResponse(),
            InventoryStub(self.channel).ListInventory,
        )
        for page in _pages(call, inventory_pb2.ListInventoryRequest(racks=racks)):
            whole.MergeFrom(page)
        whole.ClearField("next_page_token")
        return whole

    def events(self, *, follow: bool = False, **filters: Any) -> Iterator[pb.Event]:
        """`filters` are fields of `ListEventsRequest`. With `follow`, it never ends."""
        request = pb.ListEventsRequest(**filters)
        if not follow:
            pages = _pages(self.operator.ListEvents, request)
            yield from islice((e for page in pages for e in page.events), request.limit or None)
            return
        call: Callable[..., pb.ListEventsResponse] = self.operator.ListEvents
        while True:
            for page in _pages(call, request):
                yield from page.events
            time.sleep(POLL_SECONDS)
            request.limit, request.after = 0, page.latest
            call = functools.partial(self.patiently, self.operator.ListEvents)

    def patiently(self, call: Callable[..., T], *arguments: object) -> T:
        """Repeat the call while the controller cannot be reached. It must be safe to repeat."""
        deadline = None
        while True:
            try:
                return call(*arguments)
            except Unreachable as error:
                if deadline is None:
                    deadline = time.monotonic() + self._patience_seconds
                    self._on_outage(error)
                if time.monotonic() >= deadline:
                    raise
                time.sleep(POLL_SECONDS)


def own_umask() -> int:
    """It can be read only by setting it. A file that is made meanwhile is at worst too private."""
    os.umask(mask := os.umask(0o077))
    return mask


def _pages(call: Callable[..., T], request: Any) -> Iterator[T]:
    request.page_token = ""
    while True:
        page: Any = call(request)
        yield page
        if not page.next_page_token:
            return
        request.page_token = page.next_page_token
