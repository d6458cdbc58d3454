"""Which of a running job's members have crashed, died or must leave their nodes, and why."""

from dataclasses import dataclass

from nvl.core.jobs import pods, progress, shards
from nvl.core.jobs.progress import Activity
from nvl.core.nodes import power
from nvl.core.nodes.nvlink_blame import describe
from nvl.core.recovery import crashes
from nvl.core.scheduling import allocations
from nvl.core.state.cluster import Cluster
from nvl.core.state.job import Crash, Job
from nvl.core.state.node import Exit, Node
from nvl.core.state.view import ClusterView
from nvl.core.state.words import in_words
from nvl.options.spec import Recovery

DRAINING = "takes no new work"


@dataclass
class Damage:
    """Each reason is by node, as the end of a sentence that starts with its name."""

    crashes: list[Crash]
    #: Members that must be replaced.
    leaving: dict[str, str]
    #: Members that are silent, with no other sign of a fault.
    quiet: dict[str, str]
    #: Members whose runs died with their nodes, which may be ready again.
    died: dict[str, str]

    @property
    def causes(self) -> dict[str, str]:
        return self.died | self.leaving | self.quiet


def assess(cluster: Cluster, job: Job) -> Damage:
    ends = [cluster.exit_of(job, rank) for rank in range(len(job.ranks))]
    crashed = [
        Crash(rank, job.ranks[rank], job.generation, end)
        for rank, end in enumerate(ends)
        # A server that exits has stopped serving, whatever its status.
        if end and (end.status or (end.status == 0 and job.replica and not rank))
    ]
    damage, activity = Damage(crashed, {}, {}, {}), progress.activity_of(cluster, job)
    returned, confirmed = (
        _last_return(cluster, job),
        bool(crashed) or pods.have_crashed(cluster, job),
    )
    for rank, (name, end) in enumerate(zip(job.ranks, ends, strict=True)):
        if end and end.status == 0:
            continue
        if end and end.status is None:
            damage.died[name] = end.last_lines
        if why := _why_leaving(cluster, job, rank, end, activity, confirmed=confirmed):
            damage.leaving[name] = why
        elif why := _why_given_up(cluster, job, cluster.nodes[name], activity, returned):
            damage.quiet[name] = why
    return damage


def unfit_to_restart(cluster: Cluster, job: Job) -> dict[str, str]:
    """The members on whose nodes a new generation must not start, and why."""
    unfit, activity, returned = {}, progress.activity_of(cluster, job), _last_return(cluster, job)
    warned = job.notice.ranks if job.notice else ()
    for rank, name in enumerate(job.ranks):
        end = cluster.exit_of(job, rank)
        if end and end.status == 0:
            if job.spec.recovery is Recovery.IN_PLACE and rank not in warned:
                continue
            end = None
        why = _why_leaving(cluster, job, rank, end, activity, confirmed=False)
        if why := why or _why_given_up(cluster, job, cluster.nodes[name], activity, returned):
            unfit[name] = why
    return unfit


def _why_leaving(
    cluster: Cluster, job: Job, rank: int, end: Exit | None, activity: Activity, *, confirmed: bool
) -> str | None:
    """Why a member must be replaced. `confirmed` means that its job has shown trouble."""
    node = cluster.nodes[job.ranks[rank]]
    if node.marked_down:
        return f"was marked down {node.marked_down}"
    if node.rack_id and (fault := cluster.racks[node.rack_id].fault):
        return f"is out of service: {describe(fault.links)}"
    remaining_gpus = job.kept_gpus.get(node.name)
    if node.failure and not (remaining_gpus and {*remaining_gpus} <= {*shards.sound_gpus(node)}):
        latest = node.fatal_findings[-1:] if remaining_gpus else []
        return f"failed ({latest[0] if latest else node.failure.cause.finding})"
    # One that is not heard may have moved with the rest, and have yet to say so.
    is_elsewhere = node.rack_id != job.slices[rank // job.slice_size].rack_id
    if is_elsewhere and cluster.is_heard(node.name):
        return "left its NVLink domain"
    if why := _why_unstartable(cluster, job, rank):
        return why
    if end and end.status is None and not cluster.is_usable_by(job, node):
        return end.last_lines
    # An agent that has just started reports such an end before it has read its GPUs.
    if node.not_ready and confirmed and not remaining_gpus and not (end and end.exceeded):
        return f"was not ready when a member crashed ({node.not_ready})"
    if (fault_of_node := crashes.hardware_drain(node)) and confirmed and not remaining_gpus:
        return f"{DRAINING} ({fault_of_node})"
    if node.silent and confirmed:
        return "was silent when a member crashed"
    return _what_others_saw(cluster, job, node, activity)


def _why_unstartable(cluster: Cluster, job: Job, rank: int) -> str:
    """For a job whose members an outside scheduler starts."""
    if allocations.has_lost_host(cluster, job, rank):
        return "lost the process that `nvlctl run` had there"
    return pods.why_lost(cluster, job, rank)


def _what_others_saw(cluster: Cluster, job: Job, node: Node, activity: Activity) -> str | None:
    """When a member's agent is away, the other members' progress shows whether it has died."""
    policy = cluster.policy
    if node.name in activity.lost:
        # A node that loses its power closes no stream, and only misses its heartbeats.
        if power.is_missed(cluster, node.name):
            return f"lost its connection, and {activity.lost[node.name]} saw its processes die"
        cluster.work.jobs.add_in(job.id, 0.25)
    if not node.silent:
        return None
    # Progress reports trigger no review, so look again soon.
    if activity.idle_seconds is not None:
        cluster.work.jobs.add_in(job.id, 1)
    least = policy.stall_seconds if activity.is_saving else policy.silence_seconds
    if job.works_steadily and _has_begun(job) and activity.is_stalled(least):
        return f"was silent while its job's {activity.symptom}"
    return None


def _last_return(cluster: ClusterView, job: Job) -> float:
    return max(cluster.contacts[name].returned_at for name in job.ranks)


def _why_given_up(
    cluster: Cluster, job: Job, node: Node, activity: Activity, returned: float
) -> str | None:
    """After a partition, members come back one by one. So each return gives the rest more time."""
    if not node.silent or (_has_begun(job) and activity.is_stepping):
        return None
    if pods.runs_without_agent(cluster, job, node.name):
        return None
    seconds = cluster.policy.replace_after_seconds
    remaining = max(cluster.contacts[node.name].heard_at, returned) + seconds - cluster.now.serving
    if cluster.work.jobs.has_elapsed(job.id, remaining):
        return f"was silent for {in_words(seconds)}"
    return None


def _has_begun(job: Job) -> bool:
    """A first step may take minutes, so until then its steps tell nothing."""
    return not job.reports_steps or job.stepped_generation == job.generation
