"""Reading one RDMA port of any kind. An unreadable file costs only its own value."""

import errno
import re
from dataclasses import dataclass, field
from enum import StrEnum

from nvl.agent.nics import ethernet_links
from nvl.agent.nics.sysfs import Sysfs, read_line

CLASS = "class/infiniband"
WAIT = "port_xmit_wait"
DOWN, ACTIVE = 1, 4

#: By column, the file in `counters/` and the unit that it counts in.
TRAFFIC = {
    "tx_bytes": ("port_xmit_data", 4),
    "rx_bytes": ("port_rcv_data", 4),
    "tx_packets": ("port_xmit_packets", 1),
    "rx_packets": ("port_rcv_packets", 1),
}
#: EFA has no `counters/`, and counts plain bytes in these files of `hw_counters/`.
_EFA_TRAFFIC = {
    "tx_bytes": "tx_bytes",
    "rx_bytes": "rx_bytes",
    "tx_packets": "tx_pkts",
    "rx_packets": "rx_pkts",
}
#: The files in `counters/` that stick at all ones, and their widths in bits.
NARROW = {
    "port_rcv_errors": 16,
    "port_xmit_discards": 16,
    "port_rcv_remote_physical_errors": 16,
    "symbol_error": 16,
    "link_error_recovery": 8,
    "link_downed": 8,
    "local_link_integrity_errors": 4,
    "excessive_buffer_overrun_errors": 4,
}
#: These stick too, but tell of partitions, switches and management traffic, and are not watched.
_UNWATCHED = {
    "port_xmit_constraint_errors": 8,
    "port_rcv_constraint_errors": 8,
    "port_rcv_switch_relay_errors": 16,
    "VL15_dropped": 16,
}
#: The error counters in `hw_counters/`. Some are 32 bits wide, and wrap.
HARDWARE = ("packet_seq_err", "local_ack_timeout_err", "retrans_pkts", "rx_drops")
#: RoCE's congestion control, also in `hw_counters/`.
MARKS = ("np_ecn_marked_roce_packets", "np_cnp_sent", "rp_cnp_handled")
WRAPPING = frozenset((*HARDWARE, *MARKS))

_ALL_ONES = {column: 2 ** NARROW.get(column, 32) - 1 for column in (*TRAFFIC, WAIT, *NARROW)}
_STATES = {DOWN: "DOWN", 2: "INIT", 3: "ARMED", ACTIVE: "ACTIVE", 5: "ACTIVE_DEFER"}
_NUMBER = re.compile(rb"\s*([0-9]{1,20})\s*(?::.*)?", re.DOTALL)
_RATE = re.compile(r"([0-9]{1,6}(?:\.[0-9]+)?) Gb/sec")


class Role(StrEnum):
    COMPUTE = "compute"
    FRONT_END = "front_end"
    PLANE = "plane"
    VIRTUAL = "virtual"
    EXCLUDED = "excluded"


@dataclass(frozen=True)
class Port:
    device: str
    number: int
    link_layer: str
    guid: str
    #: A RoCE port's network interface.
    interface: str
    #: By column, the file that holds it and the unit that it counts in.
    files: dict[str, tuple[str, int]] = field(compare=False, repr=False)
    role: Role = Role.COMPUTE
    rail: int | None = None
    plane: int | None = None
    #: The interfaces of the links that it is made of, if it is a bond or a switchdev NIC.
    members: tuple[str, ...] = ()
    is_bond: bool = False
    #: For a switchdev NIC, the port whose state is the NIC's, if no uplink gives one.
    stand_in: int | None = None
    #: The ports of its virtual functions, whose traffic its own counters leave out.
    functions: tuple["Port", ...] = ()

    @property
    def is_shared(self) -> bool:
        """Other functions send through it, and some of those may be hidden in containers."""
        return bool(self.functions or self.stand_in)

    @property
    def name(self) -> str:
        return self.device if self.number == 1 else f"{self.device}/{self.number}"

    @property
    def folder(self) -> str:
        return f"{CLASS}/{self.device}/ports/{self.number}"


