"""One node's turn in a rollout: it is emptied, has the action, comes back and is checked.

It has an ordinary drain of the person who started the rollout, which stays if it fails.
"""

from dataclasses import replace

from nvl.core.alerts import alerts
from nvl.core.nodes import outside_scheduler, owed_checks, return_to_service
from nvl.core.recovery import drains
from nvl.core.scheduling import quotas, spares
from nvl.core.state.alert import AlertName, Severity
from nvl.core.state.checks import Occasion, Outcome
from nvl.core.state.cluster import Cluster
from nvl.core.state.events import CONTROLLER, EventKind
from nvl.core.state.inputs import Drain, Undrain
from nvl.core.state.job import JobState
from nvl.core.state.node import Health, Hold, Node, Task, TaskKind
from nvl.core.state.rollout import Rollout, Stage, Visit
from nvl.core.state.view import ClusterView
from nvl.core.state.words import in_words


def is_braked(cluster: ClusterView) -> bool:
    """A person asked for it, so `observe` mode does not stop it."""
    return bool(cluster.brakes.paused) or cluster.brakes.is_halted


def begin(cluster: Cluster, rollout: Rollout, node: Node, *, evicts: bool) -> None:
    owner = cluster.lender(node.name) or cluster.occupant(node.name)
    drains.drain(cluster, Drain((node.name,), rollout.hold_reason, rollout.actor, evicts))
    rollout.waiting.remove(node.name)
    rollout.visits[node.name] = Visit(job_id=owner.id if owner else "")
    cluster.save(rollout)


def put_back(cluster: Cluster, rollout: Rollout, name: str) -> None:
    """For a node that has not had the action yet."""
    _lift(cluster, rollout, cluster.nodes[name])
    del rollout.visits[name]
    rollout.waiting.insert(0, name)
    cluster.save(rollout)


def retry(rollout: Rollout, node: Node) -> None:
    """One that is still drained stays so, since its action may have left it half done."""
    del rollout.failed[node.name]
    if _has_hold(rollout, node):
        rollout.visits[node.name] = Visit()
    else:
        rollout.waiting.insert(0, node.name)


def can_act(node: Node) -> bool:
    """The rollout may have drained it, and it may owe its checks for an action that failed."""
    return _is_well(node) and not (node.draining_for or node.task) and len(node.holds) <= 1


def _is_well(node: Node) -> bool:
    return node.health in (Health.HEALTHY, Health.DEGRADED) and not node.is_fenced


def stop(cluster: Cluster, rollout: Rollout, why: str, actor: str = CONTROLLER) -> None:
    """Nodes whose action has begun see it through."""
    rollout.stopped = why
    cluster.save(rollout)
    cluster.log(
        EventKind.ROLLOUT_STOPPED, f"rollout {rollout.number} has stopped: {why}", actor=actor
    )
    for name in [n for n, visit in rollout.visits.items() if visit.stage is Stage.EMPTYING]:
        put_back(cluster, rollout, name)


def _has_hold(rollout: Rollout, node: Node) -> bool:
    return any(
        (owner, hold.reason) == (rollout.actor, rollout.hold_reason)
        for owner, hold in node.owned_holds
    )


def _lift(cluster: Cluster, rollout: Rollout, node: Node) -> None:
    if _has_hold(rollout, node):
        undrain = Undrain((node.name,), rollout.actor, CONTROLLER, reason=rollout.hold_reason)
        drains.undrain(cluster, undrain)


def review(cluster: Cluster, rollout: Rollout, name: str) -> None:
    visit, node = rollout.visits[name], cluster.nodes.get(name)
    if node is None:
        del rollout.visits[name]
        rollout.skipped[name] = "was removed"
        cluster.save(rollout)
    elif visit.stage is Stage.EMPTYING:
        _review_emptying(cluster, rollout, node, visit)
    elif problem := visit.problem or _problem(cluster, rollout, node, visit):
        _fail(cluster, rollout, node, problem)
    elif visit.stage is Stage.RETURNING and _is_back(cluster, node):
        visit.stage = Stage.CHECKING
        cluster.save(rollout)
        _lift(cluster, rollout, node)
    elif visit.stage is Stage.CHECKING and not node.is_unproven:
        _end(cluster, rollout, node, visit)


def _review_emptying(cluster: Cluster, rollout: Rollout, node: Node, visit: Visit) -> None:
    contact = cluster.contacts[node.name]
    if not _has_hold(rollout, node):
        stop(cluster, rollout, f"someone undrained {node.name}")
    elif not can_act(node):
        put_back(cluster, rollout, node.name)
    elif contact.connected and not (why_not_empty(cluster, node) or is_braked(cluster)):
        if rollout.action not in contact.actions:
            _fail(cluster, rollout, node, f"has no action {rollout.action} in its agent's config")
            return
        now = cluster.now.unix
        deadline = now + rollout.timeout_seconds
        # Its agent runs each id once, whatever becomes of the store.
        node.task = Task(int(now * 1e6), TaskKind.MAINTENANCE, deadline, rollout.action)
        # These keep work off it from now on, even if its drain is lifted.
        node.owes_burn_in = True
        owed_checks.owe(cluster, node, Occasion.REPAIR)
        cluster.save(node)
        visit.stage, visit.began_at, visit.reboots = (
            Stage.ACTING,
            now,
            contact.actions[rollout.action],
        )
        cluster.save(rollout)
        message = f"{node.name} is running the action {rollout.action}"
        cluster.log(EventKind.ROLLOUT_ADVANCED, message, nodes=[node.name])


