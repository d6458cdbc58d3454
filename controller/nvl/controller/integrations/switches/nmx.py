"""Parsing NMX-T's telemetry for both ends of a rack's NVLinks, and finding the chips to blame."""

import math
import re
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from nvl.common.text import printable, shorten

#: A GB200 rack's is about 63 MiB.
MAX_BYTES = 512 << 20
_MAX_LINE_BYTES = 64 << 10
_MAX_PORTS = 16384
_RATE, *_COUNTERS = _METRICS = (b"Effective_BER", b"Symbol_Errors", b"Link_Down")
_STARTS = tuple(name + b"{" for name in _METRICS)
# A line has some thirty labels, and Prometheus's own parser would take seconds for each rack.
_LABEL = re.compile(
    rb"[{, ](Node_GUID|Port_Number|node_description|Device_ID|port_label"
    rb'|link_partner_(?:description|node_guid|port_num))="([^"]*)"'
)
#: As in "MF0;sw06:N5400_LD/U1".
_SWITCH = re.compile(r"MF\d+;([^:]*):.*?(?:/U([0-9]{1,2}))?")
_GPU = re.compile(r"GPUP\d|G[A-Z]\d{3}\b")
_BAD_BIT_ERROR_RATE = 1e-12
_RECENT_SECONDS = 3600

#: A GUID and a port's number.
_Port = tuple[str, str]


class Chip(NamedTuple):
    guid: str
    #: Its tray's own host name, and its number there from 1. Empty and 0 if NMX-T does not say.
    host: str = ""
    unit: int = 0

    def __str__(self) -> str:
        place = f"{self.host}/U{self.unit}" if self.unit else self.host
        return f"{self.guid} ({place})" if self.guid and place else self.guid or place


@dataclass(slots=True)
class _End:
    #: The switch chip at this end or the other, and what tells its links apart.
    chip: Chip
    link: _Port
    metrics: dict[bytes, float] = field(default_factory=dict)


class Scrape:
    """Takes the answer piece by piece, and keeps only what matters. Raises ValueError."""

    def __init__(self) -> None:
        self.ends: dict[_Port, _End] = {}
        self._rest = b""

    def feed(self, piece: bytes) -> None:
        *lines, self._rest = (self._rest + piece).split(b"\n")
        for line in lines:
            if line.startswith(_STARTS):
                self._take(line)
        if len(self._rest) > _MAX_LINE_BYTES:
            raise ValueError(f"it has a line of over {_MAX_LINE_BYTES >> 10} KiB")

    def finish(self) -> None:
        self.feed(b"\n")
        if not self.ends:
            raise ValueError(f"it gives no switch port's {b', '.join(_METRICS).decode()}")

    def _take(self, line: bytes) -> None:
        labelled, _, figures = line.rpartition(b"}")
        try:
            value = float(figures.split()[0])
        except (ValueError, IndexError):
            return
        labels = {
            name.decode(): shorten(printable(text.decode(errors="replace")), 100)
            for name, text in _LABEL.findall(labelled)
        }
        port = labels.get("Node_GUID", "").lower(), labels.get("Port_Number", "")
        if (
            all(port)
            and math.isfinite(value)
            and (end := self.ends.get(port) or _end(port, labels))
        ):
            self.ends[port] = end
            end.metrics[labelled.partition(b"{")[0]] = value
            if len(self.ends) > _MAX_PORTS:
                raise ValueError(f"it has over {_MAX_PORTS:,} ports")


def _end(port: _Port, labels: dict[str, str]) -> _End | None:
    """None for a GPU's port that names no switch chip."""
    own, partner = labels.get("node_description", ""), labels.get("link_partner_description", "")
    signs = (own, labels.get("Device_ID", ""), labels.get("port_label", ""))
    if _SWITCH.fullmatch(own) or not (_SWITCH.fullmatch(partner) or any(map(_GPU.match, signs))):
        return _End(_chip(port[0], own), port)
    guid = labels.get("link_partner_node_guid", "").lower()
    # A port that is down has a partner of zeros.
    chip = _chip(guid if guid.strip("0x") and guid.startswith("0x") else "", partner)
    number = labels.get("link_partner_port_num")
    return _End(chip, (chip.guid, number) if number else port) if any(chip) else None


def _chip(guid: str, description: str) -> Chip:
    found = _SWITCH.fullmatch(description)
    return Chip(guid, found[1], int(found[2] or 0)) if found else Chip(guid)


@dataclass
class Errors:
    """By switch chip, counts of its links. Errors at either end of a link are that link's."""

    links: Counter[Chip]
    erred: Counter[Chip]
    #: Those that erred, and whose bit error rate is high.
    bad: Counter[Chip]

    def blamed(self, chips_in_rack: int, ports_per_chip: int) -> list[Chip]:
        """A bad GPU or node has bad links on every chip alike. A bad chip has far more."""
        counts = sorted([*self.bad.values(), *[0] * (chips_in_rack - len(self.bad))])
        usual = counts[(len(counts) - 1) // 2] if len(counts) > 1 else 0
        return [chip for chip, count in self.bad.items() if 4 * (count - usual) >= ports_per_chip]


class ErrorWatch:
    """Tells which links' counters have risen lately."""

    def __init__(self) -> None:
        self._counts: dict[_Port, tuple[float | None, ...]] = {}
        self._erred_at: dict[_Port, float] = {}
        #: Only a second scrape can show that errors have stopped.
        self.has_compared = False

    def take(self, scrape: Scrape, now: float) -> Errors:
        ends, before = scrape.ends, self._counts
        self.has_compared = bool(before)
        self._counts = {port: tuple(map(end.metrics.get, _COUNTERS)) for port, end in ends.items()}
        self._erred_at = {
            port: at
            for port, at in self._erred_at.items()
            if port in ends and now - at < _RECENT_SECONDS
        }
        for port in before.keys() & ends.keys():
            pairs = zip(before[port], self._counts[port], strict=True)
            if any(old is not None and new is not None and new > old for old, new in pairs):
                self._erred_at[port] = now
        # A chip's own ports may leave it to their partners to say which tray it is in.
        named = {
            end.chip.guid: end.chip for end in ends.values() if end.chip.guid and end.chip.host
        }

        def count(chosen: list[_End]) -> Counter[Chip]:
            links = {(named.get(end.chip.guid, end.chip), end.link) for end in chosen}
            return Counter(chip for chip, _ in links)

        erred = [ends[port] for port in self._erred_at]
        bad = [end for end in erred if end.metrics.get(_RATE, 0) > _BAD_BIT_ERROR_RATE]
        return Errors(count([*ends.values()]), count(erred), count(bad))
