"""`nvlctl replay`: traces through the real core, under one policy or several side by side."""

import math
import statistics
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from nvl.cli.arguments import examples
from nvl.cli.durations import spell
from nvl.cli.render.output import Data, Format, Output, count, emit, line, note, table
from nvl.common.errors import BadInput
from nvl.core.state.policy import Policy
from nvl.options.spec import MAX_NODES, MAX_SECONDS
from nvl.planning.replay.policies import GroupPolicy, Tactic
from nvl.planning.replay.progress import Costs
from nvl.sim.layout import TRAYS_PER_RACK

if TYPE_CHECKING:
    from nvl.planning.replay.player import Tally
    from nvl.planning.replay.setup import Setup
    from nvl.planning.traces.faults import FaultTrace
    from nvl.planning.traces.jobs import JobTrace

app = typer.Typer()

_MAX_RACKS = 512
_POLICIES = f"{', '.join(Tactic)} (all); or {', '.join(GroupPolicy)}"


def _number(summary: str, least: float = 0, most: float = MAX_SECONDS) -> Any:
    def finite(value: float) -> float:
        if math.isnan(value):
            raise typer.BadParameter("give a number")
        return value

    return typer.Option(min=least, max=most, callback=finite, help=summary)


@app.command(
    epilog=examples(
        "nvlctl replay --faults fault_trace.json --racks 22 --slice 16 --filler",
        "nvlctl replay --faults faults.csv --jobs jobs.csv --racks 12 --slice 16 --policy all",
    )
)
def replay(
    faults: Annotated[Path, typer.Option(metavar="FILE", help="When each node was down.")],
    racks: Annotated[int, typer.Option(min=1, max=_MAX_RACKS, help="Of 18 nodes each.")],
    slice_size: Annotated[
        int, typer.Option("--slice", min=1, max=TRAYS_PER_RACK, help="Nodes that share a rack.")
    ] = 16,
    jobs: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="CSV, or what `sacct -P` prints. Default: an endless queue of one-slice jobs.",
        ),
    ] = None,
    seed: Annotated[int, typer.Option(help="Deals the trace's ids to nodes.")] = 0,
    policy: Annotated[
        str, typer.Option(metavar="NAMES", help=f"With commas, of {_POLICIES}.")
    ] = Tactic.SLICES.value,
    filler: Annotated[
        bool, typer.Option("--filler", help="Add an endless queue of one-node preemptible jobs.")
    ] = False,
    spares: Annotated[
        int | None, typer.Option(min=0, max=MAX_NODES, help="Default: as in `job submit`.")
    ] = None,
    gpus_per_node: Annotated[
        int, typer.Option(min=1, help="Turns the job trace's GPUs into nodes.")
    ] = 4,
    restart_seconds: Annotated[float, _number("From a stop to working again.")] = Costs.restart,
    checkpoint_seconds: Annotated[float, _number("Work stands still for each.")] = Costs.checkpoint,
    checkpoint_interval_seconds: Annotated[
        float, _number("Of work between two.", 1)
    ] = Costs.checkpoint_interval,
    probation_seconds: Annotated[float, _number("After each repair.")] = Policy.probation_seconds,
    spanning_loss: Annotated[
        float, _number("Of a blind job whose slice spans racks.", 0, 0.99)
    ] = Costs.spanning_loss,
    output: Output = Format.TABLE,
) -> None:
    """Play a fault trace through the scheduler. With several policies, JSON is a list."""
    from nvl.planning.replay.groups import GroupSetup
    from nvl.planning.replay.setup import Setup

    tactics = _tactics(policy)
    trace, traced = _read(faults, jobs, gpus_per_node)
    if traced is None and not trace.last_event_seconds:
        raise BadInput(f"{faults}: it has no event after time 0, so there is no time to replay")
    if (extra := len(trace.outages) - racks * TRAYS_PER_RACK) > 0:
        note(f"{faults} has {count(extra, 'node')} more than the racks, whose faults are left out")
    costs = Costs(restart_seconds, checkpoint_seconds, checkpoint_interval_seconds, spanning_loss)
    shape = (traced.jobs if traced else None, gpus_per_node, filler, spares)
    setups = [
        Setup(racks, slice_size, tactic, costs, probation_seconds, *shape)
        if isinstance(tactic, Tactic)
        else GroupSetup(racks, slice_size, Tactic.SLICES, costs, 0, *shape, tactic)
        for tactic in tactics
    ]
    unused = {
        "rows_skipped": len(trace.skipped) + (len(traced.skipped) if traced else 0),
        "jobs_left_out": traced.left_out.total() if traced else 0,
    }
    views = [_view(setup, _play(setup, trace, seed)) | unused for setup in setups]
    emit(output, views if len(views) > 1 else views[0], lambda _: _draw(views))


def _read(
    faults: Path, jobs: Path | None, gpus_per_node: int
) -> tuple["FaultTrace", "JobTrace | None"]:
    """Both traces on one clock. It says what it has not taken as it was written."""
    from nvl.planning.traces.faults import read_faults
    from nvl.planning.traces.jobs import read_jobs
    from nvl.planning.traces.sheets import describe
    from nvl.planning.traces.times import Clock

    trace = read_faults(faults)
    if trace.skipped:
        note(f"{faults}: {describe(trace.skipped)}")
    if jobs is None:
        return trace, None
    traced = read_jobs(jobs, gpus_per_node)
    for remark in traced.remarks():
        note(f"{jobs}: {remark}")
    if Clock.RELATIVE in (trace.clock, traced.clock):
        return trace, traced
    if trace.clock is not traced.clock:
        local = faults if trace.clock is Clock.LOCAL else jobs
        note(f"{local}: its dates have no time zone, and are taken as UTC")
    moved = trace.since(traced.origin_seconds)
    last = max((job.submitted_seconds + job.duration_seconds for job in traced.jobs), default=0)
    if not any(found and found[0].start_seconds <= last for found in moved.outages.values()):
        note(f"{faults}: none of its faults falls within the dates of the jobs")
    return moved, traced


