"""An outside scheduler's jobs, in the real core. The test speaks for the scheduler."""

import contextlib
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nvl.common.hostlist import expand
from nvl.controller.agents import assignments
from nvl.core.outside import explain, requeues
from nvl.core.outside.verdicts import Blame, verdict_of
from nvl.core.state import inputs
from nvl.core.state.alert import AlertName, Detection, Severity
from nvl.core.state.findings import Finding, Verdict
from nvl.core.state.job import JobState
from nvl.core.state.outside import OutsideScheduler
from nvl.core.state.outside_job import JobFacts, OutsideState
from nvl.core.state.policy import MAX_FINISHED_OUTSIDE_JOBS, Mode, Quota
from nvl.core.state.progress import Progress
from nvl.core.state.reasons import JobReason
from nvl.core.state.site import Response
from nvl.options.spec import JobSpec, Recovery
from nvl.proto.v1.control_pb2 import Assignment
from tests.support.fleet import Fleet

JOB, UID = "slurm/1", 1000


class Site(Fleet):
    def __init__(self, racks=(6, 6), evicts=True, ours=(), **settings):
        slurm = OutsideScheduler("slurm", "Slurm", frozenset(ours), evicts)
        super().__init__(racks, 2, outside=slurm, probation_seconds=0, **settings)
        self._tokens = 0

    @property
    def job(self):
        return self.cluster.outside_jobs[JOB]

    @property
    def run(self):
        return self.cluster.run_of(self.job)

    @property
    def blame(self):
        return verdict_of(self.cluster, self.job).blame

    def facts(self, nodes, name=JOB, **more):
        times = {"submitted_at": self.unix, "started_at": self.unix}
        usual = JobFacts(name, name, "ana", UID, OutsideState.RUNNING, (*expand(nodes),), **times)
        return replace(usual, **more)

    def tell(self, *facts):
        self.put(inputs.OutsideJobs({each.id: each for each in facts}))
        self.check()

    def becomes(self, state, ago=0, **more):
        has_ended = state not in (OutsideState.PENDING, OutsideState.RUNNING, OutsideState.ENDING)
        more["ended_at"] = self.unix - ago if has_ended else None
        self.tell(replace(self.job.facts, state=state, **more))

    def start_run(self, nodes, uid=UID, **options):
        self._tokens += 1
        spec = JobSpec("run", "", nodes, ("train",), **options)
        self.put(inputs.StartRun(JOB, f"{self._tokens:032x}", spec))
        self.host(self.job.facts.nodes, {(self.job.run_id, uid)})

    def host(self, names, hosts):
        for name in names:
            self.nodes[name].hosts = frozenset(hosts)
        self.report(names)
        self.check()

    def hurt_by(self, node):
        return [job.name for job in self.cluster.incidents.find(node).alert.jobs]

    def orders_for(self, node):
        assignments.describe(told := Assignment(), self.cluster, node, {})
        return told.outside


@pytest.mark.parametrize(
    ("state", "ended_before_fault", "blame"),
    [
        (OutsideState.FAILED, 0, Blame.HARDWARE),
        (OutsideState.FAILED, 2, Blame.HARDWARE),
        (OutsideState.FAILED, 8, Blame.APPLICATION),
        (OutsideState.SUCCEEDED, 2, Blame.NONE),
        (OutsideState.CANCELLED, 0, Blame.HARDWARE),
    ],
)
@pytest.mark.parametrize("was_known", [True, False])
def test_a_job_is_judged_by_when_it_ended_not_by_when_that_was_learnt(
    state, ended_before_fault, blame, was_known
):
    site = Site()
    facts = site.facts("r1-n[01-02]")
    site.tell(*[facts] * was_known)
    site.tick(20)
    site.log(["r1-n01"])
    site.tell(replace(facts, state=state, ended_at=site.unix - ended_before_fault))
    assert site.blame is blame
    assert site.hurt_by("r1-n01") == [JOB] * (blame is Blame.HARDWARE)
    assert bool(site.job.requeue) == ((state, blame) == (OutsideState.FAILED, Blame.HARDWARE))


