"""Defragmentation: finding moves that let a job start when the free nodes are too scattered."""

from collections import Counter
from collections.abc import Mapping, Sequence

from nvl.core.alerts import brakes
from nvl.core.scheduling import moves, preemption, spares
from nvl.core.scheduling.packing.problem import Movable, Plan, Problem
from nvl.core.scheduling.packing.search import Search
from nvl.core.scheduling.placement import by_rack
from nvl.core.state.cluster import Cluster
from nvl.core.state.job import Job, JobState, Slice, members_of
from nvl.core.state.transient import DefragSearch
from nvl.core.state.view import ClusterView

#: About 2 ms, which is the longest that a fault waits for the search.
_STEPS_PER_TIME_SLICE = 2000
#: The least time between two searches for one job.
_REST_SECONDS = 2


def is_movable(cluster: ClusterView, job: Job) -> bool:
    """None of its nodes may be borrowed, and each must be fit for another job."""
    is_calm = job.state is JobState.RUNNING and not (
        job.leaves_for or job.notice or job.id in cluster.troubles
    )
    return (
        job.spec.restartable
        and is_calm
        and not (job.replica and (job.replica.replaces or job.replica.left_at))
        and all(cluster.may_have(job, cluster.nodes[name]) for name in job.ranks)
        and cluster.spares.keys().isdisjoint(job.ranks)
    )


def consider(cluster: Cluster, job: Job) -> None:
    """Begin a search for the job at the head of the queue, if one might help."""
    defrag_search, searches = cluster.defrag_search_for(job), cluster.transient.defrag_searches
    if defrag_search and defrag_search.search:
        return
    problem = _problem(cluster, job)
    if problem is None:
        searches.pop(job.scheduler, None)
    elif stopped := brakes.why_stopped(cluster):
        verdict = f"defragmentation for {job.name} is withheld {stopped}"
        searches[job.scheduler] = DefragSearch(
            job.id, None, float("-inf"), None, verdict, is_withheld=True
        )
    else:
        outline = problem.count, problem.free, [(m.slices, m.spares) for m in problem.jobs]
        rest = defrag_search.began + _REST_SECONDS - cluster.now.serving if defrag_search else 0
        is_new = defrag_search is None or defrag_search.outline != outline
        if is_new and cluster.work.queue_timers.has_elapsed("rested", rest):
            search = Search(problem, cluster.policy.search_steps)
            searches[job.scheduler] = DefragSearch(job.id, outline, cluster.now.serving, search)


def _room(cluster: ClusterView, job: Job) -> dict[str, list[str]]:
    """By rack: the vacant nodes, and then those of jobs that would give way. None is a spare."""
    names = [name for rack in preemption.vacant_nodes(cluster, job).values() for name in rack]
    names.sort(key=cluster.tray_order)
    for victim in preemption.victims_for(cluster, job):
        names += preemption.freed_by(cluster, victim, job)
    return by_rack(cluster, (name for name in names if name not in cluster.spares))


def _problem(cluster: Cluster, job: Job) -> Problem | None:
    count = len(job.missing_slices)
    free = {rack_id: len(names) for rack_id, names in _room(cluster, job).items()}
    if sum(free.values()) < count * job.slice_size:
        return None
    movable = []
    for job_id in dict.fromkeys(seat.job_id for seat in cluster.members.values()):
        other = cluster.jobs[job_id]
        if preemption.gives_way(other, job) or not is_movable(cluster, other):
            continue
        if not _can_trade_nodes(cluster, job, other):
            continue
        if cluster.work.queue_timers.has_elapsed("capped", moves.may_move_again_in(cluster, other)):
            slices = tuple((part.rack_id, other.slice_size) for part in other.slices.values())
            idle = Counter(
                cluster.nodes[name].rack_id or "" for name in _idle_spares(cluster, other)
            )
            movable.append(Movable(job_id, slices, other.work_at_stake(cluster.now.unix), idle))
    return Problem(free, movable, count, job.slice_size) if movable else None


