"""Which findings the agent passes on, and which it tells again."""

import asyncio
import contextlib
import json
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nvl.agent.config import AgentConfig, GpusConfig
from nvl.agent.findings import Finding, Verdict
from nvl.agent.health.journal import Journal
from nvl.agent.health.monitor import Machine, Monitor
from nvl.agent.port_config import PortsConfig
from nvl.common.codes import GPU_RESET
from nvl.common.nvl72 import GPU_ADDRESSES, Place
from nvl.sim import gpu_faults
from nvl.sim.gpu_faults import xid_line
from nvl.sim.gpus import SimulatedGpus
from nvl.sim.hardware import Fault, Hardware
from nvl.sim.nics import SimulatedSysfs
from tests.support.kernel_lines import DISCOVERY, NIC_DEAD, RESET_REQUIRED
from tests.support.lab import XID_79
from tests.support.waiting import PATIENCE_SECONDS

XID_149 = xid_line(0, 149, "NETIR_LINK_DOWN Link-Fatal XC0 i0 Link 05 (0x02500011 0x00000025)")


def asks(action, gpu=0):
    return xid_line(gpu, 154, f"GPU recovery action changed from 0x0 (None) to {action:#x} (Name)")


def exception(pid, gpc=3, tpc=5, gpu=0):
    where = f"(GPC {gpc}, TPC {tpc}, SM {pid % 2})"
    return xid_line(gpu, 13, f"pid={pid}, name=a, Graphics SM Warp Exception on {where}: Illegal")


def reset(gpu):
    return Finding(GPU_RESET, Verdict.IGNORE, "it was reset", GPU_ADDRESSES[gpu])


def said(entries):
    return [f"{entry.finding.code} {entry.finding.verdict.name.lower()}" for entry in entries]


class Node:
    """A journal, and a controller that takes what is above its cursors."""

    def __init__(self, folder):
        self.path, self.now, self.sequence, self.cursors = folder / "journal", 0, 0, {}
        self.path.unlink(missing_ok=True)
        self.start()

    def start(self):
        self.journal = Journal(self.path, "boot", clock=lambda: self.now)

    def restart(self):
        self.journal.save()
        self.start()

    def log(self, *lines, after=0.01):
        for line in lines:
            self.now, self.sequence = self.now + after, self.sequence + 1
            self.journal.take(self.sequence, line)
        return self.deliver()

    def deliver(self):
        taken = []
        for entry in self.journal.waiting:
            if entry.sequence > self.cursors.get(entry.boot_id, -1):
                self.cursors[entry.boot_id] = entry.sequence
                taken.append(entry)
        self.journal.acknowledge(self.cursors)
        return said(taken)

    def meet_a_blank_controller(self):
        self.cursors = {}
        self.journal.resend_active()
        return self.deliver()


@pytest.fixture
def node(tmp_path):
    return Node(tmp_path)


def test_what_still_holds_is_told_again_and_counts_only_where_it_was_lost(node):
    node.log(xid_line(0, 54, "power"), exception(1), xid_line(0, 63, "row"), XID_79, asks(3, 1))
    node.restart()
    node.journal.resend_active()
    holding = ["xid_54 degraded", "xid_79 fatal", "xid_154 degraded"]
    assert (said(node.journal.waiting), node.deliver(), node.journal.waiting) == (holding, [], [])
    assert node.meet_a_blank_controller() == holding
    node.now += 86400
    assert node.meet_a_blank_controller() == ["xid_79 fatal"]


def test_what_was_cleared_does_not_come_back_even_after_a_crash(node):
    node.log(XID_79, xid_line(0, 54, "power"))
    node.journal.save()
    node.journal.clear()
    node.start()
    assert node.meet_a_blank_controller() == []


def test_a_reset_ends_only_its_own_gpus_findings_and_is_told_again_too(node):
    node.log(RESET_REQUIRED, xid_line(0, 48, "memory"), xid_line(1, 95, "memory"), NIC_DEAD)
    node.journal.add(reset(0))
    node.deliver()
    assert node.meet_a_blank_controller() == [
        "xid_95 fatal",
        "nic_firmware fatal",
        "gpu_reset ignore",
    ]
    node.journal.note_remediation()
    assert node.meet_a_blank_controller() == ["nic_firmware fatal"]


def test_a_request_that_comes_and_goes_is_never_held_back(node):
    for _ in range(3):
        assert node.log(asks(3), asks(0)) == ["xid_154 degraded", "xid_154 ignore"]
    assert node.meet_a_blank_controller() == ["xid_154 ignore"]
    assert node.log(asks(4), asks(1)) == ["xid_154 fatal"] * 2


def test_a_failed_gpus_echoes_do_not_blame_the_whole_node(node):
    assert node.log(xid_line(0, 48, "memory"), RESET_REQUIRED, *DISCOVERY) == ["xid_48 fatal"]


@given(
    st.lists(st.tuples(st.integers(40, 180), st.integers(0, 3), st.integers(0, 40)), max_size=150)
)
def test_what_is_told_again_is_in_order_and_fits_a_report(tmp_path, lines):
    node = Node(tmp_path)
    for code, gpu, chance in lines:
        node.now, node.sequence = node.now + chance % 2, node.sequence + 1
        node.journal.take(node.sequence, xid_line(gpu, code, "text"))
        if chance == 0:
            node.deliver()
    node.restart()
    node.journal.resend_active()
    sequences = [entry.sequence for entry in node.journal.waiting]
    assert sequences == sorted(set(sequences))
    assert len(sequences) <= 256


