import pytest

from nvl.agent.gpus.health import judge
from nvl.agent.gpus.nvml import NvmlReader
from nvl.agent.host import parts
from nvl.agent.nics.sysfs import SysfsFolder
from nvl.common.nvl72 import Place
from nvl.sim.gpus import SimulatedNvml
from nvl.sim.hardware import Hardware

HOUR = 3600


def write(folder, **files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name).write_text(f"{content}\n")


def test_memory_is_judged_by_its_last_day(tmp_path):
    memory, sysfs = parts.Memory(1000), SysfsFolder(tmp_path)
    assert memory.check(sysfs, 0) == []

    def is_faulty(hours, corrected, uncorrected=0):
        counts = {"ce_count": corrected, "ue_count": uncorrected, "seconds_since_reset": 10**7}
        write(tmp_path / "devices/system/edac/mc/mc1", **counts)
        return bool(memory.check(sysfs, hours * HOUR))

    memory = parts.Memory(1000)
    assert not is_faulty(0, 50_000)
    assert not is_faulty(2, 50_999)
    assert is_faulty(4, 51_000)
    assert not is_faulty(27, 51_000)
    assert is_faulty(28, 51_000, 1)


def test_errors_since_a_recent_boot_count_at_once(tmp_path):
    write(tmp_path / "devices/system/edac/mc/mc0", ce_count=5000, seconds_since_reset=HOUR)
    (finding,) = parts.Memory(1000).check(SysfsFolder(tmp_path), 0)
    assert (finding.code, finding.drains) == ("memory_errors", False)


@pytest.mark.parametrize(
    ("width", "speed", "slot_speed", "said"),
    [
        (16, "32.0 GT/s PCIe", "32.0 GT/s PCIe", None),
        (8, "32.0 GT/s PCIe", "32.0 GT/s PCIe", "8 lanes"),
        (16, "2.5 GT/s PCIe", "32.0 GT/s PCIe", "2.5 GT/s"),
        (16, "16.0 GT/s PCIe", "16.0 GT/s PCIe", None),
        (0, "Unknown", "Unknown", None),
    ],
)
def test_a_nics_link_is_compared_with_its_slower_end(tmp_path, width, speed, slot_speed, said):
    slot = tmp_path / "devices/pci0000:00/0000:00:01.0"
    write(slot, max_link_width=16, max_link_speed=slot_speed)
    link = {"current_link_width": width, "current_link_speed": speed}
    write(slot / "0000:03:00.0", max_link_width=16, max_link_speed="32.0 GT/s PCIe", **link)
    write(tmp_path / "class/infiniband/mlx5_0")
    (tmp_path / "class/infiniband/mlx5_0/device").symlink_to(slot / "0000:03:00.0")
    found = parts.check_nic(SysfsFolder(tmp_path), "mlx5_0")
    assert [(f.pci, said in f.evidence) for f in found] == [("0000:03:00", True)] * bool(said)


@pytest.mark.parametrize(("is_idle", "count"), [(True, 0), (False, 4)])
def test_a_gpus_link_may_be_slow_while_it_is_idle(is_idle, count):
    class Slow(SimulatedNvml):
        def nvmlDeviceGetCurrPcieLinkGeneration(self, _gpu):
            return 1

    hardware = Hardware.running()
    hardware.idle.set_rate(is_idle)
    health = judge(NvmlReader(Slow(Place(1, 0), hardware)).read(), 4)
    assert [finding.code for finding in health.conditions] == ["pcie_link_slow"] * count
