"""Whether it was the hardware, for an outside scheduler's jobs."""

from dataclasses import replace

import pytest

from nvl.core.outside.verdicts import Blame
from nvl.core.state import inputs
from nvl.core.state.outside_job import OutsideState
from tests.support.outside_site import JOB, Site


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