def why_not_empty(cluster: ClusterView, node: Node) -> str:
    contact = cluster.contacts[node.name]
    if (job := cluster.occupant(node.name)) or contact.live_jobs:
        return f"waits for {job.name if job else 'a job'} to leave"
    if contact.gpus_in_use or contact.is_checking or node.name in cluster.testing:
        return "waits for other processes to leave its GPUs"
    if (scheduler := cluster.scheduler_of(node)) and not outside_scheduler.has_emptied(
        cluster, node
    ):
        return f"waits for {scheduler.title} to drain and empty it"
    return ""


def _is_back(cluster: ClusterView, node: Node) -> bool:
    return _is_well(node) and cluster.is_heard(node.name)


def _problem(cluster: Cluster, rollout: Rollout, node: Node, visit: Visit) -> str:
    """An action is never cut short for a fault, since it may be flashing firmware."""
    if visit.stage is Stage.ACTING:
        return "" if node.task else "lost its action, when the store went back in time"
    if node.failure:
        return f"failed: {node.failure.cause.finding}"
    if node.draining_for:
        return f"takes no new work: {node.draining_for}"
    if visit.stage is Stage.CHECKING:
        for check, result in node.checks.items():
            if result.at > visit.began_at and result.outcome is not Outcome.PASSED:
                return f"did not pass the check {check}: {result.detail or result.outcome}"
        return "fell silent during its checks" if node.silent else ""
    is_late = cluster.now.unix >= visit.began_at + rollout.timeout_seconds
    if is_late and not (_is_back(cluster, node) or node.name in cluster.unheard):
        why = f" ({node.not_ready})" if node.not_ready else ""
        return f"was not ready {in_words(rollout.timeout_seconds)} after its action began{why}"
    return ""


def _fail(cluster: Cluster, rollout: Rollout, node: Node, problem: str) -> None:
    del rollout.visits[node.name]
    rollout.failed[node.name] = problem
    cluster.save(rollout)
    if not _has_hold(rollout, node):
        node.put_hold(rollout.actor, Hold(rollout.hold_reason, cluster.now.unix))
    return_to_service.drop_task(cluster, node)
    cluster.save(node)
    cluster.log(
        EventKind.ROLLOUT_ADVANCED, f"{node.name} {problem}, and stays drained", nodes=[node.name]
    )
    if not rollout.stopped:
        stop(cluster, rollout, f"{node.name} {problem}")
    notes = {
        "summary": f"the rollout of {rollout.action} has stopped: {node.name} {problem}",
        "impact": "That node stays drained, and no other will have the action.",
        "action": "See `nvlctl maintenance show`. `nvlctl maintenance resume` goes on without it, "
        "and `--retry` tries it again.",
    }
    alerts.fire(cluster, AlertName.ROLLOUT_STOPPED, {}, Severity.WARNING, notes)


def _end(cluster: Cluster, rollout: Rollout, node: Node, visit: Visit) -> None:
    del rollout.visits[node.name]
    rollout.done.append(node.name)
    cluster.save(rollout)
    owed = ", ".join(check.name for check in owed_checks.due(cluster, node))
    later = f", and will have {owed} when enough of its rack is idle" * bool(owed)
    message = f"{node.name} has had the action {rollout.action}{later}"
    cluster.log(EventKind.ROLLOUT_ADVANCED, message, nodes=[node.name])
    _give_back(cluster, node, visit.job_id)


def _give_back(cluster: Cluster, node: Node, job_id: str) -> None:
    """A waiting job would otherwise take it, and the rollout would cost its job every spare."""
    job = cluster.jobs.get(job_id)
    if job is None or job.state is not JobState.RUNNING or job.allocation or job.leaves_for:
        return
    is_idle = cluster.is_schedulable(node) and cluster.seat(node.name) is None
    if not is_idle or quotas.room_for_spares(cluster, job.spec.user) <= 0:
        return
    if (reserved_for := cluster.reserved.get(node.name)) and reserved_for.is_promised:
        return
    for index, part in job.slices.items():
        if len(part.spares) < job.spares_wanted and spares.belongs(cluster, job, node.name, part):
            cluster.set_slices(
                job, job.slices | {index: replace(part, spares=(*part.spares, node.name))}
            )
            message = f"{job.name} gained the spare {node.name}"
            cluster.log(EventKind.SPARE_ADDED, message, job=job, nodes=[node.name])
            return
