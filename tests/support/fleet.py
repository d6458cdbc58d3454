"""The real core, with a virtual clock, obedient agents, and a store that is a dict."""

import copy
import hashlib
import itertools
from dataclasses import replace

from nvl.controller.agents import assignments
from nvl.controller.api import views
from nvl.controller.store import codec
from nvl.controller.store.restore import restored
from nvl.core.nodes import power
from nvl.core.state import inputs
from nvl.core.state.cluster import Cluster
from nvl.core.state.findings import Finding, Scope, Verdict
from nvl.core.state.hardware import Gpu, Hardware
from nvl.core.state.job import JobState
from nvl.core.state.node import Exit, PastRun, Power, natural
from nvl.core.state.policy import Mode, Policy
from nvl.core.step import step
from nvl.formats.backup_file import Backup
from nvl.proto.v1.control_pb2 import Assignment, Member
from nvl.proto.v1.operator_pb2 import Topology
from tests.support.fleet_parts import Node, Work

START = 1_800_000_000.0
PCIS = ("0008:01:00", "0009:01:00", "0018:01:00", "0019:01:00")


def topology_of(cluster):
    racks = [views.rack_summary(cluster, rack) for rack in cluster.racks_by_name().values()]
    racks.sort(key=lambda rack: natural(rack.name))
    return Topology(racks=racks, unplaced=views.unplaced(cluster))


