"""Reading a whole machine once, and judging it as an agent would on its first start."""

import contextlib
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from nvl.agent.config import GpusConfig, HostConfig
from nvl.agent.deadlines import Reader
from nvl.agent.findings import Finding
from nvl.agent.gpus.health import GpuHealth, GpuJudge, SeenHardware
from nvl.agent.gpus.readings import NvmlReading
from nvl.agent.health.journal import first_start_findings
from nvl.agent.host.parts import SERIAL_FILE, UUID_FILE
from nvl.agent.host.system import LocalSystem, System
from nvl.agent.host.watch import HostWatch
from nvl.agent.kernel.kmsg import KernelLog
from nvl.agent.nics import rdma, roles
from nvl.agent.nics.sysfs import Sysfs, SysfsFolder, read_line
from nvl.agent.port_config import PortsConfig

# More records than a kernel holds. Only an endless flood gets this far.
_MOST_LOG_READS = 1 << 20


class KernelLines(NamedTuple):
    lines: list[str]
    #: Why the log could not be read.
    problem: str = ""


@dataclass(frozen=True)
class Sources:
    nvml: NvmlReading
    kernel_log: KernelLines
    sysfs: Sysfs
    system: System


class PortSurvey(NamedTuple):
    port: rdma.Port
    firmware: str
    reading: rdma.PortReading
    stuck_unwatched: list[str]


@dataclass(frozen=True)
class Survey:
    nvml: NvmlReading
    health: GpuHealth
    ports: list[PortSurvey]
    kernel: str
    host_serial: str
    host_uuid: str
    findings: list[Finding]
    #: What the agent would count only if it lasted, such as a link that has yet to train.
    pending: list[Finding]
    #: A sentence for each part that could not be read.
    unread: list[str]


def local_sources(nvml: NvmlReading, sysfs: Path) -> Sources:
    kernel_log = read_kernel_log(GpusConfig().kernel_log)
    return Sources(nvml, kernel_log, SysfsFolder(sysfs), LocalSystem())


def read_kernel_log(path: Path) -> KernelLines:
    try:
        with contextlib.closing(KernelLog(path)) as log:
            return KernelLines([line for _, line in log.driver_records(_MOST_LOG_READS)])
    except OSError as error:
        return KernelLines([], f"cannot read {path} ({error.strerror}), so Xids would go unseen")


async def survey(sources: Sources, config: HostConfig) -> Survey:
    """It never runs the config's `check_command`."""
    nvml, sysfs, seconds = sources.nvml, sources.sysfs, config.timeout_seconds
    with contextlib.closing(Reader(seconds, blocks=sysfs.blocks)) as reader:
        ports, hung = await _read_ports(sysfs, reader)
        serial, uuid = await reader.read(
            [("dmi", partial(read_line, sysfs, path)) for path in (SERIAL_FILE, UUID_FILE)]
        )
    nics = {seen.port.device: None for seen in ports if seen.port.role is rdma.Role.COMPUTE}
    with contextlib.closing(HostWatch(config, sources.system, sysfs, lambda: None)) as host:
        await host.check([*nics])
    health, pending = _judge_gpus(nvml)
    logged = first_start_findings(sources.kernel_log.lines, nvml)
    unread = [f"{name} gave no answer in {seconds:g} s, so its ports are left out" for name in hung]
    return Survey(
        nvml,
        health,
        ports,
        sources.system.kernel(),
        serial or "",
        uuid or "",
        [*health.conditions, *logged, *host.findings],
        pending,
        [*filter(None, [sources.kernel_log.problem]), *unread],
    )


def _judge_gpus(nvml: NvmlReading) -> tuple[GpuHealth, list[Finding]]:
    """Their health now, and what would be added if they still read the same much later."""
    config = GpusConfig()
    judge = GpuJudge(config, SeenHardware())
    now = judge.take(nvml)
    later_seconds = nvml.read_at_seconds + config.training_seconds + 1
    later = judge.take(replace(nvml, read_at_seconds=later_seconds))
    return now, [
        replace(finding, summary=f"{finding.summary} (a fault if it lasts)")
        for finding in later.conditions
        if finding not in now.conditions
    ]


async def _read_ports(sysfs: Sysfs, reader: Reader) -> tuple[list[PortSurvey], list[str]]:
    """Also returns the devices that hang."""
    names = sysfs.names(rdma.CLASS)
    inspected = await reader.read([(name, partial(roles.inspect, sysfs, name)) for name in names])
    devices = {device.name: device for device in inspected if device}
    hung = [name for name in names if name not in devices]
    paths = [sysfs.real_path(f"{rdma.CLASS}/{name}/device") for name in hung]
    ports = roles.classify([*devices.values()], PortsConfig(), paths)

    def read(port: rdma.Port) -> PortSurvey:
        firmware, reading = devices[port.device].firmware, rdma.read_port(sysfs, port)
        return PortSurvey(port, firmware, reading, rdma.stuck_unwatched(sysfs, port))

    found = await reader.read([(port.device, partial(read, port)) for port in ports])
    hung += {port.device: None for port, seen in zip(ports, found, strict=True) if not seen}
    return [seen for seen in found if seen and seen.port.device not in hung], hung
