"""What the agent makes of a series of readings, over restarts and reboots."""

import json
from array import array
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nvl.agent.config import GpusConfig
from nvl.agent.gpus import nvlink_trend
from nvl.agent.gpus.readings import (
    MEMORY_CALL,
    MISSING,
    RECOVERY_CALL,
    Fabric,
    GpuIdentity,
    GpuReading,
    NvmlCode,
    NvmlReading,
)
from nvl.agent.gpus.watch import GpuWatch
from nvl.agent.kernel import xid

DAY = 86400
NVL72 = Fabric(3, 0, "cluster", 2, 0x1AA, 1)
HGX = Fabric(3, 0, "", 0, 0x80, 1)
NO_FABRIC = Fabric(0, 0, "", 0, 0, 0)


def gpu(index=0, fabric=NVL72, count=18, values=None, **columns):
    """Each column gives the links that differ from a healthy one's."""
    healthy = {"state": 1, "tx_bytes": 10**12, "recoveries": 0, "failed_recoveries": 0}
    healthy |= {"symbol_errors": 0, "effective_ber_packed": 4095}
    links = {
        name: array("Q", [columns.get(name, {}).get(link, usual) for link in range(count)])
        for name, usual in healthy.items()
    }
    identity = GpuIdentity(index, f"GPU-{index}", pci=f"000{index}:01:00", link_count=count)
    known = {"clock_events": 0x4, "recovery_action": 0, "ecc_uncorrected": 0} | (values or {})
    known = {name: value for name, value in known.items() if value is not None}
    return GpuReading(identity, fabric, known, links if count else {})


def every(value):
    return dict.fromkeys(range(18), value)


class Node:
    def __init__(self, folder, **config):
        self.path, self.config, self.now, self.boots = (
            folder / "gpus.json",
            GpusConfig(**config),
            1e9,
            0,
        )
        self.path.unlink(missing_ok=True)
        self.watch = None
        self.restart()

    def restart(self, *, reboot=False):
        if self.watch:
            self.watch.save()
        self.boots += reboot
        self.watch = GpuWatch(self.config, self.path, f"boot-{self.boots}", lambda: self.now)

    def read(self, *gpus, after=1, busy=False, **reading):
        """The code and verdict of each finding, lasting or not; then "held" if it is held back."""
        self.now += after
        once = self.watch.take(NvmlReading(self.now, gpus=list(gpus), **reading), is_busy=busy)
        self.findings = [*once, *self.watch.health.conditions]
        said = {f"{finding.code} {finding.verdict.name.lower()}" for finding in self.findings}
        return sorted(said) + ["held"] * bool(self.watch.health.not_ready)


@pytest.fixture
def node(tmp_path):
    node = Node(tmp_path)
    assert node.read(gpu()) == []
    return node


STARTING = {
    "links training": (gpu(state=every(0)), "link_down"),
    "one link late": (gpu(state={3: 0}), "link_down"),
    "joining": (gpu(fabric=replace(NVL72, state=2)), "fabric_not_joined"),
    "completed with a failed status": (gpu(fabric=replace(HGX, status=999)), "fabric_not_joined"),
    "unhealthy routes": (gpu(fabric=replace(NVL72, health_mask=0x19A)), "fabric_unhealthy"),
    "too few links": (gpu(fabric=replace(NVL72, health_mask=0x5AA)), "fabric_unhealthy"),
    "unhealthy summary": (gpu(fabric=replace(NVL72, health_summary=2)), "fabric_unhealthy"),
    "a B200 with every link inactive": (gpu(fabric=HGX, state=every(0)), "link_down"),
    "no answer": (GpuReading(GpuIdentity(0), errors={"call": 999}), "gpu_unreadable"),
}


@pytest.mark.parametrize(("reading", "code"), STARTING.values(), ids=STARTING)
def test_a_booting_node_is_held_back_and_fails_only_if_it_never_comes_up(tmp_path, reading, code):
    node = Node(tmp_path)
    assert node.read(reading) == node.read(reading, after=890) == ["held"]
    assert node.read(reading, after=20, busy=True) == ["held"]
    assert f"{code} fatal" in node.read(reading)
    assert node.read(gpu()) == []


@pytest.mark.parametrize(
    "reading",
    [
        gpu(count=0, fabric=NO_FABRIC),
        gpu(count=0, fabric=None),
        gpu(count=12, fabric=NO_FABRIC, state=every(0)),
        gpu(fabric=HGX),
        gpu(count=36, state=every(2)),
        gpu(state={5: MISSING}, recoveries=every(MISSING)),
        gpu(fabric=replace(NVL72, health_mask=0xAA)),
        gpu(recoveries=every(900), failed_recoveries={1: 7}, values={"ecc_uncorrected": 12}),
        gpu(symbol_errors={2: 10**9}, effective_ber_packed={2: 0x306}),
        replace(gpu(state=every(0)), is_mig=True),
    ],
    ids=[
        "no NVLink",
        "no fabric call",
        "no bridge",
        "HGX",
        "asleep",
        "unsupported fields",
        "mask 0xAA",
        "lifetime totals",
        "an old bit error rate",
        "MIG",
    ],
)
def test_what_a_healthy_machine_may_show(tmp_path, reading):
    node = Node(tmp_path)
    assert [node.read(reading, after=DAY) for _ in range(3)] == [[], [], []]


