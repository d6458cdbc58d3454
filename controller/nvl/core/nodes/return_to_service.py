"""A failed node's return to service: a reboot, reset or power cycle, probation, and a burn-in."""

import math

from nvl.core.alerts import brakes
from nvl.core.nodes import failure_history, health, outside_scheduler, owed_checks, power
from nvl.core.state.checks import BURN_IN, CheckResult, Occasion, Outcome
from nvl.core.state.cluster import Cluster
from nvl.core.state.events import EventKind
from nvl.core.state.findings import Finding, Remedy, Verdict
from nvl.core.state.inputs import PowerOrderFailed, TaskEnd
from nvl.core.state.node import Failure, Node, Task, TaskKind
from nvl.core.state.rollout import Stage
from nvl.core.state.view import ClusterView
from nvl.core.state.words import in_words

# The agent ends a command at its deadline. The controller waits this much longer to hear of it.
_REPORT_SECONDS = 30


def review(cluster: Cluster, node: Node) -> None:
    cluster.transient.awaiting_repair.pop(node.name, None)
    if node.task and node.task.kind is TaskKind.POWER_CYCLE and not node.silent:
        drop_task(cluster, node)
    if node.task and node.name in cluster.unheard:
        # It may have ended in good time, while no controller was there to hear of it.
        return
    if node.task:
        remaining = node.task.deadline + _REPORT_SECONDS - cluster.now.unix
        if not cluster.work.nodes.has_elapsed(node.name, remaining):
            return
        end_task(cluster, node, TaskEnd(node.task.id, "had not done its work by its deadline"))
    failure = node.failure
    if failure is None:
        if node.owes_burn_in:
            _serve_burn_in(cluster, node)
        return
    is_barred = failure_history.barred_for(cluster, node) is not None
    is_unwell = node.awaits_reset or node.not_ready or node.silent or node.first(Verdict.FATAL)
    clean = not (is_barred or is_unwell)
    if clean != (failure.clean_since is not None):
        failure.clean_since = cluster.now.unix if clean else None
        cluster.save(node)
    if clean:
        _serve_probation(cluster, node, failure)
    elif not (is_barred or node.is_fenced):
        _mend(cluster, node, failure)


def _mend(cluster: Cluster, node: Node, failure: Failure) -> None:
    seconds = cluster.policy.power_cycle_seconds
    contact = cluster.contacts[node.name]
    # Until this controller has heard the node, its failure may be a stale store's.
    is_known = contact.first_connected_at < math.inf
    if seconds is not None and is_known and node.silent and power.is_on(cluster, node.name):
        remaining = contact.heard_at + seconds - cluster.now.serving
        # One that has been off may be in a technician's hands.
        is_due = not node.marked_down and cluster.work.nodes.has_elapsed(node.name, remaining)
        if is_due and _take_turn(cluster, node, TaskKind.POWER_CYCLE):
            return
    if node.awaits_reset and failure.cause.finding.remedy:
        _take_turn(cluster, node, TaskKind.REMEDIATION)


def _serve_probation(cluster: Cluster, node: Node, failure: Failure) -> None:
    # The agent's next report brings the node back here.
    if failure.clean_since is None or not cluster.contacts[node.name].connected:
        return
    seconds = cluster.policy.probation_seconds
    remaining = failure.clean_since + seconds - cluster.now.unix
    if not cluster.work.nodes.has_elapsed(node.name, remaining):
        return
    if not _take_turn(cluster, node, TaskKind.BURN_IN):
        how, cause = "rebooted", failure.cause.finding
        if failure.boot_id == node.boot_id:
            how = "was reset" if cause.pci or cause.remedy else "was mended"
        node.failure = None
        owed_checks.owe(cluster, node, Occasion.REPAIR)
        why = f"it {how} and showed no fault for {in_words(seconds)}"
        once = " once it has had its checks" * node.awaits_checks
        message = f"{node.name} is back in service{once}: {why}"
        health.note(cluster, node, EventKind.NODE_RETURNED, message)


def _serve_burn_in(cluster: Cluster, node: Node) -> None:
    """For a node that a person has cleared."""
    is_read = cluster.contacts[node.name].connected and not (node.not_ready or node.silent)
    if is_read and not node.fatal_findings and not _take_turn(cluster, node, TaskKind.BURN_IN):
        node.owes_burn_in = False
        cluster.save(node)


def _take_turn(cluster: Cluster, node: Node, kind: TaskKind) -> bool:
    """Start the command, or queue for it. Returns False if there is none left to run."""
    is_cycle, failure = kind is TaskKind.POWER_CYCLE, node.failure
    is_known = is_cycle or kind in cluster.contacts[node.name].tasks
    if not is_known or (failure and kind in failure.tried):
        return False
    if why_not_now(cluster, node, kind):
        cluster.transient.awaiting_repair[node.name] = kind
        return True
    policy = cluster.policy
    seconds = policy.burn_in_seconds if kind is TaskKind.BURN_IN else policy.remediation_seconds
    cluster.counters.task += 1
    node.task = Task(cluster.counters.task, kind, cluster.now.unix + seconds)
    what = f"is running its {kind} command"
    if is_cycle and failure:
        failure.tried.append(kind)
        power.order(cluster, node.name, is_cycle=True)
        what = "does not answer, and is being power-cycled"
    health.note(cluster, node, EventKind.REPAIR_STARTED, f"{node.name} {what}")
    return True


