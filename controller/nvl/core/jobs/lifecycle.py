"""A job's changes of state: a new generation, back to the queue, and the end."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import islice

from nvl.core.alerts import alerts
from nvl.core.jobs import pods, progress, shards, stragglers
from nvl.core.nodes import unreachable
from nvl.core.state.alert import AlertName
from nvl.core.state.cluster import Cluster
from nvl.core.state.events import CONTROLLER, EventKind
from nvl.core.state.goodput import Cause
from nvl.core.state.job import Generation, Job, JobState, Slice, members_of
from nvl.core.state.policy import MAX_FINISHED_JOBS, MAX_FORGOTTEN_JOBS, MAX_GENERATIONS
from nvl.core.state.reasons import JobReason
from nvl.core.state.view import ClusterView
from nvl.options.spec import Recovery

#: A job that ends for any other reason has failed.
_ENDINGS = {
    JobReason.COMPLETED: (JobState.SUCCEEDED, EventKind.JOB_SUCCEEDED),
    JobReason.RETIRED: (JobState.CANCELLED, EventKind.JOB_CANCELLED),
    JobReason.CANCELLED: (JobState.CANCELLED, EventKind.JOB_CANCELLED),
    JobReason.DEPENDENCY_FAILED: (JobState.CANCELLED, EventKind.JOB_CANCELLED),
    JobReason.UNATTENDED: (JobState.CANCELLED, EventKind.JOB_CANCELLED),
}


def begin_generation(
    cluster: Cluster,
    job: Job,
    slices: Mapping[int, Slice],
    code: JobReason,
    reason: str,
    *,
    is_recovery: bool = False,
    cause: Cause = Cause.START_UP,
    remaining_gpus: Mapping[str, tuple[int, ...]] | None = None,
    port: int | None = None,
    kept_launches: Sequence[int] = (),
) -> None:
    """Run the job on these slices. In a recovery, an in-place job's survivors are left running.

    Without `remaining_gpus`, members that are reduced stay so. With `port`, the last generation
    could not use its own rendezvous port, so the runs that began for it begin again. With
    `kept_launches`, the members only meet again, and none is started.
    """
    old = job.ranks
    new = members_of(slices)
    replaced = {rank: name for rank, name in enumerate(old) if name != new[rank]}
    given = job.kept_gpus if remaining_gpus is None else remaining_gpus
    remaining = {name: given[name] for name in new if name in given}
    launches = [*kept_launches] or [job.generation + 1] * len(new)
    if is_recovery and job.spec.recovery is Recovery.IN_PLACE and job.warned_at is None:
        launches = _in_place(cluster, job, new, remaining, is_for_port=bool(port))
        survivors = (rank for rank, launch in enumerate(launches) if launch <= job.generation)
        if any(progress.has_left_loop(cluster, job, rank) for rank in survivors):
            launches = [job.generation + 1] * len(new)
            reason += "; all restart, since the training loop had ended"
    if not (kept_launches or port):
        pods.note_cause(job, cause)
    end_notice(cluster, job)
    if job.withdrawn:
        staying = tuple(rank for rank in job.withdrawn.ranks if launches[rank] <= job.generation)
        job.withdrawn = replace(job.withdrawn, ranks=staying) if staying else None
    job.goodput.stop(cause, progress.worked_until(cluster, job))
    job.goodput.resume(cluster.now.unix, is_undone=min(launches) > job.generation)

    for name, launch in zip(new, launches, strict=True):
        if launch > job.generation:
            cluster.contacts[name].missed_launch = not cluster.contacts[name].connected

    job.generation += 1
    if min(launches) == job.generation:
        job.saved_at = cluster.now.unix
    job.running_since, job.warned_at = job.running_since or cluster.now.unix, None
    job.state, job.ranks, job.launches = JobState.RUNNING, new, launches
    job.set_reason(code, reason)
    job.kept_gpus, job.checkpoint_request = remaining, 0
    cluster.set_slices(job, slices)
    if job.spec.degradable:
        job.sharding = shards.make_sharding(cluster, job)
        cluster.save(job)
    job.master_addr = cluster.nodes[new[0]].address
    job.master_port = _next_pair(cluster, port) if job.replica else next_port(cluster, port)
    job.started_at = job.started_at or cluster.now.unix
    job.requeued_at, job.awaits = None, []
    job.history.append(
        Generation(job.generation, cluster.now.unix, reason, replaced, is_recovery, code)
    )
    del job.history[:-MAX_GENERATIONS]
    end_trouble(cluster, job)
    if replaced:
        cluster.reassign([new[rank] for rank in replaced], urgent=True)


def _in_place(
    cluster: ClusterView,
    job: Job,
    new: list[str],
    remaining: Mapping[str, tuple[int, ...]],
    *,
    is_for_port: bool,
) -> list[int]:
    """Each rank's launch in the next generation, if as many as possible are left running."""
    afresh = {*(job.notice.ranks if job.notice else ())}
    afresh |= {rank for rank, at in enumerate(job.launches) if is_for_port and at == job.generation}
    return [
        job.launches[rank]
        if name == job.ranks[rank]
        and rank not in afresh
        and _runs_on(cluster, job, rank, remaining.get(name))
        else job.generation + 1
        for rank, name in enumerate(new)
    ]


def _runs_on(cluster: ClusterView, job: Job, rank: int, remaining: tuple[int, ...] | None) -> bool:
    """A process cannot change its CUDA_VISIBLE_DEVICES, unless it has one for each GPU under it."""
    if end := cluster.exit_of(job, rank):
        return end.status == 0
    training = progress.training_of(cluster, job, rank)
    return remaining == job.kept_gpus.get(job.ranks[rank]) or bool(training and training.is_per_gpu)


