"""The cables that a capture or an inventory lists, before rails are worked out."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

MAX_NAME_LENGTH = 128

# As in "MF0;leaf01:MQM9701/U1", and for a chip of a modular switch "MF0;core:MCS8500/L16/U1".
_MANAGED = re.compile(r"MF0;([^:]+):[^/]*(?:/U1|(/.*))?")


class BadCabling(ValueError):
    """The message gives the line, where there is one, and the cause."""

    def __init__(self, cause: str, line: int | None = None) -> None:
        super().__init__(f"line {line}: {cause}" if line else cause)


class Speed(NamedTuple):
    lanes: int
    lane_gigabits: float

    def __str__(self) -> str:
        return f"{self.lanes} x {self.lane_gigabits:g} Gb/s"


@dataclass(frozen=True, slots=True)
class HostLink:
    """Text that the source does not give is empty."""

    #: A key of `Wiring.switches`.
    switch: str
    switch_port: str
    guid: str = ""
    #: The port's number on its NIC.
    number: int = 1
    node: str = ""
    nic: str = ""
    speed: Speed | None = None
    #: Only an inventory states these.
    rail: int | None = None
    plane: int | None = None


@dataclass(frozen=True, slots=True)
class Trunk:
    """A cable between two switches. Each end is a switch and its port."""

    ends: tuple[tuple[str, str], tuple[str, str]]
    speed: Speed | None


@dataclass
class Wiring:
    #: What each switch calls itself, by GUID, chassis id or name.
    switches: dict[str, str] = field(default_factory=dict)
    hosts: list[HostLink] = field(default_factory=list)
    trunks: list[Trunk] = field(default_factory=list)
    #: The cables whose two ends are on one device.
    loops: list[Trunk] = field(default_factory=list)
    #: A few lines out of a capture, in which what is absent need not be missing.
    is_excerpt: bool = False

    def set_loops_apart(self) -> None:
        """For sources that go by names, in which a loop is a host that is its own switch."""
        cables, self.hosts = self.hosts, []
        for link in cables:
            node, switch = link.node.lower(), self.switches[link.switch].lower()
            # Where both are merely numbered, node 1 is not leaf 1.
            if node[:1].isalpha() and node in (switch, switch.partition(".")[0]):
                ends = (link.switch, link.nic), (link.switch, link.switch_port)
                self.loops.append(Trunk(ends, link.speed))
            else:
                self.hosts.append(link)

    def switch_names(self) -> dict[str, str]:
        """A name for each switch that no other has. Unmanaged ones all have the same."""
        names = {key: _short(description) for key, description in self.switches.items()}
        counts = Counter(names.values())
        return {
            key: name if name and counts[name] == 1 else f"{name} {key}".strip()
            for key, name in names.items()
        }


def merged(parts: Iterable[Wiring]) -> Wiring:
    """Where two parts place the same port, the later one holds."""
    whole = Wiring()
    hosts: dict[object, HostLink] = {}
    trunks: dict[object, Trunk] = {}
    for part in parts:
        whole.switches |= part.switches
        whole.is_excerpt |= part.is_excerpt
        whole.loops += part.loops
        hosts |= {identity(link): link for link in part.hosts}
        trunks |= {trunk.ends: trunk for trunk in part.trunks}
    whole.hosts, whole.trunks = list(hosts.values()), list(trunks.values())
    return whole


def identity(link: HostLink) -> tuple[str, str, int]:
    if link.guid:
        return link.guid, "", link.number
    if link.node:
        return link.node.lower(), link.nic.lower(), link.number
    return link.switch, link.switch_port, 0


def checked_name(text: str, line: int | None = None) -> str:
    name = " ".join(text.split())
    if len(name) > MAX_NAME_LENGTH:
        raise BadCabling(f"{name[:40]!r}... is over {MAX_NAME_LENGTH} characters long", line)
    return name


def _short(description: str) -> str:
    found = _MANAGED.fullmatch(description)
    name = found[1] + (found[2] or "") if found else description
    # It becomes an alert's label.
    return "".join(letter if letter.isprintable() else "?" for letter in name.strip())
