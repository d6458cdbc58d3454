"""`nvlctl node`: seeing nodes, and taking them out of service and back."""

import time
from collections.abc import Iterable
from typing import Annotated

import typer

from nvl.cli.arguments import DryRun, Nodes, connect, duration, examples, group
from nvl.cli.render import job_views, node_views
from nvl.cli.render.output import Data, Format, Output, emit, line, note, plain
from nvl.client import POLL_SECONDS, Client
from nvl.common.errors import BadInput, NvlError
from nvl.common.hostlist import compress, expand
from nvl.proto.v1 import operator_pb2 as pb
from nvl.proto.v1 import reasons_pb2 as reasons

app = group("See nodes, and take them out of service and back.")

SomeNodes = Annotated[
    str | None,
    typer.Argument(metavar="[NODES]", help="A Slurm hostlist, such as r001-n[01-04,07]."),
]
Racks = Annotated[
    list[str] | None, typer.Option("--rack", metavar="RACK", help="All of its nodes.")
]

_REREAD_SECONDS = 30


@app.command("list", epilog=examples("nvlctl node list | grep -v healthy"))
def list_nodes(output: Output = Format.TABLE) -> None:
    """List every node, in rack and tray order."""
    with connect() as client:
        nodes = client.nodes()
    emit(output, [plain(node) for node in nodes], node_views.listing)


@app.command(epilog=examples("nvlctl node show r001-n07"))
def show(
    name: Annotated[str, typer.Argument(metavar="NODE")], output: Output = Format.TABLE
) -> None:
    """Show a node: its findings, GPUs, NVLinks and NICs."""
    with connect() as client:
        details = plain(client.operator.GetNode(pb.GetNodeRequest(name=name)))
    emit(output, details.pop("node") | details, node_views.in_full)


@app.command(
    epilog=examples(
        "nvlctl node drain r001-n[01-04] --reason 'firmware update'",
        "nvlctl node drain r002-n07 --reason 'fan noise' --evict",
        "nvlctl node drain r002-n08 --reason 'fan noise' --at-checkpoint",
        "nvlctl node drain --rack r003 --reason coolant --deadline 2h --wait",
    )
)
def drain(
    reason: Annotated[str, typer.Option(help="Why; shown with the hold and in the event log.")],
    nodes: SomeNodes = None,
    rack: Racks = None,
    evict: Annotated[
        bool, typer.Option("--evict", help="Also warn the running work, and swap it off.")
    ] = False,
    at_checkpoint: Annotated[
        bool, typer.Option("--at-checkpoint", help="Swap the running work off once it has saved.")
    ] = False,
    deadline: Annotated[
        float | None, duration("--deadline", "After so long, take off whatever still runs.")
    ] = None,
    wait: Annotated[bool, typer.Option("--wait", help="Return once the nodes are empty.")] = False,
    dry_run: DryRun = False,
    output: Output = Format.TABLE,
) -> None:
    """Keep new work off nodes. What runs there carries on."""
    request = pb.DrainNodesRequest(
        nodes=_names(nodes, rack),
        racks=rack,
        reason=reason,
        evict=evict,
        deadline_seconds=deadline,
        at_checkpoint=at_checkpoint,
    )
    with connect() as client:
        if dry_run:
            preview = plain(client.operator.PreviewDrain(request))
            emit(output, {key: preview[key] for key in ("events", "nodes")}, _draw_preview)
            return
        changed, told = list(client.operator.DrainNodes(request).nodes), ""
        while busy := compress(n.name for n in changed if _is_awaited(n, wait=wait, evict=evict)):
            if lifted := [node.name for node in changed if not node.holds]:
                raise NvlError(f"{compress(lifted)} was undrained before it was empty")
            if busy != told:
                note(f"Waiting for the work on {(told := busy)}.")
            changed = _poll(client, changed)
    emit(output, [plain(node) for node in changed], node_views.listing)


def _is_awaited(node: pb.Node, *, wait: bool, evict: bool) -> bool:
    has_rank = node.HasField("rank") or node.HasField("lent_to")
    return node.busy and (wait or (evict and has_rank))


def _names(nodes: str | None, racks: list[str] | None) -> list[str]:
    if nodes is None and not racks:
        raise BadInput("name the nodes, or give --rack")
    return [] if nodes is None else expand(nodes)


