"""Groups of pods whose records are lost."""

from dataclasses import replace

from nvl.core.state.group import PodState
from nvl.core.state.job import JobState
from nvl.core.state.reasons import JobReason
from tests.support.pod_groups import Site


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
    outside = site.policy.outside
    site.reconfigure(outside=None)
    assert site.group("a").reason_code is JobReason.FORGOTTEN
    site.reconfigure(outside=outside)
    site.settle()
    assert (site.group("a").reason_code, site.removed) == (JobReason.FOUND_RUNNING, [])
