"""Limits on each user's nodes and priority."""

from nvl.core.state.cluster import Cluster
from nvl.core.state.inputs import Refused
from nvl.core.state.job import Job, JobPhase
from nvl.core.state.policy import Quota
from nvl.core.state.transient import Usage
from nvl.options.checks import MAX_NODES
from nvl.options.spec import JobSpec

#: Stands for each user who has no entry.
EVERYONE = "*"


def _of(cluster: Cluster, user: str) -> Quota:
    own, common = (cluster.policy.users.get(name, Quota()) for name in (user, EVERYONE))
    return Quota(
        common.nodes if own.nodes is None else own.nodes,
        common.priority if own.priority is None else own.priority,
    )


def check(cluster: Cluster, spec: JobSpec, *, is_by_operator: bool) -> None:
    quota = _of(cluster, spec.user)
    highest = 0 if quota.priority is None and not is_by_operator else quota.priority
    if highest is not None and spec.priority > highest:
        raise Refused(
            f"{spec.user} may use priorities up to {highest}; an operator can raise a job's, or "
            "allow more under `users` in the controller's config"
        )
    if quota.nodes is not None and spec.nodes > quota.nodes:
        raise Refused(f"{spec.user} may use up to {quota.nodes:,} nodes")


def _usage(cluster: Cluster) -> Usage:
    if cluster.usage is None:
        cluster.usage = usage = Usage()
        for job in filter(_counts, cluster.jobs.values()):
            usage.members[job.spec.user] += job.spec.nodes
            usage.spares[job.spec.user] += sum(len(part.spares) for part in job.slices.values())
    return cluster.usage


def _counts(job: Job) -> bool:
    """A job that was stopped by a fault or a move keeps its place in the allowance."""
    if job.phase is JobPhase.UNCONFIRMED:
        return job.requeued_at is not None and not job.is_held
    return job.phase in (JobPhase.RUNNING, JobPhase.REQUEUED) or job.is_promised


def why_held(cluster: Cluster, job: Job) -> str:
    """Spares hold back no job: they are given up when it starts."""
    user = job.spec.user
    limit = _of(cluster, user).nodes
    if limit is None or _counts(job):
        return ""
    used = _usage(cluster).members[user]
    if used + job.spec.nodes <= limit:
        return ""
    return f"{user} may use up to {limit:,} nodes, and has {used:,} in use"


def room_for_spares(cluster: Cluster, user: str) -> int:
    """Negative while the user has too many."""
    limit = _of(cluster, user).nodes
    if limit is None:
        return MAX_NODES
    usage = _usage(cluster)
    return limit - usage.members[user] - usage.spares[user]
