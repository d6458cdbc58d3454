"""What faults do to a tray's GPUs, and what the driver then writes to the kernel log."""

from nvl.agent.findings import Verdict
from nvl.agent.kernel import xid
from nvl.common.nvl72 import GPU_ADDRESSES
from nvl.sim.hardware import Fault, GpuState, Hardware

# Why a link went down, as its Xid 149 tells it.
_POOR_SIGNAL, _PEER_FAILED = 4, 37
_RECOVERIES = 8
_ACTION_NAMES = (
    "None",
    "GPU Reset Required",
    "Node Reboot Required",
    "Drain P2P",
    "Drain and Reset",
    "Recover IMEX Domain",
)


def xid_line(gpu: int, code: int, text: str) -> str:
    return f"NVRM: Xid (PCI:{GPU_ADDRESSES[gpu]}): {code}, {text}"


def apply_to_gpus(hardware: Hardware, fault: Fault) -> list[str]:
    """Returns the kernel's lines."""
    gpu, lines = hardware.gpus[fault.gpu], []
    for index, other in enumerate(hardware.gpus) if fault.clear else ():
        if xid.recovery_action(other.recovery_action).verdict is Verdict.DEGRADED:
            lines += _asks_for(hardware, index, 0)
    if fault.gpu_lost:
        gpu.is_lost = True
        lines.append(xid_line(fault.gpu, 79, "GPU has fallen off the bus."))
        lines.append(f"NVRM: GPU {GPU_ADDRESSES[fault.gpu]}.0: GPU has fallen off the bus.")
    if fault.link_down is not None:
        gpu.down_links.add(fault.link_down)
        lines += _link_falls(hardware, fault.gpu, fault.link_down, _POOR_SIGNAL)
    if (link := fault.link_degrading) is not None:
        gpu.recoveries[link] = gpu.recoveries.get(link, 0) + _RECOVERIES
    if fault.recovery_action is not None:
        lines += _asks_for(hardware, fault.gpu, fault.recovery_action)
    gpu.has_access_timeout |= fault.access_timeout
    if fault.nvml_fails:
        gpu.nvml_troubles.add(fault.nvml_fails)
    if fault.gpu_reset and not gpu.is_lost:
        hardware.gpus[fault.gpu] = GpuState(reset_at=hardware.busy_seconds)
        hardware.worst = min(hardware.worst, Verdict.APP_FAULT)
    return lines


def apply_to_rack(hardware: Hardware, fault: Fault) -> list[str]:
    """For each tray of a rack in which the fault names any node."""
    if fault.clear:
        hardware.dead_chips, hardware.switch_trouble = set(), None
    hardware.switch_trouble = fault.switch_trouble or hardware.switch_trouble
    if (chip := fault.switch_chip) is None:
        return []
    hardware.dead_chips.add(chip)
    if not hardware.is_on or hardware.is_link_training:
        return []
    gpus = [index for index, gpu in enumerate(hardware.gpus) if not gpu.is_lost]
    return [line for gpu in gpus for line in _link_falls(hardware, gpu, chip, _PEER_FAILED)]


def _asks_for(hardware: Hardware, gpu: int, action: int) -> list[str]:
    before, hardware.gpus[gpu].recovery_action = hardware.gpus[gpu].recovery_action, action
    old, new = (f"{number:#x} ({_ACTION_NAMES[number]})" for number in (before, action))
    text = f"GPU recovery action changed from {old} to {new}"
    return [xid_line(gpu, 154, text)] if action != before else []


def _link_falls(hardware: Hardware, gpu: int, link: int, reason: int) -> list[str]:
    hardware.gpus[gpu].needs_reset = True
    words = f"0x{reason << 20 | 0x11:08x}" + " 0x00000000" * 5
    return [
        xid_line(gpu, 149, f"NETIR_LINK_EVT  Fatal   XC0 i0 Link {link:02} ({words})"),
        xid_line(
            gpu, 154, "GPU recovery action changed from 0x0 (None) to 0x1 (GPU Reset Required)"
        ),
    ]
