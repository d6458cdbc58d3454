"""Finding RDMA ports, and deciding which carry compute traffic and on which rail."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import NamedTuple

from nvl.agent.nics import ethernet_links, rdma
from nvl.agent.nics.ethernet_links import REPRESENTOR, slot
from nvl.agent.nics.rdma import CLASS, Port, Role
from nvl.agent.nics.sysfs import Sysfs, read_bytes, read_line
from nvl.agent.port_config import PortsConfig

#: In the VPD of a function that manages NVLink.
MANAGEMENT_MARK = b"SW_MNG"
_BLUEFIELDS = {"MT41682", "MT41686", "MT41692"}
_PCI = re.compile(r"[0-9a-f]{4,}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]$")
_RAIL = re.compile(r"(?:_r|rail)([0-9]{1,3})(?![0-9])")
_PLANE = re.compile(r"(?:_p|plane)([0-9]{1,3})(?![0-9])")
_MOST_PHYSICAL_PORTS = 8
_FEWEST_RAILS = 4
#: A rail that has lost lanes still has an eighth of its rate.
_MOST_LANES = 8
#: Each costs a dozen firmware commands a sample. The wire's counters cover the traffic of the rest.
_MOST_FUNCTIONS = 8


@dataclass(frozen=True)
class Device:
    """The evidence about one RDMA device."""

    name: str
    #: Its place in the device tree, which ends in its PCI address if it has one.
    path: str
    manages_nvlink: bool
    #: For a virtual function, the path of its physical one.
    parent: str
    model: str
    ports: tuple[Port, ...]
    #: The best that an Ethernet port of it has had while it was up, in bytes a second.
    rate: int
    firmware: str

    @property
    def is_bluefield(self) -> bool:
        return self.model in _BLUEFIELDS

    @property
    def pci(self) -> str:
        found = _PCI.search(self.path)
        return found[0] if found else ""


def find_ports(sysfs: Sysfs, config: PortsConfig) -> list[Port]:
    return classify([inspect(sysfs, name) for name in sysfs.names(CLASS)], config)


def inspect(sysfs: Sysfs, name: str) -> Device:
    folder = f"{CLASS}/{name}"
    numbers = sorted(int(n) for n in sysfs.names(f"{folder}/ports") if n.isascii() and n.isdigit())
    guid = read_line(sysfs, f"{folder}/node_guid").replace(":", "")
    path = sysfs.real_path(f"{folder}/device")
    taken = {sysfs.real_path(f"{CLASS}/{other}/device") for other in sysfs.names(CLASS)} - {path}
    ports = [_port(sysfs, name, number, guid, taken) for number in numbers]
    ports = _behind_switchdev(sysfs, ports, path, taken) or ports
    manages_nvlink = MANAGEMENT_MARK in read_bytes(sysfs, f"{folder}/device/vpd")
    is_virtual = "physfn" in sysfs.names(f"{folder}/device")
    links = [
        rdma.read_link(sysfs, port)
        for port in ports
        if port.link_layer == "Ethernet" and port.role is not Role.VIRTUAL
    ]
    return Device(
        name,
        path,
        manages_nvlink,
        sysfs.real_path(f"{folder}/device/physfn") if is_virtual else "",
        read_line(sysfs, f"{folder}/hca_type"),
        tuple(ports),
        max((rate or 0 for state, rate, _ in links if state == rdma.ACTIVE), default=0),
        read_line(sysfs, f"{folder}/fw_ver"),
    )


def _port(sysfs: Sysfs, device: str, number: int, guid: str, taken: Collection[str]) -> Port:
    """With the role that its own evidence gives it. Other RDMA devices have the paths `taken`."""
    folder = f"{CLASS}/{device}/ports/{number}"
    link_layer = read_line(sysfs, f"{folder}/link_layer")
    port = Port(device, number, link_layer, guid, "", rdma.counter_files(sysfs, folder))
    if re.fullmatch(r"smi\d+", device):
        return replace(port, role=Role.PLANE)
    interface = link_layer == "Ethernet" and read_line(sysfs, f"{folder}/gid_attrs/ndevs/0")
    if not interface:
        return port
    if REPRESENTOR.fullmatch(ethernet_links.port_name(sysfs, interface)):
        return replace(port, interface=interface, role=Role.VIRTUAL)
    bonded = ethernet_links.bonded(sysfs, interface, taken)
    role = _role_by_route(sysfs, [interface])
    return replace(port, interface=interface, role=role, members=bonded, is_bond=bool(bonded))


def _behind_switchdev(
    sysfs: Sysfs, ports: Sequence[Port], path: str, taken: Collection[str]
) -> list[Port] | None:
    """Such a device has a port for each function that it might represent, most with no address.

    Nothing says which of them is which, so one stands for the NIC and all its uplinks.
    """
    unnamed = [port for port in ports if port.link_layer == "Ethernet" and not port.interface]
    if not unnamed or len(ports) == 1:
        return None
    interfaces = ethernet_links.on_card(sysfs, path, taken)
    names = (ethernet_links.port_name(sysfs, interface) for interface in interfaces)
    if len(ports) <= _MOST_PHYSICAL_PORTS and not any(map(REPRESENTOR.fullmatch, names)):
        return None
    uplinks = ethernet_links.uplinks(sysfs, interfaces)
    if not (own := [port for port in ports if port.interface and port.role is not Role.VIRTUAL]):
        active = (p for p in ports if rdma.read_state(sysfs, p.folder) == rdma.ACTIVE)
        nic = replace(
            ports[0],
            interface=uplinks[0] if len(uplinks) == 1 else "",
            role=_role_by_route(sysfs, uplinks),
            members=uplinks,
            stand_in=next(active, ports[0]).number,
        )
        own = [nic]
    elif len(own) == 1:
        own = [replace(own[0], members=own[0].members or uplinks, stand_in=own[0].number)]
    by_number = {port.number: port for port in own}
    return [by_number.get(port.number) or replace(port, role=Role.VIRTUAL) for port in ports]


def _role_by_route(sysfs: Sysfs, interfaces: Sequence[str]) -> Role:
    is_routed = any(ethernet_links.has_default_route(sysfs, interface) for interface in interfaces)
    return Role.FRONT_END if is_routed else Role.COMPUTE


def classify(
    devices: Sequence[Device], config: PortsConfig, unread_paths: Iterable[str] = ()
) -> list[Port]:
    """Every port but those of NVLink-management functions, whose counters must not be touched.

    Only some functions of a management card carry the mark, so its whole PCI slot goes, and so
    does the slot of a device that could not be inspected.
    """
    barred = {
        slot(path) for path in (*unread_paths, *(d.path for d in devices if d.manages_nvlink))
    }
    devices = sorted((d for d in devices if slot(d.path) not in barred), key=_pci_order)
    pairs = [(device, port) for device in devices for port in device.ports]
    ports, compute_count = [], 0
    for (device, port), role in zip(pairs, _roles(pairs), strict=True):
        names = (port.device, port.name, device.pci)
        if _position(config.exclude, names) is not None:
            role = Role.EXCLUDED
        elif config.include:
            role = Role.EXCLUDED if _position(config.include, names) is None else Role.COMPUTE
        rail = plane = None
        if role is Role.COMPUTE:
            rail = _number(config.rails, names, _RAIL, compute_count)
            plane = _number(config.planes, names, _PLANE, None)
            compute_count += 1
        ports.append(replace(port, role=role, rail=rail, plane=plane))
    ports = _with_functions([device for device, _ in pairs], ports)
    return sorted(ports, key=lambda port: (port.device, port.number))


def _with_functions(devices: Sequence[Device], ports: Sequence[Port]) -> list[Port]:
    """Each port comes with its device. A function with no device leaves its card's to count it."""
    owners = {device.path: device.name for device in devices if not device.parent}
    owners |= {slot(path): name for path, name in owners.items()}
    functions: dict[str | None, list[Port]] = defaultdict(list)
    for device, port in zip(devices, ports, strict=True):
        if device.parent and port.role is Role.VIRTUAL and port.link_layer == "Ethernet":
            functions[owners.get(device.parent) or owners.get(slot(device.parent))].append(port)
    return [
        replace(port, functions=tuple(functions.pop(port.device)[:_MOST_FUNCTIONS]))
        if port.role is Role.COMPUTE and port.device in functions
        else port
        for port in ports
    ]


