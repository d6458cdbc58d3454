"""The etcd client: calls whichever member of the cluster can answer.

aetcd supplies the messages. Its own client has no TLS, and knows only one member.
"""

import asyncio
import contextlib
import itertools
import time
from typing import Any

import grpc
from aetcd import rpc

from nvl.common.errors import NvlError
from nvl.common.tls import CHANNEL_OPTIONS, read_pem
from nvl.controller.config.etcd import EtcdConfig

_OPTIONS = [
    *(option for option in CHANNEL_OPTIONS if option[0] != "grpc.max_receive_message_length"),
    ("grpc.max_receive_message_length", -1),
]
# A member that is cut off from its cluster then refuses at once.
_METADATA = [("hasleader", "true")]
_FIRST_TRY_SECONDS = 0.75
_PASSING = {
    grpc.StatusCode.UNAVAILABLE,
    grpc.StatusCode.DEADLINE_EXCEEDED,
    grpc.StatusCode.CANCELLED,
    grpc.StatusCode.UNKNOWN,
    grpc.StatusCode.INTERNAL,
}
#: Refusals that another member, or a later try, may not repeat.
_BUSY = "rpc not supported for learner", "too many requests"


class EtcdError(Exception):
    pass


class EtcdFull(EtcdError):
    """etcd carries out the request that takes it over its quota, and still answers so."""

    def __init__(self) -> None:
        super().__init__(
            "etcd is full (database space exceeded), so nothing can be changed or recovered; run "
            "`etcdctl compact` and `etcdctl defrag --cluster`, or raise its --quota-backend-bytes, "
            "and then `etcdctl alarm disarm`"
        )


class Etcd:
    """A request may be carried out more than once, and even after its call has failed."""

    def __init__(self, config: EtcdConfig) -> None:
        self._config = config
        self._members: dict[str, tuple[grpc.aio.Channel, dict[str, Any]]] = {}
        self._current = config.endpoints[0]

    async def call(self, method: str, request: Any, seconds: float) -> Any:
        """Tries each member at least once."""
        endpoints = self._config.endpoints
        deadline, causes, tries = time.monotonic() + seconds, dict[str, str](), 0
        while tries < len(endpoints) or time.monotonic() < deadline:
            member, rounds = self._current, tries // len(endpoints)
            try:
                return await self._ask(member, method, request, _FIRST_TRY_SECONDS * (1 + rounds))
            except grpc.aio.AioRpcError as error:
                if "database space exceeded" in (error.details() or ""):
                    raise EtcdFull from None
                if error.code() not in _PASSING and not (error.details() or "").endswith(_BUSY):
                    raise EtcdError(f"etcd refuses: {error.details()}") from None
                causes[member] = _cause(error)
            except (NvlError, asyncio.InvalidStateError) as error:
                causes[member] = str(error)
            tries += 1
            if self._current == member:
                self._current = endpoints[(endpoints.index(member) + 1) % len(endpoints)]
                await self._hang_up(member)
            await asyncio.sleep(0 if tries % len(endpoints) else 0.1)
        told = "; ".join(f"{member} {cause}" for member, cause in sorted(causes.items()))
        raise EtcdError(f"etcd has no quorum that it can reach ({told})")

    async def call_each(self, method: str, request: Any, seconds: float) -> None:
        """For slow maintenance: one member after another, and none is asked twice."""
        for member in self._config.endpoints:
            with contextlib.suppress(grpc.aio.AioRpcError, NvlError, asyncio.InvalidStateError):
                await self._ask(member, method, request, seconds)

    async def open_members(self) -> list[str]:
        """Those that show our keys to a caller with no certificate."""
        if (tls := self._config.tls) is None:
            return [*self._config.endpoints]
        anonymous = grpc.ssl_channel_credentials(read_pem(tls.ca))
        request = rpc.RangeRequest(key=self._config.key("leader"), serializable=True)

        async def is_open(member: str) -> bool:
            async with grpc.aio.secure_channel(member, anonymous, _OPTIONS) as channel:
                with contextlib.suppress(grpc.aio.AioRpcError):
                    return bool(await rpc.KVStub(channel).Range(request, timeout=2))
            return False

        found = await asyncio.gather(*map(is_open, self._config.endpoints))
        return [*itertools.compress(self._config.endpoints, found)]

    async def close(self) -> None:
        for member in list(self._members):
            await self._hang_up(member)

    async def _ask(self, member: str, method: str, request: Any, seconds: float) -> Any:
        if member not in self._members:
            tls = self._config.tls
            channel = (
                grpc.aio.secure_channel(member, tls.channel_credentials(), _OPTIONS)
                if tls
                else grpc.aio.insecure_channel(member, _OPTIONS)
            )
            stubs = rpc.KVStub(channel), rpc.LeaseStub(channel), rpc.MaintenanceStub(channel)
            self._members[member] = channel, {k: v for s in stubs for k, v in vars(s).items()}
        send = self._members[member][1][method]
        is_stream = method == "LeaseKeepAlive"
        call = send(iter([request]) if is_stream else request, timeout=seconds, metadata=_METADATA)
        try:
            answer = await (call.read() if is_stream else call)
        except asyncio.CancelledError:
            # Another caller has hung up on this member, unless it is we who are cancelled.
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            answer = grpc.aio.EOF
        finally:
            call.cancel()
        if answer is grpc.aio.EOF:
            raise NvlError("did not answer")
        return answer

    async def _hang_up(self, member: str) -> None:
        """The next channel waits out no back-off, and reads the certificate afresh."""
        if found := self._members.pop(member, None):
            await found[0].close(None)


def _cause(error: grpc.aio.AioRpcError) -> str:
    detail = error.details() or ""
    if error.code() is grpc.StatusCode.DEADLINE_EXCEEDED:
        return "did not answer"
    if "no leader" in detail:
        return "has no leader"
    return "is down" if "refused" in detail.lower() else detail.rpartition("last error: ")[2][:120]
