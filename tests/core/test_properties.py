"""The architecture's rules, under any order of faults, commands and restarts."""

import contextlib
from dataclasses import replace

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from nvl.core.nodes import failure_history
from nvl.core.state import inputs
from nvl.core.state.alert import AlertName
from nvl.core.state.checks import COMMAND, Check, CheckScope, Occasion
from nvl.core.state.events import CONTROLLER, EventKind
from nvl.core.state.findings import Finding, Scope, Verdict
from nvl.core.state.job import JobState, members_of
from nvl.core.state.node import Health, Power
from nvl.options.spec import JobSpec, Recovery
from tests.support import depth
from tests.support.fleet import Fleet
from tests.support.tray_steps import dead_mount

picks = st.lists(st.integers(0, 99), min_size=1, max_size=3)


class Operations(RuleBasedStateMachine):
    @initialize(
        sizes=st.lists(st.integers(2, 6), min_size=1, max_size=3),
        scope=st.sampled_from([None, *CheckScope]),
        bmc=st.sampled_from([{}, {"switches_off": True, "power_cycle_seconds": 20}]),
        verdicts=st.sampled_from([{}, {"mount_dead": Verdict.FATAL}]),
    )
    def build(self, sizes, scope, bmc, verdicts):
        checks = {"burn": Check("burn", ("x",), scope, when=(*Occasion,), every_seconds=30)}
        self.fleet = Fleet(
            sizes,
            probation_seconds=3,
            keep_slices_seconds=20,
            budget_nodes=6,
            warning_seconds=5,
            **bmc,
            verdicts=verdicts,
            checks=checks if scope else {},
        )
        for node in self.fleet.nodes.values():
            node.power = Power.ON if bmc else None
        self.submitted = 0
        self.crashed = set()
        self.is_braked = False

    def some(self, picks):
        names = [name for name in self.fleet.nodes if name in self.fleet.cluster.nodes]
        return list(dict.fromkeys(names[pick % len(names)] for pick in picks if names))

    @rule(
        size=st.integers(1, 4),
        slices=st.integers(1, 3),
        spares=st.integers(0, 2),
        priority=st.integers(0, 1),
        recovery=st.sampled_from(Recovery),
        allows=st.sampled_from([{}, {"restartable": True}, {"preemptible": True}]),
    )
    def submit(self, size, slices, spares, priority, recovery, allows):
        self.submitted += 1
        name, nodes = f"job{self.submitted}", size * slices
        spec = JobSpec(name, "ana", nodes, ("x",), size, spares, priority, False, recovery, 1)
        self.fleet.submit(replace(spec, **allows))

    @rule(
        picks=st.lists(st.integers(0, 99), min_size=1, max_size=6),
        nodes=st.integers(1, 3),
        option=st.sampled_from(["nodelist", "exclude"]),
        allows=st.sampled_from([{}, {"restartable": True}, {"preemptible": True}]),
    )
    def submit_on_chosen_nodes(self, picks, nodes, option, allows):
        self.submitted += 1
        spec = JobSpec(f"job{self.submitted}", "ana", nodes, ("x",), spares=1, retries=1)
        with contextlib.suppress(inputs.Refused):
            self.fleet.submit(replace(spec, **allows, **{option: (*self.some(picks),)}))

    @rule(picks=picks, scope=st.sampled_from(CheckScope), user=st.sampled_from(["ana", "sam"]))
    def start_check(self, picks, scope, user):
        self.submitted += 1
        check, run_id = Check(COMMAND, ("x",), scope), f"{self.submitted:08x}" * 4
        with contextlib.suppress(inputs.Refused):
            self.fleet.put(
                inputs.StartCheck(run_id, check, (*self.some(picks),), user, user == "sam")
            )

    @rule(picks=picks, speed=st.sampled_from([50, 100]), status=st.sampled_from([0, 0, 1, 125]))
    def change_what_checks_find(self, picks, speed, status):
        for node in map(self.fleet.nodes.get, self.some(picks)):
            node.speed, node.check_status = speed, status

    @rule(pick=st.integers(0, 99))
    def cancel(self, pick):
        with contextlib.suppress(inputs.Refused):
            self.fleet.put(inputs.Cancel(f"job{pick % (self.submitted + 1)}", "ana"))

    @rule(picks=picks, verdict=st.sampled_from([Verdict.FATAL, *Verdict]))
    def log(self, picks, verdict):
        self.fleet.log(self.some(picks), verdict)

    @rule(picks=st.lists(st.integers(0, 99), min_size=1, max_size=6), link=st.integers(0, 1))
    def lose_links(self, picks, link):
        self.fleet.lose_links(self.some(picks), link)

    @rule(picks=picks, is_down=st.booleans())
    def read_links(self, picks, is_down):
        down = Finding("link_down", Verdict.FATAL, "down", scope=Scope.FABRIC, links=(0,))
        self.fleet.show(self.some(picks), *[down] * is_down)

    @rule(picks=st.lists(st.integers(0, 99), min_size=1, max_size=9), is_dead=st.booleans())
    def read_mount(self, picks, is_dead):
        for name in self.some(picks):
            self.fleet.nodes[name].host_faults = {"/home": dead_mount("/home")} if is_dead else {}
        self.fleet.report(self.some(picks))

    @rule(picks=picks, verdict=st.sampled_from([None, Verdict.DEGRADED, Verdict.FATAL]))
    def report(self, picks, verdict):
        self.fleet.put(inputs.ReportFinding((*self.some(picks),), "fan", "nhc", verdict, "stuck"))

    @rule(picks=picks)
    def cut_power(self, picks):
        for name in self.some(picks):
            if self.fleet.nodes[name].power:
                self.fleet.power_off(name)

    @rule(picks=picks)
    def clear(self, picks):
        self.fleet.put(inputs.ClearNodes((*self.some(picks),), "sam"))

    @rule(picks=picks)
    def remove(self, picks):
        with contextlib.suppress(inputs.Refused):
            self.fleet.put(inputs.RemoveNodes((*self.some(picks),), "sam"))

    @rule(command=st.sampled_from([inputs.Pause("", "sam"), inputs.Resume("sam")]))
    def brake(self, command):
        self.fleet.put(command)

    @rule(picks=picks, status=st.sampled_from([0, 1]))
    def exit(self, picks, status):
        nodes = [self.fleet.nodes[name] for name in self.some(picks)]
        self.crashed |= {node.run[0] for node in nodes if node.run and status}
        self.fleet.exit(self.some(picks), status)

    @rule(picks=picks, action=st.sampled_from(["cut_off", "reconnect", "reboot", "ready"]))
    def disturb(self, picks, action):
        is_on = (self.fleet.nodes[name].power is not Power.OFF for name in self.some(picks))
        getattr(self.fleet, action if all(is_on) else "reboot")(self.some(picks))

    @rule(picks=picks, evict=st.booleans())
    def drain(self, picks, evict):
        before = dict(self.fleet.stored)
        try:
            self.fleet.put(inputs.Drain((*self.some(picks),), "repair", "sam", evict))
        except inputs.Refused:
            assert self.fleet.stored == before
        else:
            staying = filter(None, map(self.fleet.cluster.running_rank, self.some(picks)))
            assert not evict or all(job.is_warned for job, _ in staying)

    @rule(picks=picks)
    def undrain(self, picks):
        self.fleet.put(inputs.Undrain((*self.some(picks),), "sam", "sam", is_all=True))

    @rule(seconds=st.sampled_from([1, 3, 16, 61]))
    def tick(self, seconds):
        self.fleet.tick(seconds)

    @rule()
    def restart(self):
        """Left out are jobs that await a checkpoint, a warning's end or blame for a fault in their
        rack: that wait runs out meanwhile.
        """
        cluster = self.fleet.cluster
        suspect = {node.rack_id for node in cluster.nodes.values() if node.suspect_since}
        calm = {
            job.id: job.generation
            for job in cluster.jobs.values()
            if job.state is JobState.RUNNING
            and not (job.id in cluster.troubles or job.is_warned or job.checkpoint_request)
            and all(self.fleet.nodes[name].is_reachable for name in job.ranks)
            and suspect.isdisjoint(part.rack_id for part in job.slices.values())
            and not any(cluster.nodes[name].host_findings for name in job.ranks)
        }
        self.fleet.restart(down_seconds=1000)
        self.fleet.report(self.fleet.nodes)
        assert {key: self.fleet.cluster.jobs[key].generation for key in calm} == calm

    @invariant()
    def rules_hold(self):
        self.fleet.check()
        self.fleet.check_queue()

    @invariant()
    def a_bmc_is_sent_commands_only_for_nodes_that_do_not_answer(self):
        for name in self.fleet.cluster.power_orders:
            assert self.fleet.cluster.nodes[name].silent

    @invariant()
    def a_job_keeps_to_its_chosen_nodes(self):
        for job in self.fleet.cluster.jobs.values():
            seats = {*job.seats(), *members_of(job.destination)}
            assert seats <= {*(job.spec.nodelist or seats)} - {*job.spec.exclude}

    @invariant()
    def only_an_application_error_spends_a_retry(self):
        for job in self.fleet.cluster.jobs.values():
            if job.retries_used or job.state is JobState.FAILED:
                assert job.id in self.crashed

    @invariant()
    def a_rack_fault_is_one_alert_and_takes_no_work(self):
        cluster = self.fleet.cluster
        faults = [a for a in cluster.alerts.values() if a.name is AlertName.RACK_FABRIC_FAULT]
        for rack in cluster.racks.values():
            assert [alert.subject for alert in faults].count({"rack": rack.name}) == bool(
                rack.fault
            )
            assert not (rack.fault and cluster.capacity.free_nodes(rack.id))

    @invariant()
    def brakes_stop_every_automatic_recovery(self):
        events, self.fleet.events = self.fleet.events, []
        was_braked, brakes = self.is_braked, self.fleet.cluster.brakes
        self.is_braked = bool(brakes.paused or brakes.is_halted)
        if was_braked and self.is_braked:
            automatic = {event.kind for event in events if event.actor == CONTROLLER}
            assert not automatic & {
                EventKind.MEMBER_SWAPPED,
                EventKind.SLICE_MOVED,
                EventKind.JOB_REQUEUED,
                EventKind.POWER_OFF_ORDERED,
            }

    def teardown(self):
        """Once all is repaired, everything settles and whatever fits runs."""
        if not hasattr(self, "fleet"):
            return
        fleet, names = self.fleet, list(self.fleet.nodes)
        for node in fleet.nodes.values():
            node.speed, node.check_status, node.host_faults = 100, 0, {}
        fleet.reboot([name for name in names if fleet.nodes[name].power is Power.OFF])
        fleet.reconnect(names)
        fleet.put(inputs.ReportFinding((*names,), "fan", "nhc"))
        fleet.tick(5)
        fleet.put(inputs.Undrain((*names,), "sam", "sam", is_all=True))
        fleet.reboot([n for n in names if fleet.cluster.nodes[n].health is not Health.HEALTHY])
        fleet.ready(names)
        barred = [
            name
            for name in names
            if failure_history.barred_for(fleet.cluster, fleet.cluster.nodes[name])
        ]
        fleet.put(inputs.ClearNodes((*barred,), "sam"), inputs.Resume("sam"))
        fleet.tick(45)
        fleet.check()
        cluster = fleet.cluster
        for name, node in cluster.nodes.items():
            assert cluster.is_schedulable(node) or (node.awaits_checks and name in cluster.members)
        assert not cluster.troubles
        lasting = {AlertName.JOB_FAILED, AlertName.SPARES_EXHAUSTED, AlertName.CHECK_BROKEN}
        assert {alert.name for alert in cluster.alerts.values()} <= lasting
        assert not any(job.is_promised or job.leaves_for for job in cluster.planned.values())
        for job in cluster.pending:
            fitting = cluster.capacity.slices_that_fit(job.slice_size, cluster.barred(job))
            assert fitting < job.slice_count
        assert all(run.finished_at for run in cluster.check_runs.values() if run.actor)
        for name, node in fleet.nodes.items():
            job, rank = cluster.running_rank(name) or (None, None)
            assert node.run == (job.id, job.launches[rank]) if job else not node.is_live


TestOperations = Operations.TestCase
TestOperations.settings = settings(stateful_step_count=40, phases=depth.costly_phases())
