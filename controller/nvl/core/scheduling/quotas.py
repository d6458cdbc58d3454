"""Limits on each user's nodes and priority."""

from nvl.core.state.inputs import Refused
from nvl.core.state.job import Job
from nvl.core.state.policy import Quota
from nvl.core.state.view import ClusterView
from nvl.options.spec import MAX_NODES, JobSpec

#: Stands for each user who has no entry.
EVERYONE = "*"
_NONE = Quota()


def _of(cluster: ClusterView, user: str) -> Quota:
    """An outside scheduler's users have their own entry for everyone."""
    if not cluster.policy.users:
        return _NONE
    everyone = "".join(user.rpartition(":")[:2]) + EVERYONE
    own, common = (cluster.policy.users.get(name, _NONE) for name in (user, everyone))
    return Quota(
        common.nodes if own.nodes is None else own.nodes,
        common.priority if own.priority is None else own.priority,
    )


def check(cluster: ClusterView, spec: JobSpec, *, is_by_operator: bool) -> None:
    quota = _of(cluster, spec.user)
    highest = 0 if quota.priority is None and not is_by_operator else quota.priority
    if highest is not None and spec.priority > highest:
        how = "allow more" if ":" in spec.user else "raise a job's, or allow more under `users`"
        raise Refused(
            f"{spec.user} may use priorities up to {highest}; an operator can {how} in the "
            "controller's config"
        )
    if quota.nodes is not None and spec.nodes > quota.nodes:
        raise Refused(f"{spec.user} may use up to {quota.nodes:,} nodes")


def check_room(cluster: ClusterView, user: str, nodes: int) -> None:
    """For work that cannot wait in the queue."""
    limit = _of(cluster, user).nodes
    if limit is not None and (used := cluster.usage.members[user]) + nodes > limit:
        raise Refused(f"{user} may use up to {limit:,} nodes, and this makes {used + nodes:,}")


def why_over_quota(cluster: ClusterView, job: Job) -> str:
    """Spares do not count here, since the user's spares are given up when the job starts."""
    user = job.spec.user
    limit = _of(cluster, user).nodes
    if limit is None or job.counts_against_quota:
        return ""
    used = cluster.usage.members[user]
    if used + job.spec.nodes <= limit:
        return ""
    return f"{user} may use up to {limit:,} nodes, and has {used:,} in use"


def room_for_spares(cluster: ClusterView, user: str) -> int:
    """Negative while the user has too many."""
    limit = _of(cluster, user).nodes
    if limit is None:
        return MAX_NODES
    usage = cluster.usage
    return limit - usage.members[user] - usage.spares[user]
