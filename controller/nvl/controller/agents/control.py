"""The Control service: takes agents' reports, and keeps each agent told of its assignment."""

import asyncio
import functools
import itertools
import math
import time
from collections import deque
from collections.abc import AsyncIterator, Iterable

import structlog

from nvl.common.service import run_together
from nvl.controller.agents import assignments
from nvl.controller.agents.backlog import Backlog
from nvl.controller.agents.intake import read_progress, read_report
from nvl.controller.agents.relay import TelemetryWorkers
from nvl.controller.rpc.interceptor import Context, Forbidden, Superseded, TooLarge, caller, first
from nvl.controller.rpc.rate_limits import allowances
from nvl.controller.store.interface import StoreError
from nvl.controller.store.writer import Writer
from nvl.core.state import inputs
from nvl.core.state.hardware import Hardware
from nvl.core.state.node import natural
from nvl.core.state.records import Changes
from nvl.core.state.view import ClusterView
from nvl.proto.v1 import control_pb2 as pb
from nvl.proto.v1.control_pb2_grpc import ControlServicer
from nvl.proto.v1.operator_pb2 import Agent
from nvl.proto.v1.shells_pb2 import ShellOrder
from nvl.proto.v1.stacks_pb2 import NodeStacks, StacksRequest

log = structlog.get_logger()

_MAX_REQUESTS = 32
_LOG_SECONDS, _HISTORY_SECONDS = 10, 2
#: From one agent. Past these its messages wait their turn, and none is dropped.
_MESSAGES_A_SECOND, _BURST = 20, 200


class Unanswered(Exception):
    """Why, as the end of a sentence that starts with "its agent"."""


class _Session:
    """One agent's stream. A slow agent gets only the latest assignment, never a backlog."""

    def __init__(self, hello: pb.Hello) -> None:
        self.wants_rack, self.version = hello.wants_rack, hello.version
        self.has_history, self.has_shells = hello.has_history, hello.has_shells
        self.clock_ahead_seconds: float | None = None
        #: As last sent.
        self.rack: pb.RackPeers | None = None
        self.assignment: pb.ControllerMessage | None = None
        #: Its NVLink domain, and where its telemetry should go and was last sent.
        self.domain = self.route = self._told_route = ""
        #: For output, stacks, history and shells.
        self.requests: deque[pb.ControllerMessage] = deque(maxlen=_MAX_REQUESTS)
        self.answers: dict[int, asyncio.Future[pb.AgentMessage]] = {}
        #: Its last report is to be taken again, when it is next heard.
        self.is_stale = self.superseded = False
        self.wake = asyncio.Event()

    def read_clock(self, message: pb.AgentMessage) -> None:
        if 0 < message.sent_at < math.inf:
            self.clock_ahead_seconds = message.sent_at - time.time()

    async def send(self, context: Context) -> None:
        while not self.superseded:
            if self.assignment:
                message, self.assignment = self.assignment, None
                await context.write(message)
            elif self.route != self._told_route:
                self._told_route = self.route
                await context.write(pb.ControllerMessage(telemetry_address=self.route))
            elif self.requests:
                await context.write(self.requests.popleft())
            else:
                self.wake.clear()
                await self.wake.wait()
        raise Superseded("another agent has connected with this node's certificate")


