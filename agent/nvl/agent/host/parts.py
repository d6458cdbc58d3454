"""Judging the host's memory and its NICs' PCIe links, from what /sys says of them."""

import re
from collections import deque

from nvl.agent.findings import Finding, Verdict
from nvl.agent.nics.rdma import CLASS
from nvl.agent.nics.sysfs import Sysfs, read_line
from nvl.agent.pcie import pcie_findings
from nvl.common.codes import Code

#: The files in /sys that name the host.
SERIAL_FILE, UUID_FILE = "class/dmi/id/product_serial", "class/dmi/id/product_uuid"
_EDAC = "devices/system/edac/mc"
_HOUR, _DAY = 3600, 86400
_NUMBER = re.compile(r"[0-9]{1,20}(\.[0-9]+)?")
_PCI = re.compile(r"([0-9a-f]{4,}:[0-9a-f]{2}:[0-9a-f]{2})\.[0-7]$")


class Memory:
    """The counts of the kernel's memory controllers, which begin at boot."""

    def __init__(self, most_corrected_per_day: int) -> None:
        self._most = most_corrected_per_day
        #: The count of corrected errors at each hour of the last day, with its time.
        self._marks: deque[tuple[float, float]] = deque()

    def check(self, sysfs: Sysfs, now: float) -> list[Finding]:
        folders = [f"{_EDAC}/{name}" for name in sysfs.names(_EDAC) if re.fullmatch(r"mc\d+", name)]
        corrected, uncorrected = (
            sum(_number(sysfs, f"{folder}/{name}") for folder in folders)
            for name in ("ce_count", "ue_count")
        )
        marks = self._marks
        if not marks and folders and (age := _number(sysfs, f"{folders[0]}/seconds_since_reset")):
            marks.append((now - age, 0))
        while marks and marks[0][0] < now - _DAY:
            marks.popleft()
        if not marks or now - marks[-1][0] >= _HOUR:
            marks.append((now, corrected))
        if uncorrected:
            evidence = "it has had uncorrectable errors since the node booted"
        elif corrected - marks[0][1] >= self._most:
            evidence = f"it has had {self._most:,} or more corrected errors in a day"
        else:
            return []
        action = f"Find the module in /sys/{_EDAC}, and have it replaced."
        summary = "the host's memory has errors"
        return [Finding(Code.MEMORY_ERRORS.value, Verdict.DEGRADED, summary, "", evidence, action)]


def check_nic(sysfs: Sysfs, device: str) -> list[Finding]:
    """A link can do no more than the slower of its two ends."""
    folder = f"{CLASS}/{device}/device"

    def now_and_most(what: str) -> tuple[float, float]:
        own, slot = (_number(sysfs, f"{end}/max_link_{what}") for end in (folder, f"{folder}/.."))
        return _number(sysfs, f"{folder}/current_link_{what}"), min(own, slot or own)

    pci = found[1] if (found := _PCI.search(sysfs.real_path(folder))) else ""
    return [*pcie_findings(device, pci, now_and_most("width"), now_and_most("speed"), "{:g} GT/s")]


def _number(sysfs: Sysfs, path: str) -> float:
    """0 if the file does not start with one."""
    found = _NUMBER.match(read_line(sysfs, path))
    return float(found[0]) if found else 0