def test_a_failure_is_not_called_the_codes_while_a_node_is_unheard():
    site = Site()
    site.tell(site.facts("r1-n[01-02]"))
    site.cut_off(["r1-n02"])
    site.tick(5)
    site.becomes(OutsideState.FAILED)
    assert (site.blame, site.job.requeue) == (Blame.UNKNOWN, None)
    site.reconnect(["r1-n02"])
    site.tick(2)
    assert site.blame is Blame.APPLICATION


def test_a_fault_that_waited_for_the_job_to_end_is_not_why_it_failed():
    site = Site()
    site.tell(site.facts("r1-n01"))
    site.log(["r1-n01"], drains=True)
    site.becomes(OutsideState.FAILED)
    site.put(inputs.OutsideReport({"r1-n01": inputs.OutsideNode(False, True)}))
    site.tick(2)
    assert site.cluster.nodes["r1-n01"].failure
    assert (site.blame, site.job.requeue) == (Blame.APPLICATION, None)


@pytest.mark.parametrize("evicts", [True, False])
def test_of_the_holds_only_an_evacuation_requeues(evicts):
    site = Site(evicts=evicts, signals={"power": Response(False), "leak": Response(True)})
    site.tell(site.facts("r1-n01"))
    site.put(inputs.FacilitySignal("power", "r1", True))
    assert site.job.requeue is None
    site.put(inputs.FacilitySignal("leak", "r1", True))
    assert bool(site.job.requeue) == evicts


def test_brakes_hold_back_the_requeue_and_the_hooks_but_not_the_verdict():
    site = Site()
    site.tell(site.facts("r1-n[01-04]"))
    site.put(inputs.Pause("", "sam"))
    site.log(["r1-n01"])
    assert (site.job.requeue, site.orders_for("r1-n01").unfit) == (None, "")
    assert site.blame is Blame.HARDWARE
    site.put(inputs.Resume("sam"))
    assert site.orders_for("r1-n01").unfit == "Xid 79"
    assert requeues.nodes_to_keep(site.cluster, site.job.requeue, site.nodes) == expand(
        "r1-n[02-06]"
    )
    assert requeues.nodes_to_keep(site.cluster, site.job.requeue, expand("r1-n[01-04]")) == []

    # Once it is in the queue, its racks are kept for a bounded time, whatever the brakes.
    site.becomes(OutsideState.ENDING, attempt=1)
    site.put(inputs.Pause("", "sam"))
    site.tick(site.policy.keep_slices_seconds - 1)
    assert site.job.requeue
    site.tick(2)
    assert site.job.requeue is None


def test_a_job_that_its_scheduler_requeued_keeps_its_rack_only_if_a_node_was_lost():
    site = Site()
    site.tell(site.facts("r1-n[01-04]"))
    for _ in range(2):
        site.becomes(OutsideState.ENDING, attempt=1)
        site.tick(5)
    site.becomes(OutsideState.PENDING, nodes=(), submitted_at=site.unix)
    assert (site.job.facts.state, site.job.requeue) == (OutsideState.PENDING, None)
    site.becomes(OutsideState.RUNNING, nodes=("r1-n01", "r1-n02"))
    site.cut_off(["r1-n02"])
    site.becomes(OutsideState.PENDING, attempt=2, nodes=())
    assert site.job.requeue.nodes == ("r1-n01", "r1-n02")


def test_scale_out_alerts_and_stalls_name_the_jobs():
    site = Site()
    site.tell(site.facts("r1-n[01-02]"), site.facts("r1-n02", "slurm/2"))
    notes = dict.fromkeys(("summary", "evidence", "action"), "a leaf loses packets")
    part = AlertName.PACKET_LOSS, {"leaf": "l1"}, Severity.WARNING
    site.put(inputs.ScaleOutFault(*part, notes, ("r1-n01", "r1-n02"), Detection(("loss",))))
    assert site.hurt_by("r1-n01") == [JOB, "slurm/2"]
    assert (site.blame, [harm.kind for harm in site.job.harms]) == (Blame.NONE, ["lesser"])

    watched = site.orders_for("r1-n01").watched_job
    assert site.orders_for("r1-n02").watched_job == ""
    site.put(Progress("r1-n01", watched, 0, idle_seconds=site.policy.stall_seconds))
    site.tick(1)
    assert site.notices[-1].subject == {"job": JOB}
    assert site.notices[-1].name is AlertName.JOB_STALLED
    site.becomes(OutsideState.CANCELLED)
    assert AlertName.JOB_STALLED not in [alert.name for alert in site.cluster.alerts.values()]


