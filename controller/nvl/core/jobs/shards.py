"""A degradable job's GPUs: which are sound, how they make up replicas, and which get more power.

Replica N has the slots from N times its size on, counted through the members' GPUs in rank order.
A lost GPU leaves its slot empty, so only its own replica changes.
"""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from nvl.core.state.cluster import Cluster
from nvl.core.state.job import Boost, Job, Sharding
from nvl.core.state.node import Node
from nvl.core.state.view import ClusterView

#: The most that racks which are built for boosts allow.
MOST_BOOST = 1.3


class Replica(NamedTuple):
    number: int
    slots: tuple[int, ...]
    #: Its positions that have no GPU.
    missing: tuple[int, ...]
    #: Of a step's batch.
    share: float


def strength(left: int, whole: int, boost: Boost | None) -> float:
    """In GPUs at their usual power. Speed is assumed to go with the square root of power."""
    speed = math.sqrt(boost.watts / boost.usual_watts) if boost and boost.watts else 1
    return min(whole, left * speed)


def sound_gpus(node: Node) -> tuple[int, ...]:
    """None are, if some fatal finding cannot be pinned on one GPU."""
    blamed = {finding.pci for finding in node.fatal_findings}
    if node.failure and node.awaits_reset:
        blamed.add(node.failure.cause.finding.pci)
    if "" in blamed or not blamed <= {gpu.pci for gpu in node.hardware.gpus}:
        return ()
    return tuple(gpu.index for gpu in node.hardware.gpus if gpu.pci not in blamed)


def could_stay(cluster: ClusterView, job: Job, names: Iterable[str]) -> dict[str, tuple[int, ...]]:
    """Of members that should leave, those whose only trouble is a newly failed GPU."""
    usable = {}
    for name in names if job.spec.degradable else ():
        node, part = cluster.nodes[name], job.slices[cluster.members[name].slice_index]
        had = job.kept_gpus.get(name) or tuple(gpu.index for gpu in node.hardware.gpus)
        left = tuple(index for index in sound_gpus(node) if index in had)
        is_there = cluster.contacts[name].connected and not node.silent
        is_at_home = node.rack_id == part.rack_id and not cluster.racks[part.rack_id].fault
        if node.failure and is_there and is_at_home and 0 < len(left) < len(had):
            usable[name] = left
    return usable


def gpus_of(cluster: ClusterView, job: Job, name: str) -> Iterable[int]:
    """A degradable job's do not change within a generation, whatever NVML comes to show."""
    if job.sharding:
        return job.kept_gpus.get(name) or job.sharding.other_gpus.get(name, job.sharding.whole)
    return [gpu.index for gpu in cluster.nodes[name].hardware.gpus]


def settle(cluster: Cluster, job: Job) -> Sharding:
    """Call once the new generation has its members."""
    present = {
        name: tuple(gpu.index for gpu in cluster.nodes[name].hardware.gpus) for name in job.ranks
    }
    per_node = max((index + 1 for gpus in present.values() for index in gpus), default=1)
    whole = tuple(range(per_node))
    others = {name: gpus for name, gpus in present.items() if gpus != whole}
    size = job.trainer_parallel or job.spec.tensor_parallel or per_node
    job.sharding = Sharding(per_node, size, {}, others)
    if job.kept_gpus and cluster.policy.power_boost_watts:
        spent: Counter[str] = Counter()
        for other in cluster.reduced.values():
            for name, extra_watts in _extra_watts(cluster, other):
                spent[cluster.nodes[name].rack_id or ""] += extra_watts
        for replica in replicas(cluster, job):
            if replica.missing:
                job.sharding.boosts[replica.number] = _boost(cluster, job, replica, spent)
    return job.sharding


def _boost(cluster: ClusterView, job: Job, replica: Replica, spent: Counter[str]) -> Boost:
    assert job.sharding
    names = [job.ranks[slot // job.sharding.gpus_per_node] for slot in replica.slots]
    pulses = [cluster.contacts[name].pulse for name in names]
    limits = [(p.power_limit_watts, p.most_power_watts) if p else (0, 0) for p in pulses]
    usual, most = max(limit for limit, _ in limits), min(most for _, most in limits)
    least = min(limit for limit, _ in limits)
    if not (most and least):
        return Boost(remark="its GPUs' power limits are not known")
    if most <= usual:
        return Boost(remark=f"its GPUs have no headroom: {most:g} W is their maximum")
    racks = Counter(cluster.nodes[name].rack_id or "" for name in names)
    budget = cluster.policy.power_boost_watts
    afforded = least + min((budget - spent[rack]) / count for rack, count in racks.items())
    whole = len(replica.slots) + len(replica.missing)
    wanted = min(math.ceil(least * (whole / len(replica.slots)) ** 2), least * MOST_BOOST)
    watts = math.floor(min(wanted, most, afforded) + 1e-6)
    if watts <= usual:
        return Boost(remark=f"its rack's budget of {budget:,g} W is spent")
    for rack, count in racks.items():
        spent[rack] += count * math.ceil(watts - least)
    return Boost(least, watts)


def _extra_watts(cluster: ClusterView, job: Job) -> Iterable[tuple[str, int]]:
    for (name, _), boost in _boosted(cluster, job):
        yield name, math.ceil(boost.watts - boost.usual_watts)


def _boosted(cluster: ClusterView, job: Job) -> Iterable[tuple[tuple[str, int], Boost]]:
    """By node and GPU."""
    sharding = job.sharding
    for number, boost in sharding.boosts.items() if sharding else ():
        assert sharding
        first, per_node = number * sharding.tensor_parallel, sharding.gpus_per_node
        for slot in range(first, min(first + sharding.tensor_parallel, per_node * len(job.ranks))):
            name, gpu = job.ranks[slot // per_node], slot % per_node
            if boost.watts and gpu in gpus_of(cluster, job, name):
                yield (name, gpu), boost


def boost_watts(cluster: ClusterView, job: Job, node: str) -> Mapping[int, float]:
    return {gpu: boost.watts for (name, gpu), boost in _boosted(cluster, job) if name == node}


def replicas(cluster: ClusterView, job: Job) -> list[Replica]:
    """Each has the share of a batch that it can finish as soon as the others finish theirs."""
    if (sharding := job.sharding) is None:
        return []
    size, per_node = sharding.tensor_parallel, sharding.gpus_per_node
    total = per_node * len(job.ranks)
    there = {
        rank * per_node + gpu
        for rank, name in enumerate(job.ranks)
        for gpu in gpus_of(cluster, job, name)
    }
    found = []
    for number, first in enumerate(range(0, total, size)):
        places = range(first, min(first + size, total))
        slots = tuple(slot for slot in places if slot in there)
        missing = tuple(slot - first for slot in places if slot not in there)
        if slots:
            share = strength(len(slots), len(places), sharding.boosts.get(number))
            found.append(Replica(number, slots, missing, share))
    whole = sum(replica.share for replica in found)
    return [replica._replace(share=replica.share / whole) for replica in found]
