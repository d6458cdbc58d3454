"""What the end of a run does to its nodes: it clears them, suspects them or fails them."""

from nvl.core.alerts import alerts, brakes
from nvl.core.checks import judging
from nvl.core.checks.judging import Judgement
from nvl.core.nodes import chosen_last, health, owed_checks
from nvl.core.state.alert import AlertName, Severity
from nvl.core.state.checks import COMMAND, CheckResult, CheckRun, Ending, Outcome, Trial
from nvl.core.state.cluster import Cluster
from nvl.core.state.events import CONTROLLER, EventKind
from nvl.core.state.findings import Finding, Verdict
from nvl.core.state.node import Node
from nvl.core.state.words import counted

_PAST_VALUES = 8


def mark_trials(run: CheckRun, found: Judgement) -> None:
    for trial in run.trials:
        trial.flaw = found.flaws.get(trial.id, trial.cause or "ran on a node that was removed")


def conclude(cluster: Cluster, run: CheckRun, found: Judgement) -> None:
    mark_trials(run, found)
    broken, by_node = judging.why_broken(cluster, run, found), dict[str, list[Trial]]()
    for trial in run.trials:
        for name in trial.nodes:
            by_node.setdefault(name, []).append(trial)
    run.is_broken, run.lacks_peers = bool(broken), found.lacks_peers
    shared = _shared_fault(run, found) or found.split
    run.problem = f"the check is broken: {broken}" if broken else shared
    if not broken:
        bad = (name for name in run.nodes if name in found.bad)
        run.suspects = {name: _evidence(name, found.bad[name]) for name in bad}
    judged = {*found.good, *found.bad}
    for node in cluster.known_nodes(run.nodes):
        name, trials = node.name, by_node.get(node.name, [])
        # A node that was taken away, or whose partner was, still owes the check.
        is_put_off = name in run.untested or any(t.ending is Ending.INTERRUPTED for t in trials)
        if name in judged:
            run.untested.pop(name, None)
        elif not broken:
            run.untested.setdefault(name, _why_unjudged(trials))
        # A user's own command is no evidence against a node.
        if run.is_by_operator and not node.failure and (name in judged or not is_put_off):
            _apply(cluster, run, node, trials, found)
    _tell(cluster, run, found)


def _evidence(name: str, trials: list[Trial]) -> str:
    pairs = [trial.nodes for trial in trials if len(trial.nodes) == 2]
    partners = " and ".join(other for pair in pairs for other in pair if other != name)
    beside = f", beside {partners}, which passed with others" if partners else ""
    return f"it {trials[-1].flaw}{beside}"


def _shared_fault(run: CheckRun, found: Judgement) -> str:
    trial = next((trial for trial in found.unexplained if len(trial.nodes) > 1), None)
    if trial is None:
        return ""
    who = " with ".join(trial.nodes) if len(trial.nodes) == 2 else f"the rack of {trial.nodes[0]}"
    return f"on {who} it {trial.flaw}, though each of those nodes passed in another pair"


def _why_unjudged(trials: list[Trial]) -> str:
    if not trials:
        return "had no partner"
    last = trials[-1]
    return (
        "had no proved partner" if last.is_conclusive else f"has no result: the check {last.cause}"
    )


def _apply(
    cluster: Cluster, run: CheckRun, node: Node, trials: list[Trial], found: Judgement
) -> None:
    was_owed = run.check.name in node.owed_checks
    owed_checks.record(node, run.check.name, result := _result(cluster, run, node, trials, found))
    cluster.save_bookkeeping(node)
    failures = [trial for trial in trials if found.flaws.get(trial.id)]
    is_in_doubt = result.outcome is Outcome.UNKNOWN and bool(failures) and not run.is_broken
    if result.outcome is Outcome.FAILED or (is_in_doubt and was_owed):
        _blame(cluster, run, node, failures, found)
    elif (
        result.outcome is Outcome.PASSED
        and node.suspicion
        and not (found.lacks_peers or found.split)
    ):
        latest = (
            each.outcome
            for name, each in node.checks.items()
            if name != COMMAND and each.at >= node.suspicion.at
        )
        if not owed_checks.due(cluster, node) and Outcome.FAILED not in latest:
            chosen_last.end_suspicion(cluster, node)


