"""Asking one NVSwitch tray how it is, over NVUE's REST API and NMX-T. It is only ever read."""

import asyncio
import time
from collections.abc import Callable
from typing import TypeVar

import aiohttp

from nvl.controller.config.switches import HOST, SwitchesConfig
from nvl.controller.integrations.devices import Device, DeviceError, bad_answer, stream
from nvl.controller.integrations.switches import nmx, nvue
from nvl.controller.integrations.switches.nmx import Scrape
from nvl.controller.integrations.switches.nvue import Answer, Apps, Ports, Unknown

T = TypeVar("T")

NOT_ASKED = Unknown("it has not been asked yet")
# Without this, NVUE answers with what is configured and not with what is.
_OPERATIONAL = "rev=operational"
_PORTS = "&filter_=type=nvl&include=/*/link/state&include=/*/link/diagnostics"
_TELEMETRY = "xcset/nvlink_domain_telemetry"
_INVENTORY_SECONDS = 3600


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
        self._device = Device(config.credentials_file)
        #: As last read. The firmware is by part.
        self.serial = ""
        self.firmware: dict[str, str] = {}
        self._inventory_at = float("-inf")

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
        if isinstance(self.ports, Unknown):
            # It may be restarting with new firmware.
            self._inventory_at = float("-inf")
        elif time.monotonic() >= self._inventory_at:
            self._inventory_at = time.monotonic() + _INVENTORY_SECONDS
            firmware = await self._ask(session, "platform/firmware", nvue.firmware)
            serial = await self._ask(session, "platform", nvue.serial)
            self.firmware = firmware if isinstance(firmware, dict) else {}
            self.serial = serial if isinstance(serial, str) else ""

    async def ask_host_name(self, session: aiohttp.ClientSession) -> None:
        """NMX-T knows a tray by that, and the config may know it by an address."""
        if isinstance(name := await self._ask(session, "system", nvue.host_name), str):
            self._host_name = name

    async def scrape(self, session: aiohttp.ClientSession) -> Scrape | Unknown:
        url = f"{(self._config.nmxt_url or '').replace(HOST, self.name)}/{_TELEMETRY}"
        scrape = Scrape()
        try:
            await stream(session, url, scrape.feed, nmx.MAX_BYTES)
            scrape.finish()
        except DeviceError as error:
            return Unknown(str(error))
        except ValueError as error:
            return Unknown(str(bad_answer(error)))
        return scrape

    async def _ask(
        self,
        session: aiohttp.ClientSession,
        path: str,
        parse: Callable[[bytes], T],
        query: str = "",
    ) -> T | Unknown:
        base = self._config.nvue_url.replace(HOST, self.name)
        try:
            body = await self._device.ask(session, f"{base}/nvue_v1/{path}?{_OPERATIONAL}{query}")
            return await asyncio.to_thread(parse, body)
        except DeviceError as error:
            return Unknown(str(error))
        except ValueError as error:
            return Unknown(str(bad_answer(error)))