def _roles(pairs: Sequence[tuple[Device, Port]]) -> list[Role]:
    """By the evidence that takes the whole node to see."""
    others = [(device, port) for device, port in pairs if port.role is Role.COMPUTE]
    physical = [(device, port) for device, port in others if not device.parent]
    infiniband = sum(port.link_layer == "InfiniBand" for _, port in physical)
    ethernet = sum(port.link_layer == "Ethernet" for _, port in physical)
    # BlueFields are the compute NICs of some machines, and there they are the majority.
    cards = {slot(device.path): device.is_bluefield for device, _ in physical}
    few_bluefields = 2 * sum(cards.values()) < len(cards)
    non_rail = _non_rail_cards(
        [device for device, port in physical if port.link_layer == "Ethernet"],
        Counter(slot(d.path) for d, p in pairs if not d.parent and p.role is not Role.VIRTUAL),
    )

    def role(device: Device, port: Port) -> Role:
        if port.role is Role.FRONT_END and not others:
            return Role.COMPUTE
        if port.role is not Role.COMPUTE:
            return port.role
        # Inside a virtual machine, virtual functions are all that there is.
        if device.parent and physical:
            return Role.VIRTUAL
        is_outnumbered = infiniband >= _FEWEST_RAILS and infiniband > ethernet
        is_dpu = device.is_bluefield and (infiniband > 0 or few_bluefields)
        is_front_end = is_outnumbered or is_dpu or slot(device.path) in non_rail
        return Role.FRONT_END if is_front_end and port.link_layer == "Ethernet" else Role.COMPUTE

    return [role(device, port) for device, port in pairs]


