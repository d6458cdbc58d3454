"""A member has crashed and no hardware is at fault: retry, elsewhere if need be, or fail."""

from collections.abc import Mapping

from nvl.core.alerts import alerts
from nvl.core.jobs import progress, replicas
from nvl.core.jobs.lifecycle import finish, requeue, restart
from nvl.core.nodes import chosen_last
from nvl.core.recovery import ladder
from nvl.core.state.alert import AlertName, Severity, alert_key
from nvl.core.state.cluster import Cluster
from nvl.core.state.events import EventKind
from nvl.core.state.findings import Finding, Verdict
from nvl.core.state.goodput import Cause
from nvl.core.state.job import Crash, Job
from nvl.core.state.node import Exit, Limit, Node
from nvl.core.state.reasons import JobReason
from nvl.core.state.transient import Trouble
from nvl.core.state.view import ClusterView

#: A generation that crashes within this time has its retry put off, for longer each time.
_QUICK_SECONDS = 300
_LONGEST_BACK_OFF_SECONDS = 60
#: Members that end within this time of each other did not bring each other down.
_TOGETHER_SECONDS = 0.5
_A_JOB_CAN_CAUSE = "disk_full", "site_check"
_LIMIT_CODES: Mapping[Limit | None, JobReason] = {
    Limit.MEMORY: JobReason.OUT_OF_MEMORY,
    Limit.PROCESSES: JobReason.TOO_MANY_PROCESSES,
}


def restart_after_swap(cluster: Cluster, job: Job, crash: Crash) -> bool:
    """A crash that an in-place swap may have caused spends no retry."""
    if crash.exit.exceeded:
        return False
    latest = job.history[-1]
    survived_a_swap = latest.is_recovery and crash.exit.launch < job.generation
    if survived_a_swap and cluster.now.unix - latest.at < cluster.policy.aftershock_seconds:
        when = "just after an in-place swap"
    elif progress.is_recovering(job):
        when = "before an in-place recovery had finished"
    else:
        return False
    reason = f"restarted: {_describe(crash)} {when}"
    restart(cluster, job, JobReason.RECOVERY_FAILED, reason, Cause.FAULTS)
    return True


def hardware_drain(node: Node) -> Finding | None:
    """What keeps new work off it, unless its job may have caused that, and could again."""
    if not node.draining_for:
        return None
    return next((f for f in node.draining_findings if f.code not in _A_JOB_CAN_CAUSE), None)


def blame_application(cluster: Cluster, job: Job, trouble: Trouble, crashes: list[Crash]) -> None:
    crash = first(crashes)
    draining = [node for node in cluster.known_nodes(job.ranks) if node.draining_for]
    what = _describe(crash) + _after_fault(cluster, job, crash)
    what += "".join(f"; on {node.name}, {node.draining_for}" for node in draining[:1])
    has_retry = job.replica or job.retries_used < job.spec.retries
    if has_retry and _backs_off(cluster, job, trouble, what):
        return
    is_blameless = replicas.has_never_served(cluster, job)
    is_repeat = not is_blameless and _count_against_node(cluster, job, crashes)
    job.crash = crash
    if not has_retry:
        code = _LIMIT_CODES.get(crash.exit.exceeded, JobReason.CRASHED)
        _fail(cluster, job, code, what, "No hardware fault was found. ")
        return
    reason = _spend_retry(job, what)
    leaving = {crash.node: "kept failing first"} if is_repeat else {}
    leaving |= {node.name: f"takes no new work ({node.draining_for})" for node in draining}
    if not ladder.leave_out(cluster, job, leaving, JobReason.RETRY, reason, Cause.CRASHES):
        restart(cluster, job, JobReason.RETRY, reason, Cause.CRASHES)


def end_unrecovered(cluster: Cluster, job: Job, crashes: list[Crash], causes: str) -> None:
    """In `observe` mode, once all its members have exited, a fault counts as a crash."""
    job.crash = first(crashes) if crashes else job.crash
    if job.retries_used >= job.spec.retries:
        _fail(cluster, job, JobReason.NODE_FAULT, f"{causes}, and observe mode recovers no job", "")
        return
    requeue(cluster, job, {}, JobReason.RETRY, _spend_retry(job, causes))
    cluster.log(EventKind.JOB_REQUEUED, f"{job.name} requeued for {job.reason}", job=job)


