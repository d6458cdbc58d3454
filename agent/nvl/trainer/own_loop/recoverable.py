"""Running a script's own function in each generation of its job."""

import contextlib
import functools
import gc
import importlib
import os
import sys
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar, overload

import torch
import torch.distributed as dist

from nvl.trainer import devices, signals
from nvl.trainer.commits.commits import Commits
from nvl.trainer.commits.copies import Copies
from nvl.trainer.commits.folder import Folder
from nvl.trainer.commits.pace import Measures, Pace
from nvl.trainer.errors import TrainerError
from nvl.trainer.meeting import default_group
from nvl.trainer.meeting.group import broken_by
from nvl.trainer.meeting.job import Job, local_rank
from nvl.trainer.meeting.mesh import Mesh
from nvl.trainer.own_loop import beginning
from nvl.trainer.own_loop.escape import Escape
from nvl.trainer.own_loop.rehearsal import rehearse
from nvl.trainer.own_loop.run import Past, Run
from nvl.trainer.transport import Transport, default_for
from nvl.trainer.worker_memory import WorkerMemory

P = ParamSpec("P")
T = TypeVar("T")
Script = Callable[Concatenate[Run, P], T]

#: How long nvlctl has to find that a CUDA error was the hardware's doing.
_BLAME_SECONDS = 30
_COUNTS = ("every", "checkpoint_every", "keep_checkpoints")


@dataclass(frozen=True)
class Options:
    """docs/recoverable.md explains each."""

    _: KW_ONLY
    every: int | None = None
    checkpoints: str | os.PathLike[str] | None = None
    checkpoint_every: int | None = None
    keep_checkpoints: int | None = 2
    resume_from: str | os.PathLike[str] | None = None
    device: torch.device | str | None = None
    transport: type[Transport] | None = None
    collective_seconds: float = 600
    recovery_seconds: float = 300

    def __post_init__(self) -> None:
        for name in (*_COUNTS, "collective_seconds", "recovery_seconds"):
            value, kind = getattr(self, name), int if name in _COUNTS else int | float
            if not ((value is None and name in _COUNTS) or (isinstance(value, kind) and value > 0)):
                what = "a whole number" if name in _COUNTS else "a number"
                raise TrainerError(f"{name} must be {what} above 0, not {value!r:.80}")
        if self.checkpoint_every and self.checkpoints is None:
            raise TrainerError("checkpoint_every needs a folder: set checkpoints")


