"""Groups of pods through faults, drains and disruption budgets, in the real core."""

from dataclasses import replace

from nvl.core.outside.pod_orders import Removal
from nvl.core.scheduling.explain import reason_of
from nvl.core.state import inputs
from nvl.core.state.group import PodState
from nvl.core.state.job import JobState
from nvl.core.state.node import Power
from nvl.core.state.policy import Mode
from nvl.core.state.reasons import JobReason
from nvl.options.spec import Recovery
from tests.support.pod_groups import Site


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


def test_a_rank_that_is_made_again_after_it_succeeded_is_recovered():
    site = Site()
    site.add("a", 2, recovery=Recovery.IN_PLACE)
    site.pods["a"][0] = replace(site.pods["a"][0], state=PodState.SUCCEEDED, node="")
    site.settle()
    site.fail("r1-n01")
    assert site.group("a").generation == 1
    site.lose_pod("a", 0)
    assert site.pods["a"][0].node == "r1-n03"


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


def with_a_silent_agent():
    site = Site(silence_seconds=2, replace_after_seconds=4)
    site.add("a", 3, recovery=Recovery.IN_PLACE)
    site.cut_off(["r1-n02"])
    site.wait(6)
    return site


def test_a_silent_agents_pod_is_left_running_until_its_scheduler_loses_the_node():
    site = with_a_silent_agent()
    site.restart()
    site.report(site.nodes)
    site.wait(12)
    assert (site.group("a").generation, site.removed) == (1, [])
    site.lost.add("r1-n02")
    site.settle()
    assert site.removed == [("a", 1, Removal.FORCE)]


def test_a_silent_agents_pod_is_replaced_once_it_misses_a_generation():
    site = with_a_silent_agent()
    site.fail("r1-n01")
    assert {rank for _, rank, _ in site.removed} == {0, 1}
