"""Making captures in the test's own process, and comparing them with what was there."""

from nvl.agent import probe
from nvl.agent.capture import file
from nvl.agent.capture.record import record
from nvl.agent.capture.replay import replay_file
from nvl.agent.config import HostConfig
from nvl.agent.survey import survey
from nvl.common.nvl72 import Place
from nvl.sim import gpu_faults, kernel
from nvl.sim.capture import tray_sources
from nvl.sim.hardware import Fault, Hardware
from nvl.sim.layout import SHARED_MOUNT

PLACE = Place(1, 4)
CONFIG = HostConfig(mounts=(SHARED_MOUNT,))
_REPLACED = {"uuid", "serial", "chassis_serial", "cluster_uuid", "domain"}
_REPLACED |= {"host_serial", "host_uuid"}


def tray(**faults):
    """An idle one, whose counters stand still."""
    hardware, fault = Hardware.running(), Fault(**faults)
    hardware.idle.set_rate(1)
    hardware.host_troubles.update([fault.host] if fault.host else [])
    kernel.log(hardware, [*fault.kmsg, *gpu_faults.apply_to_gpus(hardware, fault)])
    return hardware


def sources(**faults):
    return tray_sources(PLACE, tray(**faults))


async def live(sources, config=CONFIG):
    return probe.describe(await survey(sources, config))


async def replayed(sources, path, config=CONFIG, hosts=()):
    file.save(path, await record(sources, config, hosts))
    return await replay_file(path)


def verdicts(seen):
    return [f"{finding['code']} {finding['verdict']}" for finding in seen["findings"]]


def nameless(seen):
    """With only the length of each value that a capture replaces."""
    if isinstance(seen, dict):
        return {k: len(v or "") if k in _REPLACED else nameless(v) for k, v in seen.items()}
    return [nameless(item) for item in seen] if isinstance(seen, list) else seen
