"""What is alerted on, and when, as unsynchronised agents report."""

from array import array
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nvl.agent.nics.counters import COLUMNS
from nvl.common.tables import BLIND, MISSING, Table
from nvl.core.state.alert import Alert, AlertName, Severity
from nvl.core.state.findings import Verdict
from nvl.scaleout.cabling.leaves import Adapter
from nvl.scaleout.detection.detector import Detector
from nvl.scaleout.detection.thresholds import Thresholds
from tests.support import depth
from tests.support.scale_out_detector import (
    AT,
    NIC,
    NIC_LOSS,
    NIC_STALL,
    Network,
    nodes,
    racks,
    running,
    verdicts,
)


def flap(network, times, **labels):
    news = []
    for _ in range(times):
        network.totals[network.where(**labels), AT["link_downed"]] += 1
        news += network.run(20)
    return news


@pytest.mark.parametrize("ratio", [0.0001, 0.001, 0.05])
def test_one_lossy_nic_fires_in_15_seconds_and_resolves_in_20(ratio):
    network = running(1)
    network.lose(ratio, **NIC)
    assert network.run(15) == [f"+{NIC_LOSS}"]
    cause = network.causes[NIC_LOSS]
    assert (cause.severity, cause.verdict) == (Severity.CRITICAL, Verdict.DEGRADED)
    assert (cause.symptoms, cause.nodes) == (("physical_loss",), ("r001-n03",))
    assert cause.evidence.endswith("cabled to r001-leaf1 port 3")
    network.clear()
    assert network.run(20) == [f"-{NIC_LOSS}"]


@pytest.mark.parametrize(
    ("setting", "value", "alert", "symptom", "severity"),
    [
        ("per_packet rx_prio_discards", 0.001, NIC_LOSS, "buffer_loss", "critical"),
        ("per_packet retrans_pkts", 0.001, NIC_LOSS, "retransmits", "critical"),
        ("per_second symbol_error", 50, NIC_LOSS, "symbol_errors", "warning"),
        ("per_second rx_corrected_bits_phy", 4e7, NIC_LOSS, "corrected_bits", "warning"),
        ("rate", 25e9, NIC_LOSS, "below_rate", "warning"),
        ("per_packet np_ecn_marked_roce_packets", 0.3, NIC_STALL, "ecn_marks", "warning"),
        ("use", 0.97, NIC_STALL, "saturation", "warning"),
        ("use", 0.1, NIC_STALL, "imbalance", "warning"),
    ],
)
def test_each_symptom_is_named_and_leaves_its_node_alone(setting, value, alert, symptom, severity):
    network = running(1)
    name, *column = setting.split()
    values = getattr(network, name)[column[0]] if column else getattr(network, name)
    before, values[network.where(**NIC)] = values[0], value
    assert network.run(75) == [f"+{alert}"]
    cause = network.causes[alert]
    assert (cause.symptoms, cause.severity, cause.verdict) == ((symptom,), severity, None)
    values[:] = before
    assert network.run(25) == [f"-{alert}"]


def test_a_bond_that_has_always_lacked_a_member_is_below_its_rate():
    network = running(1)
    network.totals[network.where(**NIC), AT["members_down"]] = 1
    assert network.run(75) == [f"+{NIC_LOSS}"]
    cause = network.causes[NIC_LOSS]
    assert "with 1 of its bond's members down" in cause.evidence
    assert (cause.symptoms, cause.verdict) == (("below_rate",), None)


def test_discards_are_still_seen_once_their_counter_has_filled_up():
    network = running(1)
    network.per_packet["port_xmit_discards"][network.where(**NIC)] = 0.02
    network.resend(0.02, **NIC)
    assert network.run(30) == [f"+{NIC_LOSS}"]
    assert (network.causes[NIC_LOSS].symptoms, verdicts(network)) == (("buffer_loss",), [None])
    network.clear()
    assert network.run(25) == [f"-{NIC_LOSS}"]


def test_bursts_are_inferred_from_stalls_at_low_use_only():
    network = running(1)
    network.stall(0.14, **NIC)
    assert network.run(75) == []
    network.use[:] = 0.1
    assert network.run(75) == [f"+{NIC_STALL}"]
    assert "inferred" in network.causes[NIC_STALL].summary


