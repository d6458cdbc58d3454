"""Judging a run's trials: which passed, which nodes are to blame, and whether to believe it.

A trial that passes proves each of its nodes. One that fails blames a node only if all its others
are proved.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from statistics import median

from nvl.core.state.checks import CheckResult, CheckRun, Ending, Trial
from nvl.core.state.view import ClusterView
from nvl.core.state.words import counted

#: With fewer peers than this in the run, other nodes' latest results stand in for them.
_ENOUGH_PEERS = 3
#: A node's own past counts once it has this many values.
_ENOUGH_PAST = 3


@dataclass
class Judgement:
    #: By id of each trial that says something of its nodes: why it did not pass, or empty.
    flaws: dict[str, str] = field(default_factory=dict)
    good: set[str] = field(default_factory=set)
    #: By node that has not passed, the failed trials that no other node explains.
    bad: dict[str, list[Trial]] = field(default_factory=dict)
    #: The failed trials all of whose nodes have passed in others.
    unexplained: list[Trial] = field(default_factory=list)
    #: The values that passed lie close together, so a low one means something.
    is_steady: bool = True
    #: If several lie well above the usual one, so that most nodes may be slow: that, in words.
    split: str = ""
    #: Some value had no peer, no past and no minimum.
    lacks_peers: bool = False
    #: By trial's id, what its peers gave.
    usual: dict[str, float | None] = field(default_factory=dict)


def judge(cluster: ClusterView, run: CheckRun) -> Judgement:
    trials = [
        trial
        for trial in run.trials
        if trial.is_conclusive and all(name in cluster.nodes for name in trial.nodes)
    ]
    alike: dict[tuple[int, str, int], list[Trial]] = {}
    for trial in trials:
        racks = {cluster.nodes[name].rack_id for name in trial.nodes}
        kind = len(trial.nodes), _model(cluster, trial.nodes[0]), len(racks)
        alike.setdefault(kind, []).append(trial)
    found = Judgement()
    for (size, model, _), peers in alike.items():
        _compare(cluster, run, peers, size, model, found)
    found.good = {name for trial in trials if not found.flaws[trial.id] for name in trial.nodes}
    for trial in (trial for trial in trials if found.flaws[trial.id]):
        unproved = [name for name in trial.nodes if name not in found.good]
        if len(unproved) == 1:
            found.bad.setdefault(unproved[0], []).append(trial)
        elif not unproved:
            found.unexplained.append(trial)
    return found


def _compare(
    cluster: ClusterView,
    run: CheckRun,
    peers: Sequence[Trial],
    size: int,
    model: str,
    found: Judgement,
) -> None:
    """Adds to `found` what trials of one size and one model of GPU show of each other."""
    usual, odd = _usual_value(cluster, run, peers, size, model), _odd_digests(cluster, peers)
    earlier = _earlier_values(cluster, run, peers, usual)
    for trial in peers:
        digest = "gave results that differ from its peers'" * (trial.id in odd)
        low = _too_low(run, trial, usual, earlier.get(trial.id))
        found.flaws[trial.id], found.usual[trial.id] = trial.cause or digest or low, usual
    passes = [t.value for t in peers if t.value is not None and not found.flaws[t.id]]
    high = [value for value in passes if _are_apart(run, value, usual or 0)]
    is_steady = 4 * len(high) <= len(passes)
    found.is_steady &= is_steady
    if len(high) > 1 or not is_steady:
        gave = f"{counted(len(high), 'trial')} gave {min(high):.4g} or more"
        found.split = f"most nodes may be slow: {gave}, and the usual value is {usual:.4g}"
    if passes and len({frozenset(trial.nodes) for trial in peers}) == 1:
        has_bar = earlier or run.check.minimum is not None
        found.lacks_peers |= not (has_bar or any(_other_results(cluster, run, size, model)))


def why_broken(cluster: ClusterView, run: CheckRun, found: Judgement) -> str:
    """Why the check is likelier to be at fault than the nodes. Empty if it is not."""
    ended = [trial for trial in run.trials if trial.ending is not Ending.INTERRUPTED]
    nodes = {name for trial in ended for name in trial.nodes}
    tested = {name for trial in ended if trial.id in found.flaws for name in trial.nodes}
    if 2 * len(tested) < len(nodes):
        cause = next(trial.cause for trial in ended if trial.id not in found.flaws)
        return f"it tested {len(tested):,} of {counted(len(nodes), 'node')}, as it {cause}"
    flaw = next(filter(None, found.flaws.values()), "")
    if tested and not found.good:
        is_alone = len({frozenset(trial.nodes) for trial in ended}) == 1
        has_witness = is_alone and any(_other_results(cluster, run, len(ended[0].nodes)))
        return "" if has_witness else f"it passed nowhere: it {flaw}"
    failing, most_bad = len(tested - found.good), min(max(2, len(tested) // 3), len(tested) // 2)
    if len(found.bad) > most_bad or 2 * failing > len(tested):
        return f"{failing:,} of {counted(len(tested), 'node')} did not pass: it {flaw}"
    values = ([t.value for t in trials if t.value is not None] for trials in found.bad.values())
    wavering = sum(bool(each) and _are_apart(run, max(each), min(each)) for each in values)
    if (changed := wavering + len(found.unexplained)) > max(2, len(tested) // 16):
        return f"its results do not repeat: {changed:,} changed when they were tried again"
    return ""


def have_peers_slowed(run: CheckRun, then: float | None, now: float | None) -> bool:
    """By enough to explain part of a node's own fall."""
    return (now or 0) < (then or 0) - run.check.tolerance / 4 * abs(then or 0)