def test_each_run_and_each_inquiry_gets_its_application_fault(node):
    line, told = xid_line(0, 31, "pid=7, MMU Fault"), ["xid_31 app_fault"]
    assert (node.log(line), node.log(line)) == (told, [])
    node.journal.note_new_run()
    assert not node.journal.release_application_fault()
    assert (node.log(line), node.log(line)) == (told, [])
    assert node.journal.release_application_fault()
    assert node.deliver() == told
    assert not node.journal.release_application_fault()


def test_exceptions_that_keep_to_one_unit_degrade_the_node_over_restarts(node):
    for pid in (1, 2):
        assert "repeated_exception degraded" not in node.log(*[exception(pid)] * 9)
        node.restart()
    assert "repeated_exception degraded" in node.log(exception(3))
    assert node.meet_a_blank_controller() == ["repeated_exception degraded"]
    node.journal.clear()
    assert node.log(exception(4)) == ["xid_13 app_fault"]


def test_a_run_or_a_pause_parts_exceptions_that_name_no_process(node):
    line = exception(1).replace("pid=1", "pid='<unknown>'")
    node.log(line, line, line)
    node.journal.note_new_run()
    assert node.log(line) == ["xid_13 app_fault"]
    assert "repeated_exception degraded" in node.log(line, after=60)


@pytest.mark.parametrize(
    ("lines", "after"),
    [
        ([exception(pid, gpc=pid) for pid in range(9)], 1),
        ([exception(pid, tpc=pid % 4) for pid in range(40)], 1),
        ([exception(pid, gpu=pid) for pid in range(4)], 1),
        ([exception(pid, tpc=tpc) for pid in range(9) for tpc in range(3)], 1),
        ([exception(1)] * 99, 1),
        ([exception(pid) for pid in range(9)], 5 * 86400),
    ],
    ids=["GPCs", "TPCs", "GPUs", "everywhere at once", "one crash", "far apart"],
)
def test_scattered_exceptions_are_the_applications(node, lines, after):
    assert set(node.log(*lines, after=after)) == {"xid_13 app_fault"}


@contextlib.asynccontextmanager
async def monitoring(folder, hardware, lines):
    """A monitor that finds these lines in the kernel's log when it starts."""
    if not (fifo := folder / "kmsg").exists():
        os.mkfifo(fifo)
    gpus = GpusConfig(kernel_log=fifo)
    config = AgentConfig.model_construct(state_dir=folder, gpus=gpus, ports=PortsConfig())
    place = Place(1, 0)
    machine = Machine("boot", SimulatedGpus(place, hardware), SimulatedSysfs(place, hardware))
    monitor = Monitor(config, machine, lambda: None)
    fifo.write_text("".join(f"4,{number},9,-;{line}\n" for number, line in enumerate(lines)))
    running = asyncio.create_task(monitor.run())
    try:
        yield monitor
    finally:
        running.cancel()
        await asyncio.wait([running])


async def told_at_start(folder, hardware, lines):
    async with monitoring(folder, hardware, lines) as monitor:
        await monitor.first_readings(PATIENCE_SECONDS)
        return said(monitor.journal.waiting)


@pytest.mark.parametrize(
    ("lines", "fault", "told"),
    [
        ([XID_149, asks(1), XID_79, RESET_REQUIRED, *DISCOVERY, asks(3), exception(1)], {}, []),
        ([XID_149], {"link_down": 6}, []),
        ([XID_149], {"link_down": 5}, ["xid_149 fatal"]),
        ([XID_149], {"nvml_fails": "links"}, ["xid_149 degraded"]),
        ([asks(1)], {"nvml_fails": "recovery"}, ["xid_154 degraded"]),
        ([asks(3), asks(0)], {"nvml_fails": "recovery"}, []),
        ([XID_79], {"gpu_lost": True}, ["xid_79 fatal"]),
        ([XID_79.replace("0008", "0042")], {}, ["xid_79 fatal"]),
        ([xid_line(0, 48, "memory"), NIC_DEAD], {}, ["xid_48 degraded", "nic_firmware degraded"]),
    ],
)
async def test_lines_from_before_the_first_start_are_checked(tmp_path, lines, fault, told):
    hardware = Hardware.running()
    gpu_faults.apply_to_gpus(hardware, Fault(**fault))
    assert await told_at_start(tmp_path, hardware, lines) == told
    assert await told_at_start(tmp_path, hardware, lines) == told


async def test_old_lines_wait_for_links_to_train_over_a_restart(tmp_path):
    hardware, lines = Hardware.running(), [XID_149, NIC_DEAD]
    hardware.training_seconds = float("inf")
    assert await told_at_start(tmp_path, hardware, lines) == []
    hardware.training_seconds = 0
    assert await told_at_start(tmp_path, hardware, lines) == ["nic_firmware degraded"]


async def test_what_was_logged_while_the_agent_was_away_counts_in_full(tmp_path):
    hardware = Hardware.running()
    assert await told_at_start(tmp_path, hardware, []) == []
    told = await told_at_start(tmp_path, hardware, [XID_149, NIC_DEAD])
    assert told == ["xid_149 fatal", "nic_firmware fatal"]


async def test_an_upgrade_fails_no_node_for_lines_that_its_agent_never_read(tmp_path):
    stored = {"format": 1, "boot_id": "boot", "cursor": -1}
    (tmp_path / "kernel-log.json").write_text(json.dumps(stored))
    told = await told_at_start(tmp_path, Hardware.running(), [NIC_DEAD, XID_149])
    assert told == ["xid_149 fatal", "nic_firmware degraded"]


async def test_a_node_is_not_ready_before_its_backlog_has_been_read(tmp_path):
    async with monitoring(tmp_path, Hardware.running(), [NIC_DEAD]) as monitor:
        assert monitor.gpus.health.not_ready
        await monitor.refresh()
        assert not monitor.gpus.health.not_ready
        assert said(monitor.journal.waiting) == ["nic_firmware degraded"]
