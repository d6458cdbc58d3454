"""Parsing the answers of a switch tray's NVUE API. Each function raises ValueError for garbage."""

import re
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pydantic import BaseModel, Field, TypeAdapter

from nvl.controller.integrations.devices import parse, quote

_ACCESS_PORT = re.compile(r"acp([0-9]{1,4})")
#: The diagnoses that a port can have while it is up: a bad signal, a lower speed, "troubleshooting
#: in process" and "information not available".
_INCONCLUSIVE = frozenset(map(str, (0, 15, 17, 42, 48, 49, 52, 34, 35, 128, 1023)))
_MAX_PARTS = 64
_NO_WORD = ("", "unknown", "n/a")


class Answer(NamedTuple):
    is_faulty: bool
    detail: str


@dataclass(frozen=True)
class Unknown:
    cause: str


class _System(BaseModel):
    hostname: str


class _Platform(BaseModel):
    serial: str = Field(alias="serial-number")


class _Firmware(BaseModel):
    version: str | None = Field(None, alias="actual-firmware")


class _Issue(BaseModel):
    issue: str = ""


class _Health(BaseModel):
    status: str
    issues: dict[str, _Issue] | None = None


class _App(BaseModel):
    status: str | None = None
    reason: str | None = None


class _Partition(BaseModel):
    name: str = ""
    health: str | None = None


class _Link(BaseModel):
    #: NVUE writes it as `{"up": {}}`.
    state: dict[str, Any] | str | None = None
    diagnostics: dict[str, Any] | None = None

    @property
    def is_up(self) -> bool | None:
        state = {self.state} if isinstance(self.state, str) else set(self.state or ())
        if state in ({"up"}, {"down"}):
            return "up" in state
        # The keys are the diagnosis: code 0 is none.
        codes = set(self.diagnostics or ())
        if codes - _INCONCLUSIVE:
            return False
        return True if codes == {"0"} else None


class _Interface(BaseModel):
    link: _Link = _Link()


_HEALTH = TypeAdapter(_Health)
_APPS: TypeAdapter[dict[str, _App] | None] = TypeAdapter(dict[str, _App] | None)
_PARTITIONS: TypeAdapter[dict[str, _Partition] | None] = TypeAdapter(dict[str, _Partition] | None)
_PLATFORM = TypeAdapter(_Platform)
_FIRMWARE = TypeAdapter(dict[str, _Firmware])
_SYSTEM = TypeAdapter(_System)
_INTERFACES = TypeAdapter(dict[str, _Interface])


def _verdict(faults: list[str], otherwise: str) -> Answer:
    return Answer(bool(faults), quote("; ".join(faults)) or otherwise)


def health(body: bytes) -> Answer:
    told = parse(_HEALTH, body)
    if told.status.lower() not in ("ok", "not ok"):
        raise ValueError(quote(f"its status is {told.status!r}"))
    issues = [f"{name}: {entry.issue}" for name, entry in (told.issues or {}).items()]
    return _verdict([] if told.status.lower() == "ok" else issues or [told.status], "OK")


def host_name(body: bytes) -> str:
    return parse(_SYSTEM, body).hostname


def serial(body: bytes) -> str:
    return quote(parse(_PLATFORM, body).serial)


def firmware(body: bytes) -> dict[str, str]:
    """By part."""
    parts = [*parse(_FIRMWARE, body).items()][:_MAX_PARTS]
    return {
        quote(name): quote(part.version)
        for name, part in parts
        if part.version and part.version.lower() not in _NO_WORD
    }


class Apps(NamedTuple):
    #: None if it lists none.
    answer: Answer | Unknown | None
    runs_telemetry: bool = False


def apps(body: bytes) -> Apps:
    told = parse(_APPS, body) or {}
    states = [(n, app.status, f"{n}: {app.reason or app.status}") for n, app in told.items()]
    telemetry = told.get("nmx-telemetry", _App()).status or ""
    return Apps(_listed(states, "ok", "running"), telemetry.lower() == "ok")


def partitions(body: bytes) -> Answer | Unknown | None:
    """None if it lists none."""
    told = parse(_PARTITIONS, body) or {}
    states = [(p.name or n, p.health, f"{p.name or n} is {p.health}") for n, p in told.items()]
    return _listed(states, "healthy", "healthy")


def _listed(
    states: list[tuple[str, str | None, str]], good: str, summary: str
) -> Answer | Unknown | None:
    """Each entry is a name, its state, and what to say if that is a bad one."""
    faults = [fault for _, state, fault in states if (state or "").lower() not in (good, *_NO_WORD)]
    unsaid = [name for name, state, _ in states if (state or "").lower() in _NO_WORD]
    if unsaid and not faults:
        return Unknown(quote(f"it does not know the state of {', '.join(unsaid)}"))
    return _verdict(faults, f"{len(states)} {summary}") if states else None


@dataclass
class Ports:
    """The ports that face compute trays, by the chip's number within its tray."""

    listed: Counter[int] = field(default_factory=Counter)
    down: Counter[int] = field(default_factory=Counter)
    unknown: Counter[int] = field(default_factory=Counter)


def ports(body: bytes, ports_per_chip: int) -> Ports:
    found = Ports()
    for name, interface in parse(_INTERFACES, body).items():
        if port := _ACCESS_PORT.fullmatch(name):
            chip, is_up = (int(port[1]) - 1) // ports_per_chip, interface.link.is_up
            found.listed[chip] += 1
            found.down[chip] += is_up is False
            found.unknown[chip] += is_up is None
    if not found.listed:
        raise ValueError("it lists no acp port")
    return found
