"""Reading ports' counters. Several cases are failures that other collectors have had."""

import asyncio
import errno
import json
import re
import shutil
import struct
import tarfile
import threading
from array import array
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nvl.agent.nics import rdma
from nvl.agent.nics.counters import COLUMNS, Totals
from nvl.agent.nics.ethtool import TRAFFIC, Ethtool
from nvl.agent.nics.roles import find_ports
from nvl.agent.nics.sysfs import SysfsFolder
from nvl.agent.nics.watch import PortWatch
from nvl.agent.port_config import PortsConfig
from nvl.common.tables import BLIND
from tests.support.lab import run
from tests.support.sysfs import plug_in, write_files, write_port, write_roce_port

TREES = ["gpud-h100", "hwloc-mlx4", "hwloc-qib-saturated", "node_exporter", "procfs"]


class Machine(SysfsFolder):
    """A folder whose reads are counted, and can be made to fail or hang."""

    def __init__(self, root):
        super().__init__(root)
        self.reads = Counter()
        self.invalid = self.hanging = "nothing"
        self.released = threading.Event()
        self.ethtool = {}

    def read(self, path):
        self.reads[path] += 1
        if self.invalid in path:
            raise OSError(errno.EINVAL, "Invalid argument")
        if self.hanging in path:
            self.released.wait()
        return super().read(path)

    def statistics(self, interface):
        return self.ethtool[interface]

    def count(self, part):
        return sum(count for path, count in self.reads.items() if part in path)


def watch(machine, **settings):
    config = PortsConfig(**{"read_timeout_seconds": 60} | settings)
    return PortWatch(config, machine, lambda: None, lambda: None)


def probe(sysfs):
    ports = json.loads(run("nvl-agent", "probe", "--sysfs", sysfs, "-o", "json").stdout)["ports"]
    return {f"{port['device']}/{port['port']}": port for port in ports}


