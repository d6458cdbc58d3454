"""The same operations and rules, among jobs that degrade, step, stall and save."""

import contextlib
from collections import Counter

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import initialize, invariant, rule

from nvl.core.jobs import shards
from nvl.core.state import inputs
from nvl.options.spec import JobSpec, Recovery
from tests.core.test_properties import Operations, picks
from tests.support import depth
from tests.support.fleet import PCIS, Fleet
from tests.support.fleet_parts import Work

BUDGET_WATTS = 1500
SETTINGS = {
    "probation_seconds": 3,
    "keep_slices_seconds": 20,
    "budget_nodes": 8,
    "warning_seconds": 5,
    "stall_seconds": 10,
    "stall_restarts": 1,
    "recovery_seconds": 12,
    "power_boost_watts": BUDGET_WATTS,
}
shapes = st.fixed_dictionaries(
    {
        "spares": st.integers(0, 1),
        "recovery": st.sampled_from(Recovery),
        "tensor_parallel": st.sampled_from([None, 1, 3, 8]),
        "preemptible": st.sampled_from([False, False, True]),
    }
)
works = st.sampled_from([None, {}, {"is_per_gpu": True}, {"has_steps": False}])


class Training(Operations):
    @initialize(sizes=st.lists(st.integers(2, 4), min_size=1, max_size=2), shape=shapes, work=works)
    def build(self, sizes, shape, work):
        self.fleet = Fleet(sizes, gpus=4, **SETTINGS)
        self.submitted, self.crashed, self.is_braked = 0, set(), False
        self.submit_degradable(sizes[0], shape, work)
        self.fleet.tick(1)
        self.fail_gpu([1], PCIS[0])

    @rule(size=st.integers(1, 3), shape=shapes, work=works)
    def submit_degradable(self, size, shape, work):
        self.submitted += 1
        name = f"job{self.submitted}"
        self.fleet.submit(JobSpec(name, "ana", size, ("x",), degradable=True, **shape))
        if work is not None:
            self.fleet.work[self.fleet.cluster.job(name).id] = Work(**work)

    @rule(picks=picks, pci=st.sampled_from(PCIS))
    def fail_gpu(self, picks, pci):
        self.fleet.log(self.some(picks), pci=pci)

    @rule(picks=picks, what=st.sampled_from(["hang", "go on", "save", "miss"]))
    def train(self, picks, what):
        fleet = self.fleet
        for name in self.some(picks):
            job, _ = fleet.cluster.running_rank(name) or (None, None)
            if work := job and fleet.work.get(job.id):
                work.idle_since = fleet.unix if what in ("hang", "miss") else None
                work.lost = (name,) if what == "miss" else ()
                if what == "save":
                    work.save(job, fleet.unix)
        fleet.put(*fleet.progress_reports())

    @rule(picks=picks)
    def drain_at_checkpoint(self, picks):
        with contextlib.suppress(inputs.Refused):
            self.fleet.put(inputs.Drain((*self.some(picks),), "fan", "sam", at_checkpoint=True))

    @invariant()
    def no_job_is_left_on_a_failed_gpu_and_boosts_keep_to_their_budget(self):
        cluster, extra_watts = self.fleet.cluster, Counter()
        for job in cluster.reduced.values():
            assert abs(sum(each.share for each in shards.replicas(cluster, job)) - 1) < 1e-9
            # A new controller judges no job until its agents have had time to call.
            is_early = self.fleet.serving < self.fleet.policy.reconnect_seconds
            is_awaited = is_early and not cluster.unheard.isdisjoint(job.ranks)
            is_settled = not (job.id in cluster.troubles or job.is_warned or is_awaited)
            for name, kept in job.kept_gpus.items():
                failed = {finding.pci for finding in cluster.nodes[name].fatal_findings}
                # A member that has finished its work has no more need of its GPUs.
                end = cluster.exit_of(job, job.ranks.index(name))
                is_done = end and end.status == 0
                assert is_done or not (is_settled and failed & {PCIS[gpu] for gpu in kept})
            for name in job.ranks:
                boosts = shards.boost_watts(cluster, job, name).values()
                extra_watts[cluster.nodes[name].rack_id] += sum(watts - 1200 for watts in boosts)
        assert max(extra_watts.values(), default=0) <= BUDGET_WATTS

    @invariant()
    def each_second_is_kept_or_lost(self):
        for job in self.fleet.cluster.jobs.values():
            kept, lost = job.goodput.as_of(self.fleet.unix, is_idle=False)
            elapsed = self.fleet.unix - (job.started_at or self.fleet.unix)
            assert abs(kept + sum(lost.values()) - elapsed) < 1e-3

    def teardown(self):
        if not hasattr(self, "fleet"):
            return
        fleet = self.fleet
        for work in fleet.work.values():
            work.idle_since, work.lost = None, ()
        super().teardown()
        for job in list(fleet.cluster.reduced.values()):
            if job.id in fleet.work:
                fleet.work[job.id].save(job, fleet.unix)
        fleet.tick(1)
        for job in fleet.cluster.reduced.values():
            assert any(fleet.nodes[name].end for name in job.ranks), "it is not at full size"


TestTraining = Training.TestCase
TestTraining.settings = settings(
    stateful_step_count=25, max_examples=depth.scaled(50), phases=depth.costly_phases()
)
