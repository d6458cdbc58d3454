"""Indexes over the records, so that no step has to look at the whole fleet.

Only `Cluster` changes these. They are never stored.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from nvl.core.state.capacity import Capacity
from nvl.core.state.checks import CheckRun
from nvl.core.state.job import Job, JobPhase, Seat
from nvl.core.state.node import Node, Rack, TaskKind
from nvl.core.state.outside_index import OutsideIndex
from nvl.core.state.queue import Queue
from nvl.core.state.records import Records


@dataclass(slots=True)
class Usage:
    """By user, the nodes of the jobs that run or are sure to."""

    members: Counter[str] = field(default_factory=Counter)
    spares: Counter[str] = field(default_factory=Counter)
    _counted: dict[str, tuple[str, int, int]] = field(default_factory=dict)

    def counts(self, job: Job) -> bool:
        return job.id in self._counted

    def put(self, job: Job) -> None:
        if before := self._counted.pop(job.id, None):
            self._add(*before, sign=-1)
        if job.counts_against_quota:
            spares = sum(len(part.spares) for part in job.slices.values())
            self._counted[job.id] = now = job.spec.user, job.spec.nodes, spares
            self._add(*now, sign=1)

    def _add(self, user: str, members: int, spares: int, *, sign: int) -> None:
        self.members[user] += sign * members
        self.spares[user] += sign * spares
        if not self.members[user]:
            del self.members[user], self.spares[user]


class Indexes:
    def __init__(self, records: Records) -> None:
        self._records = records

        #: By rack name, its NVLink domains.
        self.domains: dict[str, list[Rack]] = {}
        self._names: dict[str, tuple[str, str]] = {}
        #: By rack id.
        self.rack_nodes: dict[str, set[str]] = {}
        self._rack_of: dict[str, str] = {}
        #: By node, its `position`. Sorting is much of a placement's cost.
        self.positions: dict[str, tuple[int, str]] = {}
        self.silent: set[str] = set()
        #: The nodes of an outside scheduler's racks, and the rest.
        self.outside_nodes: set[str] = set()
        self.own_nodes: set[str] = set()
        #: By the time at which their first planned drain begins.
        self.closing: dict[float, set[str]] = {}
        self._closes_at: dict[str, float] = {}
        #: The nodes that have a task, other than a rollout's.
        self.repairing: set[str] = set()
        #: By part, such as a mount, the nodes that have a fault of it which others may share.
        self.faulty_parts: dict[str, set[str]] = {}
        self._parts_of: dict[str, list[str]] = {}

        #: By node. One is in both only while a preemptible member has borrowed it.
        self.members: dict[str, Seat] = {}
        self.spares: dict[str, Seat] = {}
        #: By node, the job for which it is reserved.
        self.reserved: dict[str, Job] = {}
        #: The nodes that any job may have.
        self.capacity = Capacity(records.racks)
        #: Those, with idle spares and reserved nodes, which a preemptible job may borrow.
        self.lendable = Capacity(records.racks)
        #: Busy or not.
        self.in_service = Capacity(records.racks)
        #: Nodes in service and running no rank, whose agent is away or stopping an old run, and
        #: since when on the serving clock.
        self.returning: dict[str, float] = {}

        self.latest_by_name: dict[str, Job] = {}
        self.pending = Queue()
        #: The rest are by job id. This one keeps a cancelled job until it has been looked for.
        self.unconfirmed: dict[str, Job] = {}
        self.unrecorded: dict[str, Job] = {}
        #: The running jobs that can be preempted.
        self.preemptible: dict[str, Job] = {}
        #: The running jobs that lack some of their GPUs.
        self.reduced: dict[str, Job] = {}
        #: The jobs that have a destination, or are leaving for another.
        self.planned: dict[str, Job] = {}
        #: The waiting jobs that may have drained nodes.
        self.awaiting_drained: dict[str, Job] = {}
        #: In order of finishing.
        self.finished: dict[str, Job] = {}
        #: Unfinished jobs: by the id of a job that they await, and by the id of their service.
        self.dependents: dict[str, dict[str, Job]] = {}
        self.replicas: dict[str, dict[str, Job]] = {}
        self._awaited_by: dict[str, tuple[str, ...]] = {}
        self.usage = Usage()

        self.outside = OutsideIndex()

        #: By node, the run of a check that has it. That keeps no job off the node.
        self.testing: dict[str, CheckRun] = {}

    def put_job(self, job: Job) -> bool:
        """Returns whether it has joined the queue or left it, or has another place there."""
        phase = job.phase
        self.usage.put(job)
        if job.number >= self.latest_by_name.get(job.name, job).number:
            self.latest_by_name[job.name] = job
        for index, belongs in (
            (self.unconfirmed, job.is_unconfirmed),
            (self.unrecorded, phase is JobPhase.UNRECORDED),
            (self.preemptible, phase is JobPhase.RUNNING and job.spec.preemptible),
            (self.reduced, job.is_reduced),
            (self.planned, job.destination or job.leaves_for),
            (self.awaiting_drained, job.is_in_queue and job.choice and job.choice.drained),
            (self.finished, phase is JobPhase.FINISHED),
        ):
            if belongs:
                index[job.id] = job
            elif job.id in index:
                del index[job.id]
        if job.replica:
            _list(self.replicas, job.replica.service_id, job, belongs=not job.is_finished)
        if job.awaits or job.id in self._awaited_by:
            self._put_dependent(job)
        return self.pending.add(job) if job.is_in_queue else self.pending.discard(job)

    def _put_dependent(self, job: Job) -> None:
        for awaited in self._awaited_by.pop(job.id, ()):
            _list(self.dependents, awaited, job, belongs=False)
        if job.awaits and not job.is_finished:
            self._awaited_by[job.id] = (*job.awaits,)
            for awaited in job.awaits:
                _list(self.dependents, awaited, job, belongs=True)

    def remove_job(self, job: Job) -> None:
        """It must have finished."""
        del self.finished[job.id]
        if self.latest_by_name.get(job.name) is job:
            del self.latest_by_name[job.name]

    def put_check_run(self, run: CheckRun) -> None:
        for name in run.nodes:
            if self.testing.get(name) is run:
                del self.testing[name]
        self.testing.update(dict.fromkeys(run.testing, run))

    def reseat(self, before: Mapping[str, Seat], after: Mapping[str, Seat]) -> list[str]:
        """Returns the nodes whose seats have changed."""
        changed = {}
        for name, seat in before.items():
            if after.get(name) != seat:
                changed[name] = (self.spares if seat.rank is None else self.members).pop(name)
        for name, seat in after.items():
            if name in changed or name not in before:
                index = self.spares if seat.rank is None else self.members
                assert name not in index, f"{name} would have two owners"
                changed[name] = index[name] = seat
        return [*changed]

    def reserve(self, job: Job, before: Iterable[str], after: Iterable[str]) -> None:
        for name in before:
            del self.reserved[name]
        for name in after:
            assert name not in self.reserved, f"{name} would be reserved for two jobs"
            self.reserved[name] = job

    def put_rack(self, rack: Rack) -> bool:
        """Returns whether its name or label is new."""
        self.capacity.relist(rack.id)
        self.lendable.relist(rack.id)
        if self._names.get(rack.id) == (rack.name, rack.label):
            return False
        self._drop_name(rack)
        self._names[rack.id] = rack.name, rack.label
        self.domains[rack.name] = [*self.domains.get(rack.name, ()), rack]
        # Free nodes are listed by their rack's name.
        for name in self.rack_nodes.setdefault(rack.id, set()):
            self._unlist(name)
        return True

    def remove_rack(self, rack: Rack) -> None:
        self._drop_name(rack)
        del self.rack_nodes[rack.id]

    def _drop_name(self, rack: Rack) -> None:
        if names := self._names.pop(rack.id, None):
            others = [other for other in self.domains.pop(names[0]) if other.id != rack.id]
            if others:
                self.domains[names[0]] = others

    def put_node(self, node: Node) -> None:
        name = node.name
        self.positions[name] = node.position
        if self._rack_of.get(name) != node.rack_id:
            self._leave_rack(name)
            if node.rack_id is not None:
                self._rack_of[name] = node.rack_id
                self.rack_nodes[node.rack_id].add(name)
        is_repairing = node.task and node.task.kind is not TaskKind.MAINTENANCE
        for index, belongs in ((self.silent, node.silent), (self.repairing, is_repairing)):
            index.add(name) if belongs else index.discard(name)
        if node.host_findings or name in self._parts_of:
            self._put_parts(name, [p for p, f in node.host_findings.items() if f.settle_seconds])

    def put_closing(self, name: str, at: float | None) -> bool:
        """Returns whether that is news."""
        before = self._closes_at.pop(name, None)
        if before is not None:
            self.closing[before].remove(name)
            if not self.closing[before]:
                del self.closing[before]
        if at is not None:
            self._closes_at[name] = at
            self.closing.setdefault(at, set()).add(name)
        return at != before

    def _put_parts(self, name: str, parts: list[str]) -> None:
        for part in self._parts_of.pop(name, ()):
            self.faulty_parts[part].remove(name)
            if not self.faulty_parts[part]:
                del self.faulty_parts[part]
        for part in parts:
            self.faulty_parts.setdefault(part, set()).add(name)
            self._parts_of[name] = parts

    def remove_node(self, name: str) -> None:
        self._put_parts(name, [])
        self.put_closing(name, None)
        self._leave_rack(name)
        del self.positions[name]
        for index in (self.silent, self.outside_nodes, self.own_nodes):
            index.discard(name)
        self.returning.pop(name, None)

    def _leave_rack(self, name: str) -> None:
        if (rack_id := self._rack_of.pop(name, None)) is not None:
            self.rack_nodes[rack_id].remove(name)
            self._unlist(name)

    def _unlist(self, name: str) -> None:
        for index in (self.capacity, self.lendable, self.in_service):
            index.discard(name)

    def list_busy(self, name: str) -> None:
        self.capacity.discard(name)
        self.lendable.discard(name)
        self.returning.pop(name, None)

    def list_free(self, node: Node, *, is_schedulable: bool) -> bool:
        """Returns whether the node has newly become one that some job could have."""
        name, rack, is_news = node.name, self._records.racks.get(node.rack_id or ""), False
        reserved_for = self.reserved.get(name)
        is_idle = is_schedulable and name not in self.members
        for index, belongs in (
            (self.capacity, is_idle and name not in self.spares and reserved_for is None),
            (self.lendable, is_idle and not (reserved_for and reserved_for.is_promised)),
        ):
            if belongs and rack:
                is_news |= index.add(name, rack.id, rack.name, clean=node.is_first_choice)
            else:
                index.discard(name)
        return is_news

    def list_in_service(
        self, node: Node, serving: float, *, is_in_service: bool, is_schedulable: bool
    ) -> bool:
        """Returns whether the node has entered or left service, or will now be free soon."""
        name, rack_id = node.name, node.rack_id if is_in_service else None
        (self.outside_nodes if node.is_outside else self.own_nodes).add(name)
        (self.own_nodes if node.is_outside else self.outside_nodes).discard(name)
        was_returning = name in self.returning
        if rack_id and not is_schedulable and name not in self.members:
            self.returning.setdefault(name, serving)
        else:
            self.returning.pop(name, None)
        if rack_id:
            is_new = self.in_service.add(name, rack_id, "", clean=True)
            return is_new or (name in self.returning and not was_returning)
        was_listed = name in self.in_service
        self.in_service.discard(name)
        return was_listed


def _list(index: dict[str, dict[str, Job]], key: str, job: Job, *, belongs: bool) -> None:
    if belongs:
        index.setdefault(key, {})[job.id] = job
    elif key in index:
        index[key].pop(job.id, None)
        if not index[key]:
            del index[key]
