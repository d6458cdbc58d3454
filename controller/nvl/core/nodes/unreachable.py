"""Unreachable members: those that may still run where the controller cannot see or stop them."""

from nvl.core.state.cluster import Cluster
from nvl.core.state.job import Job, JobState
from nvl.core.state.view import ClusterView
from nvl.core.state.words import first_and_more

#: A heartbeat triggers no review, so code that waits for one checks this often.
LOOK_SECONDS = 1


def look_again(cluster: Cluster, job: Job) -> None:
    cluster.work.jobs.add_in(job.id, LOOK_SECONDS)


def unreached(cluster: ClusterView, job: Job) -> list[str]:
    """The nodes that were running it when they were last heard, and are not heard now."""
    former = (name for entry in job.history for name in entry.replaced.values())
    return [
        name
        for name in dict.fromkeys([*job.ranks, *former, *job.unrecorded_runs])
        if (contact := cluster.contacts.get(name))
        and job.id in contact.live_jobs
        and not (cluster.is_heard(name) or cluster.nodes[name].marked_down)
    ]


def cut_off(cluster: ClusterView, job: Job) -> list[str]:
    """With no member heard, those that may be running. To start it again would make a second copy.

    One member that is heard is enough: once it is stopped, the others cannot go on without it.
    """
    if job.replica:
        # A second copy does no harm.
        return []
    if job.state is not JobState.RUNNING:
        if any(name in cluster.nodes and cluster.is_heard(name) for name in job.ranks):
            return []
        # A failed node was heard when its job was stopped, and may be switched off for repair.
        return [
            n for n in unreached(cluster, job) if n in job.ranks and not cluster.nodes[n].failure
        ]
    unknown = []
    for rank, name in enumerate(job.ranks):
        end = cluster.exit_of(job, rank)
        if cluster.is_heard(name) and not (end and end.status == 0):
            return []
        if not (end or cluster.nodes[name].marked_down):
            unknown.append(name)
    return unknown


def explain(nodes: list[str]) -> str:
    """Why the job cannot be started again, in words that follow a colon."""
    return (
        "none of its members is reporting, and it may still be running on "
        f"{first_and_more(nodes)}; if they are off, say so with `nvlctl node down`"
    )
