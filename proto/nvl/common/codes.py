"""The codes of findings: what the agent reports, and a site may overrule."""

import difflib
import re
from enum import StrEnum


class Code(StrEnum):
    """All but `xid_N` and `sxid_N`. docs/health.md explains each."""

    FALLEN_OFF_BUS = "fallen_off_bus"
    GPU_LOST = "gpu_lost"
    GPU_MISSING = "gpu_missing"
    GPU_UNREADABLE = "gpu_unreadable"
    RESET_REQUIRED = "reset_required"
    RECOVERY_ACTION = "recovery_action"
    ECC_UNCORRECTED = "ecc_uncorrected"
    REMAP_FAILED = "remap_failed"
    REMAP_PENDING = "remap_pending"
    REPAIR_PENDING = "repair_pending"
    SRAM_THRESHOLD = "sram_threshold"
    REPEATED_EXCEPTION = "repeated_exception"
    RECOVERY_UNREADABLE = "recovery_unreadable"
    HARDWARE_SLOWDOWN = "hardware_slowdown"
    POWER_BRAKE = "power_brake"
    DRIVER_HUNG = "driver_hung"
    DRIVER_MISMATCH = "driver_mismatch"
    DRIVER_UNUSABLE = "driver_unusable"
    LINK_DOWN = "link_down"
    LINKS_MISSING = "links_missing"
    LINKS_UNREADABLE = "links_unreadable"
    LINK_DISCOVERY_FAILED = "link_discovery_failed"
    LINK_RECOVERY_FAILED = "link_recovery_failed"
    LINK_DEGRADING = "link_degrading"
    FABRIC_NOT_JOINED = "fabric_not_joined"
    FABRIC_UNHEALTHY = "fabric_unhealthy"
    FABRIC_LIMITED = "fabric_limited"
    NIC_FIRMWARE = "nic_firmware"
    NIC_OVERHEATED = "nic_overheated"
    PCIE_CORRECTED = "pcie_corrected"
    PCIE_UNCORRECTED = "pcie_uncorrected"
    PCIE_UNRECOVERED = "pcie_unrecovered"
    HOST_CORRECTED = "host_corrected"
    HOST_UNCORRECTED = "host_uncorrected"
    MEMORY_UNCORRECTED = "memory_uncorrected"
    MEMORY_ERRORS = "memory_errors"
    PCIE_LINK_SLOW = "pcie_link_slow"
    DISK_FULL = "disk_full"
    DISK_READ_ONLY = "disk_read_only"
    MOUNT_MISSING = "mount_missing"
    MOUNT_DEAD = "mount_dead"
    SITE_CHECK = "site_check"


#: Not a fault, and so not to be overruled: the news that a GPU has been reset.
GPU_RESET = "gpu_reset"

#: `site_CODE` stands for a code that is given to `nvlctl node report`.
_SITES = re.compile(r"site_[a-z0-9_.]{1,63}")
_NUMBERED = re.compile(r"(s?xid)[ _-]?([0-9]{1,6})")


def canonical_code(text: str) -> str:
    """Raises ValueError for what is no code."""
    code = text.strip().lower()
    if found := _NUMBERED.fullmatch(code):
        return f"{found[1]}_{int(found[2])}"
    code = re.sub("[ -]", "_", code)
    if code in list(Code) or _SITES.fullmatch(code):
        return code
    close = difflib.get_close_matches(code[:100], list(Code), n=1)
    examples = "write it like xid_109 or link_down, or site_CODE for one of your own reports"
    hint = f"did you mean {close[0]}?" if close else examples
    raise ValueError(f"{text[:80]!r} is not the code of a finding; {hint}")