@pytest.mark.parametrize("tree", TREES)
def test_probe_reads_a_real_tree(corpus, tmp_path, tree):
    folder = corpus / "rdma/sysfs" / tree
    with tarfile.open(folder / "tree.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    seen = probe(tmp_path / "sys")
    expected = json.loads((folder / "expected.json").read_text())["ports"]
    assert seen.keys() == expected.keys()
    for name, port in expected.items():
        for key in ("state", "link_layer", "rate_bytes_per_second", "tx_bytes", "rx_bytes"):
            assert seen[name][key] == port[key], (name, key)
        assert seen[name]["saturated"] == sorted(port["at_all_ones"])
        assert seen[name]["counters"].get("link_downed") == port["link_downed"]
        assert seen[name]["counters"].get("port_xmit_wait") == port["xmit_wait_ticks"]


def test_an_unreadable_file_costs_only_its_own_value(tmp_path):
    stuck = {"VL15_dropped": 65535, "symbol_error": 65535}
    write_port(tmp_path, port_xmit_data="N/A (no PMA)", port_rcv_data=10, **stuck)
    port = probe(tmp_path)["mlx5_0/1"]
    assert (port["state"], port["tx_bytes"], port["rx_bytes"]) == ("ACTIVE", None, 40)
    assert port["saturated"] == list(stuck)


async def test_no_rdma_at_all_and_a_device_without_counters_are_no_error(tmp_path):
    assert (await watch(Machine(tmp_path)).sample()).rows == ()
    write_files(tmp_path, "irdma0", {"ports/1/state": "4: ACTIVE", "ports/1/hw_counters/ip4": 1})
    assert (await watch(Machine(tmp_path)).sample()).row(0) == {"state": 4, "rail": 0}


async def test_a_file_that_gives_einval_is_read_once(tmp_path):
    write_port(tmp_path, port_xmit_data=1, symbol_error=0)
    machine = Machine(tmp_path)
    machine.invalid, ports = "symbol_error", watch(machine)
    rows = [(await ports.sample(rediscover=True)).row(0) for _ in range(3)]
    assert (machine.count("symbol_error"), machine.count("port_xmit_data")) == (1, 3)
    assert "symbol_error" not in rows[-1]


async def test_no_counter_of_a_management_card_or_an_unwatched_port_is_read(tmp_path):
    for device, pci in enumerate(["0000:03:00.0", "0000:04:00.0", "0000:05:00.0", "0000:05:00.1"]):
        write_port(tmp_path, f"mlx5_{device}", port_xmit_data=1)
        function = plug_in(tmp_path, f"mlx5_{device}", pci)
    (function / "vpd").write_bytes(b"\x82SMDL=SW_MNG\0")
    assert list(probe(tmp_path)) == ["mlx5_0/1", "mlx5_1/1"]
    machine = Machine(tmp_path)
    assert (await watch(machine, exclude=("*_1",)).sample()).rows == ("mlx5_0",)
    assert machine.count("/counters/") == 1


def test_efa_counts_plain_bytes(corpus, tmp_path):
    text = (corpus / "rdma/efa/efa-exporter-4dev.prom").read_text()
    lines = re.findall(r'node_amazonefa_(\w+)\{device="(\w+)",port="1"\} (\S+)', text)
    expected = {(device, name): int(float(value)) for name, device, value in lines}
    for (device, name), value in expected.items():
        write_files(tmp_path, device, {f"ports/1/hw_counters/{name}": value})
    seen = probe(tmp_path).values()
    assert len(seen) == 4
    for port in seen:
        for column in ("tx_bytes", "rx_bytes", "rx_drops"):
            assert port["counters"][column] == expected[port["device"], column]


async def test_infiniband_counts_words_and_efa_bytes(tmp_path):
    ports = watch(Machine(tmp_path))
    for count in (0, 1000):
        write_port(tmp_path, port_xmit_data=count)
        write_files(tmp_path, "rdmap16s27", {"ports/1/hw_counters/tx_bytes": count})
        table = await ports.sample()
    assert list(table.column("tx_bytes")) == [4000, 1000]


def driver(statistics):
    """Answers SIOCETHTOOL as linux/ethtool.h lays it out."""

    def ioctl(_interface, buffer):
        (command,), count = struct.unpack_from("I", buffer), len(statistics)
        if command == 0x37:
            answer = struct.pack("IIQI", command, 0, 2, count)
        elif command == 0x1B:
            names = b"".join(struct.pack("32s", name.encode()) for name in statistics)
            answer = struct.pack("III", command, 1, count) + names
        else:
            answer = struct.pack(f"II{count}Q", 0x1D, count, *statistics.values())
        memoryview(buffer)[: len(answer)] = array("B", answer)

    return ioctl


def test_a_real_ethtool_listing(corpus):
    text = (corpus / "rdma/ethtool/mlx5-ethq.txt").read_text()
    listing = {name: int(value) for name, value in re.findall(r"(\w+): (\d+)", text)}
    read = Ethtool(driver(listing)).read("eth0")
    assert read == {name: listing[name] for name in read}
    assert {"rx_global_pause_duration", "rx_corrected_bits_phy", "rx_discards_phy"} < read.keys()
    assert len(read.keys() - TRAFFIC.values()) == 8


def test_ethtool_follows_a_change_in_the_statistics():
    statistics = {"rx_packets": 1, "rx_crc_errors_phy": 2}
    ethtool = Ethtool(driver(statistics))
    assert ethtool.read("eth0") == {"rx_crc_errors_phy": 2}
    statistics["rx_prio5_pause_duration"] = 2**40
    assert ethtool.read("eth0") == {"rx_crc_errors_phy": 2, "rx_prio5_pause_duration": 2**40}


def test_an_interface_without_statistics_has_none(tmp_path):
    (tmp_path / "class/net/lo").mkdir(parents=True)
    (tmp_path / "class/net/lo/ifindex").write_text("1\n")
    assert SysfsFolder(tmp_path).statistics("lo") == SysfsFolder(tmp_path).statistics("no") == {}


async def test_roce_takes_its_stall_from_whichever_priority_is_paused(tmp_path):
    machine = Machine(tmp_path)
    ports = watch(machine)
    for step in (1, 2):
        write_roce_port(tmp_path, "roce_p1_r2", "eth2", np_ecn_marked_roce_packets=70 * step)
        rises = {"rx_prio1_pause_duration": 300, "rx_prio5_pause_duration": 400}
        rises |= {"tx_prio5_pause_duration": 9, "rx_prio5_buf_discard": 3}
        machine.ethtool["eth2"] = {name: rise * step for name, rise in rises.items()}
        row = (await ports.sample()).row(0)
    expected = {"stalled_microseconds": 400, "pausing_microseconds": 9, "rx_prio_discards": 3}
    assert row.items() > (expected | {"np_ecn_marked_roce_packets": 70, "plane": 1}).items()


def new_totals():
    return Totals(rdma.Port("mlx5_0", 1, "InfiniBand", "", "", {}), 8)


def totals(column, *readings):
    port = new_totals()
    rows = (
        port.row(rdma.PortReading(4, 50 * 10**9, counters, [], {}), now)
        for now, counters in enumerate(readings)
    )
    return [row[COLUMNS.index(column)] for row in rows]


async def test_a_reset_is_a_new_baseline_and_a_stuck_counter_is_blind(tmp_path):
    ports, seen = watch(Machine(tmp_path)), []
    for data, count in [(500, 900), (600, 905), (1, 0), (2, 3), (3, 65535), (4, 0), (5, 1)]:
        write_port(tmp_path, port_xmit_data=data, port_rcv_errors=count)
        seen.append((await ports.sample()).row(0)["port_rcv_errors"])
    assert seen == [0, 5, 5, 8, BLIND, 65540, 65541]


def test_a_hardware_counter_wraps_from_its_top_and_is_cleared_from_below():
    counts = [{"packet_seq_err": count} for count in (2**32 - 2, 3, 1000, 1)]
    assert totals("packet_seq_err", *counts) == [0, 5, 1002, 1002]


def test_a_wait_counter_at_all_ones_twice_running_is_blind():
    waits = [{rdma.WAIT: 2**32 - 1}] * 2
    assert totals("stalled_microseconds", *waits) == [0, BLIND]


@given(st.integers(0, 2**32 - 2), st.lists(st.integers(1, 2**32 - 1), min_size=1, max_size=5))
def test_stalled_time_survives_wraps(start, rises):
    waits = [start + sum(rises[:count]) for count in range(len(rises) + 1)]
    stalled = totals("stalled_microseconds", *({rdma.WAIT: wait % 2**32} for wait in waits))
    assert stalled[-1] == pytest.approx(sum(rises) * 8 / 50e9 * 1e6, abs=1)


@pytest.mark.parametrize(
    ("stall", "seconds", "is_fast"),
    [(0.004, 1, False), (0.004, 30, False), (0.4, 1, True), (0.4, 0.3, True)],
)
def test_only_a_stalled_port_is_polled_between_samples(stall, seconds, is_fast):
    port = new_totals()
    for now in (0, seconds):
        counters = {rdma.WAIT: int(now * stall * 50e9 / 8) % 2**32}
        port.row(rdma.PortReading(4, 50 * 10**9, counters, [], {}), now)
    assert port.runs_fast is is_fast


@pytest.mark.parametrize("hanging", ["mlx5_1/ports/1/counters", "mlx5_1/device/vpd"])
async def test_a_hung_port_costs_neither_the_others_nor_more_than_one_thread(tmp_path, hanging):
    for device in ("mlx5_0", "mlx5_1", "mlx5_2"):
        write_port(tmp_path, device, port_xmit_data=1)
    machine = Machine(tmp_path)
    machine.hanging, ports = hanging, watch(machine, read_timeout_seconds=4)

    async def answering():
        table = await ports.sample()
        return [name for row, name in enumerate(table.rows) if "state" in table.row(row)]

    try:
        for _ in range(5):
            assert await answering() == ["mlx5_0", "mlx5_2"]
        assert machine.count(hanging) == 1
    finally:
        machine.released.set()
    async with asyncio.timeout(30):
        while len(await answering()) < 3:
            await asyncio.sleep(0.01)


async def test_a_device_that_vanishes_is_down_and_one_that_is_renamed_is_not(tmp_path):
    for rail in range(3):
        write_port(tmp_path, f"mlx5_{rail}")
        plug_in(tmp_path, f"mlx5_{rail}", f"000{rail}:03:00.0")
    ports = watch(Machine(tmp_path))
    await ports.sample()
    shutil.rmtree(tmp_path / rdma.CLASS / "mlx5_0")
    (tmp_path / rdma.CLASS / "mlx5_1").rename(tmp_path / rdma.CLASS / "ibP1p3s0")
    table = await ports.sample(rediscover=True)
    seen = {
        name: (table.row(i)["state"], table.row(i)["rail"]) for i, name in enumerate(table.rows)
    }
    assert seen == {"mlx5_0": (1, 0), "ibP1p3s0": (4, 1), "mlx5_2": (4, 2)}


def roles(sysfs, **settings):
    found = find_ports(sysfs, PortsConfig(**settings))
    return {port.name: port.role if port.rail is None else port.rail for port in found}


def test_the_roles_and_rails_of_a_gb300_tray(tmp_path):
    for name, domain in {"mlx5_0": 2, "mlx5_1": 0, "mlx5_2": 0x12, "mlx5_3": 0x10}.items():
        write_port(tmp_path, name)
        plug_in(tmp_path, name, f"{domain:04x}:03:00.0")
    write_port(tmp_path, "smi0")
    write_roce_port(tmp_path, "mlx5_4", "eth0")
    write_files(tmp_path, "mlx5_4", {"hca_type": "MT41692"})
    write_port(tmp_path, "mlx5_9")
    write_files(tmp_path, "mlx5_9", {"device/physfn": ""})
    sysfs = SysfsFolder(tmp_path)
    rails = {"mlx5_0": 1, "mlx5_1": 0, "mlx5_2": 3, "mlx5_3": 2}
    assert roles(sysfs) == rails | {"mlx5_4": "front_end", "mlx5_9": "virtual", "smi0": "plane"}
    chosen = roles(sysfs, include=("mlx5_[04]",), rails=("mlx5_4", "0002:*"))
    assert (chosen["mlx5_4"], chosen["mlx5_0"], chosen["mlx5_1"]) == (0, 1, "excluded")


def test_the_roles_and_rails_of_a_roce_host(tmp_path):
    class Routed(SysfsFolder):
        def has_default_route(self, interface):
            return interface == "eth9"

    write_roce_port(tmp_path, "mlx5_9", "eth9")
    assert roles(Routed(tmp_path)) == {"mlx5_9": 0}
    write_roce_port(tmp_path, "rdma_rail3", "eth3")
    files = {"ports/2/link_layer": "Ethernet", "ports/2/gid_attrs/ndevs/0": "eth3v0"}
    write_files(tmp_path, "rdma_rail3", files | {"hca_type": "MT41692"})
    (tmp_path / "class/net/eth3v0").mkdir(parents=True)
    (tmp_path / "class/net/eth3v0/phys_port_name").write_text("pf0vf0\n")
    expected = {"mlx5_9": "front_end", "rdma_rail3": 3, "rdma_rail3/2": "virtual"}
    assert roles(Routed(tmp_path)) == expected


def test_a_virtual_machine_keeps_its_virtual_functions(tmp_path):
    write_port(tmp_path)
    write_files(tmp_path, "mlx5_0", {"device/physfn": ""})
    assert roles(SysfsFolder(tmp_path)) == {"mlx5_0": 0}


async def test_a_port_that_has_never_waited_after_much_traffic_does_not_count_waits(tmp_path):
    write_port(tmp_path, "mlx5_0", port_xmit_data=10**6, port_xmit_wait=0)
    write_port(tmp_path, "mlx5_1", port_xmit_data=10**14, port_xmit_wait=0)
    table = await watch(Machine(tmp_path)).sample()
    assert [table.row(place).get("stalled_microseconds") for place in (0, 1)] == [0, None]
