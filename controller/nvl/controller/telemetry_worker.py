"""The `nvl-telemetry` program: takes some racks' counters, and sends the leader a digest.

A gRPC message costs far more than what is in it. So the leader gets a few large ones a second: the
ports' latest counters, which only it can judge across racks, and the other tables thinned out.
"""

import argparse
import asyncio
import time
from collections.abc import AsyncIterator, Iterator
from typing import Any, cast

import grpc
import structlog

from nvl.common import renewal, service
from nvl.common.config import load_config
from nvl.common.errors import NvlError
from nvl.common.leader_watch import LeaderWatch, dial
from nvl.common.logs import configure_logging
from nvl.common.tables import Table, pack
from nvl.common.tls import Material
from nvl.controller.agents.telemetry import Kind, Telemetry
from nvl.controller.config.worker import WorkerConfig
from nvl.controller.rpc.interceptor import SERVER_OPTIONS, Interceptor
from nvl.controller.rpc.term_services import TermServices
from nvl.proto.v1 import telemetry_pb2 as pb
from nvl.proto.v1.telemetry_pb2_grpc import RelayStub, add_TelemetryServicer_to_server

log = structlog.get_logger()

_DIGEST_SECONDS = 1
#: Small, so that a fault never waits long for the leader to read one.
_DIGEST_BYTES = 100_000
_THINNED_SECONDS = 20


class Digester:
    """What one stream to the leader has yet to be told."""

    def __init__(self, telemetry: Telemetry) -> None:
        self._telemetry, self._shed = telemetry, telemetry.shed
        self._sent: dict[str, dict[Kind, tuple[Table, float]]] = {}

    def digests(self) -> Iterator[pb.Digest]:
        feeds, now = dict(self._telemetry.feeds), time.monotonic()
        digest, size = pb.Digest(ended=self._sent.keys() - feeds.keys()), 0
        digest.shed, self._shed = self._telemetry.shed - self._shed, self._telemetry.shed
        self._sent = {node: self._sent.get(node, {}) for node in feeds}
        for node, feed in feeds.items():
            sample, sent = None, self._sent[node]
            for kind, latest in list(feed.latest.items()):
                last, at = sent.get(kind, (None, now - _THINNED_SECONDS))
                if latest.table is not last and (kind == "ports" or now >= at + _THINNED_SECONDS):
                    sample = sample or digest.samples.add(node=node).sample
                    getattr(sample, kind).CopyFrom(packed := pack(latest.table, last))
                    size += packed.ByteSize() + len(node)
                    # Rates take two tables, so the first is not thinned after.
                    sent[kind] = latest.table, now if last else at
                # After each table: one node's three could be more than the leader takes at once.
                if size >= _DIGEST_BYTES:
                    yield digest
                    digest, sample, size = pb.Digest(), None, 0
        yield digest


async def _forward(config: WorkerConfig, telemetry: Telemetry, controllers: LeaderWatch) -> None:
    async def digests() -> AsyncIterator[pb.Digest]:
        yield pb.Digest(address=config.address)
        digester = Digester(telemetry)
        while True:
            for digest in digester.digests():
                yield digest
            await asyncio.sleep(_DIGEST_SECONDS)

    async def call(channel: grpc.aio.Channel) -> None:
        await RelayStub(channel).Forward(digests())

    last_cause = None
    while True:
        leader = await controllers.leader()
        channel = controllers.channels[leader]
        try:
            await service.run_together(
                call(channel),
                controllers.until_leader_changes(leader),
                renewal.until_renewed(config.tls, channel, 60),
            )
        except grpc.aio.AioRpcError as error:
            if error.details() != last_cause:
                log.warning("controller_lost", controller=leader, cause=error.details())
            last_cause = error.details()
        await asyncio.sleep(1)


async def _serve(config: WorkerConfig, material: Material, ready: asyncio.Event) -> None:
    """Until the certificate is replaced. Agents then connect again."""
    telemetry, interceptor = Telemetry(lambda *_: None), Interceptor(TermServices())
    add_TelemetryServicer_to_server(telemetry, cast("Any", interceptor.term_services))
    server = grpc.aio.server(interceptors=[interceptor], options=SERVER_OPTIONS)
    credentials = grpc.ssl_server_credentials([(material.key, material.cert)], material.ca, True)
    try:
        server.add_secure_port(config.listen, credentials)
    except RuntimeError:
        raise NvlError(f"listen: cannot listen on {config.listen}; is the port free?") from None
    try:
        await server.start()
        ready.set()
        async with dial(config.controller, grpc.ssl_channel_credentials(*material)) as controllers:
            await service.run_together(
                telemetry.run(),
                _forward(config, telemetry, controllers),
                renewal.until_replaced(config.tls, material),
            )
    finally:
        await server.stop(grace=None)


async def _run(config: WorkerConfig) -> None:
    async def keep_serving() -> None:
        while True:
            await _serve(config, config.tls.read(), ready)

    ready = asyncio.Event()
    await service.run_together(keep_serving(), service.until_stopped(ready))


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="nvl-telemetry", description="Take a share of the agents' counters off the controller."
    )
    service.add_common_flags(parser, "/etc/nvlctl/telemetry.toml")
    with service.exit_on_error("nvl-telemetry"):
        config = load_config(parser.parse_args().config, WorkerConfig)
        configure_logging(config.log_level)
        service.raise_open_file_limit()
        service.favour_latency()
        asyncio.run(_run(config))


if __name__ == "__main__":
    main()
