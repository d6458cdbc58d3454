"""Asking one NVSwitch tray how it is, over NVUE's REST API and NMX-T. It is only ever read."""

import asyncio
import base64
import time
from collections.abc import Callable
from http import HTTPStatus
from typing import TypeVar

import aiohttp

from nvl.controller.config.http import REQUEST_ERRORS, why_failed
from nvl.controller.config.switches import HOST, SwitchesConfig
from nvl.controller.integrations.switches import nmx, nvue
from nvl.controller.integrations.switches.nmx import Scrape
from nvl.controller.integrations.switches.nvue import Answer, Apps, Ports, Unknown

T = TypeVar("T")

MAX_ANSWER_BYTES = 8 << 20
NOT_ASKED = Unknown("it has not been asked yet")
# Without this, NVUE answers with what is configured and not with what is.
_OPERATIONAL = "rev=operational"
_PORTS = "&filter_=type=nvl&include=/*/link/state&include=/*/link/diagnostics"
_TELEMETRY = "xcset/nvlink_domain_telemetry"
# A switch locks an account after a few bad logins.
_REFUSED_SECONDS = 900
_PIECE_BYTES = 64 << 10


class SwitchTray:
    def __init__(self, name: str, chips: range, config: SwitchesConfig) -> None:
        self.name = name
        #: The rack's numbers for its chips.
        self.chips = chips
        self._config = config
        #: None where it lists nothing.
        self.answers: dict[str, Answer | Unknown | None] = dict.fromkeys(
            ("health", "apps", "partitions"), NOT_ASKED
        )
        self.ports: Ports | Unknown = NOT_ASKED
        #: It says that it runs NMX-T.
        self.is_primary = False
        self._host_name = ""
        self._refused = ("", 0.0)

    def is_called(self, host: str) -> bool:
        own = self._host_name or self.name
        return bool(host) and own.lower().partition(".")[0] == host.lower().partition(".")[0]

    async def poll(self, session: aiohttp.ClientSession) -> None:
        """One question at a time, which is how NVUE answers anyway."""
        answers, size = self.answers, self._config.ports_per_chip
        answers["health"] = await self._ask(session, "system/health", nvue.health)
        apps = await self._ask(session, "cluster/apps", nvue.apps)
        answers["apps"], self.is_primary = Apps(apps) if isinstance(apps, Unknown) else apps
        answers["partitions"] = await self._ask(session, "sdn/partition", nvue.partitions)
        self.ports = await self._ask(
            session, "interface", lambda body: nvue.ports(body, size), _PORTS
        )

    async def ask_host_name(self, session: aiohttp.ClientSession) -> None:
        """NMX-T knows a tray by that, and the config may know it by an address."""
        if isinstance(name := await self._ask(session, "system", nvue.host_name), str):
            self._host_name = name

    async def scrape(self, session: aiohttp.ClientSession) -> Scrape | Unknown:
        url = f"{(self._config.nmxt_url or '').replace(HOST, self.name)}/{_TELEMETRY}"
        scrape = Scrape()
        if failure := await self._get(session, url, "", scrape.feed, nmx.MAX_BYTES):
            return failure
        try:
            scrape.finish()
        except ValueError as error:
            return _bad_answer(error)
        return scrape

    async def _ask(
        self,
        session: aiohttp.ClientSession,
        path: str,
        parse: Callable[[bytes], T],
        query: str = "",
    ) -> T | Unknown:
        try:
            login = self._config.login()
        except ValueError as error:
            return Unknown(str(error))
        if login == self._refused[0] and time.monotonic() < self._refused[1]:
            return Unknown("it refused the login")
        base, body = self._config.nvue_url.replace(HOST, self.name), bytearray()
        url = f"{base}/nvue_v1/{path}?{_OPERATIONAL}{query}"
        if failure := await self._get(session, url, login, body.extend, MAX_ANSWER_BYTES):
            return failure
        try:
            return await asyncio.to_thread(parse, bytes(body))
        except ValueError as error:
            return _bad_answer(error)

    async def _get(
        self,
        session: aiohttp.ClientSession,
        url: str,
        login: str,
        take: Callable[[bytes], None],
        most_bytes: int,
    ) -> Unknown | None:
        """Hands the answer to `take` as it arrives, which may refuse it with a ValueError."""
        headers = (
            {"Authorization": f"Basic {base64.b64encode(login.encode()).decode()}"} if login else {}
        )
        try:
            async with session.get(url, headers=headers, allow_redirects=False) as response:
                if login and response.status == HTTPStatus.UNAUTHORIZED:
                    self._refused = login, time.monotonic() + _REFUSED_SECONDS
                    return Unknown("it refused the login")
                if response.status != HTTPStatus.OK:
                    return Unknown(f"it answered HTTP {response.status}")
                size = 0
                async for piece in response.content.iter_chunked(_PIECE_BYTES):
                    if (size := size + len(piece)) > most_bytes:
                        return Unknown(f"its answer is over {most_bytes >> 20} MiB")
                    try:
                        take(piece)
                    except ValueError as error:
                        return _bad_answer(error)
                    # Pieces that have already arrived would otherwise keep the controller waiting.
                    await asyncio.sleep(0)
        except REQUEST_ERRORS as error:
            return Unknown(why_failed(error, self._config.timeout_seconds))
        return None


def _bad_answer(error: ValueError) -> Unknown:
    return Unknown(f"its answer cannot be parsed: {error}")
