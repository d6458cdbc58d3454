from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nvl.controller.integrations.slurm import orders
from nvl.controller.integrations.slurm.orders import Order, SlurmNode, Verb
from nvl.core.state import inputs
from nvl.core.state.findings import Remedy
from nvl.core.state.job import JobState
from nvl.core.state.node import TaskKind
from nvl.core.state.outside import OutsideScheduler
from nvl.core.state.policy import Mode
from nvl.options.spec import JobSpec
from tests.support.fleet import Fleet

NODE, OURS = "r1-n01", "Xid 79 (nvlctl)"


def beside_slurm(racks=(2,), ours=(), **settings):
    slurm = OutsideScheduler("slurm", "Slurm", frozenset(ours))
    return Fleet(racks, outside=slurm, probation_seconds=0, **settings)


def says(fleet, states, reason="", has_epilog=False):
    """Returns what Slurm would then be told."""
    seen = SlurmNode(frozenset(states.split("+")), reason, "ana", frozenset(["all"]), has_epilog)
    fleet.put(inputs.OutsideReport({NODE: orders.for_core(seen)}))
    fleet.check()
    return orders.allowed(fleet.cluster, fleet.cluster.nodes[NODE], seen)


def test_nothing_is_placed_or_recovered_in_slurms_racks_until_one_is_handed_over():
    fleet = beside_slurm([4, 2], ours=["r2"])
    fleet.submit(JobSpec("train", "ana", 2, ("x",), preemptible=True))
    assert fleet.cluster.job("train").ranks == ["r2-n01", "r2-n02"]
    says(fleet, "IDLE+DRAIN", "bad fan")
    fleet.log(["r2-n01"])
    assert fleet.cluster.job("train").state is JobState.PENDING

    fleet.reconfigure(outside=beside_slurm(ours=["r1", "r2"]).policy.outside)
    assert fleet.cluster.job("train").ranks == ["r1-n02", "r1-n03"]
    assert [*fleet.cluster.nodes[NODE].holds] == ["slurm:ana"]
    assert says(fleet, "IDLE+DRAIN", OURS) is None


@pytest.mark.parametrize(
    ("states", "reason", "if_failed", "if_well"),
    [
        ("IDLE", "", Verb.DRAIN, None),
        ("IDLE", OURS, Verb.DRAIN, None),
        ("DOWN+NOT_RESPONDING", "Not responding", Verb.DRAIN, None),
        ("IDLE+DRAIN", OURS, None, Verb.RESUME),
        ("IDLE+DRAIN", "an earlier cause (nvlctl)", Verb.DRAIN, Verb.RESUME),
        ("DOWN+DRAIN", f"{OURS} : Not responding", None, Verb.RESUME),
        ("IDLE+DRAIN+REBOOT_REQUESTED", OURS, None, None),
        ("IDLE+DRAIN", f"{OURS} : Prolog error", None, None),
        ("IDLE+DRAIN", f"{OURS}, keep for the vendor", None, None),
        ("IDLE+DRAIN", "Not responding", None, None),
        ("DOWN", "bad fan", None, None),
        ("IDLE+FAIL", "bad fan", None, None),
    ],
)
def test_only_our_own_drains_are_changed(states, reason, if_failed, if_well):
    fleet = beside_slurm()
    assert (says(fleet, states, reason) or [None])[0] is if_well
    fleet.log([NODE])
    assert (says(fleet, states, reason) or [None])[0] is if_failed


@pytest.mark.parametrize(
    ("states", "reason", "if_failed", "if_well"),
    [
        ("IDLE", "", Verb.DRAIN, None),
        ("MIXED", "", Verb.FAIL, None),
        ("IDLE+COMPLETING+FAIL", OURS, None, Verb.RESUME),
        ("MIXED+FAIL", "an earlier cause (nvlctl)", None, Verb.RESUME),
        ("IDLE+FAIL", OURS, Verb.DRAIN, Verb.RESUME),
        ("MIXED+DRAIN", OURS, None, Verb.RESUME),
        ("IDLE+DRAIN+FAIL", OURS, Verb.DRAIN, Verb.DRAIN),
        ("IDLE+DRAIN+FAIL", "bad fan", None, None),
    ],
)
def test_a_node_is_not_drained_while_an_epilog_has_yet_to_run(states, reason, if_failed, if_well):
    fleet = beside_slurm()
    assert (says(fleet, states, reason, has_epilog=True) or [None])[0] is if_well
    fleet.log([NODE])
    assert (says(fleet, states, reason, has_epilog=True) or [None])[0] is if_failed


def test_silence_neither_drains_nor_resumes():
    fleet = beside_slurm()
    fleet.cut_off([NODE])
    assert says(fleet, "IDLE+DRAIN", OURS) is None
    fleet.tick(100)
    assert says(fleet, "ALLOCATED") is None


@pytest.mark.parametrize(
    ("settings", "why"),
    [
        ({"mode": Mode.OBSERVE}, "in observe mode"),
        ({"budget_nodes": 1}, "while automation is halted"),
    ],
)
def test_brakes_stop_writes_and_status_names_them(settings, why):
    fleet = beside_slurm(**settings)
    fleet.log(fleet.nodes)
    assert says(fleet, "IDLE") is None
    withheld = orders.withheld(fleet.cluster, {NODE: SlurmNode(frozenset(["IDLE"]))})
    assert withheld == [f"draining {NODE} in Slurm is withheld {why}"]


def test_a_drain_that_a_hook_caused_is_taken_over_only_if_the_hook_was_ours():
    fleet = beside_slurm()
    fleet.log([NODE])
    assert says(fleet, "IDLE+DRAIN", "Prolog error") is None
    fleet.put(replace(fleet.nodes[NODE].report(), has_failed_hook=True))
    assert says(fleet, "IDLE+DRAIN", "Prolog error").reason.endswith(OURS)
    assert says(fleet, "IDLE+DRAIN", orders.RESUMED).reason.endswith(OURS)
    assert says(fleet, "IDLE+DRAIN", "bad fan") is None


@pytest.mark.parametrize("states", ["ALLOCATED", "ALLOCATED+NOT_RESPONDING"])
def test_the_core_is_told_when_slurm_has_lost_a_node(states):
    fleet = beside_slurm()
    says(fleet, states)
    assert fleet.cluster.contacts[NODE].outside.is_lost == (states != "ALLOCATED")


def test_a_repair_command_waits_until_slurms_job_has_left():
    fleet = beside_slurm()
    fleet.nodes[NODE].tasks = frozenset([TaskKind.REMEDIATION])
    fleet.log([NODE], remedy=Remedy.REBOOT)
    for states in ("IDLE", "MIXED+DRAIN", "IDLE+DRAIN"):
        assert not fleet.cluster.repairing
        says(fleet, states, OURS)
    assert fleet.cluster.repairing == {NODE}


@given(st.text(min_size=1, max_size=400).filter(str.strip))
def test_any_reason_is_one_plain_line_that_is_known_again_as_ours(text):
    fleet = beside_slurm([1])
    fleet.put(inputs.Drain((NODE,), text, "sam"))
    _, reason = says(fleet, "IDLE")
    assert reason.isascii()
    assert reason.isprintable()
    assert says(fleet, "IDLE+DRAIN", reason) is None
    fleet.put(inputs.Undrain((NODE,), "sam", "sam"))
    assert says(fleet, "IDLE+DRAIN", reason) == Order(Verb.RESUME)
