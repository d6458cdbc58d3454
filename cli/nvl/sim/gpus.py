"""A GB200 tray's four GPUs, behind the functions of pynvml that the agent calls."""

import ctypes
import functools
import struct
import uuid
from array import array
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import pynvml

from nvl.agent.gpus.nvml import (
    GPU_FIELDS,
    LINK_COUNT_FIELD,
    LINK_FIELDS,
    LINK_STATE_FIELD,
    NvmlReader,
)
from nvl.agent.gpus.nvml_power import apply_limits
from nvl.agent.gpus.readings import FabricState, Limit, NvmlCode, NvmlReading
from nvl.common.nvl72 import GPU_ADDRESSES, LINKS_PER_GPU, Place
from nvl.sim.hardware import Hardware
from nvl.sim.layout import HostTrouble, NvmlTrouble

_CLIQUE = 32766
_LINK_BYTES_PER_SECOND = 21e9
_UINT64 = 3
# A health mask and its summary.
_HEALTHY, _LIMITED = (0xAA, 1), (0xA9, 3)
# Turns the mask's field for an access timeout from false to true.
_ACCESS_TIMEOUT = 0xC0
_UNKNOWN_ERROR = 999
_TX, _RX = LINK_FIELDS["tx_bytes"][0], LINK_FIELDS["rx_bytes"][0]
# A mantissa of 15 and an exponent of 255: how NVLink 5 says that it has seen no errors.
_NO_BIT_ERRORS = 15 << 8 | 255

_GPU_VALUES = dict.fromkeys(GPU_FIELDS.values(), 0) | {LINK_COUNT_FIELD: LINKS_PER_GPU}
_LINK_VALUES = {
    numbers[0]: _NO_BIT_ERRORS if column.endswith("_packed") else 0
    for column, numbers in LINK_FIELDS.items()
    if numbers[0] > 200
} | {LINK_STATE_FIELD: 1}
_FAILING_FIELDS = {
    NvmlTrouble.MEMORY: {n for column, n in GPU_FIELDS.items() if column != "recovery_action"},
    NvmlTrouble.RECOVERY: {GPU_FIELDS["recovery_action"]},
    NvmlTrouble.LINKS: {LINK_COUNT_FIELD, LINK_STATE_FIELD},
    NvmlTrouble.COUNTERS: _LINK_VALUES.keys() - {LINK_STATE_FIELD},
    NvmlTrouble.ALL: _GPU_VALUES.keys() | _LINK_VALUES.keys(),
}


