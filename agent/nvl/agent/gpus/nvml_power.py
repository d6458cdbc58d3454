"""Reading and setting power limits: the only calls with which the agent changes a GPU.

As a program, it reads the limits to set as JSON, and prints what they all are afterwards.
"""

import contextlib
import json
import os
import sys
from collections.abc import Mapping
from typing import Any

import pynvml

from nvl.agent.gpus.readings import Limit


def apply_limits(nvml: Any, watts: Mapping[str, float]) -> list[Limit]:
    """`watts` is by UUID, since indices shift. A GPU that does not answer is left out."""
    nvml.nvmlInit()
    limits = []
    for index in range(nvml.nvmlDeviceGetCount()):
        with contextlib.suppress(pynvml.NVMLError):
            handle = nvml.nvmlDeviceGetHandleByIndex(index)
            uuid = nvml.nvmlDeviceGetUUID(handle)
            _, most = nvml.nvmlDeviceGetPowerManagementLimitConstraints(handle)
            if uuid in watts:
                # A refusal shows in the reading that follows.
                with contextlib.suppress(pynvml.NVMLError):
                    wanted = min(most, round(watts[uuid] * 1000))
                    nvml.nvmlDeviceSetPowerManagementLimit(handle, wanted)
            now = nvml.nvmlDeviceGetPowerManagementLimit(handle)
            limits.append(Limit(index, uuid, now / 1000, most / 1000))
    return limits


def main() -> None:
    with os.fdopen(os.dup(1), "w") as answers:
        # Whatever the driver prints must not land in the answer.
        os.dup2(2, 1)
        json.dump(apply_limits(pynvml, json.load(sys.stdin)), answers)


if __name__ == "__main__":
    main()
