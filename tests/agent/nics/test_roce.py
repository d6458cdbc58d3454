"""Which Ethernet ports are the rails, and what they carry: front ends, bonds and switchdev NICs."""

import asyncio
import shutil
import tarfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from nvl.agent import probe
from nvl.agent.config import HostConfig
from nvl.agent.gpus.readings import NvmlReading
from nvl.agent.host.system import LocalSystem
from nvl.agent.nics import rdma, roles
from nvl.agent.nics.sysfs import SysfsFolder
from nvl.agent.nics.watch import PortWatch
from nvl.agent.port_config import PortsConfig
from nvl.agent.survey import KernelLines, Sources, survey
from tests.support.sysfs import plug_in, write_files, write_port, write_roce_port

GIGABIT = 125_000_000
DOWN = {"operstate": "down", "carrier": 0, "speed": -1}


class Host(SysfsFolder):
    def __init__(self, root):
        super().__init__(root)
        self.root, self.ethtool, self.route = root, {}, None
        self.watch = PortWatch(PortsConfig(read_timeout_seconds=60), self, int, int)

    def statistics(self, interface):
        return self.ethtool.get(interface, {})

    def has_default_route(self, interface):
        return interface == self.route

    def interface(self, name, pci=None, **files):
        folder = self.root / "class/net" / name
        for file, value in ({"operstate": "up", "carrier": 1, "speed": 200_000} | files).items():
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            (folder / file).write_text(f"{value}\n")
        if pci:
            (self.root / "devices" / pci).mkdir(parents=True, exist_ok=True)
            (folder / "device").symlink_to(self.root / "devices" / pci)

    def nic(self, name, pci, model, gigabits, interface=None):
        write_roce_port(self.root, name, interface or f"eth_{name}", packet_seq_err=0)
        write_files(self.root, name, {"hca_type": model})
        self.set_rate(name, gigabits)
        return plug_in(self.root, name, pci)

    def set_rate(self, name, gigabits):
        """A port that is down shows a rate all the same."""
        state = "4: ACTIVE" if gigabits else "1: DOWN"
        files = {"ports/1/state": state, "ports/1/rate": f"{gigabits or 40} Gb/sec (4X)"}
        write_files(self.root, name, files)

    def rails(self):
        ports = roles.find_ports(self, PortsConfig())
        return {port.name: port.rail for port in ports if port.role == "compute"}

    def probe(self):
        sources = Sources(NvmlReading(0), KernelLines([]), self, LocalSystem())
        # Some callers are already in an event loop.
        with ThreadPoolExecutor() as pool:
            seen = pool.submit(asyncio.run, survey(sources, HostConfig())).result()
        return probe.describe(seen)

    async def rows(self):
        table = await self.watch.sample(rediscover=True)
        return {name: table.row(place) for place, name in enumerate(table.rows)}


@pytest.fixture
def host(tmp_path):
    return Host(tmp_path)


def test_the_field_reports(corpus, tmp_path):
    for name in ("roce-front-end", "roce-bond"):
        with tarfile.open(corpus / "field" / name / "tree.tar.gz") as archive:
            archive.extractall(tmp_path / name, filter="data")
    ports = Host(tmp_path / "roce-front-end/sys").probe()["ports"]
    assert [p["role"] if p["rail"] is None else p["rail"] for p in ports] == [
        *(0, "front_end", "front_end", 1, 2, 3)
    ]
    (bond,) = Host(tmp_path / "roce-bond/sys").probe()["ports"]
    assert bond["rate_bytes_per_second"] == 400 * GIGABIT


