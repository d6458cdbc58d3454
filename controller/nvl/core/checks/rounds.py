"""Choosing the trials of a run's next round."""

from collections.abc import Collection, Sequence

from nvl.core.checks.judging import Judgement
from nvl.core.scheduling.placement import by_rack
from nvl.core.state.checks import CheckRun, CheckScope, Ending
from nvl.core.state.view import ClusterView

_PAIR_ROUNDS = 3
#: Among this few nodes every pair may have a slow one, and so all may look alike.
_FEW_NODES = 5

_Trials = list[tuple[str, ...]]


def next_round(cluster: ClusterView, run: CheckRun, found: Judgement) -> _Trials:
    """Empty once the run is over."""
    done, nodes = run.trials[-1].round if run.trials else 0, run.testing
    if run.check.scope is CheckScope.NODE:
        # No node is failed on one try. Nothing is learnt by a second where none has passed.
        is_retried = done == 1 and run.check.is_sites and (found.good or len(found.bad) == 1)
        return [(name,) for name in nodes if not done or (is_retried and name in found.bad)]
    racks = [*by_rack(cluster, nodes).values()]
    if run.check.scope is CheckScope.RACK:
        if not done:
            return [(*names,) for names in racks]
        # A rack that fails is searched in pairs.
        failed = {
            n
            for trial in run.trials
            if trial.round == 1 and found.flaws.get(trial.id)
            for n in trial.nodes
        }
        done, racks = done - 1, [names for names in racks if names[0] in failed]
    else:
        alone = [names[0] for names in racks if len(names) == 1]
        racks = [*(names for names in racks if len(names) > 1), alone]
    has_only_hung = bool(run.trials) and all(
        t.ending in (Ending.HUNG, Ending.BROKEN) for t in run.trials
    )
    if done >= _PAIR_ROUNDS or (has_only_hung and len(nodes) > _FEW_NODES and len(run.trials) > 1):
        return []
    return [pair for names in racks for pair in _pairs(run, names, found)]


def _pairs(run: CheckRun, nodes: Sequence[str], found: Judgement) -> _Trials:
    """A node in doubt gets a proved partner, and a second if it has failed only once."""
    own = {*nodes}
    trials = [t for t in run.trials if len(t.nodes) == 2 and t.nodes[0] in own]
    met = {frozenset(trial.nodes) for trial in trials if trial.ending is not Ending.INTERRUPTED}
    failures = [name for trial in trials if found.flaws.get(trial.id) for name in trial.nodes]
    if len(nodes) <= _FEW_NODES and not failures and any(t.value is not None for t in trials):
        seen = [name for pair in met for name in pair]
        return _match(sorted(nodes, key=seen.count), (), met)
    doubted = [
        name
        for name in nodes
        if name not in found.good and not (name in found.bad and failures.count(name) > 1)
    ]
    doubted.sort(key=lambda name: name in found.bad)
    return _match(doubted, [name for name in nodes if name in found.good], met)


def _match(
    doubted: Sequence[str], proved: Sequence[str], met: Collection[frozenset[str]]
) -> _Trials:
    pairs: _Trials = []
    taken: set[str] = set()
    for name in doubted:
        others = (n for n in (*proved, *doubted) if n != name and n not in taken)
        partner = next((n for n in others if frozenset((name, n)) not in met), None)
        if partner and name not in taken:
            pairs.append((name, partner))
            taken.update((name, partner))
    return pairs
