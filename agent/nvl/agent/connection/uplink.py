"""The agent's Control stream to the controller, which reconnects whenever it breaks."""

import asyncio
import copy
import random
import time

import grpc
import structlog

from nvl.agent.agent import Agent
from nvl.agent.connection.address import member_address
from nvl.agent.connection.publisher import Publisher
from nvl.common import renewal
from nvl.common.errors import NvlError
from nvl.common.leader_watch import LeaderWatch, dial
from nvl.common.service import release, run_together, wait_for_event
from nvl.proto.v1 import control_pb2 as pb
from nvl.proto.v1.control_pb2_grpc import ControlStub
from nvl.proto.v1.stacks_pb2 import StacksRequest

log = structlog.get_logger()

_FIRST_WAIT_SECONDS = 0.25
_LONGEST_WAIT_SECONDS = 3
_FIRST_READINGS_SECONDS = 8
_MOST_WAITING_REQUESTS = 4
# What a write raises once its call has ended. The call's status says why.
_CALL_ENDED = (grpc.aio.AioRpcError, asyncio.InvalidStateError)

_Call = grpc.aio.StreamStreamCall[pb.AgentMessage, pb.ControllerMessage]


class Uplink:
    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._config = agent.config
        self._version = release()
        self._heartbeat_seconds = 1.0
        self._address = agent.config.controller[0]
        self._is_attached = False
        # A call takes one write at a time.
        self._writing = asyncio.Lock()

    async def run(self) -> None:
        await self._agent.monitor.first_readings(_FIRST_READINGS_SECONDS)
        wait, last_cause = _FIRST_WAIT_SECONDS, ""
        while True:
            began, cause = time.monotonic(), "the stream has ended"
            try:
                await self._connect()
            except grpc.aio.AioRpcError as error:
                cause = f"{error.code().name}: {error.details()}"
            except (OSError, NvlError) as error:
                cause = str(error)
            if self._is_attached or cause != last_cause:
                log.warning("controller_lost", controller=self._address, cause=cause)
            if self._is_attached and time.monotonic() - began > _LONGEST_WAIT_SECONDS:
                wait = _FIRST_WAIT_SECONDS
            self._is_attached, last_cause = False, cause
            self._agent.lose_controller()
            await asyncio.sleep(wait * random.uniform(0.5, 1))
            wait = min(2 * wait, _LONGEST_WAIT_SECONDS)

    async def _connect(self) -> None:
        """New channels each time: they read the certificate and look the names up afresh."""
        config, material = self._config, self._config.tls.read()
        credentials = grpc.ssl_channel_credentials(*material)
        async with dial(config.controller, credentials) as controllers:
            await run_together(
                self._attach(controllers, credentials), renewal.until_replaced(config.tls, material)
            )

    async def _attach(self, controllers: LeaderWatch, credentials: grpc.ChannelCredentials) -> None:
        config = self._config
        self._address = await controllers.leader()
        channel = controllers.channels[self._address]
        hello = pb.Hello(
            node=config.node,
            version=self._version,
            address=await member_address(config, self._address),
            wants_rack=bool(config.imex.nodes_file),
            has_history=True,
            has_shells=True,
        )
        call = ControlStub(channel).Attach()
        self._agent.local.channel = channel
        publisher = Publisher(config, self._agent.monitor, channel, credentials)
        requests = asyncio.Queue[StacksRequest](_MOST_WAITING_REQUESTS)
        await run_together(
            self._report(call, hello),
            self._receive(call, publisher, requests, credentials),
            self._send_stacks(call, requests),
            publisher.run(),
            controllers.until_leader_changes(self._address),
            renewal.until_renewed(config.tls, channel, config.send_seconds),
        )

    async def _send(self, call: _Call, message: pb.AgentMessage) -> None:
        async with self._writing:
            message.sent_at = time.time()
            try:
                await call.write(message)
            except _CALL_ENDED:
                # `_receive` is about to raise the call's own status, which tells more.
                await asyncio.sleep(1)
                raise ConnectionError("the stream broke") from None

    async def _report(self, call: _Call, hello: pb.Hello) -> None:
        agent = self._agent
        last_report, last_hardware, last_urgent_state, sent_at = None, None, None, 0.0
        # This controller may have lost its records, and could give the node work on one report.
        agent.monitor.journal.resend_active()
        while True:
            report, hardware = agent.report(), agent.monitor.hardware()
            message = pb.AgentMessage()
            is_due = time.monotonic() >= sent_at + self._heartbeat_seconds
            if hardware != last_hardware or _is_news(report, last_report, is_due=is_due):
                message.report.CopyFrom(report)
                if last_report is None:
                    message.report.hello.CopyFrom(hello)
                if hardware != last_hardware:
                    message.report.hardware.CopyFrom(hardware)
                last_report, last_hardware = report, hardware
            if message.HasField("report") or is_due or agent.urgent_state() != last_urgent_state:
                sent_at, last_urgent_state = time.monotonic(), agent.urgent_state()
                if progress := agent.progress():
                    message.progress.CopyFrom(progress)
                await self._send(call, message)
            await wait_for_event(
                agent.changed, sent_at + self._heartbeat_seconds - time.monotonic()
            )

    async def _send_stacks(self, call: _Call, requests: asyncio.Queue[StacksRequest]) -> None:
        """One at a time, and apart from assignments, which must not wait for it."""
        while True:
            request = await requests.get()
            stacks = await self._agent.stacks(request)
            stacks.id = request.id
            await self._send(call, pb.AgentMessage(stacks=stacks))

    async def _receive(
        self,
        call: _Call,
        publisher: Publisher,
        requests: asyncio.Queue[StacksRequest],
        credentials: grpc.ChannelCredentials,
    ) -> None:
        async for message in call:
            if not self._is_attached:
                self._is_attached = True
                log.info("controller_attached", controller=self._address)
            if message.HasField("assignment"):
                self._heartbeat_seconds = max(0.1, message.assignment.heartbeat_seconds)
                self._agent.assign(message.assignment)
            elif message.HasField("telemetry_address"):
                publisher.send_to(message.telemetry_address)
            elif message.HasField("log_request"):
                chunk = self._agent.runner.read_log(message.log_request)
                await self._send(call, pb.AgentMessage(log_chunk=chunk))
            elif message.HasField("history_request"):
                samples = self._agent.monitor.last_hour.samples()
                history = pb.History(id=message.history_request.id, samples=samples)
                await self._send(call, pb.AgentMessage(history=history))
            elif message.HasField("shell_order"):
                self._agent.shells.open(message.shell_order, self._address, credentials)
            elif message.HasField("stacks_request") and not requests.full():
                requests.put_nowait(message.stacks_request)


def _is_news(report: pb.Report, last: pb.Report | None, *, is_due: bool) -> bool:
    """A run's new generation waits for a heartbeat, or every member would call during a swap."""
    if is_due or last is None or len(report.runs) != len(last.runs):
        return report != last
    expected = copy.copy(last)
    for old, new in zip(expected.runs, report.runs, strict=True):
        old.generation = new.generation
    return report != expected
