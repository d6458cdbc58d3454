"""A gRPC channel for clients that finds the leader, sets deadlines and explains errors.

With several controllers, a call that is cut off is made again. That is safe: each attempt carries
the same id, by which any leader knows a change that has been made already.
"""

import contextlib
import os
import queue
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from nvl.common.errors import BadInput, Denied, NvlError, Unreachable
from nvl.common.tls import CALL_ID, CHANNEL_OPTIONS, LEADER_SERVICE, NOT_LEADING, TlsConfig

# A caller that waits out a controller's restart should notice its return at once.
_OPTIONS = [
    *CHANNEL_OPTIONS,
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
]
_PROBE_SECONDS = 1


class LeaderChannel:
    def __init__(self, addresses: Sequence[str], tls: TlsConfig, timeout_seconds: float) -> None:
        credentials = tls.channel_credentials()
        self._channels = {a: grpc.secure_channel(a, credentials, _OPTIONS) for a in addresses}
        self._timeout_seconds = timeout_seconds
        self._leader = addresses[0] if len(self._channels) == 1 else None

    def close(self) -> None:
        for channel in self._channels.values():
            channel.close()

    def unary_unary(self, method: str, **codecs: Any) -> Callable[..., Any]:
        def call(request: Any, timeout: float | None = None) -> Any:
            same = ((CALL_ID, os.urandom(16).hex()),) if len(self._channels) > 1 else None
            return self._call_with_retries(
                lambda to, left: to.unary_unary(method, **codecs).future(request, left, same),
                timeout,
            )

        return call

    def stream_unary(self, method: str, **codecs: Any) -> Callable[..., Any]:
        def call(requests: Iterable[Any], timeout: float | None = None) -> Any:
            repeatable = list(requests) if isinstance(requests, Iterator) else requests
            return self._call_with_retries(
                lambda to, left: to.stream_unary(method, **codecs).future(iter(repeatable), left),
                timeout,
            )

        return call

    def unary_stream(self, method: str, **codecs: Any) -> Callable[..., Any]:
        def call(request: Any, timeout: float | None = None) -> Iterator[Any]:
            """Not made again, since its caller has seen a part of the answer."""
            address, seconds = self.choose(), timeout or self._timeout_seconds
            try:
                yield from self._channels[address].unary_stream(method, **codecs)(request, seconds)
            except grpc.RpcError as error:
                raise to_nvl_error(error, address, seconds) from None

        return call

    def _call_with_retries(
        self, begin: Callable[[grpc.Channel, float], Any], timeout: float | None
    ) -> Any:
        seconds = timeout or self._timeout_seconds
        deadline, is_alone = time.monotonic() + seconds, len(self._channels) == 1
        while True:
            address = self.choose()
            call = begin(self._channels[address], max(deadline - time.monotonic(), _PROBE_SECONDS))
            try:
                return call.result() if is_alone else self._await(call, address)
            except grpc.FutureCancelledError:
                continue
            except grpc.RpcError as error:
                problem = to_nvl_error(error, address, seconds)
            if is_alone or not isinstance(problem, Unreachable):
                raise problem
            self._leader = None
            if time.monotonic() >= deadline:
                raise problem
            time.sleep(0.1)

    def _await(self, call: Any, address: str) -> Any:
        """A frozen leader never answers, so this keeps an eye on the others."""
        while True:
            with contextlib.suppress(grpc.FutureTimeoutError):
                return call.result(_PROBE_SECONDS)
            if successor := self._find_leader([a for a in self._channels if a != address])[0]:
                self._leader = successor
                call.cancel()

    def choose(self) -> str:
        """The leader, or else a controller that can say why there is none."""
        if self._leader:
            return self._leader
        self._leader, standby = self._find_leader(list(self._channels))
        return self._leader or standby or next(iter(self._channels))

    def _find_leader(self, addresses: Sequence[str]) -> tuple[str | None, str | None]:
        """The leader, and another that answered."""
        answers, calls = queue.SimpleQueue[Any](), {}
        request, standby = health_pb2.HealthCheckRequest(service=LEADER_SERVICE), None
        for address in addresses:
            stub: Any = health_pb2_grpc.HealthStub(self._channels[address])
            calls[call := stub.Check.future(request, _PROBE_SECONDS)] = address
            call.add_done_callback(answers.put)
        for _ in calls:
            if (done := answers.get()).exception() is None:
                if done.result().status == health_pb2.HealthCheckResponse.SERVING:
                    return calls[done], standby
                standby = calls[done]
        return None, standby


def to_nvl_error(error: grpc.RpcError, where: str, seconds: float) -> NvlError:
    detail = error.details() or ""
    marks = [each.key for each in error.trailing_metadata() or ()]
    match error.code():
        case grpc.StatusCode.INVALID_ARGUMENT:
            return BadInput(detail)
        case grpc.StatusCode.PERMISSION_DENIED:
            return Denied(detail)
        case grpc.StatusCode.DEADLINE_EXCEEDED:
            return Unreachable(
                f"the controller at {where} did not answer in {seconds:g} s; try again, or raise "
                "timeout_seconds in your config"
            )
        case grpc.StatusCode.UNAVAILABLE if NOT_LEADING in marks:
            return Unreachable(
                f"the controller at {where} is standing by, and jobs run on: {detail}"
            )
        case grpc.StatusCode.UNAVAILABLE | grpc.StatusCode.CANCELLED:
            return Unreachable(f"cannot reach the controller at {where}: {_cause(detail)}")
        case grpc.StatusCode.UNIMPLEMENTED:
            return NvlError(f"the controller at {where} is too old for this command; upgrade it")
    return NvlError(detail)


def _cause(detail: str) -> str:
    """gRPC's own account is long, and buries the part that matters."""
    for sign, cause in (
        ("connection refused", "nothing is listening there; is nvl-controller running?"),
        ("hostname verification", "its certificate is not for that name; issue one with --host"),
        ("not in peer certificate", "its certificate is not for that name; issue one with --host"),
        ("certificate_verify_failed", "its certificate has expired, or is from another authority"),
        (
            "socket closed",
            "it closed the connection; check that it is running, and that your certificate has "
            "not expired",
        ),
    ):
        if sign in detail.lower():
            return cause
    return detail.rpartition("last error: ")[2]
