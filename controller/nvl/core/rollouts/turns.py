"""Choosing whose turn it is: idle nodes and spares first, and then members that can be swapped."""

from collections.abc import Iterator

from nvl.core.jobs import progress
from nvl.core.nodes import explain
from nvl.core.recovery import ladder
from nvl.core.recovery.damage import unfit_to_restart
from nvl.core.rollouts import visits
from nvl.core.scheduling import moves
from nvl.core.scheduling.placement import Draft, by_rack
from nvl.core.state.cluster import Cluster
from nvl.core.state.events import EventKind
from nvl.core.state.inputs import Refused
from nvl.core.state.job import Job, JobState, members_of
from nvl.core.state.node import Node
from nvl.core.state.outside import NVLCTL
from nvl.core.state.rollout import Rollout, Stage
from nvl.core.state.view import ClusterView
from nvl.core.state.words import counted
from nvl.core.state.work_lists import ROLLOUT
from nvl.options.spec import Recovery

#: Steps and heartbeats trigger no review.
_LOOK_SECONDS = 1


def review(cluster: Cluster) -> None:
    """Call after recovery, which has first call on spares, and before the queue takes nodes."""
    rollout = cluster.rollout
    if not (cluster.work.rollout.take() and rollout and rollout.is_active):
        return
    cluster.work.rollout.add_in(ROLLOUT, _LOOK_SECONDS)
    for name in [*rollout.visits]:
        if name in rollout.visits:
            visits.review(cluster, rollout, name)
    if rollout.stopped or cluster.unheard or cluster.unconfirmed or visits.is_braked(cluster):
        return
    # In a step with a swap, the replacement is told first.
    if len(rollout.visits) < rollout.at_once and not cluster.changes.is_urgent:
        _take_nodes(cluster, rollout)
    if not rollout.visits and all(why_skipped(cluster, name) for name in rollout.waiting):
        _finish(cluster, rollout)


def why_skipped(cluster: ClusterView, name: str) -> str:
    """Someone may be at work on a node that is out of service, so it is left as it is."""
    if (node := cluster.nodes.get(name)) is None:
        return "was removed"
    is_out = node.holds or node.failure or node.silent or node.is_fenced or node.draining_for
    return f"was out of service ({explain.why_unschedulable(cluster, node)[1]})" if is_out else ""


def _finish(cluster: Cluster, rollout: Rollout) -> None:
    rollout.skipped |= {name: why_skipped(cluster, name) for name in rollout.waiting}
    rollout.waiting, rollout.finished_at = [], cluster.now.unix
    cluster.save(rollout)
    missed = len(rollout.failed) + len(rollout.skipped)
    done = counted(len(rollout.done), "node")
    message = f"rollout {rollout.number} has finished: {done} had {rollout.action}"
    cluster.log(EventKind.ROLLOUT_FINISHED, message + f", and {missed:,} did not" * bool(missed))


def _take_nodes(cluster: Cluster, rollout: Rollout) -> None:
    for rack_id, nodes in _by_rack(cluster, rollout):
        while len(rollout.visits) < rollout.at_once and not _why_rack_waits(
            cluster, rollout, rack_id
        ):
            if (node := _next_of(cluster, rollout, nodes)) is None:
                break
            nodes.remove(node)
            running = None if node.is_outside else cluster.running_rank(node.name)
            job = running[0] if running else None
            try:
                visits.begin(cluster, rollout, node, evicts=bool(job and not job.replica))
            except Refused:
                # It has too many holds, or its job cannot be evicted after all.
                break
            if job and not _keeps_survivors(job):
                job.moved_at = [*moves.recent_moves(cluster, job), cluster.now.unix]
                cluster.save(job)


def _by_rack(cluster: ClusterView, rollout: Rollout) -> Iterator[tuple[str, list[Node]]]:
    fit = (node.name for node in cluster.known_nodes(rollout.waiting) if node.is_fit)
    for rack_id, names in by_rack(cluster, fit).items():
        yield rack_id, [cluster.nodes[name] for name in names if cluster.contacts[name].connected]


