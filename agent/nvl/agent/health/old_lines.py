"""Checking kernel log lines from before the agent first ran against the GPUs' present state.

The driver logs no end to a fault, so the line may describe one that was fixed weeks ago.
"""

from dataclasses import replace

from nvl.agent.findings import Finding, Scope, Verdict
from nvl.agent.gpus.readings import MISSING, GpuReading, NvmlReading
from nvl.common.codes import Code

_LOST = ("xid_79", Code.FALLEN_OFF_BUS)
_ACTION = (
    "No reading tells whether this still holds. If it has been fixed, use `nvlctl node clear`."
)


def check(line: Finding, reading: NvmlReading) -> Finding | None:
    """None if the reading disproves it. It keeps its verdict only if the reading confirms it."""
    gpus = [gpu for gpu in reading.gpus if line.pci in ("", gpu.identity.pci)]
    holds = None if reading.problem else _holds(line, gpus)
    if holds is not None:
        return line if holds else None
    return replace(
        line,
        verdict=Verdict.DEGRADED,
        summary=f"{line.summary} (before the agent first ran)",
        action=f"{_ACTION} Otherwise: {line.action}",
        remedy="",
        drains=False,
    )


def _holds(line: Finding, gpus: list[GpuReading]) -> bool | None:
    """None where the reading cannot tell."""
    if line.code in _LOST:
        return not any(gpu.values for gpu in gpus)
    if not gpus:
        return None
    is_of_links = (line.scope, line.verdict) == (Scope.FABRIC, Verdict.FATAL)
    if is_of_links or line.code == Code.LINK_DISCOVERY_FAILED:
        states = [state for gpu in gpus for state in _states(gpu, line.links)]
        return True if 0 in states else None if MISSING in states else False
    # A request that the GPU still makes is a finding of the reading's own, which ends with it.
    if line.scope is Scope.RECOVERY and all("recovery_action" in gpu.values for gpu in gpus):
        return False
    return None


def _states(gpu: GpuReading, links: tuple[int, ...]) -> list[int]:
    """Of those links if the GPU lists them, and otherwise of all."""
    states = [] if gpu.is_mig else list(gpu.links.get("state", ()))
    if links and max(links) < len(states):
        return [states[link] for link in links]
    return states if states and gpu.are_links_counted else [*states, MISSING]
