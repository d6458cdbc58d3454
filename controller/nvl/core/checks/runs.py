"""A run of a check, from its start through its rounds of trials."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from nvl.core.checks import availability, judging, output, rounds, verdicts
from nvl.core.jobs.lifecycle import next_port
from nvl.core.scheduling import quotas
from nvl.core.state.checks import Check, CheckRun, CheckScope, Ending, Trial
from nvl.core.state.cluster import Cluster
from nvl.core.state.events import EventKind
from nvl.core.state.inputs import Invalid, NotFound, Refused, StartCheck, StopCheck
from nvl.core.state.node import Node, natural
from nvl.core.state.policy import MAX_CHECKED_NODES, MAX_FINISHED_CHECK_RUNS
from nvl.core.state.view import ClusterView
from nvl.core.state.words import counted

#: An agent ends a command at its deadline. It may have had to wait for the node to empty first.
_REPORT_SECONDS = 90
#: How long a run waits for an outside scheduler to drain its nodes.
_DRAIN_SECONDS = 30


def start(cluster: Cluster, command: StartCheck) -> None:
    """A person's run. It displaces the controller's runs, and an operator's displaces a user's."""
    if command.run_id in cluster.check_runs:
        return
    check, nodes = command.check, [*map(cluster.node, dict.fromkeys(command.nodes))]
    if not 0 < len(nodes) <= MAX_CHECKED_NODES:
        raise Invalid(f"a check runs on 1 to {MAX_CHECKED_NODES:,} nodes at a time")
    if check.scope is CheckScope.PAIR and len(nodes) < 2:
        raise Invalid("a check of pairs needs at least 2 nodes; name a good one too")
    untested = {node.name: why for node in nodes if (why := _why_refused(cluster, node, command))}
    if len(untested) == len(nodes):
        name, why = next(iter(untested.items()))
        raise Refused(f"none of these nodes can be checked now: {name} {why}")
    if not check.is_sites:
        held = sum(run.actor == command.actor for run in cluster.testing.values())
        quotas.check_room(cluster, command.actor, held + len(nodes) - len(untested))
    for node in nodes:
        if node.name not in untested and (other := cluster.testing.get(node.name)):
            _drop(cluster, other, {node.name: f"was taken for a check by {command.actor}"})
    run = begin(cluster, command.run_id, check, nodes, command, untested)
    message = f"the check {check.name} began on {counted(len(run.testing), 'node')}"
    cluster.log(EventKind.CHECK_STARTED, message, actor=command.actor, nodes=run.testing)


def _why_refused(cluster: ClusterView, node: Node, command: StartCheck) -> str:
    other = cluster.testing.get(node.name)
    if other and other.actor and other.is_by_operator >= command.is_by_operator:
        return f"is being checked by {other.actor}"
    if not command.is_by_operator and (node.is_unproven or node.is_outside):
        return "is not in service for nvlctl's jobs"
    if availability.is_being_drained(cluster, node):
        return ""
    return availability.why_not(cluster, node, command.check, may_be_drained=command.is_by_operator)


def begin(
    cluster: Cluster,
    run_id: str,
    check: Check,
    nodes: Iterable[Node],
    command: StartCheck | None = None,
    untested: Mapping[str, str] | None = None,
) -> CheckRun:
    in_order = sorted(
        nodes, key=lambda n: (natural(cluster.rack_name(n.rack_id or "")), n.position)
    )
    run = CheckRun(run_id, check, [node.name for node in in_order], cluster.now.unix)
    if command:
        run.actor, run.is_by_operator = command.actor, command.is_by_operator
    run.untested.update(untested or {})
    cluster.save(run)
    return run


def stop(cluster: Cluster, command: StopCheck) -> None:
    """It judges no node."""
    run = find(cluster, command.run_id)
    if run.finished_at is None:
        _abandon(cluster, run, f"was left when {command.actor} stopped it")


def _abandon(cluster: Cluster, run: CheckRun, why: str) -> None:
    _drop(cluster, run, dict.fromkeys(run.testing, why))
    verdicts.mark_trials(run, judging.judge(cluster, run))
    _finish(cluster, run)


def find(cluster: ClusterView, run_id: str) -> CheckRun:
    if run_id not in cluster.check_runs:
        raise NotFound(f"no run of a check has the id {run_id[:80]!r}")
    return cluster.check_runs[run_id]


def review(cluster: Cluster, run: CheckRun) -> None:
    if not run.actor and cluster.policy.checks.get(run.check.name) != run.check:
        _abandon(cluster, run, "was left when the check was changed")
        return
    if not cluster.unheard.isdisjoint(run.testing):
        # Its trials may have gone on while no controller was there.
        cluster.work.check_runs.add_in(run.id, 1)
        return
    nodes = () if run.trials else cluster.known_nodes(run.testing)
    if any(availability.is_being_drained(cluster, node) for node in nodes):
        remaining = run.started_at + _DRAIN_SECONDS - cluster.now.unix
        if not cluster.work.check_runs.has_elapsed(run.id, remaining):
            return
    running = [trial for trial in run.trials if trial.ending is None]
    if [trial for trial in running if _follow(cluster, run, trial)]:
        cluster.save(run)
    if lost := {name: why for name in run.testing if (why := _why_lost(cluster, run, name))}:
        _drop(cluster, run, lost)
    if any(trial.ending is None for trial in running):
        return
    output.require_values(run.trials)
    found = judging.judge(cluster, run)
    if groups := rounds.next_round(cluster, run, found):
        _begin_round(cluster, run, groups)
    else:
        verdicts.conclude(cluster, run, found)
        _finish(cluster, run)


def _why_lost(cluster: ClusterView, run: CheckRun, name: str) -> str:
    if (node := cluster.nodes.get(name)) is None:
        return "was removed"
    if any(hold.since > run.started_at for hold in node.holds.values()):
        return "was drained meanwhile"
    may_be_drained = bool(run.actor) and run.is_by_operator
    return availability.why_not(cluster, node, run.check, may_be_drained=may_be_drained)


def _follow(cluster: Cluster, run: CheckRun, trial: Trial) -> bool:
    """Returns whether the trial has changed."""
    if not all(name in cluster.nodes for name in trial.nodes):
        return False
    contacts = [cluster.contacts[name] for name in trial.nodes]
    exits = [contact.check_exit for contact in contacts]
    own = [
        end if end and (end.job_id, end.launch) == (trial.id, trial.launch) else None
        for end in exits
    ]
    taken = contacts[0].port_taken
    if taken and taken[:2] == (trial.id, trial.launch):
        trial.launch, trial.port = trial.launch + 1, next_port(cluster, taken[2])
    else:
        output.take_exits(run.check, trial, own)
        if trial.ending is None and (silent := [n for n in trial.nodes if cluster.nodes[n].silent]):
            # The check may have brought it down, and would do so again as soon as it was back.
            trial.ending, trial.cause = Ending.HUNG, f"was running when {silent[0]} fell silent"
        elif trial.ending is None:
            if not cluster.work.check_runs.has_elapsed(run.id, trial.deadline - cluster.now.unix):
                return False
            trial.ending, trial.cause = Ending.BROKEN, "was not reported by its deadline"
    cluster.reassign(trial.nodes)
    return True


def _drop(cluster: Cluster, run: CheckRun, lost: Mapping[str, str]) -> None:
    run.untested |= lost
    for trial in run.trials:
        if trial.ending is None and not lost.keys().isdisjoint(trial.nodes):
            trial.ending, trial.cause = Ending.INTERRUPTED, "was interrupted"
            cluster.reassign(trial.nodes)
    cluster.save(run)


def _begin_round(cluster: Cluster, run: CheckRun, groups: Iterable[tuple[str, ...]]) -> None:
    number = run.trials[-1].round + 1 if run.trials else 1
    deadline = cluster.now.unix + run.check.timeout_seconds + _REPORT_SECONDS
    for nodes in groups:
        trial_id = f"{run.id[:26]}{len(run.trials):06x}"
        run.trials.append(Trial(trial_id, nodes, number, next_port(cluster), deadline))
        cluster.reassign(nodes)
    cluster.save(run)


def _finish(cluster: Cluster, run: CheckRun) -> None:
    # Environments hold secrets, and this one is not needed again.
    run.finished_at, run.check = cluster.now.unix, replace(run.check, environment={})
    cluster.save(run)
    for node in cluster.known_nodes(run.nodes):
        cluster.work.checks.add(node.rack_id or "")
        if node.name in cluster.awaiting_repair:
            cluster.work.nodes.add(node.name)
    ended = sorted(
        (old for old in cluster.check_runs.values() if old.finished_at is not None and old.actor),
        key=lambda old: old.finished_at or 0,
    )
    for old in ended[:-MAX_FINISHED_CHECK_RUNS] if run.actor else [run]:
        cluster.delete(old)
