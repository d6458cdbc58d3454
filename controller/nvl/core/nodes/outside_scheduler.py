"""Beside Slurm: what it should be told of its racks' nodes, and which of its drains are not ours.

A drain is ours if its reason ends with our mark. Slurm keeps that, and whoever drains the node
afterwards replaces it, so no record of ours could say it better.

When an epilog fails Slurm drains the node, but on one that is drained already it notes nothing. So
a node that has yet to run one is put in the state FAIL, which also keeps new jobs off, and is
drained once it is empty. If it has both states by then, Slurm has a cause of its own.
"""

import re
from collections.abc import Iterable, Iterator
from enum import StrEnum
from typing import NamedTuple

from nvl.core.alerts import brakes
from nvl.core.nodes.nvlink_blame import describe
from nvl.core.state.cluster import Cluster
from nvl.core.state.events import EventKind
from nvl.core.state.inputs import SlurmReport, SlurmWritten
from nvl.core.state.node import Health, Hold, Node, natural
from nvl.core.state.policy import MAX_REASON_LENGTH
from nvl.core.state.site import SlurmNode

MARK = "(nvlctl)"
#: Starts the owner of a hold that mirrors a drain in Slurm. No person's name has a colon.
OWNER = "slurm:"

_MAX_CAUSE_LENGTH = 200
_UNREACHABLE = "Not responding"
# Slurm adds these to a reason when the node is rebooted, as a repair needs. Anything else that it
# adds is a cause of its own.
_OURS = re.compile(
    rf"(.* {re.escape(MARK)})(?: : (?:{_UNREACHABLE}|Node unexpectedly rebooted|reboot issued))*"
)
_SLURMS_CAUSE = "Epilog error, or another in slurmctld's log, after nvlctl took it out for"
_OUT = {"DRAIN", "DOWN", "FAIL"}
_BUSY = {"ALLOCATED", "MIXED", "COMPLETING"}
# Resuming would also cancel these, or fail.
_NOT_TO_RESUME = {"REBOOT_REQUESTED", "REBOOT_ISSUED", "MAINTENANCE", "INVALID_REG"}


class Verb(StrEnum):
    DRAIN = "drain"
    FAIL = "fail"
    RESUME = "resume"
    REQUEUE = "requeue"


class Order(NamedTuple):
    verb: Verb
    #: On one line, in ASCII.
    reason: str = ""


def take_report(cluster: Cluster, report: SlurmReport) -> None:
    for name, seen in report.nodes.items():
        if node := cluster.nodes.get(name):
            contact = cluster.contacts[name]
            if contact.slurm != seen and (node.failure or node.owes_burn_in):
                cluster.nodes_to_review.add(name)
            contact.slurm = seen
            if node.is_slurms:
                _mirror(cluster, node, seen)


def _mirror(cluster: Cluster, node: Node, seen: SlurmNode | None) -> None:
    """A rack that is handed over keeps these holds: its nodes may have been drained as broken."""
    theirs = seen if seen and _is_someone_elses(seen) else None
    said = (_slurms_cause(theirs) or theirs.reason) if theirs else ""
    wanted = {OWNER + theirs.user: said[:MAX_REASON_LENGTH]} if theirs else {}
    held = {owner: hold.reason for owner, hold in node.holds.items() if owner.startswith(OWNER)}
    if held == wanted:
        return
    for owner in held:
        del node.holds[owner]
    node.holds |= {owner: Hold(reason, cluster.now.unix) for owner, reason in wanted.items()}
    cluster.save(node)
    cluster.node_changed(node)
    cluster.reassign([node.name])
    owner, reason = next(iter((wanted or held).items()))
    kind, what = (
        (EventKind.NODE_DRAINED, "is") if wanted else (EventKind.NODE_UNDRAINED, "is no longer")
    )
    cluster.log(kind, f"{node.name} {what} out in Slurm: {reason}", actor=owner, nodes=[node.name])


def take_written(cluster: Cluster, written: SlurmWritten) -> None:
    cluster.log(written.kind, written.message, nodes=written.nodes)


def _our_reason(seen: SlurmNode) -> str | None:
    """A reason can outlast its drain."""
    found = _OURS.fullmatch(seen.reason)
    return found[1] if found and len(seen.states & {"DRAIN", "FAIL"}) == 1 else None


