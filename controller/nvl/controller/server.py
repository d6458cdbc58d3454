"""The controller's process: it serves all the time, and leads whenever the store lets it."""

import asyncio
import contextlib
import gc
import socket

import grpc
import structlog
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from nvl.common import service
from nvl.common.errors import NvlError
from nvl.controller import garbage
from nvl.controller.config.controller import ControllerConfig
from nvl.controller.config.settings import Settings
from nvl.controller.rpc.interceptor import ALLOWED, SERVER_OPTIONS, Interceptor
from nvl.controller.rpc.term_services import TermServices
from nvl.controller.store.archive.keeper import Archive
from nvl.controller.store.interface import Deposed, Store
from nvl.controller.store.local_notes import StoreNotes
from nvl.controller.store.sqlite import SqliteStore
from nvl.controller.term import Term

log = structlog.get_logger()

STORE_FILE = "store.sqlite"

_SERVICES = sorted({name.partition("/")[0] for name in ALLOWED if name.startswith("nvl.")})


async def serve(settings: Settings) -> None:
    """Run until SIGTERM or SIGINT."""
    config = settings.config
    notes = StoreNotes(config.tls.cert.parent, config.state_dir)
    with (
        service.own_state_dir(config.state_dir, 0o700),
        _open_store(config, notes) as store,
        contextlib.closing(Archive(lambda: settings.config)) as archive,
    ):
        interceptor, checks = (
            Interceptor(TermServices("it is starting")),
            health.aio.HealthServicer(),
        )
        server = grpc.aio.server(interceptors=[interceptor], options=SERVER_OPTIONS)
        try:
            await checks.set("", health_pb2.HealthCheckResponse.SERVING)
            await _announce(checks, is_leading=False)
            health_pb2_grpc.add_HealthServicer_to_server(checks, server)
            standard = [health.SERVICE_NAME, reflection.SERVICE_NAME]
            reflection.enable_server_reflection([*_SERVICES, *standard], server)
            _listen(server, settings)
            await server.start()
            # A lone controller is ready once it leads; one of several, once it can.
            ready = asyncio.Event()
            await service.run_together(
                _lead(store, notes, archive, settings, interceptor, checks, ready),
                archive.run(),
                notes.follow(store),
                service.until_stopped(None if config.etcd else ready),
                settings.run(),
                garbage.collect_young(),
                garbage.collect_old(),
            )
        finally:
            await server.stop(grace=None)
        log.info("stopped")


def _open_store(
    config: ControllerConfig, notes: StoreNotes
) -> contextlib.AbstractContextManager[Store]:
    if config.etcd is None:
        return contextlib.closing(SqliteStore(config.state_dir / STORE_FILE, notes.latest_turn))
    from nvl.controller.store.etcd import EtcdStore

    name = f"{socket.gethostname()}:{config.listen.rpartition(':')[2]}"
    return contextlib.nullcontext(EtcdStore(config.etcd, name, latest=notes.latest_turn))


async def _lead(
    store: Store,
    notes: StoreNotes,
    archive: Archive,
    settings: Settings,
    interceptor: Interceptor,
    checks: health.aio.HealthServicer,
    ready: asyncio.Event,
) -> None:
    def stand_by(why: str) -> None:
        if why != interceptor.term_services.closed_for:
            log.info("standing_by", cause=why)
        interceptor.term_services = TermServices(why)

    async def serve_term() -> None:
        term, why = await Term.begin(store, notes, archive, settings), "it is stopping"
        try:
            interceptor.term_services = term.term_services
            await _announce(checks, is_leading=True)
            config = settings.config
            log.info("serving", listen=config.listen, mode=config.mode, term=term.number)
            ready.set()
            await service.run_together(term.run(), store.hold())
        except Deposed as error:
            why = str(error)
        finally:
            stand_by(why)
            term.term_services.close(why)
            await _announce(checks, is_leading=False)

    while True:
        try:
            async with store.leading(stand_by):
                await serve_term()
        except Deposed as error:
            stand_by(str(error))
        # A store that takes a leader but no commit, as a full etcd may, must not be hammered.
        await asyncio.sleep(0.1)
        # A term's parts refer to each other, and would stay in memory beside the next term's.
        gc.collect()


async def _announce(checks: health.aio.HealthServicer, *, is_leading: bool) -> None:
    """Agents and clients find the leader by this."""
    answers = health_pb2.HealthCheckResponse
    for name in _SERVICES:
        await checks.set(name, answers.SERVING if is_leading else answers.NOT_SERVING)


def _listen(server: grpc.aio.Server, settings: Settings) -> None:
    address = settings.config.listen
    try:
        server.add_secure_port(address, settings.server_credentials())
    except RuntimeError:
        raise NvlError(
            f"listen: cannot listen on {address}; check that the address is this "
            "machine's and that nothing else uses the port"
        ) from None