@dataclass(frozen=True)
class PortReading:
    state: int | None
    rate_bytes_per_second: int | None
    #: As the hardware has them, in bytes where they count data. What cannot be read is absent.
    counters: dict[str, int]
    #: The columns whose files read all ones.
    saturated: list[str]
    #: By interface, what ethtool says, under its own names.
    statistics: dict[str, dict[str, int]] = field(default_factory=dict)
    #: By virtual function, its counters.
    functions: dict[str, dict[str, int]] = field(default_factory=dict)
    members_down: tuple[str, ...] = ()

    @property
    def state_name(self) -> str | None:
        return _STATES.get(self.state or 0)


def read_port(sysfs: Sysfs, port: Port) -> PortReading:
    counters, saturated = {}, []
    for column, (_, unit) in list(port.files.items()):
        value = read_counter(sysfs, port, column)
        if value is not None:
            counters[column] = value * unit
            if value in (_ALL_ONES.get(column), 2**64 - 1):
                saturated.append(column)
    state, rate, down = read_link(sysfs, port)
    statistics = {name: sysfs.statistics(name) for name in port.members or [port.interface] if name}
    functions = {
        function.name: {
            column: value * unit
            for column, (_, unit) in list(function.files.items())
            # The others count the wire's errors, which are this port's own.
            if column in TRAFFIC or column in WRAPPING
            if (value := read_counter(sysfs, function, column)) is not None
        }
        for function in port.functions
    }
    return PortReading(state, rate, counters, saturated, statistics, functions, down)


def read_link(sysfs: Sysfs, port: Port) -> tuple[int | None, int | None, tuple[str, ...]]:
    """Its state, its rate in bytes a second, and its members that are down."""
    folder = f"{CLASS}/{port.device}/ports/{port.stand_in or port.number}"
    found = _RATE.match(read_line(sysfs, f"{folder}/rate"))
    rate = round(float(found[1]) * 1e9 / 8) if found else None
    if not (links := ethernet_links.read_links(sysfs, port.members)):
        return read_state(sysfs, folder), rate, ()
    down = tuple(name for name, link in links.items() if not link.is_up)
    if len(down) == len(links):
        return DOWN, rate, down
    rates = [rate if own is None else own for _, own in links.values()]
    return ACTIVE, None if None in rates else sum(filter(None, rates)), down


def read_state(sysfs: Sysfs, folder: str) -> int | None:
    state = _NUMBER.fullmatch(read_line(sysfs, f"{folder}/state").encode())
    return int(state[1]) if state else None


def stuck_unwatched(sysfs: Sysfs, port: Port) -> list[str]:
    return [
        name
        for name, bits in _UNWATCHED.items()
        if read_line(sysfs, f"{port.folder}/counters/{name}") == str(2**bits - 1)
    ]


def read_counter(sysfs: Sysfs, port: Port, column: str) -> int | None:
    if column not in port.files:
        return None
    try:
        found = _NUMBER.fullmatch(sysfs.read(port.files[column][0]))
    except OSError as error:
        # Each such read can put a line in the kernel log, so it is not tried again.
        if error.errno == errno.EINVAL:
            del port.files[column]
        return None
    return int(found[1]) if found else None


def counter_files(sysfs: Sysfs, folder: str) -> dict[str, tuple[str, int]]:
    standard = sysfs.names(f"{folder}/counters")
    hardware = sysfs.names(f"{folder}/hw_counters")
    files = {}
    for column, (name, unit) in TRAFFIC.items():
        if name in standard:
            files[column] = (f"{folder}/counters/{name}", unit)
        elif _EFA_TRAFFIC[column] in hardware:
            files[column] = (f"{folder}/hw_counters/{_EFA_TRAFFIC[column]}", 1)
    files |= {n: (f"{folder}/counters/{n}", 1) for n in (WAIT, *NARROW) if n in standard}
    return files | {n: (f"{folder}/hw_counters/{n}", 1) for n in HARDWARE + MARKS if n in hardware}
