"""A start that only some of a job's nodes could not make. Those nodes lack something."""

from nvl.core.jobs.lifecycle import restart
from nvl.core.nodes import chosen_last
from nvl.core.recovery import ladder
from nvl.core.scheduling.placement import Draft
from nvl.core.state.cluster import Cluster
from nvl.core.state.goodput import Cause
from nvl.core.state.job import Crash, Job
from nvl.core.state.policy import MAX_AVOIDED_NODES
from nvl.core.state.reasons import JobReason
from nvl.core.state.transient import Trouble

#: A job of one node has no others to compare with. It tries so many more: at first, and later.
_FIRST_TRIES, _LATER_TRIES = 1, 3
#: With no other node to be had, the same ones are tried again this often.
_AGAIN_SECONDS = 300


def has_run(job: Job) -> bool:
    return len(job.failed_starts) < job.generation - 1


def nodes_at_fault(job: Job, crashes: list[Crash]) -> dict[str, str]:
    """None if the job fails to start wherever it is tried."""
    unstarted = [crash for crash in crashes if crash.exit.not_started]
    tries = _LATER_TRIES if has_run(job) else _FIRST_TRIES
    has_tried = {*range(job.generation - tries, job.generation)} <= {*job.failed_starts}
    is_everywhere = len(unstarted) == len(job.ranks) and (job.spec.nodes > 1 or has_tried)
    if is_everywhere or max(len(job.failed_starts), len(job.avoids)) >= MAX_AVOIDED_NODES:
        return {}
    return {crash.node: f"could not start it (status {crash.exit.status})" for crash in unstarted}


def swap(cluster: Cluster, job: Job, unstarted: dict[str, str]) -> bool:
    """It spends no retry. A job that has never run may be at fault, and so disturbs no other."""
    replacement = ladder.plan_replacement(cluster, Draft.for_job(cluster, job), job, unstarted)
    if not (replacement.is_whole if has_run(job) else ladder.is_modest(cluster, replacement)):
        return False
    for name in unstarted:
        chosen_last.note_failed_first(cluster, cluster.nodes[name], job)
    job.avoid(unstarted)
    job.failed_starts.append(job.generation)
    replacement.cause = Cause.START_UP
    ladder.carry_out(cluster, replacement)
    return True


def try_again(cluster: Cluster, job: Job, trouble: Trouble, unstarted: dict[str, str]) -> bool:
    """Once someone has had time to mend those nodes."""
    if cluster.now.serving < trouble.since + _AGAIN_SECONDS:
        return False
    job.failed_starts.append(job.generation)
    reason = f"restarted: {ladder.describe(cluster, unstarted)}"
    restart(cluster, job, JobReason.START_FAILED, reason, Cause.START_UP, is_recovery=True)
    return True
