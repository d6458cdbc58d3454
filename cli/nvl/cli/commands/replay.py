"""`nvlctl replay`: play recorded faults and jobs through the scheduler, to compare policies."""

import math
import statistics
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.progress import Progress

from nvl.cli.arguments import examples, number
from nvl.cli.durations import spell
from nvl.cli.render.output import Data, Format, Output, count, emit, line, note, table
from nvl.common.errors import BadInput
from nvl.common.nvl72 import TRAYS_PER_RACK
from nvl.options.spec import MAX_NODES, MAX_SECONDS
from nvl.planning.replay.groups import GroupReplay, GroupSetup
from nvl.planning.replay.player import Replay, Totals
from nvl.planning.replay.policies import GroupPolicy, PlacementPolicy
from nvl.planning.replay.setup import Setup, assign_outages
from nvl.planning.replay.work import PROBATION_SECONDS, Costs
from nvl.planning.traces.faults import FaultTrace, read_faults
from nvl.planning.traces.jobs import JobTrace, read_jobs
from nvl.planning.traces.sheets import describe
from nvl.planning.traces.times import Clock

app = typer.Typer()

_MAX_RACKS = 512
_POLICIES = (
    f"The placement policies are {', '.join(PlacementPolicy)}, and `all` compares them. The "
    f"policies for a replica that loses a GPU are {', '.join(GroupPolicy)}."
)


def _seconds(summary: str, least: float = 0) -> Any:
    return number(summary, least, MAX_SECONDS, "SECONDS")


@app.command(
    epilog=examples(
        "nvlctl replay --faults fault_trace.json --racks 22 --slice 16 --filler",
        "nvlctl replay --faults faults.csv --jobs jobs.csv --racks 12 --slice 16 --policy all",
    )
)
def replay(
    faults: Annotated[
        Path,
        typer.Option(metavar="FILE", help="A trace of when each node was down, as CSV or JSON."),
    ],
    racks: Annotated[
        int, typer.Option(min=1, max=_MAX_RACKS, help="The number of racks. Each has 18 nodes.")
    ],
    slice_size: Annotated[
        int,
        typer.Option(
            "--slice",
            min=1,
            max=TRAYS_PER_RACK,
            help="How many of a job's nodes must share a rack.",
        ),
    ] = 16,
    jobs: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="A trace of jobs, as CSV or as `sacct -P` prints it. Default: an endless queue "
            "of one-slice jobs.",
        ),
    ] = None,
    seed: Annotated[
        int, typer.Option(help="The random seed for assigning the trace's node ids to nodes.")
    ] = 0,
    policy: Annotated[
        str,
        typer.Option(
            metavar="NAMES", help=f"The policies to compare, separated by commas. {_POLICIES}"
        ),
    ] = PlacementPolicy.SLICES.value,
    filler: Annotated[
        bool, typer.Option("--filler", help="Add an endless queue of one-node preemptible jobs.")
    ] = False,
    spares: Annotated[
        int | None,
        typer.Option(
            min=0,
            max=MAX_NODES,
            help="How many spare nodes each slice should have. The default is that of `nvlctl "
            "job submit`.",
        ),
    ] = None,
    gpus_per_node: Annotated[
        int,
        typer.Option(
            min=1,
            help="The number of GPUs in a node, for converting the job trace's GPUs to nodes.",
        ),
    ] = 4,
    restart_seconds: Annotated[float, _seconds("How long a job takes to restart.")] = Costs.restart,
    checkpoint_seconds: Annotated[
        float, _seconds("How long a job pauses to save a checkpoint.")
    ] = Costs.checkpoint,
    checkpoint_interval_seconds: Annotated[
        float, _seconds("How long a job works between two checkpoints.", 1)
    ] = Costs.checkpoint_interval,
    probation_seconds: Annotated[
        float, _seconds("How long a repaired node waits before it takes jobs.")
    ] = PROBATION_SECONDS,
    spanning_loss: Annotated[
        float,
        number(
            "Under the policy `blind`, the share of its speed that a job loses while a slice "
            "spans racks.",
            0,
            0.99,
            "SHARE",
        ),
    ] = Costs.spanning_loss,
    output: Output = Format.TABLE,
) -> None:
    """Play a fault trace through the scheduler, to compare policies.

    With several policies, the JSON output is a list.
    """
    policies = _policies(policy)
    trace, traced = _read(faults, jobs, gpus_per_node)
    if traced is None and not trace.last_event_seconds:
        raise BadInput(f"{faults}: it has no event after time 0, so there is no time to replay")
    if (extra := len(trace.outages) - racks * TRAYS_PER_RACK) > 0:
        note(f"{faults} has {count(extra, 'node')} more than the racks, whose faults are left out")
    costs = Costs(restart_seconds, checkpoint_seconds, checkpoint_interval_seconds, spanning_loss)
    shape = (traced.jobs if traced else None, gpus_per_node, filler, spares)
    setups = [
        Setup(racks, slice_size, placement, costs, probation_seconds, *shape)
        if isinstance(placement, PlacementPolicy)
        else GroupSetup(racks, slice_size, PlacementPolicy.SLICES, costs, 0, *shape, placement)
        for placement in policies
    ]
    unused = {
        "rows_skipped": len(trace.skipped) + (len(traced.skipped) if traced else 0),
        "jobs_left_out": traced.left_out.total() if traced else 0,
    }
    views = [_view(setup, _play(setup, trace, seed)) | unused for setup in setups]
    emit(output, views if len(views) > 1 else views[0], lambda _: _draw(views))


