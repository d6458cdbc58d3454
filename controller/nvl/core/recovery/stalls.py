"""Stalled jobs: no member has failed, but the steps or the traffic have stopped, or never began."""

from nvl.core.alerts import alerts, brakes
from nvl.core.jobs import progress, suspects
from nvl.core.jobs.lifecycle import restart
from nvl.core.jobs.progress import Activity, Stall
from nvl.core.recovery import ladder
from nvl.core.state.alert import AlertName, Severity
from nvl.core.state.cluster import Cluster
from nvl.core.state.events import EventKind
from nvl.core.state.goodput import Cause
from nvl.core.state.job import Job
from nvl.core.state.progress import TrainingPhase
from nvl.core.state.reasons import JobReason
from nvl.core.state.suspects import SuspectKind
from nvl.core.state.view import ClusterView
from nvl.core.state.words import in_words


def review(cluster: Cluster, job: Job) -> None:
    is_recovering = progress.is_recovering(job)
    if is_recovering and (_restarts_after_loop(cluster, job) or _gives_up_recovery(cluster, job)):
        return
    activity = progress.activity_of(cluster, job)
    stall = _stall_of(cluster, job, activity)
    if stall and (stall.is_certain or not is_recovering):
        _take_stall(cluster, job, stall)
        return
    cluster.transient.gatherings.pop(job.id, None)
    if job.stalled_generation and _works_again(cluster, job, activity):
        if job.stalled_generation == job.generation:
            job.goodput.resume(cluster.now.unix, is_undone=False)
            if activity.idle_seconds is None:
                suspects.acquit(cluster, job)
        job.stalled_generation = 0
        cluster.save(job)
        cluster.log(EventKind.JOB_UNSTALLED, f"{job.name} is working again", job=job)
        alerts.resolve(cluster, AlertName.JOB_STALLED, {"job": job.name})


def _stall_of(cluster: Cluster, job: Job, activity: Activity) -> Stall | None:
    least, ranks = cluster.policy.stall_seconds, range(len(job.ranks))
    ends = [end.at for rank in ranks if (end := cluster.exit_of(job, rank))]
    stall = activity.stall(least, len(ranks) - len(ends))
    if stall or not ends or activity.is_stepping:
        return stall
    seconds = cluster.now.unix - max(ends)
    if not cluster.work.jobs.has_elapsed(job.id, least - seconds):
        return None
    exited = f"{len(ends):,} of its {len(ranks):,} members had exited"
    return Stall(f"{exited} {in_words(round(seconds))} before, and the rest had not", seconds)


def _works_again(cluster: ClusterView, job: Job, activity: Activity) -> bool:
    if activity.idle_seconds is None:
        trainings = [reported.training for _, reported in progress.fresh_progress(cluster, job)]
        if any(training and training.phase is TrainingPhase.DONE for training in trainings):
            return True
        # A new generation is not yet known to be any better.
        is_same = job.stalled_generation == job.generation
        return is_same and activity.quiet_seconds < cluster.policy.stall_seconds
    has_stepped = job.stepped_generation == job.generation or not job.reports_steps
    return has_stepped and activity.idle_seconds < cluster.policy.stall_seconds


def _take_stall(cluster: Cluster, job: Job, stall: Stall) -> None:
    summary, is_news = (
        f"{job.name} has stalled: {stall.symptom}",
        job.stalled_generation != job.generation,
    )
    if is_news:
        diagnosis = suspects.diagnose(cluster, job, job.generation, is_stalled=stall.is_certain)
        if diagnosis is None:
            return
        job.stalled_generation = job.generation
        job.goodput.stop(Cause.STALLS, cluster.now.unix - stall.seconds)
        cluster.log(EventKind.JOB_STALLED, summary, job=job, nodes=diagnosis.suspects)
        suspects.name(cluster, job, job.ranks, SuspectKind.HANG, diagnosis.suspects)
    named = suspects.of_hang(job)
    # Work that has finished is not done again on so little evidence.
    has_exits = any(cluster.exit_of(job, rank) for rank in range(len(job.ranks)))
    # A rank that spins looks like one that prepares the job's data.
    is_working = job.id in cluster.stacks and cluster.stacks[job.id].diagnosis.is_working
    is_hung = stall.is_certain or (bool(named) and not (has_exits or is_working))
    allowed = cluster.policy.stall_restarts
    restarts = is_hung and job.stall_restarts < allowed and not brakes.why_stopped(cluster)
    if is_news or restarts:
        notes = suspects.notes_on_stall(cluster, job, summary) | {
            "user": job.spec.user,
            "impact": "It has been restarted." if restarts else "It holds its nodes, and is idle.",
        }
        severity = Severity.CRITICAL if is_hung and not restarts else Severity.WARNING
        alerts.fire(cluster, AlertName.JOB_STALLED, {"job": job.name}, severity, notes)
    if restarts:
        job.stall_restarts += 1
        reason = f"restarted for a stall ({job.stall_restarts} of {allowed}): {stall.symptom}"
        leaving = {s.node: "is a suspect" for s in named if not s.follows_rank}
        if not ladder.leave_out(cluster, job, leaving, JobReason.STALLED, reason, Cause.STALLS):
            restart(cluster, job, JobReason.STALLED, reason, Cause.STALLS)


def _restarts_after_loop(cluster: Cluster, job: Job) -> bool:
    """A survivor may leave its loop in the moment before it hears of a swap."""
    trainings = (progress.training_of(cluster, job, rank) for rank in range(len(job.ranks)))
    has_left = any(
        t and t.phase is TrainingPhase.DONE and t.generation < job.generation for t in trainings
    )
    # The pod that was started again may be the one that said so.
    is_old_news = job.history[-1].reason_code is JobReason.POD_RESTARTED
    if not has_left or is_old_news or brakes.why_stopped(cluster):
        return False
    reason = "restarted: its training loop had ended before an in-place recovery began"
    restart(cluster, job, JobReason.RECOVERY_FAILED, reason, Cause.FAULTS)
    return True


def _gives_up_recovery(cluster: Cluster, job: Job) -> bool:
    """Workers give up by themselves, unless they are frozen. A slow first step is left alone."""
    seconds = cluster.policy.recovery_seconds
    # A new controller waits for every member to report.
    remaining = max(
        job.history[-1].at + seconds - cluster.now.unix,
        min(seconds, cluster.policy.silence_seconds) - cluster.now.serving,
    )
    if not cluster.work.jobs.has_elapsed(job.id, remaining):
        return False
    cluster.work.jobs.add_in(job.id, 1)
    trainings = [p.training for _, p in progress.fresh_progress(cluster, job) if p.training]
    has_joined = any(
        training.phase is TrainingPhase.DONE
        or (training.generation == job.generation and training.phase is not TrainingPhase.JOINING)
        for training in trainings
    )
    if has_joined or not trainings or brakes.why_stopped(cluster):
        return False
    reason = f"restarted: its in-place recovery had not finished after {in_words(seconds)}"
    restart(cluster, job, JobReason.RECOVERY_FAILED, reason, Cause.FAULTS)
    return True
