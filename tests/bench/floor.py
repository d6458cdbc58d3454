"""A bare grpc.aio server: the least that a swap could cost, and that agents' messages could."""

import asyncio
import contextlib
import sqlite3
import subprocess
import sys
from pathlib import Path

import grpc

from nvl.common.service import raise_open_file_limit
from nvl.common.tls import TlsConfig
from nvl.controller.rpc.interceptor import SERVER_OPTIONS
from nvl.pki.authority import tls_table

REPORT, WATCH = "/Floor/Report", "/Floor/Watch"


async def serve(folder):
    db = sqlite3.connect(folder / "floor.sqlite", isolation_level=None)
    db.executescript("PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL")
    db.execute("CREATE TABLE IF NOT EXISTS log (entry)")
    watcher = asyncio.Future()

    async def watch(_, context):
        watcher.set_result(context)
        await asyncio.Future()

    async def report(messages, _):
        async for message in messages:
            db.execute("INSERT INTO log VALUES (?)", (message,))
            await (await watcher).write(message)

    async def discard(messages, _):
        async for _ in messages:
            pass

    services = {
        "Floor": {"Report": report, "Watch": watch},
        "nvl.proto.v1.Control": {"Attach": discard},
        "nvl.proto.v1.Telemetry": {"Publish": discard},
    }
    handlers = [
        grpc.method_handlers_generic_handler(
            service,
            {name: grpc.stream_stream_rpc_method_handler(call) for name, call in calls.items()},
        )
        for service, calls in services.items()
    ]
    server = grpc.aio.server(handlers=handlers, options=SERVER_OPTIONS)
    ca, key, cert = TlsConfig(**tls_table(f"{folder}/pki/controller")).read()
    credentials = grpc.ssl_server_credentials([(key, cert)], ca, require_client_auth=True)
    print(server.add_secure_port("127.0.0.1:0", credentials), flush=True)
    await server.start()
    await asyncio.to_thread(sys.stdin.read)
    await server.stop(None)


@contextlib.contextmanager
def running(folder):
    """Yields its process and address."""
    command = [sys.executable, "-m", "tests.bench.floor", folder]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        try:
            yield server, f"127.0.0.1:{int(server.stdout.readline())}"
        finally:
            server.kill()


if __name__ == "__main__":
    raise_open_file_limit()
    asyncio.run(serve(Path(sys.argv[1])))