@pytest.mark.parametrize(
    ("rails", "model", "others"),
    [
        ([400] * 4, "MT4127", [[25, 25]]),
        ([400] * 4, "MT4125", [[100], [0]]),
        ([400] * 4, "MT4125", [[0, 0]]),
        ([400] * 4, "MT4129", [[25]]),
        ([400] * 4, "MT4129", [[200, 0]]),
        ([400] * 8, "MT4129", [[400, 400]] * 2),
        ([400] * 4, "MT41692", [[400, 400]] * 2),
        ([400] * 2, "MT4127", [[25]] * 3),
        ([200], "MT4125", [[100, 100]]),
        ([400, 100, 0, 50], "MT4127", [[25, 25]]),
    ],
)
def test_front_end_cards_are_no_rails_and_slow_rails_are(host, rails, model, others):
    for rail, rate in enumerate(rails):
        host.nic(f"mlx5_{rail}", f"0000:{rail}2:00.0", "MT4129", rate)
    for card, rates in enumerate(others):
        for function, rate in enumerate(rates):
            host.nic(f"mlx5_1{card}{function}", f"0000:{card}3:00.{function}", model, rate)
    assert host.rails() == {f"mlx5_{rail}": rail for rail in range(len(rails))}


async def test_a_rail_stays_watched_however_slow_it_becomes(host):
    for rail in range(4):
        host.nic(f"mlx5_{rail}", f"0000:0{rail}:00.0", "MT4129" if rail else "MT4131", 400)
    await host.rows()
    host.set_rate("mlx5_0", 0)
    host.set_rate("mlx5_1", 25)
    assert [row["rail"] for row in (await host.rows()).values()] == [0, 1, 2, 3]


def test_rails_that_are_all_down_do_not_give_way_to_the_front_end(host):
    for rail in range(4):
        host.nic(f"mlx5_{rail}", f"0000:0{rail}:00.0", "MT4129", 0)
    host.nic("mlx5_9", "0000:09:00.0", "MT4125", 200)
    assert host.rails().items() >= {f"mlx5_{rail}": rail for rail in range(4)}.items()


def test_the_default_route_is_followed_through_a_bond_and_a_vlan(host):
    for number in range(2):
        host.nic(f"mlx5_{number}", f"0000:0{number}:00.0", "MT4129", 400, f"eth{number}")
    host.interface("eth0", upper_bond0="")
    host.interface("bond0", **{"upper_bond0.7": ""})
    host.route = "bond0.7"
    assert host.rails() == {"mlx5_1": 0}


def test_the_second_port_of_the_card_with_the_default_route_is_no_rail(host):
    for rail in range(4):
        host.nic(f"mlx5_{rail}", f"0000:0{rail}:00.0", "MT4129", 200)
    for function in range(2):
        host.nic(f"mlx5_1{function}", f"0000:09:00.{function}", "MT4129", 200)
    host.route = "eth_mlx5_10"
    assert host.rails() == {f"mlx5_{rail}": rail for rail in range(4)}


def bond(host, mode="802.3ad 4", interface="bond0"):
    host.nic("mlx5_bond_0", "0000:20:00.0", "MT4129", 200, interface)
    host.interface("bond0", **{"bonding/slaves": "eth0 eth1", "bonding/mode": mode})
    for number in range(2):
        host.interface(f"eth{number}", f"0000:20:00.{number}")
        (host.root / f"class/net/eth{number}/master").symlink_to("../bond0")


@pytest.mark.parametrize("interface", ["bond0", "eth0"])
@pytest.mark.parametrize(
    ("mode", "second", "gigabits", "down"),
    [
        ("802.3ad 4", {}, 400, 0),
        ("802.3ad 4", {"speed": 100_000}, 300, 0),
        ("802.3ad 4", DOWN, 200, 1),
        ("802.3ad 4", {"bonding_slave/mii_status": "down"}, 200, 1),
        ("802.3ad 4", {"bonding_slave/state": "backup"}, 200, 1),
        ("active-backup 1", {"bonding_slave/state": "backup"}, 200, 0),
        ("active-backup 1", DOWN, 200, 1),
    ],
)
async def test_a_bond_has_the_rate_of_its_working_members(
    host, interface, mode, second, gigabits, down
):
    bond(host, mode, interface)
    host.interface("eth1", **second)
    row = (await host.rows())["mlx5_bond_0"]
    assert (row["state"], row["rate_bytes_per_second"]) == (rdma.ACTIVE, gigabits * GIGABIT)
    assert row["members_down"] == down
    assert ("mlx5_bond_0 port 1 has a member down: eth1" in host.probe()["problems"]) == down


