"""`nvlctl maintenance`: roll a site's action over racks."""

import time
from collections import Counter
from collections.abc import Callable
from typing import Annotated

import typer

from nvl.cli.arguments import DryRun, connect, duration, examples
from nvl.cli.commands import job_flags
from nvl.cli.render import job_views
from nvl.cli.render.output import (
    Data,
    Format,
    Output,
    emit,
    fields,
    line,
    moment,
    note,
    plain,
    state,
    table,
)
from nvl.common.errors import NvlError
from nvl.common.hostlist import compress, expand
from nvl.proto.v1 import maintenance_pb2 as pb
from nvl.proto.v1.maintenance_pb2_grpc import MaintenanceStub

app = typer.Typer()

Wait = Annotated[
    bool,
    typer.Option("--wait", help="Wait for the end. Exit with 1 unless every node has had it."),
]
_POLL_SECONDS = 1
_UNDER_WAY = ("emptying", "acting", "returning", "checking")


@app.command(
    epilog=examples(
        "nvlctl maintenance start upgrade --rack 'r[001-002]' --reason 'driver 580.95'",
        "nvlctl maintenance start reboot 'r003-n[01-04]' --reason 'new kernel' --wait",
    )
)
def start(
    action: Annotated[
        str,
        typer.Argument(metavar="ACTION", help="A name under [maintenance] in the agents' config."),
    ],
    reason: Annotated[str, typer.Option(help="Why. It is shown with each node's drain.")],
    nodes: Annotated[
        str | None,
        typer.Argument(metavar="[NODES]", help="A Slurm hostlist, such as r001-n[01-04,07]."),
    ] = None,
    racks: Annotated[
        list[str] | None,
        typer.Option(
            "--rack", metavar="RACKS", help="Every node of these racks, such as r[001-002]."
        ),
    ] = None,
    at_once: Annotated[
        int | None,
        typer.Option(min=0, max=2**31, help="The most nodes that are out at a time. Default: 4."),
    ] = None,
    timeout: Annotated[
        float | None,
        duration("--timeout", "How long a node may take to be ready again. Default: 1h."),
    ] = None,
    wait: Wait = False,
    dry_run: DryRun = False,
    output: Output = Format.TABLE,
) -> None:
    """Run an action on each node in turn: spares first, then members, which are swapped out.

    The controller carries on by itself, and stops at the first node that fails.
    """
    request = pb.StartRolloutRequest(
        action=action,
        reason=reason,
        nodes=[] if nodes is None else expand(nodes),
        racks=job_flags.names(racks),
        at_once=at_once,
        timeout_seconds=timeout,
        dry_run=dry_run,
    )
    _call(lambda api: api.StartRollout(request), output, wait=wait and not dry_run)


@app.command(epilog=examples("nvlctl maintenance show"))
def show(wait: Wait = False, output: Output = Format.TABLE) -> None:
    """Show the latest rollout: which nodes are done, and what the others wait for."""
    _call(lambda api: api.GetRollout(pb.RolloutRequest()), output, wait=wait)


@app.command(epilog=examples("nvlctl maintenance stop"))
def stop(output: Output = Format.TABLE) -> None:
    """Take no more nodes. Those whose action has begun see it through."""
    _call(lambda api: api.StopRollout(pb.RolloutRequest()), output, wait=False)


@app.command(epilog=examples("nvlctl maintenance resume --retry"))
def resume(
    retry: Annotated[
        bool, typer.Option("--retry", help="Run the action again on the nodes that failed.")
    ] = False,
    wait: Wait = False,
    output: Output = Format.TABLE,
) -> None:
    """Go on with a stopped rollout. Without --retry, the nodes that failed stay drained."""
    _call(lambda api: api.ResumeRollout(pb.ResumeRolloutRequest(retry=retry)), output, wait=wait)


def _call(call: Callable[[MaintenanceStub], pb.Rollout], output: Format, *, wait: bool) -> None:
    with connect() as client:
        api, told = MaintenanceStub(client.channel), ""
        rollout = call(api)
        number = rollout.number
        while wait and rollout.number == number and _is_active(rollout):
            if (words := _progress(rollout)) != told:
                note(told := words)
            time.sleep(_POLL_SECONDS)
            rollout = client.patiently(api.GetRollout, pb.RolloutRequest())
    if rollout.number != number:
        raise NvlError(
            f"rollout {number} has been followed by another; `nvlctl events` tells how it ended"
        )
    emit(output, plain(rollout), _draw)
    missed = [name for each in rollout.groups if each.stage != "done" for name in each.nodes]
    if wait and missed:
        raise NvlError(f"the rollout has not done {compress(missed)}")


def _is_active(rollout: pb.Rollout) -> bool:
    is_busy = any(each.stage in _UNDER_WAY for each in rollout.groups)
    return is_busy or rollout.state == pb.ROLLOUT_STATE_RUNNING


def _progress(rollout: pb.Rollout) -> str:
    counts = Counter[str]()
    for each in rollout.groups:
        counts[each.stage] += len(each.nodes)
    words = f"{counts['done']:,} of {counts.total():,} nodes are done."
    stuck = next((each for each in rollout.groups if each.stage == "waiting"), None)
    if stuck and not any(counts[stage] for stage in _UNDER_WAY):
        words += f" {stuck.nodes[0]} {stuck.detail}."
    return words


def _draw(rollout: Data) -> None:
    if rollout["events"]:
        job_views.dry_run_events(rollout["events"])
        line()
    fields(
        ("Rollout", rollout["number"]),
        ("Action", rollout["action"]),
        ("Reason", rollout["reason"]),
        ("State", state(rollout["state"])),
        ("Stopped", rollout["stopped"]),
        ("Started", f"{moment(rollout['started_at'])}, by {rollout['actor']}"),
        ("Finished", moment(rollout["finished_at"])),
    )
    line()
    draw_groups(rollout)


def draw_groups(rollout: Data) -> None:
    rows = [
        (state(each["stage"]), compress(each["nodes"]), each["detail"])
        for each in rollout["groups"]
    ]
    table(["STAGE", "NODES", "DETAIL"], rows)
