"""The recovery ladder: finding new nodes for the ranks that must leave theirs.

Each slice takes the first rung that works: swap within its rack, else move to another, else go
on without the failed GPUs. If some slice can do none, the job is requeued. Faults, evictions and
returns to full size all come through here.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from nvl.core.alerts import brakes
from nvl.core.jobs import pods, progress
from nvl.core.jobs.lifecycle import begin_generation, requeue
from nvl.core.scheduling import preemption, spares
from nvl.core.scheduling.placement import Draft, idle_drained_nodes
from nvl.core.state.cluster import Cluster
from nvl.core.state.events import CONTROLLER, EventKind
from nvl.core.state.goodput import Cause
from nvl.core.state.job import Job, Slice, members_of
from nvl.core.state.reasons import JobReason
from nvl.core.state.view import ClusterView


@dataclass
class Replacement:
    job: Job
    #: By node, why it must leave, as the end of a sentence that starts with its name.
    leaving: Mapping[str, str]
    #: The job's slices afterwards, without those that have nowhere to go.
    slices: dict[int, Slice] = field(default_factory=dict)
    #: The indexes of the slices for which no swap was possible.
    unswappable: list[int] = field(default_factory=list)
    #: By node that stays for want of a replacement, the GPUs that it goes on with.
    staying: dict[str, tuple[int, ...]] = field(default_factory=dict)
    cause: Cause = Cause.FAULTS
    #: Why every member starts afresh, if the job is being restarted anyway.
    restart: str = ""
    restart_code: JobReason = JobReason.RETRY

    @property
    def is_whole(self) -> bool:
        return len(self.slices) == self.job.slice_count


def plan_replacement(
    cluster: ClusterView,
    draft: Draft,
    job: Job,
    leaving: Mapping[str, str],
    usable: Mapping[str, tuple[int, ...]] | None = None,
) -> Replacement:
    """`usable` has the nodes of `leaving` that could stay, each with its sound GPUs."""
    draft = draft.within_allocation(job)
    with draft.serving(job):
        return _plan(cluster, draft, Replacement(job, leaving, dict(job.slices)), usable or {})


def _plan(
    cluster: ClusterView,
    draft: Draft,
    replacement: Replacement,
    usable: Mapping[str, tuple[int, ...]],
) -> Replacement:
    job, leaving = replacement.job, replacement.leaving
    broken = {
        index: gone
        for index, part in job.slices.items()
        if (gone := [name for name in part.members if name in leaving])
    }
    # Slices that their own spares can mend go first, so that no neighbour takes those spares.
    for index in sorted(broken, key=lambda i: len(broken[i]) - len(job.slices[i].spares)):
        part, gone = job.slices[index], broken[index]
        takers = _swap_candidates(cluster, draft, job, part)[: len(gone)]
        if len(takers) < len(gone):
            replacement.unswappable.append(index)
            continue
        replacement.slices[index] = _swapped(draft, part, gone, takers)

    homeless = list(replacement.unswappable)
    offered: list[str] = []
    for lot, names in enumerate(_room_to_move(cluster, job) if homeless else ()):
        offered += (new := draft.offer(names))
        if lot and not draft.has_room_beside(new, job.slice_size):
            continue
        while homeless and (target := draft.take_slice(job.slice_size, job.spares_wanted)):
            replacement.slices[homeless.pop(0)] = target
        if not homeless:
            break
    draft.withdraw(offered)
    for index in homeless:
        if not _degrade(cluster, draft, replacement, index, usable):
            del replacement.slices[index]
    return replacement


def disturbs_no_other_job(cluster: ClusterView, replacement: Replacement) -> bool:
    """It is whole, and takes only free nodes and the job's own."""
    job = replacement.job
    return replacement.is_whole and all(
        job.allocation
        or name in cluster.capacity
        or (cluster.occupant(name) or cluster.reserved.get(name)) is job
        for name in members_of(replacement.slices)
    )


def leave_out(
    cluster: Cluster, job: Job, leaving: Mapping[str, str], code: JobReason, why: str, cause: Cause
) -> bool:
    """Restart the job without these nodes, if that can be done.

    The job may be at fault after all, so it takes nothing from any other.
    """
    if not leaving or brakes.why_stopped(cluster):
        return False
    replacement = plan_replacement(cluster, Draft.for_job(cluster, job), job, leaving)
    if not disturbs_no_other_job(cluster, replacement):
        return False
    job.avoid(leaving)
    replacement.cause, replacement.restart, replacement.restart_code = cause, why, code
    carry_out(cluster, replacement)
    return True