def test_background_errors_blips_and_thin_traffic_raise_nothing():
    network = running(1)
    network.lose(2e-5)
    network.stall(0.05)
    network.use[network.where(node="r001-n09")] = 1e-5
    network.lose(0.5, node="r001-n09")
    for ratio in (0.01, 0) * 2:
        network.lose(ratio, **NIC)
        assert network.run(5 if ratio else 30) == []


def test_one_long_window_shows_nothing_to_persist():
    network = running(1)
    network.silent[:] = True
    network.lose(0.01, **NIC)
    network.run(60)
    network.clear()
    network.silent[:] = False
    assert network.run(30) == []


def test_loss_that_keeps_returning_is_sporadic_and_fires_once():
    network, news = running(1), []
    for ratio in (0.002, 0) * 6:
        network.lose(ratio, **NIC)
        news += network.run(2 if ratio else 25)
    assert news == [f"+{NIC_LOSS}"]
    assert network.causes[NIC_LOSS].symptoms == ("sporadic_physical_loss",)
    assert network.run(110) == [f"-{NIC_LOSS}"]


def test_a_level_that_hovers_and_data_that_is_missing_resolve_nothing():
    network = running(1)
    network.lose(0.0002, **NIC)
    assert network.run(15) == [f"+{NIC_LOSS}"]
    network.lose(0.00008, **NIC)
    assert network.run(30) == []
    for missing in (network.unreadable, network.silent):
        missing[:] = True
        network.clear()
        assert network.run(150) == []


def test_an_alert_on_a_port_that_goes_idle_resolves_only_much_later():
    network = running(1, idle_resolve_seconds=100)
    network.lose(0.001, **NIC)
    network.run(15)
    network.use[:] = 0
    assert (network.run(90), network.run(25)) == ([], [f"-{NIC_LOSS}"])


def test_flaps_settle_from_the_latest_recovery():
    network = running(1, flap_gap_seconds=100)
    assert (flap(network, 2, **NIC), flap(network, 1, **NIC)) == ([], [f"+{NIC_LOSS}"])
    assert verdicts(network) == [Verdict.DEGRADED]
    assert network.run(60) + flap(network, 1, **NIC) + network.run(70) == []
    assert network.run(20) == [f"-{NIC_LOSS}"]


def test_a_flapping_leaf_is_one_alert():
    assert flap(running(), 3, leaf="r001-leaf2") == ["+loss leaf=r001-leaf2"]


def test_a_port_that_stays_down_fails_its_node_each_time_that_it_is_pulled():
    network = running(1)
    for _ in range(2):
        network.state[network.where(**NIC)] = 1
        assert (network.run(55), network.run(20)) == ([], [f"+{NIC_LOSS}"])
        assert verdicts(network) == [Verdict.FATAL]
        network.state[:] = 4
        assert network.run(25) == [f"-{NIC_LOSS}"]


@pytest.mark.parametrize(
    ("where", "state", "expected"),
    [
        ({"leaf": "r001-leaf1"}, 1, [None]),
        ({"rail": 1}, 1, [None]),
        ({"node": nodes(1, 4), "rail": 1}, 1, [Verdict.DEGRADED] * 4),
        (NIC, 2, [None]),
    ],
    ids=["leaf", "rail", "part of a leaf", "no subnet manager"],
)
def test_a_shared_outage_fails_no_node(where, state, expected):
    network = running(down_seconds=15)
    network.state[network.where(**where)] = state
    for _ in range(40):
        network.run(1)
        assert Verdict.FATAL not in verdicts(network)
    assert verdicts(network) == expected


@pytest.mark.parametrize(("knows_cabling", "news"), [(False, []), (True, [f"+{NIC_LOSS}"])])
def test_a_port_that_was_never_up_counts_only_if_the_cabling_has_it(knows_cabling, news):
    network = Network(*racks(1), knows_cabling=knows_cabling)
    network.state[network.where(**NIC)] = 1
    network.use[:] = 0
    assert network.run(80) == news
    assert verdicts(network) == [Verdict.FATAL] * len(news)


def test_config_can_fail_a_lossy_node_but_not_those_of_a_lossy_leaf():
    network = running(fail_lossy_nodes=True)
    network.lose(0.02, **NIC)
    network.lose(0.02, leaf="r002-leaf0")
    network.run(30)
    seen = {name: cause.verdict for name, cause in network.causes.items()}
    assert seen == {NIC_LOSS: Verdict.FATAL, "loss leaf=r002-leaf0": None}


