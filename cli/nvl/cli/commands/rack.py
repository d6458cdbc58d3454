"""`nvlctl rack`: list racks, show one's NVLink fabric, and rename or remove one."""

from collections import Counter
from typing import Annotated

import typer

from nvl.cli.arguments import connect, examples
from nvl.cli.render import link_matrix, node_views
from nvl.cli.render.output import Data, Format, Output, Styled, emit, line, plain, table
from nvl.cli.render.rack_map import lacking
from nvl.proto.v1 import operator_pb2 as pb

app = typer.Typer()

Name = Annotated[str, typer.Argument(metavar="RACK")]
_HEALTHS = ("healthy", "degraded", "failed", "unknown")


@app.command("list", epilog=examples("nvlctl rack list"))
def list_racks(output: Output = Format.TABLE) -> None:
    """List every rack: its nodes by health, its free nodes, its jobs and what it lacks."""
    with connect() as client:
        racks = plain(client.topology())["racks"]
    emit(output, [*map(_summary, racks)], _listing)


def _summary(rack: Data) -> Data:
    nodes = rack["nodes"]
    healths = Counter(node["health"] for node in nodes)
    return rack | {
        "nodes": len(nodes),
        **{health: healths[health] for health in _HEALTHS},
        "drained": sum(bool(node["holds"]) for node in nodes),
        "free": sum(n["schedulable"] and not (n["job"] or n["kept_for"]) for n in nodes),
        "jobs": [*dict.fromkeys(job for node in nodes for job in node["jobs"])],
    }


def _listing(racks: list[Data]) -> None:
    counts = ("nodes", "gpus", *_HEALTHS, "drained", "free")
    table(
        ["RACK", *map(str.upper, counts), "JOBS", "REMARK"],
        [(r["name"], *(r[name] for name in counts), len(r["jobs"]), _remark(r)) for r in racks],
    )


def _remark(rack: Data) -> object:
    remarks = [f"out of service: {rack['fault']}"] * bool(rack["fault"])
    remarks += [f"lacks {lacking(rack['missing_trays'])}"] * bool(rack["missing_trays"])
    return Styled("; ".join(remarks), "red" if rack["fault"] else "yellow") if remarks else None


@app.command(epilog=examples("nvlctl rack show r001"))
def show(name: Name, output: Output = Format.TABLE) -> None:
    """Draw each GPU's link to each switch chip: its state, its errors and its traffic."""
    with connect() as client:
        details = plain(client.operator.GetRack(pb.GetRackRequest(name=name)))
    emit(output, details.pop("rack") | details, link_matrix.draw)


@app.command(epilog=examples("nvlctl rack rename rack-1820000000001 hall2-b07"))
def rename(
    name: Name,
    new_name: Annotated[str, typer.Argument(metavar="NAME")],
    output: Output = Format.TABLE,
) -> None:
    """Rename a rack. The name stays with its chassis, and overrides the controller's config."""
    with connect() as client:
        rack = client.operator.RenameRack(pb.RenameRackRequest(name=name, new_name=new_name))
    emit(output, plain(rack), lambda _: line(f"{name} is now {rack.name}."))


@app.command(epilog=examples("nvlctl rack remove r001"))
def remove(name: Name, output: Output = Format.TABLE) -> None:
    """Remove a rack that has left the cluster, and its nodes. Stop their agents first."""
    with connect() as client:
        emit(
            output,
            plain(client.operator.RemoveRack(pb.RemoveRackRequest(name=name))),
            node_views.removed,
        )