class Fleet:
    def __init__(self, rack_sizes, gpus=1, **settings):
        self._pcis = PCIS[:gpus]
        names = {f"serial-{n}": f"r{n}" for n in range(1, 100)}
        self.policy = Policy(**{"mode": Mode.ENFORCE, "rack_names": names, **settings})
        self.unix, self.serving = START, 0.0
        self.cluster = Cluster(self.policy, inputs.Instant(self.unix, 0))
        self.stored, self.events, self.notices = {}, [], []
        self.nodes = {}
        #: By job id.
        self.work = {}
        for rack, size in enumerate(rack_sizes, 1):
            for tray in range(size):
                name = f"r{rack}-n{tray + 1:02}"
                self.nodes[name] = self.make_node(name, rack, tray)
        self._submitted = self._lines = 0
        #: What BMCs have been told to do, and the orders behind that.
        self.commands, self._sent = [], []
        self.report(self.nodes)

    def make_node(self, name, rack, tray):
        gpus = tuple(
            Gpu(n, pci=pci, serial=f"board-{rack}-{tray}") for n, pci in enumerate(self._pcis)
        )
        return Node(name, Hardware(f"domain-{rack}", False, f"serial-{rack}", tray, gpus=gpus))

    def put(self, *batch):
        """Step, then let the agents obey and report until all is quiet. Raises a refusal."""
        first, steps = None, itertools.count()
        while batch or first is None or self.cluster.has_more_to_do:
            assert next(steps) < 100_000, "the core never comes to rest"
            changes, refusals = step(self.cluster, batch, inputs.Instant(self.unix, self.serving))
            first = refusals if first is None else first
            for key, value in codec.encode_changes(changes).items():
                self.stored.pop(key, None)
                if value is not None:
                    self.stored[key] = value
            self.events += changes.events
            self.notices += changes.notices
            names = [name for name in changes.reassigned if name in self.cluster.nodes]
            nodes = [self.nodes[name] for name in names if name in self.nodes]
            plans = {}
            batch = [node.report() for node in nodes if self._obey(node, plans)]
            batch += self._stacks()
        for refusal in filter(None, first):
            raise refusal

    def _stacks(self):
        found = (
            (i, g, self.work.get(i, Work()).diagnosis) for i, g in self.cluster.gatherings.items()
        )
        return [
            inputs.StacksGathered(i, g.asked_at, d) for i, g, d in found if d and not g.diagnosis
        ]

    def _end_checks(self):
        """A trial takes a second, and gives the speed of its slowest node. At 0 it never ends."""
        testing = [node for node in self.nodes.values() if node.check and node.speed]
        for node in testing:
            speed = min(self.nodes[peer.node].speed for peer in node.check.members)
            text = f"{speed}\n" if node.check_prints is None else node.check_prints
            run = node.check.id, node.check.generation
            node.check, node.check_exit = None, Exit(*run, node.check_status, self.unix, text)
        return [node.report() for node in testing if node.is_reachable]

    def _obey(self, node, plans):
        if not node.is_reachable or not self.cluster.contacts[node.name].connected:
            return False
        before, told = copy.copy(node), Assignment()
        assignments.describe(told, self.cluster, node.name, plans)
        plan, ended = told.member.job, node.check_exit
        is_due = plan.HasField("check") and not (ended and ended.job_id == plan.id)
        node.check = copy.deepcopy(plan) if is_due and not node.is_live else None
        member = Member() if plan.HasField("check") else told.member
        job = member.job
        waiting = [e for e in node.logged if e.sequence > told.acknowledged.get(e.stream, -1)]
        node.told += (*(e for e in node.logged if e not in waiting),)
        node.logged, node.told = waiting, () if told.cleared > node.cleared else node.told
        node.cleared, node.inquiry = max(node.cleared, told.cleared), told.inquiry or node.inquiry
        node.is_asked_for_census = told.wants_census
        wanted = (job.id, member.launch) if job.id else None
        may_stop = node.is_live and node.run[0] in (job.id, *told.known_jobs) and not node.lingers
        if wanted != node.run and may_stop:
            node.finish(Exit(*node.run, -15, self.unix))
            node.note(was_stopped=True)
            node.latest = replace(node.latest, was_stopped=True)
        can_start = not job.HasField("host_uid") or (job.id, job.host_uid) in node.hosts
        if wanted and wanted != node.run and can_start and not node.is_live:
            node.run, node.end = wanted, None
            node.latest = inputs.Run(*wanted, 0, job.name, job.user, job.number, len(job.members))
            gpus = (*job.members[member.rank].gpus,)
            seen = PastRun(*wanted, 0, member.rank, gpus, job.master_addr, job.master_port, None)
            node.records = node.records | {job.id: seen}
        if wanted and wanted == node.run and node.is_live:
            node.latest = replace(node.latest, generation=job.generation)
            node.latest = replace(
                node.latest, was_warned=node.latest.was_warned or bool(member.warning)
            )
            node.note(generation=job.generation, was_warned=node.latest.was_warned)
        return node != before

    def report(self, names):
        """As on connecting: a full report each, answered by an assignment."""
        nodes = [self.nodes[name] for name in names if self.nodes[name].is_reachable]
        self.put(*(node.report() for node in nodes))
        self.put(*(node.report() for node in nodes if self._obey(node, {})))

    def tick(self, seconds):
        while seconds > 0:
            passed = min(seconds, 1)
            seconds -= passed
            self.unix, self.serving = self.unix + passed, self.serving + passed
            contacts = self.cluster.contacts
            talking = [
                n
                for n in self.nodes
                if self.nodes[n].is_reachable and n in contacts and contacts[n].connected
            ]
            for job_id, work in self.work.items():
                if (job := self.cluster.jobs.get(job_id)) and job.state is JobState.RUNNING:
                    work.advance(job, self.unix)
            self.put(*self._end_checks(), *self.progress_reports(), *map(inputs.Heartbeat, talking))
            if answers := [*self._bmc_answers()]:
                self.put(*answers)

    def _bmc_answers(self):
        for name in self.cluster.nodes:
            node, order = self.nodes.get(name), self.cluster.power_orders.get(name)
            if node is None or node.power is None:
                continue
            is_new = order and not any(order is sent for sent in self._sent)
            if is_new and power.is_due(self.cluster, name, order):
                self._sent.append(order)
                self.commands.append((name, "cycle" if order.is_cycle else "off"))
                if not node.bmc_obeys:
                    yield inputs.PowerOrderFailed(name, "it answered HTTP 500")
                elif not order.is_cycle:
                    self.power_off(name)
            if not self.cluster.is_heard(name):
                yield inputs.PowerReading(name, node.power, self.serving)

    def power_off(self, name):
        """No stream closes, as when the power is cut."""
        node = self.nodes[name]
        node.is_reachable, node.power = False, node.power and Power.OFF
        if node.is_live:
            node.finish(Exit(*node.run, None, self.unix, "rebooted"))

    def progress_reports(self):
        contacts = self.cluster.contacts
        return [
            self.work[node.run[0]].progress(node, self.unix)
            for name, node in self.nodes.items()
            if node.run and node.run[0] in self.work and not node.end
            if node.is_reachable and name in contacts and contacts[name].connected
        ]

    def restart(self, down_seconds=0):
        """Agents do not reconnect until `report` is called."""
        self.unix, self.serving = self.unix + down_seconds, 0.0
        self.cluster = self.reload()
        for node in self.nodes.values():
            node.is_asked_for_census = False
        self.put()

    def reconfigure(self, **settings):
        """As a reload does."""
        self.policy = replace(self.policy, **settings)
        self.put(inputs.NewPolicy(self.policy))

    def check_queue(self):
        """A look at the whole queue, from its start, finds no job that could have started."""
        waiting = [*self.cluster.pending]
        self.cluster.work.queue_changed = True
        self.put()
        assert [job.name for job in waiting if job.state is JobState.RUNNING] == []

    def back_up(self):
        return Backup(self.unix, dict(self.stored))

    def restore(self, backup):
        self.stored = dict(restored(backup, self.stored, "root", self.unix)[0])
        self.restart()

    def reload(self, contacts=None):
        now = inputs.Instant(self.unix, self.serving)
        return Cluster(self.policy, now, codec.decode_core(self.stored), contacts)

    def submit(self, spec, is_by_operator=True):
        self._submitted += 1
        job_id = hashlib.sha256(b"%d" % self._submitted).hexdigest()[:32]
        self.put(inputs.Submit(job_id, spec, is_by_operator))

    def log(self, names, verdict=Verdict.FATAL, summary="Xid 79", **fields):
        for node in map(self.nodes.get, names):
            self._lines += 1
            finding = Finding(summary, verdict, summary, **fields)
            node.logged = [*node.logged, inputs.Logged(f"boot-{node.boots}", self._lines, finding)]
        self.report(names)

    def lose_links(self, names, *links):
        """As the kernel tells of it."""
        self.log(names, summary="Xid 149", scope=Scope.FABRIC, links=links)

    def show(self, names, *conditions):
        for name in names:
            self.nodes[name].conditions = conditions
        self.report(names)

    def exit(self, names, status, words="last words\n", not_started=False):
        for node in map(self.nodes.get, names):
            if node.is_live:
                node.finish(Exit(*node.run, status, self.unix, words * bool(status), not_started))
        self.report(names)

    def cut_off(self, names):
        for name in names:
            self.nodes[name].is_reachable = False
        self.put(*map(inputs.Disconnected, names))

    def reconnect(self, names):
        for name in names:
            self.nodes[name].is_reachable = True
        self.report(names)

    def reboot(self, names, not_ready="its links are training"):
        for node in map(self.nodes.get, names):
            node.boots, node.not_ready = node.boots + 1, not_ready
            node.conditions, node.told, node.check = (), (), None
            node.power = node.power and Power.ON
            if node.is_live:
                node.finish(Exit(*node.run, None, self.unix, "rebooted"))
        self.reconnect(names)

    def ready(self, names):
        for name in names:
            self.nodes[name].not_ready = ""
        self.report(names)

    def check(self):
        """What must hold after every step."""
        cluster = self.cluster
        is_waiting_for_agents = cluster.unheard and self.serving < self.policy.reconnect_seconds
        assert is_waiting_for_agents or not cluster.work.queue_changed, (
            "the queue never comes to rest"
        )
        members, spares = [], []
        for job in cluster.jobs.values():
            if job.is_finished:
                continue
            for part in job.slices.values():
                members += part.members
                spares += part.spares
                assert len(part.members) == job.slice_size
                assert job.allocation or len(part.spares) <= job.spares_wanted
                heard = () if job.id in cluster.troubles else filter(cluster.is_heard, part.members)
                placed = (*heard, *part.spares)
                assert {cluster.nodes[name].rack_id for name in placed} <= {part.rack_id}
                assert all(cluster.may_have(job, cluster.nodes[n]) for n in part.spares)
            if job.state is JobState.RUNNING:
                assert job.ranks == [name for part in job.slices.values() for name in part.members]
                assert len(job.ranks) == job.spec.nodes
                assert job.kept_gpus.keys() <= {*job.ranks}
                assert job.spec.degradable or not job.kept_gpus
        for names in (members, spares):
            assert len(names) == len(set(names)), "a node has two owners"
        for name in set(members) & set(spares):
            borrower = cluster.occupant(name)
            assert borrower.id in cluster.preemptible
            assert borrower is not cluster.lender(name)

        reloaded = self.reload(cluster.contacts)
        assert reloaded.incidents.all == cluster.incidents.all
        assert cluster.incidents.open.keys() <= cluster.alerts.keys()
        assert len(cluster.repairing) <= self.policy.repairs_at_once
        assert not any(map(cluster.running_rank, cluster.repairing))
        assert cluster.members.keys().isdisjoint(cluster.testing) or cluster.unheard
        assert cluster.stacks.keys() <= cluster.jobs.keys() | cluster.outside_jobs.keys()
        stored = ("counters", "brakes", "racks", "chassis", "trays", "nodes", "jobs", "alerts")
        for part in (
            *stored,
            "site",
            "outside_jobs",
            "stacks",
            "check_runs",
            "services",
            "rollout",
            "closing",
            "dependents",
            "testing",
            "members",
            "spares",
            "reserved",
            "planned",
            "preemptible",
            "reduced",
            "silent",
            "repairing",
            "faulty_parts",
            "unconfirmed",
            "unrecorded",
            "finished",
            "rack_nodes",
        ):
            assert getattr(reloaded, part) == getattr(cluster, part), f"{part} is not as stored"
        assert reloaded.returning.keys() == cluster.returning.keys()
        for name in cluster.nodes if cluster.outside_jobs else ():
            ids = ({job.id for job in each.outside.on(name)} for each in (reloaded, cluster))
            assert next(ids) == next(ids)
        assert list(reloaded.pending) == list(cluster.pending)
        for rack in cluster.racks:
            assert {*reloaded.capacity.free_nodes(rack)} == {*cluster.capacity.free_nodes(rack)}
            assert {*reloaded.lendable.free_nodes(rack)} == {*cluster.lendable.free_nodes(rack)}
