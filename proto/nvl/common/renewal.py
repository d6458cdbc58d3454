"""Renewing and reloading the certificate of an agent or a telemetry worker."""

import asyncio
import contextlib
import random
import time

import grpc
import structlog

from nvl.common.errors import NvlError
from nvl.common.files import replace_file
from nvl.common.tls import Material, TlsConfig
from nvl.proto.v1.access_pb2 import RenewRequest
from nvl.proto.v1.access_pb2_grpc import AccessStub

log = structlog.get_logger()

_LOOK_SECONDS = 10
_RETRY_SECONDS = 300


async def until_replaced(tls: TlsConfig, in_use: Material) -> None:
    """Returns once the files hold a whole new set, whoever put it there."""
    while True:
        await asyncio.sleep(_LOOK_SECONDS * random.uniform(0.8, 1))
        with contextlib.suppress(NvlError, ValueError):
            if tls.read() != in_use:
                tls.check()
                log.info("certificate_reloaded")
                return


async def until_renewed(tls: TlsConfig, channel: grpc.aio.Channel, first_seconds: float) -> None:
    """The controller says when it is due, so this node's clock has no say."""
    ask_at = time.monotonic() + first_seconds * random.uniform(0.2, 1)
    while True:
        await asyncio.sleep(ask_at - time.monotonic())
        ask_at = time.monotonic() + _RETRY_SECONDS
        try:
            answer = await AccessStub(channel).Renew(RenewRequest(), timeout=60)
            if answer.certificate:
                replace_file(tls.cert, answer.certificate, mode=0o644, durable=True)
                log.info("certificate_renewed", expires_at=answer.expires_at.ToJsonString())
                return
            ask_at = time.monotonic() + max(1, answer.ask_again_seconds)
        except grpc.aio.AioRpcError as error:
            if error.code() not in (grpc.StatusCode.UNIMPLEMENTED, grpc.StatusCode.UNAVAILABLE):
                log.warning("certificate_not_renewed", cause=error.details())
        except OSError as error:
            log.warning("certificate_not_renewed", cause=f"cannot write {tls.cert}: {error}")
