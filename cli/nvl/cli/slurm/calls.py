"""The calls that `nvlctl run` makes: with the user's certificate, or through the node's agent."""

import base64
import os
from collections.abc import Callable
from typing import Literal

from nvl.agent.outside import local_socket
from nvl.client import Client
from nvl.common.client import CONFIG_VARIABLE
from nvl.common.errors import BadInput, Denied, NvlError, Unreachable
from nvl.common.tls import silence_grpc
from nvl.proto.v1 import runs_pb2 as pb
from nvl.proto.v1.runs_pb2_grpc import RunsStub

Method = Literal["StartRun", "FollowRun", "StopRun"]
#: Raises `NvlError`.
Call = Callable[[Method, pb.RunRequest], pb.RunState]

_WAIT_SECONDS = 10
_ERRORS: dict[str, type[NvlError]] = {
    "INVALID_ARGUMENT": BadInput,
    "PERMISSION_DENIED": Denied,
    **dict.fromkeys(("UNAVAILABLE", "DEADLINE_EXCEEDED", "CANCELLED"), Unreachable),
}


class NoAgent(Unreachable):
    pass


def connect() -> Call:
    if not os.environ.get(CONFIG_VARIABLE):
        return _through_agent
    silence_grpc()
    client = Client()

    def call(method: Method, request: pb.RunRequest) -> pb.RunState:
        request.wait_seconds = min(_WAIT_SECONDS, client.config.timeout_seconds * 2 / 3)
        state: pb.RunState = getattr(RunsStub(client.channel), method)(request)
        return state

    return call


def _through_agent(method: Method, request: pb.RunRequest) -> pb.RunState:
    request.wait_seconds = _WAIT_SECONDS
    body = base64.b64encode(request.SerializeToString()).decode()
    try:
        said = local_socket.ask({"ask": method, "request": body}, 3 * _WAIT_SECONDS)
    except OSError as error:
        raise NoAgent(
            f"cannot reach the agent of {local_socket.own_node()} ({error.strerror or error}); run "
            f"this on one of the job's nodes, or set {CONFIG_VARIABLE}"
        ) from None
    if "answer" not in said:
        raise _ERRORS.get(said["code"], NvlError)(said["error"])
    return pb.RunState.FromString(base64.b64decode(said["answer"]))