def _why_rack_waits(cluster: ClusterView, rollout: Rollout, rack_id: str) -> str:
    """A rack with jobs gives up one node at a time, which leaves a spare for a real fault."""
    names = cluster.rack_nodes.get(rack_id, frozenset[str]())
    jobs = {job.id for job in map(cluster.occupant, names) if job}
    if jobs and not names.isdisjoint(rollout.visits):
        return "waits for its turn"
    return "waits for a job in its rack to recover" if jobs & cluster.troubles.keys() else ""


def _next_of(cluster: ClusterView, rollout: Rollout, nodes: list[Node]) -> Node | None:
    idle = (node for node in nodes if node.is_outside or node.name not in cluster.members)
    if node := min(idle, key=lambda each: bool(visits.why_not_empty(cluster, each)), default=None):
        return node
    firsts = {cluster.members[node.name][:2]: node for node in reversed(nodes)}
    return next((n for n in reversed(firsts.values()) if not _why_stays(cluster, rollout, n)), None)


def _keeps_survivors(job: Job) -> bool:
    return (
        job.spec.recovery is Recovery.IN_PLACE and job.spec.nodes > 1 and not job.spec.interactive
    )


def _why_stays(cluster: ClusterView, rollout: Rollout, node: Node) -> str:
    """Why a member is not swapped now."""
    job = cluster.jobs[cluster.members[node.name].job_id]
    if job.replica:
        return ""
    if not (_keeps_survivors(job) or job.spec.restartable):
        return f"waits for {job.name} to end, since a swap would restart it"
    if not _keeps_survivors(job) and moves.may_move_again_in(cluster, job) > 0:
        return f"waits, since {job.name} has been restarted as often as an hour allows"
    if not _is_settled(cluster, job):
        return f"waits for {job.name} to be at work with all its members"
    plan = ladder.plan_replacement(cluster, Draft(cluster), job, {node.name: "has its turn"})
    takers = {*members_of(plan.slices)}.difference(job.ranks)
    if plan.unswappable or not ladder.disturbs_no_other_job(cluster, plan):
        return f"waits for a spare or a free node in its rack, to take over its rank in {job.name}"
    return "waits for its turn" if not takers.isdisjoint(rollout.waiting) else ""


def _is_settled(cluster: ClusterView, job: Job) -> bool:
    has_begun = not job.reports_steps or job.stepped_generation == job.generation
    return (
        job.state is JobState.RUNNING
        and not any(progress.has_left_loop(cluster, job, rank) for rank in range(len(job.ranks)))
        and has_begun
        and not (job.is_warned or job.leaves_for or job.id in cluster.troubles)
        and all(
            job.id in cluster.contacts[name].live_jobs and cluster.is_heard(name)
            for name in job.ranks
        )
    )


def protect(cluster: Cluster, job: Job) -> None:
    """Call before a job is recovered. If a fault needs the spare, the rollout lets its node be."""
    rollout = cluster.rollout
    if not (rollout and rollout.visits) or job.replica or job.scheduler != NVLCTL:
        return
    emptying = (name for name, visit in rollout.visits.items() if visit.stage is Stage.EMPTYING)
    for name in [name for name in emptying if name in job.ranks]:
        leaving = unfit_to_restart(cluster, job) | {name: "has its turn"}
        plan = ladder.plan_replacement(cluster, Draft(cluster), job, leaving)
        if plan.unswappable or not ladder.disturbs_no_other_job(cluster, plan):
            visits.put_back(cluster, rollout, name)


def why_waiting(cluster: ClusterView, rollout: Rollout) -> dict[str, str]:
    """By node that has yet to have its turn, as the end of a sentence that starts with its name."""
    if rollout.stopped or visits.is_braked(cluster):
        return dict.fromkeys(
            rollout.waiting,
            "waits for `nvlctl " + "maintenance " * bool(rollout.stopped) + "resume`",
        )
    whys, of_slice = {}, dict[object, str]()
    for name in rollout.waiting:
        seat = cluster.members.get(name)
        seat = seat if seat and not cluster.nodes[name].is_outside else None
        if why_skipped(cluster, name):
            whys[name] = "is out of service, and will be skipped if it stays so"
        elif seat and not _why_rack_waits(cluster, rollout, cluster.nodes[name].rack_id or ""):
            if seat[:2] not in of_slice:
                of_slice[seat[:2]] = _why_stays(cluster, rollout, cluster.nodes[name])
            whys[name] = of_slice[seat[:2]] or "waits for its turn"
        else:
            whys[name] = "waits for its turn"
    return whys
