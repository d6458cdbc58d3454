"""Placement: choosing racks and nodes for a job. Nothing here changes the cluster."""

from bisect import bisect_left
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Self

from nvl.core.jobs import pods, replicas
from nvl.core.state.capacity import Capacity, Room, Vacancy
from nvl.core.state.inputs import Invalid
from nvl.core.state.job import Job, Slice, members_of
from nvl.core.state.node import Node, natural
from nvl.core.state.view import ClusterView

DEFAULT_SLICE = 16


def default_slice(rack_sizes: Iterable[int], nodes: int) -> int:
    if nodes <= DEFAULT_SLICE:
        return nodes
    sizes = list(rack_sizes)
    if nodes <= max(sizes, default=0):
        return nodes
    if nodes % DEFAULT_SLICE == 0:
        return DEFAULT_SLICE
    divisor = max(size for size in range(1, DEFAULT_SLICE) if nodes % size == 0)
    if nodes > sum(sizes):
        # It waits as too large for the cluster, which is more use to know than the remainder.
        return divisor
    raise Invalid(
        f"no rack holds {nodes} nodes, and the default slice of {DEFAULT_SLICE} does not divide "
        f"them; choose one that does, such as --slice {divisor}"
    )


def choose_racks(
    vacancies: Iterable[Vacancy], count: int, size: int, spares: int
) -> dict[str, int] | None:
    """How many slices each rack gets, in rack order. None unless all fit.

    In order of weight: the fewest scale-out faults, the fewest degraded members, the fewest racks,
    room for spares, and the racks with least room, which leaves whole racks for larger jobs.
    """
    racks = sorted((v for v in vacancies if v.room.free >= size), key=lambda v: v.order)
    if sum(v.room.free // size for v in racks) < count:
        return None
    if not count:
        return {}
    fewest = min(v.room.scale_out_faults for v in racks)
    if last := [v for v in racks if v.room.scale_out_faults > fewest]:
        first = [v for v in racks if v.room.scale_out_faults == fewest]
        most = min(count, sum(v.room.free // size for v in first))
        both = choose_racks(first, most, size, spares) or {}
        both |= choose_racks(last, count - most, size, spares) or {}
        return {v.rack_id: both[v.rack_id] for v in racks if v.rack_id in both}
    clean = [v for v in racks if v.room.clean >= size]
    shares = {v.rack_id: v.room.clean // size for v in clean}
    if (short := count - sum(shares.values())) < 0:
        shares = _in_fewest_racks(clean, count, size, spares)
    else:
        for rack_id in _on_degraded_nodes(racks, size, spares)[:short]:
            shares[rack_id] = shares.get(rack_id, 0) + 1
    return {v.rack_id: shares[v.rack_id] for v in racks if shares.get(v.rack_id)}


def _fit(vacancy: Vacancy, count: int, size: int, spares: int) -> tuple[int, int]:
    """Lower is better: the spares that `count` slices would lack here, then the rack's room."""
    room = vacancy.room.free - vacancy.wanted_spares
    return max(0, count * (size + spares) - room), room


def _in_fewest_racks(racks: list[Vacancy], count: int, size: int, spares: int) -> dict[str, int]:
    def holds(vacancy: Vacancy) -> int:
        return vacancy.room.clean // size

    if whole := [v for v in racks if holds(v) >= count]:
        return {min(whole, key=lambda v: _fit(v, count, size, spares)).rack_id: count}
    ranked = sorted(racks, key=lambda v: _fit(v, min(count, holds(v)), size, spares))
    slots = [holds(v) for v in ranked]

    def racks_needed(among: int) -> int:
        totals = list(accumulate(sorted(slots[:among], reverse=True)))
        return bisect_left(totals, count) + 1 if totals[-1] >= count else len(slots) + 1

    # Go no further down the ranking than it takes to do with the fewest racks.
    fewest = racks_needed(len(slots))
    reach = bisect_left(range(len(slots)), True, lo=1, key=lambda n: racks_needed(n) == fewest)
    filled = sorted(ranked[:reach], key=holds, reverse=True)[: fewest - 1]
    shares = {v.rack_id: holds(v) for v in filled}
    rest = count - sum(shares.values())
    others = (v for v in racks if v.rack_id not in shares and holds(v) >= rest)
    return shares | {min(others, key=lambda v: _fit(v, rest, size, spares)).rack_id: rest}


def _on_degraded_nodes(racks: list[Vacancy], size: int, spares: int) -> list[str]:
    """The rack of each slice that fits once the clean nodes are used up, best first."""
    places = [
        (min(size, n * size - v.room.clean), n == 1, _fit(v, n, size, spares), v.order, v.rack_id)
        for v in racks
        for n in range(v.room.clean // size + 1, v.room.free // size + 1)
    ]
    return [place[-1] for place in sorted(places)]


class Draft:
    """A plan in the making: hands out each available node at most once."""

    def __init__(
        self, cluster: ClusterView, avoid: Collection[str] = (), *, borrows: bool = False
    ) -> None:
        self._cluster = cluster
        self._free = cluster.capacity
        self._is_usable: Callable[[Node], bool] = cluster.is_schedulable
        self._pool = cluster.lendable if borrows else self._free
        self._gone = set(avoid)
        # What is left, best first, in each rack where the draft differs from the cluster's index.
        self._left: dict[str, list[str]] = {}
        # Spares that the slices placed so far want, by rack.
        self._wanted_spares: dict[str, int] = {}
        self._remove(self._gone)

    @classmethod
    def for_job(cls, cluster: ClusterView, job: Job) -> Self:
        """Without the nodes that the job avoids, or may not have."""
        avoid = [name for name in job.avoids if name in cluster.nodes]
        return cls(cluster, [*avoid, *cluster.barred(job)]).within_allocation(job)

    @contextmanager
    def serving(self, job: Job) -> Iterator[None]:
        """Meanwhile it hands out only what this job may have."""
        cluster, is_usable = self._cluster, self._is_usable
        hidden = cluster.barred(job) - self._gone
        before = {rack: [*self._nodes(rack)] for rack in by_rack(cluster, hidden) if rack}
        self.take(hidden)
        if job.group or job.choice:
            self._is_usable = partial(cluster.is_usable_by, job)
        yield
        self._is_usable = is_usable
        self._gone -= hidden
        for rack_id, names in before.items():
            self._left[rack_id] = [name for name in names if name not in self._gone]

    def within_allocation(self, job: Job) -> Self:
        """For a job that has an allocation, a draft of only those nodes. No other job can have
        them, so the two drafts need not know of each other.
        """
        if not job.allocation:
            return self
        cluster = self._cluster
        draft = type(self)(cluster)
        draft._gone, draft._is_usable = set(self._gone), partial(cluster.is_usable_by, job)
        draft._free = draft._pool = Capacity(cluster.racks)
        for node in cluster.allocated_nodes(job):
            if node.rack_id and draft._is_usable(node) and not cluster.seat(node.name):
                rack_name = cluster.rack_name(node.rack_id)
                draft._free.add(node.name, node.rack_id, rack_name, clean=node.is_first_choice)
        for rack_id in draft._free.by_rack():
            draft._nodes(rack_id)
        return draft

    def offer(self, names: Iterable[str]) -> list[str]:
        """Let these be handed out too, after their racks' free nodes. Returns the new ones.

        Among idle nodes, degraded ones still come last.
        """
        cluster, offered = self._cluster, []
        for name in self.usable(names):
            rack_id = cluster.nodes[name].rack_id
            if rack_id and name not in self._nodes(rack_id):
                self._left[rack_id].append(name)
                offered.append(name)
        for rack_id in by_rack(cluster, offered):
            self._left[rack_id].sort(
                key=lambda name: 2 if name in cluster.members else self.is_degraded(name)
            )
        return offered

    def has_room_beside(self, names: Iterable[str], size: int) -> bool:
        """Whether a slice fits in a rack of one of these nodes."""
        return any(len(self._nodes(rack_id)) >= size for rack_id in by_rack(self._cluster, names))

    def withdraw(self, names: Iterable[str]) -> None:
        """Undo `offer` for those that were not taken."""
        self._remove(set(names))

    def usable(self, names: Iterable[str]) -> list[str]:
        return [n for n in names if n not in self._gone and self._is_usable(self._cluster.nodes[n])]

    def is_degraded(self, name: str) -> bool:
        """Or chosen last for another reason."""
        return not self._cluster.nodes[name].is_first_choice

    def take(self, names: Collection[str]) -> None:
        self._gone.update(names)
        self._remove(names)

    def take_slice(self, size: int, spares_wanted: int) -> Slice | None:
        parts = self.take_slices(1, size, spares_wanted)
        return parts[0] if parts else None

    def take_slices(self, count: int, size: int, spares_wanted: int) -> list[Slice] | None:
        """All or none, in rack and tray order. Spares come once all members have a place."""
        cluster = self._cluster
        vacancies = list(self._pool.rooms.shortlist(count, size, skip=self._left))
        for rack_id, names in self._left.items():
            if len(names) >= size:
                clean = sum(not self.is_degraded(n) for n in names)
                room = Room(len(names), clean, self._pool.scale_out_faults(rack_id))
                order = natural(cluster.rack_name(rack_id))
                vacancies.append(Vacancy(rack_id, order, room, self._wanted_spares.get(rack_id, 0)))
        shares = choose_racks(vacancies, count, size, spares_wanted)
        if shares is None:
            return None
        parts = []
        for rack_id, share in shares.items():
            names = self._nodes(rack_id)
            members = sorted(names[: share * size], key=cluster.tray_order)
            del names[: share * size]
            self._gone.update(members)
            self._wanted_spares[rack_id] = (
                self._wanted_spares.get(rack_id, 0) + share * spares_wanted
            )
            starts = range(0, len(members), size)
            parts += [Slice(rack_id, (*members[n : n + size],)) for n in starts]
        return parts

    def add_spares(self, part: Slice, wanted: int) -> Slice:
        if len(part.spares) >= wanted:
            return part
        free = [name for name in self._nodes(part.rack_id) if name in self._free]
        spares = free[: wanted - len(part.spares)]
        self.take(spares)
        return replace(part, spares=(*part.spares, *spares))

    def _remove(self, names: Collection[str]) -> None:
        for rack_id in {self._cluster.nodes[name].rack_id for name in names}:
            if rack_id:
                self._left[rack_id] = [name for name in self._nodes(rack_id) if name not in names]

    def _nodes(self, rack_id: str) -> list[str]:
        if rack_id not in self._left:
            cluster = self._cluster
            names = [name for name in self._pool.free_nodes(rack_id) if name not in self._gone]
            names.sort(key=cluster.tray_order)
            if self._pool is not self._free or not self._pool.is_clean(rack_id):
                names.sort(key=lambda name: (name not in self._free, self.is_degraded(name)))
            self._left[rack_id] = names
        return self._left[rack_id]


def nodes_due(cluster: ClusterView) -> list[str]:
    """Those that will be idle in a moment. One that is overdue is not counted on."""
    policy = cluster.policy
    overdue = cluster.now.serving - policy.stop_grace_seconds - policy.reconnect_seconds
    return [
        name
        for name, since in cluster.returning.items()
        if since > overdue and not (name in cluster.spares or cluster.unseated_job(name))
    ]


def idle_reserved_nodes(cluster: ClusterView, job: Job) -> list[str]:
    """The nodes reserved for the job that it could start on now."""
    return [
        name
        for name in members_of(job.destination)
        if name not in cluster.members
        and (job.spec.preemptible or name not in cluster.spares)
        and cluster.is_usable_by(job, cluster.nodes[name])
    ]


def free_nodes(cluster: ClusterView, job: Job, rack_id: str) -> list[str]:
    names = cluster.capacity.free_nodes(rack_id)
    if not (cluster.has_groups or job.choice or cluster.closing):
        return names
    names += idle_drained_nodes(cluster, job, cluster.rack_nodes.get(rack_id, ()))
    return [name for name in names if not cluster.is_barred(job, cluster.nodes[name])]


def idle_drained_nodes(
    cluster: ClusterView, job: Job, among: Iterable[str] | None = None
) -> list[str]:
    """Those that the job could start on now. No index has them."""
    if not (job.choice and job.choice.drained):
        return []
    names = job.choice.drained if among is None else job.choice.drained.intersection(among)
    return [
        node.name
        for node in cluster.known_nodes(sorted(names, key=natural))
        if node.holds
        and not (node.name in cluster.members or node.name in cluster.reserved)
        and cluster.is_usable_by(job, node)
    ]


def slices_among(cluster: ClusterView, names: Iterable[str], size: int) -> int:
    return sum(len(nodes) // size for rack_id, nodes in by_rack(cluster, names).items() if rack_id)


def free_slices(cluster: ClusterView, job: Job, size: int) -> int:
    """How many slices of this size fit on the free nodes that the job may have."""
    if not job.pinned_to:
        return cluster.capacity.slices_that_fit(size, cluster.barred(job))
    free = (node for node in cluster.known_nodes(job.pinned_to) if node.name in cluster.capacity)
    names = [node.name for node in free if not cluster.is_barred(job, node)]
    return slices_among(cluster, [*names, *idle_drained_nodes(cluster, job)], size)


def by_rack(cluster: ClusterView, names: Iterable[str]) -> dict[str, list[str]]:
    racks: dict[str, list[str]] = {}
    for name in names:
        racks.setdefault(cluster.nodes[name].rack_id or "", []).append(name)
    return racks


def slices_that_fit(cluster: ClusterView, job: Job, more: Iterable[str] = ()) -> int:
    """On free nodes, those reserved for the job, and `more`, which are neither."""
    size = job.slice_size
    fitting = free_slices(cluster, job, size)
    for rack_id, names in by_rack(cluster, [*idle_reserved_nodes(cluster, job), *more]).items():
        free = len(free_nodes(cluster, job, rack_id))
        fitting += (free + len(names)) // size - free // size
    return fitting


def fits_soon(cluster: ClusterView, job: Job, due: Iterable[str]) -> bool:
    coming = [
        name
        for name in due
        if cluster.reserved.get(name, job) is job and cluster.may_have(job, cluster.nodes[name])
    ]
    missing = len(job.missing_slices)
    return bool(coming) and slices_that_fit(cluster, job) < missing <= slices_that_fit(
        cluster, job, coming
    )


def place(cluster: ClusterView, job: Job) -> dict[int, Slice] | None:
    """All of a pending job's slices, around any that it still holds. None unless the whole fits."""
    slices = _place(cluster, job, borrows=False)
    if slices is None:
        return _place(cluster, job, borrows=True) if job.spec.preemptible else None
    degraded = _count_degraded(cluster, slices)
    for unwanted in () if job.is_promised else _better_left_out(cluster, job):
        if unwanted.isdisjoint(members_of(slices)):
            break
        better = _place(cluster, job, borrows=False, avoid=unwanted)
        if better and _count_degraded(cluster, better) <= degraded:
            return better
    return slices


def _count_degraded(cluster: ClusterView, slices: Mapping[int, Slice]) -> int:
    is_asked = cluster.closing or cluster.services
    names = members_of(slices) if is_asked else ()
    return sum(not cluster.nodes[name].is_first_choice for name in names)


def _better_left_out(cluster: ClusterView, job: Job) -> Iterator[set[str]]:
    """Ever smaller sets of nodes: those with a planned drain, and racks with other replicas."""
    closing = cluster.closing_within(job).difference(job.seats())
    crowds = replicas.by_rack(cluster, job) if job.replica else {}
    for unwanted in (closing, set()) if closing else (closing,):
        for most in sorted({*crowds.values()}):
            racks = (rack_id for rack_id, count in crowds.items() if count >= most)
            yield unwanted.union(*(cluster.rack_nodes.get(rack_id, ()) for rack_id in racks))
        yield unwanted


def _place(
    cluster: ClusterView, job: Job, *, borrows: bool, avoid: Collection[str] = ()
) -> dict[int, Slice] | None:
    missing, pool = job.missing_slices, cluster.lendable if borrows else cluster.capacity
    own = [
        *idle_reserved_nodes(cluster, job),
        *(name for part in job.slices.values() for name in part.spares),
        *pods.nodes_not_yet_left(cluster, job),
        *idle_drained_nodes(cluster, job),
    ]
    if job.pinned_to:
        idle = [*own, *filter(pool.__contains__, job.pinned_to)]
        if slices_among(cluster, idle, job.slice_size) < len(missing):
            return None
    elif not own and pool.slices_that_fit(job.slice_size) < len(missing):
        return None
    draft, held = Draft(cluster, avoid, borrows=borrows), members_of(job.slices)
    with draft.serving(job):
        if len(draft.usable(held)) < len(held):
            return None
        draft.offer(own)
        parts = draft.take_slices(len(missing), job.slice_size, job.spares_wanted)
        if parts is None:
            return None
        slices = {i: replace(s, spares=(*draft.usable(s.spares),)) for i, s in job.slices.items()}
        placed = pods.keep_places(cluster, job, dict(zip(missing, parts, strict=True)))
        for index, part in sorted(placed.items()):
            slices[index] = draft.add_spares(part, job.spares_wanted)
        return slices
