"""With this folder on PYTHONPATH: the real pynvml, over a recording in place of libnvidia-ml.

NVML_RECORDING names the recording. It is read again whenever it is replaced. Beside what was
recorded, it may say what fails:

- In `calls`, `{"code": N}` in place of any call's answer.
- In `failing_fields`, `{"code": N, "ids": [...]}`: a request for any of these fields fails whole.
  With `"beside": [...]`, only if it also asks for one of those. With `"each": true` the call
  succeeds, and every entry has the code.
"""

import ctypes
import importlib.machinery
import importlib.util
import json
import os
import sys
import time

_NOT_SUPPORTED, _INVALID_ARGUMENT, _INSUFFICIENT_SIZE = 3, 2, 7


class RecordedLibrary:
    """Answers as the C functions do: a return code, and results through pointers."""

    def __init__(self, path):
        self._path, self._version = path, None

    def _answer(self, call, store):
        entry = self._recording["calls"].get(call, {"code": _NOT_SUPPORTED})
        if "hang_seconds" in entry:
            time.sleep(entry["hang_seconds"])
        if "value" not in entry:
            return entry["code"]
        store(entry["value"])
        return 0

    def _failure(self, call):
        return self._recording["calls"].get(call, {}).get("code", 0)

    def _scalar(self, call, target):
        return self._answer(call, lambda value: setattr(target, "value", value))

    def _text(self, call, buffer):
        return self._answer(call, lambda value: setattr(buffer, "value", value.encode()))

    def _struct(self, call, target):
        def store(fields):
            for name, value in fields.items():
                if isinstance(value, int):
                    setattr(target, name, value)
                else:
                    data = value.encode("latin-1") if isinstance(value, str) else bytes(value)
                    offset = getattr(type(target), name).offset
                    ctypes.memmove(ctypes.addressof(target) + offset, data, len(data))

        return self._answer(call, store)

    def _load(self):
        version = os.stat(self._path).st_ino, os.stat(self._path).st_mtime_ns
        if version != self._version:
            with open(self._path) as file:
                self._recording, self._version = json.load(file), version
            self._fields = {field["id"]: field for field in self._recording["fields"].values()}
            self._batches = {}

    def nvmlInitWithFlags(self, _flags):
        self._load()
        return self._failure("nvmlInit")

    def nvmlSystemGetDriverVersion(self, buffer, _size):
        return self._text("nvmlSystemGetDriverVersion", buffer)

    def nvmlDeviceGetCount_v2(self, count):
        self._load()
        return self._scalar("nvmlDeviceGetCount", count._obj)

    def nvmlDeviceGetHandleByIndex_v2(self, _index, _handle):
        return self._failure("nvmlDeviceGetHandleByIndex")

    def nvmlDeviceGetName(self, _gpu, buffer, _size):
        return self._text("nvmlDeviceGetName", buffer)

    def nvmlDeviceGetUUID(self, _gpu, buffer, _size):
        return self._text("nvmlDeviceGetUUID", buffer)

    def nvmlDeviceGetSerial(self, _gpu, buffer, _size):
        return self._text("nvmlDeviceGetSerial", buffer)

    def nvmlDeviceGetVbiosVersion(self, _gpu, buffer, _size):
        return self._text("nvmlDeviceGetVbiosVersion", buffer)

    def nvmlDeviceGetMemoryInfo(self, _gpu, memory):
        return self._struct("nvmlDeviceGetMemoryInfo", memory._obj)

    def nvmlDeviceGetCurrPcieLinkWidth(self, _gpu, lanes):
        return self._scalar("nvmlDeviceGetCurrPcieLinkWidth", lanes._obj)

    def nvmlDeviceGetMaxPcieLinkWidth(self, _gpu, lanes):
        return self._scalar("nvmlDeviceGetMaxPcieLinkWidth", lanes._obj)

    def nvmlDeviceGetCurrPcieLinkGeneration(self, _gpu, generation):
        return self._scalar("nvmlDeviceGetCurrPcieLinkGeneration", generation._obj)

    def nvmlDeviceGetMaxPcieLinkGeneration(self, _gpu, generation):
        return self._scalar("nvmlDeviceGetMaxPcieLinkGeneration", generation._obj)

    def nvmlDeviceGetPciInfo_v3(self, _gpu, info):
        return self._struct("nvmlDeviceGetPciInfo", info._obj)

    def nvmlDeviceGetPlatformInfo(self, _gpu, info):
        return self._struct("nvmlDeviceGetPlatformInfo(v2)", info._obj)

    def nvmlDeviceGetGpuFabricInfo(self, _gpu, info):
        return self._struct("nvmlDeviceGetGpuFabricInfo", info._obj)

    def nvmlDeviceGetGpuFabricInfoV(self, _gpu, info):
        return self._struct(f"nvmlDeviceGetGpuFabricInfoV(v{info._obj.version >> 24})", info._obj)

    def nvmlDeviceGetTemperature(self, _gpu, _sensor, degrees):
        return self._scalar("nvmlDeviceGetTemperature(GPU)", degrees._obj)

    def nvmlDeviceGetClockInfo(self, _gpu, _clock, megahertz):
        return self._scalar("nvmlDeviceGetClockInfo(SM)", megahertz._obj)

    def nvmlDeviceGetUtilizationRates(self, _gpu, rates):
        return self._struct("nvmlDeviceGetUtilizationRates", rates._obj)

    def nvmlDeviceGetPowerUsage(self, _gpu, milliwatts):
        return self._scalar("nvmlDeviceGetPowerUsage", milliwatts._obj)

    def nvmlDeviceGetPowerManagementLimit(self, _gpu, milliwatts):
        return self._scalar("nvmlDeviceGetPowerManagementLimit", milliwatts._obj)

    def nvmlDeviceGetPowerManagementLimitConstraints(self, _gpu, least, most):
        def store(pair):
            least._obj.value, most._obj.value = pair

        return self._answer("nvmlDeviceGetPowerManagementLimitConstraints", store)

    def nvmlDeviceGetCurrentClocksEventReasons(self, _gpu, reasons):
        return self._scalar("nvmlDeviceGetCurrentClocksEventReasons", reasons._obj)

    def nvmlDeviceGetMigMode(self, _gpu, current, _pending):
        return self._answer("nvmlDeviceGetMigMode", lambda m: setattr(current._obj, "value", m[0]))

    def nvmlDeviceGetRepairStatus(self, _gpu, status):
        def store(pair):
            status._obj.bChannelRepairPending, status._obj.bTpcRepairPending = pair

        return self._answer("nvmlDeviceGetRepairStatus", store)

    def nvmlDeviceGetSramEccErrorStatus(self, _gpu, status):
        return self._struct("nvmlDeviceGetSramEccErrorStatus", status._obj)

    def nvmlDeviceGetComputeRunningProcesses_v3(self, _gpu, count, processes):
        if code := self._failure("nvmlDeviceGetComputeRunningProcesses"):
            return code
        pids = self._recording["calls"]["nvmlDeviceGetComputeRunningProcesses"].get("value", [])
        if processes is None:
            return _INSUFFICIENT_SIZE if pids else 0
        count._obj.value = len(pids)
        for process, pid in zip(processes, pids, strict=False):
            process.pid = pid
        return 0

    def nvmlDeviceGetNvLinkState(self, _gpu, link, state):
        if code := self._failure("nvmlDeviceGetNvLinkState"):
            return code
        entry = self._recording["links"].get(str(link), {"State": {"code": _INVALID_ARGUMENT}})
        state._obj.value = entry["State"].get("value", 0)
        return entry["State"].get("code", 0)

    def nvmlDeviceGetFieldValues(self, _gpu, _count, pointer):
        if code := self._failure("nvmlDeviceGetFieldValues"):
            return code
        values, request = pointer._obj, bytes(pointer._obj)
        for failure in self._recording.get("failing_fields", ()):
            asked = {entry.fieldId for entry in values}
            if asked & {*failure["ids"]} and asked & {*failure.get("beside", asked)}:
                for entry in values:
                    entry.nvmlReturn = failure["code"]
                return 0 if failure.get("each") else failure["code"]
        # Kept, so that a benchmark measures the agent and not this stand-in.
        if request not in self._batches:
            for entry in values:
                field = self._fields.get(entry.fieldId, {"return": _INVALID_ARGUMENT})
                entry.nvmlReturn, entry.valueType = field["return"], field.get("type", 0)
                # The driver leaves the rest of the union, and a failed entry's value, undefined.
                entry.value.ullVal = 0xDEADBEEFDEADBEEF
                if "value" in field:
                    member = ("dVal", "uiVal", "ulVal", "ullVal", "sllVal", "siVal", "usVal")
                    setattr(entry.value, member[field["type"]], field["value"])
            self._batches[request] = bytes(values)
        ctypes.memmove(values, self._batches[request], len(request))
        return 0


def _become_pynvml():
    others = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
    spec = importlib.machinery.PathFinder.find_spec("pynvml", others)
    real = sys.modules["pynvml"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(real)
    real.nvmlLib = RecordedLibrary(os.environ["NVML_RECORDING"])


_become_pynvml()