@pytest.mark.parametrize(
    ("nodes", "segment", "codes"),
    [
        ("r1-n[01-04]", 0, []),
        ("r1-n[01-06]", 0, [JobReason.NO_FREE_NODE]),
        ("r[1-2]-n[01-04]", 0, []),
        ("r[1-2]-n[01-02]", 0, [JobReason.SPANS_RACKS]),
        ("r[1-2]-n[01-02]", 2, []),
        ("r1-n[01-05],r2-n[01-03]", 0, [JobReason.SPANS_RACKS]),
        ("r1-n[01-03],r2-n01", 2, [JobReason.SPANS_RACKS]),
    ],
)
def test_a_poor_layout_is_pointed_out(nodes, segment, codes):
    site = Site()
    site.tell(site.facts(nodes, segment=segment))
    assert [code for code, _ in explain.layout_flaws(site.cluster, site.job)] == codes


def test_jobs_that_went_well_do_not_push_a_failure_out_of_the_history():
    site = Site()
    site.tell(site.facts("r1-n01", state=OutsideState.FAILED, ended_at=site.unix))
    done = {"state": OutsideState.SUCCEEDED, "ended_at": site.unix}
    numbers = range(2, MAX_FINISHED_OUTSIDE_JOBS + 100)
    site.tell(*(site.facts("r1-n01", f"slurm/{number}", **done) for number in numbers))
    assert len(site.cluster.outside_jobs) == MAX_FINISHED_OUTSIDE_JOBS + 1
    assert site.blame is Blame.APPLICATION


def test_a_run_takes_nothing_from_nvlctls_racks_and_owes_nothing_to_its_quotas():
    site = Site(ours=["r2"], users={"*": Quota(nodes=1)})
    site.tell(site.facts("r1-n[01-05]"))
    site.start_run(2)
    site.submit(JobSpec("own", "ana", 1, ("x",)))
    assert site.cluster.job("own").ranks == ["r2-n01"]
    for spare in expand("r1-n[03-05]"):
        site.log([site.run.ranks[0]])
        assert (site.run.ranks, site.job.requeue) == ([spare, "r1-n02"], None)
    site.log(["r1-n02"])
    assert site.run.reason_code is JobReason.NO_REPLACEMENT
    assert site.job.requeue


def test_a_slice_moves_to_a_spare_rack_of_the_allocation():
    site = Site()
    site.tell(site.facts("r[1-2]-n[01-02]"))
    site.start_run(2)
    site.log(["r1-n01"])
    assert site.run.ranks == ["r2-n01", "r2-n02"]


def test_a_run_that_has_finished_is_not_requeued_for_the_fault_that_it_survived():
    site = Site()
    site.tell(site.facts("r1-n[01-03]"))
    site.start_run(2)
    site.log(["r1-n01"])
    site.tick(1)
    site.exit(site.run.ranks, 0)
    site.tick(5)
    assert (site.run.state, site.job.requeue) == (JobState.SUCCEEDED, None)
    site.becomes(OutsideState.FAILED)
    assert (site.blame, site.job.requeue) == (Blame.APPLICATION, None)


def test_another_users_host_starts_nothing():
    site = Site()
    site.tell(site.facts("r1-n[01-03]"))
    site.start_run(2, uid=UID + 1)
    site.tick(30)
    assert site.run.generation == 0


def test_members_that_the_scheduler_stops_are_not_recovered():
    site = Site()
    site.tell(site.facts("r1-n[01-04]"))
    site.start_run(2, retries=3)
    site.host(site.job.facts.nodes, ())
    site.exit(site.run.ranks, -15)
    site.tick(30)
    assert (site.run.state, site.run.generation) == (JobState.CANCELLED, 1)
    assert site.job.requeue is None


