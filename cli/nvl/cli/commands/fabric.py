"""`nvlctl fabric`: inspect the scale-out network, and check or import its cabling."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from nvl.cli.arguments import connect, examples, group
from nvl.cli.render import fabric_heatmap, fabric_views
from nvl.cli.render.output import Data, Format, Output, emit, note, plain, write_svg
from nvl.client import Client
from nvl.common.errors import BadInput, NvlError
from nvl.common.text import shorten
from nvl.proto.v1 import fabric_pb2 as pb
from nvl.proto.v1.fabric_pb2_grpc import FabricStub

app = group("Look at the scale-out network and its cabling.")

Files = Annotated[
    list[Path],
    typer.Argument(
        metavar="FILE...",
        help="The output of ibnetdiscover, iblinkinfo or `lldpctl -f json`, or a CSV inventory. "
        "A file may be gzipped. Give - to read standard input.",
    ),
]

# The largest cabling takes far longer to store than any other call takes to answer.
_IMPORT_SECONDS = 120


class Metric(StrEnum):
    USE = "use"
    LOSS = "loss"
    STALL = "stall"


class RowKind(StrEnum):
    RACK = "rack"
    NODE = "node"


@app.command(
    epilog=examples(
        "ibnetdiscover > fabric.txt && nvlctl fabric check fabric.txt",
        "nvlctl fabric check lldp/*.json -o json",
    )
)
def check(files: Files, output: Output = Format.TABLE) -> None:
    """Find cables on the wrong rail, missing leaves and uplinks, loops, and slow or narrow links.

    This needs no controller. Findings do not change the exit status.
    """
    from nvl.cli.files.cabling import read_wiring
    from nvl.scaleout.cabling.check import check

    emit(output, dataclasses.asdict(check(read_wiring(files))), fabric_views.check)


@app.command(
    "import",
    epilog=examples(
        "ibnetdiscover | nvlctl fabric import -", "nvlctl fabric import rail0.txt.gz rail1.txt.gz"
    ),
)
def import_cabling(files: Files, output: Output = Format.TABLE) -> None:
    """Tell the controller which leaf each port is cabled to.

    The files together replace the stored cabling. If any file is bad, nothing is changed.
    """
    from nvl.cli.files.cabling import read_wiring
    from nvl.formats.cabling_stream import pieces
    from nvl.scaleout.cabling.leaves import Cabling
    from nvl.scaleout.cabling.wiring import BadCabling

    wiring = read_wiring(files)
    source = ", ".join("stdin" if str(path) == "-" else path.name for path in files)
    try:
        messages = pieces(Cabling.of(wiring), source)
    except BadCabling as error:
        raise BadInput(f"{shorten(source, 200)}: {error}") from None
    with _fabric() as api:
        answer = api.ImportCabling(iter(messages), timeout=_IMPORT_SECONDS)
    emit(output, plain(answer), fabric_views.imported)
    if wiring.is_excerpt:
        note("This is only a few lines of a capture. If it was cut off, import the whole one.")
    if answer.cabled < answer.ports:
        note(
            "Some ports are not in the cabling, so their alerts will name a rack and a rail, but "
            "no leaf. A port is matched by its GUID, or else by the names of its node and NIC. "
            "`nvlctl fabric port NODE` shows what was matched."
        )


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


def job_traffic(client: Client, job_id: str) -> Data | None:
    """None if the controller cannot say, which is no reason to show nothing of the job."""
    try:
        return plain(FabricStub(client.channel).GetJobTraffic(pb.GetJobTrafficRequest(name=job_id)))
    except NvlError as error:
        note(f"The job's traffic is left out: {error}")
        return None


@contextlib.contextmanager
def _fabric() -> Iterator[FabricStub]:
    with connect() as client:
        yield FabricStub(client.channel)
