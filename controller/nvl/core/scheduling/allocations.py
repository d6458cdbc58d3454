"""Placing a job within its allocation, all of whose other nodes are its spares.

`nvlctl run` has a *host* on each node: a process inside the outside scheduler's job, which starts
a member when the agent tells it to. A node without one is of no use to the job.
"""

from dataclasses import replace

from nvl.core.scheduling.placement import Draft, slices_among
from nvl.core.state.cluster import Cluster
from nvl.core.state.job import Job, Slice
from nvl.core.state.node import Contact
from nvl.core.state.view import ClusterView

#: A host and its member end together, and their agent may tell of either first.
_TOGETHER_SECONDS = 1


def place(cluster: ClusterView, job: Job) -> dict[int, Slice] | None:
    parts = Draft.for_job(cluster, job).take_slices(job.slice_count, job.slice_size, 0)
    return dict(enumerate(parts)) if parts else None


def could_fit(cluster: ClusterView, job: Job, names: list[str]) -> bool:
    return slices_among(cluster, names, job.slice_size) >= job.slice_count


def share_spares(cluster: Cluster, job: Job) -> None:
    """Each idle node goes to the slice in its rack that has the fewest spares."""
    slices = dict(job.slices)
    for node in cluster.allocated_nodes(job):
        if cluster.seat(node.name) is None and cluster.is_usable_by(job, node):
            beside = [index for index, part in slices.items() if part.rack_id == node.rack_id]
            if beside:
                index = min(beside, key=lambda index: len(slices[index].spares))
                slices[index] = replace(slices[index], spares=(*slices[index].spares, node.name))
    if slices != job.slices:
        cluster.set_slices(job, slices)


def nodes_due(cluster: ClusterView, job: Job) -> list[str]:
    """The fit nodes that have no rank, and cannot take one only for the moment."""
    return [
        node.name
        for node in cluster.allocated_nodes(job)
        if cluster.may_have(job, node)
        and not cluster.is_usable_by(job, node)
        and not ((running := cluster.running_rank(node.name)) and running[0] is job)
    ]


def take_hosts(cluster: ClusterView, contact: Contact, hosts: frozenset[tuple[str, int]]) -> None:
    """Anyone on a node can pose as a host, so only those of a job's own user count as its."""
    if hosts == contact.hosts:
        return
    changes = {job_id: at for job_id, at in contact.host_changes.items() if job_id in cluster.jobs}
    for job_id, uid in hosts ^ contact.hosts:
        if (job := cluster.jobs.get(job_id)) and job.allocation and job.allocation.uid == uid:
            changes[job_id] = cluster.now.serving
    contact.hosts = hosts
    contact.host_changes = {k: at for k, at in changes.items() if not cluster.jobs[k].is_finished}


def host_changed_at(cluster: ClusterView, job: Job, name: str) -> float:
    contact = cluster.contacts[name]
    return max(contact.connected_at, contact.host_changes.get(job.id, 0))


def has_lost_host(cluster: Cluster, job: Job, rank: int) -> bool:
    """Whether the rank has no process, and nothing is left on its node that could start one."""
    name = job.ranks[rank]
    contact = cluster.contacts[name]
    if not (job.allocation and contact.connected) or cluster.is_hosted(job, name):
        return False
    has_ended = cluster.exit_of(job, rank) is not None
    if job.id in contact.live_jobs and not has_ended:
        return False
    # After an agent's restart, its hosts take a moment to find it again.
    seconds = _TOGETHER_SECONDS if has_ended else cluster.policy.reconnect_seconds
    remaining = host_changed_at(cluster, job, name) + seconds - cluster.now.serving
    return cluster.work.jobs.has_elapsed(job.id, remaining)
