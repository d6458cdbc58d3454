"""`nvlctl fabric`: inspect the scale-out network. fabric_cabling.py has the rest."""

import contextlib
import math
from collections.abc import Iterator
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from nvl.cli.arguments import connect, examples
from nvl.cli.files.outputs import write_svg
from nvl.cli.menu import menu
from nvl.cli.render import fabric_heatmap, fabric_views
from nvl.cli.render.output import Format, Output, emit, plain
from nvl.proto.v1 import fabric_pb2 as pb
from nvl.proto.v1.fabric_pb2_grpc import FabricStub

_CABLING = {
    "check": ("fabric_cabling", "Find mistakes in the cabling, with no controller."),
    "import": ("fabric_cabling", "Tell the controller which leaf each port is cabled to."),
}

app = typer.Typer(cls=menu(_CABLING))


class Metric(StrEnum):
    USE = "use"
    LOSS = "loss"
    STALL = "stall"


class RowKind(StrEnum):
    RACK = "rack"
    NODE = "node"


@app.command(epilog=examples("nvlctl fabric status"))
def status(output: Output = Format.TABLE) -> None:
    """Show the ports, the cabling, and each cause of loss or congestion."""
    with _fabric() as api:
        view = api.GetFabricStatus(pb.GetFabricStatusRequest())
    emit(output, plain(view), fabric_views.status)


@app.command(
    epilog=examples(
        "nvlctl fabric heatmap --metric stall",
        "nvlctl fabric heatmap --metric loss --rack r002 --svg loss.svg",
    )
)
def heatmap(
    metric: Annotated[
        Metric,
        typer.Option(
            case_sensitive=False,
            help="What to draw: the mean use, the worst packet loss, or the worst stall.",
        ),
    ] = Metric.USE,
    by: Annotated[
        RowKind | None,
        typer.Option(
            case_sensitive=False,
            help="What each row stands for. Default: a rack, or with --rack a node.",
        ),
    ] = None,
    rack: Annotated[str, typer.Option(metavar="NAME", help="Show only this rack.")] = "",
    svg: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write the heat map to this SVG file.")
    ] = None,
    output: Output = Format.TABLE,
) -> None:
    """Draw a heat map of racks or nodes by rail, from each port's latest sample."""
    by_node = by is RowKind.NODE or (by is None and bool(rack))
    number = pb.HeatmapMetric.Value(f"HEATMAP_METRIC_{metric.name}")
    request = pb.GetHeatmapRequest(metric=number, by_node=by_node, rack=rack)
    with _fabric() as api:
        view = plain(api.GetHeatmap(request))
    for row in view["rows"]:
        row["values"] = [None if math.isnan(value) else value for value in row["values"]]
    rows = {row["name"] or "(no rack)": row["values"] for row in view["rows"]}
    if svg:
        write_svg(svg, fabric_heatmap.svg(metric, view["rails"], rows))
    emit(output, view, lambda _: fabric_heatmap.draw(metric, view["rails"], rows))


@app.command(epilog=examples("nvlctl fabric port r001-n03", "nvlctl fabric port r001-n03 mlx5_1"))
def port(
    node: Annotated[str, typer.Argument(metavar="NODE")],
    nic: Annotated[
        str, typer.Argument(metavar="[NIC]", help="The NIC to show. Default: all of the node's.")
    ] = "",
    output: Output = Format.TABLE,
) -> None:
    """Show a node's ports: where each is cabled, and its recent use, loss and stalls."""
    with _fabric() as api:
        ports = api.GetPorts(pb.GetPortsRequest(node=node, nic=nic)).ports
    emit(output, [plain(each) for each in ports], fabric_views.ports)


@contextlib.contextmanager
def _fabric() -> Iterator[FabricStub]:
    with connect() as client:
        yield FabricStub(client.channel)
