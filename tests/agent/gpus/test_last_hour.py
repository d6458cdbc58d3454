from array import array

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nvl.agent.gpus.last_hour import LastHour
from nvl.agent.gpus.readings import GpuIdentity, GpuReading, NvmlReading
from nvl.agent.gpus.tables import GpuTable
from nvl.common.tables import MISSING

START = 1_800_000_000


class Tray:
    def __init__(self, folder):
        self.now, self.path, self.gpus = START, folder / "last-hour.json", GpuTable()
        self.restart()

    def restart(self):
        self.hour = LastHour(self.path, lambda: self.now)

    def read(self, seconds, links=(), **values):
        self.now += seconds
        gpu = GpuReading(GpuIdentity(0, pci="0008:01:00"), values=values)
        gpu.links = {"tx_bytes": array("Q", links)} if links else {}
        self.gpus.take(NvmlReading(self.now, "", [gpu]), {"xid_13 0008:01:00": 2, "other": 9})
        self.hour.add(self.gpus.latest)
        return self.gpus.latest.row(0)

    def column(self, name):
        return [getattr(s, name) if s.HasField(name) else None for s in self.hour.samples()]


def test_a_step_keeps_the_mean_use_the_highest_heat_and_the_lowest_clock(tmp_path):
    tray = Tray(tmp_path)
    tray.read(0, [0], utilization_percent=100, temperature_celsius=90, clock_mhz=900)
    tray.read(20, [10**10], utilization_percent=0, temperature_celsius=50, clock_mhz=1900)
    tray.read(20, [10**10], utilization_percent=10, clock_events=0x40)
    assert tray.column("utilization_percent") == [50, 10]
    assert tray.column("temperature_celsius") == [90, None]
    assert tray.column("clock_mhz") == [900, None]
    assert tray.column("nvlink_sent_megabytes_per_second") == [500, 0]
    assert tray.column("throttled_percent") == [None, 100]


def test_an_hour_is_kept_and_outlasts_a_crash(tmp_path):
    tray = Tray(tmp_path)
    for minute in range(100):
        tray.read(60, temperature_celsius=minute)
    assert tray.column("temperature_celsius") == [*range(39, 100)]
    tray.restart()
    assert tray.column("temperature_celsius") == [*range(39, 99)]
    tray.now += 3600
    assert tray.column("temperature_celsius") == []


@pytest.mark.parametrize("content", ["", '{"format": 1, "rows": [-1]}', '{"format": 1, "rows": 3}'])
def test_a_damaged_file_costs_only_the_history(tmp_path, content):
    (tmp_path / "last-hour.json").write_text(content)
    tray = Tray(tmp_path)
    tray.read(0, temperature_celsius=40)
    assert tray.column("temperature_celsius") == [40]


def test_a_gpu_is_idle_only_while_it_is_seen_to_be(tmp_path):
    tray = Tray(tmp_path)
    uses = [{"utilization_percent": use} for use in (0, 0, 1, 0)]
    rows = [tray.read(10, **use) for use in (*uses, {}, uses[0])]
    assert [row.get("idle_seconds") for row in rows] == [0, 10, 0, 10, None, 10]
    assert rows[0]["xids"] == 2


@given(st.lists(st.tuples(*[st.integers(0, 2**50) | st.just(MISSING)] * 2), max_size=8))
def test_a_gpus_traffic_never_falls_whatever_its_links_say(tmp_path_factory, readings):
    tray = Tray(tmp_path_factory.getbasetemp() / "nowhere")
    totals = [tray.read(1, links).get("nvlink_tx_bytes") for links in readings]
    known = [total for total in totals if total is not None]
    assert known == sorted(known)
    assert max(known, default=0) <= 2**51 * len(readings)
