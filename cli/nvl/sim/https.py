"""Serving simulated devices on a loopback port, with their folder's certificate and login."""

import base64
import ssl
from collections.abc import Awaitable, Callable
from pathlib import Path

from aiohttp import web

GARBAGE = b"\x1b[2J<html>\xff\x00"


def authorization(home: Path) -> str:
    """The header of a request that has the right login."""
    return f"Basic {base64.b64encode((home / 'login').read_bytes().strip()).decode()}"


async def listen(
    home: Path, answer: Callable[[web.Request], Awaitable[web.Response]]
) -> web.AppRunner:
    """A request's path is `/{host}/{path}`. Returns once it is listening."""
    app = web.Application()
    app.router.add_route("*", "/{host}/{path:.+}", answer)
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(home / "tls.crt", home / "tls.key")
    port = int((home / "port").read_text())
    await web.TCPSite(runner, "127.0.0.1", port, ssl_context=context).start()
    return runner
