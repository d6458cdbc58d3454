"""The agent's local socket, which is open while the node's rack belongs to an outside scheduler.

The kernel says who is calling. It serves the prolog and the epilog, the hosts of `nvlctl run`, and
that command's calls to the controller.
"""

import asyncio
import base64
import contextlib
import itertools
import json
import os
import socket
from collections import Counter
from collections.abc import Callable
from typing import Any

import grpc
import structlog

from nvl.agent.findings import Verdict
from nvl.agent.health.monitor import Monitor
from nvl.agent.outside.local_socket import MAX_MESSAGE_BYTES, address_of, peer_uid
from nvl.agent.runs.hosts import Host
from nvl.agent.runs.runner import Runner
from nvl.common.tls import CALLER_UID
from nvl.options.spec import JOB_ID
from nvl.proto.v1 import control_pb2 as pb

log = structlog.get_logger()

_MOST_FOR_A_USER, _MOST_CALLERS = 8, 64
_REQUEST_SECONDS, _CALL_SECONDS, _RETRY_SECONDS = 5, 20, 5
_READING_SECONDS = 5
#: How long a hook waits for the controller to judge a fatal finding.
_JUDGEMENT_SECONDS = 10
_RELAYED = ("StartRun", "FollowRun", "StopRun")


class LocalServer:
    def __init__(
        self, node: str, monitor: Monitor, runner: Runner, on_change: Callable[[], None]
    ) -> None:
        self._node, self._monitor, self._runner, self._on_change = node, monitor, runner, on_change
        #: Set while the agent is attached to a controller.
        self.channel: grpc.aio.Channel | None = None
        #: The controller's last word, which stands while it is away.
        self.orders: pb.OutsideOrders | None = None
        self.has_failed_hook = False
        self._is_wanted = asyncio.Event()
        self._callers = Counter[int]()

    def assign(self, assignment: pb.Assignment) -> None:
        self.orders = assignment.outside if assignment.HasField("outside") else None
        self.has_failed_hook &= bool(assignment.outside.unfit)
        if self.orders is not None:
            self._is_wanted.set()

    async def run(self) -> None:
        await self._is_wanted.wait()
        loop = asyncio.get_running_loop()
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK) as server:
            await self._bind(server)
            async with asyncio.TaskGroup() as tasks:
                while True:
                    try:
                        tasks.create_task(self._serve((await loop.sock_accept(server))[0]))
                    except OSError:
                        await asyncio.sleep(_RETRY_SECONDS)
                    await asyncio.sleep(0)

    async def _bind(self, server: socket.socket) -> None:
        for attempt in itertools.count():
            try:
                server.bind(address_of(self._node))
                server.listen()
                return
            except OSError as error:
                if not attempt:
                    log.error("local_socket_taken", cause=error.strerror)
                await asyncio.sleep(_RETRY_SECONDS)

    async def _serve(self, connection: socket.socket) -> None:
        loop, uid = asyncio.get_running_loop(), peer_uid(connection)
        is_privileged = uid in (0, os.geteuid())
        self._callers[uid] += 1
        try:
            is_full = self._callers.total() > _MOST_CALLERS
            if not is_privileged and (is_full or self._callers[uid] > _MOST_FOR_A_USER):
                return
            async with asyncio.timeout(_REQUEST_SECONDS):
                request = json.loads(await loop.sock_recv(connection, MAX_MESSAGE_BYTES))
            match request:
                case {"ask": "host", "job_id": str(job_id)} if JOB_ID.fullmatch(job_id):
                    with self._runner.hosted_by(Host(job_id, uid, connection)):
                        await loop.sock_recv(connection, 1)
                    return
                case {"ask": "fitness"}:
                    answer = {"unfit": await self._why_unfit(is_hook=is_privileged)}
                case {"ask": str(method), "request": str(body)} if method in _RELAYED:
                    answer = await self._relay(method, base64.b64decode(body), uid)
                case _:
                    answer = {"code": "UNIMPLEMENTED", "error": "the agent knows no such request"}
            await loop.sock_sendall(connection, json.dumps(answer).encode())
        except (OSError, ValueError, RecursionError):
            pass
        finally:
            connection.close()
            self._callers -= Counter([uid])

    async def _why_unfit(self, *, is_hook: bool) -> str:
        """A crash often comes before its cause is logged, so the hardware is read afresh."""
        monitor = self._monitor
        if is_hook:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(asyncio.shield(monitor.refresh()), _READING_SECONDS)
        conditions = (finding.verdict for finding in monitor.gpus.health.conditions)
        is_suspect = Verdict.FATAL in (monitor.journal.worst, *conditions)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_JUDGEMENT_SECONDS):
                while is_suspect and self.channel and self.orders and not self.orders.unfit:
                    await asyncio.sleep(0.05)
        unfit = self.orders.unfit if self.orders else ""
        if unfit and is_hook:
            self.has_failed_hook = True
            self._on_change()
        return unfit

    async def _relay(self, method: str, request: bytes, uid: int) -> dict[str, Any]:
        if self.channel is None:
            return {"code": "UNAVAILABLE", "error": "its agent is not connected to the controller"}
        try:
            call: Any = self.channel.unary_unary(f"/nvl.proto.v1.Runs/{method}")
            made = call(request, timeout=_CALL_SECONDS, metadata=((CALLER_UID, str(uid)),))
            # Closing the channel cancels the call, which must not look like this task's own end.
            await asyncio.wait([answer := asyncio.ensure_future(made)])
            if answer.cancelled():
                return {"code": "UNAVAILABLE", "error": "its agent has lost the controller"}
            return {"answer": base64.b64encode(answer.result()).decode()}
        except grpc.aio.AioRpcError as error:
            return {"code": error.code().name, "error": error.details() or ""}
        except grpc.aio.UsageError:
            return {"code": "UNAVAILABLE", "error": "its agent has lost the controller"}
