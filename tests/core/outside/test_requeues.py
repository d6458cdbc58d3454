"""When an outside scheduler's job is requeued, and what is kept for it."""

import pytest

from nvl.common.hostlist import expand
from nvl.core.outside import requeues
from nvl.core.outside.verdicts import Blame
from nvl.core.state import inputs
from nvl.core.state.outside_job import OutsideState
from nvl.core.state.site import Response
from tests.support.outside_site import Site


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


def test_a_fault_that_is_found_after_the_crash_requeues_but_not_for_ever():
    site = Site()
    site.tell(site.facts("r1-n[01-02]"))
    site.becomes(OutsideState.FAILED)
    site.tick(2)
    site.log(["r1-n01"])
    assert (site.blame, bool(site.job.requeue)) == (Blame.HARDWARE, True)
    site.tick(60)
    assert site.job.requeue is None
