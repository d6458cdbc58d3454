"""Seeded jobs, some with a slow node and all uneven, as the real comparison of nodes sees them."""

import random
from collections import Counter
from dataclasses import dataclass

from nvl.core.jobs import outliers
from nvl.core.state.progress import Load
from nvl.core.state.transient import Pace

_LOOKS = 36
_SIZES = (2, 4, 4, 8, 8, 16, 16, 16, 32, 32, 64, 128, 256)
#: By kind, its weight. Only the first two kinds of job time their own computing.
_JOBS = {
    "trainer": 3,
    "trainer whose rank 0 logs": 1,
    "plain": 2,
    "plain whose rank 0 logs": 1,
    "pipeline": 3,
    "experts": 1,
}
_FAULTS = {
    "": 10,
    "heat": 4,
    "low power limit": 2,
    "slow host": 3,
    "slow link": 0.5,
    "slow PCIe": 0.5,
}


@dataclass
class _Node:
    #: Its silicon's clock and power, and its part of the work, each relative to the usual.
    clock: float
    power: float
    work: float = 1
    traffic: float = 1
    #: The share of a step for which its GPUs wait for their host, beyond the usual.
    on_host: float = 0


def _job(chance, kind):
    size = chance.choice(_SIZES)
    nodes = [_Node(chance.gauss(1, 0.015), chance.gauss(1, 0.03)) for _ in range(size)]
    if kind.endswith("logs"):
        nodes[0].on_host = chance.uniform(0.02, 0.2)
    if kind == "pipeline":
        count = min(size, chance.choice((2, 4, 8, 16)))
        stages = [chance.uniform(0.9, 1) for _ in range(count)]
        stages[0], stages[-1] = chance.uniform(0.6, 1), chance.uniform(0.9, 1.35)
        for rank, node in enumerate(nodes):
            stage = rank * count // size
            node.work, node.traffic = stages[stage], 0.5 if stage in (0, count - 1) else 1
    return nodes


def _reading(chance, node, kind, fault, loss):
    """A GPU with more work draws more, and at its power limit lowers its clock."""
    work = node.work * (chance.lognormvariate(0, 0.15) if kind == "experts" else 1)
    clock, power, use = node.clock * min(1, work**-0.5), node.power * min(work, 1.15), 0.95
    busy, traffic = work / node.clock, node.traffic
    if fault in ("heat", "low power limit"):
        clock, power, busy = clock * (1 - loss), power * (1 - loss), busy / (1 - loss)
    elif fault in ("slow link", "slow PCIe"):
        # Its peers send to it no faster, so only traffic that avoids it is left.
        traffic *= 1 - loss / 4
    left = (1 - node.on_host) * (1 - loss * (fault == "slow host"))
    power, use, busy = power * left, use * left * chance.gauss(1, 0.015), busy / left
    noise = [chance.gauss(1, spread) for spread in (0.01, 0.03, 0.05, 0.02)]
    load = Load(
        1900 * clock * noise[0],
        1000 * power * noise[1],
        use,
        4e11 * traffic * noise[2],
        fault == "heat",
        2e11 / (2 if fault == "slow link" else 1),
        chance.uniform(0.05, 0.6),
    )
    seconds = busy * noise[3] if kind.startswith("trainer") else 0
    return outliers.Reading(load, seconds, 1.3 * max(1, seconds))


def _case(seed):
    """Its kind, its slow nodes, those that nvlctl names, and the slowest rank."""
    chance = random.Random(f"straggler {seed}")
    kind, fault = (chance.choices([*kinds], [*kinds.values()])[0] for kinds in (_JOBS, _FAULTS))
    nodes = _job(chance, kind)
    count = bool(fault) * (2 if len(nodes) >= 16 and chance.random() < 0.2 else 1)
    losses = {rank: chance.uniform(0.1, 0.5) for rank in chance.sample(range(len(nodes)), count)}
    begins = 0 if chance.random() < 0.4 else chance.randrange(_LOOKS - 12)
    # Any node may run hot for a moment, and rank 0 may stop to evaluate.
    blip, blip_at = chance.randrange(len(nodes)), chance.randrange(_LOOKS)
    blips = {blip: ("heat", 0.2), 0: ("slow host", 0.6)}
    blip_looks = range(blip_at, blip_at + chance.choice((0, 0, 1, 2, 3, 4)))
    pace, named = Pace(1, 0), set()
    for look in range(_LOOKS):
        trouble = blips.copy() if look in blip_looks else {}
        trouble |= {rank: (fault, loss) for rank, loss in losses.items() if look >= begins}
        readings = {
            str(rank): _reading(chance, node, kind, *trouble.get(rank, ("", 0)))
            for rank, node in enumerate(nodes)
            if chance.random() > 0.005
        }
        named |= outliers.look(pace, readings, "0").keys()
    slowest = max(readings, key=lambda n: readings[n].busy_seconds or -readings[n].load.clock_mhz)
    return f"{fault or 'no fault'} in {kind}", {*map(str, losses)}, named, {slowest}


def measure(seeds):
    """Tallies of nodes, for nvlctl and for the slowest rank."""
    tallies = Counter(), Counter()
    for kind, slow, *answers in map(_case, seeds):
        for tally, named in zip(tallies, answers, strict=True):
            right, wrong, missed = len(named & slow), len(named - slow), len(slow - named)
            tally.update({"named_right": right, "named_wrong": wrong, "missed": missed})
            tally.update({f"wrong {kind}": wrong, f"missed {kind}": missed})
    return tuple(+tally for tally in tallies)