@overload
def recoverable(function: Script[P, T], /) -> Callable[P, T]: ...
@overload
def recoverable(**options: Any) -> Callable[[Script[P, T]], Callable[P, T]]: ...
def recoverable(function: Any = None, /, **options: Any) -> Any:
    """The function gets a `Run` before its own arguments, and is entered again after a failure."""
    chosen = Options(**options)
    if not (function is None or callable(function)):
        raise TrainerError(f"recoverable takes its options by name, as in every={function!r:.80}")

    def decorate(script: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(script)
        def wrapper(*arguments: Any, **named: Any) -> Any:
            return _Worker(chosen).run(lambda run: script(run, *arguments, **named))

        return wrapper

    return decorate(function) if function else decorate


class _Worker:
    _has_run = False

    def __init__(self, options: Options) -> None:
        if dist.is_initialized():
            raise TrainerError("recoverable makes the process group; remove init_process_group")
        self._options, self._past = options, Past()
        self._pace: Pace | None = None
        self._device = devices.take_device(options.device, local_rank())
        kind = options.transport or default_for(self._device)
        self._new_transport = functools.partial(kind, self._device, options.collective_seconds)
        path = options.checkpoints
        self._folder = None if path is None else Folder(Path(path), options.keep_checkpoints)
        self._mesh: Mesh | None = None
        signals.handle_warnings()

    def run(self, script: Callable[[Run], T]) -> T:
        with contextlib.ExitStack() as stack:
            job = Job(self._new_transport, None, self._options.recovery_seconds)
            memory = stack.enter_context(contextlib.closing(WorkerMemory.inherit()))
            self._copies = stack.enter_context(contextlib.closing(Copies(memory)))
            stack.callback(setattr, memory, "generation", 0)
            stack.callback(job.close)
            stack.callback(self._leave, is_broken=True)
            self._check(job)
            self._escape = Escape(self._copies)
            job.on_look(self._escape.look)
            if job.is_standby:
                job.reports.enter("warming")
                rehearse(self._new_transport())
            # The collection that frees an old model is quick if it can pass over all that imports
            # have made. Any optimiser would make this one later.
            importlib.import_module("torch._dynamo")
            gc.freeze()
            stack.callback(gc.unfreeze)
            if job.is_standby:
                job.stand_by()
            return self._run_through_failures(job, script)

    def _check(self, job: Job) -> None:
        if job.is_degradable:
            raise TrainerError(
                "a recoverable function needs the same workers throughout; submit the job without "
                "--degradable, or use the Trainer"
            )
        if _Worker._has_run and job.is_elastic:
            # A replacement would join the second function's collectives from inside the first.
            raise TrainerError("under nvlctl, a process may call one recoverable function, once")
        _Worker._has_run = True

    def _run_through_failures(self, job: Job, script: Callable[[Run], T]) -> T:
        while True:
            try:
                return self._run_generation(job, script)
            except BaseException as error:
                if not self._is_recoverable(job, error):
                    raise
                broken = broken_by(error)
            job.report_losses()
            self._clear_up(job)
            job.await_next_generation(broken)

    def _run_generation(self, job: Job, script: Callable[[Run], T]) -> T:
        self._mesh = None
        mesh = self._mesh = job.join_generation()
        run = self._begin(job, mesh)
        default_group.open_for(mesh)
        # To build a model can take any time, and is no failure to recover.
        job.mark_recovered()
        stop = None
        try:
            with self._escape.in_script():
                result = script(run)
        except SystemExit as error:
            if error.code:
                raise
            stop = error
        run._finish()
        job.leave_together()
        self._leave(is_broken=False)
        if stop:
            raise stop
        return result

    def _begin(self, job: Job, mesh: Mesh) -> Run:
        options, folder, past = self._options, self._folder, self._past
        origin = None if options.resume_from is None else Path(options.resume_from)
        origin = folder.claim(job, mesh, origin) if folder else origin
        self._pace = pace = Pace(
            options.every,
            options.checkpoint_every,
            has_folder=folder is not None,
            is_wanted=job.is_elastic or folder is not None,
            measures=self._pace.measures if self._pace else Measures(),
        )
        control = mesh.side_control(is_apart=False)
        commits = Commits(job, mesh, control, self._copies, pace, folder, answers_nvlctl=True)
        past.reached = max(step for (step,) in control.gather([past.reached]))
        start = beginning.begin(job, mesh, control, commits, folder, origin, past.reached)
        return Run(job, mesh, commits, start, past)

    def _is_recoverable(self, job: Job, error: BaseException) -> bool:
        """Once a generation is over, any error may come of its aborted collectives."""
        if not job.is_elastic or isinstance(error, SystemExit | KeyboardInterrupt):
            return False
        is_over = job.latest_generation > job.generation
        if default_group.has_broken(error) or (is_over and not isinstance(error, TrainerError)):
            return True
        is_cuda = any(isinstance(e, torch.AcceleratorError) for e in default_group.causes_of(error))
        return is_cuda and job.has_next_generation(_BLAME_SECONDS)

    def _clear_up(self, job: Job) -> None:
        """The old model must be gone before the function builds a new one."""
        try:
            self._leave(is_broken=True)
            # Hugging Face keeps its ranks and its groups in these.
            if state := sys.modules.get("accelerate.state"):
                state.AcceleratorState._reset_state(reset_partial_state=True)
                state.GradientState._reset_state()
            gc.collect()
            if self._mesh:
                self._mesh.transport.check_device()
        except RuntimeError as error:
            self._restart(job, f"its device is of no more use: {broken_by(error)}")
        if not self._past.reached and self._past.has_old_model:
            self._restart(job, "its model was built outside the function, and has no commit yet")

    def _restart(self, job: Job, why: str) -> None:
        """Its new process must not join the generation that it was in."""
        if job.has_next_generation(self._options.recovery_seconds):
            self._escape.restart(why)
        raise TrainerError(f"this worker cannot go on, as {why}")

    def _leave(self, *, is_broken: bool) -> None:
        if self._mesh:
            default_group.close(self._mesh, is_broken=is_broken)
