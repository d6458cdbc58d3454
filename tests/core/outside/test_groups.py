"""Groups of pods, in the real core. The test is the scheduler, the owners and the bridge."""

import contextlib
import hashlib
import itertools
from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st

from nvl.core.outside import groups, pod_orders
from nvl.core.outside.pod_orders import Removal, Remove, Steer
from nvl.core.scheduling.explain import could_fit, reason_of
from nvl.core.state import inputs
from nvl.core.state.group import GroupFacts, Pod, PodState
from nvl.core.state.job import JobState
from nvl.core.state.node import Power
from nvl.core.state.outside import OutsideNode, OutsideScheduler
from nvl.core.state.policy import Mode, Quota
from nvl.core.state.reasons import JobReason
from nvl.options.spec import JobSpec, Recovery
from tests.support.fleet import Fleet


class Site(Fleet):
    def __init__(self, racks=(6, 6), ours=(), **settings):
        scheduler = OutsideScheduler("k", "K", frozenset(ours), has_groups=True, refusal_seconds=5)
        usual = {"probation_seconds": 0, "failure_limit": 99, "moves_per_job_hour": 1}
        super().__init__(racks, outside=scheduler, **usual | settings)
        #: By group: its facts but for its pods, and its pods by rank.
        self.owners, self.pods = {}, {}
        #: Groups whose pods may not be evicted; nodes that take no pod; and each removal.
        self.guarded, self.refusing, self.removed = set(), set(), []
        #: Groups of which only one pod at a time may be away.
        self.careful = set()
        self._ids = map(str, itertools.count())
        self.settle()

    def group(self, name):
        return self.cluster.job(f"k/{name}")

    def add(self, name, nodes, unsuited=(), **options):
        spec = JobSpec(f"k/{name}", "k:team", nodes, (), **options)
        self.owners[name] = GroupFacts(spec, unsuited=frozenset(unsuited))
        self.pods[name] = {rank: self._new_pod(rank) for rank in range(nodes)}
        self.settle()

    def remove(self, name):
        self.owners[name], self.pods[name] = GroupFacts(end=(JobReason.CANCELLED, "gone")), {}
        self.settle()

    def lose_pod(self, name, rank):
        self.pods[name][rank] = self._new_pod(rank)
        self.settle()

    def fail(self, *names):
        self.log(names)
        self.settle()

    def wait(self, seconds):
        for _ in range(seconds):
            self.tick(1)
            self.settle()

    def settle(self):
        for _ in range(100):
            self._tell()
            if not self._obey_orders():
                return self.check()
        raise AssertionError("the pods never come to rest")

    def _new_pod(self, rank):
        return Pod(next(self._ids), rank, PodState.GATED)

    def _tell(self):
        on = {name: set() for name in self.cluster.nodes}
        for name, pods in self.pods.items():
            for pod in filter(lambda pod: pod.has_node, pods.values()):
                on.setdefault(pod.node, set()).add(id_of(name))
        nodes = {n: OutsideNode(bool(ids), False, groups=frozenset(ids)) for n, ids in on.items()}
        reports = [
            inputs.GroupReport(id_of(name), replace(facts, pods=(*self.pods[name].values(),)))
            for name, facts in self.owners.items()
        ]
        self.put(inputs.OutsideReport(nodes), *reports)
        for name in self.owners:
            inquiry = self.cluster.eviction_inquiries.get(id_of(name))
            if inquiry and inquiry.answered_at is None:
                self.put(inputs.EvictionAnswer(id_of(name), "budget" * (not self._may_evict(name))))

    def _may_evict(self, name):
        is_whole = all(pod.state is PodState.RUNNING for pod in self.pods[name].values())
        return name not in self.guarded and (is_whole or name not in self.careful)

    def _obey_orders(self):
        before = {name: dict(pods) for name, pods in self.pods.items()}
        for name, pods in self.pods.items():
            job = self.cluster.jobs.get(id_of(name))
            orders = pod_orders.orders(self.cluster, job) if job else {}
            for rank, pod in pods.items():
                match orders.get(pod.id):
                    case Steer(node, told_rank, launch):
                        assert told_rank == rank
                        assert self.cluster.nodes[node].is_outside
                        assert node not in self.owners[name].unsuited
                        others = (p for each in self.pods.values() for p in each.values())
                        assert node not in [p.node for p in others], "a node would have two pods"
                        state = PodState.STEERED if node in self.refusing else PodState.RUNNING
                        refusal = "no room" * (node in self.refusing)
                        pods[rank] = Pod(pod.id, rank, state, node, launch, refusal=refusal)
                    case Remove(how, _, node) if how is not Removal.EVICT or self._may_evict(name):
                        self.removed.append((name, rank, how))
                        pods[rank] = self._new_pod(rank)
        return before != self.pods