def requeue(
    cluster: Cluster,
    job: Job,
    held: Mapping[int, Slice],
    code: JobReason,
    reason: str,
    *,
    goes_first: bool = True,
) -> None:
    """It spends no retry. `goes_first` puts it ahead of others of its priority."""
    cause = Cause.FAULTS if job.warned_at is None else Cause.MOVES
    _stop_clock(cluster, job, cause if goes_first else Cause.PREEMPTION)
    job.state, job.kept_gpus = JobState.PENDING, {}
    job.set_reason(code, reason)
    job.requeued_at = cluster.now.unix if goes_first else None
    if held or not job.destination:
        leave_plan(cluster, job)
    cluster.set_slices(job, held)
    end_trouble(cluster, job)


def leave_plan(cluster: Cluster, job: Job) -> None:
    """Let go of its destination. It no longer has to leave."""
    if job.id in cluster.planned:
        job.leaves_for = ""
        cluster.set_destination(job, {})


def end_notice(cluster: Cluster, job: Job) -> None:
    """The nodes that were reserved for its warned ranks are let go."""
    if job.notice:
        job.notice = None
        cluster.save(job)
        if not (job.leaves_for or job.is_promised):
            leave_plan(cluster, job)


def _stop_clock(cluster: Cluster, job: Job, cause: Cause) -> None:
    end_notice(cluster, job)
    stragglers.stop_watching(cluster, job)
    job.goodput.stop(cause, progress.worked_until(cluster, job))
    job.checkpoint_request = job.stalled_generation = 0
    job.ran_seconds = job.seconds_run(cluster.now.unix)
    job.running_since = job.warned_at = None
    job.yields_to = []


def finish(
    cluster: Cluster, job: Job, code: JobReason, reason: str, actor: str = CONTROLLER
) -> None:
    state, kind = _ENDINGS.get(code, (JobState.FAILED, EventKind.JOB_FAILED))
    was_running = job.state is JobState.RUNNING
    last = {i: replace(part, spares=()) for i, part in job.slices.items()} if was_running else {}
    _stop_clock(cluster, job, Cause.ENDING)
    leave_plan(cluster, job)
    job.state, job.finished_at = state, cluster.now.unix
    job.set_reason(code, reason)
    # Environments hold secrets, and this one is not needed again.
    job.spec = replace(job.spec, environment={})
    cluster.set_slices(job, {})
    job.slices = last
    for rack in job.bare_racks:
        alerts.resolve(cluster, AlertName.SPARES_EXHAUSTED, {"job": job.name, "rack": rack})
    job.bare_racks = []
    cluster.transient.attended_at.pop(job.id, None)
    end_trouble(cluster, job)
    cluster.log(kind, f"{job.name} {state}: {reason}", actor=actor, job=job)
    cluster.work.offer_spares()
    for name in unreachable.unreached(cluster, job):
        cluster.work.nodes.add(name)
    ended = cluster.finished.values()
    over = (old for old in ended if not _is_still_needed(cluster, old))
    for old in [*islice(over, max(0, len(cluster.finished) - MAX_FINISHED_JOBS))]:
        _forget(cluster, old)


def _is_still_needed(cluster: ClusterView, job: Job) -> bool:
    """An agent stops only a run whose job is named to it, so such a job stays on record until its
    nodes can be told. An outside job's requeue goes by its runs.
    """
    outside = cluster.outside_jobs.get(job.allocation.outside_id) if job.allocation else None
    if outside and not outside.is_finished and job.id in outside.run_ids:
        return True
    return (
        job.is_unconfirmed
        or job.id in cluster.dependents
        or bool(unreachable.unreached(cluster, job))
    )


def end_trouble(cluster: Cluster, job: Job) -> None:
    if cluster.transient.troubles.pop(job.id, None):
        # With no trouble left, it can be moved for a waiting job.
        cluster.work.queue_changed = True
    if not job.stalled_generation:
        alerts.resolve(cluster, AlertName.JOB_STALLED, {"job": job.name})


def _forget(cluster: Cluster, job: Job) -> None:
    if cluster.latest_by_name.get(job.name) is job:
        alerts.resolve(cluster, AlertName.JOB_FAILED, {"job": job.name})
    cluster.delete(job)
    if job.generation and (job.state is JobState.CANCELLED or not job.is_unrecorded):
        cluster.transient.forgotten[job.id] = None
        if len(cluster.forgotten) > MAX_FORGOTTEN_JOBS:
            cluster.transient.forgotten.popitem(last=False)


def next_port(cluster: Cluster, wanted: int | None = None) -> int:
    """Each generation meets on a fresh port, out of reach of the last one's stragglers."""
    policy = cluster.policy
    skipped = (wanted - policy.master_port_first - cluster.counters.port - 1) if wanted else 0
    cluster.counters.port += 1 + skipped % policy.master_port_count
    cluster.save(cluster.counters)
    return policy.master_port_first + cluster.counters.port % policy.master_port_count


def _next_pair(cluster: Cluster, wanted: int | None) -> int:
    """The first of two neighbouring ports."""
    first, second = next_port(cluster, wanted), next_port(cluster)
    if second < first:
        first, second = second, next_port(cluster)
    return first


def restart(
    cluster: Cluster,
    job: Job,
    code: JobReason,
    reason: str,
    cause: Cause,
    *,
    is_recovery: bool = False,
) -> None:
    begin_generation(cluster, job, job.slices, code, reason, is_recovery=is_recovery, cause=cause)
    cluster.log(EventKind.JOB_RESTARTED, f"{job.name} {reason}", job=job)