def _slurms_cause(seen: SlurmNode) -> str | None:
    """Only Slurm itself drains a node and leaves it in the state FAIL, and it keeps our reason."""
    if seen.states >= {"DRAIN", "FAIL"} and (found := _OURS.fullmatch(seen.reason)):
        return f"{_SLURMS_CAUSE}: {found[1].removesuffix(f' {MARK}')}."
    return None


def _is_someone_elses(seen: SlurmNode) -> bool:
    """A node that Slurm merely cannot reach may come back by itself, and so still needs a drain."""
    is_unreachable = seen.reason == _UNREACHABLE and seen.states & _OUT == {"DOWN"}
    return bool(seen.states & _OUT) and not (is_unreachable or _our_reason(seen))


def has_emptied(seen: SlurmNode | None) -> bool:
    return seen is not None and "DRAIN" in seen.states and not seen.states & _BUSY


def may_be_busy(seen: SlurmNode | None) -> bool:
    return seen is None or bool(seen.states & _BUSY)


def would_also_place(cluster: Cluster, node: Node) -> bool:
    """Whether Slurm could start a job on a node that is ours."""
    seen = cluster.contacts[node.name].slurm
    return bool(seen and seen.is_in_partition and not (node.is_slurms or seen.states & _OUT))


def _cause(cluster: Cluster, node: Node) -> tuple[str, bool]:
    """Why the node must take no work, if so, and whether what runs there must leave."""
    if node.rack_id and (fault := cluster.racks[node.rack_id].fault):
        return f"NVLink fabric fault: {describe(fault.links)}", True
    if node.failure:
        return str(node.failure.cause.finding), True
    holds = [(owner, hold) for owner, hold in node.owned_holds if not owner.startswith(OWNER)]
    is_due = any(h.deadline is not None and h.deadline <= cluster.now.unix for _, h in holds)
    causes = [f"{hold.reason}, by {owner}" for owner, hold in holds]
    causes += [str(node.draining_for)] * bool(node.draining_for)
    causes += ["burn-in"] * node.owes_burn_in
    return "; ".join(causes), is_due


def due(cluster: Cluster, node: Node) -> Order | None:
    """The next thing to tell Slurm of the node, brakes aside."""
    contact = cluster.contacts[node.name]
    if not node.is_slurms or (seen := contact.slurm) is None:
        return None
    if said := _slurms_cause(seen):
        # With no mark, so that it is left to a person.
        return Order(Verb.DRAIN, said)
    cause, must_leave = _cause(cluster, node)
    if not cause:
        is_well = contact.connected and node.health in (Health.HEALTHY, Health.DEGRADED)
        is_free = is_well and not seen.states & _NOT_TO_RESUME
        return Order(Verb.RESUME) if is_free and _our_reason(seen) else None
    text = cause.strip().encode("unicode_escape").decode()[:_MAX_CAUSE_LENGTH]
    reason = f"{text} {MARK}"
    if not _is_someone_elses(seen):
        if not (seen.has_epilog and seen.states & _BUSY):
            if _our_reason(seen) != reason or "FAIL" in seen.states:
                return Order(Verb.DRAIN, reason)
        elif not _our_reason(seen):
            # A new reason waits, since writing it could wipe out a drain that has just landed.
            return Order(Verb.FAIL, reason)
    is_running = seen.states & {"ALLOCATED", "MIXED"}
    if cluster.policy.slurm_requeues and must_leave and is_running:
        return Order(Verb.REQUEUE, text)
    return None


def allowed(cluster: Cluster, node: Node) -> Order | None:
    return None if brakes.why_stopped(cluster) else due(cluster, node)


def still_due(cluster: Cluster, order: Order, names: Iterable[str]) -> Iterator[str]:
    for node in filter(None, map(cluster.nodes.get, names)):
        if allowed(cluster, node) == order:
            yield node.name


def withheld(cluster: Cluster) -> dict[str, list[str]]:
    """By a sentence with {} for their names, the nodes that it is about."""
    stopped = brakes.why_stopped(cluster)
    if not stopped or cluster.policy.nvlctl_racks is None:
        return {}
    what = {Verb.DRAIN: "draining", Verb.RESUME: "resuming", Verb.REQUEUE: "requeuing the jobs on"}
    what[Verb.FAIL] = what[Verb.DRAIN]
    found: dict[str, list[str]] = {}
    for node in cluster.nodes.values():
        if order := due(cluster, node):
            sentence = f"{what[order.verb]} {{}} in Slurm is withheld {stopped}"
            found.setdefault(sentence, []).append(node.name)
    return {sentence: sorted(names, key=natural) for sentence, names in found.items()}