def id_of(name):
    return hashlib.sha256(name.encode()).hexdigest()[:32]


def test_each_scheduler_has_its_own_racks_and_its_own_head_of_the_queue():
    site = Site((6, 6), ours=["r1"])
    site.add("a", 4)
    site.submit(JobSpec("own", "ana", 4, ("x",)))
    assert (site.group("a").ranks[0], site.cluster.job("own").ranks[0]) == ("r2-n01", "r1-n01")
    site.add("large", 6)
    site.submit(JobSpec("larger", "ana", 6, ("x",)))
    site.add("small", 2)
    site.submit(JobSpec("smaller", "ana", 2, ("x",)))
    assert {job.name for job in site.cluster.reserved.values()} == {"k/large", "larger"}
    site.log(["r1-n01", "r1-n05", "r1-n06"])
    assert site.cluster.job("own").state is JobState.PENDING
    site.remove("a")
    assert site.group("large").state is JobState.RUNNING


def test_a_drain_asks_before_it_disturbs_anything():
    site = Site()
    site.add("a", 3)
    site.guarded.add("a")
    site.put(inputs.Drain(("r1-n02",), "firmware", "ana", evict=True))
    site.wait(12)
    assert (site.group("a").generation, site.removed) == (1, [])
    assert reason_of(site.cluster, site.group("a"))[0][0] is JobReason.EVICTION_REFUSED
    site.guarded.clear()
    site.wait(6)
    assert site.removed == [("a", rank, Removal.EVICT) for rank in range(3)]


def test_a_group_that_may_not_be_evicted_starts_again_over_its_own_pods():
    site = Site((4,))
    site.add("a", 4)
    site.guarded.add("a")
    site.fail("r1-n01")
    assert (site.group("a").state, site.removed) == (JobState.PENDING, [("a", 0, Removal.FORCE)])
    site.reboot(["r1-n01"], not_ready="")
    site.settle()
    assert (site.group("a").state, len(site.removed)) == (JobState.RUNNING, 1)


def test_a_group_that_no_node_will_take_gives_its_nodes_up_and_tries_again():
    site = Site((4, 4))
    site.refusing = {*site.nodes}
    site.add("a", 4)
    site.wait(17)
    assert site.group("a").state is JobState.PENDING
    assert len(site.cluster.capacity) == 8
    site.refusing.clear()
    site.wait(120)
    assert {pod.state for pod in site.pods["a"].values()} == {PodState.RUNNING}


def test_each_rank_starts_again_where_its_old_pod_is():
    site = Site((6,))
    site.add("a", 4)
    site.add("b", 2)
    site.careful.add("a")
    site.fail("r1-n02")
    site.remove("b")
    assert site.group("a").ranks[:3] == ["r1-n01", "r1-n05", "r1-n03"]
    assert {pod.launch for pod in site.pods["a"].values()} == {2}


def test_only_a_fault_overrides_a_budget():
    site = Site((4, 4, 4))
    site.add("drained", 3)
    site.add("moved", 4, recovery=Recovery.IN_PLACE)
    site.guarded = {"drained", "moved"}
    site.put(inputs.Drain(("r1-n02",), "as kubectl does", "ana"))
    site.lose_pod("drained", 1)
    site.fail("r2-n01")
    site.cut_off(["r2-n02"])
    site.wait(20)
    assert site.removed == [("moved", 0, Removal.FORCE)]


def test_a_fault_takes_a_member_off_a_node_whose_drain_was_refused():
    site = Site()
    site.add("a", 3)
    site.guarded.add("a")
    site.put(inputs.Drain(("r1-n01",), "firmware", "ana", evict=True))
    site.fail("r1-n03")
    assert [pod.node for pod in site.pods["a"].values()] == ["r1-n04", "r1-n02", "r1-n05"]


def test_a_pod_that_no_node_will_take_is_tried_ever_more_seldom():
    site = Site((18,))
    site.refusing = {*site.nodes} - {"r1-n01"}
    site.add("a", 2)
    site.wait(100)
    assert site.group("a").generation == 5
    assert {how for _, rank, how in site.removed if rank == 0} == {Removal.EVICT}


def test_a_rank_that_is_made_again_after_it_succeeded_is_recovered():
    site = Site()
    site.add("a", 2, recovery=Recovery.IN_PLACE)
    site.pods["a"][0] = replace(site.pods["a"][0], state=PodState.SUCCEEDED, node="")
    site.settle()
    site.fail("r1-n01")
    assert site.group("a").generation == 1
    site.lose_pod("a", 0)
    assert site.pods["a"][0].node == "r1-n03"


