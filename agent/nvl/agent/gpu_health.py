"""What an NVML reading means: the node's place in the fabric, its faults, and its readiness."""

from collections.abc import Iterator
from dataclasses import dataclass

from nvl.agent.findings import Finding, Verdict
from nvl.agent.readings import FabricState, GpuReading, NvmlCode, NvmlReading
from nvl.agent.xid import recovery_action

_FABRIC_CALL = "nvmlDeviceGetGpuFabricInfoV"


@dataclass(frozen=True)
class GpuHealth:
    conditions: tuple[Finding, ...] = ()
    not_ready: str = ""
    domain: str = ""
    standalone: bool = False


def judge(reading: NvmlReading, expected_gpus: int | None) -> GpuHealth:
    if expected_gpus == 0 and not reading.gpus:
        return GpuHealth(standalone=True)
    if reading.problem:
        return GpuHealth(not_ready=reading.problem)
    conditions = tuple(finding for gpu in reading.gpus for finding in _faults(gpu))
    # The GPUs that still answer speak for the node's place.
    answering = [gpu for gpu in reading.gpus if gpu.values]
    domains = {_domain(gpu) for gpu in answering}
    agreed = domains.pop() if len(domains) == 1 else None
    not_ready = _not_ready(reading, expected_gpus)
    if agreed is None and not not_ready:
        not_ready = "its GPUs are not all in one NVLink domain"
    return GpuHealth(conditions, not_ready, domain=agreed or "", standalone=agreed == "")


def _domain(gpu: GpuReading) -> str | None:
    """Empty for no multi-node fabric, and None while that cannot be told."""
    fabric = gpu.fabric
    if fabric is None:
        return None if _FABRIC_CALL in gpu.errors else ""
    if fabric.state == FabricState.UNSUPPORTED:
        return ""
    if fabric.state != FabricState.COMPLETED or fabric.status:
        return None
    return f"{fabric.cluster_uuid}.{fabric.clique}" if fabric.cluster_uuid else ""


def _not_ready(reading: NvmlReading, expected_gpus: int | None) -> str:
    if len(reading.gpus) < (expected_gpus or 1):
        return f"NVML shows {len(reading.gpus)} GPUs, and {expected_gpus or 'some'} are expected"
    for gpu in reading.gpus:
        index, fabric = gpu.identity.index, gpu.fabric
        if not gpu.values:
            codes = ", ".join(map(str, sorted(set(gpu.errors.values()))))
            return f"GPU {index} does not answer NVML (code {codes or 'none'})"
        if fabric and fabric.state in (FabricState.NOT_STARTED, FabricState.IN_PROGRESS):
            return f"GPU {index} has not joined the NVLink fabric yet"
        if fabric and fabric.state == FabricState.COMPLETED and fabric.status:
            return f"GPU {index} could not join the NVLink fabric (status {fabric.status})"
    return ""


def _faults(gpu: GpuReading) -> Iterator[Finding]:
    name, pci = f"GPU {gpu.identity.index}", gpu.identity.pci
    for code, kind, summary, action in (
        (NvmlCode.GPU_IS_LOST, "gpu_lost", "is lost", "Reboot the node."),
        (NvmlCode.RESET_REQUIRED, "reset_required", "needs a reset", "Reset the GPU."),
    ):
        if code in gpu.errors.values():
            evidence = f"NVML answers {code.name}"
            yield Finding(kind, Verdict.FATAL, f"{name} {summary}", pci, evidence, action)
    if number := gpu.values.get("recovery_action"):
        asked = recovery_action(number)
        summary, evidence = (
            f"{name} asks for {asked.meaning}",
            f"NVML's recovery action is {number}",
        )
        yield Finding("recovery_action", asked.verdict, summary, pci, evidence, asked.action)
    if gpu.values.get("remap_failed"):
        summary, evidence = f"{name} failed to remap a memory row", "NVML's remap failure is set"
        yield Finding("remap_failed", Verdict.FATAL, summary, pci, evidence, "Replace the GPU.")