class _Kind(NamedTuple):
    """The Ethernet cards of one model and number of ports."""

    cards: int
    ports_per_card: int
    rate: int

    def is_likelier_rails_than(self, other: "_Kind") -> bool:
        if self.cards <= other.cards:
            # Cards that are all down have no rate, and may be the rails.
            return self.cards == other.cards and 0 < other.rate < self.rate
        is_like_rails = self.cards >= _FEWEST_RAILS and self.ports_per_card < other.ports_per_card
        return self.rate > other.rate or (is_like_rails and self.rate == other.rate > 0)


def _non_rail_cards(devices: Sequence[Device], ports_by_slot: Counter[str]) -> set[str]:
    """The slots of the Ethernet cards that are not the rails.

    A rail that is slow or down must stay one, so a card is judged with the others of its kind.
    """
    cards: dict[str, list[Device]] = defaultdict(list)
    for device in devices:
        cards[slot(device.path)].append(device)
    named = {card for card, own in cards.items() if any(_RAIL.search(d.name) for d in own)}
    if len(named) >= _FEWEST_RAILS:
        return cards.keys() - named
    rates = {card: max(device.rate for device in own) for card, own in cards.items()}
    alike: dict[tuple[str, int], list[str]] = defaultdict(list)
    for card, own in cards.items():
        alike[own[0].model, ports_by_slot[card]].append(card)
    kinds = [
        (_Kind(len(slots), ports, max(rates[card] for card in slots)), slots)
        for (_, ports), slots in alike.items()
    ]
    non_rail = {
        c
        for kind, slots in kinds
        if any(k.is_likelier_rails_than(kind) for k, _ in kinds)
        for c in slots
    }
    best = max(rates.values(), default=0)
    return (non_rail | {c for c, rate in rates.items() if 0 < rate * _MOST_LANES < best}) - named


def _pci_order(device: Device) -> tuple[str, str]:
    return device.pci, re.sub(r"[0-9]+", lambda digits: digits[0].zfill(8), device.name)


def _position(patterns: Sequence[str], names: Sequence[str]) -> int | None:
    for position, pattern in enumerate(patterns):
        if any(name and fnmatchcase(name, pattern) for name in names):
            return position
    return None


def _number(
    patterns: Sequence[str], names: Sequence[str], in_name: re.Pattern[str], default: int | None
) -> int | None:
    if patterns:
        return _position(patterns, names)
    found = in_name.search(names[0])
    return int(found[1]) if found else default
