import pytest
from hypothesis import given
from hypothesis import strategies as st

from nvl.core.state import inputs
from nvl.core.state.alert import AlertName, Severity
from tests.support.fleet import Fleet


def silence(fleet, seconds=60, reason="service", **matchers):
    fleet.put(inputs.AddSilence(matchers, seconds, reason, "sam"))


def told(fleet):
    return [(notice.subject["node"], notice.ends_at is None) for notice in fleet.notices]


def test_a_racks_silence_holds_back_its_nodes_new_alerts_until_it_expires():
    fleet = Fleet([3, 1], probation_seconds=0)
    fleet.log(["r1-n01"])
    silence(fleet, rack=("r1",))
    fleet.log(["r1-n02", "r1-n03", "r2-n01"])
    fleet.reboot(["r1-n01", "r1-n02"], not_ready="")
    before = [("r1-n01", True), ("r2-n01", True), ("r1-n01", False)]
    fleet.restart(down_seconds=50)
    fleet.report(fleet.nodes)
    assert told(fleet) == before
    fleet.tick(10)
    assert told(fleet) == [*before, ("r1-n03", True)]
    assert not fleet.cluster.site.silences
    fleet.check()


def test_the_same_request_again_at_once_makes_no_second_silence():
    fleet = Fleet([1])
    for seconds in (600, 600, 900):
        silence(fleet, seconds, job=("x",))
        fleet.tick(1)
    assert [*fleet.cluster.site.silences] == [1, 2]


def test_an_alert_must_match_every_label():
    fleet = Fleet([2])
    silence(fleet, node=("r1-n01",), alertname=("NodeFailed",))
    silence(fleet, node=("r1-n02",), alertname=("NodeSilent",))
    fleet.log(fleet.nodes)
    assert told(fleet) == [("r1-n02", True)]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, "say what to silence"),
        ({"node": ("r1-n99",)}, "no node is named"),
        ({"rack": ("r9",)}, "no rack is named"),
        ({"alertname": ("NodeFaild",)}, "use NodeFailed"),
        ({"host": ("x",)}, "no alert has the label 'host'"),
        ({"job": ("x",), "reason": " "}, "needs a reason"),
        ({"job": ("x",), "seconds": float("nan")}, "lasts from"),
        ({"job": ("x",), "seconds": 31 * 86400}, "30 days"),
    ],
)
def test_a_silence_that_makes_no_sense_is_refused(options, cause):
    fleet = Fleet([1])
    with pytest.raises(inputs.Refused, match=cause):
        silence(fleet, **options)
    assert not fleet.cluster.site.silences


STEPS = st.sampled_from(["warning", "critical", "resolve", "tick"]) | st.sets(
    st.sampled_from(Severity), min_size=1
)


@given(st.lists(STEPS, max_size=20))
def test_receivers_hear_of_each_alert_once_and_of_its_end_only_then(steps):
    fleet, about = Fleet([1]), (AlertName.PACKET_LOSS, {"rail": "2"})
    for step in steps:
        if isinstance(step, set):
            silence(fleet, 2, severity=tuple(sorted(step)))
        elif step == "tick":
            fleet.tick(1)
        elif step == "resolve":
            fleet.put(inputs.ResolveAlert(*about))
        else:
            fleet.put(inputs.RaiseAlert(*about, Severity(step), {}))
        fleet.check()
    fleet.tick(2)
    assert not any(alert.is_silenced for alert in fleet.cluster.alerts.values())
    fleet.put(inputs.ResolveAlert(*about))
    for severity in Severity:
        fires = [notice.ends_at is None for notice in fleet.notices if notice.severity is severity]
        assert fires == [True, False] * (len(fires) // 2)