def _swapped(draft: Draft, part: Slice, gone: list[str], takers: list[str]) -> Slice:
    draft.take(takers)
    swaps = dict(zip(gone, takers, strict=False))
    return replace(part, members=tuple(swaps.get(name, name) for name in part.members))


def _degrade(
    cluster: ClusterView,
    draft: Draft,
    replacement: Replacement,
    index: int,
    usable: Mapping[str, tuple[int, ...]],
) -> bool:
    """Any nodes that can be swapped in go to the members that have the fewest GPUs left."""
    part = replacement.job.slices[index]
    gone = [name for name in part.members if name in replacement.leaving]
    gone.sort(key=lambda name: len(usable.get(name, ())))
    takers = _swap_candidates(cluster, draft, replacement.job, part)[: len(gone)]
    staying = gone[len(takers) :]
    if not staying or any(name not in usable for name in staying):
        return False
    replacement.slices[index] = _swapped(draft, part, gone, takers)
    replacement.staying |= {name: usable[name] for name in staying}
    return True


def _room_to_move(cluster: ClusterView, job: Job) -> Iterator[list[str]]:
    """Groups of nodes that a moving slice may take as well as free ones.

    Each group is used only if the earlier ones are not enough.
    """
    own = [name for part in job.slices.values() for name in part.spares]
    yield [*(n for n in own if n not in cluster.members), *idle_drained_nodes(cluster, job)]
    yield [name for name in cluster.reserved if cluster.seat(name) is None]
    if job.spec.preemptible:
        yield [name for name in cluster.spares if name not in cluster.members]
    yield own
    for victim in sorted(preemption.victims_for(cluster, job), key=lambda j: _loss(cluster, j)):
        yield [name for name in victim.ranks if job.spec.preemptible or name not in cluster.spares]


def _loss(cluster: ClusterView, job: Job) -> tuple[int, float]:
    return job.spec.priority, job.work_at_stake(cluster.now.unix)


def _swap_candidates(cluster: ClusterView, draft: Draft, job: Job, part: Slice) -> list[str]:
    """The nodes that could be swapped into the slice, best first.

    The order is: its own spares, unlent ones first; the rack's free nodes; those reserved for a
    waiting job; other slices' spares; nodes of jobs that give way. Degraded nodes come last.
    """

    def rank(name: str) -> tuple[int, tuple[int, float]] | None:
        running = cluster.running_rank(name)
        if name in cluster.members and not (
            running and running[0].spec.preemptible and running[0] is not job
        ):
            return None
        loss = _loss(cluster, running[0]) if running else (0, 0)
        if name in part.spares:
            return int(bool(running)), loss
        if running is None:
            return 4 if name in cluster.spares else 3 if name in cluster.reserved else 2, loss
        is_reclaimable = name in cluster.spares and not job.spec.preemptible
        return (5, loss) if is_reclaimable or preemption.gives_way(running[0], job) else None

    names = [
        *part.spares,
        *sorted(cluster.rack_nodes.get(part.rack_id, ()), key=cluster.tray_order),
    ]
    ranks = {name: found for name in draft.usable(names) if (found := rank(name))}
    closing = cluster.closing_within(job)
    return sorted(
        ranks, key=lambda n: (n in job.avoids, draft.is_degraded(n), n in closing, ranks[n])
    )


