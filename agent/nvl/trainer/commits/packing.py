"""Turning a state into JSON and its tensors, and back. Nothing here can run a peer's code."""

import base64
import importlib
import io
import sys
from collections import Counter, OrderedDict, deque
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nvl.trainer.errors import TrainerError

_PLAIN = {type(None), bool, int, float, str}
_SEQUENCES = {kind.__name__: kind for kind in (list, tuple, set, frozenset, torch.Size)}
_MAPPINGS: dict[str, Any] = {kind.__name__: kind for kind in (dict, OrderedDict, Counter)}
_BYTES: dict[str, Any] = {kind.__name__: kind for kind in (bytes, bytearray, io.BytesIO)}


def pack(value: Any, path: str, tensors: dict[str, Tensor]) -> Any:
    """Adds to `tensors` by path, such as "model.head.weight". A list's first word is its kind."""
    kind = type(value)
    name = kind.__name__
    if kind in _PLAIN:
        return value
    if isinstance(value, Tensor):
        while path in tensors:
            path += "'"
        tensors[path] = value
        return ["tensor", path]
    if _SEQUENCES.get(name) is kind:
        if _PLAIN.issuperset(map(type, value)):
            return [name, *value]
        return [name, *(pack(item, f"{path}.{n}", tensors) for n, item in enumerate(value))]
    if _MAPPINGS.get(name) is kind:
        # A module's state has the versions of its parts there.
        packed = [name, pack(getattr(value, "_metadata", None), path, tensors)]
        for key, item in value.items():
            packed += pack(key, path, tensors), pack(item, f"{path}.{key}".lstrip("."), tensors)
        return packed
    if kind is deque:
        return [name, value.maxlen, pack([*value], path, tensors)]
    return _pack_leaf(value, path)


def _pack_leaf(value: Any, path: str) -> Any:
    kind, numpy = type(value), sys.modules.get("numpy")
    if _BYTES.get(kind.__name__) is kind:
        return [kind.__name__, _text(value.getvalue() if kind is io.BytesIO else value)]
    if kind in (torch.dtype, torch.device):
        return [kind.__name__, str(value)]
    is_array = numpy and (kind is numpy.ndarray or isinstance(value, numpy.generic))
    if is_array and value.dtype.kind in "biufcSU":
        shape = [*value.shape] if kind.__name__ == "ndarray" else None
        return ["numpy", value.dtype.str, shape, _text(value.tobytes())]
    raise TrainerError(
        f"{path} is a {kind.__qualname__}, which cannot be committed; a state_dict() may hold only "
        "tensors, arrays, numbers, text and bytes, in plain lists, tuples, sets and dicts"
    )


def unpack(packed: Any, tensor_at: Callable[[str], Any]) -> Any:
    if not isinstance(packed, list):
        return packed
    name, *rest = packed
    if name == "tensor":
        return tensor_at(*rest)
    if name in _SEQUENCES:
        return _SEQUENCES[name](unpack(item, tensor_at) for item in rest)
    if name in _MAPPINGS:
        metadata, *items = (unpack(item, tensor_at) for item in rest)
        mapping = _MAPPINGS[name](dict(zip(items[::2], items[1::2], strict=True)))
        if metadata is not None:
            mapping._metadata = metadata
        return mapping
    if name == "deque":
        return deque(unpack(rest[1], tensor_at), rest[0])
    return _unpack_leaf(name, *rest)


def _unpack_leaf(name: str, text: str, shape: list[int] | None = None, data: str = "") -> Any:
    if name in _BYTES:
        return _BYTES[name](base64.b64decode(text))
    if name == "numpy":
        array = importlib.import_module(name).frombuffer(bytearray(base64.b64decode(data)), text)
        return array[0] if shape is None else array.reshape(shape)
    return torch.device(text) if name == "device" else dtype_of(text)


def dtype_of(text: str) -> torch.dtype:
    if not isinstance(dtype := vars(torch).get(text.removeprefix("torch.")), torch.dtype):
        raise TrainerError(f"this torch has no type {text!r:.80}")
    return dtype


def _text(data: bytes) -> str:
    return base64.b64encode(data).decode()
