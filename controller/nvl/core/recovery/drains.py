"""Drains: holds that keep new work off nodes, and evicting running work now or when it is due."""

from collections.abc import Collection, Iterable
from dataclasses import replace

from nvl.core.jobs import pods
from nvl.core.jobs.lifecycle import leave_plan
from nvl.core.nodes import unreachable
from nvl.core.recovery import ladder, planned_drains, stop_warnings
from nvl.core.recovery.damage import unfit_to_restart
from nvl.core.scheduling.placement import Draft, by_rack
from nvl.core.state.cluster import Cluster
from nvl.core.state.events import EventKind
from nvl.core.state.goodput import Cause
from nvl.core.state.inputs import Drain, Invalid, Refused, Undrain
from nvl.core.state.job import Job, Slice
from nvl.core.state.node import Hold, Node, is_person, owner_of
from nvl.core.state.policy import MAX_HOLDS, MAX_REASON_LENGTH
from nvl.core.state.view import ClusterView
from nvl.core.state.words import first_and_more, in_words
from nvl.options.spec import MAX_SECONDS

#: How often work that has nowhere to go is looked at again.
_LOOK_SECONDS = 5
#: The warning before a deadline takes no more than this share of the time that was given.
_WARNING_SHARE = 0.25


def named_nodes(
    cluster: ClusterView, nodes: Iterable[str], racks: Iterable[str]
) -> dict[str, Node]:
    whole = [node for rack in racks for node in cluster.nodes_in(rack)]
    return {node.name: node for node in (*map(cluster.node, nodes), *whole)}


def drain(cluster: Cluster, command: Drain) -> None:
    nodes = named_nodes(cluster, command.nodes, command.racks)
    _check(command, nodes.values())
    now, seconds = cluster.now.unix, command.deadline_seconds
    if command.starts_at is not None and not command.starts_at <= now:
        planned_drains.plan(cluster, command, nodes.values(), command.starts_at)
        return
    needs_room = command.evict or (command.at_checkpoint and seconds is None)
    replacements = _plan_eviction(cluster, nodes, command.actor) if needs_room else []
    _check_room(cluster, command, replacements)
    replacements = [each for each in replacements if not each.job.replica]
    until = now + cluster.policy.warning_seconds
    warned = {
        replacement.job.id: ranks
        for replacement in replacements
        if command.evict
        and command.warns
        and (ranks := stop_warnings.ranks_to_warn(cluster, replacement))
    }
    # Work that is to be warned, or whose scheduler is to be asked, leaves at a deadline.
    has_group = any(replacement.job.group for replacement in replacements)
    is_later = warned or (command.evict and command.warns and has_group)
    for node in nodes.values():
        deadline = None if seconds is None else now + seconds
        running = cluster.running_rank(node.name)
        if running and (is_later or (command.evict and running[0].replica)):
            deadline = until if running[0].id in warned else now
        node.put_hold(command.actor, Hold(command.reason, now, deadline, command.at_checkpoint))
        cluster.save(node)
        by = "" if seconds is None else f", to be empty in {in_words(seconds)}"
        by += ", to be emptied at the next checkpoint" * command.at_checkpoint
        message = f"{node.name} drained{by}: {command.reason}"
        cluster.log(EventKind.NODE_DRAINED, message, actor=command.actor, nodes=[node.name])
    for replacement in replacements:
        if ranks := warned.get(replacement.job.id, []):
            _warn(cluster, replacement, ranks, until)
    if command.evict and not is_later:
        carry_out(cluster, replacements, command.actor)


def _check(command: Drain, nodes: Iterable[Node]) -> None:
    if not command.reason.strip() or len(command.reason) > MAX_REASON_LENGTH:
        raise Invalid(f"a drain needs a reason, of at most {MAX_REASON_LENGTH} characters")
    if not 0 <= (command.deadline_seconds or 0) <= MAX_SECONDS:
        raise Invalid(f"a deadline is from 0 s to {in_words(MAX_SECONDS)} away")
    if command.evict and command.at_checkpoint:
        raise Invalid("--evict takes work off now, and --at-checkpoint later; give one")
    for node in nodes:
        is_new = command.reason not in _reasons(node, command.actor)
        if is_new and len(node.holds) + len(node.planned_holds) >= MAX_HOLDS:
            raise Refused(f"{node.name} has {MAX_HOLDS} holds; lift one first. Nothing was drained")


