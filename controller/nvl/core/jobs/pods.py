"""What a group's pods mean for placing and recovering it. For any other job, nothing."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from nvl.core.state.cluster import Cluster
from nvl.core.state.goodput import Cause
from nvl.core.state.group import EvictionInquiry, Pod, PodState
from nvl.core.state.job import Job, JobState, Slice
from nvl.core.state.view import ClusterView

#: How long the scheduler's answer about an eviction stands.
_ANSWER_SECONDS = 5
#: How long a node that would not take one of a group's pods is at first not tried again.
_REFUSED_SECONDS = 120
_MOST_DOUBLINGS = 5
_MAX_LOST_NODES = 256


def of_rank(cluster: ClusterView, job: Job, rank: int) -> list[Pod]:
    group = cluster.groups.get(job.id)
    return group.by_rank.get(rank, []) if group else []


def placed(cluster: ClusterView, job: Job) -> list[Pod]:
    """Its pods that are on their nodes or on their way there, of any launch."""
    group = cluster.groups.get(job.id)
    return [pod for pod in group.facts.pods if pod.has_node] if group else []


def current(cluster: ClusterView, job: Job, rank: int) -> Pod | None:
    """The latest pod that was steered for the rank's present launch."""
    place = job.ranks[rank], job.launches[rank]
    return next((p for p in of_rank(cluster, job, rank)[::-1] if (p.node, p.launch) == place), None)


def waiting(cluster: ClusterView, job: Job, rank: int) -> Pod | None:
    """The gated pod that is next to have the rank."""
    return next((p for p in of_rank(cluster, job, rank) if p.state is PodState.GATED), None)


def have_crashed(cluster: ClusterView, job: Job) -> bool:
    pods = (current(cluster, job, rank) for rank in range(len(job.ranks) if job.group else 0))
    return any(pod and pod.state in (PodState.CRASHED, PodState.FAILED) for pod in pods)


def count_absent(cluster: ClusterView, job: Job) -> int:
    """The ranks of a running group whose pods are neither running nor done."""
    if job.id not in cluster.groups or job.state is not JobState.RUNNING:
        return 0
    latest = (of_rank(cluster, job, rank)[-1:] for rank in range(len(job.ranks)))
    present = (PodState.RUNNING, PodState.SUCCEEDED)
    return sum(not (pods and pods[0].state in present) for pods in latest)


def why_not_start(cluster: ClusterView, job: Job) -> str:
    if not job.group:
        return ""
    if (group := cluster.groups.get(job.id)) is None:
        return "its pods have yet to be read"
    return "it has no pod left" if group.facts.end else ""


def demands(cluster: ClusterView, job: Job) -> object:
    """Waiting jobs of one scheduler for which this is equal may have the same nodes."""
    group = cluster.groups.get(job.id)
    if group and (group.refused_until or job.generation):
        return job.id
    return group and group.facts.unsuited


def nodes_not_yet_left(cluster: ClusterView, job: Job) -> list[str]:
    """A waiting group may start again where its old pods are, or a refusal to evict them would
    keep it out for ever.
    """
    names = (pod.node for pod in placed(cluster, job))
    unowned = (name for name in names if name in cluster.nodes and cluster.seat(name) is None)
    return [name for name in unowned if cluster.reserved.get(name, job) is job]


