"""What is to be done with each of a group's pods, and which nodes are to be kept for it.

A pod is the member that it was steered to be, for as long as its rank keeps that node and launch.
Any other pod is out of date, and is removed so that its owner makes a new one.
"""

from enum import StrEnum, auto
from typing import NamedTuple

from nvl.core.jobs import pods
from nvl.core.nodes import outside_scheduler, power
from nvl.core.scheduling.explain import reason_of
from nvl.core.state.group import Pod, PodState
from nvl.core.state.job import Job, JobState
from nvl.core.state.node import Node
from nvl.core.state.reasons import JobReason
from nvl.core.state.view import ClusterView

#: A new job's pods are usually on their nodes within this time, and then none needs keeping.
_ARRIVAL_SECONDS = 3


class Removal(StrEnum):
    #: Only as its disruption budget allows.
    EVICT = auto()
    #: It gets its time to stop.
    DELETE = auto()
    #: Its node is not waited for.
    FORCE = auto()


class Steer(NamedTuple):
    node: str
    rank: int
    launch: int


class Wait(NamedTuple):
    code: JobReason
    why: str


class Remove(NamedTuple):
    how: Removal
    why: str
    node: str


Order = Steer | Wait | Remove


def orders(cluster: ClusterView, job: Job) -> dict[str, Order]:
    """By pod, for those that are not as they should be."""
    if (group := cluster.groups.get(job.id)) is None or group.facts.end:
        return {}
    found: dict[str, Order] = {}
    placed = pods.placed(cluster, job)
    for pod in () if job.is_in_doubt else placed:
        if (
            pod.rank is not None
            and not _is_member(job, pod, pod.rank)
            and (how := _removal(cluster, job, pod))
        ):
            found[pod.id] = Remove(how, job.reason or "its group has changed", pod.node)
    if gated := [pod for pod in group.facts.pods if pod.state is PodState.GATED]:
        codes, why = reason_of(cluster, job)
        wait, taken = Wait(codes[-1], why), {pod.node for pod in placed}
        found |= {pod.id: _for_gated(cluster, job, pod, taken, wait) for pod in gated}
    return found


def _is_member(job: Job, pod: Pod, rank: int) -> bool:
    if job.state is not JobState.RUNNING:
        return False
    return rank < len(job.ranks) and (job.ranks[rank], job.launches[rank]) == (pod.node, pod.launch)


def _removal(cluster: ClusterView, job: Job, pod: Pod) -> Removal | None:
    """Only a fault overrides a disruption budget, and not for the pods that move with a slice."""
    assert job.group
    node, is_lost = cluster.nodes.get(pod.node), pod.node in job.group.lost_nodes
    is_dead = node and (
        outside_scheduler.why_unfit(cluster, node) or (is_lost and _is_out_of_touch(cluster, node))
    )
    if is_dead or pod.is_stranded or pod.state is PodState.STEERED:
        return Removal.FORCE
    if pod.state is PodState.ENDING:
        return None
    running = cluster.running_rank(pod.node)
    stays = running is not None and running[0] is job and running[1] == pod.rank
    return Removal.DELETE if is_lost or (stays and job.group.is_after_fault) else Removal.EVICT


def _is_out_of_touch(cluster: ClusterView, node: Node) -> bool:
    return node.silent or power.is_missed(cluster, node.name)


def _for_gated(cluster: ClusterView, job: Job, pod: Pod, taken: set[str], wait: Wait) -> Order:
    if job.state is not JobState.RUNNING:
        return wait
    if (rank := pod.rank) is None or rank >= len(job.ranks):
        return Wait(JobReason.AWAITING_PODS, f"it is none of the {len(job.ranks)} of {job.name}")
    name = job.ranks[rank]
    if name in taken or pods.waiting(cluster, job, rank) is not pod:
        why = pods.eviction_refusal(cluster, job) or f"an older pod has yet to leave {name}"
        return Wait(JobReason.AWAITING_PODS, why)
    if wait.code is JobReason.RECOVERY_WITHHELD and not cluster.nodes[name].is_fit:
        return wait
    unfit = outside_scheduler.why_unfit(cluster, cluster.nodes[name])
    if closed := "has failed" if unfit else pods.why_closed(cluster, job, name):
        return Wait(JobReason.NODES_OUT_OF_SERVICE, f"its node {name} {closed}")
    return Steer(name, rank, job.launches[rank])


def kept_for(cluster: ClusterView, node: Node) -> str:
    """The id of the group for which other pods must be kept off the node, if there is one."""
    if (seat := cluster.seat(node.name)) is None:
        job = cluster.reserved.get(node.name)
        return job.id if job and job.group and job.is_promised else ""
    job = cluster.jobs[seat.job_id]
    if not job.group or seat.rank is None or job.state is not JobState.RUNNING:
        return job.id if job.group else ""
    pod, end = pods.current(cluster, job, seat.rank), cluster.exit_of(job, seat.rank)
    is_there = pod and pod.state in (PodState.RUNNING, PodState.CRASHED)
    is_arriving = job.generation == 1 and cluster.now.unix < job.history[-1].at + _ARRIVAL_SECONDS
    return "" if is_there or is_arriving or (end and end.status == 0) else job.id