def _check_room(
    cluster: ClusterView, command: Drain, replacements: list[ladder.Replacement]
) -> None:
    flag = "--evict" if command.evict else "--at-checkpoint"
    for replacement in replacements:
        job = replacement.job
        if command.evict and (unheard := unreachable.cut_off(cluster, job)):
            raise Refused(
                f"cannot evict {job.name}: {unreachable.explain(unheard)}. Nothing was drained"
            )
        if not replacement.is_whole:
            lack = f"its rack has too few spares, and no other has {job.slice_size} free nodes"
            lack = "its allocation has too few spares" if job.allocation else lack
            raise Refused(
                f"cannot evict {job.name}: {lack}. Nothing was drained; without {flag} the job can "
                "finish where it is"
            )


def _warn(
    cluster: Cluster, replacement: ladder.Replacement, ranks: list[int], until: float
) -> None:
    """The free nodes that are to take over are reserved for the job meanwhile."""
    job = replacement.job
    if job.warned_at is not None or (job.notice and job.notice.is_time_limit):
        return
    stop_warnings.give(cluster, job, ranks, until, ladder.describe(cluster, replacement.leaving))
    if not (job.spec.preemptible or job.leaves_for):
        leave_plan(cluster, job)
        free = (
            n for part in replacement.slices.values() for n in part.members if n in cluster.capacity
        )
        racks = enumerate(by_rack(cluster, free).items())
        cluster.set_destination(job, {i: Slice(rack, (*names,)) for i, (rack, names) in racks})


def _plan_eviction(
    cluster: Cluster, nodes: Collection[str], actor: str
) -> list[ladder.Replacement]:
    """Borrowers come last, and are left out if an earlier replacement is to evict them anyway."""
    leaving: dict[str, dict[str, str]] = {}
    for name in nodes:
        if running := cluster.running_rank(name):
            leaving.setdefault(running[0].id, {})[name] = f"was evicted by {actor}"
        elif (reserved_for := cluster.reserved.get(name)) and reserved_for.notice:
            leaving.setdefault(reserved_for.id, {})
    draft, replacements, taken = Draft(cluster, avoid=nodes), [], set[str]()
    jobs = [cluster.jobs[job_id] for job_id in leaving]
    for job in sorted(jobs, key=lambda job: (job.spec.preemptible, job.queue_order)):
        if taken.isdisjoint(job.ranks):
            near = _near_deadlines(cluster, job).items() if job.notice else ()
            earlier = {name: f"was evicted by {owner}" for name, (_, owner) in near}
            causes = unfit_to_restart(cluster, job) | leaving[job.id] | earlier
            replacements.append(replacement := ladder.plan_replacement(cluster, draft, job, causes))
            replacement.cause = Cause.DRAINS
            taken.update(name for part in replacement.slices.values() for name in part.members)
            draft.take(job.ranks)
    return replacements


def carry_out(cluster: Cluster, replacements: list[ladder.Replacement], actor: str) -> None:
    for replacement in replacements:
        ladder.carry_out(cluster, replacement, actor)


def review_deadlines(cluster: Cluster, job: Job) -> None:
    """A person set the deadline, so brakes do not stop it. Work with nowhere to go is requeued."""
    notice, now, near = job.notice, cluster.now.unix, _near_deadlines(cluster, job)
    if not near:
        return
    if unreachable.cut_off(cluster, job):
        unreachable.look_again(cluster, job)
        return
    deadline, actor = min(near.values())
    is_due = cluster.work.jobs.has_elapsed(job.id, deadline - now)
    if notice and notice.is_time_limit and job.ends_by <= now:
        if is_due:
            job.notice = replace(notice, until=now)
            cluster.save(job)
    elif is_due or (notice and stop_warnings.is_over(cluster, job, notice)):
        if not pods.may_evict(cluster, job, job.ranks.index(next(iter(near)))):
            return
        if not job.leaves_for:
            leave_plan(cluster, job)
        carry_out(cluster, _plan_eviction(cluster, near, actor), actor)
    elif not (notice and near.keys() <= {job.ranks[rank] for rank in notice.ranks}):
        replacement = _plan_eviction(cluster, near, actor)[0]
        ranks = stop_warnings.ranks_to_warn(cluster, replacement)
        if set(ranks).difference(notice.ranks if notice else ()):
            _warn(cluster, replacement, ranks, deadline)


