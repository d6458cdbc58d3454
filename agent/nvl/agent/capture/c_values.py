"""Turning NVML's answers and C structs into JSON values, and back."""

import ctypes
import sys
from types import SimpleNamespace
from typing import Any

#: Bytes that are not plain text become an object with this one key.
HEX = "hex"
# ctypes' codes for its whole numbers. NVML keeps small numbers in single characters.
_SIGNED, _UNSIGNED = (*"bhilq",), (*"BHILQc",)


def to_json(value: Any) -> Any:
    if value is None or isinstance(value, int | float | str):
        return value
    if isinstance(value, bytes):
        return {HEX: value.hex()}
    if isinstance(value, list | tuple):
        return [to_json(item) for item in value]
    if is_c_data(value):
        return _unpack(type(value), bytes(value))
    return {name: to_json(member) for name, member in vars(value).items()}


def from_json(value: Any) -> Any:
    if isinstance(value, list):
        return [from_json(item) for item in value]
    if not isinstance(value, dict):
        return value
    if HEX in value:
        return bytes.fromhex(value[HEX])
    return SimpleNamespace(**{name: from_json(member) for name, member in value.items()})


def is_c_data(value: Any) -> bool:
    return isinstance(value, ctypes.Structure | ctypes.Array | ctypes._SimpleCData)


def fill(target: Any, value: Any) -> None:
    """It writes through a view of the target, which refuses whatever would not fit."""
    _pack(type(target), value, memoryview(target).cast("B"))


def _members(kind: Any) -> list[tuple[str, Any, slice]]:
    return [
        (name, inner, slice(at := getattr(kind, name).offset, at + ctypes.sizeof(inner)))
        for name, inner, *_ in kind._fields_
    ]


def _unpack(kind: Any, raw: bytes) -> Any:
    """From the bytes, since pynvml mangles characters that are read by name."""
    if issubclass(kind, ctypes.Structure):
        return {name: _unpack(inner, raw[place]) for name, inner, place in _members(kind)}
    if (code := getattr(kind, "_type_", None)) in _SIGNED + _UNSIGNED:
        return int.from_bytes(raw, sys.byteorder, signed=code in _SIGNED)
    text = raw.rstrip(b"\0").decode("latin-1")
    return text if text.isascii() and text.isprintable() else {HEX: raw.hex()}


def _pack(kind: Any, value: Any, memory: memoryview) -> None:
    if issubclass(kind, ctypes.Structure):
        for name, inner, place in _members(kind):
            if (member := value.get(name)) is not None:
                _pack(inner, member, memory[place])
    elif (code := getattr(kind, "_type_", None)) in _SIGNED + _UNSIGNED:
        memory[:] = value.to_bytes(len(memory), sys.byteorder, signed=code in _SIGNED)
    else:
        raw = value.encode() if isinstance(value, str) else bytes.fromhex(value[HEX])
        memory[:] = raw.ljust(len(memory), b"\0")
