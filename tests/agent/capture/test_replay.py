"""A capture replays to what the readers saw on the machine itself."""

import ctypes
import json
import os
import tarfile
import threading
from dataclasses import replace

import pynvml
import pytest

from nvl.agent.capture import file
from nvl.agent.capture.host_calls import Recorder
from nvl.agent.capture.nvml_calls import ReplayedNvml, record_nvml
from nvl.agent.config import HostConfig
from nvl.agent.deadlines import Reader
from nvl.agent.gpus.nvml import NvmlReader
from nvl.agent.gpus.readings import NvmlReading
from nvl.agent.gpus.source import read_once
from nvl.agent.host.system import LocalSystem
from nvl.agent.nics.sysfs import SysfsFolder
from nvl.agent.survey import KernelLines, Sources, read_kernel_log
from nvl.common.errors import BadInput
from nvl.sim.capture import tray_sources
from nvl.sim.gpu_faults import xid_line
from nvl.sim.gpus import SimulatedNvml
from nvl.sim.layout import HostTrouble, NvmlTrouble
from tests.support.captures import PLACE, live, nameless, replayed, sources, tray, verdicts
from tests.support.kernel_lines import LOST_AT_PROBE, NIC_DEAD
from tests.support.recordings import play, recording
from tests.support.sysfs import plug_in, write_port

TREES = ["gpud-h100", "hwloc-mlx4", "hwloc-qib-saturated", "node_exporter", "procfs"]
FAULTS = [
    ({}, None),
    ({"gpu_lost": True, "gpu": 2}, "xid_79 fatal"),
    ({"link_down": 5}, "xid_149 fatal"),
    ({"recovery_action": 2}, "recovery_action fatal"),
    ({"access_timeout": True}, "fabric_limited degraded"),
    ({"kmsg": (xid_line(1, 48, "a double-bit error"),)}, "xid_48 degraded"),
    ({"kmsg": (xid_line(1, 79, "GPU has fallen off the bus."),)}, None),
    ({"kmsg": (NIC_DEAD,)}, "nic_firmware degraded"),
    ({"nvml_fails": NvmlTrouble.MEMORY}, None),
    ({"nvml_fails": NvmlTrouble.COUNTERS}, None),
    ({"nvml_fails": NvmlTrouble.RECOVERY}, "recovery_unreadable degraded"),
    ({"nvml_fails": NvmlTrouble.LINKS}, "links_unreadable degraded"),
    ({"nvml_fails": NvmlTrouble.ALL}, "links_unreadable degraded"),
    ({"host": HostTrouble.DISK_FULL}, "disk_full degraded"),
    ({"host": HostTrouble.DISK_READ_ONLY}, "disk_read_only degraded"),
    ({"host": HostTrouble.MOUNT_DEAD}, "mount_dead degraded"),
    ({"host": HostTrouble.MOUNT_MISSING}, "mount_missing degraded"),
    ({"host": HostTrouble.MEMORY_ERRORS}, "memory_errors degraded"),
    ({"host": HostTrouble.GPU_PCIE}, "pcie_link_slow degraded"),
    ({"host": HostTrouble.NIC_PCIE}, "pcie_link_slow degraded"),
    ({"host": HostTrouble.OLD_DRIVER}, None),
]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "tray.json"


@pytest.mark.parametrize(("fault", "expected"), FAULTS, ids=str)
async def test_a_simulated_tray_replays_as_it_reads(path, fault, expected):
    hardware = tray(**fault)
    recorded = tray_sources(PLACE, hardware)
    before = await live(replace(recorded, nvml=NvmlReader(SimulatedNvml(PLACE, hardware)).read()))
    after = await replayed(recorded, path)
    assert nameless(after) == nameless(before)
    assert expected in verdicts(after) if expected else not after["problems"]
    assert (len(after["gpus"]), len(after["ports"])) == (4, 4)


async def test_what_counts_only_if_it_lasts_says_so(path):
    hardware = tray()
    hardware.gpus[1].down_links.add(3)
    seen = await replayed(tray_sources(PLACE, hardware), path)
    assert "GPU 1 has NVLink 3 down (a fault if it lasts)" in [
        finding["summary"] for finding in seen["findings"]
    ]
    assert [gpu["health"] for gpu in seen["gpus"]] == ["healthy", "unknown", "healthy", "healthy"]


