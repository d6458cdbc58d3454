"""The parts of Redfish's resources that nvlctl reads."""

import re
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, TypeAdapter
from pydantic.alias_generators import to_pascal

ROOT = "/redfish/v1"
_MAX_MEMBERS = 256
_PATH = re.compile(rf"{ROOT}(/\w[\w.:%+ -]{{0,127}}){{1,12}}/?", re.ASCII)


def _own_path(path: str) -> str:
    """The login goes wherever a path leads, so it must stay on this BMC."""
    if not _PATH.fullmatch(path):
        raise ValueError("it is no path of a Redfish service")
    return path.rstrip("/")


ResourcePath = Annotated[str, AfterValidator(_own_path)]


class _Resource(BaseModel):
    model_config = ConfigDict(alias_generator=to_pascal)


class _Link(BaseModel):
    path: ResourcePath = Field(alias="@odata.id")


class Collection(_Resource):
    members: list[_Link] = Field(max_length=_MAX_MEMBERS)


class Reset(BaseModel):
    target: ResourcePath
    kinds: list[str] | None = Field(None, alias="ResetType@Redfish.AllowableValues")
    #: Where the kinds are listed instead.
    info: ResourcePath | None = Field(None, alias="@Redfish.ActionInfo")


class _Actions(BaseModel):
    reset: Reset | None = Field(None, alias="#ComputerSystem.Reset")


class System(_Resource):
    power_state: str | None = None
    serial_number: str | None = None
    uuid: str | None = Field(None, alias="UUID")
    boot: Any = None
    bios: Any = None
    actions: _Actions = _Actions.model_validate({})

    @property
    def is_host(self) -> bool:
        """A tray's baseboard is a system too, but it boots nothing."""
        return self.boot is not None or self.bios is not None

    @property
    def ids(self) -> set[str]:
        return {text.strip().lower() for text in (self.serial_number, self.uuid) if text}


class _Parameter(_Resource):
    name: str
    allowable_values: list[str] = []


class ActionInfo(_Resource):
    parameters: list[_Parameter]


class _Status(_Resource):
    state: str | None = None


class LeakDetector(_Resource):
    detector_state: str | None = None
    status: _Status = _Status()

    @property
    def is_wet(self) -> bool | None:
        """None if it cannot tell. One that is degraded is believed only when it reports a leak."""
        if self.detector_state in ("Warning", "Critical"):
            return True
        is_dry = self.detector_state == "OK" and self.status.state in (None, "Enabled")
        return False if is_dry else None

    @property
    def is_fitted(self) -> bool:
        return {self.detector_state, self.status.state}.isdisjoint({"Absent", "Disabled"})


class Software(_Resource):
    version: str | None = None


COLLECTION, SYSTEM = TypeAdapter(Collection), TypeAdapter(System)
ACTION_INFO, SOFTWARE = TypeAdapter(ActionInfo), TypeAdapter(Software)
LEAK_DETECTOR = TypeAdapter(LeakDetector)