@pytest.mark.parametrize("period", [1, 30])
def test_a_restart_repeats_nothing_and_resolves_what_ended_meanwhile(period):
    network = running(4, period=period)
    network.lose(0.001, **NIC)
    network.lose(0.001, leaf="r002-leaf0")
    network.lose(0.001, node="r003-n07")
    network.stall(0.4, leaf=["r001-leaf3", "r004-leaf3"])
    seconds = 30 + 4 * period
    assert len(network.run(seconds)) == 4
    before = {name: cause.verdict for name, cause in network.causes.items()}
    network.restart()
    assert network.run(seconds) == []
    assert {name: cause.verdict for name, cause in network.causes.items()} == before
    network.clear()
    network.restart()
    assert sorted(network.run(seconds)) == sorted(f"-{name}" for name in before)


def test_after_a_restart_a_silent_nodes_alert_stands_and_a_removed_nodes_ends():
    network = running(1)
    network.lose(0.001, **NIC)
    network.run(20)
    network.silent[network.where(node=NIC["node"])] = True
    network.run(2)
    network.restart()
    assert network.run(320) == []
    network.detector.forget(NIC["node"])
    assert network.run(1) == [f"-{NIC_LOSS}"]


def test_an_agent_that_starts_again_from_zero_changes_nothing():
    network = running(1)
    network.lose(0.0003, **NIC)
    network.run(20)
    network.totals[:] = 0
    assert network.run(30) == []


def test_views():
    network = running()
    network.lose(0.001, **NIC)
    network.unreadable[network.where(rack="r002", rail=3)] = True
    network.run(80)
    view = network.detector.view(network.now)
    status = view.status()
    assert (status.ports, status.reporting, status.blind, status.leaves) == (144, 126, 1, 8)
    loss = pytest.approx(0.001, rel=0.1)
    assert view.heatmap("loss").rows == {"r001": (0, loss, 0, 0), "r002": (0, 0, 0, None)}
    by_node = view.heatmap("use", by_node=True, rack="r001").rows
    assert by_node == dict.fromkeys(nodes(1, 18), pytest.approx((0.55,) * 4))
    port = view.ports(NIC["node"])[1]
    assert (port.leaf, port.leaf_port, port.blind) == ("r001-leaf1", "3", ("port_rcv_errors",))
    ages = [point.age_seconds for point in port.history]
    assert (len(ages), ages, port.history[-1].loss) == (60, sorted(ages, reverse=True), loss)
    assert view.ports("stranger") == []
    assert network.detector.view(network.now + 100).heatmap("use").rows["r001"] == (None,) * 4
    network.detector.absent = [NIC["node"]]
    view = network.detector.view(network.now)
    assert (view.status().reporting, view.ports(NIC["node"])[1].state) == (122, None)


@settings(max_examples=depth.scaled(6))
@given(st.integers(0, 2**32).map(Random))
def test_nonsense_from_agents_and_nodes_that_come_and_go_never_stop_the_detector(random):
    detector = Detector(Thresholds(fire_after_seconds=0, sustained_seconds=0, down_seconds=0))
    subjects = [{}, {"rail": "1"}, {"leaf": "gone"}, {"node": "n0"}, {"rack": "a", "rail": "0"}]
    detector.inherit(Alert(AlertName.PACKET_LOSS, s, Severity.CRITICAL, {}, 0) for s in subjects)
    values, placed = [0, 1, 4, 10**6, 10**12, 2**63 - 1, 2**63, BLIND, MISSING], set()
    for now in range(30):
        for node in (f"n{number}" for number in range(5)):
            rows = ("x", "y", "y")[: random.choice([2] * 9 + [0, 1, 3])]
            detector.place(node, random.choice("aaaab"), [Adapter(row) for row in rows])
            columns = tuple(random.sample(COLUMNS, random.choice([0, 5] + [len(COLUMNS)] * 9)))
            cells = array("Q", random.choices(values, k=len(rows) * len(columns)))
            detector.observe(node, Table(rows, columns, cells, random.choice([now, now, 1e-40, 0])))
            placed.add(node)
            if random.random() < 0.1:
                detector.forget(node)
                placed.remove(node)
        for cause in detector.judge(now):
            assert set(cause.nodes) <= placed
            assert cause.verdict is None or cause.nodes == (cause.labels["node"],)
        assert detector.view(now).status().ports <= 3 * len(placed)
