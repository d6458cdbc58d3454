"""A group's pods and owners, in the core's terms."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from nvl.common.text import printable, shorten
from nvl.controller.config.kubernetes import NAME
from nvl.controller.integrations.kubernetes import annotations, grouping
from nvl.controller.integrations.kubernetes.grouping import Group, Member, Shape
from nvl.controller.integrations.kubernetes.inventory import Inventory
from nvl.core.state.group import GroupFacts, Pod, PodState
from nvl.core.state.reasons import JobReason
from nvl.kubernetes import names
from nvl.kubernetes.objects import DISRUPTION, Owner
from nvl.options.spec import BadOption, JobSpec

#: The reason of the condition `DISRUPTION`, on a pod that is about to be deleted.
REPLACED = "ReplacedByNvlctl"

_End = tuple[JobReason, str]
_REMOVED: _End = JobReason.CANCELLED, "its pods and their owner were deleted"
_NO_INDEX = (
    "it has no index; nvlctl places the pods of Indexed Jobs, StatefulSets, JobSets and "
    "LeaderWorkerSets"
)


class Reading(NamedTuple):
    facts: GroupFacts
    #: Why its options cannot be used.
    problem: str = ""


#: Of a group of which nothing is left.
VANISHED = Reading(GroupFacts(end=_REMOVED))


def read(inventory: Inventory, group: Group, why_refused: Callable[[JobSpec], str]) -> Reading:
    """A pod that also has another gate is not seen yet, since it may never be let through."""
    owners, shape = inventory.owners_of(group), group.key.shape
    ranks, size = grouping.ranks_of(group, owners)
    members = sorted(group.members.values(), key=_age)
    pods = [pod for m in members if (pod := _for_core(inventory, m, ranks[m.pod.metadata.uid]))]
    live = [group.members[pod.id] for pod in pods if pod.has_node or pod.state is PodState.GATED]
    group.demands = frozenset(member.demands for member in live) or group.demands
    spec, problem = _options(group, live, owners, size, why_refused)
    if shape is Shape.JOB_SET and not spec:
        # Some of its Jobs may be missing, and then the ranks of the rest cannot be told.
        pods = [pod if pod.launch else replace(pod, rank=None) for pod in pods]
    elif spec and any(pod.rank is None for pod in pods):
        spec, problem = None, _NO_INDEX
    end, may_return = _end(group, owners), shape is not Shape.PLAIN
    facts = GroupFacts(spec, (*pods,), inventory.unsuited(group.demands), end, may_return)
    return Reading(facts, problem)


def _age(member: Member) -> tuple[bool, str, str]:
    """Times are in whole seconds, and a pod that has ended is older than its replacement."""
    meta = member.pod.metadata
    return not member.pod.has_ended, meta.creation_timestamp or "", meta.uid


def _for_core(inventory: Inventory, member: Member, rank: int | None) -> Pod | None:
    pod, meta = member.pod, member.pod.metadata
    if not member.launch:
        is_next = pod.spec.gates == [names.GATE] and not (meta.deletion_timestamp or pod.has_ended)
        return Pod(meta.uid, rank, PodState.GATED) if is_next else None
    state, node = _state(member), inventory.node(member.node)
    refused = pod.status.condition("PodScheduled", "False") if state is PodState.STEERED else None
    is_refused = refused and refused.reason == "Unschedulable"
    is_unending = state is PodState.ENDING and (pod.has_ended or not (node and node.is_ready))
    steered_rank = grouping.steered_rank(meta)
    return Pod(
        meta.uid,
        rank if steered_rank is None else steered_rank,
        state,
        member.node,
        member.launch,
        sum(each.restart_count for each in pod.status.container_statuses),
        printable(shorten(refused.message or refused.reason, 200))
        if refused and is_refused
        else "",
        node is None or is_unending,
        not meta.annotations[names.RUN].startswith(member.key.job_id),
    )


def _state(member: Member) -> PodState:
    pod, meta = member.pod, member.pod.metadata
    if pod.has_ended:
        marked = pod.status.condition(DISRUPTION, "True")
        if marked and marked.reason == REPLACED and not meta.deletion_timestamp:
            # Its deletion was cut short, and its processes may still run.
            return PodState.ENDING
        is_made_again = meta.owner and meta.owner.kind == "StatefulSet"
        is_done = pod.status.phase == "Succeeded" and not is_made_again
        return PodState.SUCCEEDED if is_done else PodState.FAILED
    if not pod.spec.node_name:
        return PodState.STEERED
    if meta.deletion_timestamp:
        return PodState.ENDING
    return PodState.CRASHED if any(end.exit_code for end in pod.ends) else PodState.RUNNING


def _options(
    group: Group,
    live: list[Member],
    owners: list[Owner],
    size: int | None,
    why_refused: Callable[[JobSpec], str],
) -> tuple[JobSpec | None, str]:
    """Its pods' annotations, or else its template's: a user may have corrected either."""
    if not live:
        return None, ""
    key, problems = group.key, []
    name = f"{NAME}/{key.namespace}/{grouping.name_of(key, live[0].pod.metadata)}"
    for options in _candidates(group, live, owners):
        try:
            if isinstance(options, BadOption):
                raise options
            spec = annotations.read(options, name, f"{NAME}:{key.namespace}")
            if why := why_refused(spec):
                raise BadOption(f"its {names.PREFIX} annotations are refused: {why}")
            _check_size(group, spec.nodes, owners, size)
            return replace(spec, environment={"NVL_SECRET": group.secret}), ""
        except BadOption as error:
            problems.append(printable(str(error)))
    return None, problems[-1]


def _candidates(
    group: Group, live: list[Member], owners: list[Owner]
) -> Iterator[dict[str, str] | BadOption]:
    first, *rest = (annotations.options_in(member.pod.metadata.annotations) for member in live)
    if differing := [key for other in rest for key, _ in first.items() ^ other.items()]:
        yield BadOption(f"its pods differ in the annotation {names.PREFIX}{min(differing)}")
    else:
        yield first
    templates = [owner.spec.template for owner in owners if group.key.shape is Shape.PLAIN]
    yield from filter(None, (annotations.options_in(t.metadata.annotations) for t in templates))


def _check_size(group: Group, nodes: int, owners: list[Owner], size: int | None) -> None:
    jobs = [owner for owner in owners if owner.kind == "Job"]
    if group.key.shape is Shape.STRAY or any(j.spec.completion_mode != "Indexed" for j in jobs):
        raise BadOption(_NO_INDEX)
    if size not in (None, nodes):
        whose = owners[0].kind if group.key.shape is Shape.PLAIN else group.key.shape
        raise BadOption(f"{names.PREFIX}nodes is {nodes:,}, but its {whose} has {size:,} pods")
    if slow := next((job for job in jobs if job.spec.parallelism < job.size), None):
        raise BadOption(
            f"the Job {slow.metadata.name} runs {slow.spec.parallelism:,} of its {slow.size:,} "
            "pods at a time; raise its parallelism"
        )


def _end(group: Group, owners: list[Owner]) -> _End | None:
    ends = [_end_of(owner) for owner in owners]
    if group.key.shape is Shape.PLAIN:
        return ends[0] if ends else _REMOVED
    pods = [member.pod for member in group.members.values()]
    if None in ends or not all(pod.has_ended for pod in pods):
        return None
    if not ends and pods:
        is_done = all(pod.status.phase == "Succeeded" for pod in pods)
        return (
            (JobReason.COMPLETED, "its pods succeeded")
            if is_done
            else (JobReason.CRASHED, "its pods failed")
        )
    return min(filter(None, ends), key=lambda end: end[0] is JobReason.COMPLETED, default=_REMOVED)


def _end_of(owner: Owner) -> _End | None:
    status = owner.status
    if status.condition("Complete", "True") or status.condition("SuccessCriteriaMet", "True"):
        return JobReason.COMPLETED, "its Job is complete"
    if failed := status.condition("Failed", "True") or status.condition("FailureTarget", "True"):
        code = JobReason.TIME_LIMIT if failed.reason == "DeadlineExceeded" else JobReason.CRASHED
        return code, f"its Job has failed: {printable(shorten(failed.message, 200))}"
    if owner.metadata.deletion_timestamp:
        return JobReason.CANCELLED, f"its {owner.kind} was deleted"
    if owner.spec.suspend:
        return JobReason.CANCELLED, "its Job was suspended"
    if owner.spec.replicas == 0:
        return JobReason.CANCELLED, "its StatefulSet was scaled to 0"
    return None
