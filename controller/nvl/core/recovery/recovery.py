"""Recovery of a running job: has it ended, lost a node or crashed, and what is to blame?"""

from collections.abc import Mapping

from nvl.core.alerts import alerts, brakes
from nvl.core.jobs import pods, replicas, shards
from nvl.core.jobs.lifecycle import begin_generation, end_trouble, finish, restart
from nvl.core.nodes import chosen_last, inquiries, unreachable
from nvl.core.nodes.nvlink_blame import awaits_blame, stands_alone
from nvl.core.recovery import crashes, failed_starts, ladder, switch_off
from nvl.core.recovery.damage import DRAINING, Damage, assess
from nvl.core.scheduling import allocations
from nvl.core.scheduling.placement import Draft
from nvl.core.state.alert import AlertName, Severity
from nvl.core.state.cluster import Cluster
from nvl.core.state.events import EventKind
from nvl.core.state.goodput import Cause
from nvl.core.state.job import Job
from nvl.core.state.node import Node
from nvl.core.state.policy import Mode
from nvl.core.state.reasons import JobReason
from nvl.core.state.transient import Trouble
from nvl.core.state.view import ClusterView
from nvl.options.spec import Recovery

_OVER_LIMIT_SECONDS = 300


def notice_success(cluster: Cluster, job: Job) -> None:
    ends = (cluster.exit_of(job, rank) for rank in range(len(job.ranks)))
    if not (job.is_warned or job.replica) and all(end and end.status == 0 for end in ends):
        chosen_last.note_success(cluster, job.ranks)
        finish(cluster, job, JobReason.COMPLETED, "every member exited with status 0")


def review_running(cluster: Cluster, job: Job) -> None:
    damage, members = assess(cluster, job), [cluster.nodes[name] for name in job.ranks]
    suspects = [*filter(awaits_blame, members)]
    if len(suspects) == 1 and _swaps_before_blame(cluster, job, suspects[0], damage):
        return
    if not damage.causes and _changes_port(cluster, job):
        return
    if not (damage.causes or damage.crashes):
        end_trouble(cluster, job)
        return
    trouble = cluster.transient.troubles.setdefault(job.id, Trouble(cluster.now.serving))
    is_plain = any(n.failure or n.is_fenced for n in members if n.name in damage.leaving)
    if not is_plain and (suspects or _is_relocating(cluster, job, damage)):
        # In a moment it will be known whether to swap a node, move a slice, or blame nobody.
        return
    if damage.causes:
        _recover(cluster, job, trouble, damage)
    elif cleared := _cleared_members(cluster, job):
        damage.died = cleared
        if _may_recover(cluster, job, trouble, damage):
            # Every run begins afresh, even in an in-place job, so nothing that the fault may have
            # damaged runs on.
            reason = f"restarted: {ladder.describe(cluster, cleared)}"
            restart(cluster, job, JobReason.NODE_FAULT, reason, Cause.FAULTS)
    else:
        _judge_crash(cluster, job, trouble, damage)


def _swaps_before_blame(cluster: Cluster, job: Job, node: Node, damage: Damage) -> bool:
    """It needs a reset whoever is to blame. Anything but a swap depends on the blame, and waits."""
    fault, end = stands_alone(cluster, node), cluster.exit_of(job, job.ranks.index(node.name))
    if not fault or (end and end.status == 0):
        return False
    if damage.causes.keys() - {node.name} or unreachable.cut_off(cluster, job):
        return False
    replacement = _plan(cluster, job, {node.name: f"had an NVLink fault ({fault})"}, {})
    if replacement.unswappable:
        return False
    brakes.charge(cluster, [node])
    if brakes.why_stopped(cluster):
        return False
    ladder.carry_out(cluster, replacement)
    return True


def _changes_port(cluster: Cluster, job: Job) -> bool:
    taken = cluster.contacts[job.ranks[0]].port_taken
    if taken is None or taken[:2] != (job.id, job.generation):
        return False
    is_recovery = job.history[-1].is_recovery
    port = f"{job.master_port} or {job.service_port}" if job.replica else job.master_port
    reason = f"given another port: {port} was in use on {job.ranks[0]}"
    code = JobReason.PORT_IN_USE
    begin_generation(cluster, job, job.slices, code, reason, is_recovery=is_recovery, port=taken[2])
    cluster.log(EventKind.JOB_RESTARTED, f"{job.name} {reason}", job=job)
    return True


def _is_relocating(cluster: Cluster, job: Job, damage: Damage) -> bool:
    """When a rack's partitions change, its nodes tell of their new domain one by one."""
    latest = max(cluster.contacts[name].relocated_at for name in job.ranks)
    remaining = latest + cluster.policy.fabric_persist_seconds - cluster.now.serving
    is_hurt = damage.crashes or damage.died
    return not (is_hurt or cluster.work.jobs.has_elapsed(job.id, remaining))