def test_a_job_that_kills_its_own_hosts_is_not_requeued():
    site = Site()
    site.tell(site.facts("r1-n[01-02]"))
    site.start_run(2)
    site.host(["r1-n01"], ())
    site.exit(["r1-n01"], -9)
    site.tick(60)
    assert (site.run.state, site.job.requeue, site.blame) == (JobState.FAILED, None, Blame.UNKNOWN)


@pytest.mark.parametrize("loss", ["fault before it", "fault", "marked down"])
def test_a_lost_spare_does_not_requeue_the_job_when_its_run_is_over(loss):
    site = Site()
    site.tell(site.facts("r1-n[01-03]"))
    if loss == "fault before it":
        site.put(inputs.Pause("", "sam"))
        site.log(["r1-n03"])
    site.start_run(2)
    if loss == "marked down":
        site.cut_off(["r1-n03"])
        site.put(inputs.MarkDown(("r1-n03",), "no power", "sam"))
    else:
        site.log(["r1-n03"])
    with contextlib.suppress(inputs.Refused):
        site.put(inputs.Resume("sam"))
    site.tick(1)
    site.exit(site.run.ranks, 0)
    site.tick(5)
    site.becomes(OutsideState.RUNNING, title="looked at again")
    assert (site.run.state, site.job.requeue) == (JobState.SUCCEEDED, None)


@pytest.mark.parametrize(("node", "is_requeued"), [("r1-n01", True), ("r1-n03", False)])
def test_after_its_run_a_job_is_stopped_only_for_a_node_that_it_has_used(node, is_requeued):
    site = Site()
    site.tell(site.facts("r1-n[01-03]"))
    site.start_run(2)
    site.exit(site.run.ranks, 0)
    site.tick(5)
    site.log([node])
    assert bool(site.job.requeue) == is_requeued
    site.becomes(OutsideState.FAILED)
    assert (site.blame, bool(site.job.requeue)) == (Blame.HARDWARE, True)


def test_a_silent_spare_is_no_reason_to_requeue_a_job_that_kills_its_hosts():
    site = Site()
    site.tell(site.facts("r1-n[01-03]"))
    site.start_run(2)
    site.cut_off(["r1-n03"])
    site.tick(20)
    site.host(["r1-n01"], ())
    site.exit(["r1-n01"], -9)
    site.tick(60)
    assert (site.run.state, site.job.requeue) == (JobState.FAILED, None)


def test_another_users_hosts_do_not_put_off_a_swap():
    site = Site()
    site.tell(site.facts("r1-n[01-03]"))
    site.start_run(2)
    site.host(["r1-n01"], ())
    site.exit(["r1-n01"], -9)
    for number in range(6):
        site.host(["r1-n01"], {(site.run.id, UID + 1 + number)})
        site.tick(0.5)
    assert site.run.generation == 2


@pytest.mark.parametrize(
    ("is_in_outage", "blame"), [(True, Blame.UNKNOWN), (False, Blame.APPLICATION)]
)
def test_a_failure_while_no_controller_listened_is_not_blamed_on_a_later_fault(is_in_outage, blame):
    site = Site()
    site.tell(site.facts("r1-n[01-02]"))
    site.restart(100)
    if not is_in_outage:
        site.report(site.nodes)
        site.tick(6)
    site.log(["r1-n01"])
    site.report(site.nodes)
    site.becomes(OutsideState.FAILED, ago=50)
    assert (site.blame, bool(site.job.requeue)) == (blame, is_in_outage)


def test_a_fault_that_is_found_after_the_crash_requeues_but_not_for_ever():
    site = Site()
    site.tell(site.facts("r1-n[01-02]"))
    site.becomes(OutsideState.FAILED)
    site.tick(2)
    site.log(["r1-n01"])
    assert (site.blame, bool(site.job.requeue)) == (Blame.HARDWARE, True)
    site.tick(60)
    assert site.job.requeue is None


def test_a_run_outlives_its_schedulers_place_in_the_config():
    site = Site()
    site.tell(site.facts("r1-n[01-03]"))
    site.start_run(2)
    site.policy = replace(site.policy, outside=None)
    site.restart()
    site.report(site.nodes)
    site.tick(30)
    assert (site.run.state, site.run.generation) == (JobState.RUNNING, 1)
    site.exit(site.run.ranks, 0)
    assert (site.run.state, site.job.is_finished) == (JobState.SUCCEEDED, True)