def test_inherited_pods_run_on_until_one_is_replaced():
    site = Site()
    site.add("a", 3, recovery=Recovery.IN_PLACE)
    site.pods["a"] = {rank: replace(pod, is_inherited=True) for rank, pod in site.pods["a"].items()}
    site.wait(1)
    assert not site.removed
    site.lose_pod("a", 0)
    assert site.removed == [("a", 1, Removal.EVICT), ("a", 2, Removal.EVICT)]


def test_after_a_lost_store_a_pod_on_a_dead_node_is_still_replaced():
    site = Site()
    site.add("a", 2)
    site.cut_off(["r1-n01"])
    site.stored.clear()
    site.restart()
    site.report(site.nodes)
    site.pods["a"][0] = replace(site.pods["a"][0], state=PodState.ENDING, is_stranded=True)
    site.wait(7)
    assert [pod.state for pod in site.pods["a"].values()] == [PodState.RUNNING] * 2


def test_a_restart_leaves_a_drained_node_in_the_same_generation():
    site = Site()
    site.add("a", 3)
    site.put(inputs.Drain(("r1-n02",), "firmware", "ana"))
    site.fail("r1-n01")
    assert (site.group("a").generation, site.group("a").ranks) == (
        2,
        ["r1-n04", "r1-n05", "r1-n03"],
    )


def test_under_a_brake_only_a_persons_drain_moves_a_pod():
    site = Site(mode=Mode.OBSERVE)
    site.add("a", 2, recovery=Recovery.IN_PLACE)
    site.put(inputs.Drain(("r1-n02",), "firmware", "ana"))
    site.lose_pod("a", 1)
    assert site.pods["a"][1].node == "r1-n03"
    site.fail("r1-n01")
    site.lose_pod("a", 0)
    site.wait(10)
    assert (site.pods["a"][0].state, site.removed) == (PodState.GATED, [])


def test_a_node_is_switched_off_only_once_its_scheduler_has_lost_it_too():
    site = Site(switches_off=True)
    site.add("train", 2)
    names = site.group("train").ranks[:]
    for name in names:
        site.nodes[name].power = Power.ON
    site.cut_off(names)
    site.tick(100)
    assert site.commands == []
    lost = {name: replace(site.cluster.contacts[name].outside, is_lost=True) for name in names}
    site.put(inputs.OutsideReport(lost))
    site.tick(2)
    assert site.commands == [(name, "off") for name in names]


def test_an_idle_node_that_its_scheduler_may_have_switched_off_is_not_marked_down():
    site = Site()
    site.add("train", 1)
    names = site.group("train").ranks[0], "r2-n06"
    for name in names:
        site.nodes[name].power = Power.ON
        site.power_off(name)
    site.tick(9)
    assert [site.cluster.nodes[name].is_off for name in names] == [True, False]


def test_a_namespace_has_its_own_limits():
    site = Site(users={"*": Quota(1, 9), "k:*": Quota(4), "k:other": Quota(priority=3)})
    spec = JobSpec("k/a", "k:team", 3, (), priority=1)
    assert "0" in groups.why_refused(site.cluster, None, spec)
    assert not groups.why_refused(site.cluster, None, replace(spec, user="k:other"))
    site.add("a", 3)
    site.add("b", 3)
    assert reason_of(site.cluster, site.group("b"))[0] == [JobReason.QUOTA]


def test_a_group_that_comes_back_or_changes_size_keeps_its_id():
    site = Site()
    site.add("a", 2)
    site.remove("a")
    site.add("a", 2)
    assert (site.group("a").id, site.group("a").generation) == (id_of("a"), 2)
    site.owners["a"] = GroupFacts(replace(site.owners["a"].spec, nodes=3))
    site.lose_pod("a", 2)
    assert {pod.launch for pod in site.pods["a"].values()} == {3}


def test_a_move_that_a_lost_store_cut_short_is_begun_again():
    site = Site((4, 4))
    site.add("a", 4)
    site.guarded.add("a")
    site.fail("r1-n01")
    site.stored.clear()
    site.restart()
    site.report(site.nodes)
    site.guarded.clear()
    site.wait(6)
    assert len({pod.node[:2] for pod in site.pods["a"].values()}) == 1
    assert site.group("a").state is JobState.RUNNING


def test_without_its_scheduler_a_group_is_let_go_and_is_found_again_with_it():
    site = Site()
    site.add("a", 2)
    policy, site.policy = site.policy, replace(site.policy, outside=None)
    site.restart()
    assert site.group("a").reason_code is JobReason.FORGOTTEN
    site.policy = policy
    site.restart()
    site.report(site.nodes)
    site.settle()
    assert (site.group("a").reason_code, site.removed) == (JobReason.FOUND_RUNNING, [])


