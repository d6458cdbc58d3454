"""`nvlctl rack`: show a rack's NVLink fabric, and rename or remove a rack."""

from typing import Annotated

import typer

from nvl.cli.arguments import connect, examples, group
from nvl.cli.render import link_matrix, node_views
from nvl.cli.render.output import Format, Output, emit, line, plain
from nvl.proto.v1 import operator_pb2 as pb

app = group("See a rack's NVLinks and switches, or rename or remove it.")

Name = Annotated[str, typer.Argument(metavar="RACK")]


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
