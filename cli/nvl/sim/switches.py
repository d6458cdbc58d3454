"""Each rack's nine NVSwitch trays, behind NVUE's REST API and NMX-T on one loopback port."""

import asyncio
from collections.abc import Callable, Mapping
from typing import Any

from aiohttp import web

from nvl.common.nvl72 import GPU_ADDRESSES, TRAYS_PER_RACK, Place
from nvl.sim import https
from nvl.sim.hardware import Hardware
from nvl.sim.layout import SimDir, SwitchTrouble

_CHIPS_PER_TRAY = 2
_PORTS_PER_CHIP = TRAYS_PER_RACK * len(GPU_ADDRESSES)
_UP = {"state": {"up": {}}, "diagnostics": {"0": {"status": "No issue was observed"}}}
_DOWN = {"state": {"down": {}}, "diagnostics": {"2": {"status": "Negotiation failure"}}}


class _Switch:
    def __init__(self, name: str, rack: int, number: int, trays: list[Hardware]) -> None:
        self._name = name
        self.rack, self._number = rack, number
        self.is_primary = number == 0
        self._trays = trays
        self._chips = range(number * _CHIPS_PER_TRAY, (number + 1) * _CHIPS_PER_TRAY)

    @property
    def trouble(self) -> SwitchTrouble | None:
        """It strikes a rack's first tray alone."""
        return self._trays[0].switch_trouble if self.is_primary else None

    def system(self) -> Any:
        return {"hostname": self._name}

    def platform(self) -> Any:
        return {
            "product-name": "N5400_LD",
            "serial-number": f"MT25{self.rack:04}X{self._number:03}",
        }

    def firmware(self) -> Any:
        versions = {"ASIC": "35.2014.1652", "BIOS": "0ACTV_00.01.012", "transceiver": "N/A"}
        return {part: {"actual-firmware": version} for part, version in versions.items()}

    def health(self) -> Any:
        dead = self._trays[0].dead_chips
        issues = {
            f"ASIC{n}": "is not responding" for n, chip in enumerate(self._chips, 1) if chip in dead
        }
        if self.trouble is SwitchTrouble.FAN:
            issues["FAN2/1"] = "speed is out of range"
        return {
            "status": "Not OK" if issues else "OK",
            "status-led": "amber" if issues else "green",
            "issues": {part: {"issue": f"{part} {text}"} for part, text in issues.items()},
        }

    def apps(self) -> Any:
        names = ("nmx-controller", "nmx-telemetry") if self.is_primary else ()
        return {name: {"status": "ok", "reason": ""} for name in names}

    def partitions(self) -> Any:
        partition = {"name": "Default Partition", "health": "healthy", "num-gpus": _PORTS_PER_CHIP}
        return {"32766": partition} if self.is_primary else {}

    def interfaces(self) -> Any:
        ports = enumerate((up for chip in self._chips for up, _ in self._ports(chip)), 1)
        return {"eth0": {"type": "eth"}} | {
            f"acp{n}": {"type": "nvl", "link": _UP if up else _DOWN} for n, up in ports
        }

    def telemetry(self) -> str:
        """Its share of the rack's. The errors are counted at the switch's end of each link."""
        lines = []
        for unit, chip in enumerate(self._chips, 1):
            guid = f"0xb0cf0e{self.rack:06x}{chip:04x}"
            own = f'Node_GUID="{guid}", node_description="MF0;{self._name}:N5400_LD/U{unit}"'
            for port, (up, recoveries) in enumerate(self._ports(chip), 1):
                labels = f'{{Port_Number="{port}", {own}}}'
                lines.append(f"Effective_BER{labels} {'3e-11' if recoveries else '1.5e-254'}\n")
                lines.append(f"Symbol_Errors{labels} {40 * recoveries}\n")
                lines.append(f"Link_Down{labels} {int(not up)}\n")
        return "".join(lines)

    def _ports(self, chip: int) -> list[tuple[bool, int]]:
        """Whether each is up, and its link's recoveries."""
        return [
            (
                tray.is_on
                and not (tray.is_link_training or gpu.is_lost or chip in tray.links_down(index)),
                gpu.recoveries.get(chip, 0),
            )
            for tray in self._trays
            for index, gpu in enumerate(tray.gpus)
        ]


_NVUE: Mapping[str, Callable[[_Switch], Any]] = {
    "nvue_v1/system": _Switch.system,
    "nvue_v1/platform": _Switch.platform,
    "nvue_v1/platform/firmware": _Switch.firmware,
    "nvue_v1/system/health": _Switch.health,
    "nvue_v1/cluster/apps": _Switch.apps,
    "nvue_v1/sdn/partition": _Switch.partitions,
    "nvue_v1/interface": _Switch.interfaces,
}


async def serve(folder: SimDir, trays: Mapping[Place, Hardware]) -> web.AppRunner:
    """Returns once it is listening."""
    switches = {
        name: _Switch(
            name, first.rack, number, [trays[Place(first.rack, n)] for n in range(TRAYS_PER_RACK)]
        )
        for first in trays
        if first.tray == 0
        for number, name in enumerate(first.switch_names)
    }
    login = https.authorization(folder.switches)

    async def answer(request: web.Request) -> web.Response:
        switch, path = switches.get(request.match_info["host"]), request.match_info["path"]
        if switch is None or path not in (*_NVUE, "xcset/nvlink_domain_telemetry"):
            raise web.HTTPNotFound
        while switch.trouble is SwitchTrouble.TIMEOUT and request.transport:
            await asyncio.sleep(0.2)
        if switch.trouble is SwitchTrouble.GARBAGE:
            return web.Response(body=https.GARBAGE)
        if path not in _NVUE:
            if not switch.is_primary:
                raise web.HTTPNotFound
            rack = (other for other in switches.values() if other.rack == switch.rack)
            return web.Response(text="".join(other.telemetry() for other in rack))
        if switch.trouble is SwitchTrouble.LOGIN or request.headers.get("Authorization") != login:
            raise web.HTTPUnauthorized
        is_operational = request.query.get("rev") == "operational"
        return web.json_response(_NVUE[path](switch) if is_operational else {})

    return await https.listen(folder.switches, answer)