def _result(
    cluster: Cluster, run: CheckRun, node: Node, trials: list[Trial], found: Judgement
) -> CheckResult:
    check, now = run.check, cluster.now.unix
    # A rack's value is its result, and not those of the pairs that searched it.
    size = len(trials[0].nodes) if trials else 0
    values = [t.value for t in trials if len(t.nodes) == size and t.value is not None]
    value, signature = max(values, default=None), check.signature(size)
    old = node.checks.get(check.name)
    past, usual = (old.past, old.usual) if old and old.signature == signature else ((), None)
    if run.is_broken:
        # If every node has changed alike, that is the new normal.
        return CheckResult(now, Outcome.UNKNOWN, value, check.unit, run.problem)
    if node.name not in found.good:
        outcome = Outcome.FAILED if node.name in run.suspects else Outcome.UNKNOWN
        detail = run.suspects.get(node.name) or f"it {run.untested[node.name]}"
        return CheckResult(now, outcome, value, check.unit, detail, past, signature, usual)
    if passes := [trial for trial in trials if len(trial.nodes) == size and not trial.flaw]:
        then, usual = usual, found.usual[passes[-1].id]
        past = () if judging.have_peers_slowed(run, then, usual) else past
        past = (*past, value)[-_PAST_VALUES:] if value is not None and check.is_sites else ()
    return CheckResult(now, Outcome.PASSED, value, check.unit, "", past, signature, usual)


def _blame(
    cluster: Cluster, run: CheckRun, node: Node, failures: list[Trial], found: Judgement
) -> None:
    """To fail a node takes two failures of the site's check, while it passed on another node."""
    check, has_hung = run.check, any(trial.ending is Ending.HUNG for trial in failures)
    is_repeated = node.name in run.suspects and len(failures) > 1 and not has_hung
    is_sure = check.is_sites and is_repeated and found.good and found.is_steady
    which = f"the check {check.name}" if check.is_sites else f"a check by {run.actor}"
    what = f"it failed {which}"
    if is_sure and (node.awaits_checks or not brakes.why_stopped(cluster)):
        last = found.bad[node.name][-1]
        evidence = "\n".join(filter(None, [run.suspects[node.name], last.last_lines]))
        action = f"Repair the node, and then reboot it or run `nvlctl node clear {node.name}`."
        finding = Finding("check_failed", Verdict.FATAL, what, "", evidence, action)
        health.fail(cluster, node, finding, node.boot_id)
        run.suspects[node.name] += ". It is now out of service"
        return
    if check.name in cluster.policy.checks and not has_hung:
        # Another time it may have peers, or the brakes may be off.
        owed_checks.owe_again(node, check.name)
    chosen_last.suspect(cluster, node, what, tests=not check.is_sites)


def _tell(cluster: Cluster, run: CheckRun, found: Judgement) -> None:
    """A run of the controller's in which all went well leaves no event, since there are many."""
    check, subject = run.check, {"check": run.check.name}
    if run.actor or run.problem or run.suspects:
        tally = f"{counted(len(found.good), 'node')} passed, and {len(run.suspects):,} did not"
        parts = filter(None, ["" if run.is_broken else tally, run.problem])
        message = f"the check {check.name} has ended: {'; '.join(parts)}"
        nodes = run.suspects or run.testing
        cluster.log(EventKind.CHECK_ENDED, message, actor=run.actor or CONTROLLER, nodes=nodes)
    if run.is_broken and check.name in cluster.policy.checks:
        notes = {
            "summary": f"{check.name}: {run.problem}",
            "evidence": next((trial.last_lines for trial in run.trials if trial.last_lines), ""),
            "impact": "It has failed no node, and proves none.",
            "action": f"Mend it, and try it with `nvlctl check run NODES --check {check.name}`.",
        }
        alerts.fire(cluster, AlertName.CHECK_BROKEN, subject, Severity.WARNING, notes)
    elif found.good:
        alerts.resolve(cluster, AlertName.CHECK_BROKEN, subject)
