"""Prometheus series for NVLinks and scale-out ports.

Stale, unsupported or stuck values are left out.
"""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from nvl.common.tables import BLIND, LINK_UP, Table
from nvl.controller.agents.telemetry import Kind
from nvl.controller.integrations.metrics.page import Metric, Page, labels
from nvl.controller.integrations.metrics.state import place
from nvl.controller.store.paced_reads import read_in_turns
from nvl.controller.store.writer import Writer
from nvl.core.state.node import Node
from nvl.core.state.view import ClusterView

#: A node's latest table of a kind, unless that is stale.
Tables = Callable[[str, Kind], Table | None]

_PORT_ACTIVE = 4

LINKS = Metric("nvl_node_links", "The node's NVLinks and scale-out ports, by whether they are up.")


class Column(NamedTuple):
    name: str
    metric: Metric
    #: From the table's unit.
    convert: Callable[[int], float] = int


def _counter(prefix: str, column: str, name: str, summary: str) -> Column:
    return Column(column, Metric(f"nvl_{prefix}_{name}_total", summary))


def _link_is_up(state: int) -> int:
    return int(state in LINK_UP)


def _port_is_up(state: int) -> int:
    return int(state == _PORT_ACTIVE)


_link, _port = functools.partial(_counter, "nvlink"), functools.partial(_counter, "port")
_COLUMNS: Mapping[Kind, tuple[Column, ...]] = {
    "links": (
        Column("state", Metric("nvl_nvlink_up", "1 while the NVLink works."), _link_is_up),
        _link("tx_bytes", "transmit_bytes", "Bytes that the GPU sent on the NVLink."),
        _link("rx_bytes", "receive_bytes", "Bytes that the GPU received on the NVLink."),
        _link("recoveries", "recoveries", "Times that the NVLink was retrained."),
        _link("effective_errors", "errors", "Errors that correction did not mend."),
    ),
    "ports": (
        Column("state", Metric("nvl_port_up", "1 while the port is active."), _port_is_up),
        _port("tx_bytes", "transmit_bytes", "Bytes that the port sent."),
        _port("rx_bytes", "receive_bytes", "Bytes that the port received."),
        _port("tx_packets", "transmit_packets", "Packets that the port sent."),
        _port("port_xmit_discards", "transmit_discards", "Packets that it could not send."),
        _port("port_rcv_errors", "receive_errors", "Packets that arrived damaged."),
        _port("packet_seq_err", "sequence_errors", "Times that a peer missed a packet."),
        _port("link_downed", "link_downs", "Times that the port's link went down."),
        Column(
            "stalled_microseconds",
            Metric("nvl_port_stalled_seconds_total", "Time spent paused or without credit."),
            lambda microseconds: microseconds / 1e6,
        ),
    ),
}
_STATES: Mapping[Kind, tuple[str, str]] = {
    kind: (labels(kind=word, state="down"), labels(kind=word, state="up"))
    for kind, word in zip(_COLUMNS, ("nvlink", "port"), strict=True)
}


class Links:
    """The tables of one scrape."""

    def __init__(self) -> None:
        self._places: dict[Kind, list[str]] = {kind: [] for kind in _COLUMNS}
        self._tables: dict[Kind, list[Table]] = {kind: [] for kind in _COLUMNS}

    async def gather(self, writer: Writer, tables: Tables, page: Page) -> None:
        """Adds each node's totals to the page."""

        def look(cluster: ClusterView, node: Node) -> None:
            for kind, (state, *_) in _COLUMNS.items():
                if not node.silent and (table := tables(node.name, kind)):
                    self._places[kind].append(where := place(cluster, node))
                    self._tables[kind].append(table)
                    values = table.column(state.name) if state.name in table.columns else ()
                    if known := [state.convert(value) for value in values if value < BLIND]:
                        for is_up, label in enumerate(_STATES[kind]):
                            page.add(LINKS, known.count(is_up), where, label)

        await read_in_turns(writer, lambda c: c.nodes, look)

    def pieces(self) -> Iterator[str]:
        """Each link's series, made only as they are sent."""
        for kind, columns in _COLUMNS.items():
            for name, metric, convert in columns:
                yield metric.header
                for where, table in zip(self._places[kind], self._tables[kind], strict=True):
                    if name in table.columns:
                        rows = _row_labels(kind, table.rows)
                        pairs = zip(rows, table.column(name), strict=True)
                        start = f"{metric.name}{{{where},"
                        yield "".join(
                            [f"{start}{row}}} {convert(v)}\n" for row, v in pairs if v < BLIND]
                        )


@functools.lru_cache(64)
def _row_labels(kind: Kind, rows: tuple[str, ...]) -> list[str]:
    if kind == "ports":
        return [labels(nic=row) for row in rows]
    return [labels(gpu=gpu, link=link) for gpu, _, link in (row.partition("/") for row in rows)]
