"""The script's side of one generation: `restore` and `commit`."""

import operator
import time
import weakref
from dataclasses import dataclass, field
from typing import Any

import torch

from nvl.trainer.commits import memory
from nvl.trainer.commits.commits import Commits
from nvl.trainer.commits.copies import places_of
from nvl.trainer.commits.snapshots import Part, Snapshot
from nvl.trainer.errors import TrainerError, say
from nvl.trainer.meeting import default_group
from nvl.trainer.meeting.job import Job
from nvl.trainer.meeting.mesh import Mesh
from nvl.trainer.own_loop.statefuls import Statefuls

#: A loop is taken never to commit after this many steps of an optimiser.
_MOST_STEPS = 1000
_NEVER = "call run.commit(step) after each step"


@dataclass
class Past:
    """What this process knows of earlier generations."""

    #: The last step that was finished, and how often a commit was last said to come.
    reached: int = 0
    interval: int = 0
    parameters: list[weakref.ref[torch.Tensor]] = field(default_factory=list)

    @property
    def has_old_model(self) -> bool:
        return any(each() is not None for each in self.parameters)


class Run:
    """What `recoverable` passes to the script's function."""

    def __init__(
        self, job: Job, mesh: Mesh, commits: Commits, start: Snapshot | None, past: Past
    ) -> None:
        #: 0 outside nvlctl.
        self.generation = job.generation
        self.device = mesh.transport.device
        self.has_checkpoints = commits.pace.has_folder
        #: The last step that is done.
        self.step = start.tag.step if start else 0
        self._job, self._mesh, self._commits = job, mesh, commits
        self._start, self._past = start, past
        self._statefuls: Statefuls | None = None
        #: Until the run's first commit, its loop and its needs are checked.
        self._is_unchecked = not (start and past.reached)
        #: Whether to commit `step` when the function returns, and its weights' version.
        self._saves_last_step, self._version = self.has_checkpoints, 0
        self._hooks: list[torch.utils.hooks.RemovableHandle] = []
        self._optimiser_steps, self._stepped_at = 0, time.perf_counter()

    @property
    def interval(self) -> int | None:
        """The steps between commits. None until that has been measured."""
        return self._commits.pace.interval

    def restore(self, **state: Any) -> int:
        """Load the last commit into these objects, and return its step. That is 0 at the start."""
        if self._statefuls:
            raise TrainerError("run.restore was called twice; give it the whole state in one call")
        if not state:
            raise TrainerError("run.restore needs the state by name, as in restore(model=model)")
        default_group.check_members(self._mesh, start=1)
        statefuls = self._statefuls = Statefuls(state, self.device)
        if self._start:
            statefuls.load(self._start)
        else:
            self._check_fresh(statefuls)
        if self._is_unchecked:
            self._hooks = [o.register_step_post_hook(self._count) for o in statefuls.optimisers[:1]]
        self._start, self._past.parameters = None, [*map(weakref.ref, statefuls.parameters)]
        self._stepped_at = time.perf_counter()
        return self.step

    def commit(self, step: int, *, save: bool = False) -> None:
        """Call on every rank after each step. With `save`, this step also goes to disk."""
        if self._statefuls is None:
            raise TrainerError("call run.restore before run.commit, to say what the state is")
        step = self._checked(step)
        if save and not self.has_checkpoints:
            raise TrainerError("save=True needs a folder: pass checkpoints to recoverable")
        while self._hooks:
            self._hooks.pop().remove()
        self._mesh.transport.check()
        if self._is_unchecked:
            self._is_unchecked, parts = False, self._statefuls.parts()
            if self._commits.pace.is_wanted and not self._past.reached:
                self._check_memory(parts)
        now = time.perf_counter()
        self._job.reports.note_step(step, (now - self._stepped_at) / (step - self.step), 0)
        self.step, self._past.reached, self._stepped_at = step, step, now
        self._commits.offer(step, self._statefuls.capture, saves=save)
        if self._saves_last_step:
            self._version = self._statefuls.version
        self._tell_interval()

    def saved(self, name: str) -> Any:
        """What `restore` will load under that name, without its tensors. None at the start."""
        return self._start.value(lambda *_: None).get(name) if self._start else None

    def _confirm(self) -> None:
        self._commits.confirm()

    def _finish(self) -> None:
        statefuls, pace = self._statefuls, self._commits.pace
        if statefuls and self._saves_last_step and statefuls.version == self._version:
            self._commits.finish(self.step, statefuls.capture)
        else:
            self._commits.finish(self.step, None)
        if self._saves_last_step and self._mesh.me == 0 and pace.committed < self.step:
            say(
                f"the weights were changed after step {self.step:,}, so the last checkpoint is of "
                f"step {pace.committed:,}; commit the last step with save=True"
            )
        if not self.step:
            raise TrainerError(f"the function has returned without ever committing; {_NEVER}")

    def _checked(self, step: Any) -> int:
        try:
            number = operator.index(step)
        except TypeError:
            number = 0
        if not self.step < number < 2**63:
            raise TrainerError(
                f"run.commit was given {step!r:.80}, and needs a whole number above {self.step}, "
                "the last step that is done; count on from what run.restore returns"
            )
        return number

    def _count(self, *_: object) -> None:
        self._optimiser_steps += 1
        if self._optimiser_steps >= _MOST_STEPS:
            raise TrainerError(
                f"the loop has made {_MOST_STEPS:,} steps and never committed; {_NEVER}"
            )

    def _check_fresh(self, statefuls: Statefuls) -> None:
        old = {id(each()) for each in self._past.parameters}
        if any(id(parameter) in old for parameter in statefuls.parameters):
            raise TrainerError(
                "no commit or checkpoint is left, and the model has been trained since it was "
                "built; build it inside the function, so that it can start afresh"
            )

    def _check_memory(self, parts: list[Part]) -> None:
        mesh, size = self._mesh, sum(part.size for part in parts)
        workers = sum(
            each.node == mesh.layout.workers[mesh.me].node for each in mesh.layout.workers
        )
        own = (2 + self.has_checkpoints) * size
        held = (
            (sum(part.size for part in parts if part.is_unique), size)
            if places_of(mesh)
            else (0, 0)
        )
        least, most = (workers * (own + 2 * each) for each in held)
        had = workers * sum(buffer.size for buffer in self._commits.copies.buffers.all)
        memory.check_room(least - had, f"commits of {memory.in_units(size)} for each worker need")
        if mesh.me == 0:
            worst = f", or {memory.in_units(most)} if the workers' states all differ"
            need = f"commits need {memory.in_units(least)} of host memory on each node"
            say(need + worst * (most > 1.05 * least))

    def _tell_interval(self) -> None:
        pace, told = self._commits.pace, self._past.interval
        interval = pace.interval if pace.is_wanted and not pace.every else None
        if interval and self._mesh.me == 0 and not told / 2 <= interval <= told * 2:
            self._past.interval, (step, cost, *_) = interval, pace.measures
            say(
                f"committing every {f'{interval:,} steps' if interval > 1 else 'step'} "
                f"({interval * step:.3g} s), since a commit costs {cost:.3g} s"
            )
