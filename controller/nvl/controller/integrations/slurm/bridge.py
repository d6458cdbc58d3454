"""The Slurm bridge: reports Slurm's nodes and jobs to the core, and carries out its decisions.

Nothing is queued: each round works out afresh what is due, so whatever failed is tried again.
"""

import asyncio
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import structlog

from nvl.common.hostlist import compress
from nvl.common.service import run_together, wait_for_event
from nvl.common.text import shorten
from nvl.controller.config.slurm import SlurmConfig
from nvl.controller.integrations.slurm import orders, settings
from nvl.controller.integrations.slurm.commands import Commands, SlurmError
from nvl.controller.integrations.slurm.comments import Comments
from nvl.controller.integrations.slurm.job_watch import JobWatch
from nvl.controller.integrations.slurm.orders import Order, SlurmNode, Verb
from nvl.controller.integrations.slurm.requeues import Requeues
from nvl.controller.store.interface import StoreError
from nvl.controller.store.paced_reads import read_in_turns
from nvl.controller.store.writer import Writer
from nvl.core.state.events import EventKind
from nvl.core.state.inputs import OutsideChange, OutsideReport
from nvl.core.state.node import Node, natural
from nvl.core.state.outside import OutsideNode
from nvl.core.state.view import ClusterView
from nvl.proto.v1.operator_pb2 import SettingCheck

log = structlog.get_logger()

_LOOK_SECONDS = 0.2
_LEAST_POLL_SECONDS = 1
_NODES_PER_REPORT = 64
_NODES_PER_COMMAND = 256
_TAKING_OUT = (Verb.DRAIN, Verb.FAIL)


