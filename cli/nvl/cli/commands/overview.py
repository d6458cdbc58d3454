"""The cluster as a whole: its status, brakes and snapshot."""

from collections import Counter
from typing import Annotated

import typer

from nvl.cli.arguments import connect, examples
from nvl.cli.render.output import Data, Format, Output, Styled, count, emit, fields, plain, table
from nvl.proto.v1 import operator_pb2 as pb

app = typer.Typer()


@app.command(epilog=examples("nvlctl status"))
def status(output: Output = Format.TABLE) -> None:
    """Show the cluster at a glance."""
    with connect() as client:
        emit(output, plain(client.status()), draw_status)


def tally(counts: Data, *kinds: str) -> str:
    return ", ".join(f"{counts[kind]:,} {kind}" for kind in kinds if counts.get(kind))


def use(nodes: Data) -> str:
    """Each node counts once, so these add up to the total."""
    counts = {kind: nodes[kind] for kind in ("members", "spares", "free")}
    counts["unavailable"] = max(0, nodes["total"] - sum(counts.values()))
    return tally(counts, *counts) or "no nodes"


def overlaps(nodes: Data) -> str:
    """What cuts across `use`: a drained node, for one, may still be a member."""
    return tally(nodes | {"drained": nodes["held"]}, "drained", "lent", "kept")


def draw_status(view: Data) -> None:
    nodes, shed = view["nodes"], view["telemetry_shed"]
    health = tally(nodes, "healthy", "degraded", "failed", "unknown") or "none"
    states = "running", "pending", "unrecorded", "succeeded", "failed", "cancelled"
    observing = Styled("observe: nothing is recovered automatically", "yellow")
    waiting = f"; {view['undelivered']:,} undelivered" if view["undelivered"] else ""
    fields(
        ("Controller", view["version"]),
        ("Mode", observing if view["mode"] == "observe" else view["mode"]),
        ("Automation", _automation(view)),
        ("Nodes", f"{nodes['total']:,} in {count(view['racks'], 'rack')}: {health}"),
        ("Use", use(nodes)),
        ("Among these", overlaps(nodes)),
        (
            "No spare",
            ", ".join(
                f"{s['job']} slice {s['slice']} in {s['rack']}" for s in view["without_spares"]
            ),
        ),
        ("Jobs", tally(view["jobs"], *states) or "none"),
        ("Alerts", f"{view['alerts_firing']:,} firing{waiting}"),
        ("Workers", ", ".join(view["telemetry_workers"])),
        ("Overload", f"counters shed {count(shed, 'time')}" if shed else None),
        *(("Withheld", Styled(text, "yellow")) for text in view["withheld"]),
        *(("Problem", Styled(text, "red")) for text in view["problems"]),
    )


def _automation(view: Data) -> object:
    if view["halted"]:
        return Styled(
            "halted: too many nodes failed or went silent; `nvlctl resume` goes on", "red"
        )
    if view["paused"]:
        return Styled(f"paused {view['paused']}", "yellow")
    used = f"{view['budget_spent']:,} of its budget of {count(view['budget'], 'node')} spent"
    return f"running; {used}" if view["mode"] == "enforce" else None


@app.command(epilog=examples("nvlctl pause --reason 'switch firmware update'"))
def pause(
    reason: Annotated[str, typer.Option(help="Why; shown by `status`.")] = "",
    output: Output = Format.TABLE,
) -> None:
    """Stop automatic recovery. Health, alerts, submissions and people's commands go on."""
    with connect() as client:
        emit(output, plain(client.operator.Pause(pb.PauseRequest(reason=reason))), draw_status)


@app.command(epilog=examples("nvlctl resume"))
def resume(output: Output = Format.TABLE) -> None:
    """End a pause or a halt, and make the recoveries that have waited."""
    with connect() as client:
        emit(output, plain(client.operator.Resume(pb.ResumeRequest())), draw_status)


@app.command(
    epilog=examples("nvlctl snapshot > now.json && nvlctl plan place --cluster now.json --nodes 32")
)
def snapshot(output: Output = Format.JSON) -> None:
    """Print the cluster as counts, for `plan place`."""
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