class SimulatedNvml:
    """A GPU's handle is its index."""

    def __init__(self, place: Place, hardware: Hardware) -> None:
        self._place = place
        self._hardware = hardware
        self._cluster_uuid = uuid.uuid5(uuid.NAMESPACE_OID, place.chassis_serial).bytes

    def nvmlInit(self) -> None:
        pass

    def nvmlSystemGetDriverVersion(self) -> str:
        is_old = HostTrouble.OLD_DRIVER in self._hardware.host_troubles
        return "580.95.05" if is_old else "580.173.02"

    def nvmlDeviceGetCount(self) -> int:
        return len(GPU_ADDRESSES)

    def nvmlDeviceGetHandleByIndex(self, index: int) -> int:
        return index

    def nvmlDeviceGetName(self, _gpu: int) -> str:
        return "NVIDIA GB200"

    def nvmlDeviceGetUUID(self, gpu: int) -> str:
        return f"GPU-{uuid.uuid5(uuid.NAMESPACE_OID, f'{self._place.name}/{gpu}')}"

    def nvmlDeviceGetSerial(self, gpu: int) -> str:
        return self._place.board_serial(gpu)

    def nvmlDeviceGetVbiosVersion(self, _gpu: int) -> str:
        return "97.00.B9.00.69"

    def nvmlDeviceGetMemoryInfo(self, gpu: int) -> SimpleNamespace:
        self._require_present(gpu)
        return SimpleNamespace(total=186 << 30, used=(160 + gpu) << 30)

    def nvmlDeviceGetCurrPcieLinkWidth(self, gpu: int) -> int:
        return 4 if gpu == 0 and HostTrouble.GPU_PCIE in self._hardware.host_troubles else 16

    def nvmlDeviceGetMaxPcieLinkWidth(self, _gpu: int) -> int:
        return 16

    def nvmlDeviceGetMaxPcieLinkGeneration(self, _gpu: int) -> int:
        return 5

    nvmlDeviceGetCurrPcieLinkGeneration = nvmlDeviceGetMaxPcieLinkGeneration

    def nvmlDeviceGetPciInfo(self, gpu: int) -> SimpleNamespace:
        domain, bus, device = (int(part, 16) for part in GPU_ADDRESSES[gpu].split(":"))
        return SimpleNamespace(domain=domain, bus=bus, device=device)

    def nvmlDeviceGetTemperature(self, gpu: int, _sensor: int) -> int:
        self._require_present(gpu)
        return (88 if self._hardware.is_hot else 52) + (gpu + self._place.tray) % 7

    def nvmlDeviceGetClockInfo(self, gpu: int, _clock: int) -> int:
        """At their power cap, healthy GPUs differ a little."""
        self._require_present(gpu)
        return round((1965 - 15 * ((gpu + self._place.tray) % 4)) * self._hardware.speed)

    def nvmlDeviceGetUtilizationRates(self, gpu: int) -> SimpleNamespace:
        self._require_present(gpu)
        return SimpleNamespace(gpu=0 if self._hardware.idle.rate else 97)

    def nvmlDeviceGetPowerUsage(self, gpu: int) -> int:
        self._require_present(gpu)
        return round((905_000 + 7000 * gpu) * self._hardware.speed)

    def nvmlDeviceGetPowerManagementLimit(self, gpu: int) -> int:
        self._require_present(gpu)
        return round(self._hardware.gpus[gpu].power_limit_watts * 1000)

    def nvmlDeviceGetPowerManagementLimitConstraints(self, gpu: int) -> list[int]:
        self._require_present(gpu)
        return [200_000, round(self._hardware.most_power_watts * 1000)]

    def nvmlDeviceSetPowerManagementLimit(self, gpu: int, milliwatts: int) -> None:
        least, most = self.nvmlDeviceGetPowerManagementLimitConstraints(gpu)
        if not least <= milliwatts <= most:
            raise pynvml.NVMLError(NvmlCode.INVALID_ARGUMENT.value)
        self._hardware.gpus[gpu].power_limit_watts = milliwatts / 1000

    def nvmlDeviceGetCurrentClocksEventReasons(self, gpu: int) -> int:
        """Healthy cards under full load sit at their software power cap."""
        self._require_present(gpu)
        if self._hardware.is_hot:
            return int(pynvml.nvmlClocksEventReasonSwThermalSlowdown)
        return int(pynvml.nvmlClocksEventReasonSwPowerCap)

    def nvmlDeviceGetNvLinkState(self, gpu: int, _link: int) -> int:
        """Asked only when the field values fail. As on Rubin, it is no help."""
        self._require_present(gpu)
        raise pynvml.NVMLError(NvmlCode.NOT_SUPPORTED.value)

    def nvmlDeviceGetRepairStatus(self, _gpu: int) -> list[int]:
        return [0, 0]

    def nvmlDeviceGetSramEccErrorStatus(self, _gpu: int, _status: Any) -> int:
        return 0

    def nvmlDeviceGetMigMode(self, _gpu: int) -> list[int]:
        return [0, 0]

    def nvmlDeviceGetComputeRunningProcesses(self, _gpu: int) -> list[SimpleNamespace]:
        """Jobs here are real processes, which cannot open a simulated GPU."""
        return []

    def nvmlDeviceGetPlatformInfo(self, _gpu: int, info: Any) -> int:
        place = self._place
        data = struct.pack("16sBB", place.chassis_serial.encode(), place.slot, place.tray)
        offset = pynvml.c_nvmlPlatformInfo_v2_t.chassisSerialNumber.offset
        ctypes.memmove(ctypes.addressof(info._obj) + offset, data, len(data))
        return 0

    def nvmlDeviceGetGpuFabricInfoV(self, gpu: int, info: Any) -> int:
        self._require_present(gpu)
        fabric = info._obj
        if self._hardware.is_link_training:
            fabric.state = FabricState.IN_PROGRESS
        else:
            fabric.state, fabric.cliqueId = FabricState.COMPLETED, _CLIQUE
            fabric.healthMask, fabric.healthSummary = (
                _LIMITED if self._hardware.links_down(gpu) else _HEALTHY
            )
            if self._hardware.gpus[gpu].has_access_timeout:
                fabric.healthMask ^= _ACCESS_TIMEOUT
            ctypes.memmove(fabric.clusterUuid, self._cluster_uuid, 16)
        return 0

    nvmlDeviceGetGpuFabricInfo = nvmlDeviceGetGpuFabricInfoV

    def nvmlDeviceGetFieldValues(self, gpu: int, request: Sequence[tuple[int, int]]) -> bytes:
        self._require_present(gpu)
        healthy, positions = _healthy_answer(tuple(request))
        words, hardware, own = healthy[:], self._hardware, self._hardware.gpus[gpu]
        if any(_FAILING_FIELDS[trouble] & positions.keys() for trouble in own.nvml_troubles):
            raise pynvml.NVMLError(_UNKNOWN_ERROR)
        traffic = int((hardware.busy_seconds - own.reset_at) * _LINK_BYTES_PER_SECOND)
        down = range(LINKS_PER_GPU) if hardware.is_link_training else hardware.links_down(gpu)
        for number in (_TX, _RX):
            for link, position in positions.get(number, {}).items():
                words[position] = 0 if link in down else traffic
        for number, values in (
            (LINK_STATE_FIELD, dict.fromkeys(down, 0)),
            (LINK_FIELDS["recoveries"][0], own.recoveries),
            (GPU_FIELDS["recovery_action"], {0: 1 if own.needs_reset else own.recovery_action}),
        ):
            for scope in values.keys() & positions.get(number, {}).keys():
                words[positions[number][scope]] = values[scope]
        return words.tobytes()

    def _require_present(self, gpu: int) -> None:
        if self._hardware.gpus[gpu].is_lost:
            raise pynvml.NVMLError(NvmlCode.GPU_IS_LOST.value)