def _cleared_members(cluster: ClusterView, job: Job) -> dict[str, str]:
    """Clearing a node does not undo what its fault may have done to the run that it had."""
    return {
        name: "had a fatal fault before its job crashed"
        for name, launch in zip(job.ranks, job.launches, strict=True)
        if cluster.nodes[name].cleared_under == (job.id, launch)
    }


def _recover(cluster: Cluster, job: Job, trouble: Trouble, damage: Damage) -> None:
    leaving, died = damage.leaving | damage.quiet, damage.died
    for name in leaving:
        node, contact = cluster.nodes[name], cluster.contacts[name]
        is_lost = not cluster.is_heard(name) or (contact.outside and contact.outside.is_lost)
        if node.silent:
            brakes.charge_lost(cluster, node)
        elif is_lost and not (node.failure or node.is_fenced):
            brakes.charge(cluster, [node])
    if _awaits_power_off(cluster, job, damage) or not _may_recover(cluster, job, trouble, damage):
        return
    if not leaving:
        reason = f"restarted: {ladder.describe(cluster, died)}, and is ready again"
        restart(cluster, job, JobReason.NODE_BACK, reason, Cause.FAULTS, is_recovery=True)
        return
    usable = shards.could_stay(cluster, job, [name for name in leaving if name not in died])
    replacement = _plan(cluster, job, leaving, usable)
    if not died and all(pods.is_only_closed(cluster, job, name) for name in leaving):
        replacement.cause = Cause.DRAINS
    if not (replacement.is_whole or damage.leaving or died):
        why = f"while nothing could take over: {ladder.describe(cluster, leaving)}"
        _withhold(cluster, job, trouble, leaving, why)
        unreachable.look_again(cluster, job)
    elif not _worth_waiting(cluster, replacement, trouble):
        ladder.carry_out(cluster, replacement)


def _awaits_power_off(cluster: Cluster, job: Job, damage: Damage) -> bool:
    leaving = damage.leaving | damage.quiet

    def can_go_on() -> bool:
        return _plan(cluster, job, leaving, {}).is_whole

    is_broken = bool(damage.leaving or damage.died)
    return switch_off.is_awaited(cluster, job, leaving.keys(), can_go_on, is_broken=is_broken)


def _plan(
    cluster: ClusterView, job: Job, leaving: dict[str, str], usable: Mapping[str, tuple[int, ...]]
) -> ladder.Replacement:
    """Members that must start again anyway leave nodes that take no new work, if they can."""
    names = job.ranks if job.spec.recovery is Recovery.RESTART else ()
    draining = {name: why for name in names if (why := pods.why_closed(cluster, job, name))}
    if draining := draining | {n: DRAINING for n in names if cluster.nodes[n].draining_for}:
        replacement = ladder.plan_replacement(
            cluster, Draft(cluster), job, draining | leaving, usable
        )
        if replacement.is_whole:
            return replacement
    return ladder.plan_replacement(cluster, Draft(cluster), job, leaving, usable)


def _may_recover(cluster: Cluster, job: Job, trouble: Trouble, damage: Damage) -> bool:
    """If not, the reason is recorded. Brakes never stop a recovery that a person asked for."""
    causes, stopped = damage.causes, brakes.why_stopped(cluster)
    warning = switch_off.warning(cluster, job, {*damage.leaving, *damage.quiet})
    if unheard := unreachable.cut_off(cluster, job):
        unreachable.look_again(cluster, job)
        if not cluster.silent.isdisjoint(unheard):
            why = f"because {unreachable.explain(unheard)}{warning}"
            _withhold(cluster, job, trouble, causes, why)
        return False
    if not stopped or all(
        cluster.nodes[name].is_down_by_hand or pods.is_drained_off(cluster, job, name)
        for name in causes
    ):
        return True
    ends = (
        cluster.exit_of(job, rank) or node.is_off or (node.failure and node.silent)
        for rank, node in enumerate(cluster.known_nodes(job.ranks))
    )
    if cluster.policy.mode is Mode.OBSERVE and all(ends) and not (job.group or job.replica):
        for name in causes:
            cluster.work.displaced[name] = job
        crashes.end_unrecovered(cluster, job, damage.crashes, ladder.describe(cluster, causes))
    else:
        why = f"{stopped}: {ladder.describe(cluster, causes)}{warning}"
        _withhold(cluster, job, trouble, causes, why)
    return False


def _withhold(
    cluster: Cluster, job: Job, trouble: Trouble, causes: dict[str, str], why: str
) -> None:
    text = f"recovery of {job.name} is withheld {why}"
    if text != trouble.withheld:
        trouble.withheld = text
        cluster.log(EventKind.RECOVERY_WITHHELD, text, job=job, nodes=causes)
        for name in causes:
            cluster.work.nodes.add(name)
    # The alert of a failed or silent node, its rack or a halt already says that a person is needed.
    nodes = [cluster.nodes[name] for name in causes]
    is_told = any(node.failure or node.silent or node.is_fenced for node in nodes)
    if not (is_told or cluster.brakes.is_halted):
        annotations = {
            "summary": text,
            "user": job.spec.user,
            "action": "Replace the member with `nvlctl node drain --evict`, or cancel the job.",
        }
        subject = {"job": job.name}
        alerts.fire(cluster, AlertName.JOB_STALLED, subject, Severity.CRITICAL, annotations)


