"""Comparing a job's nodes with each other, to find the few that stay slower than the rest.

Nodes also differ by design. So a node must be well past the nearest of all the others, and what
a lighter or heavier part of the job would show too counts only as a change.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from statistics import median, median_high
from typing import NamedTuple

from nvl.core.state.policy import STRAGGLER_LOOKS
from nvl.core.state.progress import Load
from nvl.core.state.transient import Pace

#: At most one node in this many can be apart. No design lowers clocks, so more can be by those.
_NODES_FOR_EACH, _NODES_FOR_EACH_BY_CLOCK = 8, 4
#: By signal, the share of the nearest other node's figure that a node's must be below.
_SPEED, _CLOCK, _USE, _POWER, _TRAFFIC = 0.9, 0.9, 0.88, 0.8, 0.6
#: The share of the median below which a clock counts if the power is too, or the GPU is throttled.
_BOTH = 0.93
#: Rank 0 logs and keeps the books, and so has this much more to do.
_RANK_0_EXTRA = 1.15
#: The share of a step that slow computing must cost.
_LEAST_COST = 0.05
#: A node whose GPUs are used less than this has some other part in the job.
_LEAST_USE = 0.3
_LEAST_PORT_USE = 0.1


class Reading(NamedTuple):
    load: Load = Load()
    #: Of a step: the time that it computes, and the whole. 0 if unknown.
    busy_seconds: float = 0
    step_seconds: float = 0


class _Sign(NamedTuple):
    node: str
    phrase: str
    #: A sentence, without its full stop.
    cost: str


def look(pace: Pace, readings: Mapping[str, Reading], first: str) -> dict[str, str]:
    """Returns the evidence against each node that has been apart for long enough.

    `first` has rank 0.
    """
    loads = {name: reading.load for name, reading in readings.items()}
    working = {
        n: load
        for n, load in loads.items()
        if load.utilization is None or load.utilization >= _LEAST_USE
    }
    signs: dict[str, list[_Sign]] = {}
    for sign in (
        *_steps(readings, first),
        *_clocks(working),
        *_use(working, first),
        *_ports(loads),
        *_changes(pace, loads),
    ):
        signs.setdefault(sign.node, []).append(sign)
    for name in readings:
        score = pace.scores.get(name, 0) + (1 if name in signs else -2)
        pace.scores[name] = min(max(score, 0), STRAGGLER_LOOKS)
    return {
        name: f"{', and '.join(sign.phrase for sign in found)}. {found[0].cost}"
        for name, found in signs.items()
        if pace.scores[name] == STRAGGLER_LOOKS
    }


def _apart(
    figures: Mapping[str, float],
    share: float,
    first: str = "",
    nodes_for_each: int = _NODES_FOR_EACH,
) -> list[str]:
    """The few with the lowest figures, if a gap lies between them and all the rest."""
    if first in figures:
        allowed = min(figures[first] * _RANK_0_EXTRA, max(figures.values()))
        figures = {**figures, first: allowed}
    order = sorted(figures, key=figures.__getitem__)
    most = min(max(1, len(order) // nodes_for_each), len(order) - 1)
    gaps = (n for n in range(most, 0, -1) if figures[order[n - 1]] < share * figures[order[n]])
    return order[: next(gaps, 0)]


def _up_to(share: float) -> str:
    return f"That costs the job up to {1 - share:.0%} of its time"


def _steps(readings: Mapping[str, Reading], first: str) -> Iterator[_Sign]:
    busy = {name: each.busy_seconds for name, each in readings.items() if each.busy_seconds}
    slow = _apart({name: 1 / seconds for name, seconds in busy.items()}, _SPEED, first)
    others = sorted(busy[name] for name in busy.keys() - slow)
    for name in slow:
        lost = (busy[name] - others[-1]) / max(readings[name].step_seconds, busy[name])
        if lost >= _LEAST_COST:
            usual = others[len(others) // 2]
            phrase = f"computes for {busy[name]:.3g} s of a step, against {usual:.3g} s"
            cost = f"That costs the job {lost:.0%} of its time, or {lost * len(readings):.1f} nodes"
            yield _Sign(name, phrase, cost)


def _clocks(loads: Mapping[str, Load]) -> Iterator[_Sign]:
    """A GPU whose heavier work reaches its power limit lowers its clock too, but draws more."""
    clocks = {name: load.clock_mhz for name, load in loads.items() if load.clock_mhz}
    if len(clocks) < 2:
        return
    usual = median_high(clocks.values())
    watts = median(loads[name].power_watts or 0 for name in clocks)
    throttled = {name for name in clocks if loads[name].is_throttled}
    apart = _apart(clocks, _CLOCK, nodes_for_each=_NODES_FOR_EACH_BY_CLOCK)
    slow = {name for name in apart if (loads[name].power_watts or 0) <= watts}
    # No part of a job lowers both, so these need no gap to the rest.
    starved = (name for name in clocks if (loads[name].power_watts or watts) < _BOTH * watts)
    held_back = {name for name in (*throttled, *starved) if clocks[name] < _BOTH * usual}
    if len(held_back) <= max(1, len(clocks) // _NODES_FOR_EACH_BY_CLOCK):
        slow |= held_back
    for name in sorted(slow):
        phrase = f"runs a GPU at {clocks[name]:,.0f} MHz, against {usual:,.0f} MHz"
        phrase += ", as it is being throttled" * (name in throttled)
        yield _Sign(name, phrase, _up_to(clocks[name] / usual))


def _use(loads: Mapping[str, Load], first: str) -> Iterator[_Sign]:
    """GPUs that wait for their peers count as in use, and those that wait for their host do not."""
    use = {name: load.utilization for name, load in loads.items() if load.utilization}
    usual = median_high(use.values() or [0])
    for name in _apart(use, _USE, first):
        phrase = f"keeps its GPUs busy for {use[name]:.0%} of the time, against {usual:.0%}"
        yield _Sign(name, phrase, _up_to(use[name] / usual))


def _ports(loads: Mapping[str, Load]) -> Iterator[_Sign]:
    """A job that stays within its rack loses nothing by a slow port."""
    rates = {name: load.port_capacity for name, load in loads.items() if load.port_capacity}
    usual = median_high(rates.values() or [0])
    for name in _apart(rates, _SPEED):
        if (use := loads[name].port_utilization or 0) >= _LEAST_PORT_USE:
            gigabits = (f"{rate * 8e-9:,.0f} Gb/s" for rate in (rates[name], usual))
            phrase = "has scale-out ports that carry {}, against {}".format(*gigabits)
            yield _Sign(name, phrase, _up_to(1 - min(use, 1) * (1 - rates[name] / usual)))


def _changes(pace: Pace, loads: Mapping[str, Load]) -> Iterator[_Sign]:
    power = {n: load.power_watts for n, load in loads.items() if load.power_watts is not None}
    rates = {n: each.bytes_per_second for n, each in loads.items() if each.bytes_per_second}
    for signal, figures, share, wording, unit in (
        ("power", power, _POWER, "draws {:,.0f} W a GPU, against {:,.0f} W", 1),
        ("traffic", rates, _TRAFFIC, "sends {:,.1f} GB/s, against {:,.1f} GB/s", 1e9),
    ):
        if len(figures) < 3:
            continue
        usual, in_line = median(figures.values()), pace.in_line.setdefault(signal, Counter())
        for name in _apart(figures, share):
            if in_line[name] >= STRAGGLER_LOOKS:
                phrase = wording.format(figures[name] / unit, usual / unit)
                yield _Sign(name, phrase, "It used to keep up, and its cost to the job is unknown")
        near = (1 + share) / 2 * usual
        in_line.update(name for name, figure in figures.items() if figure >= near)