def carry_out(cluster: Cluster, replacement: Replacement, actor: str = CONTROLLER) -> None:
    job = replacement.job
    for name in replacement.leaving:
        cluster.work.displaced[name] = job
        cluster.work.nodes.add(name)
    pods.note_leaving(job, replacement.cause, replacement.leaving)
    if replacement.is_whole:
        _swap_and_move(cluster, replacement, actor)
        return
    causes = describe(cluster, replacement.leaving)
    why = f"{causes}, and no spare or rack could take over"
    # Whether a job with an allocation is requeued is decided later, with this as the cause.
    reason = why if job.allocation else f"requeued: {why}"
    # A slice that could move still waits with the rest: it claims no new rack meanwhile.
    held = {i: part for i, part in replacement.slices.items() if i not in replacement.unswappable}
    # Nor does it evict anyone: it may be a long wait. A preemptible job holds no slices, and a job
    # with an allocation need not.
    idle = {
        index: part
        for index, part in held.items()
        if not (job.spec.preemptible or job.allocation)
        and all(
            name not in cluster.members or cluster.occupant(name) is job for name in part.members
        )
    }
    job.goodput.stop(replacement.cause, progress.worked_until(cluster, job))
    requeue(cluster, job, spares.vacate(cluster, job, idle), JobReason.NO_REPLACEMENT, reason)
    cluster.log(
        EventKind.JOB_REQUEUED,
        f"{job.name} {'stopped' if job.allocation else 'requeued'}: {why}",
        actor=actor,
        job=job,
        nodes=replacement.leaving,
    )


def _swap_and_move(cluster: Cluster, replacement: Replacement, actor: str) -> None:
    job, steps = replacement.job, []
    moves = [
        i for i in replacement.unswappable if not replacement.staying.keys() & job.slices[i].members
    ]
    for index, old in job.slices.items():
        new = replacement.slices[index]
        if index in moves:
            gone_nodes = {
                n: replacement.leaving[n] for n in old.members if n in replacement.leaving
            }
            causes = describe(cluster, gone_nodes)
            if not all(cluster.nodes[name].is_fenced for name in gone_nodes):
                causes += ", and its rack had no spare left"
            racks = f"from {cluster.rack_name(old.rack_id)} to {cluster.rack_name(new.rack_id)}"
            text = f"slice {index} moved {racks}: {causes}"
            steps.append((EventKind.SLICE_MOVED, text, (*old.members, *new.members)))
        elif new is not old:
            pairs = enumerate(zip(old.members, new.members, strict=True), index * job.slice_size)
            for rank, (gone, taker) in pairs:
                if gone != taker:
                    text = f"{taker} took rank {rank}: {gone} {replacement.leaving[gone]}"
                    steps.append((EventKind.MEMBER_SWAPPED, text, (gone, taker)))
    for name, gpus in replacement.staying.items():
        if gpus != job.kept_gpus.get(name):
            left = f"{len(gpus)} of its {len(cluster.nodes[name].hardware.gpus)} GPUs"
            text = (
                f"{name} goes on with {left}, as there is no spare: it {replacement.leaving[name]}"
            )
            steps.append((EventKind.MEMBER_REDUCED, text, (name,)))
    reason = f"{replacement.restart}; " * bool(replacement.restart) + _first_few(
        [text for _, text, _ in steps]
    )
    begin_generation(
        cluster,
        job,
        spares.vacate(cluster, job, replacement.slices),
        _code(replacement, moves),
        reason,
        is_recovery=not replacement.restart,
        cause=replacement.cause,
        remaining_gpus=job.kept_gpus | replacement.staying,
    )
    for kind, text, nodes in steps:
        cluster.log(kind, f"{job.name}: {text}", actor=actor, job=job, nodes=nodes)
    for index in moves:
        cluster.work.spares.add(job.slices[index].rack_id)
    if moves:
        draft = Draft.for_job(cluster, job)
        moved = {i: draft.add_spares(job.slices[i], job.spares_wanted) for i in moves}
        cluster.set_slices(job, job.slices | moved)


def _code(replacement: Replacement, moves: list[int]) -> JobReason:
    """The lowest rung that any slice came to."""
    if replacement.restart:
        return replacement.restart_code
    if not replacement.staying.items() <= replacement.job.kept_gpus.items():
        return JobReason.REDUCED
    return JobReason.SLICE_MOVED if moves else JobReason.SWAPPED


def describe(cluster: ClusterView, leaving: Mapping[str, str]) -> str:
    """Why the nodes leave. A rack that is out of service is named once, in place of its nodes."""
    phrases = {}
    for name, why in leaving.items():
        node = cluster.nodes[name]
        subject = cluster.rack_name(node.rack_id) if node.is_fenced and node.rack_id else name
        phrases[subject] = f"{subject} {why}"
    return _first_few(list(phrases.values()))


def _first_few(phrases: list[str]) -> str:
    more = f"; and {len(phrases) - 3} more" if len(phrases) > 3 else ""
    return "; ".join(phrases[:3]) + more
