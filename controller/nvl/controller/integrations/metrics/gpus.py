"""Prometheus series for each GPU. Stale or unsupported values are left out."""

import functools
from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

from nvl.common.tables import BLIND, Table
from nvl.controller.agents.idle_gpus import idle_gpus
from nvl.controller.integrations.metrics.links import Tables
from nvl.controller.integrations.metrics.page import Metric, Page, labels
from nvl.controller.integrations.metrics.state import place
from nvl.controller.store.paced_reads import read_in_turns
from nvl.controller.store.writer import Writer
from nvl.core.state.node import Node
from nvl.core.state.view import ClusterView

IDLE = Metric("nvl_job_idle_gpus", "The GPUs that a running job has had for a while, and not used.")
_THROTTLED = Metric("nvl_gpu_throttled", "1 while the GPU's clock is held down for this reason.")
_ECC = Metric("nvl_gpu_ecc_errors_total", "Errors in the GPU's memory, since the driver loaded.")


class _Series(NamedTuple):
    column: str
    metric: Metric
    #: From the table's unit.
    convert: Callable[[int], float] = int
    #: Any further label, with a comma before it.
    label: str = ""


def _plain(column: str, name: str, summary: str, convert: Callable[[int], float] = int) -> _Series:
    return _Series(column, Metric(f"nvl_gpu_{name}", summary), convert)


def _throttled(reason: str, bits: int) -> _Series:
    return _Series("clock_events", _THROTTLED, lambda v: +bool(v & bits), f',reason="{reason}"')


#: Those of one metric stand together.
_SERIES = (
    _plain("utilization_percent", "utilization_ratio", "Time spent in kernels.", lambda v: v / 100),
    _plain("memory_used_bytes", "memory_used_bytes", "The GPU's memory that is in use."),
    _plain("memory_total_bytes", "memory_total_bytes", "All of the GPU's memory."),
    _plain("temperature_celsius", "temperature_celsius", "The GPU's temperature."),
    _plain("power_milliwatts", "power_watts", "The power that it draws.", lambda v: v / 1000),
    _plain("clock_mhz", "clock_hertz", "The clock of its SMs.", lambda v: v * 10**6),
    _throttled("power_cap", 0x4),
    _throttled("heat", 0x60),
    _throttled("hardware", 0x88),
    _Series("ecc_corrected", _ECC, label=',kind="corrected"'),
    _Series("ecc_uncorrected", _ECC, label=',kind="uncorrected"'),
    _plain("xids", "xids_total", "The Xids that the kernel has logged for it in this boot."),
    _plain("last_xid", "last_xid", "The number of the latest of them."),
    _plain("nvlink_tx_bytes", "nvlink_transmit_bytes_total", "Bytes sent on all of its NVLinks."),
    _plain("nvlink_rx_bytes", "nvlink_receive_bytes_total", "Bytes received on all of them."),
)


class Gpus:
    """The tables of one scrape."""

    def __init__(self) -> None:
        self._tables: list[tuple[str, Table]] = []

    async def gather(self, writer: Writer, tables: Tables, page: Page) -> None:
        """Adds each job's idle GPUs to the page."""
        idle = Counter[str]()

        def look(cluster: ClusterView, node: Node) -> None:
            if not node.silent and (table := tables(node.name, "gpus")):
                self._tables.append((place(cluster, node), table))
                job, gpus = idle_gpus(cluster, node, table)
                occupant = cluster.running_rank(node.name)
                for each in (occupant[0],) if occupant else cluster.outside.on(node.name):
                    idle[each.name] += len(gpus) * (each.name == job)

        await read_in_turns(writer, lambda c: c.nodes, look)
        for job, count in idle.items():
            page.add(IDLE, count, labels(job_name=job))

    def pieces(self) -> Iterator[str]:
        """Each GPU's series, made only as they are sent."""
        last = None
        for column, metric, convert, label in _SERIES:
            if metric is not last:
                yield (last := metric).header
            for where, table in self._tables:
                if column in table.columns:
                    start = f"{metric.name}{{{where},"
                    pairs = zip(_row_labels(table.rows), table.column(column), strict=True)
                    yield "".join(
                        [f"{start}{gpu}{label}}} {convert(v)}\n" for gpu, v in pairs if v < BLIND]
                    )


@functools.lru_cache(64)
def _row_labels(rows: tuple[str, ...]) -> list[str]:
    return [labels(gpu=row) for row in rows]
