"""Working out which worker holds which part of the model, and trains on which rows.

A part is a span of [0, 1), the same for every split tensor, whatever its size. So groups of any
sizes can be compared without knowing the model. This module does no I/O and needs no torch.
"""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

from nvl.trainer.membership import Membership


class Span(NamedTuple):
    start: Fraction
    stop: Fraction

    @staticmethod
    def nth(position: int, count: int) -> "Span":
        return Span(Fraction(position, count), Fraction(position + 1, count))

    def place(self) -> tuple[int, int]:
        """The position and count that `nth` made it from."""
        count = int(1 / (self.stop - self.start))
        return int(self.start * count), count

    def of(self, units: int) -> range:
        """Spans that meet get ranges that meet, so a unit is never shared or left out."""
        return range(int(self.start * units), int(self.stop * units))


WHOLE = Span.nth(0, 1)


class Worker(NamedTuple):
    """One process."""

    node: str
    #: None where the node has one process.
    gpu: int | None


class Replica(NamedTuple):
    #: Indexes into the layout's workers. Together they hold one copy of the model.
    workers: tuple[int, ...]
    share: Fraction


class Lane(NamedTuple):
    """A span that one worker of each replica holds in full: they sum its gradients."""

    span: Span
    workers: tuple[int, ...]


@dataclass(frozen=True)
class Layout:
    workers: tuple[Worker, ...]
    replicas: tuple[Replica, ...]

    def replica_of(self, worker: int) -> Replica:
        return next(replica for replica in self.replicas if worker in replica.workers)

    def spans(self) -> dict[int, Span]:
        return {
            worker: Span.nth(position, len(replica.workers))
            for replica in self.replicas
            for position, worker in enumerate(replica.workers)
        }

    def lanes(self) -> list[Lane]:
        """Cut wherever any replica does, so groups of 3 and 2 give four lanes."""
        groups = [replica.workers for replica in self.replicas]
        sizes = set(map(len, groups))
        cuts = sorted({Fraction(n, size) for size in sizes for n in range(size + 1)})
        return [
            Lane(Span(start, stop), tuple(group[int(start * len(group))] for group in groups))
            for start, stop in itertools.pairwise(cuts)
        ]

    def rows(self, worker: int, batch_size: int) -> range:
        index = self.replicas.index(self.replica_of(worker))
        shares = [replica.share for replica in self.replicas]
        before, total = sum(shares[:index], Fraction()), sum(shares)
        return Span(before / total, (before + shares[index]) / total).of(batch_size)

    def first_with_rows(self, batch_size: int) -> int:
        firsts = (replica.workers[0] for replica in self.replicas)
        return next(worker for worker in firsts if self.rows(worker, batch_size))


def by_gpu(membership: Membership, tensor_parallel: int) -> Layout:
    """A lost GPU leaves its slot empty, so only its own replica changes."""
    members = membership.members
    gpus = [(rank, gpu) for rank, member in enumerate(members) for gpu in sorted(member.gpus)]
    workers = tuple(Worker(members[rank].node, gpu) for rank, gpu in gpus)
    # Until this job has reported, the controller can only guess at the size of its replicas.
    if not membership.replicas or membership.tensor_parallel != tensor_parallel:
        slots = [rank * membership.gpus_per_node + gpu for rank, gpu in gpus]
        return Layout(workers, _replicas(slots, tensor_parallel))
    index = {gpu: worker for worker, gpu in enumerate(gpus)}
    replicas = (
        Replica(tuple(index[gpu] for gpu in each.gpus), _exactly(each.share))
        for each in membership.replicas
    )
    return Layout(workers, tuple(replicas))


def _exactly(share: float) -> Fraction:
    """JSON rounds 3/63, which would move a row from one replica to the next."""
    return Fraction(share).limit_denominator(10**7) or Fraction(share)


def by_node(nodes: Sequence[str], tensor_parallel: int) -> Layout:
    workers = tuple(Worker(node, None) for node in nodes)
    return Layout(workers, _replicas(range(len(nodes)), tensor_parallel))


def _replicas(slots: Sequence[int], tensor_parallel: int) -> tuple[Replica, ...]:
    runs = itertools.groupby(range(len(slots)), lambda worker: slots[worker] // tensor_parallel)
    groups = [tuple(run) for _, run in runs]
    return tuple(Replica(group, Fraction(len(group))) for group in groups)


class Transfer(NamedTuple):
    source: int
    target: int
    span: Span


def transfers(held: Mapping[int, Span], wanted: Mapping[int, Span]) -> list[Transfer] | None:
    """Where each worker gets what it wants, itself first. None if some part is held by nobody."""
    holders: dict[Span, list[int]] = {}
    for worker, span in sorted(held.items()):
        holders.setdefault(span, []).append(worker)
    plan = []
    for target, (at, stop) in sorted(wanted.items()):
        own = held.get(target)
        while at < stop:
            if own and own.start <= at < own.stop:
                source, end = target, own.stop
            elif fitting := [span for span in holders if span.start <= at < span.stop]:
                best = max(fitting, key=lambda span: span.stop)
                source = holders[best][target % len(holders[best])]
                end = min(best.stop, own.start) if own and own.start > at else best.stop
            else:
                return None
            plan.append(Transfer(source, target, Span(at, min(end, stop))))
            at = end
    return plan