def _tactics(text: str) -> list[Tactic | GroupPolicy]:
    names = text.lower().replace(",", " ").split()
    if names == ["all"]:
        return list(Tactic)
    known: dict[str, Tactic | GroupPolicy] = {each.value: each for each in Tactic}
    known |= {each.value: each for each in GroupPolicy}
    if not names or not set(names) <= known.keys():
        raise BadInput(f"--policy {text[:80]!r}: use {_POLICIES}")
    return [known[name] for name in dict.fromkeys(names)]


def _play(setup: "Setup", trace: "FaultTrace", seed: int) -> "Tally":
    from rich.console import Console
    from rich.progress import Progress

    from nvl.planning.replay.groups import GroupReplay, GroupSetup
    from nvl.planning.replay.player import Replay
    from nvl.planning.replay.setup import deal

    ends = (job.submitted_seconds + job.duration_seconds for job in setup.jobs or ())
    total = max(ends, default=trace.last_event_seconds)
    with Progress(
        console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty()
    ) as bar:
        task = bar.add_task(setup.name, total=total)
        outages = deal(trace, setup.racks, seed)
        played = (
            GroupReplay(setup, outages) if isinstance(setup, GroupSetup) else Replay(setup, outages)
        )
        return played.play(trace.last_event_seconds, lambda now: bar.update(task, completed=now))


def _view(setup: "Setup", tally: "Tally") -> Data:
    def share(part: float, whole: float) -> float:
        return part / whole if whole else 0

    def waits(least: int) -> Data | None:
        seconds = sorted(wait for nodes, wait in tally.waits if nodes >= least)
        if not seconds:
            return None
        mean, p95 = statistics.fmean(seconds), seconds[math.ceil(0.95 * len(seconds)) - 1]
        return {"jobs": len(seconds), "mean_seconds": mean, "p95_seconds": p95}

    return {
        "policy": setup.name,
        "days": tally.seconds / 86400,
        "mean_usable_nodes": share(tally.members, tally.seconds),
        "mean_filler_nodes": share(tally.filler, tally.seconds),
        "mean_healthy_nodes": share(tally.healthy, tally.seconds),
        "healthy_use": share(tally.members + tally.filler, tally.healthy),
        "goodput": share(tally.kept, tally.members),
        "throughput_loss": tally.throughput_loss,
        "swaps": tally.events["member_swapped"],
        "slice_moves": tally.events["slice_moved"],
        "requeues": tally.events["job_requeued"],
        "defrag_moves": tally.events["job_moved"],
        "preemptions": tally.events["job_preempted"],
        "lost_node_hours": {c: tally.lost[c] / 3600 for c in ("faults", "moves", "preemption")},
        "waits": waits(1),
        "large_waits": waits(setup.slice_size),
        "jobs_too_large": tally.too_large,
        "jobs_unfinished": tally.unfinished,
        "costs": vars(setup.costs) | {"probation": setup.probation_seconds},
    }


def _draw(views: list[Data]) -> None:
    def wait(key: str) -> list[str | None]:
        return [
            w and f"{spell(w['mean_seconds'])}, {spell(w['p95_seconds'])}"
            for w in (v[key] for v in views)
        ]

    def column(key: str, form: str = ",") -> list[str]:
        return [format(view[key], form) for view in views]

    rows: list[tuple[str, Any]] = [
        ("Days", column("days", ",.1f")),
        ("Healthy nodes", column("mean_healthy_nodes", ",.1f")),
        ("Usable nodes", column("mean_usable_nodes", ",.1f")),
        ("Filler nodes", column("mean_filler_nodes", ",.1f")),
        ("Healthy node-time used", column("healthy_use", ".1%")),
        ("Goodput", column("goodput", ".1%")),
        (
            "Throughput lost",
            [None if (x := v["throughput_loss"]) is None else f"{x:.2%}" for v in views],
        ),
        ("Swaps", column("swaps")),
        ("Slice moves", column("slice_moves")),
        ("Requeues", column("requeues")),
        ("Moves to make room", column("defrag_moves")),
        ("Preemptions", column("preemptions")),
        *(
            (f"Node-hours lost to {cause}", [f"{v['lost_node_hours'][cause]:,.0f}" for v in views])
            for cause in views[0]["lost_node_hours"]
        ),
        ("Wait: mean, p95", wait("waits")),
        ("Of a slice or more", wait("large_waits")),
        ("Jobs too large", column("jobs_too_large")),
        ("Jobs unfinished", column("jobs_unfinished")),
    ]
    shown = [(label, *cells) for label, cells in rows if set(cells) - {None, "0", "0.0"}]
    table(["", *(view["policy"].upper() for view in views)], shown)
    costs = views[0]["costs"]
    line()
    line(
        f"Assumed: {costs['restart']:g} s a restart, {costs['checkpoint']:g} s a checkpoint every "
        f"{costs['checkpoint_interval']:g} s, {costs['probation']:g} s of probation."
    )
