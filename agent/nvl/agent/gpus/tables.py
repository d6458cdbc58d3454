"""The telemetry tables of GPUs and NVLinks, with the figures that take more than one reading."""

from array import array
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from nvl.agent.findings import Finding
from nvl.agent.gpus.readings import GPU_COLUMNS, GpuReading, NvmlReading
from nvl.agent.gpus.watch import GpuWatch
from nvl.common.tables import MISSING, Table

_COLUMNS = (*GPU_COLUMNS, "idle_seconds", "xids", "last_xid", "nvlink_tx_bytes", "nvlink_rx_bytes")
_XID = "xid_"


@dataclass
class _Past:
    worked_at: float
    #: By column: how many links could be read last time, and the sum of their counters.
    sums: dict[str, tuple[int, int]] = field(default_factory=dict)
    totals: Counter[str] = field(default_factory=Counter)

    def add_traffic(self, column: str, per_link: "array[int]") -> int:
        """The total only rises, even when a link's counter is reset or cannot be read."""
        unread = per_link.count(MISSING)
        now = len(per_link) - unread, sum(per_link) - unread * MISSING
        links, before = self.sums.get(column, now)
        self.totals[column] += max(0, now[1] - before) * (links == now[0])
        self.sums[column] = now
        return self.totals[column] if now[0] else MISSING


class GpuTable:
    def __init__(self) -> None:
        self.latest: Table | None = None
        self._pasts: dict[str, _Past] = {}
        #: By PCI address.
        self._last_xids: dict[str, int] = {}

    def take_line(self, finding: Finding) -> None:
        if finding.code.startswith(_XID) and len(self._last_xids) < 256:
            self._last_xids[finding.pci] = int(finding.code.removeprefix(_XID))

    def take(self, reading: NvmlReading, line_counts: Mapping[str, int]) -> None:
        """`line_counts` are the journal's."""
        xids, values = Counter[str](), array("Q")
        for key, count in line_counts.items():
            if key.startswith(_XID):
                xids[key.partition(" ")[2]] += count
        for gpu in reading.gpus:
            row = gpu.values | self._over_time(gpu, reading.read_at_seconds)
            if pci := gpu.identity.pci:
                row |= {"xids": xids[pci], "last_xid": self._last_xids.get(pci, MISSING)}
            values.extend([row.get(column, MISSING) for column in _COLUMNS])
        rows = tuple(str(gpu.identity.index) for gpu in reading.gpus)
        self.latest = Table(rows, _COLUMNS, values, reading.read_at_seconds) if rows else None

    def _over_time(self, gpu: GpuReading, now: float) -> dict[str, int]:
        past = self._pasts.get(gpu.key) or self._pasts.setdefault(gpu.key, _Past(now))
        use = gpu.values.get("utilization_percent")
        if use != 0:
            past.worked_at = now
        return {"idle_seconds": MISSING if use is None else int(now - past.worked_at)} | {
            f"nvlink_{column}": past.add_traffic(column, gpu.links[column])
            for column in ("tx_bytes", "rx_bytes")
            if column in gpu.links
        }


def link_table(watch: GpuWatch) -> Table:
    reading = watch.reading
    links = [gpu.links | watch.last_day(gpu) for gpu in reading.gpus]
    columns = tuple(dict.fromkeys(column for own in links for column in own))
    rows: list[str] = []
    values = array("Q")
    for gpu, own in zip(reading.gpus, links, strict=True):
        count = gpu.identity.link_count
        rows += [f"{gpu.identity.index}/{link}" for link in range(count)]
        block = array("Q", [MISSING]) * (count * len(columns))
        for column, per_link in own.items():
            block[columns.index(column) :: len(columns)] = per_link
        values += block
    return Table(tuple(rows), columns, values, reading.read_at_seconds)
