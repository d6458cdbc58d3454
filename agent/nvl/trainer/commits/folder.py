"""A shared folder of checkpoints: who may write there, and which are finished.

The folder's contents are a stored format:

job                               the name of the job that the folder belongs to
generation.JOB_ID                 the job's newest generation to have claimed the folder
step-000000040.generation-2/      a checkpoint, as `shard_files` or `dcp_files` writes it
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
from typing import BinaryIO

from nvl.trainer.errors import TrainerError
from nvl.trainer.meeting.job import Job
from nvl.trainer.meeting.mesh import Mesh

_NAME = re.compile(r"step-(\d+)\.generation-(\d+)(\..*part)?")
#: A checkpoint that has this file holds a NaN. It never takes the place of the last that does not.
NAN_MARK = "has-nan"


class Folder:
    def __init__(self, path: Path, keep_count: int | None) -> None:
        self.path, self._keep_count = path, keep_count
        self._claim, self._owner = path / "generation", path / "job"
        self._job_name = ""

    def claim(self, job: Job, mesh: Mesh, origin: Path | None) -> Path | None:
        """From now on, the job's older generations save nothing, and nor does any other job.

        Returns the `origin` to resume from. If that is this folder, the job takes it over.
        """
        takes_over = origin is not None and origin.resolve() == self.path.resolve()
        # Each job has its own, so that one which is submitted again can begin at 1.
        self._claim = self.path / f"generation.{job.id}".rstrip(".")
        self._job_name = job.name
        with self.writing():
            if mesh.me == 0:
                self.path.mkdir(parents=True, exist_ok=True)
                if job.name and takes_over:
                    _replace_text(self._owner, job.name)
                elif job.name:
                    with contextlib.suppress(FileExistsError), self._owner.open("x") as file:
                        file.write(f"{job.name}\n")
                self.check_claim(job.generation)
                if job.generation:
                    _replace_text(self._claim, str(job.generation))
            elif not takes_over:
                self._check_owner()
        return None if takes_over else origin

    def latest(self) -> str | None:
        finished = _listed(self.path, finished=True)
        return finished[-1].name if finished else None

    def has(self, step: int, generation: int) -> bool:
        return os.path.isdir(self.final(step, generation))

    def final(self, step: int, generation: int) -> Path:
        return self.path / f"step-{step:09}.generation-{generation}"

    def publish(self, draft: Path, final: Path, generation: int) -> None:
        try:
            self.check_claim(generation)
        except TrainerError:
            shutil.rmtree(draft, ignore_errors=True)
            raise
        with unless_saved_meanwhile(final):
            _sync(draft)
            draft.rename(final)
        _sync(self.path)
        for mark in final.glob("*.taken"):
            mark.unlink(missing_ok=True)
        surplus = _listed(self.path, finished=True)[: -self._keep_count] if self._keep_count else []
        sound = [
            each for each in _listed(self.path, finished=True) if not (each / NAN_MARK).exists()
        ]
        for old in surplus + _listed(self.path, finished=False):
            if old not in (final, *sound[-1:]) and _order(old) <= _order(final):
                shutil.rmtree(old, ignore_errors=True)

    def _check_owner(self) -> None:
        """Outside nvlctl a run has no name, and may use any folder."""
        with contextlib.suppress(FileNotFoundError):
            owner = self._owner.read_text("utf-8-sig", "replace").strip()
            if self._job_name and owner not in ("", self._job_name):
                raise TrainerError(
                    f"the checkpoint folder {self.path} belongs to the job {owner!r:.80}, and this "
                    f"is {self._job_name!r}; give it a folder of its own, or pass "
                    f"resume_from={str(self.path)!r} to go on from that job's last checkpoint"
                )

    def check_claim(self, generation: int) -> None:
        """Outside nvlctl the generation is 0. With no readable claim, names keep saves apart."""
        self._check_owner()
        with contextlib.suppress(FileNotFoundError, ValueError):
            if 0 < generation < (owner := int(self._claim.read_text())):
                raise TrainerError(
                    f"generation {generation} may not save to {self.path}, which generation "
                    f"{owner} has claimed"
                )

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        try:
            yield
        except (OSError, RuntimeError) as error:
            raise TrainerError(f"cannot write checkpoints to {self.path}: {error}") from None


def find(origin: Path) -> Path:
    """`origin` is a checkpoint, or a folder of them."""
    try:
        if any((origin / name).exists() for name in ("common.pt", ".metadata")):
            return origin
        return _listed(origin, finished=True)[-1]
    except (OSError, IndexError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it has no checkpoint"
        raise TrainerError(f"cannot resume from {origin}: {cause}") from None


def step_of(checkpoint: Path) -> int:
    """0 if its name does not say."""
    return int(found[1]) if (found := _NAME.fullmatch(checkpoint.name)) else 0


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Around the use of one of a checkpoint's files."""
    try:
        yield
    except FileNotFoundError:
        raise TrainerError(f"{path} is missing; all nodes must share its folder") from None
    except (OSError, RuntimeError, EOFError, LookupError, ValueError, pickle.PickleError) as error:
        cause = str(error).partition("\n")[0] or type(error).__name__
        raise TrainerError(
            f"{path} is damaged ({cause}); remove {path.parent.name} to use the one before it"
        ) from None


@contextlib.contextmanager
def durably(path: Path) -> Iterator[BinaryIO]:
    with path.open("wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


def _listed(folder: Path, *, finished: bool) -> list[Path]:
    matches = filter(None, map(_NAME.fullmatch, os.listdir(folder)))
    return sorted((folder / m[0] for m in matches if finished != bool(m[3])), key=_order)


def _order(path: Path) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", path.name)[:2]]


@contextlib.contextmanager
def unless_saved_meanwhile(final: Path) -> Iterator[None]:
    """Another worker, such as one that got SIGTERM, may publish the step and remove our draft."""
    try:
        yield
    except (OSError, RuntimeError):
        if not final.is_dir():
            raise


def _replace_text(path: Path, text: str) -> None:
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    draft.write_text(f"{text}\n")
    draft.replace(path)


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
