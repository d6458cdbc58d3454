"""The stored form of each record: JSON under the key `KIND/NAME`."""

from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from nvl.controller.store.interface import DamagedRecord
from nvl.controller.store.outbox import Notification
from nvl.controller.store.upgrades import upgraded
from nvl.core.state.alert import Alert, Incident
from nvl.core.state.checks import CheckRun
from nvl.core.state.events import Event
from nvl.core.state.job import Job
from nvl.core.state.node import Chassis, Node, Rack, Tray
from nvl.core.state.outside_job import OutsideJob
from nvl.core.state.policy import MAX_EVENTS
from nvl.core.state.records import Brakes, Changes, Counters, Holder, Record, Token
from nvl.core.state.rollout import Rollout
from nvl.core.state.service import Service
from nvl.core.state.site import Site
from nvl.core.state.suspects import Stacks

T = TypeVar("T")

_CORE_KINDS: dict[type[Record], str] = {
    Counters: "counters",
    Brakes: "brakes",
    Site: "site",
    Rack: "rack",
    Chassis: "chassis",
    Tray: "tray",
    Node: "node",
    Job: "job",
    OutsideJob: "outside-job",
    Stacks: "stacks",
    CheckRun: "check-run",
    Service: "service",
    Rollout: "rollout",
    Alert: "alert",
    Incident: "incident",
    Token: "token",
    Holder: "holder",
}
_KINDS: dict[type, str] = {Event: "event", Notification: "notification"}
_KINDS.update(_CORE_KINDS)
_ADAPTERS: dict[type, TypeAdapter[Any]] = {kind: TypeAdapter(kind) for kind in _KINDS}


def key(kind: type, name: str | int) -> str:
    """Numbers are padded so that keys sort in their order."""
    return f"{_KINDS[kind]}/{name:020}" if isinstance(name, int) else f"{_KINDS[kind]}/{name}"


def encode(record: object) -> bytes:
    return _ADAPTERS[type(record)].dump_json(record)


def encode_changes(changes: Changes) -> dict[str, bytes | None]:
    records = {
        key(kind, name): None if record is None else encode(record)
        for (kind, name), record in changes.records.items()
    }
    for event in changes.events:
        records[key(Event, event.sequence)] = encode(event)
        if event.sequence > MAX_EVENTS:
            records[key(Event, event.sequence - MAX_EVENTS)] = None
    return records


def decode_all(kind: type[T], stored: Mapping[str, bytes]) -> list[T]:
    """The records of one kind, in the order of their keys."""
    return [*_decode_each(kind, stored)]


def _decode_each(kind: type[T], stored: Mapping[str, bytes]) -> Iterator[T]:
    prefix = key(kind, "")
    for name in sorted(name for name in stored if name.startswith(prefix)):
        try:
            yield _ADAPTERS[kind].validate_json(stored[name])
        except ValidationError as error:
            raise DamagedRecord(name, f"damaged ({error.errors()[0]['msg']})") from None


def decode_core(stored: Mapping[str, bytes]) -> Iterator[Record]:
    return upgraded(record for kind in _CORE_KINDS for record in _decode_each(kind, stored))
