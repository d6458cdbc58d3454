"""Checkpoints in the format of torch.distributed.checkpoint, written from snapshots.

Each worker writes its own two files, which are a stored format:

__3_0.distcp   its tensors, one after another, but for those that its twin has written
rank-3.json    its snapshot's header, and where each tensor is

The last to finish adds torch's `.metadata`. That is a pickle, and the library never reads it.
"""

import io
import json
import zlib
from collections.abc import Callable, Container
from pathlib import Path
from typing import Any

import torch

from nvl.trainer.commits import packing
from nvl.trainer.commits.folder import NAN_MARK, durably, reading
from nvl.trainer.commits.memory import Buffers
from nvl.trainer.commits.snapshots import Part, Snapshot
from nvl.trainer.errors import TrainerError

_VERSION = 1
_PIECE_ITEMS = 1 << 22


def write(
    draft: Path, snapshot: Snapshot, twin: int, twin_has: Container[str], check: Callable[[], None]
) -> None:
    places: list[tuple[int, int, int] | None] = []
    draft.mkdir(exist_ok=True)
    with durably(draft / _data_name(snapshot.owner)) as file:
        for index, identity in enumerate(identities(snapshot)):
            check()
            if identity and twin != snapshot.owner and identity in twin_has:
                places.append(None)
                continue
            start, tensor = file.tell(), snapshot.tensor(index)
            torch.save(tensor, file)
            places.append((start, file.tell() - start, zlib.crc32(snapshot.blocks[index].view)))
            if _has_nan(tensor):
                (draft / NAN_MARK).touch()
    listing = {"version": _VERSION, "header": snapshot.header, "twin": twin, "places": places}
    with durably(draft / _listing_name(snapshot.owner)) as file:
        file.write(json.dumps(listing).encode())


def finish(draft: Path, workers: int) -> None:
    """A tensor that differs from the first of its path gets the key PATH@RANK."""
    # Importing it takes a second, which a job without checkpoints is spared.
    from torch.distributed.checkpoint import filesystem, metadata, storage

    tensors: dict[str, Any] = {}
    keys: dict[tuple[str, str], str] = {}
    results: dict[metadata.MetadataIndex, storage.WriteResult] = {}
    for rank in range(workers):
        snapshot, places = _locate(draft, rank)
        for part, digest, (name, start, length, _) in zip(
            snapshot.parts, snapshot.digests, places, strict=True
        ):
            spread = part.spread or {
                "mesh": digest,
                "shape": part.shape,
                "offsets": [0] * len(part.shape),
            }
            free_key = f"{part.path}@{rank}" if part.path in tensors else part.path
            key = keys.setdefault((part.path, f"{spread['mesh']} {spread['shape']}"), free_key)
            properties = metadata.TensorProperties(packing.dtype_of(part.dtype))
            whole = metadata.TensorStorageMetadata(properties, torch.Size(spread["shape"]), [])
            chunks, offsets = tensors.setdefault(key, whole).chunks, torch.Size(spread["offsets"])
            if (index := metadata.MetadataIndex(key, offsets, len(chunks))) not in results:
                chunks.append(metadata.ChunkStorageMetadata(offsets, torch.Size(part.shape)))
                place = filesystem._StorageInfo(name, start, length)
                results[index] = storage.WriteResult(index, length, place)
    paths = {key: tuple(key.split(".", 1)) for key in tensors}
    writer = filesystem.FileSystemWriter(draft)
    writer.finish(metadata.Metadata(tensors, paths), [[*results.values()]])


def load(checkpoint: Path, me: int, workers: int, buffers: Buffers) -> Snapshot:
    if not (checkpoint / _listing_name(0)).exists() and any(checkpoint.glob("*")):
        raise TrainerError(
            f"the checkpoint {checkpoint} has no {_listing_name(0)}: it is damaged, or was not "
            "written by `recoverable`"
        )
    if (count := _locate(checkpoint, 0)[0].workers) != workers:
        raise TrainerError(
            f"the checkpoint {checkpoint} is of {count} workers, and this job has {workers}; to "
            "take its weights, read it with torch.distributed.checkpoint.load"
        )
    snapshot, places = _locate(checkpoint, me)
    snapshot.make_room(buffers, range(len(places)))
    for index, (name, start, length, checksum) in enumerate(places):
        with reading(checkpoint / name), (checkpoint / name).open("rb") as file:
            file.seek(start)
            saved = torch.load(io.BytesIO(file.read(length)), weights_only=True)
            snapshot.tensor(index).copy_(saved)
            if zlib.crc32(snapshot.blocks[index].view) != checksum:
                raise ValueError(f"{snapshot.parts[index].path} fails its checksum")
    return snapshot


def _locate(folder: Path, rank: int) -> tuple[Snapshot, list[tuple[str, int, int, int]]]:
    """A worker's snapshot without its blocks, and each part's file, start, length and checksum."""
    with reading(path := folder / _listing_name(rank)):
        listing = json.loads(path.read_bytes())
        if listing["version"] > _VERSION:
            raise TrainerError(f"{path} is from a newer release; upgrade nvl.trainer")
        snapshot, places = Snapshot.from_header(listing["header"]), listing["places"]
        shared = {}
        if None in places:
            twin, twins_places = _locate(folder, listing["twin"])
            shared = dict(zip(identities(twin), twins_places, strict=True))
        return snapshot, [
            (_data_name(rank), place[0], place[1], place[2]) if place else shared[identity]
            for place, identity in zip(places, identities(snapshot), strict=True)
        ]


def identities(snapshot: Snapshot) -> list[str]:
    """By part, what it has in common only with one that can be read in its place."""
    return [*map(_identity, snapshot.parts, snapshot.digests)]


def _identity(part: Part, digest: str) -> str:
    return digest and f"{digest} {part.dtype} {part.shape}"


def _has_nan(tensor: torch.Tensor) -> bool:
    pieces = torch.split(tensor.flatten(), _PIECE_ITEMS) if tensor.is_floating_point() else ()
    return any(piece.isnan().any() for piece in pieces if piece.itemsize > 1)


def _data_name(rank: int) -> str:
    return f"__{rank}_0.distcp"


def _listing_name(rank: int) -> str:
    return f"rank-{rank}.json"