NODES = [f"r{rack}-n{tray:02}" for rack in (1, 2, 3, 4) for tray in range(1, 5)]
node, name = st.sampled_from(NODES), st.sampled_from("abcd")
options = st.fixed_dictionaries(
    {
        "nodes": st.sampled_from([1, 2, 4]),
        "slice_size": st.sampled_from([None, 1]),
        "spares": st.integers(0, 1),
        "recovery": st.sampled_from(Recovery),
        "restartable": st.booleans(),
        "unsuited": st.sampled_from([(), (), NODES[:5]]),
    }
)
steps = st.one_of(
    st.tuples(st.just("add"), name, options),
    st.tuples(st.just("add"), name, options),
    st.tuples(st.sampled_from(["remove", "guard", "take_care", "lose_pod", "submit"]), name),
    st.tuples(st.sampled_from(["fail", "repair", "evict", "refuse", "silence"]), node),
    st.tuples(st.sampled_from(["restart", "back_up", "restore", "lose_store", "wait"])),
)


class Play(Site):
    def __init__(self):
        super().__init__((4, 4, 4, 4), ours=["r4"], replace_after_seconds=8, silence_seconds=4)
        self.backup = self.back_up()

    def play(self, verb, subject=None, options=None):
        is_whole = {name: self._is_whole(name) for name in self.pods}
        removed = len(self.removed)
        with contextlib.suppress(inputs.Refused):
            self._act(verb, subject, options)
        self.settle()
        if verb in ("restart", "lose_store", "lose_pod", "submit", "guard"):
            hurt = {name for name, *_ in self.removed[removed:]}
            assert not any(map(is_whole.get, hurt)), "a sound group lost a pod"

    def _act(self, verb, subject, options):
        actions = {
            "add": lambda: self.pods.get(subject) or self.add(subject, **options),
            "remove": lambda: self.remove(subject),
            "guard": lambda: self.guarded.add(subject),
            "take_care": lambda: self.careful.add(subject),
            "lose_pod": lambda: self.pods.get(subject) and self.lose_pod(subject, 0),
            "submit": lambda: self.submit(JobSpec(subject, "ana", 2, ("x",))),
            "fail": lambda: self.fail(subject),
            "repair": lambda: self.reboot([subject], not_ready=""),
            "evict": lambda: self.put(inputs.Drain((subject,), "work", "ana", evict=True)),
            "refuse": lambda: self.refusing.add(subject),
            "silence": lambda: self.cut_off([subject]),
            "restart": self.restart,
            "back_up": lambda: setattr(self, "backup", self.back_up()),
            "restore": lambda: self.restore(self.backup),
            "lose_store": lambda: (self.stored.clear(), self.restart()),
            "wait": lambda: self.wait(10),
        }
        actions[verb]()
        if verb in ("restart", "restore", "lose_store"):
            self.report(self.nodes)

    def _is_whole(self, name):
        job, pods = self.cluster.jobs.get(id_of(name)), self.pods[name].values()
        is_calm = (
            job
            and job.state is JobState.RUNNING
            and not (job.spec.restartable or job.id in self.cluster.troubles)
        )
        return is_calm and all(
            (pod.state, pod.launch) == (PodState.RUNNING, job.launches[pod.rank])
            and self.cluster.nodes[pod.node].is_fit
            and self.nodes[pod.node].is_reachable
            for pod in pods
        )

    def heal(self):
        self.guarded.clear()
        self.refusing.clear()
        self.reconnect(self.nodes)
        self.reboot([n.name for n in self.cluster.nodes.values() if n.failure], not_ready="")
        self.put(inputs.Resume("ana"))
        with contextlib.suppress(inputs.Refused):
            self.put(inputs.Undrain((*NODES,), "ana", "ana", is_all=True))
        self.wait(10)
        self.careful.clear()
        while any(group.refused_until for group in self.cluster.groups.values()):
            self.tick(120)
        self.wait(10)


@given(st.lists(steps, min_size=5, max_size=25))
def test_whatever_happens_each_group_ends_whole_or_waits_whole(story):
    site = Play()
    for step in story:
        site.play(*step)
        assert not any(
            site.cluster.nodes[n].is_outside
            for n, seat in site.cluster.members.items()
            if not site.cluster.jobs[seat.job_id].group
        )
    site.heal()
    for name, pods in site.pods.items():
        if pods and (job := site.group(name)).state is JobState.RUNNING:
            assert [(pod.state, pod.node) for pod in pods.values()] == [
                (PodState.RUNNING, node) for node in job.ranks
            ]
        elif pods:
            assert {pod.state for pod in pods.values()} == {PodState.GATED}
            assert job.is_in_queue
            assert could_fit(site.cluster, job)
            assert JobReason.NODES_DUE not in reason_of(site.cluster, job)[0]