def _near_deadlines(cluster: Cluster, job: Job) -> dict[str, tuple[float, str]]:
    """By member, the first deadline for which it is time to warn, and whose that is."""
    near: dict[str, tuple[float, str]] = {}
    for name in job.ranks:
        for owner, hold in cluster.nodes[name].owned_holds:
            if (deadline := hold.deadline) is None or job.overrides(name, owner, hold):
                continue
            if job.replica and is_person(owner):
                # Its service moves it. A facility's alarm cannot wait for that.
                continue
            lead = min(cluster.policy.warning_seconds, _WARNING_SHARE * (deadline - hold.since))
            remaining = deadline - lead - cluster.now.unix
            is_noticed = job.notice and deadline <= job.notice.until
            if is_noticed or cluster.work.jobs.has_elapsed(job.id, remaining):
                near[name] = min((deadline, owner), near.get(name, (deadline, owner)))
    return near


def due_at_checkpoint(
    cluster: Cluster, job: Job
) -> tuple[list[ladder.Replacement], str, float] | None:
    """The evictions that wait for a checkpoint, who asked for them, and when."""
    holds = [
        (name, owner, hold)
        for name in job.ranks
        for owner, hold in cluster.nodes[name].owned_holds
        if hold.at_checkpoint and not job.overrides(name, owner, hold)
    ]
    if not holds:
        return None
    actor = holds[0][1]
    replacements = _plan_eviction(cluster, {name: None for name, _, _ in holds}, actor)
    # A deadline would requeue it anyway, and with work lost.
    if all(replacement.is_whole for replacement in replacements) or any(
        hold.deadline for _, _, hold in holds
    ):
        return replacements, actor, max(hold.since for _, _, hold in holds)
    cluster.work.jobs.add_in(job.id, _LOOK_SECONDS)
    return None


def undrain(cluster: Cluster, command: Undrain) -> None:
    if command.reason and command.is_all:
        raise Invalid("--reason lifts one hold, and --all each of them; give one")
    nodes, owner = named_nodes(cluster, command.nodes, command.racks).values(), command.owner
    held = [node for node in nodes if _reasons(node, owner)]
    if not held and (other := next((n for n in nodes if n.holds or n.planned_holds), None)):
        planners = (planned.owner for planned in other.planned_holds)
        owners = ", ".join(dict.fromkeys([*map(owner_of, other.holds), *planners]))
        raise Refused(f"{owner} has no hold on {other.name}; it is held by {owners}")
    meant = _reasons_to_lift(command, nodes, held)
    for node in held:
        planned_drains.call_off(cluster, node, owner, meant, command.actor)
        for key, reason in _holds(node, owner).items():
            if reason in meant:
                del node.holds[key]
                message = f"{node.name} undrained: lifted the hold of {owner} ({reason})"
                cluster.log(
                    EventKind.NODE_UNDRAINED, message, actor=command.actor, nodes=[node.name]
                )
            else:
                node.holds[key] = replace(node.holds[key], is_passed_over=True)
        cluster.save(node)


def _holds(node: Node, owner: str) -> dict[str, str]:
    return {key: hold.reason for key, hold in node.holds.items() if owner_of(key) == owner}


def _reasons(node: Node, owner: str) -> list[str]:
    """Of the owner's holds, planned ones included."""
    planned = (each.hold.reason for each in node.planned_holds if each.owner == owner)
    return [*dict.fromkeys([*_holds(node, owner).values(), *planned])]


def _reasons_to_lift(
    command: Undrain, nodes: Collection[Node], held: list[Node]
) -> Collection[str]:
    """The reasons of the holds to lift."""
    names: dict[str, list[str]] = {}
    for node in held:
        for reason in _reasons(node, command.owner):
            names.setdefault(reason, []).append(node.name)
    if command.is_all or not held:
        return names.keys()
    if command.reason in names:
        return [command.reason]
    shared = [reason for reason, having in names.items() if len(having) == len(held)]
    # To repeat a rack's undrain must not lift the hold that the first one left on one node.
    is_left_over = len(held) < len(nodes) and any(
        node.holds[key].is_passed_over for node in held for key in _holds(node, command.owner)
    )
    # If all the nodes share someone else's hold, the caller probably meant that one.
    others = ({hold.reason for hold in node.holds.values()} for node in nodes)
    is_left_over |= len(held) < len(nodes) and bool(set.intersection(*others))
    if not command.reason and len(shared) == 1 and not is_left_over:
        return shared
    listed = "; ".join(
        f"{reason!r} on {first_and_more(having)}"
        for reason, having in list(names.items())[:MAX_HOLDS]
    )
    what = "it is not clear which hold you mean"
    if command.reason:
        what = f"no hold has the reason {command.reason[:80]!r}"
    raise Refused(
        f"{what}: {command.owner} has {listed}. Choose with --reason or --all. "
        "Nothing was undrained"
    )
