"""Converting between Slurm's node states and the core's terms. Nothing here runs a command.

A drain is ours if its reason ends with our mark. Slurm keeps that, and whoever drains the node
afterwards replaces it, so no record of ours could say it better.

When an epilog fails Slurm drains the node, but on one that is drained already it notes nothing. So
a node that has yet to run one is put in the state FAIL, which also keeps new jobs off, and is
drained once it is empty. If it has both states by then, Slurm has a cause of its own.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from nvl.common.hostlist import compress
from nvl.core.alerts import brakes
from nvl.core.nodes import outside_scheduler
from nvl.core.state.node import Node, natural
from nvl.core.state.outside import OutsideDrain, OutsideNode
from nvl.core.state.view import ClusterView

MARK = "(nvlctl)"
#: Before 26.05, a Slurm with no accounting database keeps a resumed node's reason, and shows it for
#: its own next drain too. So resuming replaces our mark with this.
RESUMED = "last resumed by nvlctl"
_MAX_CAUSE_LENGTH = 200
_UNREACHABLE = "Not responding"
# Slurm adds these to a reason when the node is rebooted, as a repair needs. Anything else that it
# adds is a cause of its own.
_OURS = re.compile(
    rf"(.* {re.escape(MARK)})(?: : (?:{_UNREACHABLE}|Node unexpectedly rebooted|reboot issued))*"
)
_SLURMS_CAUSE = "Epilog error, or another in slurmctld's log, after nvlctl took it out for"
_HOOK_ERROR = re.compile(rf"(?:Prolog|Epilog) error|{RESUMED}")
_OUT = {"DRAIN", "DOWN", "FAIL"}
_BUSY = {"ALLOCATED", "MIXED", "COMPLETING"}
# Resuming would also cancel these, or fail.
_NOT_TO_RESUME = {"REBOOT_REQUESTED", "REBOOT_ISSUED", "MAINTENANCE", "INVALID_REG"}


@dataclass(frozen=True, slots=True)
class SlurmNode:
    """What Slurm says of a node."""

    #: Such as MIXED and DRAIN.
    states: frozenset[str]
    reason: str = ""
    #: Who gave the reason.
    user: str = ""
    partitions: frozenset[str] = frozenset()
    #: Slurm runs an epilog there after each job.
    has_epilog: bool = False

    @property
    def takes_jobs(self) -> bool:
        return bool(self.partitions) and not self.states & _OUT

    @property
    def is_busy(self) -> bool:
        return bool(self.states & _BUSY)


class Verb(StrEnum):
    DRAIN = "drain"
    FAIL = "fail"
    RESUME = "resume"


class Order(NamedTuple):
    verb: Verb
    #: On one line, in ASCII.
    reason: str = ""


def one_line(text: str) -> str:
    return text.strip().encode("unicode_escape").decode()


def for_core(seen: SlurmNode) -> OutsideNode:
    drain = OutsideDrain(seen.user, _slurms_cause(seen) or seen.reason)
    return OutsideNode(
        is_busy=seen.is_busy,
        is_drained="DRAIN" in seen.states,
        others_drain=drain if _is_someone_elses(seen) else None,
        is_lost="NOT_RESPONDING" in seen.states,
    )


def due(cluster: ClusterView, node: Node, seen: SlurmNode | None) -> Order | None:
    """The next command that brings Slurm nearer to what the core demands, brakes aside."""
    if seen is None or not node.is_outside:
        return None
    demand, said = outside_scheduler.demand(cluster, node), _slurms_cause(seen)
    reason = f"{one_line(demand.cause)[:_MAX_CAUSE_LENGTH]} {MARK}" if demand else ""
    is_by_hook = said or ("DRAIN" in seen.states and _HOOK_ERROR.fullmatch(seen.reason))
    if is_by_hook and demand and demand.cause and cluster.contacts[node.name].has_failed_hook:
        # The hook that failed was nvlctl's own. Slurm ignores a drain that repeats the reason.
        return Order(Verb.DRAIN, f"Refused by its agent: {reason}")
    if said:
        # With no mark, so that it is left to a person.
        return Order(Verb.DRAIN, said)
    if demand is None:
        return None
    if not demand.cause:
        may_resume = _our_reason(seen) and not seen.states & _NOT_TO_RESUME
        return Order(Verb.RESUME) if may_resume else None
    if not _is_someone_elses(seen):
        if not (seen.has_epilog and seen.is_busy):
            if _our_reason(seen) != reason or "FAIL" in seen.states:
                return Order(Verb.DRAIN, reason)
        elif not _our_reason(seen):
            # A new reason waits, since writing it could wipe out a drain that has just landed.
            return Order(Verb.FAIL, reason)
    return None


def allowed(cluster: ClusterView, node: Node, seen: SlurmNode | None) -> Order | None:
    return None if brakes.why_stopped(cluster) else due(cluster, node, seen)


def withheld(cluster: ClusterView, seen: Mapping[str, SlurmNode]) -> list[str]:
    """What the brakes keep Slurm from being told, for `nvlctl status`."""
    if not (stopped := brakes.why_stopped(cluster)):
        return []
    found: dict[str, list[str]] = {}
    for node in cluster.nodes.values():
        if order := due(cluster, node, seen.get(node.name)):
            doing = "resuming" if order.verb is Verb.RESUME else "draining"
            found.setdefault(doing, []).append(node.name)
    return [
        f"{what} {compress(sorted(names, key=natural))} in Slurm is withheld {stopped}"
        for what, names in found.items()
    ]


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