class SlurmBridge:
    def __init__(self, config: SlurmConfig, writer: Writer) -> None:
        self._config, self._writer = config, writer
        self._commands = Commands(config)
        #: What has been tried since the last poll, and is not tried again before the next.
        self._tried: set[tuple[Order, str]] = set()
        #: What Slurm last said of each node that the core has.
        self._seen: dict[str, SlurmNode] = {}
        self._seen_event = 0
        self._failure = self._job_failure = self._mismatch = ""
        self.jobs = JobWatch(self._commands, writer)
        self.comments = Comments(self._commands, writer)
        self._requeues = Requeues(self._commands, writer, self.jobs, self.comments)
        self._jobs_wanted = asyncio.Event()

    @property
    def problem(self) -> str:
        causes = (self._failure, self._job_failure, *self._requeues.failures.values())
        cause = next(filter(None, causes), "")
        return f"the link with Slurm is failing: {cause}" if cause else self._mismatch

    @property
    def setting_checks(self) -> list[SettingCheck]:
        known = self._commands.settings
        return [*settings.checks(known, self._config)] if known else []

    def withheld(self, cluster: ClusterView) -> list[str]:
        return orders.withheld(cluster, self._seen)

    async def run(self) -> None:
        await run_together(self._follow_nodes(), self._follow_jobs(), self._requeues.run())

    async def _follow_jobs(self) -> None:
        while True:
            next_poll, failure = time.monotonic() + self._config.poll_seconds, ""
            for work in (self.jobs.poll, self._requeues.find_leftovers, self._write_comments):
                try:
                    await work()
                except SlurmError as error:
                    failure = failure or str(error)
                except StoreError:
                    pass
            self._job_failure = _logged(failure, self._job_failure)
            # A storm of faults must not become a storm of polls.
            await asyncio.sleep(min(_LEAST_POLL_SECONDS, self._config.poll_seconds))
            await wait_for_event(self._jobs_wanted, next_poll - time.monotonic())

    async def _write_comments(self) -> None:
        for job_id in await self.comments.due():
            try:
                await self.comments.write(job_id)
            except SlurmError:
                await self.jobs.refresh(job_id)
                # That is no failure if the job has ended meanwhile.
                if job_id in await self.comments.due():
                    raise

    async def _follow_nodes(self) -> None:
        while True:
            next_poll = time.monotonic() + self._config.poll_seconds
            try:
                await self._poll()
                self._note(await self._carry_out())
                while time.monotonic() < next_poll:
                    # An event may be a fault, which must not wait for the next poll.
                    if await self._news(next_poll) and (failure := await self._carry_out()):
                        self._note(failure)
            except SlurmError as error:
                self._note(str(error))
                await asyncio.sleep(min(self._config.poll_seconds, 10))
            except StoreError:
                continue
            await asyncio.sleep(0.05)

    def _note(self, cause: str) -> None:
        self._failure = _logged(cause, self._failure)

    async def _news(self, deadline: float) -> bool:
        while time.monotonic() < deadline:
            await asyncio.sleep(min(_LOOK_SECONDS, deadline - time.monotonic()))
            if self._writer.last_event != self._seen_event:
                return True
        return False

    async def _poll(self) -> None:
        seen = await self._commands.nodes()
        async with self._writer.reading() as cluster:
            names = list(cluster.nodes)
        self._seen = {name: self._seen[name] for name in names if name in self._seen}
        for start in range(0, len(names), _NODES_PER_REPORT):
            await self._report(names[start : start + _NODES_PER_REPORT], seen)
        self._tried.clear()
        self._mismatch = await self._compare({*names} - seen.keys())

    async def _compare(self, unknown: set[str]) -> str:
        """Where the config and Slurm disagree on whose a node is."""
        shared: list[str] = []
        lost: list[str] = []

        def look(cluster: ClusterView, node: Node) -> None:
            seen = self._seen.get(node.name)
            if seen and seen.takes_jobs and not node.is_outside:
                shared.append(node.name)
            elif node.is_outside and node.name in unknown:
                lost.append(node.name)

        await read_in_turns(self._writer, lambda c: c.nodes, look)
        async with self._writer.reading() as cluster:
            absent = {*self._config.nvlctl_racks} - {rack.label for rack in cluster.racks.values()}
        sentences = (
            (
                shared,
                "Slurm can place jobs on {}, and so can nvlctl; drain or remove them in Slurm",
            ),
            (
                lost,
                "Slurm does not know {}, so no scheduler has them; names must be the same in both",
            ),
            (absent, "slurm.nvlctl_racks names {}, and there is no such rack"),
        )
        return ". ".join(text.format(_hostlist(names)) for names, text in sentences if names)

    async def _carry_out(self) -> str:
        """Returns the first failure. An order that fails holds up no other."""
        self._seen_event = self._writer.last_event
        due: defaultdict[Order, list[str]] = defaultdict(list)

        def look(cluster: ClusterView, node: Node) -> None:
            order = self._allowed(cluster, node)
            if order and (order, node.name) not in self._tried:
                self._tried.add((order, node.name))
                due[order].append(node.name)

        await read_in_turns(self._writer, lambda c: c.nodes, look)
        failures = []
        for order in sorted(due, key=lambda order: order.verb not in _TAKING_OUT):
            names = sorted(due[order], key=natural)
            for start in range(0, len(names), _NODES_PER_COMMAND):
                try:
                    await self._run_order(order, names[start : start + _NODES_PER_COMMAND])
                except SlurmError as error:
                    failures.append(f"{error}, on trying to {order.verb} {_hostlist(names)}")
        return failures[0] if failures else ""

    async def _run_order(self, order: Order, names: Sequence[str]) -> None:
        """Slurm has no conditional update, so it is asked again at the last moment."""
        await self._refresh(names)
        async with self._writer.reading() as cluster:
            names = self._still_due(cluster, order, names)
        if not names:
            return
        if order.verb in _TAKING_OUT:
            await self._commands.drain(names, order.reason, order.verb.upper())
            await self._record(
                EventKind.SLURM_DRAINED,
                names,
                f"{_hostlist(names)} drained in Slurm: {order.reason}",
            )
            # Some of the jobs there may be newer than the last poll.
            self._jobs_wanted.set()
        else:
            await self._commands.resume(names)
            await self._record(
                EventKind.SLURM_RESUMED, names, f"{_hostlist(names)} resumed in Slurm"
            )
        await self._refresh(names)

    def _allowed(self, cluster: ClusterView, node: Node) -> Order | None:
        return orders.allowed(cluster, node, self._seen.get(node.name))

    def _still_due(self, cluster: ClusterView, order: Order, names: Iterable[str]) -> list[str]:
        nodes = filter(None, map(cluster.nodes.get, names))
        return [node.name for node in nodes if self._allowed(cluster, node) == order]

    async def _refresh(self, names: Sequence[str]) -> None:
        await self._report(names, await self._commands.nodes(names))

    async def _report(self, names: Sequence[str], seen: Mapping[str, SlurmNode]) -> None:
        report: dict[str, OutsideNode | None] = dict.fromkeys(names)
        for name in names:
            self._seen.pop(name, None)
            if name in seen:
                self._seen[name], report[name] = seen[name], orders.for_core(seen[name])
        await self._writer.apply(OutsideReport(report))

    async def _record(self, kind: EventKind, names: Iterable[str], message: str) -> None:
        await self._writer.apply(OutsideChange(kind, (*names,), message))


def _logged(cause: str, last_cause: str) -> str:
    if cause not in ("", last_cause):
        log.warning("slurm_failed", cause=cause)
    return cause


def _hostlist(names: Iterable[str]) -> str:
    return shorten(compress(sorted(names, key=natural)), 200)
