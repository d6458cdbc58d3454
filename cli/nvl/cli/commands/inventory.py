"""`nvlctl inventory`: list versions and serial numbers, and point out the odd ones."""

from collections import defaultdict
from typing import Annotated

import typer

from nvl.cli.arguments import OnlyRacks, connect, examples
from nvl.cli.render.output import Data, Format, Output, Styled, emit, heading, line, plain, table
from nvl.cli.render.rack_map import lacking
from nvl.common.hostlist import compress

app = typer.Typer()

_VERSIONS = {
    "driver": "DRIVER",
    "kernel": "KERNEL",
    "vbios": "VBIOS",
    "nic_firmware": "NIC FIRMWARE",
}


@app.command(epilog=examples("nvlctl inventory", "nvlctl inventory --rack r001 --odd"))
def inventory(
    rack: OnlyRacks = None,
    odd: Annotated[
        bool, typer.Option("--odd", help="List only the trays that differ from their racks.")
    ] = False,
    switches: Annotated[
        bool, typer.Option("--switches", help="List only the switch trays.")
    ] = False,
    output: Output = Format.TABLE,
) -> None:
    """List drivers, firmware and serial numbers, and point out what differs within a rack."""
    with connect() as client:
        whole = plain(client.inventory(rack or ()))
    nodes, trays = ([r for r in whole[key] if r["odd"] or not odd] for key in ("nodes", "switches"))

    def draw(_: object) -> None:
        if not switches:
            _nodes(nodes)
        if trays and not switches:
            line()
        if trays or switches:
            _switches(trays)
        _remarks(whole)

    emit(output, trays if switches else nodes, draw)


def _version(row: Data, of: str, version: str) -> object:
    is_odd = any(each["of"] == of for each in row["odd"])
    return Styled(f"{version} *", "yellow") if is_odd else version


def _nodes(nodes: list[Data]) -> None:
    table(
        ["NODE", "RACK", *_VERSIONS.values(), "HOST SERIAL", "BOARD SERIALS"],
        [
            (
                node["node"],
                node["rack"],
                *(_version(node, of, node[of]) for of in _VERSIONS),
                node["host_serial"],
                ",".join(node["board_serials"]),
            )
            for node in nodes
        ],
    )


def _switches(trays: list[Data]) -> None:
    parts = sorted({part for tray in trays for part in tray["firmware"]})
    table(
        ["SWITCH", "RACK", "SERIAL", *parts],
        [
            (
                tray["switch"],
                tray["rack"],
                tray["serial"],
                *(_version(tray, part, tray["firmware"].get(part, "")) for part in parts),
            )
            for tray in trays
        ],
    )


def _remarks(whole: Data) -> None:
    names: dict[tuple[str, str, str, str], list[str]] = defaultdict(list)
    for row in (*whole["nodes"], *whole["switches"]):
        for odd in row["odd"]:
            key = row["rack"], odd["of"], odd["version"], odd["usual"]
            names[key].append(row.get("node") or row["switch"])
    remarks = [
        f"{compress(trays)}: {of} is {version}, and "
        + (f"most of {rack} has {usual}" if usual else f"{rack} is split")
        for (rack, of, version, usual), trays in names.items()
    ]
    missing = {node["rack"]: node["missing_trays"] for node in whole["nodes"]}
    remarks += [f"{rack} lacks {lacking(trays)}" for rack, trays in missing.items() if trays]
    heading("Odd ones" if remarks else "No tray is missing, or differs from its rack.")
    for remark in remarks:
        line("  ", remark)