def first(crashes: list[Crash]) -> Crash:
    """The earliest crash. A member that never started, or ran into a limit, counts as earlier."""
    return min(crashes, key=lambda c: (not c.exit.not_started, not c.exit.exceeded, c.exit.at))


def _after_fault(cluster: ClusterView, job: Job, crash: Crash) -> str:
    """The member that exits first need not be the one whose GPU the job has upset."""
    for name in (crash.node, *job.ranks):
        for noted in reversed(cluster.nodes[name].logged):
            if noted.finding.verdict is Verdict.APP_FAULT and noted.at >= job.history[-1].at:
                return f", after {noted.finding}" + f" of {name}" * (name != crash.node)
    return ""


def _backs_off(cluster: Cluster, job: Job, trouble: Trouble, what: str) -> bool:
    lasted = cluster.now.unix - (cluster.now.serving - trouble.since) - job.history[-1].at
    earlier = job.quick_crashes if lasted < _QUICK_SECONDS else 0
    seconds = min(2 ** min(earlier, 16), _LONGEST_BACK_OFF_SECONDS) if earlier else 0
    remaining = trouble.asked_at + seconds - cluster.now.serving
    if cluster.work.jobs.has_elapsed(job.id, remaining):
        job.quick_crashes = earlier + 1
        return False
    trouble.backing_off = f"waiting {seconds} s before retry {job.retries_used + 1}: {what}"
    return True


def _count_against_node(cluster: Cluster, job: Job, crashes: list[Crash]) -> bool:
    """Count the crash against its node, if the job fails only there.

    Returns whether the last crash was on that node too.
    """
    crash, earlier = first(crashes), job.crash
    earlier = None if earlier and earlier.exit.exceeded else earlier
    is_everywhere = _is_everywhere(job, crashes)
    if crash.exit.exceeded:
        return False
    if is_everywhere or job.avoids or (earlier and earlier.node != crash.node):
        names = [*job.avoids, *([earlier.node] if earlier else [])]
        chosen_last.uncount_failed_job(cluster, [name for name in names if name != crash.node], job)
    else:
        chosen_last.note_failed_first(cluster, cluster.nodes[crash.node], job)
    return not is_everywhere and earlier is not None and earlier.node == crash.node


def _is_everywhere(job: Job, crashes: list[Crash]) -> bool:
    ends = [crash.exit for crash in crashes]
    if not len(ends) == len(job.ranks) > 1 or len({end.status for end in ends}) > 1:
        return False
    lines, times = {_last_line(end) for end in ends}, [end.at for end in ends]
    return (len(lines) == 1 and all(lines)) or max(times) - min(times) <= _TOGETHER_SECONDS


def _spend_retry(job: Job, what: str) -> str:
    job.retries_used += 1
    most = "" if job.replica else f" of {job.spec.retries}"
    return f"retry {job.retries_used}{most}: {what}"


def _fail(cluster: Cluster, job: Job, code: JobReason, what: str, remark: str) -> None:
    finish(cluster, job, code, what)
    annotations = {
        "summary": f"{job.name} failed: {what}",
        "user": job.spec.user,
        "action": f"{remark}`nvlctl job show {job.name}` has its last lines.",
    }
    alerts.fire(cluster, AlertName.JOB_FAILED, {"job": job.name}, Severity.WARNING, annotations)


def review_failed(cluster: Cluster, job: Job) -> None:
    """A failed job never recovers, so its alert expires after a time."""
    subject = {"job": job.name}
    alert = cluster.alerts.get(alert_key(AlertName.JOB_FAILED, subject))
    if alert:
        remaining = alert.starts_at + cluster.policy.job_alert_seconds - cluster.now.unix
        if cluster.work.jobs.has_elapsed(job.id, remaining):
            alerts.resolve(cluster, AlertName.JOB_FAILED, subject)


def _describe(crash: Crash) -> str:
    status = crash.exit.status or 0
    how = f"exited with status {status}" if status >= 0 else f"was killed by signal {-status}"
    how = f"exceeded its limit on {crash.exit.exceeded}" if crash.exit.exceeded else how
    return f"rank {crash.rank} on {crash.node} {how}"


def _last_line(end: Exit) -> str:
    return end.last_lines.strip().rpartition("\n")[2]
