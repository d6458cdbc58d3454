"""Choosing racks and nodes. Nothing here changes the cluster."""

from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import replace

from nvl.core.capacity import Room
from nvl.core.cluster import Cluster
from nvl.core.job import Job, Slice
from nvl.core.node import Health, natural


class Draft:
    """A plan in the making: hands out each available node at most once."""

    def __init__(self, cluster: Cluster, avoid: Collection[str] = ()) -> None:
        self._cluster = cluster
        self._gone = set(avoid)
        # What is left, best first, in each rack where the draft differs from the cluster's index.
        self._left: dict[str, list[str]] = {}
        # Spares that the slices placed so far hope for, by rack.
        self._hoped: Counter[str] = Counter()
        for name in avoid:
            if rack_id := cluster.nodes[name].rack_id:
                self._nodes(rack_id)

    def offer(self, spares: Iterable[str]) -> None:
        """Let these spares be handed out too, after their racks' free nodes."""
        for name in self.usable(spares):
            rack_id = self._cluster.nodes[name].rack_id
            if rack_id and name not in self._nodes(rack_id):
                self._left[rack_id].append(name)

    def withdraw(self, spares: Iterable[str]) -> None:
        """Undo `offer` for those that were not taken."""
        self._remove(set(spares))

    def usable(self, names: Iterable[str]) -> list[str]:
        cluster = self._cluster
        return [
            n for n in names if n not in self._gone and cluster.is_schedulable(cluster.nodes[n])
        ]

    def available(self, rack_id: str) -> list[str]:
        return list(self._nodes(rack_id))

    def is_degraded(self, name: str) -> bool:
        return self._cluster.nodes[name].health is Health.DEGRADED

    def take(self, names: Collection[str]) -> None:
        self._gone.update(names)
        self._remove(names)

    def take_slice(self, size: int, spares_wanted: int) -> Slice | None:
        """Members in the rack that fits best. Spares come later, once all members have a place."""
        rooms = dict(self._cluster.capacity.one_rack_of_each_room(skip=self._left))
        for rack_id, names in self._left.items():
            if len(names) >= size:
                rooms[rack_id] = Room(len(names), sum(not self.is_degraded(n) for n in names))

        def fit(rack_id: str) -> tuple[int, int, int, str]:
            room = rooms[rack_id]
            left_over = room.free - size - self._hoped[rack_id]
            degraded_members = max(0, size - room.clean)
            spares_missing = max(0, spares_wanted - left_over)
            name = natural(self._cluster.rack_name(rack_id))
            return degraded_members, spares_missing, left_over, name

        best = min((r for r, room in rooms.items() if room.free >= size), key=fit, default=None)
        if best is None:
            return None
        members = sorted(self._nodes(best)[:size], key=self._cluster.tray_order)
        self.take(members)
        self._hoped[best] += spares_wanted
        return Slice(best, tuple(members))

    def add_spares(self, part: Slice, wanted: int) -> Slice:
        free = [name for name in self._nodes(part.rack_id) if name in self._cluster.capacity]
        spares = free[: max(0, wanted - len(part.spares))]
        self.take(spares)
        return replace(part, spares=(*part.spares, *spares))

    def _remove(self, names: Collection[str]) -> None:
        for rack_id in {self._cluster.nodes[name].rack_id for name in names}:
            if rack_id:
                self._left[rack_id] = [name for name in self._nodes(rack_id) if name not in names]

    def _nodes(self, rack_id: str) -> list[str]:
        if rack_id not in self._left:
            self._left[rack_id] = sorted(
                (n for n in self._cluster.capacity.free_nodes(rack_id) if n not in self._gone),
                key=lambda name: (self.is_degraded(name), self._cluster.tray_order(name)),
            )
        return self._left[rack_id]


def nodes_due(cluster: Cluster) -> Counter[str]:
    """By rack, how many nodes will be free in a moment. One that is overdue is not counted on."""
    policy = cluster.policy
    overdue = cluster.now.serving - policy.stop_grace_seconds - policy.reconnect_seconds
    return Counter(
        rack_id
        for name, since in cluster.returning.items()
        if since > overdue
        and name not in cluster.seats
        and (rack_id := cluster.nodes[name].rack_id)
    )


def fits_soon(cluster: Cluster, job: Job, due: Counter[str]) -> bool:
    size, gained = job.slice_size, 0
    for rack_id, count in due.items():
        free = len(cluster.capacity.free_nodes(rack_id))
        gained += (free + count) // size - free // size
    missing = job.slice_count - len(job.slices)
    return gained > 0 and cluster.capacity.slices_that_fit(size) + gained >= missing


def place(cluster: Cluster, job: Job) -> dict[int, Slice] | None:
    """All of a pending job's slices, around any that it has kept. None unless the whole fits."""
    missing = [index for index in range(job.slice_count) if index not in job.slices]
    kept_spares = [name for part in job.slices.values() for name in part.spares]
    if not kept_spares and cluster.capacity.slices_that_fit(job.slice_size) < len(missing):
        return None
    draft = Draft(cluster)
    kept_members = [name for part in job.slices.values() for name in part.members]
    if len(draft.usable(kept_members)) < len(kept_members):
        return None
    draft.offer(kept_spares)
    parts = []
    for _ in missing:
        part = draft.take_slice(job.slice_size, job.spares_wanted)
        if part is None:
            return None
        parts.append(part)
    parts.sort(key=lambda part: natural(cluster.rack_name(part.rack_id)))
    slices = {i: replace(s, spares=(*draft.usable(s.spares),)) for i, s in job.slices.items()}
    for index, part in zip(missing, parts, strict=True):
        slices[index] = draft.add_spares(part, job.spares_wanted)
    return slices