@functools.cache
def _healthy_answer(
    request: tuple[tuple[int, int], ...],
) -> tuple["array[int]", dict[int, dict[int, int]]]:
    """An array of nvmlFieldValue_t, and the position of each value by its field and link."""
    words = array("Q")
    positions: dict[int, dict[int, int]] = {}
    for number, scope in request:
        value = _GPU_VALUES.get(number, _LINK_VALUES.get(number))
        outcome = NvmlCode.NOT_SUPPORTED << 32 if value is None else _UINT64
        words.extend((number | scope << 32, 0, 0, outcome, value or 0))
        positions.setdefault(number, {})[scope] = len(words) - 1
    return words, positions


class SimulatedGpus:
    """The agent's own NVML reader, in this process: simulated calls cannot hang."""

    def __init__(self, place: Place, hardware: Hardware) -> None:
        self._reader = NvmlReader(SimulatedNvml(place, hardware))

    async def read(self) -> NvmlReading:
        return self._reader.read()

    async def close(self) -> None:
        pass


class SimulatedPower:
    """A limit outlives the agent that set it, so each change is saved."""

    def __init__(self, place: Place, hardware: Hardware, save: Callable[[], None]) -> None:
        self._nvml, self._save = SimulatedNvml(place, hardware), save

    async def apply(self, watts: Mapping[str, float]) -> list[Limit]:
        limits = apply_limits(self._nvml, watts)
        if watts:
            self._save()
        return limits
