"""Each tray's BMC, as a Redfish service of the same shape as a GB200's, on one loopback port."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from aiohttp import web

from nvl.common.nvl72 import Place
from nvl.sim import https
from nvl.sim.hardware import Fault, Hardware
from nvl.sim.layout import BmcTrouble, SimDir

_ROOT = "/redfish/v1"
_HOST = f"{_ROOT}/Systems/System_0"
_RESET = f"{_HOST}/Actions/ComputerSystem.Reset"
_DETECTORS = f"{_ROOT}/Chassis/Chassis_0/ThermalSubsystem/LeakDetection/LeakDetectors"
_FIRMWARE = f"{_ROOT}/UpdateService/FirmwareInventory"
_RESETS = {"ForceOff": Fault(power_off=True), "PowerCycle": Fault(reboot=True)}


def _resources(place: Place, hardware: Hardware) -> dict[str, Any]:
    """By path."""
    is_anothers = hardware.bmc_trouble is BmcTrouble.WRONG_TRAY
    serial = Place(place.rack, place.tray + is_anothers).board_serial(0)
    power = "On" if hardware.is_on and not is_anothers else "Off"
    action = {"target": _RESET, "ResetType@Redfish.AllowableValues": [*_RESETS]}
    found: dict[str, Any] = {
        _HOST: {"PowerState": power, "Boot": {}, "Actions": {"#ComputerSystem.Reset": action}},
        f"{_ROOT}/Systems/HGX_Baseboard_0": {"PowerState": "On", "SerialNumber": serial},
        f"{_ROOT}/Chassis/Chassis_0": {},
        f"{_DETECTORS}/ColdPlate": {"DetectorState": "Critical" if hardware.has_leak else "OK"},
        f"{_DETECTORS}/Manifold": {"DetectorState": "OK"},
        f"{_FIRMWARE}/FW_BMC_0": {"Version": "GB200Nvl-25.06-2"},
        f"{_FIRMWARE}/HGX_FW_CPU_0": {"Version": "02.04.14"},
    }
    for path in [*found]:
        collection = found.setdefault(path.rpartition("/")[0], {"Members": []})
        collection["Members"].append({"@odata.id": path})
    return found


async def serve(
    folder: SimDir,
    trays: Mapping[Place, Hardware],
    inject: Callable[[list[str], Fault], Awaitable[object]],
) -> web.AppRunner:
    """Returns once it is listening."""
    places, login = {place.name: place for place in trays}, https.authorization(folder.bmcs)

    async def answer(request: web.Request) -> web.Response:
        if (place := places.get(request.match_info["host"])) is None:
            raise web.HTTPNotFound
        hardware, path = trays[place], f"/{request.match_info['path']}"
        while hardware.bmc_trouble is BmcTrouble.TIMEOUT and request.transport:
            await asyncio.sleep(0.2)
        is_refused = hardware.bmc_trouble is BmcTrouble.LOGIN
        if is_refused or request.headers.get("Authorization") != login:
            raise web.HTTPUnauthorized
        if hardware.bmc_trouble is BmcTrouble.GARBAGE:
            return web.Response(body=https.GARBAGE)
        if (request.method, path) == ("POST", _RESET):
            kind = (await request.json())["ResetType"]
            # A host that had hung answers again once it has been power-cycled.
            hardware.is_cut_off &= kind != "PowerCycle"
            await inject([place.name], _RESETS[kind])
            return web.Response(status=204)
        if (resource := _resources(place, hardware).get(path)) is None:
            raise web.HTTPNotFound
        return web.json_response(resource)

    return await https.listen(folder.bmcs, answer)