def _are_apart(run: CheckRun, high: float, low: float) -> bool:
    return low < high - run.check.tolerance * abs(high)


def _model(cluster: ClusterView, node: str) -> str:
    return next((gpu.name for gpu in cluster.nodes[node].hardware.gpus), "")


def _other_results(
    cluster: ClusterView, run: CheckRun, size: int, model: str | None = None
) -> Iterable[CheckResult]:
    """The latest passes of the nodes that are not in the run."""
    name, signature, own = run.check.name, run.check.signature(size), {*run.nodes}
    for node in cluster.nodes.values():
        result = node.checks.get(name)
        if result is None or result.signature != signature or result.detail or node.name in own:
            continue
        if model in (None, _model(cluster, node.name)):
            yield result


def _usual_value(
    cluster: ClusterView, run: CheckRun, peers: Sequence[Trial], size: int, model: str
) -> float | None:
    """The median of each node's best. Each slow node spoils a pair, so there it is the quartile."""
    best: dict[str, float] = {}
    for trial in peers:
        for name in trial.nodes if trial.value is not None else ():
            best[name] = max(best.get(name, -float("inf")), trial.value or 0)
    values = [*best.values()]
    if values and len(best) < _ENOUGH_PEERS * size:
        others = _other_results(cluster, run, size, model)
        values += [result.value for result in others if result.value is not None]
    return (
        sorted(values, reverse=True)[(len(values) - 1) // (4 if size == 2 else 2)]
        if values
        else None
    )


def _too_low(run: CheckRun, trial: Trial, usual: float | None, earlier: float | None) -> str:
    check, value = run.check, trial.value
    if value is None:
        return ""
    gave = f"gave {value:.4g} {check.unit}".rstrip()
    if check.minimum is not None and value < check.minimum:
        return f"{gave}, and the minimum is {check.minimum:.4g}"
    for whose, bar in (("its peers'", usual), ("its own earlier", earlier)):
        if bar is not None and _are_apart(run, bar, value):
            return f"{gave}, against {whose} {bar:.4g}"
    return ""


def _earlier_values(
    cluster: ClusterView, run: CheckRun, peers: Sequence[Trial], usual: float | None
) -> dict[str, float]:
    """By trial's id, what its nodes used to give, where it is fair to hold them to that.

    A node may have been at work while a new driver slowed all alike. So its past counts only if
    its peers give what they gave then, or if most of the run has fallen, which blames no node.
    """
    pasts = {trial.id: past for trial in peers if (past := _pasts(cluster, run, trial))}
    earlier = {key: min(median(result.past) for result in past) for key, past in pasts.items()}
    fallen = {
        name
        for trial in peers
        if trial.id in earlier and _are_apart(run, earlier[trial.id], trial.value or 0)
        for name in trial.nodes
    }
    if 2 * len(fallen) > len({name for trial in peers for name in trial.nodes}):
        return earlier
    return {
        key: value
        for key, value in earlier.items()
        if not any(have_peers_slowed(run, result.usual, usual) for result in pasts[key])
    }


def _pasts(cluster: ClusterView, run: CheckRun, trial: Trial) -> list[CheckResult]:
    """Empty unless the trial has a value, and each of its nodes has enough to compare it with."""
    signature = run.check.signature(len(trial.nodes))
    results = filter(None, (cluster.nodes[n].checks.get(run.check.name) for n in trial.nodes))
    usable = [r for r in results if r.signature == signature and len(r.past) >= _ENOUGH_PAST]
    return usable if trial.value is not None and len(usable) == len(trial.nodes) else []


def _odd_digests(cluster: ClusterView, peers: Sequence[Trial]) -> set[str]:
    """The ids of the trials outside the majority. Another driver may round differently."""
    by_driver: dict[str, list[Trial]] = {}
    for trial in (trial for trial in peers if trial.digest):
        driver = cluster.nodes[trial.nodes[0]].hardware.driver_version
        by_driver.setdefault(driver, []).append(trial)
    odd: set[str] = set()
    for trials in by_driver.values():
        # A node that is tried again gets no second vote.
        voters = {(name, trial.digest) for trial in trials for name in trial.nodes}
        (top, most), *rest = Counter(digest for _, digest in voters).most_common()
        is_tie = bool(rest) and rest[0][1] == most
        odd.update(trial.id for trial in trials if is_tie or trial.digest != top)
    return odd
