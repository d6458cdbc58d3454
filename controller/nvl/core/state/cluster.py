"""The cluster as a step changes it.

Code changes a record and then calls `save`. That stores it, brings the indexes up to date, has
whatever depends on it looked at again, and sends new assignments to the agents that it concerns.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple, Self

from nvl.core.state.checks import CheckRun
from nvl.core.state.events import CONTROLLER, Event, EventKind
from nvl.core.state.group import GroupContact
from nvl.core.state.indexes import Indexes
from nvl.core.state.inputs import Instant
from nvl.core.state.job import Job, JobState, Slice, members_of
from nvl.core.state.node import Contact, Node, Rack
from nvl.core.state.outside_job import OutsideJob
from nvl.core.state.policy import Policy
from nvl.core.state.records import Brakes, Changes, Record, Records, name_of
from nvl.core.state.rollout import Rollout
from nvl.core.state.service import Service
from nvl.core.state.transient import Start, Transient
from nvl.core.state.view import ClusterView
from nvl.core.state.work_lists import EVERY_RACK, ROLLOUT, WorkLists
from nvl.options.spec import JobSpec


class _SavedJob(NamedTuple):
    """What `save` compares, to tell whom a change to a job concerns."""

    spec: JobSpec
    #: Everything that its members' assignments depend on.
    told: object

    @classmethod
    def of(cls, job: Job) -> Self:
        warning, has_standbys = (
            (job.notice, job.warned_at),
            job.spec.warm_spares and job.reports_steps,
        )
        told = (
            job.phase,
            job.generation,
            warning,
            job.checkpoint_request,
            job.sharding,
            has_standbys,
            job.replica and job.replica.left_at,
        )
        return cls(job.spec, told)


class Cluster(ClusterView):
    """Change it only through `step`."""

    def __init__(
        self,
        policy: Policy,
        now: Instant,
        records: Iterable[Record] = (),
        contacts: Mapping[str, Contact] | None = None,
        start: Start | None = None,
        groups: Mapping[str, GroupContact] | None = None,
    ) -> None:
        """The last three are those of the cluster that this one replaces within a term."""
        self._records = stored = Records(records)
        self.transient = Transient(start or Start(now.unix, stored.counters.last_event_at))
        super().__init__(policy, now, stored, Indexes(stored), self.transient)
        self.work = WorkLists()
        self.changes = Changes()
        self._saved_jobs: dict[str, _SavedJob] = {}
        self._saved_brakes = self.brakes.flags
        self.set_time(now)
        self.transient.groups.update(
            item for item in (groups or {}).items() if item[0] in self.jobs
        )
        self._load(contacts or {})

    def _load(self, contacts: Mapping[str, Contact]) -> None:
        for rack in self.racks.values():
            self._follow_rack(rack)
        for job in self.jobs.values():
            if not job.is_finished:
                self._indexes.reseat({}, job.seats())
                self._indexes.reserve(job, (), members_of(job.destination))
            self._follow_job(job)
        for job in sorted(self.finished.values(), key=lambda job: job.finished_at or 0):
            self._indexes.finished[job.id] = self._indexes.finished.pop(job.id)
        for outside in sorted(self.outside_jobs.values(), key=lambda j: j.had_nodes_until or 0):
            self._follow_outside_job(outside)
        for run in self.check_runs.values():
            self._follow_check_run(run)
        for service_id in self.services:
            self.work.services.add(service_id)
        self.work.checks.add(EVERY_RACK)
        for name, node in self.nodes.items():
            self.transient.contacts[name] = contacts.get(name) or Contact(
                self.now.serving, live_jobs=frozenset(self.with_own_job(name, node.silent_with))
            )
            if name not in contacts and not node.silent:
                self.transient.unheard.add(name)
            self._follow_node(node)
        for part in self.faulty_parts:
            self.work.parts.add(part)
        self.changes = Changes()

    def set_policy(self, policy: Policy) -> None:
        self.policy, self.has_groups = policy, policy.has_groups
        self._wake_withheld()

    def follow_schedulers(self) -> None:
        """Call when racks may have changed theirs. Their jobs must be seen to before the queue."""
        for node in self.nodes.values():
            self._relist(node)
            self._wake_jobs_on(node.name)

    def set_time(self, now: Instant) -> None:
        self.now = now
        self.work.set_time(now.serving)

    @property
    def has_more_to_do(self) -> bool:
        """Whether to step again soon: long work is done in parts, with faults heard between."""
        return self.is_in_a_hurry or bool(self.work.backlog)

    @property
    def is_in_a_hurry(self) -> bool:
        """A waiting job depends on that work."""
        searches = self.defrag_searches.values()
        return self.work.queue_is_unfinished or any(each.search is not None for each in searches)

    def save(self, record: Record) -> None:
        """Call after making or changing any record."""
        name = name_of(record)
        self._records.put(name, record)
        self.changes.records[type(record), name] = record
        if isinstance(record, Node):
            self._follow_node(record)
        elif isinstance(record, Job):
            self._follow_job(record)
        elif isinstance(record, OutsideJob):
            self._follow_outside_job(record)
        elif isinstance(record, Rack):
            self._follow_rack(record)
        elif isinstance(record, CheckRun):
            self._follow_check_run(record)
        elif isinstance(record, Service):
            self.work.services.add(record.id)
        elif isinstance(record, Rollout):
            self.work.rollout.add(ROLLOUT)
        elif isinstance(record, Brakes):
            self._follow_brakes(record)

    def save_bookkeeping(self, node: Node) -> None:
        """In place of `save`, for a change that concerns neither the node's jobs nor its agent.

        An upgrade or a storm of Xids changes every node, and must not cost a look at a whole job
        for each one.
        """
        self.changes.records[Node, node.name] = node
        self.work.nodes.add(node.name)

    def delete(self, record: Record) -> None:
        """A job must have finished, a rack be empty, and a node have left its job and any plan."""
        name = name_of(record)
        self._records.remove(name, record)
        self.changes.records[type(record), name] = None
        self.changes.deleted.append(record)
        if isinstance(record, Job | OutsideJob) and name in self.stacks:
            self.delete(self.stacks[name])
        if isinstance(record, Node):
            self._forget_node(record)
        elif isinstance(record, Job):
            self._indexes.remove_job(record)
            del self._saved_jobs[name]
            self.work.changed_jobs.pop(name, None)
        elif isinstance(record, OutsideJob):
            self.outside.remove(record)
        elif isinstance(record, Rack):
            self._indexes.remove_rack(record)

    def set_slices(self, job: Job, slices: Mapping[int, Slice]) -> None:
        """The only way in which nodes change hands. It saves the job."""
        before = job.seats()
        job.slices = dict(sorted(slices.items()))
        changed = self._indexes.reseat(before, job.seats())
        for name in changed:
            # To give a node a rank is most of a placement, and changes nothing but its being free.
            if name in self.members:
                self._indexes.list_busy(name)
            else:
                self._list(self.nodes[name])
        self._wake_for_nodes(changed)
        self.reassign(changed)
        self.work.queue_changed |= bool(changed) and job.is_in_queue
        self._note_holdings(job)
        self.save(job)

    def _note_holdings(self, job: Job) -> None:
        nodes, parts = self.nodes, job.slices.values()
        members = sum([len(nodes[name].hardware.gpus) for part in parts for name in part.members])
        spares = sum([len(nodes[name].hardware.gpus) for part in parts for name in part.spares])
        working = members if job.state is JobState.RUNNING else 0
        job.holdings.note(self.now.unix, working, members - working + spares)

    def set_destination(
        self, job: Job, slices: Mapping[int, Slice], *, is_promised: bool = False
    ) -> None:
        """The only way in which nodes are reserved for a job, or let go. It saves the job."""
        before, after = members_of(job.destination), members_of(slices)
        job.destination, job.is_promised = dict(slices), is_promised and bool(slices)
        self._indexes.reserve(job, before, after)
        for name in dict.fromkeys(before + after):
            self._relist(self.nodes[name])
        self.work.queue_changed = True
        self.save(job)

    @contextmanager
    def changing_contact(self, node: Node) -> Iterator[Contact]:
        """Use this to change a node's contact.

        It is not stored, but has the same effects as `save`.
        """
        contact = self.contacts[node.name]
        for_jobs = self._seen_by_jobs(node)
        for_rack = contact.imex_running, contact.answered_inquiry
        yield contact
        self._relist(node)
        self.work.nodes.add(node.name)
        # Most reports only say that a run has started. They must not cost a look at the whole job.
        if for_jobs != self._seen_by_jobs(node):
            self._wake_jobs_on(node.name)
        if node.rack_id and for_rack != (contact.imex_running, contact.answered_inquiry):
            self.work.racks.add(node.rack_id)

    def log(
        self,
        kind: EventKind,
        message: str,
        *,
        actor: str = CONTROLLER,
        evidence: str = "",
        job: Job | OutsideJob | None = None,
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
        for incident in self.incidents.record(event):
            self.save(incident)

    def reassign(self, nodes: Iterable[str], *, urgent: bool = False) -> None:
        """Have these nodes' agents sent their assignments.

        `urgent` means that a job is waiting for them.
        """
        if urgent:
            self.changes.is_urgent = True
            self.changes.reassigned = dict.fromkeys(nodes) | self.changes.reassigned
        else:
            self.changes.reassigned.update(dict.fromkeys(nodes))

    # What follows from each change

    def _follow_node(self, node: Node) -> None:
        name = node.name
        if name not in self.contacts:
            self.transient.contacts[name] = Contact(self.now.serving)
        if name in self.repairing and not node.task:
            self._wake_repairs()
        self._indexes.put_node(node)
        closes_at = min((planned.starts_at for planned in node.planned_holds), default=None)
        self.work.queue_changed |= self._indexes.put_closing(name, closes_at)
        self._relist(node)
        self.work.nodes.add(name)
        self._wake_jobs_on(name)
        if node.rack_id:
            self.work.racks.add(node.rack_id)
        self.changes.reassigned[name] = None

    def _follow_job(self, job: Job) -> None:
        before, saved = self._saved_jobs.get(job.id), _SavedJob.of(job)
        self._saved_jobs[job.id], was_queued = saved, job.id in self.pending
        was_in_front, was_planned = self.pending.is_in_front(job), job.id in self.planned
        has_new_options = before is not None and before.spec is not job.spec and not job.is_finished
        # Its user's next job may be waiting for that allowance.
        self.work.queue_changed |= self.usage.counts(job) and not job.counts_against_quota
        if self._indexes.put_job(job):
            # A job that starts makes room for no other.
            self.work.queue_changed |= was_in_front and job.state is not JobState.RUNNING
            if self._is_passed_over(job):
                self.work.queue_pass.late.append(job)
        self.work.queue_changed |= has_new_options or was_planned != (job.id in self.planned)
        self.work.jobs.add(job.id)
        self.work.changed_jobs[job.id] = job
        if was_queued and job.id not in self.pending:
            self.transient.reserved_at.pop(job.id, None)
            if self.defrag_search_for(job):
                del self.transient.defrag_searches[job.scheduler]
            self.work.offer_spares()
        if job.replica:
            self.work.services.add(job.replica.service_id)
        for job_id in self.dependents.get(job.id, ()) if job.is_finished else ():
            self.work.jobs.add(job_id)
        if job.group and job.is_finished:
            self.transient.groups.pop(job.id, None)
            self.transient.eviction_inquiries.pop(job.id, None)
        if job.allocation and (before is None or before.told != saved.told):
            self.work.outside_jobs.add(job.allocation.outside_id)
        if before and before.told != saved.told:
            self.reassign(job.ranks or job.unrecorded_runs)
            if job.spec.warm_spares:
                self.reassign(name for part in job.slices.values() for name in part.spares)

    def _is_passed_over(self, job: Job) -> bool:
        reached = self.work.queue_pass.reached
        return self.pending.is_in_front(job) and reached is not None and job.queue_order <= reached

    def _follow_outside_job(self, job: OutsideJob) -> None:
        # The agent of a node with one job watches that job's traffic.
        changed = sorted(self.outside.put(job))
        self.reassign(name for name in changed if len(self.outside.on(name)) <= 2)
        self.work.outside_jobs.add(job.id)
        if job.run_id:
            self.work.jobs.add(job.run_id)

    def _follow_check_run(self, run: CheckRun) -> None:
        self._indexes.put_check_run(run)
        if run.finished_at is None:
            self.work.check_runs.add(run.id)

    def _follow_rack(self, rack: Rack) -> None:
        is_renamed = self._indexes.put_rack(rack)
        self.work.racks.add(rack.id)
        for node in self.nodes_of(rack.id):
            self.changes.reassigned[node.name] = None
            if is_renamed:
                self._follow_node(node)

    def _follow_brakes(self, brakes: Brakes) -> None:
        if self._saved_brakes != brakes.flags:
            self._saved_brakes = brakes.flags
            self._wake_withheld()
            for node in self.nodes.values() if self.policy.outside else ():
                if node.is_outside and not node.is_fit:
                    self._wake_jobs_on(node.name)
                    self.reassign([node.name])

    def _relist(self, node: Node) -> None:
        self._list(node)
        self._wake_for_nodes([node.name])

    def _list(self, node: Node) -> None:
        """Bring the indexes of nodes that can take work up to date."""
        outside, rack = self.policy.outside, self.racks.get(node.rack_id or "")
        node.is_slurms = outside is not None and not (rack and rack.label in outside.nvlctl_racks)
        indexes, work, is_schedulable = self._indexes, self.work, self.is_schedulable(node)
        if indexes.list_free(node, is_schedulable=is_schedulable) and rack:
            work.queue_changed = True
            work.spares.add(rack.id)
            for job_id in self.reduced:
                work.jobs.add(job_id)
        is_in_service = is_schedulable or self.is_in_service(node)
        work.queue_changed |= indexes.list_in_service(
            node, self.now.serving, is_in_service=is_in_service, is_schedulable=is_schedulable
        )

    def _wake_for_nodes(self, names: Iterable[str]) -> None:
        """Whatever may be waiting for these nodes, or using them while they are idle."""
        work, has_checks = self.work, self.policy.checks
        for node in map(self.nodes.__getitem__, names):
            if node.name in self.reserved or (node.holds and self._indexes.awaiting_drained):
                work.queue_changed = True
            if node.name in self.testing:
                work.check_runs.add(self.testing[node.name].id)
            elif node.rack_id and (has_checks or node.awaits_checks):
                # Nodes that join or come free together are then tested together.
                work.checks.add_in(node.rack_id, 1)
        if (rollout := self.rollout) and rollout.is_active:
            work.rollout.add(ROLLOUT)

    def _seen_by_jobs(self, node: Node) -> object:
        contact = self.contacts[node.name]
        return (
            self.is_schedulable(node),
            contact.connected,
            contact.answered_inquiry,
            contact.port_taken,
            contact.power,
            contact.serving,
            self.has_groups and (contact.outside, contact.generations),
            contact.hosts,
            contact.hosts and contact.live_jobs <= {job_id for job_id, _ in contact.hosts},
        )

    def _wake_jobs_on(self, name: str) -> None:
        for seat in (self.members.get(name), self.spares.get(name)):
            if seat:
                self.work.jobs.add(seat.job_id)
                self.work.queue_changed |= seat.job_id in self.pending
        for job in self.outside.on(name):
            self.work.outside_jobs.add(job.id)
            if job.run_id:
                self.work.jobs.add(job.run_id)
        for job in self.outside.failed_on(name):
            if job.is_fresh(self.now.unix):
                self.work.outside_jobs.add(job.id)

    def _wake_withheld(self) -> None:
        self.work.queue_changed = True
        for job_id in (*self.troubles, *self.reduced):
            self.work.jobs.add(job_id)
        self._wake_repairs()

    def _wake_repairs(self) -> None:
        for name in self.awaiting_repair:
            self.work.nodes.add(name)

    def _forget_node(self, node: Node) -> None:
        name = node.name
        for part in node.host_findings:
            self.work.parts.add(part)
        self.transient.power_orders.pop(name, None)
        self._indexes.remove_node(name)
        self.incidents.forget_node(name)
        del self.transient.contacts[name]
        self.transient.unheard.discard(name)
        self.transient.awaiting_repair.pop(name, None)
        self.work.displaced.pop(name, None)
        self.work.queue_changed = True
