"""The gRPC interceptor: authenticates and authorises every call, and checks its messages."""

import re
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Mapping
from typing import Any, NoReturn

import grpc
import structlog
from cryptography import x509
from google.protobuf.message import DecodeError

from nvl.common.identity import Identity, Role, identify
from nvl.common.tls import CALL_ID, MAX_MESSAGE_BYTES, NOT_LEADING
from nvl.controller.rpc.term_services import Revoked, TermServices
from nvl.controller.store import receipts
from nvl.controller.store.interface import Deposed, StoreError
from nvl.core.state.inputs import Invalid, NotFound, Refused
from nvl.pki.certificates import leaf_of, life_of

log = structlog.get_logger()

Context = grpc.aio.ServicerContext[Any, Any]

SERVER_OPTIONS = [
    # Above our own limit, so that we can name the sender of a merely oversized message.
    ("grpc.max_receive_message_length", 8 * MAX_MESSAGE_BYTES),
    # Two controllers must not share a port unnoticed.
    ("grpc.so_reuseport", 0),
    # With gRPC's defaults, some streams fail when a whole fleet connects at once.
    ("grpc.server.max_pending_requests", 200_000),
    ("grpc.server.max_pending_requests_hard_limit", 200_000),
    ("grpc.server_max_unrequested_time_in_server", 300),
    # Agents ping to notice a dead controller; we ping to drop a dead agent's stream.
    ("grpc.http2.min_ping_interval_without_data_ms", 5000),
    ("grpc.http2.max_ping_strikes", 0),
    ("grpc.keepalive_time_ms", 60_000),
]

_AGENTS, _WORKERS = {Role.AGENT}, {Role.CONTROLLER}
_ADMINS = {Role.ADMIN}
_OPERATORS = {Role.OPERATOR, *_ADMINS}
_USERS = {Role.USER, *_OPERATORS}
_VIEWERS = {Role.VIEWER, *_USERS}

#: By method, or by service. What is not listed is refused.
ALLOWED: Mapping[str, Collection[Role]] = {
    "nvl.proto.v1.Control": _AGENTS,
    "nvl.proto.v1.Telemetry": _AGENTS,
    "nvl.proto.v1.Relay": _WORKERS,
    "nvl.proto.v1.Operator/SubmitJob": _USERS,
    "nvl.proto.v1.Operator/PreviewSubmit": _USERS,
    "nvl.proto.v1.Operator/UpdateJob": _USERS,
    "nvl.proto.v1.Operator/GetJob": _VIEWERS,
    "nvl.proto.v1.Operator/ListJobs": _VIEWERS,
    "nvl.proto.v1.Operator/CancelJob": _USERS,
    "nvl.proto.v1.Operator/ReleaseJob": _USERS,
    "nvl.proto.v1.Operator/ReadLog": _USERS,
    "nvl.proto.v1.Operator/GetStacks": _USERS,
    "nvl.proto.v1.Operator/ListNodes": _VIEWERS,
    "nvl.proto.v1.Operator/ListAgents": _VIEWERS,
    "nvl.proto.v1.Operator/GetNode": _VIEWERS,
    "nvl.proto.v1.Operator/DrainNodes": _OPERATORS,
    "nvl.proto.v1.Operator/PreviewDrain": _OPERATORS,
    "nvl.proto.v1.Operator/UndrainNodes": _OPERATORS,
    "nvl.proto.v1.Operator/MarkNodesDown": _OPERATORS,
    "nvl.proto.v1.Operator/ReportFinding": _OPERATORS | _AGENTS,
    "nvl.proto.v1.Operator/ClearNodes": _OPERATORS,
    "nvl.proto.v1.Operator/RemoveNodes": _OPERATORS,
    "nvl.proto.v1.Operator/GetRack": _VIEWERS,
    "nvl.proto.v1.Operator/RenameRack": _OPERATORS,
    "nvl.proto.v1.Operator/RemoveRack": _OPERATORS,
    "nvl.proto.v1.Operator/ListIncidents": _VIEWERS,
    "nvl.proto.v1.Operator/GetIncident": _VIEWERS,
    "nvl.proto.v1.Operator/NoteIncident": _OPERATORS,
    "nvl.proto.v1.Operator/Pause": _OPERATORS,
    "nvl.proto.v1.Operator/Resume": _OPERATORS,
    "nvl.proto.v1.Operator/GetStatus": _VIEWERS,
    "nvl.proto.v1.Operator/GetTopology": _VIEWERS,
    "nvl.proto.v1.Operator/GetSnapshot": _VIEWERS,
    "nvl.proto.v1.Operator/ListAlerts": _VIEWERS,
    "nvl.proto.v1.Operator/ListEvents": _VIEWERS,
    "nvl.proto.v1.Inventory": _VIEWERS,
    "nvl.proto.v1.Archive": _VIEWERS,
    "nvl.proto.v1.Checks": _USERS,
    "nvl.proto.v1.Checks/ListChecks": _VIEWERS,
    "nvl.proto.v1.Services": _USERS,
    "nvl.proto.v1.Services/GetService": _VIEWERS,
    "nvl.proto.v1.Services/ListServices": _VIEWERS,
    "nvl.proto.v1.Maintenance": _OPERATORS,
    "nvl.proto.v1.Maintenance/GetRollout": _VIEWERS,
    "nvl.proto.v1.Runs": _USERS | _AGENTS,
    "nvl.proto.v1.Shells/OpenShell": _USERS,
    "nvl.proto.v1.Shells/ServeShell": _AGENTS,
    "nvl.proto.v1.Access": _OPERATORS,
    "nvl.proto.v1.Access/Renew": _VIEWERS | _AGENTS | _WORKERS,
    "nvl.proto.v1.Backups": _ADMINS,
    "nvl.proto.v1.Fabric/ImportCabling": _OPERATORS,
    "nvl.proto.v1.Fabric/GetFabricStatus": _VIEWERS,
    "nvl.proto.v1.Fabric/GetHeatmap": _VIEWERS,
    "nvl.proto.v1.Fabric/GetPorts": _VIEWERS,
    "nvl.proto.v1.Fabric/GetJobTraffic": _VIEWERS,
    "nvl.proto.v1.Alerting": _OPERATORS,
    "nvl.proto.v1.Alerting/ListSilences": _VIEWERS,
    "grpc.health.v1.Health": _VIEWERS | _AGENTS | _WORKERS,
    "grpc.reflection.v1alpha.ServerReflection": _VIEWERS | _AGENTS,
    "grpc.reflection.v1.ServerReflection": _VIEWERS | _AGENTS,
}