def test_links_are_judged_against_what_this_machine_should_have(tmp_path):
    bridged = Node(tmp_path)
    assert bridged.read(gpu(fabric=NO_FABRIC, state={0: 0})) == []
    assert bridged.read(gpu(fabric=NO_FABRIC, state={0: 0, 7: 0})) == ["link_down fatal"]
    assert bridged.findings[0].links == (7,)

    assert Node(tmp_path, training_seconds=0).read(gpu(), gpu(1, count=16)) == [
        "links_missing fatal"
    ]
    assert Node(tmp_path, links=16).read(gpu(state={0: 0, 1: 0})) == []
    assert Node(tmp_path, links=17).read(gpu(state={0: 0, 1: 0})) == ["held"]
    assert Node(tmp_path, links=0).read(gpu(state=every(0))) == []


def test_a_missing_gpu_is_remembered_over_a_reboot_until_a_person_accepts_it(tmp_path):
    node = Node(tmp_path)
    node.read(gpu(), gpu(1))
    assert node.read(gpu(1)) == ["held"]
    assert node.read(gpu(1), after=5) == ["gpu_missing fatal"]
    node.restart(reboot=True)
    assert node.read(gpu(1)) == ["held"]
    node.watch.clear()
    assert node.read(gpu(1)) == []


def test_a_fabric_manager_that_restarts_under_a_job_fails_nothing(node):
    joining = gpu(fabric=replace(NVL72, state=2))
    assert node.read(joining, busy=True) == node.read(joining, after=DAY, busy=True) == ["held"]


def test_a_node_in_no_partition_is_only_held_back(node):
    outside = gpu(fabric=replace(NVL72, health_mask=0x24AA, health_summary=2))
    assert node.read(outside) == node.read(outside, after=DAY) == ["held"]


def test_a_hung_driver_holds_the_node_back_at_once_and_fails_it_if_it_lasts(node):
    hung = {"problem": "it hung", "problem_code": NvmlCode.TIMEOUT, "busy": True}
    assert node.read(**hung) == node.read(after=100, **hung) == ["held"]
    assert node.read(after=20, **hung) == ["driver_hung fatal", "held"]


def test_a_reading_that_fails_withdraws_no_fault(node):
    assert node.read(gpu(values={"recovery_action": 1})) == ["recovery_action fatal"]
    assert node.read(problem="it crashed") == ["recovery_action fatal", "held"]


@pytest.mark.parametrize(
    ("reading", "code"),
    [
        (gpu(values={"clock_events": 0x8}), "hardware_slowdown"),
        (gpu(values={"clock_events": 0x48}), "hardware_slowdown"),
        (gpu(values={"clock_events": 0x88}), "power_brake"),
        (gpu(fabric=replace(NVL72, health_mask=0x1A9)), "fabric_limited"),
        (gpu(fabric=replace(NVL72, health_mask=0x1A6, health_summary=2)), "fabric_limited"),
    ],
)
def test_a_limitation_degrades_only_while_it_lasts(node, reading, code):
    assert node.read(reading) == node.read(gpu()) == node.read(reading, after=20) == []
    assert node.read(reading, after=10) == node.read(gpu(), after=30) == [f"{code} degraded"]
    assert node.read(gpu(), after=31) == []


@pytest.mark.parametrize(
    ("reading", "said", "drains"),
    [
        (gpu(values={"recovery_action": 1}), "recovery_action fatal", False),
        (gpu(values={"recovery_action": 3}), "recovery_action degraded", True),
        (gpu(values={"recovery_action": 4}), "recovery_action fatal", True),
        (gpu(values={"recovery_action": 5}), "recovery_action degraded", True),
        (gpu(fabric=replace(NVL72, health_mask=0x16A)), "fabric_limited degraded", True),
        (
            gpu(fabric=replace(NVL72, health_mask=0x16A, health_summary=2)),
            "fabric_limited degraded",
            True,
        ),
    ],
)
def test_what_keeps_new_work_away_and_lets_the_running_job_stay(node, reading, said, drains):
    assert node.read(reading, busy=True) == [said]
    assert [finding.to_proto().drains for finding in node.findings] == [drains]


def test_a_fault_that_can_no_longer_be_read_stands_until_the_node_is_cleared(node):
    node.read(gpu(values={"recovery_action": 1}, state={3: 0}))
    blind = gpu(values={"recovery_action": None}, state=every(MISSING))
    blind.errors[RECOVERY_CALL] = 999
    unread = ["links_unreadable degraded", "recovery_unreadable degraded"]
    faults = ["link_down fatal", "recovery_action fatal"]
    assert node.read(blind) == node.read(blind) == sorted(unread + faults)
    node.watch.clear()
    assert node.read(blind, after=DAY) == unread


def test_a_reset_is_seen_while_other_fields_fail(node):
    node.read(gpu(values={"recovery_action": 1}))
    assert node.read(replace(gpu(), errors={MEMORY_CALL: 999})) == ["gpu_reset ignore"]