def _worth_waiting(cluster: Cluster, replacement: ladder.Replacement, trouble: Trouble) -> bool:
    """Moving or requeuing costs more than a short wait for an agent that is only reconnecting."""
    job, policy = replacement.job, cluster.policy
    racks = {job.slices[index].rack_id for index in replacement.unswappable}
    due = allocations.nodes_due(cluster, job) if job.allocation else cluster.returning
    returning = {cluster.nodes[name].rack_id for name in due if name not in replacement.leaving}
    broken = [job.slices[cluster.members[name].slice_index] for name in replacement.leaving]
    # A return to the slice's rack could spare a move; one anywhere could spare a requeue.
    helpful = returning & racks if replacement.is_whole else returning
    if helpful:
        deadline = trouble.since + policy.silence_seconds
    elif any(name in cluster.unheard for part in broken for name in part.spares):
        # This controller has only just started, and the slice would pass over its own spare.
        deadline = policy.reconnect_seconds
    else:
        return False
    remaining = deadline - cluster.now.serving
    return not cluster.work.jobs.has_elapsed(job.id, min(remaining, 0.25))


def _judge_crash(cluster: Cluster, job: Job, trouble: Trouble, damage: Damage) -> None:
    unanswered, first = _inquire(cluster, job, trouble), crashes.first(damage.crashes)
    if unanswered:
        why = f"did not answer within {cluster.policy.inquiry_seconds:g} s of a member's crash"
        damage.leaving = dict.fromkeys(unanswered, why)
        _recover(cluster, job, trouble, damage)
    elif unanswered is None or _awaits_limit(cluster, job, trouble):
        trouble.withheld = ""
    elif _handles_failed_start(cluster, job, trouble, damage) or crashes.restart_after_swap(
        cluster, job, first
    ):
        return
    elif first.node in job.kept_gpus and not first.exit.exceeded:
        # The fault may not have been confined after all, so the crash spends no retry.
        damage.leaving = {first.node: "crashed on the GPUs that it had left"}
        _recover(cluster, job, trouble, damage)
    else:
        trouble.withheld = ""
        crashes.blame_application(cluster, job, trouble, damage.crashes)


def _awaits_limit(cluster: Cluster, job: Job, trouble: Trouble) -> bool:
    """A member that is killed for its memory ends long after the peers that it brought down."""
    remaining = trouble.asked_at + _OVER_LIMIT_SECONDS - cluster.now.serving
    is_dying = any(cluster.contacts[name].is_over_limit for name in job.ranks)
    return is_dying and not cluster.work.jobs.has_elapsed(job.id, remaining)


def _handles_failed_start(cluster: Cluster, job: Job, trouble: Trouble, damage: Damage) -> bool:
    """A job that has run before is not failed for want of a node that can start it. It waits."""
    unstarted, stopped = (
        failed_starts.nodes_at_fault(job, damage.crashes),
        brakes.why_stopped(cluster),
    )
    if not unstarted or replicas.has_never_served(cluster, job):
        return False
    if not stopped and failed_starts.swap(cluster, job, unstarted):
        return True
    if not failed_starts.has_run(job):
        return False
    if not failed_starts.try_again(cluster, job, trouble, unstarted):
        why = f"{stopped or 'while nothing could take over'}: {ladder.describe(cluster, unstarted)}"
        _withhold(cluster, job, trouble, unstarted, why)
        unreachable.look_again(cluster, job)
    return True


def _inquire(cluster: Cluster, job: Job, trouble: Trouble) -> list[str] | None:
    """Have every member's agent read its hardware afresh, since a crash often precedes its cause.

    Returns the members that never answered, or None while it is too early to say.
    """
    policy, now = cluster.policy, cluster.now
    if not trouble.inquiry:
        remaining = trouble.since + policy.crash_settle_seconds - now.serving
        if not cluster.work.jobs.has_elapsed(job.id, remaining):
            return None
        trouble.inquiry, trouble.asked_at = inquiries.ask(cluster, job.ranks), now.serving
    unanswered = [
        name
        for rank, name in enumerate(job.ranks)
        if not inquiries.has_answered(cluster, name, trouble.inquiry)
        and not ((end := cluster.exit_of(job, rank)) and end.status == 0)
    ]
    remaining = trouble.asked_at + policy.inquiry_seconds - now.serving
    if unanswered and not cluster.work.jobs.has_elapsed(job.id, remaining):
        return None
    return unanswered
