"""Recording the calls that `NvmlReader` makes to its binding, and answering them again."""

import contextlib
import struct
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import pynvml

from nvl.agent.capture import c_values
from nvl.agent.capture.model import NvmlAnswer
from nvl.agent.gpus.nvml import NvmlReader
from nvl.agent.gpus.readings import NvmlCode, NvmlReading

# nvmlFieldValue_t: the field, its scope, two times, the value's type, a return code and a union.
_FIELD = struct.Struct("=II16xIIQ")
#: By type, how much of the union is defined, where that is not all of it.
_UNION_BITS = {1: 32, 5: 32, 6: 16}
_NOT_RECORDED = NvmlAnswer(error=NvmlCode.NOT_SUPPORTED.value)
_MAX_CALLS = 10_000

Request = Sequence[tuple[int, int]]


@dataclass(slots=True)
class RecordedReading(NvmlReading):
    calls: dict[str, NvmlAnswer] = field(default_factory=dict)


class _Handle(NamedTuple):
    """A GPU's real handle is an address, so calls are recorded under a name instead."""

    name: str
    real: Any = None


def record_nvml(binding: Any) -> RecordedReading:
    """Only its calls are filled in. With the real binding it may hang."""
    recorder = _Recorder(binding)
    # The calls that make the reader fail are the most wanted, and their replay shows the failure.
    with contextlib.suppress(Exception):
        NvmlReader(recorder).read()
    return RecordedReading(time.monotonic(), calls=recorder.calls)


class _Recorder:
    def __init__(self, binding: Any) -> None:
        self._binding = binding
        self.calls: dict[str, NvmlAnswer] = {}

    def __getattr__(self, name: str) -> Any:
        return partial(self._call, name)

    def _call(self, name: str, *arguments: Any) -> Any:
        key = _key(name, arguments)
        real = [given.real if isinstance(given, _Handle) else given for given in arguments]
        try:
            value = getattr(self._binding, name)(*real)
        except pynvml.NVMLError as error:
            self.calls[key] = NvmlAnswer(error=error.value)
            raise
        if _gives_handle(name):
            handle = _Handle(f"gpu{arguments[0]}", value)
            self.calls[key] = NvmlAnswer(value=handle.name)
            return handle
        filled = [c_values.to_json(target) for target in _targets(arguments)]
        self.calls[key] = NvmlAnswer(value=c_values.to_json(value), filled=filled)
        return value

    def nvmlDeviceGetFieldValues(self, handle: _Handle, request: Request) -> bytes:
        try:
            raw = bytes(self._binding.nvmlDeviceGetFieldValues(handle.real, request))
        except pynvml.NVMLError as error:
            self._keep_fields(handle, request, [NvmlAnswer(error=error.value)] * len(request))
            raise
        answers = [
            NvmlAnswer(error=code)
            if code
            else NvmlAnswer(value={"type": kind, "bits": bits % 2 ** _UNION_BITS.get(kind, 64)})
            for _, _, kind, code, bits in _FIELD.iter_unpack(raw)
        ]
        self._keep_fields(handle, request, answers)
        return raw

    def _keep_fields(self, handle: _Handle, request: Request, answers: list[NvmlAnswer]) -> None:
        found = {_fields_key(handle, [one]): a for one, a in zip(request, answers, strict=True)}
        codes = {answer.error for answer in answers}
        if len(dict(request)) > 1 and len(codes) == 1 and 0 not in codes:
            # One field can spoil a call, so this says little of each field when asked by itself.
            self.calls[_fields_key(handle, request)] = answers[0]
            found = {key: answer for key, answer in found.items() if key not in self.calls}
        self.calls |= found


class ReplayedNvml:
    def __init__(self, calls: Mapping[str, NvmlAnswer]) -> None:
        self._calls, self._count = calls, 0

    def __getattr__(self, name: str) -> Any:
        return partial(self._call, name)

    def _call(self, name: str, *arguments: Any) -> Any:
        answer = self._calls.get(_key(name, arguments), _NOT_RECORDED)
        # A long answer counts as many, since each GPU could be given the same one.
        self._count += 1 + len(str(answer.value)) // 1000
        if self._count > _MAX_CALLS:
            raise ValueError("it describes more GPUs than any machine has")
        if answer.error:
            raise pynvml.NVMLError(answer.error)
        for target, value in zip(_targets(arguments), answer.filled, strict=True):
            c_values.fill(target, value)
        value = c_values.from_json(answer.value)
        return _Handle(value) if _gives_handle(name) else value

    def nvmlDeviceGetFieldValues(self, handle: _Handle, request: Request) -> bytes:
        if (whole := self._calls.get(_fields_key(handle, request))) and whole.error:
            raise pynvml.NVMLError(whole.error)
        entries = []
        for one in request:
            answer = self._calls.get(_fields_key(handle, [one]), _NOT_RECORDED)
            value: Any = {"type": 0, "bits": 0} if answer.error else answer.value
            entries.append(_FIELD.pack(*one, value["type"], answer.error, value["bits"]))
        return b"".join(entries)


def _gives_handle(name: str) -> bool:
    return name.startswith("nvmlDeviceGetHandleBy")


def _target(argument: Any) -> Any:
    """What it points to, if it was made by `ctypes.byref`."""
    return getattr(argument, "_obj", argument)


def _targets(arguments: Sequence[Any]) -> list[Any]:
    return [target for target in map(_target, arguments) if c_values.is_c_data(target)]


def _key(name: str, arguments: Sequence[Any]) -> str:
    def word(argument: Any) -> str:
        if isinstance(argument, _Handle):
            return argument.name
        return type(argument).__name__ if c_values.is_c_data(argument) else str(argument)

    return f"{name}({', '.join(word(_target(argument)) for argument in arguments)})"


def _fields_key(handle: _Handle, request: Request) -> str:
    fields = " ".join(f"{number}/{scope}" for number, scope in request)
    return f"nvmlDeviceGetFieldValues({handle.name}, {fields})"