def test_an_increase_counts_once_even_if_the_agent_was_away(node):
    node.restart()
    assert node.read(gpu(failed_recoveries={4: 1})) == ["link_recovery_failed fatal"]
    assert node.findings[0].links == (4,)
    node.restart()
    assert node.read(gpu(failed_recoveries={4: 1})) == []


def test_links_that_stumble_as_they_train_are_not_held_against(node):
    node.restart(reboot=True)
    node.read(gpu(state=every(0)))
    assert node.read(gpu(failed_recoveries={4: 1}, recoveries={4: 50})) == []


def test_an_uncorrectable_error_is_left_to_a_driver_that_can_judge_it(node):
    assert node.read(gpu(values={"ecc_uncorrected": 1})) == ["ecc_uncorrected degraded"]
    assert node.read(gpu(values={"ecc_uncorrected": 2, "recovery_action": None})) == [
        "ecc_uncorrected fatal"
    ]


@given(st.lists(st.integers(0, 2**63) | st.just(MISSING), min_size=2, max_size=8))
def test_a_counter_that_never_rises_is_never_a_fault(tmp_path, counts):
    node = Node(tmp_path)
    for count in sorted(counts, reverse=True):
        columns = {
            name: {3: count} for name in ("recoveries", "failed_recoveries", "symbol_errors")
        }
        assert node.read(gpu(**columns)) == []


def test_a_reset_is_seen_by_its_effects_and_a_cleared_error_counter_is_none(node):
    node.read(gpu(values={"recovery_action": 1}))
    node.restart()
    assert node.read(gpu()) == ["gpu_reset ignore"]
    assert node.read(gpu(tx_bytes=every(5))) == ["gpu_reset ignore"]
    assert (
        node.read(gpu(tx_bytes=every(9), recoveries={0: 1}))
        == node.read(gpu(tx_bytes=every(9)))
        == []
    )
    assert node.read(gpu(tx_bytes=every(0), state=every(0))) == ["link_down fatal"]


def days_of(node, column, daily, **others):
    """Spreads each day's rise over its hours, with a restart a day. Returns each day's verdict."""
    total, verdicts = 0, []
    for rise in daily:
        for hour in range(24):
            total += (rise + 23 - hour) // 24
            said = node.read(gpu(**{column: {6: total}}, **others), after=3600)
        verdicts.append(said == ["link_degrading degraded"])
        node.restart()
    return verdicts


@pytest.mark.parametrize(
    ("column", "daily", "verdicts"),
    [
        ("recoveries", [1, 1, 2, 3, 4], [False, False, True, True, True]),
        ("recoveries", [9, 1, 0, 0], [True, True, False, False]),
        ("recoveries", [1, 0, 2, 0, 1, 1], [False] * 6),
        ("symbol_errors", [3, 20, 400], [False, False, True]),
    ],
    ids=["rising for days", "a bad day", "now and then", "errors"],
)
def test_one_links_trend_warns_across_restarts(node, column, daily, verdicts):
    assert days_of(node, column, daily) == verdicts


def test_a_bit_error_rate_counts_only_with_new_errors(node):
    assert days_of(node, "symbol_errors", [0, 2], effective_ber_packed={6: 0x30A}) == [False, True]
    assert "3e-10" in node.findings[0].evidence


def test_one_burst_or_what_all_links_do_is_no_links_trend(node):
    assert node.read(gpu(symbol_errors={6: 10**6})) == []
    for hour in range(1, 30):
        noise = {"recoveries": every(hour), "symbol_errors": every(10**6 * (hour + 1))}
        assert node.read(gpu(**noise), after=3600) == []


def test_the_drivers_bit_error_alarms_count_and_clearing_forgets_them(node):
    alarm = "NVRM: Xid (PCI:0000:01:00): 149, NETIR_BER_EVENT Nonfatal XC0 i0 Link 01 (0x00082226"
    for _ in range(5):
        assert node.read(gpu()) == []
        node.watch.take_line(xid.parse(alarm))
    assert node.read(gpu()) == ["link_degrading degraded"]
    node.watch.clear()
    assert node.read(gpu()) == []


def test_history_is_bounded(node):
    days_of(node, "symbol_errors", [24] * 9)
    (rows,) = json.loads(node.path.read_text())["history"]["hours"].values()
    assert len(rows) == nvlink_trend.HISTORY_HOURS
    node.read(gpu(), after=8 * DAY)
    node.restart()
    assert json.loads(node.path.read_text())["history"]["hours"] == {}


def test_a_node_that_is_overdue_stays_so_when_it_gets_a_job(tmp_path):
    node, broken = Node(tmp_path), gpu(state={3: 0})
    assert node.read(broken) == ["held"]
    assert node.read(broken, after=DAY) == node.read(broken, busy=True) == ["link_down fatal"]


def test_a_request_for_a_reset_comes_with_the_links_that_explain_it(tmp_path):
    broken = gpu(values={"recovery_action": 1}, state={3: 0})
    assert Node(tmp_path).read(broken) == ["link_down fatal", "recovery_action fatal"]
