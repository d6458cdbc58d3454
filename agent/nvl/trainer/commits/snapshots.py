"""One worker's state after one step, in host memory."""

import hashlib
import json
import math
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nvl.trainer.commits import packing
from nvl.trainer.commits.memory import Buffer, Buffers
from nvl.trainer.errors import TrainerError

_ALIGNMENT = 64


class Tag(NamedTuple):
    """Names a commit. Snapshots of one step that come from two generations do not go together."""

    generation: int
    step: int


class Part(NamedTuple):
    """A tensor, or this worker's shard of a DTensor."""

    path: str
    dtype: str
    shape: list[int]
    device: str
    #: For a DTensor: its whole `shape`, this shard's `offsets`, its `mesh` and its `placements`.
    spread: dict[str, Any] | None

    @property
    def size(self) -> int:
        return math.prod(self.shape) * packing.dtype_of(self.dtype).itemsize

    @property
    def is_unique(self) -> bool:
        """Whether it is known, without a look, that no other worker has the same."""
        return bool(self.spread and not self.spread["is_replicated"])

    def __str__(self) -> str:
        text = f"{self.shape} of {self.dtype}"
        return (
            f"{text}, at {self.spread['offsets']} in {self.spread['shape']}"
            if self.spread
            else text
        )


class Packed(NamedTuple):
    """A state whose tensors have yet to be copied."""

    skeleton: Any
    parts: list[Part]
    tensors: list[Tensor]


class Block(NamedTuple):
    buffer: Buffer
    start: int
    size: int

    @property
    def view(self) -> memoryview:
        return self.buffer.view[self.start : self.start + self.size]


@dataclass(eq=False)
class Snapshot:
    tag: Tag
    owner: int
    workers: int
    #: As `packing` makes it.
    skeleton: Any
    parts: list[Part]
    #: Of each part that another worker may have too. The rest are empty.
    digests: list[str] = field(default_factory=list)
    #: The last step that was to be saved when it was taken.
    last_save: int = 0
    #: By index of the part.
    blocks: dict[int, Block] = field(default_factory=dict)

    @classmethod
    def from_header(cls, header: Mapping[str, Any]) -> "Snapshot":
        parts = [Part(*part) for part in header["parts"]]
        facts = header["owner"], header["workers"], header["skeleton"], parts, header["digests"]
        return cls(Tag(*header["tag"]), *facts, header["last_save"])

    @property
    def header(self) -> dict[str, Any]:
        """All but its blocks. Checkpoints store this, so it is a stored format."""
        return {name: value for name, value in vars(self).items() if name != "blocks"}

    @property
    def size(self) -> int:
        return sum(part.size for part in self.parts)

    @property
    def signature(self) -> int:
        """Workers that agree on it have shards of the same things, and may well be replicas."""
        parts = [
            (part.path, part.shape, part.spread and part.spread["offsets"])
            for part in self.parts
            if "float" in part.dtype
        ]
        return int.from_bytes(hashlib.sha256(json.dumps(parts).encode()).digest()[:7])

    def make_room(
        self, buffers: Buffers, indexes: Iterable[int], *, is_pinned: bool = False
    ) -> None:
        places, end = {}, 0
        for index in indexes:
            places[index] = end, (size := self.parts[index].size)
            end += size + -size % _ALIGNMENT
        buffer = buffers.take(end, self, is_pinned=is_pinned)
        self.blocks |= {index: Block(buffer, *place) for index, place in places.items()}

    def use(self, index: int, block: Block) -> None:
        block.buffer.users.add(self)
        self.blocks[index] = block

    def tensor(self, index: int) -> Tensor:
        """A view of its block."""
        part, view = self.parts[index], self.blocks[index].view
        dtype = packing.dtype_of(part.dtype)
        flat = torch.frombuffer(view, dtype=dtype) if len(view) else torch.empty(0, dtype=dtype)
        return flat.view(part.shape)

    def add_digests(self, check: Callable[[], None]) -> None:
        for index, part in enumerate(self.parts):
            check()
            view = self.blocks[index].view
            self.digests.append("" if part.is_unique else hashlib.sha256(view).hexdigest())

    def value(self, tensor_for: Callable[[Part, Tensor], Any]) -> Any:
        """`tensor_for` gets a view, which it must not keep."""
        indexes = {part.path: index for index, part in enumerate(self.parts)}
        return packing.unpack(
            self.skeleton,
            lambda path: tensor_for(self.parts[indexes[path]], self.tensor(indexes[path])),
        )


class Describer:
    """It remembers the meshes of DTensors, so it must not outlast their generation."""

    def __init__(self) -> None:
        self._spreads: dict[object, dict[str, Any]] = {}

    def pack(self, value: Any) -> Packed:
        tensors: dict[str, Tensor] = {}
        skeleton = packing.pack(value, "", tensors)
        return Packed(
            skeleton, [*map(self.describe, tensors, tensors.values())], [*tensors.values()]
        )

    def describe(self, path: str, tensor: Any) -> Part:
        local, spread = local_of(tensor), None
        is_sharded = type(tensor).__name__ == "ShardedTensor"
        if is_sharded or local.layout != torch.strided or local.is_quantized or local.is_meta:
            raise TrainerError(
                f"{path} cannot be committed: it is neither a dense tensor with data nor a DTensor"
            )
        if local is not tensor:
            spread = self._spreads.get(tensor._spec) or self._spread(tensor)
        return Part(path, str(local.dtype), [*local.shape], local.device.type, spread)

    def _spread(self, tensor: Any) -> dict[str, Any]:
        self._spreads[tensor._spec] = spread = {
            "shape": [*tensor.shape],
            "stride": [*tensor.stride()],
            "offsets": [*map(int, tensor.__create_chunk_list__()[0].offsets)],
            "mesh": name_of(tensor.device_mesh),
            "placements": [*map(repr, tensor.placements)],
            "is_replicated": any(each.is_replicate() for each in tensor.placements),
        }
        return spread


def name_of(mesh: Any) -> str:
    ranks = hashlib.sha256(json.dumps(mesh.mesh.tolist()).encode()).hexdigest()
    return f"{mesh.mesh_dim_names} {[*mesh.shape]} {ranks[:16]}"


def local_of(tensor: Tensor) -> Tensor:
    """A script that has no DTensor is spared the seconds that it takes to import them."""
    module = sys.modules.get("torch.distributed.tensor")
    return tensor._local_tensor if module and isinstance(tensor, module.DTensor) else tensor


@torch.no_grad()
def take(state: Packed, tag: Tag, owner: int, workers: int, buffers: Buffers) -> Snapshot:
    """Copies from a GPU are only begun."""
    snapshot = Snapshot(tag, owner, workers, state.skeleton, state.parts)
    is_pinned = any(part.device == "cuda" for part in state.parts)
    snapshot.make_room(buffers, range(len(state.parts)), is_pinned=is_pinned)
    for index, tensor in enumerate(state.tensors):
        snapshot.tensor(index).copy_(local_of(tensor), non_blocking=is_pinned)
    return snapshot
