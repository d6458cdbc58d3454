"""`nvl-agent probe`: printing a survey of a machine, as JSON or as tables."""

import dataclasses
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from nvl.agent.findings import Finding, Verdict
from nvl.agent.gpus.health import judge
from nvl.agent.gpus.readings import GPU_COLUMNS, MISSING, GpuReading
from nvl.agent.nics import rdma
from nvl.agent.survey import PortSurvey, Survey
from nvl.common.codes import Code
from nvl.common.tables import LINK_UP
from nvl.common.text import printable


def describe(seen: Survey) -> dict[str, Any]:
    ports = [_port(port) for port in seen.ports]
    return {
        "driver_version": seen.nvml.driver_version or None,
        "kernel": seen.kernel or None,
        "host_serial": seen.host_serial or None,
        "host_uuid": seen.host_uuid or None,
        "domain": seen.health.domain or None,
        "gpus": [_gpu(gpu, seen) for gpu in seen.nvml.gpus],
        "ports": ports,
        "findings": [_finding(finding) for finding in (*seen.findings, *seen.pending)],
        "problems": [*_problems(seen), *(said for port in ports for said in _port_problems(port))],
    }


def _problems(seen: Survey) -> Iterator[str]:
    if not_ready := seen.health.not_ready:
        yield not_ready
    for finding in seen.findings:
        yield f"{finding.summary}: {finding.evidence}"
    for finding in seen.pending:
        if not (not_ready and finding.summary.startswith(not_ready)):
            yield f"{finding.summary}: {finding.evidence}"
    yield from seen.unread


def _port_problems(port: dict[str, Any]) -> Iterator[str]:
    name = f"{port['device']} port {port['port']}"
    if port["saturated"]:
        yield f"{name} is blind in {', '.join(port['saturated'])}: stuck at all ones"
    if port["role"] is rdma.Role.COMPUTE:
        if port["members_down"]:
            yield f"{name} has a member down: {', '.join(port['members_down'])}"
        if port["state"] != "ACTIVE":
            yield f"{name} is not active: its state is {port['state'] or 'unreadable'}"


def _finding(finding: Finding) -> dict[str, Any]:
    return {
        "code": finding.code,
        "verdict": finding.verdict.name.lower(),
        "pci": finding.pci or None,
        "summary": finding.summary,
        "evidence": finding.evidence,
        "action": finding.action,
    }


def _gpu(gpu: GpuReading, seen: Survey) -> dict[str, Any]:
    alone = judge(dataclasses.replace(seen.nvml, gpus=[gpu]), expected_gpus=None)
    found, pending = (
        {finding.verdict for finding in findings if finding.pci == gpu.identity.pci != ""}
        for findings in (seen.findings, seen.pending)
    )
    found |= {finding.verdict for finding in alone.conditions}
    if Verdict.FATAL in found:
        health = "failed"
    elif alone.not_ready or Verdict.FATAL in pending:
        health = "unknown"
    else:
        health = "degraded" if Verdict.DEGRADED in found | pending else "healthy"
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


def _port(seen: PortSurvey) -> dict[str, Any]:
    port, reading = seen.port, seen.reading
    counters = Counter(reading.counters)
    for part in (*reading.functions.values(), *reading.statistics.values()):
        counters.update(part)
    stuck = [Path(port.files[column][0]).name for column in reading.saturated]
    return {
        "device": port.device,
        "port": port.number,
        "firmware": seen.firmware or None,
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
        "saturated": sorted(stuck + seen.stuck_unwatched),
        "counters": dict(counters),
    }


def as_tables(seen: dict[str, Any]) -> str:
    gpu_columns = ("index", "name", "pci", "health", "nvlink", "temperature_celsius", "vbios")
    port_columns = (
        "device",
        "port",
        "role",
        "rail",
        "state",
        "rate_bytes_per_second",
        "tx_bytes",
        "rx_bytes",
        "firmware",
    )
    versions = f"Kernel {seen['kernel'] or 'unknown'}"
    if seen["gpus"]:
        versions += f"; driver {seen['driver_version']}; NVLink domain {seen['domain'] or 'none'}"
    findings, count = seen["findings"], len(seen["problems"])
    sections = [
        printable(versions),
        _table(seen["gpus"], gpu_columns) if seen["gpus"] else "No GPUs.",
        _table(seen["ports"], port_columns) if seen["ports"] else "No RDMA ports.",
        "\n".join(f"Problem: {printable(problem)}" for problem in seen["problems"]),
        _table(findings, ("verdict", "code", "pci", "action")) if findings else "",
        f"Found {count} problem{'s' * (count > 1)}." if count else "Found nothing wrong.",
    ]
    return "\n\n".join(filter(None, sections))


def _table(items: list[dict[str, Any]], columns: tuple[str, ...]) -> str:
    rows = [[column.upper() for column in columns]]
    rows += [["-" if i[c] is None else printable(str(i[c])) for c in columns] for i in items]
    widths = [max(map(len, cells)) for cells in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
