"""Asking one BMC about its tray, and switching that tray off or power-cycling it."""

import time
from collections.abc import Set
from http import HTTPStatus
from typing import NamedTuple, TypeVar

import aiohttp
from pydantic import TypeAdapter

from nvl.controller.integrations.devices import Device, DeviceError, bad_answer, parse, quote
from nvl.controller.integrations.redfish import resources
from nvl.controller.integrations.redfish.resources import ROOT, System
from nvl.core.state.node import Power

T = TypeVar("T")

#: Within a chassis: where a GB200 lists its detectors, and where later versions of Redfish do.
_DETECTORS = "ThermalSubsystem/LeakDetection/LeakDetectors", "LeakDetectors"
_SEARCH_SECONDS = 600
#: A host that is on its way up or down may be running anything.
_POWER = {"Off": Power.OFF} | dict.fromkeys(("On", "PoweringOn", "PoweringOff", "Paused"), Power.ON)

#: By a model of tray, as its list of chassis, the paths at which it lists leak detectors.
KnownModels = dict[tuple[str, ...], list[str]]


class Leaks(NamedTuple):
    #: By detector. None if it cannot tell.
    are_wet: dict[str, bool | None]
    problem: str


class Bmc:
    """Its methods raise DeviceError. `ids` are the node's serials and UUID, in lower case."""

    def __init__(self, session: aiohttp.ClientSession, url: str, device: Device) -> None:
        self._session, self._url, self._device = session, url, device
        #: The paths of the host's system, and of the one that has the node's serial number.
        self._paths: tuple[str, str] | None = None
        self._detectors: list[str] = []
        self._search_at = 0.0

    async def power(self, ids: Set[str]) -> Power:
        return _POWER[(await self._host(ids)).power_state or ""]

    async def prepare_reset(self, ids: Set[str], *, is_cycle: bool) -> tuple[str, str]:
        """What `reset` needs. A node that is off is never switched on."""
        host = await self._host(ids)
        if (action := host.actions.reset) is None:
            raise DeviceError("it offers no way to reset the node")
        if not is_cycle:
            return action.target, "ForceOff"
        if host.power_state != "On":
            raise DeviceError("it does not say that the node is on")
        kinds = action.kinds or []
        if not kinds and action.info:
            listed = (await self._get(action.info, resources.ACTION_INFO)).parameters
            kinds = [kind for p in listed if p.name == "ResetType" for kind in p.allowable_values]
        return action.target, "PowerCycle" if "PowerCycle" in kinds else "ForceRestart"

    async def reset(self, target: str, kind: str) -> None:
        await self._device.ask(self._session, self._url + target, {"ResetType": kind})

    async def leaks(self, models: KnownModels) -> Leaks:
        """One detector that fails hides no other. Those that are not fitted are left out."""
        if not self._detectors and time.monotonic() >= self._search_at:
            self._detectors = await self._find_detectors(models)
            # A BMC that is still starting lists none.
            self._search_at = time.monotonic() + _SEARCH_SECONDS
        paths, found, problem = self._detectors, dict[str, bool | None](), ""
        names = [*map(_name, paths)]
        for path, name in zip(paths, names, strict=True):
            name = name if names.count(name) == 1 else path.removeprefix(f"{ROOT}/Chassis/")
            try:
                detector = await self._get(path, resources.LEAK_DETECTOR)
                found |= {name: detector.is_wet} if detector.is_fitted else {}
            except DeviceError as error:
                found[name], problem = None, str(error)
                if error.status == HTTPStatus.NOT_FOUND:
                    self.forget_detectors()
        return Leaks(found, problem)

    def forget_detectors(self) -> None:
        self._detectors, self._search_at = [], 0

    async def firmware(self) -> dict[str, str]:
        """By part."""
        paths = await self._members(f"{ROOT}/UpdateService/FirmwareInventory", may_lack=True)
        found = {path: (await self._get(path, resources.SOFTWARE)).version for path in paths}
        return {_name(path): quote(version) for path, version in found.items() if version}

    async def _host(self, ids: Set[str]) -> System:
        host = await self._identify(ids)
        if host.power_state not in _POWER:
            raise DeviceError("it does not say whether the node is on")
        return host

    async def _identify(self, ids: Set[str]) -> System:
        """Each time, the BMC must show that it is this node's: addresses get mixed up."""
        if not ids:
            raise DeviceError("the node has no serial number of its own to tell its BMC by")
        if paths := self._paths:
            try:
                systems = {path: await self._get(path, resources.SYSTEM) for path in {*paths}}
                if systems[paths[1]].ids & ids:
                    return systems[paths[0]]
            except DeviceError as error:
                if error.status != HTTPStatus.NOT_FOUND:
                    raise
        self._paths = None
        listed = await self._members(f"{ROOT}/Systems")
        systems = {path: await self._get(path, resources.SYSTEM) for path in listed}
        own = [path for path, system in systems.items() if system.ids & ids]
        if not own:
            raise DeviceError("it does not report this node's serial number")
        hosts = [path for path, system in systems.items() if system.is_host] or listed
        if len(hosts := [path for path in hosts if path in own] or hosts) != 1:
            raise DeviceError("it does not say which of its systems is the node")
        self._paths = hosts[0], hosts[0] if hosts[0] in own else own[0]
        return systems[hosts[0]]

    async def _find_detectors(self, models: KnownModels) -> list[str]:
        """A tray has some 40 chassis, so those of a known model are not all asked again."""
        model = (*await self._members(f"{ROOT}/Chassis", may_lack=True),)
        places = ([f"{chassis}/{place}" for chassis in model] for place in _DETECTORS)
        for lists in (models.get(model, []), *places):
            found = {each: await self._members(each, may_lack=True) for each in lists}
            if detectors := [path for paths in found.values() for path in paths]:
                models[model] = [each for each, paths in found.items() if paths]
                return detectors
        return []

    async def _members(self, path: str, *, may_lack: bool = False) -> list[str]:
        try:
            return [link.path for link in (await self._get(path, resources.COLLECTION)).members]
        except DeviceError as error:
            if may_lack and error.status == HTTPStatus.NOT_FOUND:
                return []
            raise

    async def _get(self, path: str, shape: TypeAdapter[T]) -> T:
        body = await self._device.ask(self._session, self._url + path)
        try:
            return parse(shape, body)
        except ValueError as error:
            raise bad_answer(error) from None


def _name(path: str) -> str:
    return path.rpartition("/")[2]
