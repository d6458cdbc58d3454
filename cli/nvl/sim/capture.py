"""Capturing a simulated tray from its files, whether or not its cluster is running."""

import asyncio
from pathlib import Path

from nvl.agent.capture import file
from nvl.agent.capture.nvml_calls import record_nvml
from nvl.agent.capture.record import record
from nvl.agent.config import HostConfig
from nvl.agent.survey import KernelLines, Sources
from nvl.common.errors import BadInput, NvlError
from nvl.common.nvl72 import Place, places
from nvl.sim.gpus import SimulatedNvml
from nvl.sim.hardware import Hardware, load_hardware
from nvl.sim.layout import SHARED_MOUNT, SimDir
from nvl.sim.nics import SimulatedSysfs
from nvl.sim.system import SimulatedSystem


def capture_node(folder: SimDir, node: str, path: Path) -> None:
    known = {place.name: place for place in places(folder.racks)}
    if node not in known:
        raise BadInput(f"there is no node {node[:80]!r}; they are {min(known)} to {max(known)}")
    hardware = load_hardware(folder.nodes / node)
    if not hardware.is_on:
        raise NvlError(f"{node} is off; `nvlctl sim inject {node} --reboot` starts it")
    config = HostConfig(mounts=(SHARED_MOUNT,))
    file.save(path, asyncio.run(record(tray_sources(known[node], hardware), config, [node])))


def tray_sources(place: Place, hardware: Hardware) -> Sources:
    return Sources(
        record_nvml(SimulatedNvml(place, hardware)),
        KernelLines([stored.partition(";")[2] for stored in hardware.records]),
        SimulatedSysfs(place, hardware),
        SimulatedSystem(hardware),
    )
