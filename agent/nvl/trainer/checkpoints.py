"""Writing and loading checkpoints in a shared folder. Any layout can load any other's.

The folder's contents are a stored format:

job                               the name of the job that the folder belongs to
generation.JOB_ID                 the job's newest generation to have claimed the folder
step-000000040.generation-2/      common.pt, and shard-0-of-3.pt and so on
step-000000050.generation-2.part/ one that is being written, or never was finished
"""

import contextlib
import os
import pickle
import re
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from nvl.trainer.errors import TrainerError
from nvl.trainer.layout import Span, transfers
from nvl.trainer.mesh import Mesh
from nvl.trainer.state import State

_NAME = re.compile(r"step-(\d+)\.generation-(\d+)(\..*part)?")


class Checkpoints:
    def __init__(self, path: Path, keep_count: int | None) -> None:
        self.path, self._keep_count = path, keep_count
        self._claim, self._owner = path / "generation", path / "job"
        self._job_name = ""

    def claim(
        self, generation: int, job_id: str, job_name: str, *, is_leader: bool, takes_over: bool
    ) -> None:
        """From now on, the job's older generations save nothing, and nor does any other job."""
        # Each job has its own, so that one which is submitted again can begin at 1.
        self._claim = self.path / f"generation.{job_id}".rstrip(".")
        self._job_name = job_name
        with self._writing():
            if is_leader:
                self.path.mkdir(parents=True, exist_ok=True)
                if job_name and takes_over:
                    _replace_text(self._owner, job_name)
                elif job_name:
                    with contextlib.suppress(FileExistsError), self._owner.open("x") as file:
                        file.write(f"{job_name}\n")
                self._check_claim(generation)
                if generation:
                    _replace_text(self._claim, str(generation))
            elif not takes_over:
                self._check_owner()

    def latest(self) -> str | None:
        finished = _listed(self.path, finished=True)
        return finished[-1].name if finished else None

    def has(self, step: int, generation: int) -> bool:
        return os.path.isdir(self._final(step, generation))

    def save(self, mesh: Mesh, state: State, generation: int) -> None:
        """Every worker calls this. The first replica writes, and all return once it is durable."""
        final = self._final(state.step or 0, generation)
        draft = final.with_name(f"{final.name}.part")
        if mesh.me in mesh.layout.replica_of(0).workers:
            with self._writing():
                self._check_claim(generation)
                with _unless_saved_meanwhile(final):
                    draft.mkdir(exist_ok=True)
                    _write_part(draft, state)
        mesh.control.barrier()
        if mesh.me == 0:
            with self._writing():
                self._publish(draft, final, generation)
        mesh.control.barrier()

    def contribute(self, state: State, generation: int, token: int) -> Path:
        """The first worker to offer a part writes it, and the one that adds the last publishes.

        Those with one `token` have had the same steps. Returns the draft.
        """
        position, count = state.span.place()
        final = self._final(state.step or 0, generation)
        draft = final.with_name(f"{final.name}.{token:x}-{count}.part")
        with self._writing():
            self._check_claim(generation)
            with _unless_saved_meanwhile(final), contextlib.suppress(FileExistsError):
                draft.mkdir(exist_ok=True)
                with _reserving(draft / f"{position}.taken"):
                    if not final.exists():
                        _write_part(draft, state)
                    if {_shard_name(n, count) for n in range(count)} <= {*os.listdir(draft)}:
                        self._publish(draft, final, generation)
            if final.exists():
                shutil.rmtree(draft, ignore_errors=True)
        return draft

    @staticmethod
    def is_being_written(draft: Path) -> bool:
        try:
            names = {*os.listdir(draft)}
        except OSError:
            return False
        taken = sum(name.endswith(".taken") for name in names)
        written = sum(name.startswith("shard-") for name in names)
        return taken > written or (taken > 0 and _shard_name(0, written) in names)

    def _final(self, step: int, generation: int) -> Path:
        return self.path / f"step-{step:09}.generation-{generation}"

    def _publish(self, draft: Path, final: Path, generation: int) -> None:
        try:
            self._check_claim(generation)
        except TrainerError:
            shutil.rmtree(draft, ignore_errors=True)
            raise
        with _unless_saved_meanwhile(final):
            _sync(draft)
            draft.rename(final)
        _sync(self.path)
        for mark in final.glob("*.taken"):
            mark.unlink(missing_ok=True)
        surplus = _listed(self.path, finished=True)[: -self._keep_count] if self._keep_count else []
        for old in surplus + _listed(self.path, finished=False):
            if old != final and _order(old) <= _order(final):
                shutil.rmtree(old, ignore_errors=True)

    def _check_owner(self) -> None:
        """Outside nvlctl a run has no name, and may use any folder."""
        with contextlib.suppress(FileNotFoundError):
            owner = self._owner.read_text("utf-8-sig", "replace").strip()
            if self._job_name and owner not in ("", self._job_name):
                raise TrainerError(
                    f"the checkpoint folder {self.path} belongs to the job {owner!r:.80}, and this "
                    f"is {self._job_name!r}; give it a folder of its own, or give the Trainer "
                    f"resume_from={str(self.path)!r} to go on from that job's last checkpoint"
                )

    def _check_claim(self, generation: int) -> None:
        """Outside nvlctl the generation is 0. With no readable claim, names keep saves apart."""
        self._check_owner()
        with contextlib.suppress(FileNotFoundError, ValueError):
            if 0 < generation < (owner := int(self._claim.read_text())):
                raise TrainerError(
                    f"generation {generation} may not save to {self.path}, which generation "
                    f"{owner} has claimed"
                )

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except (OSError, RuntimeError) as error:
            raise TrainerError(f"cannot write checkpoints to {self.path}: {error}") from None


def find(origin: Path) -> Path:
    """`origin` is a checkpoint, or a folder of them."""
    try:
        if (origin / "common.pt").exists():
            return origin
        return _listed(origin, finished=True)[-1]
    except (OSError, IndexError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it has no checkpoint"
        raise TrainerError(f"cannot resume from {origin}: {cause}") from None


def load(folder: Path, state: State, span: Span, **changes: object) -> None:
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


def _listed(folder: Path, *, finished: bool) -> list[Path]:
    matches = filter(None, map(_NAME.fullmatch, os.listdir(folder)))
    return sorted((folder / m[0] for m in matches if finished != bool(m[3])), key=_order)


def _order(path: Path) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", path.name)[:2]]


@contextlib.contextmanager
def _unless_saved_meanwhile(final: Path) -> Iterator[None]:
    """Another worker, such as one that got SIGTERM, may publish the step and remove our draft."""
    try:
        yield
    except (OSError, RuntimeError):
        if not final.is_dir():
            raise


@contextlib.contextmanager
def _reserving(mark: Path) -> Iterator[None]:
    mark.touch(exist_ok=False)
    try:
        yield
    except BaseException:
        mark.unlink(missing_ok=True)
        raise


def _replace_text(path: Path, text: str) -> None:
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    draft.write_text(f"{text}\n")
    draft.replace(path)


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
    with path.open("wb") as file:
        torch.save(content, file)
        file.flush()
        os.fsync(file.fileno())


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _read(path: Path) -> Any:
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except FileNotFoundError:
        raise TrainerError(f"{path} is missing; all nodes must share its folder") from None
    except (OSError, RuntimeError, EOFError, LookupError, ValueError, pickle.PickleError) as error:
        cause = str(error).partition("\n")[0] or type(error).__name__
        raise TrainerError(
            f"{path} is damaged ({cause}); remove {path.parent.name} to use the one before it"
        ) from None
