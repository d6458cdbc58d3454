"""Real `nvidia-smi -q -x` samples, turned into NVML's answers, from the reader to the rack."""

import ctypes
import struct
import uuid
import xml.etree.ElementTree as ElementTree
from types import SimpleNamespace

import pynvml
import pytest

from nvl.agent.gpus.health import judge
from nvl.agent.gpus.nvml import NvmlReader
from nvl.common.nvl72 import Place
from nvl.core.state.hardware import Gpu, Hardware
from nvl.sim.gpus import SimulatedNvml
from nvl.sim.hardware import Hardware as TrayHardware
from tests.support.fleet import Fleet

FLAGS = {"N/A": 0, "True": 1, "False": 2}
#: By tag, the field's lowest bit in the health mask, and its values.
MASK = {
    "bandwidth": (0, {"N/A": 0, "Degraded": 1, "Full": 2}),
    "route_recovery_in_progress": (2, FLAGS),
    "route_unhealthy": (4, FLAGS),
    "access_timeout_recovery": (6, FLAGS),
    "incorrect_configuration": (8, {"N/A": 0, "None": 1}),
    "partition_assigned": (12, FLAGS),
}


class SampledNvml(SimulatedNvml):
    """A sample says nothing of links, so those are the simulator's, all up."""

    def __init__(self, path):
        super().__init__(Place(1, 0), TrayHardware.running())
        self.gpus = ElementTree.parse(path).findall("gpu")

    def nvmlDeviceGetCount(self):
        return len(self.gpus)

    def nvmlDeviceGetName(self, gpu):
        return self.gpus[gpu].findtext("product_name")

    def nvmlDeviceGetUUID(self, gpu):
        return self.gpus[gpu].findtext("uuid")

    def nvmlDeviceGetSerial(self, gpu):
        return self.gpus[gpu].findtext("serial")

    def nvmlDeviceGetPciInfo(self, gpu):
        domain, bus, device = (int(part, 16) for part in self.gpus[gpu].get("id")[:-2].split(":"))
        return SimpleNamespace(domain=domain, bus=bus, device=device)

    def nvmlDeviceGetPlatformInfo(self, gpu, info):
        tags = ("chassis_serial_number", "slot_number", "tray_index")
        serial, *place = (self.gpus[gpu].findtext(f"platformInfo/{tag}") for tag in tags)
        if serial == "N/A":
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        data = struct.pack("16sBB", serial.encode(), *(int(n) if n.isdigit() else 0 for n in place))
        offset = pynvml.c_nvmlPlatformInfo_v2_t.chassisSerialNumber.offset
        ctypes.memmove(ctypes.addressof(info._obj) + offset, data, len(data))
        return 0

    def nvmlDeviceGetGpuFabricInfoV(self, gpu, info):
        text, fabric = self.gpus[gpu].find("fabric").findtext, info._obj
        fabric.state, fabric.status = (
            {"Completed": 3}[text("state")],
            {"Success": 0}[text("status")],
        )
        fabric.cliqueId = int(text("cliqueId"))
        fabric.healthSummary = {"N/A": 0, "Healthy": 1}[text("health/summary")]
        fabric.healthMask = sum(
            values[text(f"health/{tag}", "N/A")] << shift for tag, (shift, values) in MASK.items()
        )
        ctypes.memmove(fabric.clusterUuid, uuid.UUID(text("clusterUuid")).bytes, 16)
        return 0


@pytest.mark.parametrize(
    ("model", "clique", "tray"),
    [("gb200", 2, 4), ("gb300", 32766, 15), ("b200", None, None), ("h100", None, None)],
)
def test_a_real_sample_has_no_fault_and_the_right_rack(corpus, model, clique, tray):
    reading = NvmlReader(SampledNvml(corpus / f"nvml/nvidia-smi-qx-{model}.xml")).read()
    health, first = judge(reading, None), reading.gpus[0].identity
    assert (health.conditions, health.not_ready, first.tray) == ((), "", tray)

    fleet = Fleet([2])
    for node in fleet.nodes.values():
        node.hardware = Hardware(
            health.domain, health.standalone, first.chassis_serial, gpus=(Gpu(0),)
        )
    fleet.report(fleet.nodes)
    racks = {rack: len(nodes) for rack, nodes in fleet.cluster.rack_nodes.items()}
    if clique:
        assert racks == {f"00000001-0000-0000-0000-000000000001.{clique}": 2}
    else:
        assert racks == {"host:r1-n01": 1, "host:r1-n02": 1}
