"""`nvlctl plan capacity`: compare how many nodes each slice size can use."""

from pathlib import Path
from typing import Annotated

import typer

from nvl.cli.arguments import examples, number
from nvl.cli.files.outputs import write_svg
from nvl.cli.render.chart import Axis, line_chart
from nvl.cli.render.output import (
    Data,
    Format,
    Output,
    count,
    emit,
    fields,
    heading,
    line,
    note,
    table,
)
from nvl.common.errors import BadInput
from nvl.planning.models.availability import Fleet

MAX_CHOICES = 32
CHART_POINTS = 60

app = typer.Typer()


@app.command(
    epilog=examples(
        "nvlctl plan capacity --racks 128 --unavailable 0.02 --slice 8,9,16,18",
        "nvlctl plan capacity --racks 128 --unavailable 1%,2%,5% --svg capacity.svg",
    )
)
def capacity(
    racks: Annotated[
        int, typer.Option(min=1, max=10**7, help="The number of racks in the cluster.")
    ],
    unavailable: Annotated[
        str,
        typer.Option(
            metavar="SHARES",
            help="The share of nodes that are down, such as 0.02 or 2%. Separate several with "
            "commas.",
        ),
    ] = "0.02",
    slices: Annotated[
        str | None,
        typer.Option(
            "--slice",
            metavar="SIZES",
            help="The slice sizes to compare. Default: 8,9,16,18 in racks of 18.",
        ),
    ] = None,
    rack_nodes: Annotated[
        int, typer.Option(min=1, max=1024, help="The number of nodes in a rack.")
    ] = 18,
    node_days: Annotated[
        float,
        number("The mean number of days between one node's interruptions.", 1e-3, 1e9, "DAYS"),
    ] = 490,
    svg: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write a chart to this SVG file.")
    ] = None,
    output: Output = Format.TABLE,
) -> None:
    """Show how many nodes each slice size can use while some are down."""
    fleet = Fleet(racks, rack_nodes, node_days)
    shares = [_share(word) for word in _words("--unavailable", unavailable)]
    if slices is None:
        half = rack_nodes // 2
        sizes = sorted({max(1, size) for size in (half - 1, half, rack_nodes - 2, rack_nodes)})
    else:
        sizes = [_size(word, rack_nodes) for word in _words("--slice", slices)]
    if svg:
        _write_chart(svg, fleet, sizes, shares)
    rows = [row for share in shares for row in _rows(fleet, sizes, share)]
    emit(output, rows, lambda rows: _draw(fleet, rows, len(sizes)))


def _words(option: str, text: str) -> list[str]:
    words = text.replace(" %", "%").replace(",", " ").replace(";", " ").split()
    if not 1 <= len(words) <= MAX_CHOICES:
        raise BadInput(f"{option} takes 1 to {MAX_CHOICES} values, separated by commas")
    return words


def _share(word: str) -> float:
    try:
        share = float(word.removesuffix("%")) / (100 if word.endswith("%") else 1)
    except ValueError:
        share = -1
    if not 0 <= share <= 1:
        raise BadInput(f"--unavailable must be from 0 to 1, such as 0.02 or 2%, not {word[:40]!r}")
    return share


def _size(word: str, rack_nodes: int) -> int:
    if not (word.isdecimal() and len(word) < 10 and 1 <= int(word) <= rack_nodes):
        raise BadInput(
            f"--slice must be from 1 to a rack's {rack_nodes} nodes (--rack-nodes), "
            f"not {word[:40]!r}"
        )
    return int(word)


def _rows(fleet: Fleet, sizes: list[int], share: float) -> list[Data]:
    recommended, healthy = fleet.recommended_slice(sizes, share), fleet.nodes * (1 - share)
    return [
        {
            "slice": size,
            "unavailable": share,
            "usable_nodes": round(usable := fleet.usable_nodes(size, share)),
            "share_of_healthy": usable / healthy if healthy else 0,
            "recommended": size == recommended,
            "hours_between_interruptions": {
                part: fleet.hours_between_interruptions(nodes)
                for part, nodes in (
                    ("node", 1),
                    ("slice", size),
                    ("rack", fleet.rack_nodes),
                    ("cluster", fleet.nodes),
                )
            },
        }
        for size in sizes
    ]


def _draw(fleet: Fleet, rows: list[Data], sizes: int) -> None:
    line(f"Usable nodes of {fleet.nodes:,}, and their share of the healthy ones")
    groups = [rows[start : start + sizes] for start in range(0, len(rows), sizes)]
    table(
        ["DOWN", *(f"SLICE {row['slice']}" for row in groups[0]), "RECOMMENDED"],
        [
            (
                _percent(group[0]["unavailable"]),
                *(f"{row['usable_nodes']:,} ({row['share_of_healthy']:.1%})" for row in group),
                next(row["slice"] for row in group if row["recommended"]),
            )
            for group in groups
        ],
    )
    heading("Mean time between interruptions")
    hours = rows[0]["hours_between_interruptions"]
    fields(*((f"A {part}", _period(hours[part])) for part in ("node", "rack", "cluster")))


def _percent(share: float) -> str:
    return f"{share * 100:.4g}%"


def _period(hours: float) -> str:
    if hours >= 48:
        return f"{hours / 24:,.0f} days"
    return f"{hours:.1f} hours" if hours >= 1 else f"{hours * 60:.3g} minutes"


def _write_chart(path: Path, fleet: Fleet, sizes: list[int], shares: list[float]) -> None:
    reach = min(1, max(0.1, 1.25 * max(shares)))
    steps = [reach * point / CHART_POINTS for point in range(CHART_POINTS + 1)]
    chart = line_chart(
        f"Usable nodes in {count(fleet.racks, 'rack')} of {fleet.rack_nodes}",
        Axis("Share of nodes down", _percent),
        Axis("Usable nodes", lambda nodes: f"{nodes:,.10g}"),
        {f"slice {size}": [(x, fleet.usable_nodes(size, x)) for x in steps] for size in sizes},
        marks=shares,
    )
    write_svg(path, chart)
    note(f"Wrote the chart to {path}.")
