import json
import tarfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nvl.agent.config import PortsConfig
from nvl.agent.ports import PortSampler
from nvl.agent.sysfs import SysfsFolder
from nvl.common.tables import BLIND
from tests.support.lab import run
from tests.support.sysfs import write_port

TREES = ["gpud-h100", "hwloc-mlx4", "hwloc-qib-saturated", "node_exporter", "procfs"]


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


def test_an_unreadable_file_costs_only_its_own_value(tmp_path):
    write_port(tmp_path, port_xmit_data="N/A (no PMA)", port_rcv_data=10, symbol_error=65535)
    port = probe(tmp_path)["mlx5_0/1"]
    assert (port["state"], port["tx_bytes"], port["rx_bytes"]) == ("ACTIVE", None, 40)
    assert port["saturated"] == ["symbol_error"]


def test_management_functions_are_not_read_and_excluded_ports_not_watched(tmp_path):
    for device in ("mlx5_0", "mlx5_1", "mlx5_2"):
        write_port(tmp_path, device, port_xmit_data=1)
    (tmp_path / "class/infiniband/mlx5_2/device").mkdir()
    (tmp_path / "class/infiniband/mlx5_2/device/vpd").write_bytes(b"\x82SMDL=SW_MNG\0")
    assert list(probe(tmp_path)) == ["mlx5_0/1", "mlx5_1/1"]
    sampler = PortSampler(SysfsFolder(tmp_path), PortsConfig(exclude=("*_1",)))
    assert sampler.sample().rows == ("mlx5_0",)


def totals(sysfs, column, *readings):
    sampler, rows = PortSampler(SysfsFolder(sysfs), PortsConfig()), []
    for counters in readings:
        write_port(sysfs, **counters)
        rows.append(sampler.sample().row(0)[column])
    return rows


def test_a_reset_is_a_new_baseline_and_a_stuck_counter_is_blind(tmp_path):
    errors = [(500, 900), (600, 905), (1, 0), (2, 3), (3, 65535)]
    readings = [{"port_xmit_data": data, "port_rcv_errors": count} for data, count in errors]
    assert totals(tmp_path, "port_rcv_errors", *readings) == [0, 5, 5, 8, BLIND]


@given(st.integers(0, 2**32 - 2), st.lists(st.integers(1, 2**32 - 1), min_size=1, max_size=5))
def test_stalled_time_survives_wraps(tmp_path, start, rises):
    waits = [start + sum(rises[:count]) for count in range(len(rises) + 1)]
    stalled = totals(
        tmp_path, "stalled_microseconds", *({"port_xmit_wait": w % 2**32} for w in waits)
    )
    assert stalled[-1] == pytest.approx(sum(rises) * 8 / 50e9 * 1e6, abs=1)
