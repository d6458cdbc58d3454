"""A bare grpc.aio server: the least that a swap could cost, and that agents' messages could.

It imports nothing of nvlctl, so that its memory is a floor too.
"""

import asyncio
import json
import resource
import sqlite3
import sys
from pathlib import Path

import grpc

REPORT, WATCH = "/Floor/Report", "/Floor/Watch"


async def serve(folder, options, tls):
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
    server = grpc.aio.server(handlers=handlers, options=[*map(tuple, options)])
    ca, key, cert = (Path(tls[name]).read_bytes() for name in ("ca", "key", "cert"))
    credentials = grpc.ssl_server_credentials([(key, cert)], ca, require_client_auth=True)
    print(server.add_secure_port("127.0.0.1:0", credentials), flush=True)
    await server.start()
    await asyncio.to_thread(sys.stdin.read)
    await server.stop(None)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_NOFILE, resource.getrlimit(resource.RLIMIT_NOFILE)[1:] * 2)
    asyncio.run(serve(Path(sys.argv[1]), *json.loads(sys.argv[2])))