def why_not_now(cluster: ClusterView, node: Node, kind: TaskKind) -> str:
    """Why a command that is due does not start."""
    contact, is_cycle = cluster.contacts[node.name], kind is TaskKind.POWER_CYCLE
    if node.holds:
        return "waits for its holds to be lifted"
    if kind is not TaskKind.BURN_IN and (stopped := brakes.why_stopped(cluster)):
        return f"is withheld {stopped}"
    if not (contact.connected or is_cycle):
        return "waits for its agent"
    is_in_use = contact.gpus_in_use or contact.is_checking or node.name in cluster.testing
    # What a silent node last said that it was running is what a power cycle is meant to end.
    if cluster.running_rank(node.name) or ((contact.live_jobs or is_in_use) and not is_cycle):
        return "waits for the node to be empty"
    if (scheduler := cluster.scheduler_of(node)) and not outside_scheduler.has_emptied(
        cluster, node
    ):
        return f"waits for {scheduler.title} to drain and empty the node"
    if len(cluster.repairing) >= cluster.policy.repairs_at_once:
        return "waits for other nodes' commands to end"
    return ""


def drop_task(cluster: Cluster, node: Node) -> None:
    if node.task:
        node.task = None
        cluster.save(node)


def end_task(cluster: Cluster, node: Node, end: TaskEnd) -> None:
    task, failure = node.task, node.failure
    if task is None or task.id != end.id:
        return
    if task.kind is TaskKind.MAINTENANCE:
        _end_action(cluster, node, end.problem, end.last_lines, has_rebooted=False)
        return
    is_remediation = task.kind is TaskKind.REMEDIATION
    remedy = failure.cause.finding.remedy if failure else Remedy.NONE
    if is_remediation and not end.problem and remedy is Remedy.REBOOT:
        # A reboot command returns before the node goes down. Until then it counts as running.
        return
    drop_task(cluster, node)
    what = f"its {task.kind} command {end.problem or 'succeeded'}"
    if task.kind is TaskKind.POWER_CYCLE:
        health.note(cluster, node, EventKind.REPAIR_ENDED, f"{node.name}: {what}")
        return
    node.owes_burn_in = False
    if not is_remediation:
        outcome = Outcome.FAILED if end.problem else Outcome.PASSED
        owed_checks.record(
            node, BURN_IN, CheckResult(cluster.now.unix, outcome, detail=end.problem)
        )
    health.note(cluster, node, EventKind.REPAIR_ENDED, f"{node.name}: {what}", end.last_lines)
    if failure and is_remediation and not end.problem:
        node.logged, failure.was_reset = [], True
    elif end.problem and not is_remediation:
        action = "Read the command's output, repair the node and reboot it."
        finding = Finding("burn_in_failed", Verdict.FATAL, what, "", end.last_lines, action)
        health.fail(cluster, node, finding, node.boot_id)
    # A burn-in that provoked a fault has made a new failure, which is owed one of its own.
    if failure and (is_remediation or not node.awaits_reset):
        failure.tried.append(task.kind)


def _end_action(
    cluster: Cluster, node: Node, problem: str, last_lines: str = "", *, has_rebooted: bool
) -> None:
    rollout = cluster.rollout
    visit = rollout.visits.get(node.name) if rollout else None
    if visit and visit.reboots and not (problem or has_rebooted):
        # A reboot command returns before the node goes down.
        return
    drop_task(cluster, node)
    if rollout and visit:
        if has_rebooted and not visit.reboots:
            problem = "was cut short by a reboot"
        visit.stage, visit.problem = Stage.RETURNING, problem and f"had an action that {problem}"
        cluster.save(rollout)
        if problem:
            message = f"{node.name}: its action {problem}"
            health.note(cluster, node, EventKind.REPAIR_ENDED, message, last_lines)


def take_failed_order(cluster: Cluster, failed: PowerOrderFailed) -> None:
    if (order := cluster.power_orders.get(failed.node)) is None:
        return
    node, order.has_failed = cluster.nodes[failed.node], True
    if not order.is_cycle:
        message = f"{node.name} could not be switched off: {failed.cause}"
        health.note(cluster, node, EventKind.POWER_OFF_FAILED, message)
    elif node.task:
        end_task(cluster, node, TaskEnd(node.task.id, f"failed: {failed.cause}"))


def take_reboot(cluster: Cluster, node: Node) -> None:
    """Call while the node still has its old boot id."""
    if node.task and node.task.kind is TaskKind.BURN_IN:
        end_task(cluster, node, TaskEnd(node.task.id, "was cut short by a reboot"))
    if node.task and node.task.kind is TaskKind.MAINTENANCE:
        _end_action(cluster, node, "", has_rebooted=True)
    drop_task(cluster, node)
    if node.failure:
        node.failure.clean_since = None


def take_reset(cluster: Cluster, node: Node, pci: str) -> None:
    """What a GPU logged before its reset no longer holds."""
    node.logged = [
        noted
        for noted in node.logged
        # The driver sometimes asks for a reset without saying of which GPU.
        if noted.finding.pci != pci and (noted.finding.pci or noted.finding.remedy != Remedy.RESET)
    ]
    if node.failure and node.awaits_reset and not node.first(Verdict.FATAL):
        node.failure.was_reset = True
    health.note(cluster, node, EventKind.GPU_RESET, f"{node.name}: the GPU at {pci} was reset")
