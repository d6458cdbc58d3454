"""A read-only view of the cluster, for the API, the integrations and the core's own queries.

`records`, `indexes` and `transient` say what each attribute holds.
"""

import math
from collections.abc import Iterable, Mapping, Sequence, Set

from nvl.core.state.alert import Alert
from nvl.core.state.checks import CheckRun
from nvl.core.state.group import EvictionInquiry, GroupContact
from nvl.core.state.indexes import Indexes
from nvl.core.state.inputs import Instant, NotFound
from nvl.core.state.job import Job, JobPhase, JobState, Seat
from nvl.core.state.node import Chassis, Contact, Exit, Node, Rack, TaskKind, Tray
from nvl.core.state.outside import OutsideScheduler
from nvl.core.state.outside_job import OutsideJob
from nvl.core.state.policy import Policy
from nvl.core.state.records import Holder, Records, Token
from nvl.core.state.rollout import Rollout
from nvl.core.state.service import Service
from nvl.core.state.suspects import Stacks
from nvl.core.state.transient import DefragSearch, Gathering, PowerOrder, Transient, Trouble

_NONE = frozenset[str]()


class ClusterView:
    """Its records are the live ones, which a reader must not change."""

    def __init__(
        self, policy: Policy, now: Instant, records: Records, indexes: Indexes, transient: Transient
    ) -> None:
        self.policy, self.now = policy, now
        self._indexes, self._transient = indexes, transient

        self.counters, self.brakes, self.site = records.counters, records.brakes, records.site
        self.incidents = records.incidents
        self.racks: Mapping[str, Rack] = records.racks
        self.chassis: Mapping[str, Chassis] = records.chassis
        self.trays: Mapping[str, Tray] = records.trays
        self.nodes: Mapping[str, Node] = records.nodes
        self.jobs: Mapping[str, Job] = records.jobs
        self.outside_jobs: Mapping[str, OutsideJob] = records.outside_jobs
        self.stacks: Mapping[str, Stacks] = records.stacks
        self.check_runs: Mapping[str, CheckRun] = records.check_runs
        self.services: Mapping[str, Service] = records.services
        self._rollouts = records.rollouts
        self.alerts: Mapping[str, Alert] = records.alerts
        self.tokens: Mapping[str, Token] = records.tokens
        self.holders: Mapping[str, Holder] = records.holders

        self.rack_nodes: Mapping[str, Set[str]] = indexes.rack_nodes
        #: A key to sort nodes' names by.
        self.tray_order = indexes.positions.__getitem__
        self.silent: Set[str] = indexes.silent
        self.closing: Mapping[float, Set[str]] = indexes.closing
        self.repairing: Set[str] = indexes.repairing
        self.faulty_parts: Mapping[str, Set[str]] = indexes.faulty_parts
        self.members: Mapping[str, Seat] = indexes.members
        self.spares: Mapping[str, Seat] = indexes.spares
        self.reserved: Mapping[str, Job] = indexes.reserved
        self.capacity, self.lendable = indexes.capacity, indexes.lendable
        self.in_service = indexes.in_service
        self.returning: Mapping[str, float] = indexes.returning
        self.latest_by_name: Mapping[str, Job] = indexes.latest_by_name
        self.pending, self.usage = indexes.pending, indexes.usage
        self.unconfirmed: Mapping[str, Job] = indexes.unconfirmed
        self.unrecorded: Mapping[str, Job] = indexes.unrecorded
        self.preemptible: Mapping[str, Job] = indexes.preemptible
        self.reduced: Mapping[str, Job] = indexes.reduced
        self.planned: Mapping[str, Job] = indexes.planned
        self.finished: Mapping[str, Job] = indexes.finished
        self.dependents: Mapping[str, Mapping[str, Job]] = indexes.dependents
        self.outside = indexes.outside
        self.testing: Mapping[str, CheckRun] = indexes.testing

        self.start = transient.start
        self.contacts: Mapping[str, Contact] = transient.contacts
        self.unheard: Set[str] = transient.unheard
        self.awaiting_repair: Mapping[str, TaskKind] = transient.awaiting_repair
        self.power_orders: Mapping[str, PowerOrder] = transient.power_orders
        self.troubles: Mapping[str, Trouble] = transient.troubles
        self.forgotten: Mapping[str, None] = transient.forgotten
        self.defrag_searches: Mapping[str, DefragSearch] = transient.defrag_searches
        self.groups: Mapping[str, GroupContact] = transient.groups
        self.eviction_inquiries: Mapping[str, EvictionInquiry] = transient.eviction_inquiries
        self.gatherings: Mapping[str, Gathering] = transient.gatherings
        self.has_groups = policy.has_groups

    @property
    def rollout(self) -> Rollout | None:
        """The latest."""
        return next(iter(self._rollouts.values()), None)

    def service(self, name_or_id: str) -> Service:
        found = self.services.get(name_or_id)
        found = found or next((s for s in self.services.values() if s.name == name_or_id), None)
        if found is None:
            shown = name_or_id[:80]
            raise NotFound(f"no service is named {shown!r}; `nvlctl service list` shows them")
        return found

    def replicas_of(self, service_id: str) -> list[Job]:
        """Those that have not finished, oldest first."""
        return [*self._indexes.replicas.get(service_id, {}).values()]

    def defrag_search_for(self, job: Job) -> DefragSearch | None:
        found = self.defrag_searches.get(job.scheduler)
        return found if found and found.job_id == job.id else None

    def node(self, name: str) -> Node:
        if name not in self.nodes:
            raise NotFound(f"no node is named {name[:80]!r}; `nvlctl node list` shows them")
        return self.nodes[name]

    def job(self, name_or_id: str) -> Job:
        job = self.jobs.get(name_or_id) or self.latest_by_name.get(name_or_id)
        if job is None:
            outside = self.policy.outside and f"{self.policy.outside.name}/{name_or_id}"
            hint = (
                f"try {outside}" if outside in self.outside_jobs else "`nvlctl job list` shows them"
            )
            if any(service.name == name_or_id for service in self.services.values()):
                hint = f"it is a service, whose jobs `nvlctl service show {name_or_id}` lists"
            raise NotFound(f"no job is named {name_or_id[:80]!r}; {hint}")
        return job

    def outside_job(self, name_or_id: str) -> OutsideJob | None:
        """The id of its latest run names it too."""
        if (run := self.jobs.get(name_or_id)) and run.allocation:
            job = self.outside_jobs.get(run.allocation.outside_id)
            return job if job and job.run_id == run.id else None
        if (namesake := self.latest_by_name.get(name_or_id)) and namesake.group:
            return None
        return self.outside_jobs.get(name_or_id) or self.outside.by_name.get(name_or_id)

    def run_of(self, job: OutsideJob) -> Job | None:
        """The latest `nvlctl run` of its present attempt, which may have finished."""
        return self.jobs.get(job.run_id)

    def domains(self, rack_name: str) -> Sequence[Rack]:
        """One, unless the rack is partitioned."""
        racks = self._indexes.domains.get(rack_name)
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

    def scheduler_of(self, node: Node) -> OutsideScheduler | None:
        """None if nvlctl runs the jobs on its rack."""
        return self.policy.outside if node.is_outside else None

    def seat(self, node: str) -> Seat | None:
        """The node's place in a job. For a lent spare, that is its place in the borrowing job."""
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

    def is_in_service(self, node: Node) -> bool:
        """For the jobs that nvlctl places, even if it cannot be used just now."""
        if not node.is_outside:
            return node.is_fit
        seen = self.has_groups and self.contacts[node.name].outside
        return self.has_groups and node.is_fit and not (seen and (seen.closed or seen.is_taken))

    def is_schedulable(self, node: Node, leaving: str = "") -> bool:
        """The pods of the group `leaving` are not in the way."""
        return self.is_in_service(node) and self._is_clear(node, leaving)

    def _is_clear(self, node: Node, leaving: str) -> bool:
        contact, seat = self.contacts[node.name], self.seat(node.name)
        own = {seat.job_id} if seat else set()
        if node.is_outside and not (contact.outside and contact.outside.groups <= {*own, leaving}):
            return False
        return contact.connected and contact.live_jobs <= own

    def drains_within(self, job: Job) -> list[float]:
        """When the planned drains begin that would find it still running, if it ran from now."""
        if not self.closing:
            return []
        left = (job.spec.time_limit_seconds or math.inf) - job.seconds_run(self.now.unix)
        return [at for at in self.closing if at < self.now.unix + left]

    def closing_within(self, job: Job) -> set[str]:
        return {name for at in self.drains_within(job) for name in self.closing[at]}

    def barring_drains(self, job: Job) -> list[float]:
        """They bar no job that runs, was stopped by a fault or a move, or has room made for it."""
        is_new = (
            self.closing and job.phase is JobPhase.QUEUED and not (job.group or job.is_promised)
        )
        return self.drains_within(job) if is_new else []

    def barred(self, job: Job) -> Set[str]:
        """The nodes that other jobs in the queue may have, and this one may not."""
        unsuited = self._unsuited(job)
        return unsuited | self.closing_within(job) if self.barring_drains(job) else unsuited

    def _unsuited(self, job: Job) -> Set[str]:
        if not (job.group and self.has_groups):
            others = (
                self._indexes.outside_nodes if self.has_groups and not job.allocation else _NONE
            )
            if (choice := job.choice) is None:
                return others
            names = self.nodes.keys()
            return others | (names - choice.only if choice.only else names & choice.never)
        group = self.groups.get(job.id)
        unsuited = (*group.facts.unsuited, *group.refused_until) if group else ()
        return self._indexes.own_nodes.union(name for name in unsuited if name in self.nodes)

    def is_barred(self, job: Job, node: Node) -> bool:
        if node.is_outside != bool(job.group) or (job.choice and not job.choice.allows(node.name)):
            return True
        if node.planned_holds and any(
            node.name in self.closing[at] for at in self.barring_drains(job)
        ):
            return True
        group = self.groups.get(job.id)
        return bool(
            group and (node.name in group.facts.unsuited or node.name in group.refused_until)
        )

    def is_usable_by(self, job: Job, node: Node) -> bool:
        """Whether one of the job's members could start there."""
        if not job.allocation:
            return self.may_have(job, node) and self._is_clear(node, job.id)
        contact = self.contacts[node.name]
        is_free = self.occupant(node.name) in (None, job) and contact.live_jobs <= {job.id}
        return is_free and self.may_have(job, node) and self.is_hosted(job, node.name)

    def may_have(self, job: Job, node: Node) -> bool:
        """Whether the node is in service for this job, even if it cannot be used just now."""
        if not job.allocation:
            is_open = self.is_in_service(node) or (
                job.choice is not None
                and node.is_sound
                and all(job.overrides(node.name, *each) for each in node.owned_holds)
            )
            return is_open and not self.is_barred(job, node)
        is_allocated = self.outside.has(job.allocation.outside_id, node.name)
        return is_allocated and node.is_outside and node.is_fit

    def is_hosted(self, job: Job, node: str) -> bool:
        """Whether the job's `nvlctl run` has a process there that can start a member."""
        contact, allocation = self.contacts[node], job.allocation
        return bool(allocation and contact.connected and (job.id, allocation.uid) in contact.hosts)

    def allocated_nodes(self, job: Job) -> list[Node]:
        outside = self.outside_jobs.get(job.allocation.outside_id) if job.allocation else None
        return self.known_nodes(outside.facts.nodes) if outside and outside.has_nodes else []

    def known_nodes(self, names: Iterable[str]) -> list[Node]:
        """An outside scheduler's job may also have nodes that nvlctl does not watch."""
        return [self.nodes[name] for name in names if name in self.nodes]