class Forbidden(Refused):
    pass


class TooLarge(Refused):
    pass


class Superseded(Refused):
    pass


_CODES: Mapping[type[Exception], grpc.StatusCode] = {
    Forbidden: grpc.StatusCode.PERMISSION_DENIED,
    Revoked: grpc.StatusCode.PERMISSION_DENIED,
    Invalid: grpc.StatusCode.INVALID_ARGUMENT,
    TooLarge: grpc.StatusCode.RESOURCE_EXHAUSTED,
    NotFound: grpc.StatusCode.NOT_FOUND,
    Superseded: grpc.StatusCode.ABORTED,
    Refused: grpc.StatusCode.FAILED_PRECONDITION,
    StoreError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    Deposed: grpc.StatusCode.UNAVAILABLE,
}


def caller(context: Context) -> Identity:
    identity = _identity(context)
    if identity is None:
        raise Forbidden("this certificate names no role; `nvlctl pki issue` makes one that does")
    return identity


def certificate_of(context: Context) -> x509.Certificate:
    return leaf_of(next(iter(context.auth_context()["x509_pem_cert"])))


def _identity(context: Context) -> Identity | None:
    return identify(name.decode(errors="replace") for name in context.peer_identities() or ())


class Interceptor(grpc.aio.ServerInterceptor):
    """Takes every call as a raw stream, which is the same on the wire.

    gRPC would otherwise parse a request before its sender is checked, and refuse a bad one
    without telling us.
    """

    def __init__(self, term_services: TermServices) -> None:
        self.term_services = term_services

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> Any:
        method, term_services = handler_call_details.method.lstrip("/"), self.term_services
        standard = await continuation(handler_call_details)
        handler = standard or term_services.handlers.get(method)
        if handler is None and not term_services.closed_for:
            return None

        async def guarded(raw: AsyncIterator[bytes], context: Context) -> None:
            try:
                identity = caller(context)
                _authorise(method, identity)
                if standard:
                    await _serve(standard, raw, context)
                else:
                    async with term_services.visit(identity, life_of(certificate_of(context))):
                        assert handler, "a term that has ended takes no calls"
                        receipts.call.set(_call(identity, context) if handler.unary_unary else "")
                        await _serve(handler, raw, context)
            except (Refused, StoreError, Deposed) as error:
                await _refuse(method, context, error)

        return grpc.stream_stream_rpc_method_handler(
            guarded, response_serializer=handler and handler.response_serializer
        )


def _call(identity: Identity, context: Context) -> str:
    for key, value in context.invocation_metadata() or ():
        if key == CALL_ID:
            if not re.fullmatch("[0-9a-f]{32}", str(value)):
                raise Invalid(f"{CALL_ID} must be 32 random lower-case hexadecimal digits")
            return f"{identity.uri} {value!s}"
    return ""


def _authorise(method: str, identity: Identity) -> None:
    service, _, name = method.partition("/")
    roles = ALLOWED.get(method) or ALLOWED.get(service, ())
    if identity.role not in roles:
        raise Forbidden(
            f"{identity.name} has the role {identity.role}, which may not call {name}; "
            f"that takes {' or '.join(sorted(roles)) or 'no role there is'}"
        )


async def _parsed(raw: AsyncIterator[bytes], parse: Callable[[bytes], Any]) -> AsyncIterator[Any]:
    async for data in raw:
        if len(data) > MAX_MESSAGE_BYTES:
            raise TooLarge(f"a message of {len(data):,} bytes is over {MAX_MESSAGE_BYTES:,}")
        try:
            message = parse(data)
        except DecodeError as error:
            raise Invalid(f"malformed message: {error}") from None
        yield message


async def first(requests: AsyncIterator[Any]) -> Any:
    request = await anext(requests, None)
    if request is None:
        raise Invalid("no request arrived: it was never sent, or was far too large to read")
    return request


async def _serve(handler: Any, raw: AsyncIterator[bytes], context: Context) -> None:
    requests = _parsed(raw, handler.request_deserializer)
    behaviour = (
        handler.unary_unary or handler.unary_stream or handler.stream_unary or handler.stream_stream
    )
    result = behaviour(requests if handler.request_streaming else await first(requests), context)
    if isinstance(result, AsyncIterator):
        async for response in result:
            await context.write(response)
    elif (response := await result) is not None:
        await context.write(response)


async def _refuse(method: str, context: Context, error: Exception) -> NoReturn:
    identity = _identity(context)
    write = log.debug if isinstance(error, NotFound | Deposed) else log.warning
    write(
        "call_refused",
        method=method,
        caller=identity.uri if identity else None,
        peer=context.peer(),
        cause=str(error),
    )
    code = next(code for kind, code in _CODES.items() if isinstance(error, kind))
    marks = ((NOT_LEADING, "true"),) if isinstance(error, Deposed) else ()
    await context.abort(code, str(error)[:1000], marks)
