"""`nvl-agent probe`: printing this machine's GPUs and NICs as the agent would read them."""

import dataclasses
from collections import Counter
from pathlib import Path
from typing import Any

from nvl.agent.findings import Verdict
from nvl.agent.gpus.health import judge
from nvl.agent.gpus.readings import GPU_COLUMNS, MISSING, GpuReading, NvmlReading
from nvl.agent.kernel.kmsg import KernelLog
from nvl.agent.nics import rdma, roles
from nvl.agent.nics.sysfs import Sysfs
from nvl.agent.port_config import PortsConfig
from nvl.common.codes import Code
from nvl.common.tables import LINK_UP
from nvl.common.text import printable


def describe(nvml: NvmlReading, sysfs: Sysfs, kernel_log: Path) -> dict[str, Any]:
    health = judge(nvml, expected_gpus=None)
    problems = [health.not_ready] if health.not_ready else []
    problems += [f"{finding.summary}: {finding.evidence}" for finding in health.conditions]
    try:
        KernelLog(kernel_log).close()
    except OSError as error:
        problems.append(f"cannot read {kernel_log} ({error.strerror}), so Xids would go unseen")
    ports = [_port(sysfs, port) for port in roles.find_ports(sysfs, PortsConfig())]
    problems += [
        f"{port['device']} port {port['port']} is blind in {', '.join(port['saturated'])}: "
        "stuck at all ones"
        for port in ports
        if port["saturated"]
    ]
    problems += [
        f"{port['device']} port {port['port']} has a member down: {', '.join(port['members_down'])}"
        for port in ports
        if port["members_down"] and port["role"] is rdma.Role.COMPUTE
    ]
    return {
        "driver_version": nvml.driver_version or None,
        "domain": health.domain or None,
        "gpus": [_gpu(gpu, nvml) for gpu in nvml.gpus],
        "ports": ports,
        "problems": problems,
    }


def _gpu(gpu: GpuReading, nvml: NvmlReading) -> dict[str, Any]:
    alone = judge(dataclasses.replace(nvml, gpus=[gpu]), expected_gpus=None)
    worst = max((finding.verdict for finding in alone.conditions), default=Verdict.IGNORE)
    if worst is Verdict.FATAL:
        health = "failed"
    elif alone.not_ready:
        health = "unknown"
    else:
        health = "degraded" if worst is Verdict.DEGRADED else "healthy"
    links = [
        {"link": link}
        | {name: None if row[link] == MISSING else row[link] for name, row in gpu.links.items()}
        for link in range(gpu.identity.link_count)
    ]
    up = sum(link.get("state") in LINK_UP for link in links)
    nvlink = f"{up} of {len(links)} up" if links else "unsupported" if gpu.values else None
    if unread := sum(link["state"] is None for link in links):
        nvlink = "unreadable" if unread == len(links) else f"{nvlink}, {unread} unreadable"
    elif any(finding.code == Code.LINKS_UNREADABLE for finding in alone.conditions):
        nvlink = "unreadable"
    identity = dataclasses.asdict(gpu.identity)
    return {
        **{name: None if value == "" else value for name, value in identity.items()},
        "health": health,
        "nvlink": nvlink,
        **{column: gpu.values.get(column) for column in GPU_COLUMNS},
        "fabric": dataclasses.asdict(gpu.fabric) if gpu.fabric else None,
        "links": links,
    }


def _port(sysfs: Sysfs, port: rdma.Port) -> dict[str, Any]:
    reading = rdma.read_port(sysfs, port)
    counters = Counter(reading.counters)
    for part in (*reading.functions.values(), *reading.statistics.values()):
        counters.update(part)
    stuck = [Path(port.files[column][0]).name for column in reading.saturated]
    return {
        "device": port.device,
        "port": port.number,
        "role": port.role,
        "rail": port.rail,
        "plane": port.plane,
        "interface": port.interface or None,
        "members": port.members,
        "members_down": reading.members_down,
        "state": reading.state_name,
        "link_layer": port.link_layer or None,
        "rate_bytes_per_second": reading.rate_bytes_per_second,
        "tx_bytes": counters.get("tx_bytes"),
        "rx_bytes": counters.get("rx_bytes"),
        "saturated": sorted(stuck + rdma.stuck_unwatched(sysfs, port)),
        "counters": dict(counters),
    }


def as_tables(seen: dict[str, Any]) -> str:
    gpu_columns = ("index", "name", "pci", "health", "nvlink", "temperature_celsius")
    port_columns = (
        "device",
        "port",
        "role",
        "rail",
        "state",
        "rate_bytes_per_second",
        "tx_bytes",
        "rx_bytes",
    )
    sections = [
        _table(seen["gpus"], gpu_columns) if seen["gpus"] else "No GPUs.",
        _table(seen["ports"], port_columns) if seen["ports"] else "No RDMA ports.",
        "\n".join(f"Problem: {printable(problem)}" for problem in seen["problems"]),
    ]
    if seen["gpus"]:
        sections.insert(
            0, f"Driver {seen['driver_version']}; NVLink domain {seen['domain'] or 'none'}"
        )
    return "\n\n".join(filter(None, sections))


def _table(items: list[dict[str, Any]], columns: tuple[str, ...]) -> str:
    rows = [[column.upper() for column in columns]]
    rows += [["-" if i[c] is None else printable(str(i[c])) for c in columns] for i in items]
    widths = [max(map(len, cells)) for cells in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
