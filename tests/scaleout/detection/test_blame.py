"""Which part is blamed, as faults begin, spread and end."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nvl.core.state.findings import Verdict
from nvl.scaleout.cabling.leaves import Cabling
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


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    ("count", "leaf", "rail"),
    [(2, "r002-leaf0", 2), (2, "r002-leaf2", 2), (3, "r002-leaf1", 1), (3, "r001-leaf0", 1)],
)
def test_three_faults_at_once_give_three_alerts_in_30_seconds(count, leaf, rail, seed):
    network = running(count, seed=seed)
    network.lose(0.0003, **NIC)
    network.lose(0.001, leaf=leaf)
    network.stall(0.4, rail=rail)
    three = {NIC_LOSS, f"loss leaf={leaf}", f"congestion rail={rail}"}
    assert sorted(network.run(30)) == sorted(f"+{name}" for name in three)
    assert network.run(20) == []
    network.clear()
    assert network.run(7) == []
    assert sorted(network.run(23)) == sorted(f"-{name}" for name in three)


def test_the_same_with_samples_30_seconds_apart():
    network = running(12, period=30)
    network.lose(0.0003, **NIC)
    network.lose(0.001, leaf="r007-leaf1")
    network.stall(0.4, rail=1)
    three = {NIC_LOSS, "loss leaf=r007-leaf1", "congestion rail=1"}
    assert sorted(network.run(150)) == sorted(f"+{name}" for name in three)
    network.clear()
    assert sorted(network.run(200)) == sorted(f"-{name}" for name in three)


@pytest.mark.parametrize(
    ("count", "where", "blamed", "without_cabling"),
    [
        (2, {"node": "r001-n03"}, "node=r001-n03", "node=r001-n03"),
        (1, {"rail": 2}, "leaf=r001-leaf2", "rail=2 rack=r001"),
        (3, {"leaf": ["r001-leaf2", "r003-leaf2"]}, "rail=2", "rail=2"),
        (3, {"rack": "r002"}, "rack=r002", "rack=r002"),
        (1, {}, "rack=r001", "rack=r001"),
        (2, {}, "", ""),
    ],
)
@pytest.mark.parametrize("knows_cabling", [True, False])
def test_the_smallest_part_is_blamed(count, where, blamed, without_cabling, knows_cabling):
    network = running(count, knows_cabling=knows_cabling)
    network.lose(0.001, **where)
    network.stall(0.4, **where)
    labels = blamed if knows_cabling else without_cabling
    assert sorted(network.run(30)) == [
        f"+{kind} {labels}".strip() for kind in ("congestion", "loss")
    ]
    is_own, ports = "node" in where, network.where(**where)
    assert verdicts(network) == [Verdict.DEGRADED if is_own else None, None]
    for cause in network.causes.values():
        assert set(cause.nodes) == set(network.node[ports])


def test_a_plane_is_blamed():
    names = [f"roce_p{plane}_r{rail}" for rail in range(2) for plane in range(2)]
    network = Network(*racks(2, names))
    network.rail, network.plane = np.divmod(network.rail, 2)
    network.run(10)
    network.stall(0.4, plane=1)
    assert network.run(30) == ["+congestion plane=1"]


def test_hosts_that_are_racks_of_one_still_share_a_rail():
    hosts = [(name, name, adapters) for name, _, adapters in racks(1)[0]]
    network = running(layout=(hosts, Cabling()))
    network.state[network.where(rail=3)] = 1
    assert network.run(80) == ["+loss rail=3"]
    assert verdicts(network) == [None]


def test_when_the_blame_widens_the_narrower_alert_resolves_and_when_it_narrows_it_returns():
    network = running(3)
    network.lose(0.001, **NIC)
    assert network.run(20) == [f"+{NIC_LOSS}"]
    network.lose(0.001, leaf="r001-leaf1")
    assert network.run(20) == ["+loss leaf=r001-leaf1", f"-{NIC_LOSS}"]
    network.lose(0.001, leaf="r002-leaf1")
    assert network.run(20) == ["+loss rail=1", "-loss leaf=r001-leaf1"]
    network.clear()
    network.lose(0.001, **NIC)
    assert network.run(40) == ["-loss rail=1", f"+{NIC_LOSS}"]


def test_a_fault_on_one_nic_stays_apart_from_a_rail_that_its_leaf_has_no_part_in():
    network = running(3)
    network.lose(0.001, leaf=["r002-leaf1", "r003-leaf1"])
    network.lose(0.001, **NIC)
    assert sorted(network.run(30)) == [f"+{NIC_LOSS}", "+loss rail=1"]


def test_a_leaf_is_judged_by_its_busy_ports():
    network = running()
    network.use[network.where(node=nodes(6, 18))] = 0
    network.run(5)
    network.lose(0.001, leaf="r001-leaf0")
    assert network.run(30) == ["+loss leaf=r001-leaf0"]


def test_bad_cables_do_not_become_a_leaf_when_their_neighbours_go_idle():
    network = running()
    network.lose(0.001, node=nodes(1, 3), nic="mlx5_0")
    assert len(network.run(20)) == 3
    network.use[network.where(node=nodes(4, 18))] = 0
    assert network.run(60) == []


@pytest.mark.parametrize(
    ("ratio", "peers"),
    [(0.002, {"node": ["r001-n02", "r002-n04"]}), (0.002, {"node": "r002-n04"}), (0.0003, {})],
    ids=["ring", "pair", "all to all"],
)
@pytest.mark.parametrize("is_stuck", [False, True])
def test_a_bad_cables_peers_are_not_blamed(ratio, peers, is_stuck):
    network = Network(*racks(2))
    network.totals[network.where(node="r002-n04"), AT["port_rcv_errors"]] = 65535 * is_stuck
    network.run(10)
    network.resend(ratio, rail=1, **peers)
    network.lose(0.004, **NIC)
    assert network.run(40) == [f"+{NIC_LOSS}"]
    network.clear()
    assert network.run(40) == [f"-{NIC_LOSS}"]


def test_loss_that_only_a_switch_counts_is_placed_where_it_stands_out():
    network = running(3)
    network.resend(0.0005, node=["r001-n02", "r001-n04"], rail=1)
    network.resend(0.002, **NIC)
    network.resend(0.0002, rail=2)
    network.resend(0.002, leaf="r002-leaf2")
    assert sorted(network.run(30)) == ["+loss leaf=r002-leaf2", f"+{NIC_LOSS}"]
    assert verdicts(network) == [None, None]


def test_retransmits_with_nothing_in_common_are_not_localised():
    network = running()
    network.resend(0.001, node=["r001-n02", "r001-n09", "r002-n04"], rail=0)
    assert network.run(30) == ["+loss"]
    assert network.causes["loss"].labels == {}
    assert "not localised" in network.causes["loss"].summary
    assert "is resending" in network.causes["loss"].summary


def test_a_slow_host_is_blamed_for_the_stalls_that_it_causes():
    network = running()
    network.stall(0.5, rail=1)
    network.stall(0, **NIC)
    network.per_second["pausing_microseconds"][network.where(**NIC)] = 0.5e6
    assert network.run(60) == [f"+{NIC_STALL}"]
    assert network.causes[NIC_STALL].symptoms == ("slow_host",)


PARTS = st.sampled_from([{"leaf": "r002-leaf3"}, {"rail": 0}, {"rack": "r003"}])


@settings(max_examples=depth.scaled(8))
@given(st.integers(0, 2**32), PARTS, st.floats(2e-4, 0.05), st.integers(0, 6))
def test_a_shared_fault_is_one_alert_from_start_to_end(seed, where, ratio, spread_seconds):
    """Even when it reaches its ports over some seconds, and hurts them unequally."""
    network = running(3, seed=seed, fail_lossy_nodes=True)
    ports, news = network.where(**where), []
    begins = network.random.integers(0, spread_seconds + 1, len(ports))
    ratios = ratio * network.random.uniform(0.6, 1.4, len(ports))
    for second in range(25):
        for column in ("port_rcv_errors", "packet_seq_err"):
            network.per_packet[column] = ratios * (ports & (begins <= second))
        news += network.run(1)
        assert not any(verdicts(network))
    network.clear()
    ((label, value),) = where.items()
    assert news + network.run(30) == [f"{sign}loss {label}={value}" for sign in "+-"]


def test_a_fault_explains_no_retransmits_in_another_job():
    network = running()
    network.detector.set_jobs({node: node[:4] for node in network.node})
    network.lose(0.004, **NIC)
    network.resend(0.002, node=["r001-n04", "r002-n04"], rail=1)
    assert sorted(network.run(30)) == [f"+{NIC_LOSS}", "+loss node=r002-n04 nic=mlx5_1"]


def test_a_few_stalled_nodes_are_named_and_many_are_not_localised():
    network = running()
    network.stall(0.4, node=nodes(1, 3))
    assert sorted(network.run(30)) == [f"+congestion node={node}" for node in nodes(1, 3)]
    network.stall(0.4, node=nodes(1, 6, "r002"))
    assert network.run(30)[0] == "+congestion"
    assert list(network.alerts) == ["congestion"]


@pytest.mark.parametrize("seed", range(3))
def test_a_shared_fault_that_ends_disturbs_no_other_alert(seed):
    network = running(3, seed=seed)
    network.stall(0.4, node=nodes(3, 4), rail=1)
    network.stall(0.4, rail=0)
    assert len(network.run(40)) == 3
    network.stall(0, rail=0)
    assert network.run(25) == ["-congestion rail=0"]


def test_a_leaf_makes_no_rail_with_a_rack_that_is_about_to_be_blamed():
    network = running(2)
    network.lose(0.001, leaf=["r001-leaf0", "r002-leaf0"])
    network.run(3)
    network.lose(0.001, rack="r002")
    assert sorted(network.run(30)) == ["+loss leaf=r001-leaf0", "+loss rack=r002"]


def test_an_old_alert_widens_straight_to_the_rack():
    network = running(1)
    network.lose(0.001, **NIC)
    network.run(30)
    network.lose(0.001, node=NIC["node"])
    network.run(3)
    network.lose(0.001)
    assert network.run(20) == ["+loss rack=r001", f"-{NIC_LOSS}"]


def test_bad_cables_do_not_become_a_leaf_when_their_neighbours_blip():
    network = running(1)
    network.lose(0.001, node=nodes(1, 6), rail=0)
    assert len(network.run(20)) == 6
    network.lose(0.001, rail=0)
    news = network.run(3)
    network.lose(0, node=nodes(7, 18))
    assert news + network.run(20) == []