async def test_bonded_ports_with_devices_of_their_own_keep_their_own_rates(host):
    bond(host)
    host.nic("mlx5_1", "0000:20:00.1", "MT4129", 200, "bond0")
    assert [row["rate_bytes_per_second"] for row in (await host.rows()).values()] == [25e9] * 2


async def test_a_bond_sums_its_members_errors_but_not_their_pauses(host):
    bond(host)
    for step in (1, 2):
        for member, count in (("eth0", 3), ("eth1", 4)):
            names = ("rx_crc_errors_phy", "rx_prio3_pause_duration", "link_down_events_phy")
            host.ethtool[member] = dict.fromkeys(names, count * step)
        row = (await host.rows())["mlx5_bond_0"]
    columns = ("rx_crc_errors_phy", "stalled_microseconds", "link_down_events_phy")
    assert [row[column] for column in columns] == [7, 4, 4]


def gb300(host, name="rdma_rail"):
    """Four ConnectX-8s of four planes in switchdev mode, each with one idle virtual function."""
    for rail in range(4):
        device, card = f"{name}{rail}", f"000{rail}:03:00"
        write_port(host.root, device, port_xmit_data=0)
        for number in range(1, 73):
            state = "4: ACTIVE" if number in (2, 18, 36, 54, 72) else "1: DOWN"
            files = {"link_layer": "Ethernet", "state": state, "rate": "200 Gb/sec (2X NDR)"}
            write_files(host.root, device, {f"ports/{number}/{n}": v for n, v in files.items()})
        write_files(host.root, device, {"hca_type": "MT4131"})
        physical = plug_in(host.root, device, f"{card}.0")
        for plane in range(4):
            host.interface(f"p{plane}_rail{rail}", f"{card}.{plane}", phys_port_name=f"p{plane}")
        host.interface(f"rdma{rail}", f"{card}.0", phys_port_name="pf0vf0")
        (host.nic(f"vf_rail{rail}", f"{card}.4", "MT4126", 0) / "physfn").symlink_to(physical)
    host.nic("mlx5_8", "0007:01:00.0", "MT4129", 200)
    host.nic("mlx5_17", "0017:01:00.0", "MT4129", 0)


@pytest.mark.parametrize("name", ["rdma_rail", "mlx5_"])
async def test_a_gb300_with_roce_has_four_rails_of_four_planes(host, name):
    gb300(host, name)
    host.interface("p2_rail1", **DOWN)
    for plane in range(4):
        host.interface(f"p{plane}_rail3", **DOWN)
    rows = await host.rows()
    assert list(rows) == [f"{name}{rail}" for rail in range(4)]
    assert [(r["rail"], r["state"]) for r in rows.values()] == [(0, 4), (1, 4), (2, 4), (3, 1)]
    assert [r["rate_bytes_per_second"] / GIGABIT for r in rows.values()][:3] == [800, 600, 800]


async def test_a_switchdev_nic_whose_uplinks_are_out_of_sight_is_still_a_rail(host):
    gb300(host)
    shutil.rmtree(host.root / "class/net")
    rows = await host.rows()
    assert {name: row["state"] for name, row in rows.items()} == {
        f"rdma_rail{rail}": rdma.ACTIVE for rail in range(4)
    }


async def test_a_rail_counts_its_virtual_functions_traffic_even_once_they_are_hidden(host):
    async def sample(words, resent, wire):
        files = {"counters/port_xmit_data": words, "hw_counters/packet_seq_err": resent}
        write_files(host.root, "vf_rail0", {f"ports/1/{n}": v for n, v in files.items()})
        host.ethtool = {f"p{plane}_rail0": {"tx_bytes_phy": wire} for plane in range(4)}
        row = (await host.rows())["rdma_rail0"]
        return row["tx_bytes"], row.get("packet_seq_err")

    gb300(host)
    assert await sample(1000, 50, 0) == (0, 0)
    assert await sample(1100, 57, 0) == (400, 7)
    assert await sample(1200, 57, 110) == (840, 7)
    assert await sample("", "", 210) == (1240, None)
    assert await sample(9000, 99, 210) == (1240, 7)
