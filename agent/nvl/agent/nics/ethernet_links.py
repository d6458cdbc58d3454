"""Reading the Ethernet links behind one RDMA port: a bond's members, or a NIC's uplinks.

The RDMA device gives the rate of only one of them, and does not show that another is down.
"""

import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from nvl.agent.nics.sysfs import Sysfs, read_bytes, read_line

NET = "class/net"
REPRESENTOR = re.compile(r"(?:c\d+)?pf\d+.*")
_UPLINK = re.compile(r"p\d+")
#: As deep as the kernel stacks interfaces.
_MOST_LAYERS = 8


class Link(NamedTuple):
    is_up: bool
    #: What it can carry now. None if it does not say.
    rate_bytes_per_second: int | None


def slot(path: str) -> str:
    """What the functions of one PCI device share."""
    return re.sub(r"\.[0-7]$", "", path)


def function(sysfs: Sysfs, interface: str) -> str:
    return sysfs.real_path(f"{NET}/{interface}/device")


def port_name(sysfs: Sysfs, interface: str) -> str:
    return read_line(sysfs, f"{NET}/{interface}/phys_port_name")


def on_card(sysfs: Sysfs, path: str, taken: Collection[str]) -> list[str]:
    """A card's interfaces, but for those of the functions that are `taken`."""
    functions = {interface: function(sysfs, interface) for interface in sysfs.names(NET)}
    return [name for name, own in functions.items() if slot(own) == slot(path) and own not in taken]


def uplinks(sysfs: Sysfs, interfaces: Sequence[str]) -> tuple[str, ...]:
    return tuple(name for name in interfaces if _UPLINK.fullmatch(port_name(sysfs, name)))


def bonded(sysfs: Sysfs, interface: str, taken: Collection[str]) -> tuple[str, ...]:
    """Of the bond that the interface is or is in, the members with no RDMA device of their own."""
    for bond in (interface, f"{interface}/master"):
        if listed := read_bytes(sysfs, f"{NET}/{bond}/bonding/slaves").decode(errors="replace"):
            return tuple(sorted(m for m in listed.split() if function(sysfs, m) not in taken))
    return ()


def has_default_route(sysfs: Sysfs, interface: str, layers: int = _MOST_LAYERS) -> bool:
    """It may be on a bond, a VLAN or a bridge above the interface."""
    entries = sysfs.names(f"{NET}/{interface}") if layers else []
    above = (name.removeprefix("upper_") for name in entries if name.startswith("upper_"))
    return sysfs.has_default_route(interface) or any(
        has_default_route(sysfs, upper, layers - 1) for upper in above
    )


def read_links(sysfs: Sysfs, members: Sequence[str]) -> dict[str, Link]:
    """Those that say whether they are up."""
    return {member: link for member in members if (link := _link(sysfs, member))}


def _link(sysfs: Sysfs, member: str) -> Link | None:
    def read(name: str) -> str:
        return read_line(sysfs, f"{NET}/{member}/{name}")

    said = {read("operstate"), read("carrier"), read("bonding_slave/mii_status")}
    if said & {"down", "lowerlayerdown", "0"}:
        return Link(False, 0)
    if not said & {"up", "1"}:
        return None
    if read("bonding_slave/state") == "backup":
        # It carries nothing. Under LACP that means that its switch has left it out.
        return Link(not read("master/bonding/mode").startswith("802.3ad"), 0)
    megabits = re.fullmatch(r"[1-9][0-9]{0,7}", read("speed"))
    return Link(True, int(megabits[0]) * 125_000 if megabits else None)
