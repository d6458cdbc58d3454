"""NVML recordings, and the environment in which the agent's programs read them."""

import json
import os
from pathlib import Path

from nvl.common.files import replace_file

DATA = Path(__file__).parents[1] / "data"
CLUSTER_UUID = "01020304-0506-0708-090a-0b0c0d0e0f10"


def recording(name):
    return json.loads((DATA / f"{name}.json").read_text())


def set_fields(recorded, values, kind=3):
    for field in recorded["fields"].values():
        if field["id"] in values:
            field.update({"return": 0, "type": kind, "value": values[field["id"]]})
    return recorded


def gb200():
    """Made up: the H200's answers, with a GB200 tray's four GPUs, fabric and NVLink 5 fields."""
    recorded = recording("h200")
    calls = recorded["calls"]
    calls["nvmlDeviceGetCount"]["value"] = 4
    calls["nvmlDeviceGetGpuFabricInfoV(v3)"]["value"].update(
        clusterUuid=list(range(1, 17)), cliqueId=2, state=3, healthMask=0xAA, healthSummary=1
    )
    calls["nvmlDeviceGetPlatformInfo(v2)"]["value"].update(
        ibGuid="\xff\xfe\x80",
        chassisSerialNumber="1820000000001",
        slotNumber="\x0e",
        trayIndex="\4",
    )
    errors = dict.fromkeys((208, 211, 212, 213, 214, 219, 221), 0)
    set_fields(recorded, {202: 5000, 204: 6000, 220: 4095, 222: 4095, **errors})
    return set_fields(recorded, {91: 18, 165: 1}, kind=1)


def play(recorded, folder):
    """Returns the variables that make a program see it. Playing another takes effect at once."""
    replace_file(folder / "recording.json", json.dumps(recorded).encode())
    driver = Path(__file__).with_name("driver")
    path = os.pathsep.join(filter(None, [str(driver), os.environ.get("PYTHONPATH")]))
    return {"PYTHONPATH": path, "NVML_RECORDING": str(folder / "recording.json")}
