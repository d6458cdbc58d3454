"""Running one training step as a two-phase commit.

A worker votes only when it holds the summed gradients, and applies them only when it has heard all
the votes. So if a failure lets just some workers apply a step, all the others are able to finish it
alone; and if it lets none, nothing has changed.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nvl.trainer import signals
from nvl.trainer.errors import TrainerError
from nvl.trainer.managed import data
from nvl.trainer.managed.gradients import Gradients
from nvl.trainer.managed.randomness import seeded
from nvl.trainer.managed.redo import RedoCheck
from nvl.trainer.managed.state import State
from nvl.trainer.meeting.mesh import Mesh


@dataclass(frozen=True)
class Batch:
    """What the loss function is asked for."""

    #: From 1.
    step: int
    #: Of the step's whole batch, which is the same however the job is laid out.
    rows: slice
    device: torch.device
    #: Those rows of the loader's batch, if the Trainer has a loader.
    data: Any = None


@dataclass(frozen=True)
class Step:
    """A step that is over."""

    number: int
    #: The mean over the whole batch.
    loss: float
    #: Its loss or its gradient was not finite, so it left the model as it was.
    is_skipped: bool = False


#: Returns a mean, alone or with the number of things that it is a mean of.
Loss = Callable[[Batch], Tensor | tuple[Tensor, Tensor | float]]


class Votes(NamedTuple):
    loss: float
    #: What turns the summed gradients into the gradient of `loss`, and that gradient's norm.
    scale: float
    norm: float
    wants_checkpoint: bool
    wants_stop: bool
    #: Indexes of trained parameters that no replica used, which the optimiser must pass over.
    unused: list[int]


@dataclass
class Stepper:
    state: State
    loss: Loss
    batch_size: int
    microbatch_size: int | None
    max_gradient_norm: float | None
    schedulers: Sequence[torch.optim.lr_scheduler.LRScheduler]
    redo_check: RedoCheck = field(default_factory=RedoCheck)
    #: It has voted on the next step, and has not heard the outcome.
    is_in_doubt: bool = False
    last_votes: Votes | None = None

    def take_step(
        self, mesh: Mesh, gradients: Gradients, requests: Callable[[], tuple[bool, bool]]
    ) -> tuple[Step, Votes]:
        """`requests` says, just before the vote, whether this worker wants to save or to stop."""
        state, layout = self.state, mesh.layout
        state.begin_step()
        whole, count = self._next_data()
        rows, size = layout.rows(mesh.me, count), self.microbatch_size or self.batch_size
        passes = [rows[start : start + size] for start in range(0, len(rows), size)]
        if passes:
            self.redo_check.expect((state.step or 0) + 1, passes[0], mesh.peers.size)
        results = [self._backward(each, whole) for each in passes[:-1]]
        gradients.expect()
        results += [self._backward(each, whole) for each in passes[-1:]]
        used = gradients.finish()
        squares = gradients.share_of_squared_norm()
        if state.has_buffers and mesh.world.size > 1:
            state.share_buffers(mesh.world, layout.first_with_rows(count))
        mesh.transport.settle()

        loss = sum(float(each) for each, _ in results) / mesh.peers.size
        weight = sum(each for _, each in results) if mesh.peers.rank == 0 else 0
        mark = data.fingerprint(whole) if state.loader else 0
        ballot = [loss, weight, float(squares), mark, mark**2, *requests(), *used]
        # Workers that SIGTERM caught on either side of a vote would save parts of different steps.
        with signals.deferring_termination():
            self.is_in_doubt = True
            votes = self._count(mesh.control.sum(ballot), mesh.world.size)
            return self.apply(votes), votes

    def apply(self, votes: Votes) -> Step:
        is_skipped = not (math.isfinite(votes.loss) and math.isfinite(votes.norm))
        with self.state.changing():
            if is_skipped:
                self.state.skip_step()
            else:
                self._prepare_gradients(votes)
                self.state.apply_step()
            for scheduler in self.schedulers:
                scheduler.step()
            self.is_in_doubt, self.last_votes = False, votes
        return Step(self.state.step or 0, votes.loss, is_skipped)

    def resolve(self, mesh: Mesh) -> Step | None:
        """After a failure, finish the step that it cut short if any worker did, else undo it."""
        mine = -1 if self.state.step is None else self.state.step
        table = mesh.control.gather([mine, self.is_in_doubt])
        steps = [step for step, _ in table]
        latest = max(steps)
        behind = [latest - 1, True]
        if behind in table:
            # A plain tuple, since the receiver unpickles no classes.
            votes = mesh.control.broadcast(tuple(self.last_votes or ()), steps.index(latest))
            if table[mesh.me] == behind:
                return self.apply(Votes(*votes))
        self.is_in_doubt = False
        self.state.abandon_step()
        return None

    def rehearse(self) -> None:
        self._backward(range(1), self._next_data()[0])

    def _next_data(self) -> tuple[Any, int]:
        """The loader's whole batch, and the step's rows. The last of an epoch may be short."""
        if not self.state.loader:
            return None, self.batch_size
        whole = self.state.loader.take((self.state.step or 0) + 1, self.state.seed)
        return whole, data.count_rows(whole, self.batch_size)

    def _backward(self, rows: range, whole: Any) -> tuple[Tensor | float, float]:
        """Returns the pass's share of the loss, were all weights to add up to the batch's size."""
        step, device = (self.state.step or 0) + 1, self.state.device
        chosen = slice(rows.start, rows.stop)
        with seeded(self.state.seed, step, rows.start):
            result = self.loss(Batch(step, chosen, device, data.cut(whole, chosen, device)))
            mean, weight = _mean_and_weight(result, len(rows))
            self.redo_check.see(mean)
            if weight == 0:
                # The mean of nothing is NaN.
                return 0.0, 0.0
            weighted = mean * (weight / self.batch_size)
            torch.autograd.backward(weighted)
        return weighted.detach(), weight

    def _count(self, sums: list[float], voters: int) -> Votes:
        loss, weight, squares, marks, squared_marks, checkpoint, stop, *users = sums
        if int(marks) ** 2 != voters * int(squared_marks):
            step = (self.state.step or 0) + 1
            raise TrainerError(
                f"the loader gave the workers different batches for step {step}; it must give each "
                "the same whole batch, so use no DistributedSampler"
            )
        scale = self.batch_size / weight if weight else math.nan
        unused = [index for index, count in enumerate(users) if not count]
        norm = math.sqrt(squares) * scale
        return Votes(loss * scale, scale, norm, checkpoint > 0, stop > 0, unused)

    def _prepare_gradients(self, votes: Votes) -> None:
        trained = [each for each in self.state.parameters.values() if each.requires_grad]
        for index in votes.unused:
            trained[index].grad = None
        scale = votes.scale
        if self.max_gradient_norm is not None:
            # As in torch's clip_grad_norm_, but by the whole model's norm, which no worker holds.
            scale *= min(self.max_gradient_norm / (votes.norm + 1e-6), 1)
        if scale != 1:
            for parameter in trained:
                if parameter.grad is not None:
                    parameter.grad.mul_(scale)


def _mean_and_weight(result: object, rows: int) -> tuple[Tensor, float]:
    mean, weight = result if isinstance(result, tuple) and len(result) == 2 else (result, rows)
    if not isinstance(mean, Tensor) or mean.dim():
        raise TrainerError(
            "the loss function must return a scalar tensor, its rows' mean loss, alone or with a "
            "weight"
        )
    try:
        if not float(weight) < 0:
            return mean, float(weight)
    except (TypeError, ValueError, RuntimeError):
        pass
    raise TrainerError(f"the weight of a loss must be one number, 0 or more, not {weight!r:.80}")
