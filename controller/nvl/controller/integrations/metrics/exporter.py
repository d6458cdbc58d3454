"""Serving `/metrics`. A scrape is made and sent in short turns, between which steps go on."""

import asyncio
import itertools
import time
from collections.abc import Callable, Iterable

import prometheus_client
import structlog
from aiohttp import web

from nvl.controller.config.metrics import MetricsConfig
from nvl.controller.integrations.metrics import state
from nvl.controller.integrations.metrics.gpus import Gpus
from nvl.controller.integrations.metrics.links import Links, Tables
from nvl.controller.integrations.metrics.page import Metric, Page
from nvl.controller.integrations.metrics.timings import Timings
from nvl.controller.store.writer import Writer

log = structlog.get_logger()

_MAX_SCRAPES = 4
_SCRAPE_SECONDS = 120
_TURN_SECONDS = 0.0002
_RETRY_SECONDS = 5
_CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

INBOX = Metric("nvl_inbox_inputs", "Reports and commands that wait for the next step.")
STORE = Metric("nvl_store_up", "0 while the store cannot be written.")

prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]


class Exporter:
    def __init__(
        self, config: MetricsConfig, writer: Writer, tables: Tables, more: Callable[[Page], None]
    ) -> None:
        """`more` adds other parts' series to each scrape."""
        self._config, self._writer, self._tables, self._more = config, writer, tables, more
        self._tls = config.ssl_context()
        self._timings = Timings()
        self._scrapes = asyncio.Semaphore(_MAX_SCRAPES)
        self.problem = ""

    async def run(self) -> None:
        app = web.Application()
        app.router.add_get("/metrics", self._scrape, allow_head=False)
        runner = web.AppRunner(
            app, access_log=None, shutdown_timeout=0.1, handler_cancellation=True
        )
        await runner.setup()
        self._writer.watchers.append(self._timings.watch)
        try:
            while not await self._listen(runner):
                await asyncio.sleep(_RETRY_SECONDS)
            await asyncio.Event().wait()
        finally:
            self._writer.watchers.remove(self._timings.watch)
            await runner.cleanup()

    async def _listen(self, runner: web.AppRunner) -> bool:
        """A port that is taken is no reason to stop recovering jobs."""
        host, _, port = self._config.listen.rpartition(":")
        site = web.TCPSite(runner, host.strip("[]"), int(port), ssl_context=self._tls)
        try:
            await site.start()
        except (OSError, UnicodeError) as error:
            await site.stop()
            if not self.problem:
                log.error("metrics_not_served", listen=self._config.listen, cause=str(error))
            self.problem = f"metrics.listen: cannot listen on {self._config.listen}: {error}"
            return False
        self.problem = ""
        return True

    async def _scrape(self, request: web.Request) -> web.StreamResponse:
        if self._scrapes.locked():
            raise web.HTTPServiceUnavailable(text=f"{_MAX_SCRAPES} scrapes are under way\n")
        async with self._scrapes:
            page, links, gpus = Page(), Links(), Gpus()
            page.add(INBOX, self._writer.backlog)
            page.add(STORE, not self._writer.problem)
            self._more(page)
            await state.describe(self._writer, page)
            await links.gather(self._writer, self._tables, page)
            await gpus.gather(self._writer, self._tables, page)
            timings = prometheus_client.generate_latest(self._timings.registry).decode()
            per_link = links.pieces() if self._config.per_link else ()
            response = web.StreamResponse(headers={"Content-Type": _CONTENT_TYPE})
            try:
                async with asyncio.timeout(_SCRAPE_SECONDS):
                    await response.prepare(request)
                    pieces = itertools.chain([timings], page.pieces(), gpus.pieces(), per_link)
                    await _send(self._writer, response, pieces)
            except OSError:
                # Half a page must not pass for a whole one.
                if request.transport:
                    request.transport.abort()
            return response


async def _send(writer: Writer, response: web.StreamResponse, pieces: Iterable[str]) -> None:
    batch, began = [], time.perf_counter()
    for piece in pieces:
        batch.append(piece)
        if time.perf_counter() - began > _TURN_SECONDS:
            await response.write("".join(batch).encode())
            await asyncio.sleep(0)
            # The store's thread needs the interpreter to commit, and a busy loop keeps it waiting.
            async with writer.reading():
                pass
            batch, began = [], time.perf_counter()
    await response.write("".join(batch).encode())
