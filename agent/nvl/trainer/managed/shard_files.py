"""The `Trainer`'s checkpoints. Any layout can load any other's.

Their contents are a stored format: common.pt, and shard-0-of-3.pt and so on.
"""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from nvl.trainer.commits.folder import Folder, durably, reading, unless_saved_meanwhile
from nvl.trainer.errors import TrainerError
from nvl.trainer.managed.state import State
from nvl.trainer.meeting.layout import Span, transfers
from nvl.trainer.meeting.mesh import Mesh


def save(folder: Folder, mesh: Mesh, state: State, generation: int) -> None:
    """Every worker calls this. The first replica writes, and all return once it is durable."""
    final = folder.final(state.step or 0, generation)
    draft = final.with_name(f"{final.name}.part")
    if mesh.me in mesh.layout.replica_of(0).workers:
        with folder.writing():
            folder.check_claim(generation)
            with unless_saved_meanwhile(final):
                draft.mkdir(exist_ok=True)
                _write_part(draft, state)
    mesh.control.barrier()
    if mesh.me == 0:
        with folder.writing():
            folder.publish(draft, final, generation)
    mesh.control.barrier()


def contribute(folder: Folder, state: State, generation: int, token: int) -> Path:
    """The first worker to offer a part writes it, and the one that adds the last publishes.

    Those with one `token` have had the same steps. Returns the draft.
    """
    position, count = state.span.place()
    final = folder.final(state.step or 0, generation)
    draft = final.with_name(f"{final.name}.{token:x}-{count}.part")
    with folder.writing():
        folder.check_claim(generation)
        with unless_saved_meanwhile(final), contextlib.suppress(FileExistsError):
            draft.mkdir(exist_ok=True)
            with _reserving(draft / f"{position}.taken"):
                if not final.exists():
                    _write_part(draft, state)
                if {_shard_name(n, count) for n in range(count)} <= {*os.listdir(draft)}:
                    folder.publish(draft, final, generation)
        if final.exists():
            shutil.rmtree(draft, ignore_errors=True)
    return draft


def is_being_written(draft: Path) -> bool:
    try:
        names = {*os.listdir(draft)}
    except OSError:
        return False
    taken = sum(name.endswith(".taken") for name in names)
    written = sum(name.startswith("shard-") for name in names)
    return taken > written or (taken > 0 and _shard_name(0, written) in names)


def load(folder: Path, state: State, span: Span, **changes: object) -> None:
    if (folder / ".metadata").exists():
        raise TrainerError(f"the checkpoint {folder} was not written by the Trainer")
    common = _read(folder / "common.pt")
    if not (isinstance(common, dict) and {"outline", "shards"} <= common.keys()):
        raise TrainerError(f"the checkpoint {folder} was not written by nvl.trainer")
    state.check_fit(common["outline"], f"the checkpoint {folder}")
    count = common["shards"]
    held = {index: Span.nth(index, count) for index in range(count)}
    shards = [
        state.cut(_read(folder / _shard_name(source, count)), held[source], part)
        for source, _, part in transfers(held, {count: span}) or ()
    ]
    state.load(common | changes, shards, span)


@contextlib.contextmanager
def _reserving(mark: Path) -> Iterator[None]:
    mark.touch(exist_ok=False)
    try:
        yield
    except BaseException:
        mark.unlink(missing_ok=True)
        raise


def _write_part(draft: Path, state: State) -> None:
    """A shard's name appears last, and shows that all of its worker's part is there."""
    position, count = state.span.place()
    if position == 0:
        _write(draft / "common.pt", state.common() | {"shards": count})
    _write(unnamed := draft / f"{position}.writing", state.shard(state.span))
    unnamed.replace(draft / _shard_name(position, count))


def _shard_name(index: int, count: int) -> str:
    return f"shard-{index}-of-{count}.pt"


def _write(path: Path, content: object) -> None:
    with durably(path) as file:
        torch.save(content, file)


def _read(path: Path) -> Any:
    with reading(path):
        return torch.load(path, map_location="cpu", weights_only=True)
