"""Watching the server of a service's replica: whether it is ready, and whether it is in use."""

import asyncio
import http.client
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from nvl.common.service import wait_for_event
from nvl.proto.v1 import control_pb2 as pb

_PROBE_SECONDS, _TIMEOUT_SECONDS = 1, 5
#: A busy server may miss a probe. It is not ready once it has missed this many in a row.
_MISSES = 3
#: In /proc/net/tcp: established, being accepted, and closed only by the client.
_OPEN_STATES = ("01", "03", "08")


class ServerWatch:
    """It looks only while the node runs a replica's rank 0."""

    def __init__(self, is_live: Callable[[], bool], on_change: Callable[[], None]) -> None:
        """`is_live` says whether the assigned run has begun, and has not ended."""
        self._is_live, self._on_change = is_live, on_change
        self._member = pb.Member()
        self._assigned = asyncio.Event()
        self._misses = 0
        #: None until the probes have told something, so an agent's restart changes nothing.
        self.seen: pb.Serving | None = None

    def assign(self, member: pb.Member) -> None:
        member = member if member.job.HasField("service") and not member.rank else pb.Member()
        if (member.job.id, member.launch) != (self._member.job.id, self._member.launch):
            self.seen, self._misses = None, 0
            self._assigned.set()
        self._member = member

    async def run(self) -> None:
        while True:
            self._assigned.clear()
            if self._member.launch and self._is_live():
                await self._look(self._member)
            if self._member.launch:
                await wait_for_event(self._assigned, _PROBE_SECONDS)
            else:
                await self._assigned.wait()

    async def _look(self, member: pb.Member) -> None:
        plan, seen = member.job.service, pb.Serving(job_id=member.job.id, launch=member.launch)
        if plan.is_leaving:
            seen.is_ready, seen.is_idle = True, await asyncio.to_thread(_is_idle, plan.port)
        else:
            seen.problem = await asyncio.to_thread(_probe, member.job.master_addr, plan)
            seen.is_ready = not seen.problem
        if self._assigned.is_set():
            return
        self._misses = 0 if seen.is_ready else self._misses + 1
        if seen != self.seen and (seen.is_ready or self._misses >= _MISSES):
            self.seen = seen
            self._on_change()


def _probe(host: str, plan: pb.ServicePlan) -> str:
    """What is wrong, at the address that routers are given. So loopback alone will not do."""
    try:
        with closing(http.client.HTTPConnection(host, plan.port, _TIMEOUT_SECONDS)) as connection:
            connection.connect()
            if not plan.ready_path:
                return ""
            connection.request("GET", plan.ready_path, headers={"Connection": "close"})
            with connection.getresponse() as response:
                response.read(65536)
                return "" if 200 <= response.status < 300 else f"HTTP status {response.status}"
    except OSError as error:
        return f"{host}:{plan.port}: {error.strerror or error}"
    except (ValueError, http.client.HTTPException):
        return "the answer is not HTTP"


def _is_idle(port: int) -> bool:
    tables = (table.read_text() for table in Path("/proc/net").glob("tcp*"))
    rows = (line.split() for table in tables for line in table.splitlines())
    return not any(row[1].endswith(f":{port:04X}") and row[3] in _OPEN_STATES for row in rows)