class Control(ControlServicer):
    def __init__(self, writer: Writer, workers: TelemetryWorkers) -> None:
        self._writer, self.workers = writer, workers
        workers.on_change = lambda: self._route(self._sessions.values())
        self._sessions: dict[str, _Session] = {}
        self._backlog = Backlog()
        self._plans: dict[str, pb.JobPlan] = {}
        self._allowances = allowances(_MESSAGES_A_SECOND, _BURST)
        self._is_rack_wanted = False
        self._request_ids = itertools.count(1)

    async def Attach(  # type: ignore[override]
        self, messages: AsyncIterator[pb.AgentMessage], context: Context
    ) -> None:
        node = caller(context).name
        greeting = await first(messages)
        report = greeting.report
        if not report.HasField("hello"):
            raise inputs.Invalid("a stream must start with a report that has a hello")
        if report.hello.node != node:
            raise Forbidden(
                f"the agent says that it is {report.hello.node[:80]!r}, but its certificate is "
                f"for {node}; issue one for that node, or set `node` in its config"
            )
        # A single stream is slowed down, and so never gets this far over its rate.
        if self._allowances[node].spend() > 1:
            raise TooLarge(f"{node} has sent over {_MESSAGES_A_SECOND} messages a second")
        session = _Session(report.hello)
        try:
            await run_together(self._listen(session, greeting, messages), session.send(context))
        finally:
            if self._sessions.get(node) is session:
                del self._sessions[node]
                self._writer.post(inputs.Disconnected(node))
                log.info("agent_disconnected", node=node)

    async def _listen(
        self, session: _Session, greeting: pb.AgentMessage, messages: AsyncIterator[pb.AgentMessage]
    ) -> None:
        opening = greeting.report
        node = opening.hello.node
        session.read_clock(greeting)
        # Whole minutes, so that neither a slow message nor a new stream changes an exit's time.
        ahead = round((session.clock_ahead_seconds or 0) / 60) * 60
        report = read_report(opening, opening.hello, Hardware(), ahead)
        if older := self._sessions.get(node):
            older.superseded = True
            older.wake.set()
        self._sessions[node] = session
        self._is_rack_wanted |= session.wants_rack
        if greeting.HasField("progress"):
            self._writer.post_latest(read_progress(node, greeting.progress))
        await self._put(session, report)
        async with self._writer.reading() as cluster:
            self._assign(cluster, node, {})
            self._update_racks(cluster, [node], {})
        session.domain = report.hardware.domain or node
        self._route([session])
        log.info("agent_connected", node=node, version=report.agent_version)

        async for message in messages:
            session.read_clock(message)
            answer = session.answers.get(
                message.log_chunk.id or message.stacks.id or message.history.id
            )
            if answer and not answer.done():
                answer.set_result(message)
                continue
            if owed_seconds := self._allowances[node].spend():
                await asyncio.sleep(owed_seconds)
            if message.HasField("progress") and not session.superseded:
                # It shares a step with what follows. If that fails, the next one repeats it.
                progress = read_progress(node, message.progress)
                self._writer.post_latest(
                    progress, is_urgent=bool(progress.training and progress.training.lost)
                )
            if message.HasField("report"):
                was_in_use = report.gpus_in_use, report.live_jobs
                report = read_report(message.report, opening.hello, report.hardware, ahead)
                await self._put(session, report)
                if report.hardware.domain not in ("", session.domain):
                    session.domain = report.hardware.domain
                    self._route([session])
                is_changed = was_in_use != (report.gpus_in_use, report.live_jobs)
                if self._is_rack_wanted and (is_changed or message.report.HasField("hardware")):
                    async with self._writer.reading() as cluster:
                        self._update_racks(cluster, [node], {})
            elif session.is_stale:
                await self._put(session, report)
            elif not session.superseded:
                self._writer.post_latest(inputs.Heartbeat(node))

    def retake_reports(self) -> None:
        """A new policy may make something else of them."""
        for session in self._sessions.values():
            session.is_stale = True

    def _route(self, sessions: Iterable[_Session]) -> None:
        address_for = functools.cache(self.workers.address_for)
        for session in sessions:
            if session.route != (route := address_for(session.domain)):
                session.route = route
                session.wake.set()

    def is_attached(self, node: str) -> bool:
        return node in self._sessions

    async def _put(self, session: _Session, item: inputs.Input) -> None:
        """Keeps trying while the store is unwritable. The writer paces the attempts."""
        session.is_stale = False
        while not session.superseded:
            try:
                await self._writer.apply(item)
            except StoreError:
                continue
            return

    async def send_owed(self, cluster: ClusterView, changes: Changes) -> bool:
        """Returns whether more is left. `cluster` must be committed, and not change meanwhile."""
        if changes.records or changes.reassigned:
            self._plans.clear()
        self._backlog.add(changes)
        is_busy = changes.has_more_to_place and not changes.is_urgent
        names = self._backlog.take(len(cluster.nodes), time.monotonic(), is_writer_busy=is_busy)
        for number, name in enumerate(names):
            self._assign(cluster, name, self._plans)
            if number == 0:
                # The most urgent leaves before the next is built.
                await asyncio.sleep(0)
        self._update_racks(cluster, names, self._plans)
        return bool(self._backlog)

    def _update_racks(
        self, cluster: ClusterView, changed: Iterable[str], plans: dict[str, pb.JobPlan]
    ) -> None:
        """Tell the agents that keep a list of their rack's nodes, if it has changed."""
        if not self._is_rack_wanted:
            return
        rack_ids = {cluster.nodes[name].rack_id for name in changed if name in cluster.nodes}
        for rack_id in filter(None, rack_ids):
            peers = assignments.rack_peers(cluster, rack_id)
            for node in cluster.nodes_in(cluster.rack_name(rack_id)):
                session = self._sessions.get(node.name)
                if session and session.wants_rack and session.rack != peers:
                    self._assign(cluster, node.name, plans)

    def _assign(self, cluster: ClusterView, name: str, plans: dict[str, pb.JobPlan]) -> None:
        session, node, writer = self._sessions.get(name), cluster.nodes.get(name), self._writer
        if session is None or node is None:
            return
        session.assignment = pb.ControllerMessage()
        assignment = session.assignment.assignment
        stamp = pb.Stamp(epoch=writer.epoch, term=writer.term, revision=writer.revision)
        assignment.stamp.CopyFrom(stamp)
        assignments.describe(assignment, cluster, name, plans)
        if session.wants_rack and node.rack_id:
            session.rack = assignments.rack_peers(cluster, node.rack_id)
            assignment.rack.CopyFrom(session.rack)
        session.wake.set()

    def agents(self) -> list[Agent]:
        return [
            Agent(node=name, version=each.version, clock_ahead_seconds=each.clock_ahead_seconds)
            for name, each in sorted(self._sessions.items(), key=lambda pair: natural(pair[0]))
        ]

    async def read_log(self, node: str, request: pb.LogRequest) -> pb.LogChunk:
        request.id = next(self._request_ids)
        message = pb.ControllerMessage(log_request=request)
        try:
            return (await self._ask(node, request.id, message, _LOG_SECONDS)).log_chunk
        except Unanswered as error:
            raise inputs.Refused(f"the output is on {node}, whose agent {error}") from None

    async def read_stacks(self, node: str, request: StacksRequest, seconds: float) -> NodeStacks:
        """Raises `Unanswered`."""
        message = pb.ControllerMessage(stacks_request=request)
        message.stacks_request.id = number = next(self._request_ids)
        return (await self._ask(node, number, message, seconds)).stacks

    async def read_history(self, node: str) -> tuple[pb.History, float]:
        """With how far the node's clock is ahead. Raises `Unanswered`."""
        session = self._sessions.get(node)
        if session and not session.has_history:
            raise Unanswered("is of an older release, which keeps no history")
        message = pb.ControllerMessage()
        message.history_request.id = number = next(self._request_ids)
        answer = await self._ask(node, number, message, _HISTORY_SECONDS)
        return answer.history, (session and session.clock_ahead_seconds) or 0

    def has_shells(self, node: str) -> bool:
        return node in self._sessions and self._sessions[node].has_shells

    def order_shell(self, node: str, order: ShellOrder) -> None:
        """The agent answers with a call of its own. Raises `Unanswered`."""
        session = self._sessions.get(node)
        if session is None:
            raise Unanswered("is not connected")
        if len(session.requests) >= _MAX_REQUESTS:
            raise Unanswered("has too many requests waiting; try again")
        session.requests.append(pb.ControllerMessage(shell_order=order))
        session.wake.set()

    async def _ask(
        self, node: str, number: int, message: pb.ControllerMessage, seconds: float
    ) -> pb.AgentMessage:
        session = self._sessions.get(node)
        if session is None:
            raise Unanswered("is not connected")
        if len(session.answers) >= _MAX_REQUESTS:
            raise Unanswered("has too many readers waiting; try again")
        answer = session.answers[number] = asyncio.Future[pb.AgentMessage]()
        session.requests.append(message)
        session.wake.set()
        try:
            return await asyncio.wait_for(answer, seconds)
        except TimeoutError:
            raise Unanswered("did not answer") from None
        finally:
            del session.answers[number]
