"""A tray's /sys, worked out when it is read: four 400 Gb/s InfiniBand ports, and its memory."""

import errno
import functools
from collections.abc import Callable

from nvl.agent.nics import rdma
from nvl.common.nvl72 import Place
from nvl.sim.hardware import Hardware, NicState
from nvl.sim.layout import NIC_NAMES, HostTrouble

_LINE_BYTES_PER_SECOND = 50e9
_BYTES_PER_SECOND = 0.55 * _LINE_BYTES_PER_SECOND
_PACKETS_PER_SECOND = _BYTES_PER_SECOND / 4096
_WAIT_TICKS_PER_SECOND = _LINE_BYTES_PER_SECOND / 8
# Every busy port waits for credit now and then.
_HEALTHY_STALL = 0.004

#: A file's content, from the seconds since boot and the NIC's faults.
_File = Callable[[float, NicState], object]


def _fixed(content: object) -> _File:
    return lambda _uptime, _nic: content


def _words(uptime: float, _nic: NicState) -> int:
    return int(uptime * _BYTES_PER_SECOND / 4)


def _packets(uptime: float, _nic: NicState) -> int:
    return int(uptime * _PACKETS_PER_SECOND)


def _wait(uptime: float, nic: NicState) -> int:
    stalled = nic.stall.now()
    return int((stalled + (uptime - stalled) * _HEALTHY_STALL) * _WAIT_TICKS_PER_SECOND) % 2**32


def _lost(nic: NicState) -> int:
    return int(nic.loss.now() * _PACKETS_PER_SECOND)


def _damaged(_uptime: float, nic: NicState) -> int:
    """Sticks at 16 bits. It starts afresh with each fault, as if its repair had cleared it."""
    return min(int((nic.loss.now() - nic.loss.total) * _PACKETS_PER_SECOND), 2**16 - 1)


_DEVICE_FILES: dict[str, _File] = {
    "hca_type": _fixed("MT4129"),
    "fw_ver": _fixed("28.43.2026"),
    **{f"device/{name}_link_width": _fixed(16) for name in ("current", "max")},
    **{f"device/{name}_link_speed": _fixed("32.0 GT/s PCIe") for name in ("current", "max")},
    "ports/1/link_layer": _fixed("InfiniBand"),
    "ports/1/state": _fixed("4: ACTIVE"),
    "ports/1/phys_state": _fixed("5: LinkUp"),
    "ports/1/rate": _fixed("400 Gb/sec (4X NDR)"),
    **{f"ports/1/counters/{name}": _fixed(0) for name in rdma.NARROW},
    "ports/1/counters/port_xmit_data": _words,
    "ports/1/counters/port_rcv_data": _words,
    "ports/1/counters/port_xmit_packets": _packets,
    "ports/1/counters/port_rcv_packets": _packets,
    "ports/1/counters/port_xmit_wait": _wait,
    "ports/1/counters/port_rcv_errors": _damaged,
    "ports/1/hw_counters/packet_seq_err": lambda _, nic: _lost(nic) % 2**32,
    "ports/1/hw_counters/local_ack_timeout_err": _fixed(0),
}
_FILES = {
    f"{rdma.CLASS}/{device}/{path}": (device, content)
    for device in NIC_NAMES
    for path, content in _DEVICE_FILES.items()
}

_UNCORRECTED = "devices/system/edac/mc/mc0/ue_count"
#: By path, the trouble that changes a file, and what the file then holds.
_TROUBLED = {
    _UNCORRECTED: (HostTrouble.MEMORY_ERRORS, 1),
    f"{rdma.CLASS}/{NIC_NAMES[0]}/device/current_link_width": (HostTrouble.NIC_PCIE, 4),
}
_FILES[_UNCORRECTED] = NIC_NAMES[0], _fixed(0)


@functools.cache
def _entries(folder: str) -> list[str]:
    inside = (path.removeprefix(f"{folder}/") for path in _FILES if path.startswith(f"{folder}/"))
    return sorted({path.partition("/")[0] for path in inside})


class SimulatedSysfs:
    blocks = False

    def __init__(self, place: Place, hardware: Hardware) -> None:
        self._hardware = hardware
        self._guids = {
            f"{rdma.CLASS}/{device}/node_guid": bytes.fromhex(place.nic_guid(rail)).hex(":", 2)
            for rail, device in enumerate(NIC_NAMES)
        }

    def read(self, path: str) -> bytes:
        value: object
        if path in _TROUBLED and _TROUBLED[path][0] in self._hardware.host_troubles:
            value = _TROUBLED[path][1]
        elif path in _FILES:
            device, content = _FILES[path]
            value = content(self._hardware.busy_seconds, self._hardware.nics[device])
        elif path in self._guids:
            value = self._guids[path]
        else:
            raise FileNotFoundError(errno.ENOENT, "No such file or directory", path)
        return f"{value}\n".encode()

    def names(self, path: str) -> list[str]:
        return _entries(path)

    def real_path(self, path: str) -> str:
        return path

    def statistics(self, interface: str) -> dict[str, int]:
        return {}

    def has_default_route(self, interface: str) -> bool:
        return False
