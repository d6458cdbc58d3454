"""The faults that one reading of one GPU shows. health.py decides which count, and when."""

from collections.abc import Collection, Iterator, Sequence

from nvl.agent.findings import Finding, Scope, Verdict
from nvl.agent.gpus.readings import (
    MISSING,
    RECOVERY_CALL,
    Fabric,
    FabricState,
    GpuReading,
    NvmlCode,
)
from nvl.agent.kernel.xid import recovery_action
from nvl.agent.pcie import pcie_findings
from nvl.common.codes import Code

# Clock event bits. The software power cap, 0x4, is how every healthy GPU runs under load.
_HARDWARE_SLOWDOWN, _HARDWARE_THERMAL, _POWER_BRAKE = 0x8, 0x40, 0x80

# The fields of the health mask, by their lowest bit. In each, 1 is true and 2 is false, so 0xAA
# is healthy.
_LIMITS = {0: "its bandwidth is degraded", 2: "its routes are being recovered"}
_ROUTE_UNHEALTHY, _ACCESS_TIMEOUT, _CONFIGURATION, _PARTITION, _FABRIC_MANAGER = 4, 6, 8, 12, 14
_NO_PARTITION = 4
_MISCONFIGURED = {
    2: "system GUID",
    3: "chassis serial",
    5: "number of links",
    6: "GPU firmware",
    7: "location",
    8: "GPU state",
}
_UNHEALTHY, _LIMITED_CAPACITY = 2, 3

_CHECK_FABRIC = "Check the fabric manager and this tray's seating, then reboot the node."


def finding(
    gpu: GpuReading,
    code: Code,
    verdict: Verdict,
    what: str,
    evidence: str,
    action: str,
    *,
    remedy: str = "",
    links: Sequence[int] | None = None,
    drains: bool = False,
) -> Finding:
    """If `links` is given, even empty, the cause may lie in the NVLink fabric."""
    scope = Scope.LOCAL if links is None else Scope.FABRIC
    summary, pci = f"GPU {gpu.identity.index} {what}", gpu.identity.pci
    return Finding(
        code.value,
        verdict,
        summary,
        pci,
        evidence,
        action,
        scope,
        (*(links or ()),),
        remedy,
        drains,
    )


def faults(gpu: GpuReading) -> Iterator[Finding]:
    """What the driver states outright, and so counts at once, even while the node boots."""
    if NvmlCode.GPU_IS_LOST in gpu.errors.values():
        evidence, action = "NVML answers GPU_IS_LOST", "Reboot the node."
        yield finding(
            gpu, Code.GPU_LOST, Verdict.FATAL, "is lost", evidence, action, remedy="reboot"
        )
    if NvmlCode.RESET_REQUIRED in gpu.errors.values():
        yield _request(gpu, Code.RESET_REQUIRED, 1, "NVML answers RESET_REQUIRED")
    elif number := gpu.values.get("recovery_action"):
        yield _request(gpu, Code.RECOVERY_ACTION, number, f"NVML's recovery action is {number}")
    if gpu.values.get("remap_failed"):
        what, evidence = "failed to remap a memory row", "NVML's remap failure is set"
        yield finding(gpu, Code.REMAP_FAILED, Verdict.FATAL, what, evidence, "Replace the GPU.")
    elif gpu.values.get("remap_pending"):
        what, evidence = "has a memory row to remap", "NVML's remap pending is set"
        action = "Reset the GPU when it is next idle."
        yield finding(gpu, Code.REMAP_PENDING, Verdict.DEGRADED, what, evidence, action)
    if gpu.is_repair_pending:
        what, evidence = "has a part to repair", "NVML's channel or TPC repair is pending"
        action = "Reset the GPU when it is next idle."
        yield finding(gpu, Code.REPAIR_PENDING, Verdict.DEGRADED, what, evidence, action)
    if gpu.is_past_sram_threshold:
        what, evidence = "has had too many SRAM errors", "NVML's SRAM error threshold is exceeded"
        action = "Replace the GPU."
        yield finding(gpu, Code.SRAM_THRESHOLD, Verdict.FATAL, what, evidence, action, drains=True)
    if (fabric := gpu.fabric) and _field(fabric, _ACCESS_TIMEOUT) == 1:
        what, evidence = (
            "is recovering from an access timeout in the NVLink fabric",
            _health(fabric),
        )
        action = "If this lasts, check the switch trays, and reset the GPU once it is idle."
        yield finding(
            gpu,
            Code.FABRIC_LIMITED,
            Verdict.DEGRADED,
            what,
            evidence,
            action,
            links=(),
            drains=True,
        )


