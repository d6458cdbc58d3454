from dataclasses import replace

import pytest

from nvl.controller.api import views
from nvl.core.state import inputs
from nvl.core.state.job import JobState
from nvl.core.state.policy import Mode
from nvl.core.state.site import Response
from nvl.options.spec import JobSpec
from tests.support.fleet import Fleet

SIGNALS = {"leak": Response(True), "power": Response(False), "smoke": Response(True, latches=True)}


def site(racks, **settings):
    fleet = Fleet(racks, signals=SIGNALS, **settings)
    fleet.submit(JobSpec("train", "ana", 2, ("x",)))
    assert fleet.cluster.job("train").ranks == ["r1-n01", "r1-n02"]
    return fleet


def signal(fleet, name, *racks, on=True):
    fleet.put(*(inputs.FacilitySignal(name, rack, on) for rack in racks))
    fleet.check()


def held(fleet):
    return sorted({name[:2] for name, node in fleet.cluster.nodes.items() if node.holds})


def test_a_hold_leaves_work_running_and_an_evacuation_moves_it():
    fleet = site([2, 2])
    signal(fleet, "power", "r1")
    assert (held(fleet), fleet.cluster.job("train").generation) == (["r1"], 1)
    for _ in range(2):
        signal(fleet, "leak", "r1")
    assert fleet.cluster.job("train").ranks == ["r2-n01", "r2-n02"]
    assert [notice.subject["signal"] for notice in fleet.notices] == ["power", "leak"]
    signal(fleet, "leak", "r1", on=False)
    assert [*fleet.cluster.nodes["r1-n01"].holds] == ["facility:power"]
    signal(fleet, "power", "r1", on=False)
    assert (held(fleet), fleet.cluster.alerts) == ([], {})


def test_work_with_nowhere_to_go_is_requeued_and_a_latched_rack_waits_for_a_person():
    fleet = site([2])
    signal(fleet, "smoke", "r1")
    signal(fleet, "smoke", "r1", on=False)
    assert fleet.cluster.job("train").state is JobState.PENDING
    fleet.put(inputs.Undrain((), "facility:smoke", "sam", racks=("r1",)))
    assert fleet.cluster.job("train").state is JobState.RUNNING


def test_a_storm_of_signals_halts_automation_at_its_budget():
    fleet = site([18] * 5)
    signal(fleet, "leak", "r5", "r4", "r1", "r2")
    assert (held(fleet), fleet.cluster.job("train").generation) == (["r4", "r5"], 1)
    assert views.status(fleet.cluster).withheld == [
        f"evacuation of {rack} for leak is withheld while automation is halted"
        for rack in ("r1", "r2")
    ]
    signal(fleet, "leak", "r2", on=False)
    fleet.restart()
    fleet.report(fleet.nodes)
    fleet.put(inputs.Resume("sam"))
    assert (held(fleet), fleet.cluster.job("train").ranks[0]) == (["r1", "r4", "r5"], "r2-n01")
    assert not fleet.cluster.brakes.is_halted


def test_observe_mode_only_alerts():
    fleet = site([2, 2], mode=Mode.OBSERVE)
    signal(fleet, "leak", "r1")
    (notice,) = fleet.notices
    assert all(fact in notice.annotations["impact"] for fact in ("r1", "leak", "observe"))
    assert held(fleet) == []


def test_a_person_can_overrule_a_stuck_sensor_and_a_node_that_joins_is_held():
    fleet = site([2, 2])
    signal(fleet, "leak", "r2")
    fleet.put(inputs.Undrain((), "facility:leak", "sam", racks=("r2",)))
    (alert,) = fleet.cluster.alerts.values()
    assert "lifted its holds on 2 of" in alert.annotations["impact"]
    signal(fleet, "leak", "r2")
    fleet.nodes["r2-n03"] = fleet.make_node("r2-n03", 2, 2)
    fleet.report(["r2-n03"])
    assert [name for name, node in fleet.cluster.nodes.items() if node.holds] == ["r2-n03"]


def test_an_alarm_outlasts_its_racks_domain_and_ends_with_its_config():
    fleet = site([2, 2])
    signal(fleet, "leak", "r2")
    signal(fleet, "power", "r2")
    for node in (fleet.nodes["r2-n01"], fleet.nodes["r2-n02"]):
        node.hardware = replace(node.hardware, domain="new")
    fleet.report(fleet.nodes)
    signal(fleet, "leak", "r2", on=False)
    fleet.reconfigure(signals={})
    assert ([*fleet.cluster.nodes["r2-n01"].holds], fleet.cluster.alerts) == (
        ["facility:power"],
        {},
    )


def test_an_alert_names_the_trays_that_are_wet_now():
    fleet = site([2, 2])
    for name, is_on in ("r2-n01", True), ("r2-n02", True), ("r2-n01", False):
        fleet.put(inputs.FacilitySignal("leak", "r2", is_on, f"at {name}", name))
    (alert,) = fleet.cluster.alerts.values()
    assert all("r2-n02" in alert.annotations[note] for note in ("action", "evidence"))
    assert "r2-n01" not in str(alert.annotations)


def test_an_unknown_rack_changes_nothing():
    fleet = site([2])
    with pytest.raises(inputs.NotFound):
        signal(fleet, "leak", "r9")
    assert not fleet.cluster.site.alarms


def test_under_a_brake_new_work_goes_to_an_alarmed_rack_only_if_it_fits_nowhere_else():
    fleet = site([2, 2, 2], mode=Mode.OBSERVE)
    signal(fleet, "leak", "r2")
    for name, rack in ("first", "r3"), ("second", "r2"):
        fleet.submit(JobSpec(name, "ana", 2, ("x",)))
        assert fleet.cluster.job(name).ranks == [f"{rack}-n01", f"{rack}-n02"]
    signal(fleet, "leak", "r2", on=False)
    assert not any(node.chosen_last for node in fleet.cluster.nodes.values())


def test_an_alarm_is_an_incident_that_blames_no_node():
    fleet = site([2, 2])
    signal(fleet, "leak", "r2")
    fleet.put(inputs.NoteIncident("r2", "sam", ticket="DC-7"))
    incident = fleet.cluster.incidents.find("r2")
    assert incident.ticket == "DC-7"
    assert [part.node for part in incident.parts] == [""]