@pytest.mark.parametrize("tree", TREES)
async def test_a_real_tree_replays_as_it_reads(corpus, tmp_path, path, tree):
    with tarfile.open(corpus / "rdma/sysfs" / tree / "tree.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    real = replace(sources(), sysfs=SysfsFolder(tmp_path / "sys"))
    before, after = await live(real), await replayed(real, path)
    assert before["ports"]
    assert after["ports"] == before["ports"]
    assert str(tmp_path) not in path.read_text()


def test_a_later_reader_may_group_fields_anew_and_make_new_calls():
    nvml = ReplayedNvml(record_nvml(SimulatedNvml(PLACE, tray(link_down=5))).calls)
    gpu = nvml.nvmlDeviceGetHandleByIndex(0)
    raw = nvml.nvmlDeviceGetFieldValues(gpu, [(165, 5), (230, 0), (999, 0), (165, 4)])
    fields = (pynvml.c_nvmlFieldValue_t * 4).from_buffer_copy(raw)
    assert [(f.nvmlReturn, f.value.ullVal) for f in fields] == [(0, 0), (0, 1), (3, 0), (0, 1)]
    with pytest.raises(pynvml.NVMLError_NotSupported):
        nvml.nvmlDeviceGetFanSpeed(gpu)
    with pytest.raises(pynvml.NVMLError_NotSupported):
        nvml.nvmlDeviceGetGpuFabricInfoV(gpu, ctypes.byref(pynvml.c_nvmlGpuFabricInfo_v2_t()))


def test_a_field_that_spoils_a_call_spoils_it_in_the_replay():
    class Fussy(SimulatedNvml):
        def nvmlDeviceGetFieldValues(self, gpu, request):
            if {3, 4} <= dict(request).keys():
                raise pynvml.NVMLError(999)
            return super().nvmlDeviceGetFieldValues(gpu, request)

    fussy = Fussy(PLACE, tray())
    gpus = NvmlReader(ReplayedNvml(record_nvml(fussy).calls)).read().gpus
    assert gpus == NvmlReader(fussy).read().gpus
    assert (list(gpus[0].errors.values()), gpus[0].values["ecc_corrected"]) == ([999], 0)


async def test_a_hung_driver_and_an_unreadable_log_replay_as_such(tmp_path, path, monkeypatch):
    recorded = recording("h100-sxm")
    recorded["calls"]["nvmlDeviceGetPowerUsage"]["hang_seconds"] = 600
    for name, value in play(recorded, tmp_path).items():
        monkeypatch.setenv(name, value)
    nvml = await read_once(1, "nvl.agent.capture.nvml_child")
    blind = replace(sources(), nvml=nvml, kernel_log=read_kernel_log(tmp_path / "absent"))
    seen = await replayed(blind, path)
    assert seen == await live(blind)
    assert verdicts(seen) == ["driver_hung fatal"]
    assert seen["problems"][0] == "an NVML call did not return within 1 s"
    assert "so Xids would go unseen" in seen["problems"][1]


@pytest.mark.parametrize("stuck", ["mlx5_1/fw_ver", "mlx5_1/ports/1/counters/port_xmit_data"])
async def test_a_hung_nic_and_a_hung_mount_replay_as_such(tmp_path, path, stuck):
    released = threading.Event()

    class Nics(SysfsFolder):
        def read(self, path):
            if path.endswith(stuck):
                released.wait()
            return super().read(path)

    class Mounts(LocalSystem):
        def space(self, path):
            if path == "/data":
                released.wait()
            return super().space(path)

    for number in range(3):
        write_port(tmp_path, f"mlx5_{number}", port_xmit_data=number)
        plug_in(tmp_path, f"mlx5_{number}", f"0000:0{number}:00.0")
    hung = Sources(NvmlReading(0, problem="no driver"), KernelLines([]), Nics(tmp_path), Mounts())
    config = HostConfig(disks=(), mounts=("/data",), timeout_seconds=0.5)
    try:
        before, after = await live(hung, config), await replayed(hung, path, config)
    finally:
        released.set()
    assert after == before
    assert [port["device"] for port in after["ports"]] == ["mlx5_0", "mlx5_2"]
    assert "/data does not answer: it gave no answer in 0.5 s" in after["problems"]
    assert "mlx5_1 gave no answer in 0.5 s, so its ports are left out" in after["problems"]


async def test_an_answer_after_its_deadline_stays_a_hang():
    released, threads = threading.Event(), []

    class Late(LocalSystem):
        def kernel(self):
            threads.append(threading.current_thread())
            return str(released.wait())

    recorder, reader = Recorder(Late()), Reader(0.2, blocks=True)
    assert await reader.read([("kernel", recorder.kernel)]) == [None]
    reader.close()
    released.set()
    threads[0].join()
    assert recorder.calls == {"kernel": {"": {"hangs": True}}}


async def test_faults_survive_a_flood_in_the_kernel_log(tmp_path, path):
    os.mkfifo(fifo := tmp_path / "kmsg")
    with open(os.open(fifo, os.O_RDWR), "wb", buffering=0) as kernel:
        for line in ("usb 1-1: new device", *LOST_AT_PROBE, NIC_DEAD):
            kernel.write(f"4,1,1,-;{line.format('0007:01:00')}\n".encode())
        lines = read_kernel_log(fifo).lines
    flood = [xid_line(0, 13, "Graphics Exception")] * 6000
    flooded = replace(sources(), kernel_log=KernelLines([*flood, *lines, *flood]))
    seen = await replayed(flooded, path)
    assert verdicts(seen) == ["fallen_off_bus fatal", "nic_firmware degraded"]
    assert file.load(path).kernel_log.left_out == 7000


async def test_a_reader_that_fails_still_leaves_its_calls(path):
    class Odd(SimulatedNvml):
        def nvmlDeviceGetRepairStatus(self, _gpu):
            return 7

    with pytest.raises(BadInput, match="the readers cannot use its answers"):
        await replayed(replace(sources(), nvml=record_nvml(Odd(PLACE, tray()))), path)
    calls = json.loads(path.read_text())["nvml"]["calls"]
    assert calls["nvmlDeviceGetRepairStatus(gpu0)"] == {"value": 7}
