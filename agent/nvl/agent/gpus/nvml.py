"""Reading GPUs through NVML. It probes what each GPU supports, and never goes by its model.

Every call here only reads. Any of them can hang, so on a real node this runs in a child process.
"""

import ctypes
import struct
import time
import uuid
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import pynvml

from nvl.agent.gpus.readings import (
    COUNTERS_CALL,
    LINKS_CALL,
    MEMORY_CALL,
    MISSING,
    RECOVERY_CALL,
    Fabric,
    GpuIdentity,
    GpuReading,
    NvmlCode,
    NvmlReading,
    PcieLink,
)

LINK_COUNT_FIELD = 91
LINK_STATE_FIELD = 165

GPU_FIELDS = {
    "ecc_corrected": 3,
    "ecc_uncorrected": 4,
    "remapped_corrected": 142,
    "remapped_uncorrected": 143,
    "remap_pending": 144,
    "remap_failed": 145,
    "recovery_action": 230,
}

#: By column, the fields that can supply it, best first. Those above 200 are NVLink 5's.
LINK_FIELDS = {
    "state": (LINK_STATE_FIELD,),
    "tx_bytes": (202, 138),
    "rx_bytes": (204, 139),
    "replay_errors": (161,),
    "crc_errors": (163,),
    "rx_errors": (208,),
    "integrity_errors": (211,),
    "tx_discards": (212,),
    "recoveries": (213, 162),
    "failed_recoveries": (214,),
    "effective_errors": (219,),
    "symbol_errors": (221,),
    "effective_ber_packed": (220,),
    "symbol_ber_packed": (222,),
}
# By column, the call that asks for it; the rest are link counters. On a GB200, a call that mixes
# ECC and NVLink counters is reported to return nothing.
_CALLS = dict.fromkeys(GPU_FIELDS, MEMORY_CALL) | {
    "recovery_action": RECOVERY_CALL,
    "state": LINKS_CALL,
}
_FIELDS_IN_KIB = {138, 139}
_MAX_LINKS = 64
_PCIE_SECONDS = 10
_PCIE_CALLS = (
    "nvmlDeviceGetCurrPcieLinkWidth",
    "nvmlDeviceGetMaxPcieLinkWidth",
    "nvmlDeviceGetCurrPcieLinkGeneration",
    "nvmlDeviceGetMaxPcieLinkGeneration",
)
_BUSY_PERCENT = 50

_UNSUPPORTED = {
    NvmlCode.INVALID_ARGUMENT,
    NvmlCode.NOT_SUPPORTED,
    NvmlCode.FUNCTION_NOT_FOUND,
    NvmlCode.STRUCT_VERSION_MISMATCH,
}
_CERTAIN_FAULTS = {NvmlCode.GPU_IS_LOST, NvmlCode.RESET_REQUIRED}
_PROBLEMS: dict[int, str] = {
    NvmlCode.LIBRARY_NOT_FOUND: "NVML was not found; is the NVIDIA driver installed?",
    NvmlCode.DRIVER_NOT_LOADED: "the NVIDIA driver is not loaded",
    NvmlCode.DRIVER_MISMATCH: "the NVIDIA driver and its library differ in version; reboot",
    NvmlCode.NO_PERMISSION: "NVML refused access to the GPUs",
}

# nvmlFieldValue_t is five 64-bit words. The first holds the field and, above it, the scope. The
# fourth holds the value's type and the entry's own return code. The fifth is a union of that type.
_FIELD_WORDS = 5
_UNION_FORMATS = {0: "d", 1: "I", 2: "Q", 3: "Q", 4: "q", 5: "i", 6: "H"}
_UINT32, _UINT64 = 1, 3

# pynvml declares these bytes as characters, and so mangles them when they are read by name.
_PLATFORM_INFO = struct.Struct("=I16s16sBB")


@dataclass
class _Group:
    """The fields that one call asks for, each with as many scopes."""

    columns: list[str] = field(default_factory=list)
    request: list[tuple[int, int]] = field(default_factory=list)


@dataclass
class _Device:
    handle: Any
    identity: GpuIdentity
    are_links_counted: bool
    #: The field behind each link column that this GPU supports.
    link_fields: dict[str, int] = field(default_factory=dict)
    #: By call.
    groups: dict[str, _Group] = field(default_factory=dict)
    #: These two change so seldom that they are read only with each probe.
    is_repair_pending: bool = False
    is_past_sram_threshold: bool = False
    #: Some part of it could not be read, so it is probed again.
    is_partial: bool = False


