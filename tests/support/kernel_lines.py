import json

from nvl.agent.kernel.xid import without_prefix

PREFIXES = [
    "",
    "4,812,9915,-;",
    "3,812,9915,-,caller=T4242;",
    "<4>[  99.1234] ",
    "[  99.123456][ T4242] ",
    "[Tue Mar  3 09:14:07 2026] ",
    "kern  :err   : 2026-03-03T09:14:07,123456+00:00 ",
    "Mar  3 09:14:07 r001-n01 kernel: ",
    "2026-03-03T09:14:07+0100 r001-n01.example kernel: [16450076.435595] ",
    "Tue 2026-03-03 09:14:07 UTC r001-n01 kernel: ",
]
LOST_AT_PROBE = (
    "NVRM: The NVIDIA GPU {}.0",
    "NVRM: (PCI ID: 10de:2941) installed in this system has",
    "NVRM: fallen off the bus and is not responding to commands.",
)
NIC = "mlx5_core 0016:01:00.1"
NIC_DEAD = f"{NIC}: poll_health:1087:(pid 0): device's health compromised - reached miss count"
RESET_REQUIRED = (
    "NVRM: GPU1 nvCheckOkFailedNoLog: Check failed: Reset required [NV_ERR_RESET_REQUIRED] "
    "(0x00000062) returned from status @ mem.c:179"
)
DISCOVERY = (
    "NVRM: knvlinkUpdatePostRxDetectLinkMask_IMPL: Failed to update Rx Detect Link mask!",
    "NVRM: knvlinkDiscoverPostRxDetLinks_GH100: Getting peer1's postRxDetLinkMask failed!",
)
_PORT = "pcieport 0018:00:00.0"
#: Lines without an Xid: each with its code, verdict and address, and whether it drains.
WITHOUT_XID = {
    NIC_DEAD: "nic_firmware fatal 0016:01:00",
    f"{NIC}: wait_func:1189:(pid 7): ACCESS_REG(0x805) timeout. Will cause a leak of a command "
    "resource": "nic_firmware fatal 0016:01:00",
    f"{NIC}: print_health_info:497:(pid 0): synd 0x8: unrecoverable hardware error": (
        "nic_firmware fatal 0016:01:00"
    ),
    f"{NIC}: Port module event[error]: module 0, Cable error, High Temperature": (
        "nic_overheated degraded 0016:01:00"
    ),
    RESET_REQUIRED: "reset_required fatal",
    DISCOVERY[0]: "link_discovery_failed fatal drains",
    f"{_PORT}: PCIe Bus Error: severity=Correctable, type=Physical Layer, (Receiver ID)": (
        "pcie_corrected ignore 0018:00:00"
    ),
    f"{_PORT}: AER: Multiple Corrected error received: 0018:01:00.0": (
        "pcie_corrected ignore 0018:00:00"
    ),
    f"{_PORT}: AER: PCIe Bus Error: severity=Uncorrected (Non-Fatal), type=Transaction Layer": (
        "pcie_uncorrected degraded 0018:00:00"
    ),
    f"{_PORT}: AER: Uncorrectable (Fatal) error message received from 0018:01:00.0": (
        "pcie_uncorrected degraded 0018:00:00"
    ),
    f"{_PORT}: DPC: containment event, status:0x1f01 source:0x0000": (
        "pcie_uncorrected degraded 0018:00:00"
    ),
    "nvidia 0018:01:00.0: AER: can't recover (no error_detected callback)": (
        "pcie_unrecovered fatal 0018:01:00 drains"
    ),
    "xhci_hcd 0007:03:00.0: AER: can't recover (no error_detected callback)": (
        "pcie_unrecovered degraded 0007:03:00"
    ),
    f"{_PORT}: AER: device recovery failed": "pcie_unrecovered degraded 0018:00:00",
    "EDAC MC0: 1 CE single-bit ECC on unknown memory (node:0 page:0x1f2)": "host_corrected ignore",
    "EDAC MC1: 1 UE multi-bit ECC on unknown memory (node:1 page:0x1f2)": (
        "memory_uncorrected fatal drains"
    ),
    "mce: Uncorrected hardware memory error in user-access at 3f1a2c000": (
        "memory_uncorrected fatal drains"
    ),
    "Memory failure: 0x3f1a2c: recovery action for dirty LRU page: Recovered": (
        "memory_uncorrected degraded"
    ),
    "mce: [Hardware Error]: Machine check events logged": "host_corrected ignore",
    "{3}[Hardware Error]: event severity: corrected": "host_corrected ignore",
    "{4}[Hardware Error]: event severity: recoverable": "host_uncorrected degraded",
    "{5}[Hardware Error]: event severity: fatal": "host_uncorrected fatal",
}
HARMLESS = [
    f"{NIC}: Port module event: module 1, Cable unplugged",
    f"{NIC} enP22p1s0f1np1: Link down",
    f"{NIC}: mlx5_pcie_event:301:(pid 9): Detected insufficient power on the PCIe slot (27W).",
    f"{NIC}: mlx5_cmd_out_err:838:(pid 9): ACCESS_REG(0x805) op_mod(0x1) failed",
    f"{_PORT}: AER: enabled with IRQ 41",
    f"{_PORT}: AER: device recovery successful",
    f"{_PORT}: DPC: error containment capabilities: Int Msg #0, RPExt+",
    "EDAC MC0: Giving out device to module ghes_edac.c controller ghes_edac: DEV ghes (INTERRUPT)",
    "{1}[Hardware Error]: event severity: info",
    "mce: CPU0: Thermal monitoring enabled (TM1)",
    "NVRM: nvAssertOkFailedNoLog: Assertion failed: Out of memory [NV_ERR_NO_MEMORY] (0x00000051)",
    f'audit: type=1400 name="/tmp/{NIC_DEAD}"',
]


def published_cases(corpus):
    """Each with its line as given, and then under every prefix."""
    for row in (corpus / "kernel-log/cases.jsonl").read_text().splitlines():
        case = json.loads(row)
        yield case
        yield from ({**case, "line": prefix + without_prefix(case["line"])} for prefix in PREFIXES)