def _read(
    faults: Path, jobs: Path | None, gpus_per_node: int
) -> tuple[FaultTrace, JobTrace | None]:
    """Both traces on one clock. It prints a note of whatever it skips or assumes."""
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


def _policies(text: str) -> list[PlacementPolicy | GroupPolicy]:
    names = text.lower().replace(",", " ").split()
    if names == ["all"]:
        return list(PlacementPolicy)
    known: dict[str, PlacementPolicy | GroupPolicy] = {each.value: each for each in PlacementPolicy}
    known |= {each.value: each for each in GroupPolicy}
    if not names or not set(names) <= known.keys():
        raise BadInput(f"--policy {text[:80]!r} is not a list of policies. {_POLICIES}")
    return [known[name] for name in dict.fromkeys(names)]


def _play(setup: Setup, trace: FaultTrace, seed: int) -> Totals:
    ends = (job.submitted_seconds + job.duration_seconds for job in setup.jobs or ())
    total = max(ends, default=trace.last_event_seconds)
    with Progress(
        console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty()
    ) as bar:
        task = bar.add_task(setup.name, total=total)
        outages = assign_outages(trace, setup.racks, seed)
        played = (
            GroupReplay(setup, outages) if isinstance(setup, GroupSetup) else Replay(setup, outages)
        )
        return played.play(trace.last_event_seconds, lambda now: bar.update(task, completed=now))


def _view(setup: Setup, totals: Totals) -> Data:
    def share(part: float, whole: float) -> float:
        return part / whole if whole else 0

    def waits(least: int) -> Data | None:
        seconds = sorted(wait for nodes, wait in totals.waits if nodes >= least)
        if not seconds:
            return None
        mean, p95 = statistics.fmean(seconds), seconds[math.ceil(0.95 * len(seconds)) - 1]
        return {"jobs": len(seconds), "mean_seconds": mean, "p95_seconds": p95}

    return {
        "policy": setup.name,
        "days": totals.seconds / 86400,
        "mean_usable_nodes": share(totals.members, totals.seconds),
        "mean_filler_nodes": share(totals.filler, totals.seconds),
        "mean_healthy_nodes": share(totals.healthy, totals.seconds),
        "healthy_use": share(totals.members + totals.filler, totals.healthy),
        "goodput": share(totals.useful, totals.members),
        "throughput_loss": totals.throughput_loss,
        "swaps": totals.events["member_swapped"],
        "slice_moves": totals.events["slice_moved"],
        "requeues": totals.events["job_requeued"],
        "defrag_moves": totals.events["job_moved"],
        "preemptions": totals.events["job_preempted"],
        "lost_node_hours": {c: totals.lost[c] / 3600 for c in ("faults", "moves", "preemption")},
        "waits": waits(1),
        "large_waits": waits(setup.slice_size),
        "jobs_too_large": totals.too_large,
        "jobs_unfinished": totals.unfinished,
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
        ("Wait (mean, p95)", wait("waits")),
        ("Wait of jobs of a slice or more", wait("large_waits")),
        ("Jobs too large", column("jobs_too_large")),
        ("Jobs unfinished", column("jobs_unfinished")),
    ]
    shown = [(label, *cells) for label, cells in rows if set(cells) - {None, "0", "0.0"}]
    table(["", *(view["policy"].upper() for view in views)], shown)
    costs = views[0]["costs"]
    line()
    line(
        f"This assumes that a restart takes {spell(costs['restart'])}, that a checkpoint takes "
        f"{spell(costs['checkpoint'])} after every {spell(costs['checkpoint_interval'])} of work, "
        f"and that probation lasts {spell(costs['probation'])}."
    )
