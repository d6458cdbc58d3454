"""The finding for a GPU or a NIC whose PCIe link has trained below what it can do."""

from collections.abc import Iterator

from nvl.agent.findings import Finding, Verdict
from nvl.common.codes import Code


def pcie_findings(
    name: str, pci: str, lanes: tuple[float, float], speeds: tuple[float, float], unit: str
) -> Iterator[Finding]:
    """At most one. Each pair is what the link has and the most that it can have; 0 is unknown."""
    shortfalls = [
        f"{form.format(now)} where it can have {form.format(most)}"
        for form, (now, most) in (("{:g} lanes", lanes), (unit, speeds))
        if 0 < now < most
    ]
    if shortfalls:
        yield Finding(
            Code.PCIE_LINK_SLOW.value,
            Verdict.DEGRADED,
            f"{name} has a slow PCIe link",
            pci,
            f"the link has {', and '.join(shortfalls)}",
            "Reboot the node, which trains the link again. If this repeats, reseat the part.",
        )
