"""Giving each step one batch of a loader: the same on every worker, and again if it is redone."""

import copy
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, RandomSampler, SequentialSampler

from nvl.trainer.errors import TrainerError
from nvl.trainer.managed.randomness import seeded
from nvl.trainer.meeting.group import check_serialisable

_END = object()


class Loader:
    def __init__(self, source: Iterable[Any]) -> None:
        if not isinstance(source, Iterable):
            raise TrainerError(f"loader must be iterable, and a {type(source).__name__} is not")
        self._source: Any = source
        self._has_state = hasattr(source, "state_dict") and hasattr(source, "load_state_dict")
        # A DataLoader's own generator moves on with each epoch.
        owners = source, getattr(source, "sampler", None)
        generators = (getattr(owner, "generator", None) for owner in owners)
        self._first_states = {
            g: g.get_state() for g in generators if isinstance(g, torch.Generator)
        }
        self._batches: Iterator[Any] = iter(())
        self._taken, self._seed = 0, 0
        self._batch: Any = None
        self._place_after_batch: Any = None
        #: The source's state after the last finished step, if it has one.
        self.place: Any = None

    def take(self, step: int, seed: int) -> Any:
        # A spare rehearses before it knows the job's seed.
        is_stale = seed != self._seed and not isinstance(self._source, Iterator)
        if is_stale or not step - 1 <= self._taken <= step:
            self._go_near(step, seed, is_stale=is_stale)
        while self._taken < step:
            self._batch = self._next()
        if self._has_state:
            if self._place_after_batch is None:
                check_serialisable("the loader", self._source)
            self._place_after_batch = copy.deepcopy(self._source.state_dict())
        return self._batch

    def finish_step(self) -> None:
        self.place = self._place_after_batch

    def _go_near(self, step: int, seed: int, *, is_stale: bool) -> None:
        self._seed = seed
        if self._has_state and self.place is not None:
            self._source.load_state_dict(copy.deepcopy(self.place))
            with seeded(seed, step):
                self._batches, self._taken = iter(self._source), step - 1
        elif is_stale or self._taken > step:
            if isinstance(self._source, Iterator):
                raise TrainerError(f"the loader is an iterator, and cannot go back to step {step}")
            for generator, state in self._first_states.items():
                generator.set_state(state)
            self._batches, self._taken = iter(()), 0
        self._pass_over_epochs(step)

    def _pass_over_epochs(self, step: int) -> None:
        """The step that begins an epoch seeds its order, so earlier epochs need not be read."""
        source = self._source
        if (
            type(source) is DataLoader
            and type(source.sampler) in (RandomSampler, SequentialSampler)
            and source.batch_size is not None
            and not (source.persistent_workers or self._first_states)
            and len(source)
            and (first := (step - 1) // len(source) * len(source)) > self._taken
        ):
            self._batches, self._taken = iter(()), first

    def _next(self) -> Any:
        with seeded(self._seed, self._taken + 1):
            if (batch := next(self._batches, _END)) is _END:
                self._batches = iter(self._source)
                batch = next(self._batches, _END)
        if batch is _END:
            raise TrainerError(f"the loader has no batch for step {self._taken + 1}")
        self._taken += 1
        return batch


def count_rows(batch: Any, most: int) -> int:
    counts = sorted({len(column) for column in _columns(batch)})
    if len(counts) != 1 or not 0 < counts[0] <= most:
        raise TrainerError(
            f"each tensor or list in a batch of the loader must have the same number of rows, from "
            f"1 to batch_size ({most}), and these have {counts}"
        )
    return counts[0]


def cut(batch: Any, rows: slice, device: torch.device) -> Any:
    """Tensors are copied, since `loss` may change them and then be asked for the step again."""
    if _is_column(batch):
        part = batch[rows]
        return part.to(device, copy=True) if isinstance(part, Tensor) else copy.copy(part)
    if isinstance(batch, Mapping):
        return {key: cut(each, rows, device) for key, each in batch.items()}
    if isinstance(batch, list | tuple):
        return getattr(batch, "_make", type(batch))(cut(each, rows, device) for each in batch)
    return batch


def fingerprint(batch: Any) -> int:
    """Small enough that a sum of squares is exact in a double."""
    samples = [
        sample(column).tolist() if isinstance(column, Tensor) else _plain(column)
        for column in _columns(batch)
    ]
    return zlib.crc32(ascii(samples).encode()) % 2**18


def sample(tensor: Tensor, count: int = 256) -> Tensor:
    # An odd stride seldom keeps to one column.
    return tensor.detach().flatten()[:: tensor.numel() // count | 1].clone()


def _plain(column: Any) -> Any:
    """Other objects print their addresses, which differ between workers."""
    if hasattr(column, "flat"):
        column = column.flat[:: column.size // 256 | 1].tolist()
    return [each for each in column if isinstance(each, str | bytes | int | float)]


def _is_column(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return bool(value) and all(isinstance(each, str | bytes | int | float) for each in value)
    return bool(getattr(value, "shape", ()))


def _columns(batch: Any) -> Iterator[Any]:
    if _is_column(batch):
        yield batch
    elif isinstance(batch, Mapping | list | tuple):
        for each in batch.values() if isinstance(batch, Mapping) else batch:
            yield from _columns(each)