def _poll(client: Client, nodes: list[pb.Node]) -> list[pb.Node]:
    """The same nodes, a moment later."""
    time.sleep(POLL_SECONDS)
    names = {node.name for node in nodes}
    everyone = client.patiently(client.nodes)
    return [node for node in everyone if node.name in names]


def _draw_preview(preview: Data) -> None:
    job_views.dry_run_events(preview["events"])
    line()
    node_views.listing(preview["nodes"])


@app.command(
    epilog=examples(
        "nvlctl node undrain r001-n[01-04]",
        "nvlctl node undrain --rack r003 --reason 'firmware update'",
    )
)
def undrain(
    nodes: SomeNodes = None,
    rack: Racks = None,
    owner: Annotated[
        str, typer.Option(metavar="NAME", help="Lift this person's holds instead of your own.")
    ] = "",
    reason: Annotated[str, typer.Option(help="Lift the holds that have this reason.")] = "",
    every: Annotated[bool, typer.Option("--all", help="Lift them whatever their reason.")] = False,
    output: Output = Format.TABLE,
) -> None:
    """Lift the hold of yours that the nodes share. Other holds stay."""
    request = pb.UndrainNodesRequest(
        nodes=_names(nodes, rack), racks=rack, owner=owner, reason=reason, all=every
    )
    with connect() as client:
        changed = client.operator.UndrainNodes(request).nodes
    emit(output, [plain(node) for node in changed], node_views.listing)
    remaining: dict[tuple[str, str], list[str]] = {}
    for node in changed:
        for hold in node.holds:
            remaining.setdefault((hold.owner, hold.reason), []).append(node.name)
    for (holder, why), names in remaining.items():
        note(f"Still drained by {holder} ({why}): {compress(names)}.")


@app.command(
    epilog=examples(
        "nvlctl node down r001-n07 --reason 'the BMC says that it is off'",
        "nvlctl node down --rack r003 --reason 'its breaker has tripped'",
    )
)
def down(
    reason: Annotated[str, typer.Option(help="How you know; shown in the event log.")],
    nodes: SomeNodes = None,
    rack: Racks = None,
    output: Output = Format.TABLE,
) -> None:
    """Say that silent nodes are off, so that their jobs may start elsewhere."""
    request = pb.MarkNodesDownRequest(nodes=_names(nodes, rack), racks=rack, reason=reason)
    with connect() as client:
        changed = client.operator.MarkNodesDown(request).nodes
    emit(output, [plain(node) for node in changed], node_views.listing)


@app.command(epilog=examples("nvlctl node clear r001-n07 --reason 'cable reseated'"))
def clear(
    nodes: Nodes,
    reason: Annotated[str, typer.Option(help="What was done; shown in the event log.")] = "",
    skip_burn_in: Annotated[
        bool, typer.Option("--skip-burn-in", help="Return them without their burn-in command.")
    ] = False,
    output: Output = Format.TABLE,
) -> None:
    """Say that nodes have been seen to: forget their failures, and run their burn-in."""
    request = pb.ClearNodesRequest(nodes=expand(nodes), reason=reason, skip_burn_in=skip_burn_in)
    deadline = time.monotonic() + _REREAD_SECONDS
    with connect() as client:
        changed = list(client.operator.ClearNodes(request).nodes)
        while any(node.connected for node in _unread(changed)) and time.monotonic() < deadline:
            changed = _poll(client, changed)
    emit(output, [plain(node) for node in changed], node_views.listing)
    if unread := compress(node.name for node in _unread(changed)):
        note(f"{unread} will take no work until its agent has read its hardware again.")
    if failed := [node.name for node in changed if node.health == pb.HEALTH_FAILED]:
        raise NvlError(f"{compress(failed)} failed again at once: the fault is still there")


def _unread(nodes: Iterable[pb.Node]) -> list[pb.Node]:
    return [node for node in nodes if reasons.NODE_REASON_REREADING in node.reason_codes]


@app.command(epilog=examples("nvlctl node remove r001-n18"))
def remove(nodes: Nodes, output: Output = Format.TABLE) -> None:
    """Forget nodes that have left for good, and their alerts. Stop their agents first."""
    request = pb.RemoveNodesRequest(nodes=expand(nodes))
    with connect() as client:
        emit(output, plain(client.operator.RemoveNodes(request)), node_views.removed)
