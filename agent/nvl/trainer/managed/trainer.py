"""The training loop: step, save when asked, and carry on in each new generation."""

import atexit
import contextlib
import functools
import os
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from nvl.trainer import devices, signals
from nvl.trainer.commits.folder import Folder
from nvl.trainer.errors import STOPPED_STATUS, GenerationBroken, TrainerError, log
from nvl.trainer.managed import preflight
from nvl.trainer.managed.data import Loader
from nvl.trainer.managed.gradients import Gradients
from nvl.trainer.managed.handover import hand_over
from nvl.trainer.managed.safety_net import SafetyNet
from nvl.trainer.managed.saving import Saver
from nvl.trainer.managed.state import State, Stateful
from nvl.trainer.managed.stepping import Loss, Step, Stepper
from nvl.trainer.meeting import default_group
from nvl.trainer.meeting.job import Job, local_rank
from nvl.trainer.meeting.layout import Span
from nvl.trainer.meeting.mesh import Mesh
from nvl.trainer.transport import Transport, default_for

T = TypeVar("T")

_POSITIVE = (
    "batch_size",
    "microbatch_size",
    "tensor_parallel",
    "checkpoint_every",
    "keep_checkpoints",
    "max_gradient_norm",
    "collective_seconds",
    "recovery_seconds",
)


