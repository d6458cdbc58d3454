"""Reading the output of `ibnetdiscover` and `iblinkinfo`.

Each prints every cable from both of its ends, and that is how a cut-off file is known. Lines that
do not look like theirs, such as prompts, banners and warnings, are passed over.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from nvl.scaleout.cabling.wiring import BadCabling, HostLink, Speed, Trunk, Wiring, checked_name

#: Each with its number.
Lines = Sequence[tuple[int, str]]

_MOST_EXCERPT_LINKS = 16
_LANE_GIGABITS = {
    "SDR": 2.5,
    "DDR": 5,
    "QDR": 10,
    "FDR10": 10,
    "FDR": 14,
    "EDR": 25,
    "HDR": 50,
    "NDR": 100,
    "XDR": 200,
    "GDR": 400,
}
_FACTORY = re.compile(r"mellanox|nvidia .*adapter|connectx|bluefield|^MT\d{4,5}\b", re.IGNORECASE)
_NO_NAMES = {"localhost", "(none)"}

_GUID = r"0x([0-9a-fA-F]{1,16})"
RECORD_START = re.compile(r'(Switch|Ca|Rt)\s*\d+\s*"')
_RECORD = re.compile(r'(?:Switch|Ca|Rt)\s*\d+\s*"([SHR])-([0-9a-fA-F]{16})"\s*#\s*"(.*)"[^"]*')
_RECORD_PORT = re.compile(
    r'\[(\d{1,3})\][^"]*"([SHR])-([0-9a-fA-F]{16})"\[(\d{1,3})\][^"]*"(.*)"'
    r"\s*lid\s+\d+\s+(\d{1,2})x([A-Z]{3}\d*|\?\?\?)[^\"]*"
)
PORTS_START = re.compile(r"(CA|SW|RT)\s+\d+\s+\d+\s+0x")
_PORTS_END = rf"(CA|SW|RT)\s+\d+\s+(\d{{1,3}})\s+{_GUID}\s+"
_PORTS_NEAR = re.compile(rf"{_PORTS_END}(\d{{1,2}}|\?+)x?\s+(\S+)\s+(\S.*)")
_PORTS_FAR = re.compile(rf"-\s+{_PORTS_END}\(\s*'(.*)'\s*\)")
LINK_ARROW = "==("
_LINK_PORT = r"(\d{1,5})\s+(\d{1,3})\[[ \d]*\]"
_LINK_NEAR = re.compile(rf'(?:{_GUID}\s+)?(?:"(.*)"\s+)?{_LINK_PORT}\s*')
_LINK_FAR = re.compile(rf'\s*(?:(?:{_GUID}\s+)?{_LINK_PORT}|\[[ \d]*\])\s*"(.*)"\s*\([^"]*\)')
_LINK_SPEED = re.compile(r"\s*(\d{1,2})X\s+(\d{1,4}(?:\.\d+)?) Gbps")
_LINK_HEADING = re.compile(rf"(?:Switch:?\s+{_GUID}|CA:)\s*+(.*):")


class _End(NamedTuple):
    #: "S" for a switch, "H" for a host, "R" for a router.
    kind: str
    guid: str
    port: int
    description: str


class _Link(NamedTuple):
    line: int
    near: _End
    far: _End
    speed: Speed | None


def read_topology(lines: Lines) -> Wiring:
    """Plain `ibnetdiscover`."""
    devices: dict[str, _End] = {}
    links: list[_Link] = []
    unlinked: dict[str, int] = {}
    device = None
    for number, line in lines:
        if RECORD_START.match(line):
            kind, guid, description = _whole(_RECORD, line, number).groups()
            device = devices[_guid(guid)] = _End(kind, _guid(guid), 0, description)
            unlinked[device.guid] = number
        elif re.match(r'\[\d{1,3}(\][^\s\w]|\]\s+"|\]?$)', line):
            found = _whole(_RECORD_PORT, line, number)
            if device is None:
                raise BadCabling("a port comes before any device; the start is cut off", number)
            port, kind, guid, far_port, description, lanes, speed = found.groups()
            far = _End(kind, _guid(guid), int(far_port), description)
            links.append(_Link(number, device._replace(port=int(port)), far, _named(lanes, speed)))
            unlinked.pop(device.guid, None)
    for link in links:
        if link.far.guid not in devices or link.far.guid in unlinked:
            raise _cut_off(link, lines)
    if (unlinked and len(devices) > 1) or not links:
        raise BadCabling("a device has no ports; the file is cut off", max(unlinked.values()))
    return _assemble(list(devices.values()), links)


def read_ports(lines: Lines) -> Wiring:
    """`ibnetdiscover -p`."""
    kinds = {"SW": "S", "CA": "H", "RT": "R"}
    ends, links = [], []
    for number, line in lines:
        if not PORTS_START.match(line):
            continue
        kind, port, guid, lanes, speed, rest = _whole(_PORTS_NEAR, line, number).groups()
        near = _End(kinds[kind], _guid(guid), int(port), rest.strip("'"))
        if rest.startswith("-"):
            kind, port, guid, both = _whole(_PORTS_FAR, rest, number).groups()
            near_description, _, description = both.partition("' - '")
            near = near._replace(description=near_description)
            far = _End(kinds[kind], _guid(guid), int(port), description)
            links.append(_Link(number, near, far, _named(lanes, speed)))
        elif rest.startswith("'") and not rest[1:].endswith("'"):
            raise _damaged(line, number)
        ends.append(near)
    wiring = _assemble(ends, links)
    if lone := _one_sided(links):
        if len(links) > _MOST_EXCERPT_LINKS or all(end.kind != "S" for end in ends):
            raise _cut_off(lone, lines)
        wiring.is_excerpt = True
    return wiring


class _InfoLine(NamedTuple):
    """`iblinkinfo` does not say what kind of device an end is, and may leave out its GUID."""

    line: int
    near: _End
    near_lid: str
    far: _End | None
    far_lid: str
    speed: Speed | None


def read_link_info(lines: Lines) -> Wiring:
    """`iblinkinfo`, with or without `-l` and `--switches-only`."""
    seen = list(_info_lines(lines))
    ports = defaultdict(set)
    for end in (end for entry in seen for end in (entry.near, entry.far) if end and end.guid):
        ports[end.guid].add(end.port)

    def known(end: _End) -> _End:
        # Each port of a host has a GUID of its own. A switch has one for all of them.
        return end._replace(kind=end.kind or ("S" if len(ports[end.guid]) > 1 else "H"))

    seen = [entry._replace(near=known(entry.near)) for entry in seen]
    # A LID alone is not enough: ports that the subnet manager has not reached share one.
    by_place = {(e.near_lid, e.near.port, e.far_lid, e.far.port): e.near for e in seen if e.far}
    links = []
    for entry in seen:
        if far := entry.far:
            listed = by_place.get((entry.far_lid, far.port, entry.near_lid, entry.near.port))
            far = listed if listed and not far.guid else known(far)
            links.append(_Link(entry.line, entry.near, far, entry.speed))
    lists_hosts = any(entry.near.kind == "H" for entry in seen)
    # Without a GUID, a far end that is not listed could be a switch, but then it is seen twice.
    far_lids = defaultdict(set)
    for entry in seen:
        far_lids[entry.far_lid].add(entry.far.port if entry.far else 0)
    many = {e.line for e in seen if len(far_lids[e.far_lid]) > 2}
    due = [link for link in links if lists_hosts or link.far.kind == "S" or link.line in many]
    if lone := _one_sided(due, links):
        raise _cut_off(lone, lines)
    return _assemble([entry.near for entry in seen], links)


def _info_lines(lines: Lines) -> Iterator[_InfoLine]:
    heading = None
    #: Those of the linked ports below the heading. A switch has one for all of them.
    lids: set[str] = set()
    for number, line in lines:
        if found := _LINK_HEADING.fullmatch(line):
            heading = _End("S" if found[1] else "H", _guid(found[1]), 0, found[2])
            lids = set()
        elif LINK_ARROW in line:
            left, _, rest = line.partition(LINK_ARROW)
            state, _, right = rest.partition(")==>")
            guid, description, lid, port = _whole(_LINK_NEAR, left, number, line).groups()
            far_guid, far_lid, far_port, far_name = _whole(_LINK_FAR, right, number, line).groups()
            if description is not None:
                near = _End("", _guid(guid), int(port), description)
            elif heading:
                lids |= {lid} if far_lid else set()
                if len(lids) > 1 if heading.kind == "S" else not guid:
                    raise BadCabling("the heading above this port is cut off or damaged", number)
                near = heading._replace(guid=_guid(guid) or heading.guid, port=int(port))
            else:
                raise BadCabling("a port comes before any device; the start is cut off", number)
            far = _End("", _guid(far_guid), int(far_port), far_name) if far_lid else None
            rate = _LINK_SPEED.match(state)
            speed = Speed(int(rate[1]), float(rate[2])) if rate else None
            yield _InfoLine(number, near, lid, far, far_lid or "", speed)


def _one_sided(links: Sequence[_Link], among: Sequence[_Link] = ()) -> _Link | None:
    listed = {(link.near.guid, link.near.port) for link in among or links}
    return next((link for link in links if (link.far.guid, link.far.port) not in listed), None)


def _assemble(devices: Sequence[_End], links: Sequence[_Link]) -> Wiring:
    wiring = Wiring()
    for end in (*(link.far for link in links), *devices):
        if end.kind == "S":
            wiring.switches[end.guid] = checked_name(end.description)
    # By the switch port at one end. Where the ends disagree, the slower is believed.
    cables: dict[tuple[str, int], tuple[_End, _End, Speed | None]] = {}
    for link in links:
        near, far = sorted((link.near, link.far), key=lambda end: (end.kind != "S", end))
        if near.kind == "S":
            *_, before = cables.get((near.guid, near.port), (near, far, None))
            speeds = [speed for speed in (before, link.speed) if speed]
            slowest = min(speeds, key=lambda s: s.lanes * s.lane_gigabits, default=None)
            cables[near.guid, near.port] = near, far, slowest
    for near, far, speed in cables.values():
        if far.kind == "S":
            ends = (near.guid, str(near.port)), (far.guid, str(far.port))
            (wiring.loops if near.guid == far.guid else wiring.trunks).append(Trunk(ends, speed))
        elif far.kind == "H" and "aggregation node" not in far.description.lower():
            node, nic = _host(checked_name(far.description))
            wiring.hosts.append(
                HostLink(near.guid, str(near.port), far.guid, far.port, node, nic, speed)
            )
    return wiring


def _host(description: str) -> tuple[str, str]:
    """The node and the NIC, unless the host has never set its description."""
    node, _, nic = description.partition(" ")
    if _FACTORY.search(description) and " " in nic:
        return "", ""
    return ("", nic) if node.partition(".")[0] in _NO_NAMES else (node, nic)


def _guid(digits: str | None) -> str:
    return digits.lower().zfill(16) if digits else ""


def _named(lanes: str, speed: str) -> Speed | None:
    is_known = lanes.isdigit() and speed in _LANE_GIGABITS
    return Speed(int(lanes), _LANE_GIGABITS[speed]) if is_known else None


def _whole(pattern: re.Pattern[str], text: str, number: int, line: str = "") -> re.Match[str]:
    if found := pattern.fullmatch(text):
        return found
    raise _damaged(line or text, number)


def _damaged(text: str, number: int) -> BadCabling:
    return BadCabling(f"the line is cut off or damaged: {text[:100]!r}", number)


def _cut_off(link: _Link, lines: Lines) -> BadCabling:
    name = " ".join(link.far.description.split())[:64]
    return BadCabling(
        f"the capture is cut off: line {link.line} has a cable to {name!r}, whose own entry is "
        "missing; capture it again",
        lines[-1][0],
    )