class Pynvml:
    """pynvml, with a faster batch call. Filling in its request took most of a reading's time."""

    def __getattr__(self, name: str) -> Any:
        if not hasattr(pynvml, name):
            # This pynvml is older than the call.
            raise pynvml.NVMLError(NvmlCode.FUNCTION_NOT_FOUND.value)
        return getattr(pynvml, name)

    def nvmlDeviceGetFieldValues(self, handle: Any, request: Sequence[tuple[int, int]]) -> Any:
        # It is private, so a later pynvml may not have it.
        if not (find := getattr(pynvml, "_nvmlGetFunctionPointer", None)):
            return pynvml.nvmlDeviceGetFieldValues(handle, request)
        words = array("Q", [0]) * (_FIELD_WORDS * len(request))
        words[::_FIELD_WORDS] = array("Q", [number | scope << 32 for number, scope in request])
        values = (pynvml.c_nvmlFieldValue_t * len(request)).from_buffer(words)
        count = ctypes.c_int32(len(request))
        if code := find("nvmlDeviceGetFieldValues")(handle, count, ctypes.byref(values)):
            raise pynvml.NVMLError(code)
        return values


class NvmlReader:
    def __init__(self, binding: Any = None) -> None:
        """`binding` is simulated hardware, with pynvml's functions."""
        self._nvml = binding or Pynvml()
        self._driver_version: str | None = None
        self._devices: dict[int, _Device] = {}
        self._probed_at = 0.0
        self._count = 0
        #: By GPU's UUID, with when it was read.
        self._pcie: dict[str, tuple[PcieLink, float]] = {}

    def read(self) -> NvmlReading:
        now = time.monotonic()
        try:
            if self._driver_version is None:
                self._nvml.nvmlInit()
                self._driver_version = str(self._nvml.nvmlSystemGetDriverVersion())
            count = self._nvml.nvmlDeviceGetCount()
        except pynvml.NVMLError as error:
            self._driver_version = None
            problem = _PROBLEMS.get(error.value, f"NVML failed with code {error.value}")
            return NvmlReading(now, problem=problem, problem_code=error.value)
        # What a GPU supports changes as its links train, and after a reset.
        reprobe = now - self._probed_at > 60
        # When a GPU comes or goes, the others' indices shift.
        reprobe |= count != self._count
        self._count = count
        if reprobe:
            self._probed_at = now
        gpus = [self._read_gpu(index, reprobe=reprobe) for index in range(count)]
        return NvmlReading(now, self._driver_version, gpus)

    def _read_gpu(self, index: int, *, reprobe: bool) -> GpuReading:
        errors: dict[str, int] = {}
        device = self._devices.get(index)
        if device is None or device.is_partial or reprobe:
            probed = self._probe(index, device, errors)
            # A GPU that has been lost no longer says who it is, nor what links it should have.
            if device is None or (probed and _knows_as_much(probed, device)):
                device = probed
        if device is None:
            return GpuReading(GpuIdentity(index), errors=errors)
        self._devices[index] = device

        handle = device.handle
        found: dict[str, list[int]] = {}
        for call, group in device.groups.items():
            found |= self._read_group(errors, call, handle, group)
        # These say nothing of its health, so their errors do not count.
        clock = self._call({}, "nvmlDeviceGetClockInfo", handle, pynvml.NVML_CLOCK_SM)
        use = self._call({}, "nvmlDeviceGetUtilizationRates", handle)
        memory = self._call({}, "nvmlDeviceGetMemoryInfo", handle)
        values = {column: found[column][0] for column in GPU_FIELDS} | {
            "temperature_celsius": self._call(errors, "nvmlDeviceGetTemperature", handle, 0),
            "power_milliwatts": self._call(errors, "nvmlDeviceGetPowerUsage", handle),
            "clock_events": self._call(errors, "nvmlDeviceGetCurrentClocksEventReasons", handle),
            "clock_mhz": clock,
            "utilization_percent": use and use.gpu,
            "memory_used_bytes": memory and memory.used,
            "memory_total_bytes": memory and memory.total,
        }
        links = self._links(errors, device, found)
        states = links.get("state", [MISSING])
        are_up = 0 not in states and MISSING not in states
        mig = None if are_up else self._call({}, "nvmlDeviceGetMigMode", handle)
        users = self._call({}, "nvmlDeviceGetComputeRunningProcesses", handle) or ()
        return GpuReading(
            device.identity,
            self._fabric(errors, handle),
            {name: value for name, value in values.items() if value not in (None, MISSING)},
            links,
            errors,
            is_mig=bool(mig and mig[0]),
            users=tuple(user.pid for user in users),
            are_links_counted=device.are_links_counted,
            is_repair_pending=device.is_repair_pending,
            is_past_sram_threshold=device.is_past_sram_threshold,
            pcie=self._pcie_link(device, is_busy=bool(use and use.gpu >= _BUSY_PERCENT)),
        )

    def _pcie_link(self, device: _Device, *, is_busy: bool) -> PcieLink:
        key, now = device.identity.uuid, time.monotonic()
        last, read_at = self._pcie.get(key, (PcieLink(), float("-inf")))
        if now - read_at < _PCIE_SECONDS:
            return last
        link = PcieLink(*(self._call({}, call, device.handle) or 0 for call in _PCIE_CALLS))
        if link.generation < link.most_generation and not is_busy:
            link = link._replace(generation=last.generation)
        self._pcie[key] = link, now
        return link

    def _probe(self, index: int, known: _Device | None, errors: dict[str, int]) -> _Device | None:
        handle = self._call(errors, "nvmlDeviceGetHandleByIndex", index)
        if handle is None:
            return None
        pci = self._call(errors, "nvmlDeviceGetPciInfo", handle)
        link_count, are_links_counted = self._count_links(errors, handle)
        identity = GpuIdentity(
            index,
            uuid=self._call(errors, "nvmlDeviceGetUUID", handle) or "",
            name=self._call(errors, "nvmlDeviceGetName", handle) or "",
            pci=f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}" if pci else "",
            serial=self._call({}, "nvmlDeviceGetSerial", handle) or "",
            link_count=link_count,
            vbios=self._call({}, "nvmlDeviceGetVbiosVersion", handle) or "",
        )
        device = _Device(handle, self._locate(handle, identity), are_links_counted)
        links = range(identity.link_count)
        for column, numbers in LINK_FIELDS.items() if links else ():
            for number in numbers:
                request = [(number, link) for link in links]
                answers = self._fields(errors, _CALLS.get(column, COUNTERS_CALL), handle, request)
                if any(answer != MISSING for answer in answers):
                    device.link_fields[column] = number
                    break
        device.is_partial = bool(errors)
        if device.is_partial and links and known and known.identity.uuid == identity.uuid:
            # A fallback field counts differently, and must not stand in for one that just failed.
            device.link_fields |= known.link_fields
        for column, number in (GPU_FIELDS | device.link_fields).items():
            group = device.groups.setdefault(_CALLS.get(column, COUNTERS_CALL), _Group())
            group.columns.append(column)
            group.request += [
                (number, scope) for scope in ((0,) if column in GPU_FIELDS else links)
            ]
        device.is_repair_pending = any(self._call({}, "nvmlDeviceGetRepairStatus", handle) or ())
        sram = pynvml.c_nvmlEccSramErrorStatus_v1_t()
        self._call({}, "nvmlDeviceGetSramEccErrorStatus", handle, ctypes.byref(sram))
        device.is_past_sram_threshold = bool(sram.bThresholdExceeded)
        return device

    def _count_links(self, errors: dict[str, int], handle: Any) -> tuple[int, bool]:
        """The number of links, and whether that count is known to be complete."""
        (count,) = self._fields(errors, LINKS_CALL, handle, [(LINK_COUNT_FIELD, 0)])
        if count != MISSING:
            return min(count, _MAX_LINKS), True
        count, failures = 0, dict[str, int]()
        while count < _MAX_LINKS and self._link_state(failures, handle, count) != MISSING:
            count += 1
        errors |= failures
        return count, count > 0 and not failures

    def _locate(self, handle: Any, identity: GpuIdentity) -> GpuIdentity:
        info = pynvml.c_nvmlPlatformInfo_v2_t()
        self._call({}, "nvmlDeviceGetPlatformInfo", handle, ctypes.byref(info))
        _, _, serial, slot, tray = _PLATFORM_INFO.unpack_from(bytes(info))
        chassis = bytes(byte for byte in serial.partition(b"\0")[0] if 32 < byte < 127).decode()
        # With no chassis, the driver fills in zeros that are no position.
        return (
            replace(identity, chassis_serial=chassis, slot=slot, tray=tray) if chassis else identity
        )

    def _fabric(self, errors: dict[str, int], handle: Any) -> Fabric | None:
        for call, make in (
            ("nvmlDeviceGetGpuFabricInfoV", pynvml.c_nvmlGpuFabricInfo_v3_t),
            ("nvmlDeviceGetGpuFabricInfoV", pynvml.c_nvmlGpuFabricInfo_v2_t),
            ("nvmlDeviceGetGpuFabricInfo", pynvml.c_nvmlGpuFabricInfo_t),
        ):
            info = make()
            if self._call(errors, call, handle, ctypes.byref(info)) is not None:
                cluster = bytes(info.clusterUuid)
                return Fabric(
                    info.state,
                    info.status,
                    str(uuid.UUID(bytes=cluster)) if any(cluster) else "",
                    info.cliqueId,
                    getattr(info, "healthMask", None),
                    getattr(info, "healthSummary", None),
                )
        return None

    def _links(
        self, errors: dict[str, int], device: _Device, found: dict[str, list[int]]
    ) -> dict[str, "array[int]"]:
        count, links = device.identity.link_count, {}
        for column, number in device.link_fields.items():
            values = found[column]
            if number in _FIELDS_IN_KIB:
                values = [min(value * 1024, MISSING) for value in values]
            links[column] = array("Q", values)
        if count and MISSING in (
            states := links.setdefault("state", array("Q", [MISSING]) * count)
        ):
            for link in range(count):
                if states[link] == MISSING:
                    states[link] = self._link_state(errors, device.handle, link)
        return links

    def _link_state(self, errors: dict[str, int], handle: Any, link: int) -> int:
        state = self._call(errors, "nvmlDeviceGetNvLinkState", handle, link)
        return MISSING if state is None else int(state)

    def _read_group(
        self, errors: dict[str, int], call: str, handle: Any, group: _Group
    ) -> dict[str, list[int]]:
        """By column. If one field spoils the whole call, each is asked for by itself."""
        request, width = group.request, len(group.request) // len(group.columns)
        starts = range(0, len(request), width)
        found = self._fields(errors, call, handle, request)
        if len(group.columns) > 1 and all(value == MISSING for value in found):
            parts = [self._fields(errors, call, handle, request[at : at + width]) for at in starts]
        else:
            parts = [found[at : at + width] for at in starts]
        return dict(zip(group.columns, parts, strict=True))

    def _fields(
        self, errors: dict[str, int], call: str, handle: Any, request: Sequence[tuple[int, int]]
    ) -> list[int]:
        """One batched call. Reading its structs as words is a hundred times faster than by name."""
        try:
            words = array("Q", bytes(self._nvml.nvmlDeviceGetFieldValues(handle, request)))
        except pynvml.NVMLError as error:
            _note(errors, call, error.value)
            return [MISSING] * len(request)
        for kind in set(words[3::_FIELD_WORDS]):
            _note(errors, call, kind >> 32)
        return [
            word
            if kind == _UINT64
            else word & 0xFFFFFFFF
            if kind == _UINT32
            else _decode_other(kind, word)
            for kind, word in zip(words[3::_FIELD_WORDS], words[4::_FIELD_WORDS], strict=True)
        ]

    def _call(self, errors: dict[str, int], name: str, *arguments: Any) -> Any:
        """None if the call failed."""
        try:
            return getattr(self._nvml, name)(*arguments)
        except pynvml.NVMLError as error:
            _note(errors, name, error.value)
            return None


def _note(errors: dict[str, int], call: str, code: int) -> None:
    if code and code not in _UNSUPPORTED and errors.get(call) not in _CERTAIN_FAULTS:
        errors[call] = code


def _knows_as_much(probed: _Device, known: _Device) -> bool:
    new, old = probed.identity, known.identity
    if probed.is_partial and not (new.uuid and new.pci and new.name):
        return False
    is_another = old.uuid not in ("", new.uuid)
    is_placed = not probed.is_partial or new.chassis_serial or not old.chassis_serial
    return is_another or bool(is_placed and new.link_count >= old.link_count)


def _decode_other(kind: int, word: int) -> int:
    """A field that failed, or whose type is a rarer one."""
    if kind not in _UNION_FORMATS:
        return MISSING
    (value,) = struct.unpack_from(_UNION_FORMATS[kind], word.to_bytes(8, "little"))
    return int(value) if 0 <= value < MISSING else MISSING
