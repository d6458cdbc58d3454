"""Replaying a capture through the agent's own readers. It reads nothing of this machine."""

import dataclasses
import time
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from nvl.agent import probe
from nvl.agent.capture import file
from nvl.agent.capture.host_calls import ReplayedSysfs, ReplayedSystem
from nvl.agent.capture.model import Capture, Nvml
from nvl.agent.capture.nvml_calls import ReplayedNvml
from nvl.agent.config import HostConfig
from nvl.agent.gpus.nvml import NvmlReader
from nvl.agent.gpus.readings import GpuIdentity, NvmlReading
from nvl.agent.survey import KernelLines, Sources, survey

_IDENTITY, _VALUES = TypeAdapter(GpuIdentity), TypeAdapter(dict[str, int])


async def replay(capture: Capture) -> dict[str, Any]:
    """What `nvl-agent probe -o json` shows. A reader's own error passes through."""
    sources = Sources(
        _read_nvml(capture.nvml),
        KernelLines(capture.kernel_log.lines, capture.kernel_log.problem),
        ReplayedSysfs(capture.sysfs),
        ReplayedSystem(capture.system),
    )
    config = HostConfig(mounts=tuple(capture.mounts), timeout_seconds=capture.timeout_seconds)
    return probe.describe(await survey(sources, config))


async def replay_file(path: Path) -> dict[str, Any]:
    capture = file.load(path)
    try:
        return await replay(capture)
    except ValidationError as error:
        raise file.damaged(path, file.first_cause(error)) from error
    # The model cannot know the type of each NVML call's answer. Only its reader does.
    except Exception as error:
        cause = f"the readers cannot use its answers ({type(error).__name__}: {error})"
        raise file.damaged(path, cause) from error


def _read_nvml(nvml: Nvml) -> NvmlReading:
    if nvml.problem:
        return NvmlReading(time.monotonic(), problem=nvml.problem, problem_code=nvml.problem_code)
    reading = NvmlReader(ReplayedNvml(nvml.calls)).read()
    # The reader passes these on without looking at them.
    for gpu in reading.gpus:
        _IDENTITY.validate_python(dataclasses.asdict(gpu.identity))
        _VALUES.validate_python(gpu.values, strict=True)
    return reading
