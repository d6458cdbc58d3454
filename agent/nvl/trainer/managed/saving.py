"""Deciding when to save a checkpoint, and whether all workers save together or one alone."""

import secrets
import time

from nvl.trainer import signals
from nvl.trainer.commits.folder import Folder
from nvl.trainer.errors import TrainerError, log
from nvl.trainer.managed import shard_files
from nvl.trainer.managed.state import State
from nvl.trainer.meeting.job import Job
from nvl.trainer.meeting.mesh import Mesh

_POLL_SECONDS = 0.02


class Saver:
    """Lasts for one call of `run`."""

    def __init__(self, folder: Folder | None, state: State, job: Job, every: int | None) -> None:
        self._folder, self._state, self._job, self._every = folder, state, job, every
        #: The last step known to be saved.
        self._saved_step = 0
        #: A step that the script wanted saved.
        self._wanted_step: int | None = None
        self._mesh: Mesh | None = None
        self._generation = self._token = 0

    def join(self, mesh: Mesh, *, is_continued: bool) -> None:
        known = mesh.control.gather(
            [self._job.answered_request, self._saved_step, secrets.randbits(32)]
        )
        self._job.answered_request, saved_step, self._token = map(max, zip(*known, strict=True))
        self._saved_step = saved_step if is_continued else self._state.step or 0
        self._mesh, self._generation = mesh, self._job.generation

    def ask_for(self, step: int) -> None:
        """Unless that step is saved by the next vote, all workers save after the vote."""
        self._wanted_step = step

    def wants_checkpoint(self) -> bool:
        if self._wanted_step is not None and self._is_saved(self._wanted_step):
            self._wanted_step = None
        return (
            self._job.checkpoint_request > self._job.answered_request
            or self._wanted_step is not None
        )

    def is_due(self) -> bool:
        """One that a failure cut short is still due. None is while steps are being skipped."""
        step, every = self._state.step or 0, self._every
        return bool(every and step // every > self._saved_step // every and not self._state.skipped)

    def save_together(self, mesh: Mesh) -> int | None:
        """Returns the request of nvlctl's that this has answered, if any."""
        began, job, step = time.perf_counter(), self._job, self._state.step or 0
        bad_tensor = self._state.not_finite()
        # Agents hear of a request at different times, and one checkpoint answers them all.
        table = mesh.control.gather(
            [job.checkpoint_request, self._is_saved(step), bool(bad_tensor)]
        )
        request, is_saved, has_bad_tensor = map(max, zip(*table, strict=True))
        if has_bad_tensor:
            raise _not_finite(bad_tensor or "another worker's part of the model", step)
        is_new = request > self._job.answered_request
        if self._folder:
            job.reports.enter("saving")
            if not is_saved:
                shard_files.save(self._folder, mesh, self._state, job.generation)
            job.reports.note_checkpoint(request, time.perf_counter() - began)
        elif is_new or job.is_told_to_stop:
            log.warning("nvlctl asked for a checkpoint, but the Trainer has no folder for them")
        self._job.answered_request, self._saved_step, self._wanted_step = request, step, None
        return request if is_new and self._folder else None

    def save_alone(self, patience_seconds: float) -> None:
        """Uses no collective, so any worker may call it. It waits only for others' writing."""
        began, state, step = time.perf_counter(), self._state, self._state.step or 0
        if not (self._folder and self._mesh) or state.is_half_changed or self._is_saved(step):
            return
        if bad_tensor := state.not_finite():
            raise _not_finite(bad_tensor, step)
        # The other parts of a split model come only if their holders save too.
        self.ask_for(step)
        self._job.reports.enter("saving")
        with signals.deferring_termination():
            draft = shard_files.contribute(self._folder, state, self._generation, self._token)
        while (
            time.perf_counter() - began < patience_seconds
            and not self._mesh.transport.is_severed
            and shard_files.is_being_written(draft)
        ):
            time.sleep(_POLL_SECONDS)
        if self._is_saved(step):
            self._job.reports.note_checkpoint(
                self._job.answered_request, time.perf_counter() - began
            )
        else:
            self._job.reports.enter("training")

    def save_on_leaving(self, patience_seconds: float) -> None:
        """An error here would hide why the loop ended, or be dropped with its generator."""
        if not (self._folder and self._mesh):
            return
        try:
            if self._state.is_in_step:
                self._mesh.transport.abort()
                self._state.abandon_step()
            self.save_alone(patience_seconds)
        except (TrainerError, RuntimeError) as error:
            log.error("step %s was not saved: %s", self._state.step, error)

    def _is_saved(self, step: int) -> bool:
        return step == self._saved_step or bool(
            self._folder and self._folder.has(step, self._generation)
        )


def _not_finite(what: str, step: int) -> TrainerError:
    return TrainerError(f"{what} is not finite after step {step}; the checkpoints are as they were")
