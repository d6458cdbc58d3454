"""One job as a service's replica: whether it may be sent requests, and where its peers are."""

from collections import Counter

from nvl.core.state.job import Job, JobState
from nvl.core.state.replica import Serving
from nvl.core.state.service import Service
from nvl.core.state.view import ClusterView


def why_not_ready(cluster: ClusterView, job: Job) -> str:
    """A server may pass its probe although one of its workers is dead, so each node counts too."""
    if job.replica is None or job.state is not JobState.RUNNING:
        return "it is not running"
    for rank, node in enumerate(cluster.known_nodes(job.ranks)):
        end = cluster.exit_of(job, rank)
        if end and (end.status != 0 or not rank):
            return f"rank {rank} has exited"
        if node.failure or node.is_fenced or node.fatal_findings:
            return f"{node.name} has a fault"
        if node.silent:
            return f"{node.name} is silent"
    if job.is_warned:
        return "it is about to be stopped"
    if job.replica.ready_generation == job.generation:
        return ""
    return with_probes_cause(cluster, job, "it does not pass its probe")


def with_probes_cause(cluster: ClusterView, job: Job, text: str) -> str:
    seen = last_seen(cluster, job)
    return f"{text} ({seen.problem})" if seen and seen.problem else text


def last_seen(cluster: ClusterView, job: Job) -> Serving | None:
    if job.state is not JobState.RUNNING:
        return None
    seen = cluster.contacts[job.ranks[0]].serving
    return seen if seen and (seen.job_id, seen.launch) == (job.id, job.launches[0]) else None


def is_ready(cluster: ClusterView, job: Job) -> bool:
    return bool(job.replica and job.replica.left_at is None and not why_not_ready(cluster, job))


def listed(cluster: ClusterView, service: Service) -> list[Job]:
    """The replicas to send requests to.

    A closed stream is the first sign of a dead node. But if most replicas show it, the likelier
    cause is that agents are being restarted, and the few others could not take all the load.
    """
    ready = [job for job in cluster.replicas_of(service.id) if is_ready(cluster, job)]
    sure = [
        job
        for job in ready
        if all(cluster.is_heard(name) or name in cluster.unheard for name in job.ranks)
    ]
    return sure if 2 * len(sure) >= len(ready) else ready


def by_rack(cluster: ClusterView, job: Job) -> Counter[str]:
    """By rack id, how many of its service's other replicas are there to stay."""
    others = cluster.replicas_of(job.replica.service_id) if job.replica else []
    going = {job.id, job.replica and job.replica.replaces}
    staying = (o for o in others if o.id not in going and not (o.replica and o.replica.left_at))
    return Counter(part.rack_id for other in staying for part in other.slices.values())


def has_never_served(cluster: ClusterView, job: Job) -> bool:
    """Of a replica. If no node is known to run its command, none is worse than another."""
    if job.replica is None or job.replica.has_served:
        return False
    service = cluster.services.get(job.replica.service_id)
    known = filter(None, (service.latest, service.previous)) if service else ()
    return not any(each.has_served and each.number == job.replica.revision for each in known)


def stays_for_good(job: Job) -> bool:
    """It neither ends nor can be moved for a waiting job, so there is no use in waiting for it."""
    return bool(job.replica and job.replica.left_at is None and not job.spec.restartable)
