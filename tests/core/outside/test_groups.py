"""Admitting, placing and following groups of pods, in the real core."""

from dataclasses import replace

import pytest

from nvl.core.outside import groups
from nvl.core.outside.pod_orders import Removal
from nvl.core.scheduling.explain import reason_of
from nvl.core.state import inputs
from nvl.core.state.group import GroupFacts, PodState
from nvl.core.state.job import JobState
from nvl.core.state.policy import Quota
from nvl.core.state.reasons import JobReason
from nvl.options.spec import JobSpec, Recovery
from tests.support.pod_groups import Site, id_of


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


def test_a_pod_that_no_node_will_take_is_tried_ever_more_seldom():
    site = Site((18,))
    site.refusing = {*site.nodes} - {"r1-n01"}
    site.add("a", 2)
    site.wait(100)
    assert site.group("a").generation == 5
    assert {how for _, rank, how in site.removed if rank == 0} == {Removal.EVICT}


def test_inherited_pods_run_on_until_one_is_replaced():
    site = Site()
    site.add("a", 3, recovery=Recovery.IN_PLACE)
    site.pods["a"] = {rank: replace(pod, is_inherited=True) for rank, pod in site.pods["a"].items()}
    site.wait(1)
    assert not site.removed
    site.lose_pod("a", 0)
    assert site.removed == [("a", 1, Removal.EVICT), ("a", 2, Removal.EVICT)]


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


def test_a_job_of_nvlctls_own_is_refused_if_it_has_no_rack():
    with pytest.raises(inputs.Refused, match=r"k\.nvlctl_racks"):
        Site().submit(JobSpec("own", "ana", 1, ("x",)))
