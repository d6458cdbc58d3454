"""Planned changes to a healthy job: leaving drained nodes and stragglers, and regaining GPUs.

Each can wait for a checkpoint. A job that uses nvl.trainer is asked for one, and pauses after it
until the change is made.
"""

from collections.abc import Callable, Iterator

from nvl.core.alerts import brakes
from nvl.core.jobs import pods, progress, shards, stragglers
from nvl.core.jobs.lifecycle import begin_generation
from nvl.core.recovery import drains, ladder, stalls
from nvl.core.scheduling.placement import Draft
from nvl.core.state.cluster import Cluster
from nvl.core.state.events import CONTROLLER, EventKind
from nvl.core.state.goodput import Cause
from nvl.core.state.job import Job, JobState, members_of
from nvl.core.state.node import Health
from nvl.core.state.progress import Progress
from nvl.core.state.reasons import JobReason
from nvl.core.state.view import ClusterView
from nvl.options.spec import Recovery

#: A checkpoint that a person reported counts as fresh for this long.
_FRESH_SECONDS = 10
#: A return to full size waits no longer than this for a checkpoint.
_PATIENCE_SECONDS = 600


def review(cluster: Cluster, job: Job) -> None:
    generation = job.generation
    if job.state is not JobState.RUNNING or job.is_warned or job.id in cluster.troubles:
        return
    # It has just changed, and its members have yet to be looked at again.
    if job.id in cluster.work.jobs:
        return
    if job.replica:
        return
    if job.works_steadily:
        stalls.review(cluster, job)
    if job.generation != generation:
        return
    if len(job.ranks) > 1 and job.works_steadily:
        reports = _comparable_reports(cluster, job)
        stragglers.review(cluster, job, job.generation, job.ranks, reports)
    if due := drains.due_at_checkpoint(cluster, job) or _plan_without_stragglers(cluster, job):
        replacements, actor, since = due
        fresh = max(since, cluster.now.unix - _FRESH_SECONDS)
        is_saved = (
            _has_answered(cluster, job) if job.reports_steps else (job.saved_at or 0) >= fresh
        )
        if is_saved and pods.may_evict(cluster, job, 0):
            drains.carry_out(cluster, replacements, actor)
    elif change := _plan_full_size(cluster, job):
        staying, make_change = change
        if (
            not _asks_first(cluster, job, staying)
            or _has_answered(cluster, job)
            or _is_overdue(cluster, job)
        ):
            make_change()
    elif job.checkpoint_request:
        _request(cluster, job, 0)


def _comparable_reports(cluster: ClusterView, job: Job) -> Iterator[Progress]:
    """A job that has lost GPUs shares its work out unevenly, and one that has stalled has none."""
    if not (job.kept_gpus or job.stalled_generation):
        yield from (report for _, report in progress.fresh_progress(cluster, job))


def _plan_without_stragglers(
    cluster: Cluster, job: Job
) -> tuple[list[ladder.Replacement], str, float] | None:
    """Only a swap, and only for a node that is itself above suspicion."""
    slow = [suspect for suspect in stragglers.among(job, job.ranks) if not suspect.follows_rank]
    if not (slow and cluster.policy.swap_stragglers) or brakes.why_stopped(cluster):
        return None
    ranks = range(len(job.ranks))
    if any(cluster.exit_of(job, r) or progress.has_left_loop(cluster, job, r) for r in ranks):
        return None
    leaving = {slow[0].node: "was slowing it"}
    replacement = ladder.plan_replacement(cluster, Draft.for_job(cluster, job), job, leaving)
    if replacement.unswappable or not ladder.disturbs_no_other_job(cluster, replacement):
        return None
    (taker,) = {*members_of(replacement.slices)} - {*job.ranks}
    replacement.cause = Cause.DRAINS
    return ([replacement], CONTROLLER, slow[0].at) if cluster.nodes[taker].is_first_choice else None


def _asks_first(cluster: ClusterView, job: Job, staying: set[str]) -> bool:
    """Whether to ask for a checkpoint. None is needed if a whole replica keeps running."""
    if not job.reports_steps or job.stalled_generation or job.sharding is None:
        return False
    per_node = job.sharding.gpus_per_node
    return job.spec.recovery is Recovery.RESTART or not any(
        all(job.ranks[slot // per_node] in staying for slot in replica.slots)
        for replica in shards.replicas(cluster, job)
    )


def _is_overdue(cluster: Cluster, job: Job) -> bool:
    remaining = job.checkpoint_request / 1000 + _PATIENCE_SECONDS - cluster.now.unix
    return cluster.work.jobs.has_elapsed(job.id, remaining)


def _has_answered(cluster: Cluster, job: Job) -> bool:
    """Whether it has saved the checkpoint. The first call asks for one."""
    if not job.checkpoint_request:
        _request(cluster, job, int(cluster.now.unix * 1000))
        cluster.log(
            EventKind.CHECKPOINT_REQUESTED, f"{job.name} is asked for a checkpoint", job=job
        )
    return any(
        reported.training and reported.training.checkpoint_request == job.checkpoint_request
        for _, reported in progress.fresh_progress(cluster, job)
    )


def _request(cluster: Cluster, job: Job, number: int) -> None:
    job.checkpoint_request = number
    cluster.save(job)


def _plan_full_size(cluster: Cluster, job: Job) -> tuple[set[str], Callable[[], None]] | None:
    """What would give a reduced job some GPUs back, and the members that it would not touch."""
    if not job.kept_gpus or job.leaves_for or brakes.why_stopped(cluster):
        return None
    # Members that have finished would have to start again.
    ranks = range(len(job.ranks))
    if any(cluster.exit_of(job, r) or progress.has_left_loop(cluster, job, r) for r in ranks):
        return None
    sound = (Health.HEALTHY, Health.DEGRADED)
    if mended := [name for name in job.kept_gpus if cluster.nodes[name].health in sound]:
        return {*job.ranks} - {*mended}, lambda: _use_all_gpus(cluster, job, mended)
    leaving = {name: f"had only {len(gpus)} GPUs left" for name, gpus in job.kept_gpus.items()}
    replacement = ladder.plan_replacement(cluster, Draft(cluster), job, leaving, job.kept_gpus)
    if not replacement.is_whole or replacement.staying == job.kept_gpus:
        return None
    return {*members_of(replacement.slices)}, lambda: ladder.carry_out(cluster, replacement)


def _use_all_gpus(cluster: Cluster, job: Job, mended: list[str]) -> None:
    reason = ladder.describe(cluster, dict.fromkeys(mended, "has all its GPUs again"))
    remaining = {name: gpus for name, gpus in job.kept_gpus.items() if name not in mended}
    begin_generation(
        cluster,
        job,
        job.slices,
        JobReason.FULL_SIZE,
        reason,
        is_recovery=True,
        cause=Cause.FAULTS,
        remaining_gpus=remaining,
    )
    cluster.log(EventKind.MEMBER_RESTORED, f"{job.name}: {reason}", job=job, nodes=mended)
