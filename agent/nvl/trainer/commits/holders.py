"""Choosing who keeps a copy of each worker's state. This module does no I/O and needs no torch."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

_EXTRA_HOLDERS = 2


class Place(NamedTuple):
    """Where a worker is, from the largest thing that can be lost at once to the smallest."""

    rack: str
    slice: int
    node: str


def choose(places: Sequence[Place], signatures: Sequence[Hashable]) -> list[list[int]]:
    """By worker: its holder, which is as far away as the job allows, and then some extra ones.

    A worker with the same signature is preferred, since it may have most of the state already. The
    extra ones are such workers too, and hold a copy only if it costs them next to nothing.
    """
    levels = ([place[:depth] for place in places] for depth in (1, 2, 3))
    domains = next((level for level in levels if len({*level}) > 1), None)
    if domains is None:
        return [[] for _ in places]
    twins = defaultdict[Hashable, list[int]](list)
    for worker in sorted(range(len(places)), key=places.__getitem__):
        twins[signatures[worker]].append(worker)
    holder: dict[int, int] = {}
    for pool in twins.values():
        holder |= _pair(pool, domains)
    rest = sorted({*range(len(places))} - holder.keys(), key=places.__getitem__)
    everyone = sorted(range(len(places)), key=places.__getitem__)
    holder = _pair(everyone, domains) | _pair(rest, domains) | holder

    chosen = [[holder[worker]] for worker in range(len(places))]
    for pool in twins.values():
        nodes = {worker: places[worker].node for worker in pool}
        stride = max(Counter(nodes.values()).values())
        for index, worker in enumerate(pool):
            later = (pool[(index + stride * n) % len(pool)] for n in range(1, _EXTRA_HOLDERS + 2))
            others = [each for each in dict.fromkeys(later) if nodes[each] != nodes[worker]]
            chosen[worker] += [each for each in others if each != holder[worker]][:_EXTRA_HOLDERS]
    return chosen


def _pair(pool: list[int], domains: Sequence[Hashable]) -> dict[int, int]:
    """The pool is in order of domain. Each holds one copy, unless one domain has most of them."""
    sizes = Counter(domains[worker] for worker in pool)
    if len(sizes) <= 1:
        return {}
    ((largest, size),) = sizes.most_common(1)
    if 2 * size <= len(pool):
        return {worker: pool[(index + size) % len(pool)] for index, worker in enumerate(pool)}
    many = [worker for worker in pool if domains[worker] == largest]
    few = [worker for worker in pool if domains[worker] != largest]
    return {w: few[n % len(few)] for n, w in enumerate(many)} | dict(zip(few, many, strict=False))