def keep_places(cluster: ClusterView, job: Job, new: Mapping[int, Slice]) -> dict[int, Slice]:
    """The same slices and nodes, with each old pod's rank on that pod's node where it can be.

    Otherwise one rank could wait for another's pod, which may not be evicted until the first runs.
    """
    ranks = {pod.node: pod.rank for pod in placed(cluster, job) if pod.rank is not None}
    if not ranks:
        return dict(new)
    size = job.slice_size
    found: dict[int, Slice] = {}
    for part in sorted(new.values(), key=lambda part: ranks.keys().isdisjoint(part.members)):
        old = {ranks[name]: name for name in part.members if name in ranks}
        index = max(
            (index for index in new if index not in found),
            key=lambda index: sum(rank // size == index for rank in old),
        )
        own = [old.get(rank) for rank in range(index * size, (index + 1) * size)]
        others = iter([name for name in part.members if name not in own])
        found[index] = replace(part, members=tuple(name or next(others) for name in own))
    return found


def why_closed(cluster: ClusterView, job: Job, name: str) -> str:
    """Why the scheduler would put no new pod of the job on a node, to follow the node's name."""
    node, seen = cluster.nodes[name], cluster.contacts[name].outside
    if not job.group:
        return ""
    if node.holds or node.draining_for:
        return "is drained"
    if seen and seen.closed:
        return seen.closed
    return "does not suit its pod" if cluster.is_barred(job, node) else ""


def is_drained_off(cluster: ClusterView, job: Job, name: str) -> bool:
    """Somebody has drained a member's node, and taken its pod away themselves."""
    return bool(cluster.nodes[name].holds and waiting(cluster, job, job.ranks.index(name)))


def why_lost(cluster: Cluster, job: Job, rank: int) -> str:
    """Why the rank cannot have a pod on its node, to follow the node's name."""
    group, scheduler, name = cluster.groups.get(job.id), cluster.policy.outside, job.ranks[rank]
    if not (group and scheduler):
        return ""
    pod = current(cluster, job, rank)
    if pod and pod.has_node:
        if pod.is_stranded:
            return f"is lost to {scheduler.title}"
        why = pod.refusal and f"could not take its pod ({pod.refusal})"
    else:
        pod = waiting(cluster, job, rank)
        why = why_closed(cluster, job, name) if pod else ""
    if not (pod and why):
        return ""
    if cluster.nodes[name].holds or name in group.refused_until:
        return why
    # If the pod is to blame, no node will take it. So each is given longer than the last.
    factor = 2 ** min(len(group.refused_generations - {job.generation}), _MOST_DOUBLINGS)
    now = cluster.now.serving
    remaining = group.stuck_since[pod.id] + factor * scheduler.refusal_seconds - now
    if not cluster.work.jobs.has_elapsed(job.id, remaining):
        return ""
    group.refused_until = {**group.refused_until, name: now + factor * _REFUSED_SECONDS}
    group.refused_generations = frozenset(
        sorted({*group.refused_generations, job.generation})[-16:]
    )
    return why


def is_only_closed(cluster: ClusterView, job: Job, name: str) -> bool:
    """Nothing is wrong with a member's node, but the member has no pod there and can get none."""
    node, seen = cluster.nodes[name], cluster.contacts[name].outside
    pod = current(cluster, job, job.ranks.index(name))
    is_sound = cluster.is_heard(name) and not (node.failure or node.is_fenced)
    is_absent = pod is None or pod.state in (PodState.STEERED, PodState.FAILED)
    return bool(job.group and is_sound and is_absent and seen and not seen.is_lost)


def runs_without_agent(cluster: ClusterView, job: Job, name: str) -> bool:
    """Its scheduler still hears a silent member's node, and says that its pod is running.

    That holds only until the next generation, of which no agent is there to tell the pod.
    """
    contact, now = cluster.contacts[name], cluster.now
    pod, seen = current(cluster, job, job.ranks.index(name)), contact.outside
    is_running = pod and pod.state is PodState.RUNNING and seen and not seen.is_lost
    return bool(is_running) and now.unix - job.history[-1].at >= now.serving - contact.heard_at


def note_cause(job: Job, cause: Cause) -> None:
    """Call when members are made to stop. The job is saved by whatever stops them."""
    if job.group:
        job.group.is_after_fault = cause in (Cause.FAULTS, Cause.STALLS)


def note_leaving(job: Job, cause: Cause, names: Iterable[str]) -> None:
    """In place of `note_cause`, before these nodes lose their ranks."""
    if job.group:
        note_cause(job, cause)
        earlier = [name for name in job.group.lost_nodes if name not in job.ranks]
        lost = [*earlier, *(names if job.group.is_after_fault else ())]
        job.group.lost_nodes = lost[-_MAX_LOST_NODES:]


def may_evict(cluster: Cluster, job: Job, rank: int) -> bool:
    """Ask before a change that could wait. Once a generation has begun, a group whose pods may not
    be evicted could neither go on nor go back.
    """
    if not job.group:
        return True
    inquiry = cluster.eviction_inquiries.get(job.id) or EvictionInquiry(rank)
    if inquiry.answered_at is not None:
        remaining = inquiry.answered_at + _ANSWER_SECONDS - cluster.now.serving
        if not cluster.work.jobs.has_elapsed(job.id, remaining):
            return not inquiry.refusal
    cluster.transient.eviction_inquiries[job.id] = replace(inquiry, rank=rank, answered_at=None)
    return False


def eviction_refusal(cluster: ClusterView, job: Job) -> str:
    """For as long as the question keeps being asked."""
    inquiry, now = cluster.eviction_inquiries.get(job.id), cluster.now.serving
    if (
        not (inquiry and inquiry.refusal)
        or now - (inquiry.answered_at or now) > 2 * _ANSWER_SECONDS
    ):
        return ""
    return f"the pods of {job.name} may not be evicted: {inquiry.refusal}"
