"""`nvlctl status`, `pause`, `resume` and `snapshot`, which concern the whole cluster."""

from collections import Counter
from typing import Annotated

import typer

from nvl.cli.arguments import connect, examples
from nvl.cli.render.output import Data, Format, Output, emit, plain, table
from nvl.cli.render.status_views import draw_status
from nvl.proto.v1 import operator_pb2 as pb

app = typer.Typer()


@app.command(epilog=examples("nvlctl status"))
def status(output: Output = Format.TABLE) -> None:
    """Show the cluster at a glance."""
    with connect() as client:
        emit(output, plain(client.status()), draw_status)


@app.command(epilog=examples("nvlctl pause --reason 'switch firmware update'"))
def pause(
    reason: Annotated[
        str, typer.Option(help="Why you are pausing. `nvlctl status` shows it.")
    ] = "",
    output: Output = Format.TABLE,
) -> None:
    """Pause automatic recovery.

    Health checks, alerts, job submissions and operators' commands still work.
    """
    with connect() as client:
        emit(output, plain(client.operator.Pause(pb.PauseRequest(reason=reason))), draw_status)


@app.command(epilog=examples("nvlctl resume"))
def resume(output: Output = Format.TABLE) -> None:
    """Resume automatic recovery after a pause or a halt, and recover the jobs that waited."""
    with connect() as client:
        emit(output, plain(client.operator.Resume(pb.ResumeRequest())), draw_status)


@app.command(
    epilog=examples("nvlctl snapshot > now.json && nvlctl plan place --cluster now.json --nodes 32")
)
def snapshot(output: Output = Format.JSON) -> None:
    """Print how many nodes each rack and job has, as input for `nvlctl plan place`."""
    with connect() as client:
        emit(
            output, as_sketch(client.operator.GetSnapshot(pb.GetSnapshotRequest())), _draw_snapshot
        )


def as_sketch(taken: pb.Snapshot) -> Data:
    racks = taken.racks
    return {
        "version": 1,
        "racks": {rack.name: rack.healthy for rack in racks},
        "degraded": {rack.name: rack.degraded for rack in racks if rack.degraded},
        "out_of_service": {r.name: plain(r)["out_of_service"] for r in racks if r.out_of_service},
        "jobs": [plain(job) for job in taken.jobs if job.slices],
    }


def _draw_snapshot(sketch: Data) -> None:
    used: Counter[str] = Counter()
    for part in (part for job in sketch["jobs"] for part in job["slices"]):
        used[part["rack"]] += part["nodes"] + part["spares"]
    rows = [(rack, healthy, healthy - used[rack]) for rack, healthy in sketch["racks"].items()]
    table(["RACK", "HEALTHY", "FREE"], rows)
