"""`nvlctl node`: list and show nodes, take them out of service, and return them."""

import time
from collections.abc import Iterable
from enum import StrEnum
from typing import Annotated

import typer

from nvl.cli.arguments import DryRun, Nodes, OnlyRacks, connect, duration, examples
from nvl.cli.render import job_views, node_views
from nvl.cli.render.output import Data, Format, Output, emit, line, note, plain
from nvl.cli.times import start_time
from nvl.client import POLL_SECONDS, Client
from nvl.common.errors import BadInput, NvlError
from nvl.common.hostlist import compress, expand
from nvl.proto.v1 import operator_pb2 as pb
from nvl.proto.v1 import reasons_pb2 as reasons
from nvl.proto.v1.hardware_pb2 import Verdict
from nvl.proto.v1.reasons_pb2 import JOB_REASON_EVICTION_REFUSED

app = typer.Typer()

SomeNodes = Annotated[
    str | None,
    typer.Argument(metavar="[NODES]", help="A Slurm hostlist, such as r001-n[01-04,07]."),
]
Racks = Annotated[
    list[str] | None,
    typer.Option(
        "--rack", metavar="RACK", help="Every node of this rack. You can repeat this flag."
    ),
]

_REREAD_SECONDS = 30


class Severity(StrEnum):
    DEGRADED = "degraded"
    FATAL = "fatal"


@app.command("list", epilog=examples("nvlctl node list", "nvlctl node list --rack r001"))
def list_nodes(rack: OnlyRacks = None, output: Output = Format.TABLE) -> None:
    """List every node, in rack and tray order."""
    with connect() as client:
        nodes = [node for node in client.nodes() if not rack or node.rack in rack]
    if unknown := {*(rack or ())} - {node.rack for node in nodes}:
        raise NvlError(f"no rack is named {min(unknown)[:80]!r}; `nvlctl rack list` shows them")
    emit(output, [plain(node) for node in nodes], node_views.listing)


@app.command(epilog=examples("nvlctl node show r001-n07"))
def show(
    name: Annotated[str, typer.Argument(metavar="NODE")], output: Output = Format.TABLE
) -> None:
    """Show a node: its findings, GPUs, NVLinks and NICs, and its GPUs' last hour."""
    with connect() as client:
        details = plain(client.operator.GetNode(pb.GetNodeRequest(name=name, with_history=True)))
    emit(output, details.pop("node") | details, node_views.in_full)


@app.command(
    epilog=examples(
        "nvlctl node drain r001-n[01-04] --reason 'firmware update'",
        "nvlctl node drain r002-n07 --reason 'fan noise' --evict",
        "nvlctl node drain r002-n08 --reason 'fan noise' --at-checkpoint",
        "nvlctl node drain --rack r003 --reason coolant --deadline 2h --wait",
        "nvlctl node drain --rack r004 --reason 'power work' --at 3d --evict",
    )
)
def drain(
    reason: Annotated[
        str,
        typer.Option(
            help="Why you are draining them. It is shown with the hold and in the event log."
        ),
    ],
    nodes: SomeNodes = None,
    rack: Racks = None,
    evict: Annotated[
        bool,
        typer.Option(
            "--evict", help="Also warn the jobs that run there, and move them off the nodes."
        ),
    ] = False,
    at_checkpoint: Annotated[
        bool,
        typer.Option(
            "--at-checkpoint",
            help="Move each running job off the nodes once it has saved a checkpoint.",
        ),
    ] = False,
    deadline: Annotated[
        float | None,
        duration(
            "--deadline", "This long after the drain begins, evict any job that still runs there."
        ),
    ] = None,
    at: Annotated[
        float | None,
        start_time("Begin then. Until then, jobs whose time limits end in time still start there."),
    ] = None,
    wait: Annotated[bool, typer.Option("--wait", help="Wait until the nodes are empty.")] = False,
    dry_run: DryRun = False,
    output: Output = Format.TABLE,
) -> None:
    """Keep new jobs off nodes. By default, the jobs that run there continue."""
    request = pb.DrainNodesRequest(
        nodes=_names(nodes, rack),
        racks=rack,
        reason=reason,
        evict=evict,
        deadline_seconds=deadline,
        at_checkpoint=at_checkpoint,
    )
    if at is not None:
        request.starts_at.FromMilliseconds(int(at * 1000))
    with connect() as client:
        if dry_run:
            preview = plain(client.operator.PreviewDrain(request))
            emit(output, {key: preview[key] for key in ("events", "nodes")}, _draw_preview)
            return
        changed, told = list(client.operator.DrainNodes(request).nodes), ""
        evict = evict and not _is_planned(changed, reason)
        if wait and _is_planned(changed, reason):
            note("Waiting for the drain to begin.")
            while _is_planned(changed, reason):
                changed = _poll(client, changed)
            if lifted := [node.name for node in changed if not node.holds]:
                raise NvlError(f"{compress(lifted)} was undrained before its drain began")
        while awaited := [node for node in changed if _is_awaited(node, wait=wait, evict=evict)]:
            if lifted := [node.name for node in changed if not node.holds]:
                raise NvlError(f"{compress(lifted)} was undrained before it was empty")
            busy = compress(node.name for node in awaited)
            if (words := f"Waiting for the work on {busy}{_refusal(client, awaited)}.") != told:
                note(told := words)
            changed = _poll(client, changed)
    emit(output, [plain(node) for node in changed], node_views.listing)


