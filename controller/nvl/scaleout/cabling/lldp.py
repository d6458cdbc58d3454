"""Reading `lldpctl -f json` and `-f json0`."""

import json
import re
from collections.abc import Iterator
from typing import Any

from nvl.scaleout.cabling.wiring import BadCabling, HostLink, Wiring, checked_name, merged

START = re.compile(r'^[ \t]*\{\s*"', re.MULTILINE)


def read_lldp(text: str, node: str) -> Wiring:
    """One node's output, which does not name the node, or an object of outputs by node."""
    parts: list[Wiring] = []
    found = START.search(text)
    while found:
        try:
            document, end = json.JSONDecoder().raw_decode(text, text.index("{", found.start()))
        except json.JSONDecodeError as error:
            raise BadCabling(f"the JSON is cut off or damaged: {error.msg}", error.lineno) from None
        except (RecursionError, ValueError):
            raise BadCabling("a JSON value is too long or nested too deeply") from None
        if parts and "lldp" in document:
            line = text.count("\n", 0, found.end()) + 1
            raise BadCabling("a second output begins; give each node a file named for it", line)
        outputs = {node: document} if "lldp" in document else document
        parts += [_neighbours(checked_name(name), output) for name, output in outputs.items()]
        found = START.search(text, end)
    return merged(parts)


def _neighbours(node: str, output: Any) -> Wiring:
    if not isinstance(output, dict) or "lldp" not in output:
        raise BadCabling(f'not the output of `lldpctl -f json`: {node[:40]!r} holds no "lldp"')
    wiring = Wiring()
    for interface, neighbour in _named(_first(output["lldp"]).get("interface"), "chassis"):
        name, chassis = next(_named(neighbour.get("chassis"), "id"), ("", {}))
        key = _value(chassis.get("id")) or name
        if not interface or not key:
            raise BadCabling(f"a neighbour of {node[:40]!r} lacks its interface or its chassis")
        if _is_switch(chassis):
            wiring.switches[key] = name
            port = _value(_first(neighbour.get("port")).get("id"))
            wiring.hosts.append(HostLink(key, port, node=node, nic=interface))
    wiring.set_loops_apart()
    return wiring


def _is_switch(chassis: dict[str, Any]) -> bool:
    """A NIC's firmware or a BMC may announce itself on the same wire."""
    enabled = {str(c.get("type")) for c in _objects(chassis.get("capability")) if c.get("enabled")}
    return not enabled or bool(enabled & {"Bridge", "Router"})


def _named(value: Any, field: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """`json0` puts a name beside the fields. `json` wraps them in it, if there is one."""
    for item in _objects(value):
        if field in item:
            yield _value(item.get("name")), item
        else:
            yield from ((checked_name(name), _first(inner)) for name, inner in item.items())


def _objects(value: Any) -> list[dict[str, Any]]:
    """`json` makes a list only of several, and `json0` of everything."""
    return [item for item in (value if isinstance(value, list) else [value]) if type(item) is dict]


def _first(value: Any) -> dict[str, Any]:
    return next(iter(_objects(value)), {})


def _value(value: Any) -> str:
    text = value if isinstance(value, str) else _first(value).get("value")
    return checked_name(text) if isinstance(text, str) else ""
