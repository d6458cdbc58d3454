"""Finding cabling mistakes. There is no plan to go by, so the usual pattern counts as right."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum

from nvl.core.state.node import natural
from nvl.scaleout.cabling.rails import Rails, Slot, commonest, infer_rails
from nvl.scaleout.cabling.wiring import HostLink, Speed, Wiring

_NAMES_TO_GUESS_FROM = 16


class Kind(StrEnum):
    MISCABLED = "miscabled"
    MISSING_LEAF = "missing_leaf"
    MISSING_UPLINKS = "missing_uplinks"
    LOOP = "loop"
    NARROW_LINK = "narrow_link"
    SLOW_LINK = "slow_link"
    EXCERPT = "excerpt"


@dataclass(frozen=True)
class CablingFinding:
    kind: Kind
    #: The host concerned, if there is one and it has a name.
    node: str | None
    detail: str


@dataclass(frozen=True)
class Report:
    switches: int
    leaves: int
    host_ports: int
    switch_links: int
    #: 0 where the network is not built in rails, or its hosts have no names to tell them by.
    rails: int
    findings: list[CablingFinding]


def check(wiring: Wiring) -> Report:
    names, rails = wiring.switch_names(), infer_rails(wiring)
    leaves = {link.switch for link in wiring.hosts}
    findings = [*_miscabled(rails, names), *_loops(wiring, names), *_below_speed(wiring, names)]
    if wiring.is_excerpt:
        detail = "some cables appear from one end only, so nothing is reported as missing"
        findings.append(CablingFinding(Kind.EXCERPT, None, detail))
    else:
        findings += [*_missing_leaves(rails, names), *_missing_uplinks(wiring, leaves, names)]
    findings.sort(key=lambda finding: (list(Kind).index(finding.kind), natural(finding.detail)))
    rail_count = len({slot.rail for slot in rails.leaves.values()})
    return Report(
        len(names), len(leaves), len(wiring.hosts), len(wiring.trunks), rail_count, findings
    )


def _miscabled(rails: Rails, names: Mapping[str, str]) -> Iterator[CablingFinding]:
    for link, slot in rails.ports.items():
        if (found := rails.leaves.get(link.switch, slot)) != slot:
            detail = f"{_host(link)} belongs on {slot}, but is on {_socket(link, names)} ({found})"
            yield CablingFinding(Kind.MISCABLED, link.node or None, detail)


def _missing_leaves(rails: Rails, names: Mapping[str, str]) -> Iterator[CablingFinding]:
    """Hosts that share their leaves should have one on each rail."""
    sockets: dict[str, dict[Slot, str]] = defaultdict(dict)
    for link in rails.ports:
        if link.node and link.switch in rails.leaves:
            sockets[link.node][rails.leaves[link.switch]] = link.switch
    # A host with a cable out or astray must not pass for a rack of its own, or join two.
    homes: dict[str, list[frozenset[str]]] = defaultdict(list)
    for host in sockets.values():
        for switch in host.values():
            homes[switch].append(frozenset(host.values()))
    groups = {frozenset(_shared_leaves(seen)) for seen in homes.values()}
    by_slot: dict[Slot, list[str]] = defaultdict(list)
    for switch, slot in rails.leaves.items():
        by_slot[slot].append(names[switch])
    present = set(names.values())
    for group in groups:
        beside = sorted((names[switch] for switch in group), key=natural)
        hosts = max((len(homes[switch]) for switch in group), default=0)
        for slot in by_slot.keys() - {rails.leaves[switch] for switch in group}:
            guess = _likely_name(beside, by_slot[slot][:_NAMES_TO_GUESS_FROM])
            if beside and guess not in present:
                detail = f"{hosts} named hosts on {', '.join(beside)} have no leaf on {slot}"
                detail += f"; its name would be {guess}" if guess else ""
                yield CablingFinding(Kind.MISSING_LEAF, None, detail)


def _shared_leaves(hosts: Sequence[frozenset[str]]) -> Iterator[str]:
    """The leaves that a good share of one leaf's hosts are on."""
    counts = Counter(switch for host in hosts for switch in host)
    return (switch for switch, count in counts.items() if 4 * count > len(hosts))


def _likely_name(beside: Sequence[str], alike: Sequence[str]) -> str | None:
    """What its neighbours' names share, and where they differ, what those of its rail share."""
    parts = [re.split(r"([0-9]+)", name) for name in (*beside, *alike)]
    if len(beside) < 2 or len({len(split) for split in parts}) > 1:
        return None
    name = ""
    for column in zip(*parts, strict=True):
        near, far = set(column[: len(beside)]), set(column[len(beside) :])
        if len(near) > 1 and len(far) > 1:
            return None
        name += (near if len(near) == 1 else far).pop()
    return None if name in alike else name


def _missing_uplinks(
    wiring: Wiring, leaves: set[str], names: Mapping[str, str]
) -> Iterator[CablingFinding]:
    counts = Counter(switch for trunk in wiring.trunks for switch, _ in trunk.ends)
    usual = commonest(sorted((counts[leaf] for leaf in leaves), reverse=True)) or 0
    for leaf in leaves:
        if counts[leaf] < usual:
            detail = f"{names[leaf]} has {counts[leaf]} uplinks, where {usual} is usual"
            yield CablingFinding(Kind.MISSING_UPLINKS, None, detail)


def _loops(wiring: Wiring, names: Mapping[str, str]) -> Iterator[CablingFinding]:
    """Several files may have one loop, and a file may have it from both of its ends."""
    for (switch, one), (_, other) in {frozenset(t.ends): t.ends for t in wiring.loops}.values():
        ports = f", from port {one} to port {other}" if one and other else ""
        yield CablingFinding(Kind.LOOP, None, f"{names[switch]} is cabled to itself{ports}")


def _below_speed(wiring: Wiring, names: Mapping[str, str]) -> Iterator[CablingFinding]:
    hosts = [(h.speed, h.node, f"{_host(h)} to {_socket(h, names)}") for h in wiring.hosts]
    trunks = [
        (trunk.speed, "", " to ".join(f"{names[key]} port {port}" for key, port in trunk.ends))
        for trunk in wiring.trunks
    ]
    # Hosts are often slower than trunks by design.
    for links in (hosts, trunks):
        usual = commonest(sorted((s for s, _, _ in links if s), reverse=True)) or Speed(0, 0)
        for speed, node, what in links:
            if speed and (speed.lanes < usual.lanes or speed.lane_gigabits < usual.lane_gigabits):
                kind = Kind.NARROW_LINK if speed.lanes < usual.lanes else Kind.SLOW_LINK
                yield CablingFinding(
                    kind, node or None, f"{what} runs at {speed}, where {usual} is usual"
                )


def _host(link: HostLink) -> str:
    name = f"{link.node} {link.nic}".strip()
    return f"{name} ({link.guid})" if name and link.guid else name or link.guid or "a host"


def _socket(link: HostLink, names: Mapping[str, str]) -> str:
    return names[link.switch] + (f" port {link.switch_port}" if link.switch_port else "")