@dataclass(eq=False)
class Trainer:
    """Build the model whole and on the CPU. docs/trainer.md explains each option."""

    model: nn.Module
    optimiser: Optimizer | Sequence[Optimizer]
    _: KW_ONLY
    #: Rows in a step, over all replicas.
    batch_size: int
    microbatch_size: int | None = None
    tensor_parallel: int = 1
    checkpoints: str | os.PathLike[str] | None = None
    checkpoint_every: int | None = None
    #: None keeps them all.
    keep_checkpoints: int | None = 2
    resume_from: str | os.PathLike[str] | None = None
    loader: Iterable[Any] | None = None
    scheduler: LRScheduler | Sequence[LRScheduler] | None = None
    #: Small things that travel with the model and are alike on all workers, such as a sampler.
    extras: Mapping[str, Stateful] = field(default_factory=dict)
    max_gradient_norm: float | None = None
    #: In a row.
    max_skipped_steps: int = 2
    seed: int | None = None
    device: torch.device | str | None = None
    #: What carries tensors, if not the device's own library.
    transport: type[Transport] | None = None
    collective_seconds: float = 600
    recovery_seconds: float = 300

    #: True on one worker of each generation.
    is_leader: bool = field(default=False, init=False)
    generation: int = field(default=0, init=False)
    #: Among the generation's workers.
    rank: int = field(default=0, init=False)
    world_size: int = field(default=1, init=False)

    def __post_init__(self) -> None:
        for name in _POSITIVE:
            if (value := getattr(self, name)) is not None and not value > 0:
                raise TrainerError(f"{name} must be above 0, not {value}")
        if self.checkpoint_every and self.checkpoints is None:
            raise TrainerError("checkpoint_every needs a folder: set checkpoints")
        if self.max_skipped_steps < 0:
            raise TrainerError(f"max_skipped_steps cannot be {self.max_skipped_steps}")
        optimisers, self._schedulers = _listed(self.optimiser), _listed(self.scheduler)
        preflight.check_parts(self.model, optimisers, self._schedulers)
        self.device = device = devices.take_device(self.device, local_rank())
        extras = dict(self.extras)
        for index, scheduler in enumerate(self._schedulers):
            extras[f"scheduler {index + 1}" if index else "scheduler"] = scheduler
        loader = None if self.loader is None else Loader(self.loader)
        self._state = State(self.model, optimisers, extras, loader, device, self.seed)
        self._state.check_group(self.tensor_parallel)
        path = self.checkpoints
        self._folder = None if path is None else Folder(Path(path), self.keep_checkpoints)
        self._saver: Saver | None = None
        self._mesh: Mesh | None = None
        signals.handle_warnings()

    def run(self, loss: Loss, steps: int) -> Iterator[Step]:
        """Train up to step `steps`, and yield each step once it is over.

        `loss` returns the mean over its rows, and may be asked for a step again. The loop's body
        must leave the model, the optimiser and the extras as they are.
        """
        state = self._state
        if self.seed is None and state.step is None:
            state.seed = torch.initial_seed()
        stepper = Stepper(
            state,
            loss,
            self.batch_size,
            self.microbatch_size,
            self.max_gradient_norm,
            self._schedulers,
        )
        kind = self.transport or default_for(state.device)
        new_transport = functools.partial(kind, state.device, self.collective_seconds)
        job = Job(new_transport, self.tensor_parallel, self.recovery_seconds)
        self._net = SafetyNet(state)
        with contextlib.closing(self._net), contextlib.closing(job), self._lending_groups():
            if self.generation and job.is_elastic:
                # A replacement would join the second loop's collectives from inside its first.
                raise TrainerError("under nvlctl, run() may be called once; use one longer loop")
            if job.is_standby:
                job.reports.enter("warming")
                with state.rehearsal(Span.nth(0, self.tensor_parallel)):
                    stepper.rehearse()
                job.stand_by()
            saver = Saver(self._folder, state, job, self.checkpoint_every)
            try:
                with self._saving_at_the_end(saver):
                    yield from self._train_through_failures(job, stepper, saver, steps)
            except GeneratorExit:
                job.leave_early()
                raise
            job.leave_together()
        if (state.step or 0) < steps:
            raise SystemExit(STOPPED_STATUS)

    def save(self) -> None:
        """Save the step that has just ended, or else the one under way once it has.

        Any of the workers may call it.
        """
        if self._folder is None:
            raise TrainerError("save() needs a folder: set checkpoints")
        if self._state.step is None:
            raise TrainerError("save() has nothing to save before run() has begun")
        if self._saver and self._state.is_in_step:
            self._saver.ask_for(self._state.step + 1)
        elif self._saver:
            self._saver.save_alone(self.collective_seconds)

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """In the loop's body, on every worker. Torch's default process group is up inside it.

        If a node is lost meanwhile, the rest of the block is left out, and the loop recovers.
        """
        if (mesh := self._mesh) is None:
            raise TrainerError("evaluating() is for the body of the loop over run()")
        try:
            if not torch.distributed.is_initialized():
                default_group.open_for(mesh)
        except GenerationBroken:
            # A block cannot be left out whole, so it runs up to its first collective.
            mesh.transport.abort()
        try:
            yield
        except BaseException as error:
            is_over = mesh.transport.is_broken and isinstance(error, Exception)
            if not (mesh.membership and (is_over or default_group.has_broken(error))):
                raise
            mesh.transport.abort()

    @contextlib.contextmanager
    def _lending_groups(self) -> Iterator[None]:
        try:
            yield
        finally:
            self._leave_generation()

    def _leave_generation(self) -> None:
        if self._mesh:
            default_group.close(self._mesh, is_broken=True)
        self._mesh = None

    @contextlib.contextmanager
    def _saving_at_the_end(self, saver: Saver) -> Iterator[None]:
        """However the loop ends, unless the library itself has found something wrong."""
        at_once = functools.partial(saver.save_on_leaving, 0)
        # A script that keeps the generator in a variable does not close it by `break`.
        atexit.register(at_once)
        self._saver = saver
        try:
            with signals.before_terminating(at_once) if self._folder else contextlib.nullcontext():
                try:
                    yield
                except GeneratorExit:
                    saver.save_on_leaving(self.collective_seconds)
                    raise
                except TrainerError:
                    raise
                except BaseException:
                    at_once()
                    raise
        finally:
            self._saver = None
            atexit.unregister(at_once)

    def _train_through_failures(
        self, job: Job, stepper: Stepper, saver: Saver, steps: int
    ) -> Iterator[Step]:
        # A step that is finished during a recovery waits here until the model is whole again.
        finished: list[Step] = []
        while True:
            try:
                mesh = self._mesh = job.join_generation()
                mesh.form_groups()
                finished += filter(None, [stepper.resolve(mesh)])
                self._begin_generation(job, mesh, stepper, saver, steps)
                while finished:
                    yield self._checked(finished.pop())
                yield from self._train(job, mesh, stepper, saver, steps)
                return
            except GenerationBroken as broken:
                self._leave_generation()
                try:
                    job.await_next_generation(broken)
                except TrainerError:
                    # The restart that follows then loses no finished step.
                    saver.save_on_leaving(0)
                    raise

    def _begin_generation(
        self, job: Job, mesh: Mesh, stepper: Stepper, saver: Saver, steps: int
    ) -> None:
        state, folder = self._state, self._folder
        state.check_group(max(len(replica.workers) for replica in mesh.layout.replicas))
        self.is_leader, self.generation = mesh.me == 0, job.generation
        self.rank, self.world_size = mesh.me, mesh.size
        origin = None if self.resume_from is None else Path(self.resume_from)
        origin = folder.claim(job, mesh, origin) if folder else origin
        reached = max(step for (step,) in mesh.control.gather([state.step or 0]))
        source = hand_over(mesh, state, self._net.join(job, mesh), folder, origin)
        state.attach(mesh.peers, stepper.redo_check.see)
        saver.join(mesh, is_continued=source in ("replica", "commit"))
        job.mark_recovered()
        undone = max(0, reached - (state.step or 0)) * self._net.step_seconds
        job.reports.note_joined(state.step or 0, source, undone)
        log.info("generation %d begins after step %d (%s)", job.generation, state.step, source)
        if self.is_leader and source == "checkpoint" and (state.step or 0) >= steps:
            log.warning("no step is left to make, since the checkpoint is of step %d", state.step)

    def _train(
        self, job: Job, mesh: Mesh, stepper: Stepper, saver: Saver, steps: int
    ) -> Iterator[Step]:
        """Returns at the last step, or at the one on which all have agreed to stop."""

        def requests() -> tuple[bool, bool]:
            return saver.wants_checkpoint(), job.is_told_to_stop

        with contextlib.closing(Gradients(self._state, mesh)) as gradients:
            mesh.transport.take_waited_seconds()
            began = time.perf_counter()
            while (self._state.step or 0) < steps:
                step, votes = stepper.take_step(mesh, gradients, requests)
                ended = time.perf_counter()
                waited = mesh.transport.take_waited_seconds()
                job.reports.note_step(step.number, ended - began, waited)
                began = ended
                yield self._checked(step)
                if votes.wants_stop or step.number == steps:
                    break
                self._net.offer()
                if saver.is_due() or votes.wants_checkpoint:
                    if request := saver.save_together(mesh):
                        job.pause_after_checkpoint(request)
                        mesh.transport.check()
                    mesh.transport.take_waited_seconds()
                    began = time.perf_counter()
        saver.save_together(mesh)

    def _checked(self, step: Step) -> Step:
        if step.is_skipped:
            cause = f"its loss or its gradient is not finite (the loss is {step.loss:g})"
            if (count := self._state.skipped) > self.max_skipped_steps:
                raise TrainerError(
                    f"step {step.number} cannot be applied, as {cause}; that makes {count} in a "
                    f"row, and max_skipped_steps is {self.max_skipped_steps}"
                )
            if self.is_leader:
                log.warning("step %d was skipped, as %s", step.number, cause)
        return step


def _listed(given: T | Sequence[T] | None) -> list[T]:
    if given is None:
        return []
    return list(given) if isinstance(given, Sequence) else [given]