def _can_trade_nodes(cluster: ClusterView, job: Job, other: Job) -> bool:
    """The search sees only counts, so any node in its problem must suit any job that moves."""
    is_choosy = job.group or job.choice or other.choice or cluster.closing
    if job.scheduler != other.scheduler or not is_choosy:
        return job.scheduler == other.scheduler
    if any(each.choice and each.choice.drained for each in (job, other)):
        return False
    barred = cluster.barred(job)
    unsuited = cluster.barred(other) | cluster.closing_within(other)
    return unsuited <= barred and barred.isdisjoint(other.seats())


def _idle_spares(cluster: ClusterView, job: Job) -> list[str]:
    names = (name for part in job.slices.values() for name in part.spares)
    return [n for n in names if n not in cluster.members and not _is_promised(cluster, n)]


def _is_promised(cluster: ClusterView, name: str) -> bool:
    return name in cluster.reserved and cluster.reserved[name].is_promised


def advance(cluster: Cluster) -> None:
    searches = cluster.transient.defrag_searches
    scheduler, defrag_search = next(
        (each for each in searches.items() if each[1].search), ("", None)
    )
    if defrag_search is None or defrag_search.search is None:
        return
    job = cluster.jobs.get(defrag_search.job_id)
    if job is None or job.is_promised or not job.destination or brakes.why_stopped(cluster):
        del searches[scheduler]
        cluster.work.queue_changed = True
    elif outcome := defrag_search.search.advance(_STEPS_PER_TIME_SLICE):
        if outcome.plan and (narrowed := defrag_search.search.problem.narrowed_by(outcome.plan)):
            defrag_search.search = Search(narrowed, cluster.policy.search_steps)
            defrag_search.is_narrowed = True
            return
        proven = outcome.proven and not defrag_search.is_narrowed
        # The cluster may have changed meanwhile, and a look at the queue will tell.
        defrag_search.search, cluster.work.queue_changed = None, True
        if outcome.plan is None:
            how = "would make room" if proven else "were found within the search's budget"
            defrag_search.verdict = f"no moves of restartable jobs {how}"
        elif _adopt(cluster, job, outcome.plan, proven=proven):
            del searches[scheduler]
        else:
            defrag_search.outline = None


def _adopt(cluster: Cluster, job: Job, plan: Plan, *, proven: bool) -> bool:
    """Turn counts into nodes. Returns False if they are no longer there."""
    movers = [cluster.jobs.get(job_id) for job_id in plan.moves]
    if not all(mover and is_movable(cluster, mover) for mover in movers):
        return False
    room, targets = _room(cluster, job), {}
    for mover in filter(None, movers):
        racks = dict(zip(mover.slices, plan.moves[mover.id], strict=True))
        targets[mover.id] = {
            i: rack for i, rack in racks.items() if rack != mover.slices[i].rack_id
        }
        leaving = [name for index in targets[mover.id] for name in mover.slices[index].members]
        for rack_id, names in by_rack(cluster, [*leaving, *_idle_spares(cluster, mover)]).items():
            room.setdefault(rack_id, []).extend(names)
    destinations: dict[str, dict[int, Slice]] = {}
    for mover in filter(None, movers):
        if (parts := _take(cluster, room, targets[mover.id], mover.slice_size)) is None:
            return False
        staying = {i: Slice(part.rack_id, part.members) for i, part in mover.slices.items()}
        destinations |= {mover.id: staying | parts} if parts else {}
    wanted = dict(zip(job.missing_slices, sorted(plan.racks, key=cluster.rack_name), strict=False))
    slices = _take(cluster, room, wanted, job.slice_size)
    if slices is None or len(plan.racks) != len(job.missing_slices):
        return False
    for name in (name for parts in (slices, *destinations.values()) for name in members_of(parts)):
        spares.release(cluster, name)
    best = "no plan loses less work" if proven else "the best found"
    moves.adopt(
        cluster, job, slices, destinations, f" ({plan.cost / 3600:,.1f} node-hours of work; {best})"
    )
    return True


def _take(
    cluster: ClusterView, room: Mapping[str, list[str]], racks: Mapping[int, str], size: int
) -> dict[int, Slice] | None:
    parts = {}
    for index, rack_id in racks.items():
        names: Sequence[str] = room.get(rack_id, ())
        if len(names) < size:
            return None
        parts[index] = Slice(rack_id, (*sorted(names[:size], key=cluster.tray_order),))
        del room[rack_id][:size]
    return parts