def slow_pcie(gpu: GpuReading) -> Iterator[Finding]:
    link, name = gpu.pcie, f"GPU {gpu.identity.index}"
    lanes, generations = (link.lanes, link.most_lanes), (link.generation, link.most_generation)
    yield from pcie_findings(name, gpu.identity.pci, lanes, generations, "generation {:g}")


def _request(gpu: GpuReading, code: Code, number: int, evidence: str) -> Finding:
    asked, identity = recovery_action(number), gpu.identity
    summary = f"GPU {identity.index} asks for {asked.meaning}"
    return asked.finding(code.value, summary, identity.pci, evidence)


def are_links_unreadable(gpu: GpuReading) -> bool:
    """One link whose state is merely unsupported does not count."""
    states = gpu.links.get("state", ())
    is_incomplete = MISSING in states or not gpu.are_links_counted
    return states.count(MISSING) == len(states) or (is_incomplete and bool(gpu.errors))


def unreadable_parts(gpu: GpuReading, *, needs_links: bool) -> Iterator[Finding]:
    """A part that cannot be read makes the GPU degraded: it is neither healthy nor failed."""
    action = "Check the GPU with `nvidia-smi -q` and `nvidia-smi nvlink -s`. A reboot may help."
    if RECOVERY_CALL in gpu.errors:
        what = "does not say whether it needs a reset"
        evidence = f"NVML answers code {gpu.errors[RECOVERY_CALL]} for its recovery action"
        yield finding(gpu, Code.RECOVERY_UNREADABLE, Verdict.DEGRADED, what, evidence, action)
    if needs_links and are_links_unreadable(gpu) and not (gpu.is_mig or is_joining(gpu)):
        what, evidence = "has NVLinks that cannot be read", "NVML gives no state for them"
        yield finding(gpu, Code.LINKS_UNREADABLE, Verdict.DEGRADED, what, evidence, action)


def limitations(gpu: GpuReading) -> Iterator[Finding]:
    """What slows it down. These come and go, and count only if they last."""
    events = gpu.values.get("clock_events", 0)
    if events & _POWER_BRAKE:
        what, action = "is slowed by its power brake", "Check the rack's power shelves."
        evidence = "NVML's clock events include the hardware power brake"
        yield finding(gpu, Code.POWER_BRAKE, Verdict.DEGRADED, what, evidence, action)
    elif events & (_HARDWARE_SLOWDOWN | _HARDWARE_THERMAL):
        kind = "thermal slowdown" if events & _HARDWARE_THERMAL else "slowdown"
        what, action = f"is in hardware {kind}", "Check its cooling and its power supply."
        evidence = f"NVML's clock events include hardware {kind}"
        yield finding(gpu, Code.HARDWARE_SLOWDOWN, Verdict.DEGRADED, what, evidence, action)
    if (fabric := gpu.fabric) and (limits := _fabric_limits(fabric)):
        what, action = f"is limited in the NVLink fabric: {limits[0]}", "Check the switch trays."
        evidence = _health(fabric)
        yield finding(gpu, Code.FABRIC_LIMITED, Verdict.DEGRADED, what, evidence, action, links=())


def _fabric_limits(fabric: Fabric) -> list[str]:
    limits = [text for shift, text in _LIMITS.items() if _field(fabric, shift) == 1]
    if _field(fabric, _FABRIC_MANAGER) == 2:
        limits.append("it has lost the fabric manager")
    if fabric.health_summary == _LIMITED_CAPACITY:
        limits.append("its capacity is reduced")
    return limits


