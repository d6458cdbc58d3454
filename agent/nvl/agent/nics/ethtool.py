"""A network interface's pause, discard and FEC counters, as `ethtool -S` gets them."""

import errno
import fcntl
import re
import socket
import struct
import time
from array import array
from collections.abc import Callable
from typing import NamedTuple

#: By column, the statistics behind it. A priority has pause counters only while PFC is on for it.
STATISTICS = {
    "stalled_microseconds": r"rx_(prio\d|global)_pause_duration",
    "pausing_microseconds": r"tx_(prio\d|global)_pause_duration",
    "rx_prio_discards": r"rx_prio\d_(discards|buf_discard|cong_discard)",
    **{
        name: name
        for name in (
            "rx_discards_phy",
            "tx_discards_phy",
            "rx_crc_errors_phy",
            "rx_pcs_symbol_err_phy",
            "rx_corrected_bits_phy",
            "link_down_events_phy",
        )
    },
}
#: All that is on the wire, whichever function sent it.
TRAFFIC = {name: f"{name}_phy" for name in ("tx_bytes", "rx_bytes", "tx_packets", "rx_packets")}
_COLUMN = re.compile(
    "|".join(f"(?P<{column}>{names})" for column, names in (STATISTICS | TRAFFIC).items())
)

# From linux/sockios.h and linux/ethtool.h.
_SIOCETHTOOL = 0x8946
_GSTRINGS, _GSTATS, _GSSET_INFO = 0x1B, 0x1D, 0x37
_SS_STATS = 1
_NAME_BYTES = 32
# Older kernels write as many entries as there are by then, whatever the buffer holds.
_SPARE_ENTRIES = 16384
_NAMES_SECONDS = 60

#: Sends the request in the buffer to an interface's driver, which answers in the same buffer.
Ioctl = Callable[[str, "array[int]"], None]


def column_of(statistic: str) -> str | None:
    found = _COLUMN.fullmatch(statistic)
    return found.lastgroup if found else None


def _ioctl(interface: str, buffer: "array[int]") -> None:
    request = struct.pack("16sP16x", interface.encode(), buffer.buffer_info()[0])
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as handle:
        fcntl.ioctl(handle, _SIOCETHTOOL, request)


class _Names(NamedTuple):
    total: int
    read_at: float
    #: Where each wanted statistic is, among the thousands that mlx5 has.
    places: dict[str, int]


class Ethtool:
    def __init__(self, ioctl: Ioctl = _ioctl) -> None:
        self._ioctl = ioctl
        self._names: dict[str, _Names] = {}

    def read(self, interface: str) -> dict[str, int]:
        """Those of STATISTICS and TRAFFIC that the interface has. Blocks, and raises OSError."""
        answer = self._ask(interface, struct.pack("IIQ", _GSSET_INFO, 0, 1 << _SS_STATS), 4)
        has_statistics, total = struct.unpack_from("QI", answer, 8)
        if not has_statistics:
            return {}
        names = self._names.get(interface)
        if not names or names.total != total or time.monotonic() > names.read_at + _NAMES_SECONDS:
            names = self._names[interface] = self._read_names(interface, total)
        answer = self._ask(interface, struct.pack("II", _GSTATS, total), _room(total, 8))
        _expect(total, answer, 4)
        return {
            name: struct.unpack_from("Q", answer, 8 + 8 * place)[0]
            for name, place in names.places.items()
        }

    def _read_names(self, interface: str, total: int) -> _Names:
        request = struct.pack("III", _GSTRINGS, _SS_STATS, total)
        answer = self._ask(interface, request, _room(total, _NAME_BYTES))
        _expect(total, answer, 8)
        packed = struct.iter_unpack(f"{_NAME_BYTES}s", answer[12 : 12 + total * _NAME_BYTES])
        names = (name.partition(b"\0")[0].decode(errors="replace") for (name,) in packed)
        places = {name: place for place, name in enumerate(names) if column_of(name)}
        return _Names(total, time.monotonic(), places)

    def _ask(self, interface: str, request: bytes, answer_bytes: int) -> "array[int]":
        buffer = array("B", request + bytes(answer_bytes))
        self._ioctl(interface, buffer)
        return buffer


def _room(total: int, entry_bytes: int) -> int:
    return (total + _SPARE_ENTRIES) * entry_bytes


def _expect(total: int, answer: "array[int]", offset: int) -> None:
    if struct.unpack_from("I", answer, offset)[0] != total:
        raise OSError(errno.EAGAIN, "the statistics changed while they were being read")