def _is_planned(nodes: list[pb.Node], reason: str) -> bool:
    return any(hold.reason == reason for node in nodes for hold in node.planned_holds)


def _refusal(client: Client, nodes: list[pb.Node]) -> str:
    groups = {
        node.job for node in nodes if node.scheduler == "kubernetes" and node.HasField("rank")
    }
    for job in map(client.job, sorted(groups)):
        if JOB_REASON_EVICTION_REFUSED in job.reason_codes:
            return f". If you stop waiting, the drain stays. It is held up: {job.reason}"
    return ""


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
        str, typer.Option(metavar="NAME", help="Remove this person's holds instead of your own.")
    ] = "",
    reason: Annotated[str, typer.Option(help="Remove the holds that have this reason.")] = "",
    every: Annotated[
        bool, typer.Option("--all", help="Remove the holds whatever their reason.")
    ] = False,
    output: Output = Format.TABLE,
) -> None:
    """End a drain, by removing the hold of yours that the nodes share.

    Other holds stay. A node takes new jobs again once it has none.
    """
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
    reason: Annotated[
        str, typer.Option(help="How you know that they are off. It is shown in the event log.")
    ],
    nodes: SomeNodes = None,
    rack: Racks = None,
    output: Output = Format.TABLE,
) -> None:
    """Mark silent nodes as powered off, so that their jobs can start elsewhere."""
    request = pb.MarkNodesDownRequest(nodes=_names(nodes, rack), racks=rack, reason=reason)
    with connect() as client:
        changed = client.operator.MarkNodesDown(request).nodes
    emit(output, [plain(node) for node in changed], node_views.listing)


@app.command(
    epilog=examples(
        "nvlctl node report r001-n07 --code psu_fault --verdict fatal --evidence 'PSU 2 is dead'",
        "nvlctl node report r001-n07 --code psu_fault --clear",
    )
)
def report(
    nodes: Nodes,
    code: Annotated[str, typer.Option(help="Your own name for this kind of fault.")],
    verdict: Annotated[
        Severity | None,
        typer.Option(
            case_sensitive=False,
            help="A degraded node is chosen last. A fatal fault fails it, and moves its job.",
        ),
    ] = None,
    evidence: Annotated[str, typer.Option(help="What was seen.")] = "",
    drains: Annotated[
        bool, typer.Option("--drain", help="With `degraded`, keep all new work off the nodes.")
    ] = False,
    clear: Annotated[
        bool, typer.Option("--clear", help="Withdraw the report that has this code.")
    ] = False,
    output: Output = Format.TABLE,
) -> None:
    """Report a fault that one of your own tools has found, or withdraw such a report."""
    if bool(verdict) == clear or (clear and drains):
        raise BadInput("give either --verdict and --evidence, or --clear")
    request = pb.ReportFindingRequest(
        nodes=expand(nodes),
        code=code,
        verdict=Verdict.Value(f"VERDICT_{verdict.name if verdict else 'UNSPECIFIED'}"),
        evidence=evidence,
        drains=drains,
        clear=clear,
    )
    with connect() as client:
        changed = client.operator.ReportFinding(request)
    if changed.unreported:
        note(f"There was no report of {code} on {compress(changed.unreported)}.")
    emit(output, [plain(node) for node in changed.nodes], node_views.listing)


@app.command(epilog=examples("nvlctl node clear r001-n07 --reason 'cable reseated'"))
def clear(
    nodes: Nodes,
    reason: Annotated[
        str, typer.Option(help="What was repaired. It is shown in the event log.")
    ] = "",
    skip_burn_in: Annotated[
        bool,
        typer.Option(
            "--skip-burn-in", help="Return them to service without running the burn-in command."
        ),
    ] = False,
    output: Output = Format.TABLE,
) -> None:
    """Mark nodes as repaired. This clears their failures and runs their burn-in."""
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
        raise NvlError(
            f"{compress(failed)} failed again at once: the fault is still there, and `nvlctl node "
            "show NODE` describes it"
        )


def _unread(nodes: Iterable[pb.Node]) -> list[pb.Node]:
    return [node for node in nodes if reasons.NODE_REASON_REREADING in node.reason_codes]


@app.command(epilog=examples("nvlctl node remove r001-n18"))
def remove(nodes: Nodes, output: Output = Format.TABLE) -> None:
    """Remove nodes that have left the cluster, and their alerts. Stop their agents first."""
    request = pb.RemoveNodesRequest(nodes=expand(nodes))
    with connect() as client:
        emit(output, plain(client.operator.RemoveNodes(request)), node_views.removed)