def test_a_run_whose_store_was_lost_is_not_requeued_for_a_node_that_it_has_left():
    site = Site()
    site.tell(facts := site.facts("r1-n[01-04]"))
    site.start_run(2)
    site.show(["r1-n01"], Finding("gpu_lost", Verdict.FATAL, "a GPU is lost"))
    site.stored = {}
    site.restart()
    site.report(["r1-n01"])
    site.tell(facts)
    assert site.cluster.nodes["r1-n01"].failure
    assert site.job.requeue is None
    site.report(site.nodes)
    site.tick(60)
    assert (site.run.is_finished, site.job.requeue) == (False, None)


@pytest.mark.parametrize("has_polled", [True, False])
def test_a_restore_finds_a_run_and_restarts_nothing(has_polled):
    site = Site()
    site.tell(facts := site.facts("r1-n[01-04]"))
    site.start_run(2, recovery=Recovery.IN_PLACE)
    backup = site.back_up()
    site.log(["r1-n01"])
    before = {name: node.run for name, node in site.nodes.items() if node.is_live}
    site.stored = {}
    if has_polled:
        site.restart()
        site.report(["r1-n04"])
        site.tell(facts)
    site.restore(backup)
    site.report(site.nodes)
    site.tick(10)
    assert (site.run.state, site.run.ranks) == (JobState.RUNNING, ["r1-n03", "r1-n02"])
    assert {name: node.run for name, node in site.nodes.items() if node.is_live} == before


_NODES = st.sampled_from(expand("r[1-2]-n[01-05]"))
_FAULTS = ("fail", "degrade", "crash", "silence", "return", "unhost")
_OTHERS = ("drain", "evict", "pause", "resume", "restart", "tick")
_HAPPENINGS = st.tuples(st.sampled_from(_FAULTS + _OTHERS), _NODES)


def happen(site, what, node):
    acts = {
        "fail": lambda: site.log([node], pci="0008:01:00"),
        "degrade": lambda: site.log([node], Verdict.DEGRADED),
        "crash": lambda: site.exit([node], 1),
        "silence": lambda: site.cut_off([node]),
        "return": lambda: site.reconnect([node]),
        "unhost": lambda: (site.host([node], ()), site.exit([node], -9)),
        "drain": lambda: site.put(inputs.Drain((node,), "fan", "sam", deadline_seconds=2)),
        "evict": lambda: site.put(inputs.Drain((node,), "fan", "sam", evict=True)),
        "pause": lambda: site.put(inputs.Pause("", "sam")),
        "resume": lambda: site.put(inputs.Resume("sam")),
        "restart": lambda: (site.restart(), site.report(site.nodes)),
        "tick": lambda: site.tick(20),
    }
    with contextlib.suppress(inputs.Refused):
        acts[what]()
    site.tick(1)


@given(
    st.lists(_HAPPENINGS, max_size=12),
    st.sampled_from(Recovery),
    st.sampled_from(Mode),
    st.booleans(),
)
def test_a_run_stays_in_its_allocation_and_never_hangs(happenings, recovery, mode, degradable):
    site = Site((5, 5), mode=mode)
    site.tell(site.facts("r1-n[01-04],r2-n[01-03]"))
    site.start_run(4, slice_size=2, recovery=recovery, degradable=degradable, retries=1)
    for what, node in happenings:
        happen(site, what, node)
        site.check()
        assert {*site.run.seats()} <= {*site.job.facts.nodes}
        assert not site.job.requeue or site.run.is_finished

    site.put(inputs.Resume("sam"))
    site.reconnect(site.nodes)
    site.tick(100)
    run = site.run
    if mode is Mode.ENFORCE and not run.is_finished:
        assert run.state is JobState.RUNNING
        assert all(site.nodes[name].is_live for name in run.ranks)
    site.becomes(OutsideState.CANCELLED)
    assert run.is_finished
    assert (site.cluster.members, site.cluster.spares, site.job.requeue) == ({}, {}, None)
