"""The controller's whole state: the stored records, and the indexes derived from them."""

from collections import deque
from collections.abc import Iterable, Mapping

from nvl.core.state.agenda import Agenda
from nvl.core.state.capacity import Capacity
from nvl.core.state.events import CONTROLLER, Event, EventKind
from nvl.core.state.incidents import Incidents
from nvl.core.state.inputs import Instant, NotFound
from nvl.core.state.job import Job, JobPhase, JobState, Seat, Slice, members_of
from nvl.core.state.node import Chassis, Contact, Exit, Node, Rack, Tray
from nvl.core.state.policy import Policy
from nvl.core.state.queue import Queue
from nvl.core.state.records import (
    Alert,
    Brakes,
    Changes,
    Counters,
    Holder,
    Incident,
    Record,
    Token,
    name_of,
)
from nvl.core.state.site import Site
from nvl.core.state.transient import DefragSearch, Outage, Start, Trouble, Usage

_KEPT_OUTAGES = 64


class Cluster:
    """Change it only through `step`. Code inside a step calls `save` on each record it changes."""

    def __init__(
        self,
        policy: Policy,
        now: Instant,
        records: Iterable[Record] = (),
        contacts: Mapping[str, Contact] | None = None,
        start: Start | None = None,
    ) -> None:
        """`contacts` and `start` are those of the cluster that this one replaces within a term."""
        self.policy = policy
        self.now = now
        self.changes = Changes()

        self.counters = Counters()
        self.brakes = Brakes()
        self.site = Site()
        self.racks: dict[str, Rack] = {}
        self.chassis: dict[str, Chassis] = {}
        self.trays: dict[str, Tray] = {}
        self.nodes: dict[str, Node] = {}
        #: Oldest first.
        self.jobs: dict[str, Job] = {}
        self.alerts: dict[str, Alert] = {}
        self.incidents = Incidents()
        self.tokens: dict[str, Token] = {}
        self.holders: dict[str, Holder] = {}

        self.contacts: dict[str, Contact] = {}
        #: Stored nodes whose agents have not called this controller yet.
        self.unheard: set[str] = set()
        self.silent: set[str] = set()
        #: The nodes that are running a task, and those that wait for their turn to.
        self.repairing: set[str] = set()
        self.awaiting_repair: dict[str, None] = {}
        self.troubles: dict[str, Trouble] = {}
        self.outages: deque[Outage] = deque(maxlen=_KEPT_OUTAGES)
        #: By node, a job that left it, and of which this step has news for the node's alerts.
        self.displaced: dict[str, Job] = {}
        self.rack_nodes: dict[str, set[str]] = {}
        self._positions: dict[str, tuple[int, str]] = {}
        #: A key to sort names by. It is kept ready, as sorting is much of a placement's cost.
        self.tray_order = self._positions.__getitem__
        #: A node is in both only while a preemptible member has borrowed it.
        self.members: dict[str, Seat] = {}
        self.spares: dict[str, Seat] = {}
        #: By node, the job whose destination it is.
        self.claims: dict[str, Job] = {}
        #: Nodes that any job may have; and those, with idle spares and kept nodes, for borrowers.
        self.capacity, self.lendable = Capacity(self.racks), Capacity(self.racks)
        #: Busy or not.
        self.in_service = Capacity(self.racks)
        #: Nodes in service and running no rank, whose agent is away or stopping an old run, and
        #: since when on the serving clock.
        self.returning: dict[str, float] = {}
        #: Racks whose free nodes are being left for a waiting job instead of becoming spares.
        self.racks_short_of_spares: dict[str, None] = {}
        self.pending = Queue()
        self.unconfirmed: dict[str, Job] = {}
        #: When to look for those again, on the serving clock.
        self.ask_history_at = 0.0
        #: Agents have shown that the store is older than what they were last told.
        self.has_gone_back = False
        #: The unfinished jobs that only agents have told of.
        self.unrecorded: dict[str, Job] = {}
        #: The running jobs that give way.
        self.preemptible: dict[str, Job] = {}
        #: The running jobs that lack some of their GPUs.
        self.reduced: dict[str, Job] = {}
        #: The jobs that have a destination, or are leaving for another.
        self.planned: dict[str, Job] = {}
        #: By waiting job, when nodes were last chosen to be kept for it, on the serving clock.
        self.kept_at: dict[str, float] = {}
        self.defrag_search: DefragSearch | None = None
        #: None after a change to any job.
        self.usage: Usage | None = None
        #: The jobs whose nodes this step has changed.
        self.reseated: dict[str, Job] = {}
        #: In order of finishing.
        self.finished: dict[str, None] = {}
        self.latest_by_name: dict[str, Job] = {}

        self.nodes_to_review = Agenda()
        self.nvlink_to_review = Agenda()
        self.jobs_to_review = Agenda()
        #: Racks that gained a free node or lost a spare.
        self.racks_to_review = Agenda()
        self.queue_to_review = Agenda()
        self.queue_changed = True
        #: How many more waiting jobs this step may serve, and whether some were left for the next.
        self.queue_allowance, self.queue_is_unfinished = 0, False
        self._load(records, contacts or {})
        self.start = start or Start(now.unix, self.counters.last_event_at)

    def _load(self, records: Iterable[Record], contacts: Mapping[str, Contact]) -> None:
        jobs = []
        for record in records:
            if isinstance(record, Job):
                jobs.append(record)
            else:
                self._shelve(record)
        for job in sorted(jobs, key=lambda job: job.number):
            self.add_job(job)
            self.jobs_to_review.add(job.id)
            if not job.is_finished:
                self._seat(job.seats())
                self.claims |= dict.fromkeys(members_of(job.destination), job)
                self._index_job(job)
        ended = sorted((job for job in jobs if job.is_finished), key=lambda j: j.finished_at or 0)
        self.finished = {job.id: None for job in ended}
        for name, node in self.nodes.items():
            self.contacts[name] = contacts.get(name) or Contact(
                self.now.serving, live_jobs=frozenset(self.with_own_job(name, node.silent_with))
            )
            if name not in contacts and not node.silent:
                self.unheard.add(name)
            if node.rack_id is not None:
                self.rack_nodes.setdefault(node.rack_id, set()).add(name)
            if node.silent:
                self.silent.add(name)
            if node.task:
                self.repairing.add(name)
            self.reindex(node)
            self.nodes_to_review.add(name)

    def _shelve(self, record: Record) -> None:
        match record:
            case Counters():
                self.counters = record
            case Brakes():
                self.brakes = record
            case Site():
                self.site = record
            case Rack():
                self.racks[record.id] = record
                self.nvlink_to_review.add(record.id)
            case Chassis():
                self.chassis[record.serial] = record
            case Tray():
                self.trays[record.serial] = record
            case Node():
                self.nodes[record.name] = record
                self._positions[record.name] = record.position
            case Alert():
                self.alerts[record.key] = record
            case Incident():
                self.incidents.add(record)
            case Token():
                self.tokens[record.digest] = record
            case Holder():
                self.holders[record.identity] = record

    # Questions

    @property
    def has_more_to_do(self) -> bool:
        """Whether to step again at once: long work is done in parts, with faults heard between."""
        return self.queue_is_unfinished or (
            self.defrag_search is not None and self.defrag_search.search is not None
        )

    def node(self, name: str) -> Node:
        if name not in self.nodes:
            raise NotFound(f"no node is named {name[:80]!r}; `nvlctl node list` shows them")
        return self.nodes[name]

    def job(self, name_or_id: str) -> Job:
        job = self.jobs.get(name_or_id) or self.latest_by_name.get(name_or_id)
        if job is None:
            raise NotFound(f"no job is named {name_or_id[:80]!r}; `nvlctl job list` shows them")
        return job

    def domains(self, rack_name: str) -> list[Rack]:
        """One, unless the rack is partitioned."""
        racks = [rack for rack in self.racks.values() if rack.name == rack_name]
        if not racks:
            raise NotFound(f"no rack is named {rack_name[:80]!r}; `nvlctl topology` shows them")
        return racks

    def racks_by_name(self) -> dict[str, Rack]:
        """Of a partitioned rack's domains, one that is out of service stands for all."""
        racks = sorted(self.racks.values(), key=lambda rack: rack.fault is not None)
        return {rack.name: rack for rack in racks}

    def rack(self, name: str) -> Rack:
        return sorted(self.domains(name), key=lambda rack: rack.fault is not None)[-1]

    def nodes_in(self, rack_name: str) -> list[Node]:
        """Of all its domains, in tray order."""
        names = [name for rack in self.domains(rack_name) for name in self.rack_nodes[rack.id]]
        return [self.nodes[name] for name in sorted(names, key=self.tray_order)]

    def nodes_of(self, rack_id: str) -> list[Node]:
        """In tray order."""
        return [self.nodes[name] for name in sorted(self.rack_nodes[rack_id], key=self.tray_order)]

    def rack_name(self, rack_id: str) -> str:
        rack = self.racks.get(rack_id)
        return rack.name if rack else rack_id

    def seat(self, node: str) -> Seat | None:
        """A lent spare's is its borrower's."""
        return self.members.get(node) or self.spares.get(node)

    def occupant(self, node: str) -> Job | None:
        seat = self.seat(node)
        return self.jobs[seat.job_id] if seat else None

    def lender(self, node: str) -> Job | None:
        """The job whose spare it is, lent or not."""
        seat = self.spares.get(node)
        return self.jobs[seat.job_id] if seat else None

    def running_rank(self, node: str) -> tuple[Job, int] | None:
        seat = self.members.get(node)
        if seat is None or seat.rank is None or self.jobs[seat.job_id].state != JobState.RUNNING:
            return None
        return self.jobs[seat.job_id], seat.rank

    def unseated_job(self, node: str) -> Job | None:
        """A job that runs there, and of which the store has no current record."""
        if not (self.unrecorded or self.unconfirmed):
            return None
        for job_id in sorted(self.contacts[node].live_jobs):
            job = self.unrecorded.get(job_id) or self.unconfirmed.get(job_id)
            if job and not job.is_finished:
                return job
        return None

    def with_own_job(self, node: str, job_ids: Iterable[str]) -> list[str]:
        """These, and the job that the node has been told to run, unless that run has ended."""
        running = self.running_rank(node)
        own = [running[0].id] if running and not self.exit_of(*running) else []
        return sorted({*job_ids, *own})

    def is_heard(self, node: str) -> bool:
        """It has missed no more than one heartbeat."""
        contact = self.contacts[node]
        quiet = self.now.serving - contact.heard_at
        return contact.connected and quiet <= self.policy.silence_seconds / 2

    def exit_of(self, job: Job, rank: int) -> Exit | None:
        """How the rank's present run ended, if it has."""
        end = self.nodes[job.ranks[rank]].exit
        return end if end and end.is_of(job.id, job.launches[rank], job.spec.user) else None

    def is_schedulable(self, node: Node) -> bool:
        contact, seat = self.contacts[node.name], self.seat(node.name)
        own = {seat.job_id} if seat else set()
        return node.in_service and contact.connected and contact.live_jobs <= own

    # Changes

    def save(self, record: Record) -> None:
        self.changes.records[type(record), name_of(record)] = record
        if isinstance(record, Job):
            self.usage = None
        elif isinstance(record, Node):
            self._positions[record.name] = record.position

    def delete(self, record: Record) -> None:
        self.changes.records[type(record), name_of(record)] = None

    def log(
        self,
        kind: EventKind,
        message: str,
        *,
        actor: str = CONTROLLER,
        evidence: str = "",
        job: Job | None = None,
        nodes: Iterable[str] = (),
    ) -> None:
        if not self.counters.first_event_at:
            self.counters.first_event_at = self.now.unix
        self.counters.event += 1
        self.counters.last_event_at = self.now.unix
        self.save(self.counters)
        number, at = self.counters.event, self.now.unix
        name, job_id = (job.name, job.id) if job else (None, None)
        event = Event(number, at, actor, kind, message, evidence, name, (*nodes,), job_id)
        self.changes.events.append(event)
        for incident in self.incidents.witness(event):
            self.save(incident)

    def reassign(self, nodes: Iterable[str], *, urgent: bool = False) -> None:
        if urgent:
            self.changes.is_urgent = True
            self.changes.reassigned = dict.fromkeys(nodes) | self.changes.reassigned
        else:
            self.changes.reassigned.update(dict.fromkeys(nodes))

    def has_elapsed(self, remaining_seconds: float, agenda: Agenda, name: str) -> bool:
        """Whether a wait is over. If not, `name` is reviewed again when it will be."""
        if remaining_seconds > 1e-6:
            agenda.add_at(name, self.now.serving + remaining_seconds)
            return False
        return True

    def add_job(self, job: Job) -> None:
        self.jobs[job.id] = job
        if job.number >= self.latest_by_name.get(job.name, job).number:
            self.latest_by_name[job.name] = job
        if job.is_unconfirmed:
            self.unconfirmed[job.id] = job
        elif job.phase is JobPhase.UNRECORDED:
            self.unrecorded[job.id] = job
        elif job.is_in_queue:
            self.pending.add(job)
            self.queue_changed = True

    def leave_queue(self, job: Job) -> None:
        """Free nodes that were being left for it may now become spares."""
        self.kept_at.pop(job.id, None)
        self.unrecorded.pop(job.id, None)
        if self.defrag_search and self.defrag_search.job_id == job.id:
            self.defrag_search = None
        if self.pending.discard(job):
            self.queue_changed = True
            for rack_id in self.racks_short_of_spares:
                self.racks_to_review.add(rack_id)

    def job_changed(self, job: Job) -> None:
        """Call after changing its state, or its part in a plan."""
        self._index_job(job)
        self.reseated[job.id] = job
        self.save(job)

    def _index_job(self, job: Job) -> None:
        gives_way = job.spec.preemptible and job.state is JobState.RUNNING
        is_planned = bool(job.destination or job.leaves_for)
        for index, belongs in (
            (self.preemptible, gives_way),
            (self.planned, is_planned),
            (self.reduced, job.is_reduced),
        ):
            if belongs:
                index[job.id] = job
            else:
                index.pop(job.id, None)

    def set_slices(self, job: Job, slices: Mapping[int, Slice]) -> None:
        """The only way in which nodes change hands."""
        before = job.seats()
        job.slices = dict(sorted(slices.items()))
        after = job.seats()
        changed = [name for name in before | after if before.get(name) != after.get(name)]
        for name in changed:
            if seat := before.get(name):
                del (self.spares if seat.rank is None else self.members)[name]
        self._seat({name: after[name] for name in changed if name in after})
        for name in changed:
            self.reindex(self.nodes[name])
        self.reassign(changed)
        self.job_changed(job)

    def _seat(self, seats: Mapping[str, Seat]) -> None:
        for name, seat in seats.items():
            index = self.spares if seat.rank is None else self.members
            assert name not in index, f"{name} would have two owners"
            index[name] = seat

    def set_destination(
        self, job: Job, slices: Mapping[int, Slice], *, is_promised: bool = False
    ) -> None:
        """The only way in which nodes are kept for a job, or let go."""
        before, after = members_of(job.destination), members_of(slices)
        job.destination, job.is_promised = dict(slices), is_promised and bool(slices)
        for name in before:
            del self.claims[name]
        for name in after:
            assert name not in self.claims, f"{name} would be kept for two jobs"
            self.claims[name] = job
        for name in dict.fromkeys(before + after):
            self.reindex(self.nodes[name])
        self.job_changed(job)

    def reindex(self, node: Node) -> None:
        """Call after changing anything that bears on whether the node can take work."""
        ours, rack = self.policy.nvlctl_racks, self.racks.get(node.rack_id or "")
        node.is_slurms = ours is not None and not (rack and rack.label in ours)
        name, schedulable = node.name, self.is_schedulable(node)
        claimant = self.claims.get(name)
        is_idle = schedulable and name not in self.members
        for index, belongs in (
            (self.capacity, is_idle and name not in self.spares and claimant is None),
            (self.lendable, is_idle and not (claimant and claimant.is_promised)),
        ):
            if not belongs or node.rack_id is None:
                index.discard(name)
            elif index.add(
                name, node.rack_id, self.rack_name(node.rack_id), clean=node.is_first_choice
            ):
                self.queue_changed = True
                self.racks_to_review.add(node.rack_id)
                for job_id in self.reduced:
                    self.jobs_to_review.add(job_id)
        if node.in_service and node.rack_id:
            self.queue_changed |= self.in_service.add(name, node.rack_id, "", clean=True)
        elif name in self.in_service:
            self.in_service.discard(name)
            self.queue_changed = True
        self.queue_changed |= claimant is not None
        if node.in_service and not schedulable and name not in self.members:
            self.returning.setdefault(name, self.now.serving)
        else:
            self.returning.pop(name, None)

    def unlist(self, name: str) -> None:
        """Call when the node leaves its rack."""
        for index in (self.capacity, self.lendable, self.in_service):
            index.discard(name)

    def forget_node(self, node: Node) -> None:
        """It must have left its job, its rack and any plan."""
        name = node.name
        del self.nodes[name], self.contacts[name], self._positions[name]
        self.delete(node)
        self.unlist(name)
        self.incidents.forget_node(name)
        for names in (self.unheard, self.silent):
            names.discard(name)
        for index in (self.returning, self.awaiting_repair, self.displaced):
            index.pop(name, None)
        self.queue_changed = True

    def node_changed(self, node: Node) -> None:
        """Have the node and the jobs that have it looked at again."""
        self.reindex(node)
        self.nodes_to_review.add(node.name)
        for seat in filter(None, (self.members.get(node.name), self.spares.get(node.name))):
            self.jobs_to_review.add(seat.job_id)
            self.queue_changed |= seat.job_id in self.pending