def is_joining(gpu: GpuReading) -> bool:
    joining = (FabricState.NOT_STARTED, FabricState.IN_PROGRESS)
    return gpu.fabric is not None and gpu.fabric.state in joining


def is_on_fabric(gpu: GpuReading) -> bool:
    """Its links end at switches, and so should all be up."""
    return gpu.fabric is not None and gpu.fabric.state != FabricState.UNSUPPORTED


def lacks_partition(gpu: GpuReading) -> bool:
    """It is in no NVLink partition, which is an administrator's choice and not a fault."""
    fabric = gpu.fabric
    return fabric is not None and (
        _field(fabric, _PARTITION) == 2 or _field(fabric, _CONFIGURATION, 0xF) == _NO_PARTITION
    )


def fabric_faults(gpu: GpuReading) -> Iterator[Finding]:
    fabric = gpu.fabric
    if fabric is None or not is_on_fabric(gpu) or lacks_partition(gpu):
        return
    code, wrong = Code.FABRIC_UNHEALTHY, _field(fabric, _CONFIGURATION, 0xF)
    if is_joining(gpu):
        code, what = Code.FABRIC_NOT_JOINED, "has not joined the NVLink fabric"
    elif fabric.status:
        code = Code.FABRIC_NOT_JOINED
        what = f"could not join the NVLink fabric (status {fabric.status})"
    elif _field(fabric, _ROUTE_UNHEALTHY) == 1:
        what = "has unhealthy routes in the NVLink fabric"
    elif wrong > 1:
        what = (
            f"is misconfigured in the NVLink fabric: {_MISCONFIGURED.get(wrong, f'code {wrong}')}"
        )
    elif fabric.health_summary == _UNHEALTHY and not (
        _fabric_limits(fabric) or _field(fabric, _ACCESS_TIMEOUT) == 1
    ):
        what = "is unhealthy in the NVLink fabric"
    else:
        return
    evidence = _health(fabric)
    yield finding(
        gpu, code, Verdict.FATAL, what, evidence, _CHECK_FABRIC, remedy="reboot", links=()
    )


def link_faults(
    gpu: GpuReading, should_have: int, may_be_down: Collection[int]
) -> Iterator[Finding]:
    """A state that cannot be read is no evidence, and a link that sleeps works."""
    if gpu.is_mig:
        return
    action = "Reset the GPU. If this repeats, reseat the tray and check the cable cartridge."
    # Off an NVLink fabric, a card that has lost its bridge says that it does not support NVLink.
    is_counted = gpu.are_links_counted or not (is_on_fabric(gpu) or gpu.errors)
    if (count := gpu.identity.link_count) < should_have and is_counted:
        what, evidence = "lacks NVLinks", f"NVML shows {count} links, not {should_have}"
        yield finding(
            gpu, Code.LINKS_MISSING, Verdict.FATAL, what, evidence, action, remedy="reset"
        )
    states = gpu.links.get("state", ())
    if 0 not in states:
        return
    if down := [
        link for link, state in enumerate(states) if state == 0 and link not in may_be_down
    ]:
        which = f"NVLink {', '.join(map(str, down))}" if len(down) <= 4 else f"{len(down)} NVLinks"
        what, evidence = f"has {which} down", f"NVML shows {len(down)} of {count} links inactive"
        yield finding(
            gpu, Code.LINK_DOWN, Verdict.FATAL, what, evidence, action, remedy="reset", links=down
        )


def _field(fabric: Fabric, shift: int, mask: int = 0x3) -> int:
    return (fabric.health_mask or 0) >> shift & mask


def _health(fabric: Fabric) -> str:
    mask = "" if fabric.health_mask is None else f", health mask {fabric.health_mask:#x}"
    summary = "" if fabric.health_summary is None else f", summary {fabric.health_summary}"
    return f"NVML's fabric state is {fabric.state}, status {fabric.status}{mask}{summary}"
