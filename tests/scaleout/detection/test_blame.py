"""Which part is blamed, as faults begin, spread and end."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nvl.core.state.node import Verdict
from nvl.scaleout.cabling.leaves import Cabling
from tests.support import depth
from tests.support.scale_out_detector import (
    AT,
    NIC,
    NIC_LOSS,
    NIC_STALL,
    Fabric,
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
    fabric = running(count, seed=seed)
    fabric.lose(0.0003, **NIC)
    fabric.lose(0.001, leaf=leaf)
    fabric.stall(0.4, rail=rail)
    three = {NIC_LOSS, f"loss leaf={leaf}", f"congestion rail={rail}"}
    assert sorted(fabric.run(30)) == sorted(f"+{name}" for name in three)
    assert fabric.run(20) == []
    fabric.clear()
    assert fabric.run(7) == []
    assert sorted(fabric.run(23)) == sorted(f"-{name}" for name in three)


def test_the_same_with_samples_30_seconds_apart():
    fabric = running(12, period=30)
    fabric.lose(0.0003, **NIC)
    fabric.lose(0.001, leaf="r007-leaf1")
    fabric.stall(0.4, rail=1)
    three = {NIC_LOSS, "loss leaf=r007-leaf1", "congestion rail=1"}
    assert sorted(fabric.run(150)) == sorted(f"+{name}" for name in three)
    fabric.clear()
    assert sorted(fabric.run(200)) == sorted(f"-{name}" for name in three)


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
    fabric = running(count, knows_cabling=knows_cabling)
    fabric.lose(0.001, **where)
    fabric.stall(0.4, **where)
    labels = blamed if knows_cabling else without_cabling
    assert sorted(fabric.run(30)) == [
        f"+{kind} {labels}".strip() for kind in ("congestion", "loss")
    ]
    is_own, ports = "node" in where, fabric.where(**where)
    assert verdicts(fabric) == [Verdict.DEGRADED if is_own else None, None]
    for cause in fabric.causes.values():
        assert set(cause.nodes) == set(fabric.node[ports])


def test_a_plane_is_blamed():
    names = [f"roce_p{plane}_r{rail}" for rail in range(2) for plane in range(2)]
    fabric = Fabric(*racks(2, names))
    fabric.rail, fabric.plane = np.divmod(fabric.rail, 2)
    fabric.run(10)
    fabric.stall(0.4, plane=1)
    assert fabric.run(30) == ["+congestion plane=1"]


def test_hosts_that_are_racks_of_one_still_share_a_rail():
    hosts = [(name, name, adapters) for name, _, adapters in racks(1)[0]]
    fabric = running(layout=(hosts, Cabling()))
    fabric.state[fabric.where(rail=3)] = 1
    assert fabric.run(80) == ["+loss rail=3"]
    assert verdicts(fabric) == [None]


def test_when_the_blame_widens_the_narrower_alert_resolves_and_when_it_narrows_it_returns():
    fabric = running(3)
    fabric.lose(0.001, **NIC)
    assert fabric.run(20) == [f"+{NIC_LOSS}"]
    fabric.lose(0.001, leaf="r001-leaf1")
    assert fabric.run(20) == ["+loss leaf=r001-leaf1", f"-{NIC_LOSS}"]
    fabric.lose(0.001, leaf="r002-leaf1")
    assert fabric.run(20) == ["+loss rail=1", "-loss leaf=r001-leaf1"]
    fabric.clear()
    fabric.lose(0.001, **NIC)
    assert fabric.run(40) == ["-loss rail=1", f"+{NIC_LOSS}"]


def test_a_fault_on_one_nic_stays_apart_from_a_rail_that_its_leaf_has_no_part_in():
    fabric = running(3)
    fabric.lose(0.001, leaf=["r002-leaf1", "r003-leaf1"])
    fabric.lose(0.001, **NIC)
    assert sorted(fabric.run(30)) == [f"+{NIC_LOSS}", "+loss rail=1"]


def test_a_leaf_is_judged_by_its_busy_ports():
    fabric = running()
    fabric.use[fabric.where(node=nodes(6, 18))] = 0
    fabric.run(5)
    fabric.lose(0.001, leaf="r001-leaf0")
    assert fabric.run(30) == ["+loss leaf=r001-leaf0"]


def test_bad_cables_do_not_become_a_leaf_when_their_neighbours_go_idle():
    fabric = running()
    fabric.lose(0.001, node=nodes(1, 3), nic="mlx5_0")
    assert len(fabric.run(20)) == 3
    fabric.use[fabric.where(node=nodes(4, 18))] = 0
    assert fabric.run(60) == []


@pytest.mark.parametrize(
    ("ratio", "peers"),
    [(0.002, {"node": ["r001-n02", "r002-n04"]}), (0.002, {"node": "r002-n04"}), (0.0003, {})],
    ids=["ring", "pair", "all to all"],
)
@pytest.mark.parametrize("is_stuck", [False, True])
def test_a_bad_cables_peers_are_not_blamed(ratio, peers, is_stuck):
    fabric = Fabric(*racks(2))
    fabric.totals[fabric.where(node="r002-n04"), AT["port_rcv_errors"]] = 65535 * is_stuck
    fabric.run(10)
    fabric.resend(ratio, rail=1, **peers)
    fabric.lose(0.004, **NIC)
    assert fabric.run(40) == [f"+{NIC_LOSS}"]
    fabric.clear()
    assert fabric.run(40) == [f"-{NIC_LOSS}"]


def test_loss_that_only_a_switch_counts_is_placed_where_it_stands_out():
    fabric = running(3)
    fabric.resend(0.0005, node=["r001-n02", "r001-n04"], rail=1)
    fabric.resend(0.002, **NIC)
    fabric.resend(0.0002, rail=2)
    fabric.resend(0.002, leaf="r002-leaf2")
    assert sorted(fabric.run(30)) == ["+loss leaf=r002-leaf2", f"+{NIC_LOSS}"]
    assert verdicts(fabric) == [None, None]


def test_retransmits_with_nothing_in_common_are_not_localised():
    fabric = running()
    fabric.resend(0.001, node=["r001-n02", "r001-n09", "r002-n04"], rail=0)
    assert fabric.run(30) == ["+loss"]
    assert fabric.causes["loss"].summary.startswith("the fabric (not localised) is resending")


def test_a_slow_host_is_blamed_for_the_stalls_that_it_causes():
    fabric = running()
    fabric.stall(0.5, rail=1)
    fabric.stall(0, **NIC)
    fabric.per_second["pausing_microseconds"][fabric.where(**NIC)] = 0.5e6
    assert fabric.run(60) == [f"+{NIC_STALL}"]
    assert fabric.causes[NIC_STALL].symptoms == ("slow_host",)


PARTS = st.sampled_from([{"leaf": "r002-leaf3"}, {"rail": 0}, {"rack": "r003"}])


@settings(max_examples=depth.scaled(8))
@given(st.integers(0, 2**32), PARTS, st.floats(2e-4, 0.05), st.integers(0, 6))
def test_a_shared_fault_is_one_alert_from_start_to_end(seed, where, ratio, spread_seconds):
    """Even when it reaches its ports over some seconds, and hurts them unequally."""
    fabric = running(3, seed=seed, fail_lossy_nodes=True)
    ports, news = fabric.where(**where), []
    begins = fabric.random.integers(0, spread_seconds + 1, len(ports))
    ratios = ratio * fabric.random.uniform(0.6, 1.4, len(ports))
    for second in range(25):
        for column in ("port_rcv_errors", "packet_seq_err"):
            fabric.per_packet[column] = ratios * (ports & (begins <= second))
        news += fabric.run(1)
        assert not any(verdicts(fabric))
    fabric.clear()
    ((label, value),) = where.items()
    assert news + fabric.run(30) == [f"{sign}loss {label}={value}" for sign in "+-"]


def test_a_fault_explains_no_retransmits_in_another_job():
    fabric = running()
    fabric.detector.set_jobs({node: node[:4] for node in fabric.node})
    fabric.lose(0.004, **NIC)
    fabric.resend(0.002, node=["r001-n04", "r002-n04"], rail=1)
    assert sorted(fabric.run(30)) == [f"+{NIC_LOSS}", "+loss node=r002-n04 nic=mlx5_1"]


def test_a_few_stalled_nodes_are_named_and_many_are_not_localised():
    fabric = running()
    fabric.stall(0.4, node=nodes(1, 3))
    assert sorted(fabric.run(30)) == [f"+congestion node={node}" for node in nodes(1, 3)]
    fabric.stall(0.4, node=nodes(1, 6, "r002"))
    assert fabric.run(30)[0] == "+congestion"
    assert list(fabric.alerts) == ["congestion"]


@pytest.mark.parametrize("seed", range(3))
def test_a_shared_fault_that_ends_disturbs_no_other_alert(seed):
    fabric = running(3, seed=seed)
    fabric.stall(0.4, node=nodes(3, 4), rail=1)
    fabric.stall(0.4, rail=0)
    assert len(fabric.run(40)) == 3
    fabric.stall(0, rail=0)
    assert fabric.run(25) == ["-congestion rail=0"]


def test_a_leaf_makes_no_rail_with_a_rack_that_is_about_to_be_blamed():
    fabric = running(2)
    fabric.lose(0.001, leaf=["r001-leaf0", "r002-leaf0"])
    fabric.run(3)
    fabric.lose(0.001, rack="r002")
    assert sorted(fabric.run(30)) == ["+loss leaf=r001-leaf0", "+loss rack=r002"]


def test_an_old_alert_widens_straight_to_the_rack():
    fabric = running(1)
    fabric.lose(0.001, **NIC)
    fabric.run(30)
    fabric.lose(0.001, node=NIC["node"])
    fabric.run(3)
    fabric.lose(0.001)
    assert fabric.run(20) == ["+loss rack=r001", f"-{NIC_LOSS}"]


def test_bad_cables_do_not_become_a_leaf_when_their_neighbours_blip():
    fabric = running(1)
    fabric.lose(0.001, node=nodes(1, 6), rail=0)
    assert len(fabric.run(20)) == 6
    fabric.lose(0.001, rail=0)
    news = fabric.run(3)
    fabric.lose(0, node=nodes(7, 18))
    assert news + fabric.run(20) == []
