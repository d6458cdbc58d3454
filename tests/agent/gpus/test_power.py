"""Power limits, on simulated GPUs only."""

import asyncio
import contextlib
import json
import os
import subprocess
import sys

import pytest

from nvl.agent.gpus.power import Boost
from nvl.common.nvl72 import Place
from nvl.sim.gpus import SimulatedPower
from nvl.sim.hardware import Hardware
from tests.support.lab import ROOT
from tests.support.waiting import eventually


class Tray:
    def __init__(self, folder):
        self.folder, self.hardware = folder, Hardware.running()

    def watts(self):
        return [gpu.power_limit_watts for gpu in self.hardware.gpus]

    @contextlib.asynccontextmanager
    async def agent(self):
        source = SimulatedPower(Place(1, 0), self.hardware, lambda: None)
        boost = Boost(self.folder, self.hardware.boot_id, source, lambda: None)
        task = asyncio.create_task(boost.run())
        await asyncio.sleep(0)
        yield boost
        task.cancel()
        await asyncio.wait([task])


@pytest.fixture
def tray(tmp_path):
    return Tray(tmp_path)


async def test_a_boost_keeps_to_the_maximum_and_ends_at_the_sites_own_limit(tray):
    tray.hardware.gpus[2].power_limit_watts = 1000
    async with tray.agent() as boost:
        boost.want({1: 1300, 2: 9000, 3: 500}, may_boost=True)
        await eventually(lambda: tray.watts() == [1200, 1300, 1400, 1200])
        assert (boost.limits, boost.problem) == ((1200, 1400), "")
        boost.want({2: 1100}, may_boost=True)
        await eventually(lambda: tray.watts() == [1200, 1200, 1100, 1200])
    assert tray.watts() == [1200, 1200, 1000, 1200]


async def test_a_gpu_that_is_away_is_put_back_by_a_later_agent(tray):
    async with tray.agent() as boost:
        boost.want({0: 1300, 1: 1300}, may_boost=True)
        await eventually(lambda: tray.watts()[1] == 1300)
        tray.hardware.gpus[1].is_lost = True
    assert tray.watts() == [1200, 1300, 1200, 1200]
    assert "did not take a limit of 1200 W" in boost.problem
    tray.hardware.gpus[1].is_lost = False
    async with tray.agent():
        await eventually(lambda: tray.watts() == [1200] * 4)


async def test_nothing_is_raised_that_could_not_be_written_down(tray):
    tray.folder /= "missing"
    async with tray.agent() as boost:
        boost.want({0: 1300}, may_boost=True)
        assert "No such file" in await eventually(lambda: boost.problem)
        assert tray.watts() == [1200] * 4


def test_the_real_binding_shows_that_an_h200_has_no_headroom():
    driver = {
        "PYTHONPATH": str(ROOT / "tests/support/driver"),
        "NVML_RECORDING": str(ROOT / "tests/data/h200.json"),
    }
    answer = subprocess.check_output(
        [sys.executable, "-m", "nvl.agent.gpus.nvml_power"], input=b"{}", env=os.environ | driver
    )
    assert [limit[2:] for limit in json.loads(answer)] == [[700, 700]]
