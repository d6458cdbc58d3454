"""Collectives among a generation's workers. One that fails raises `GenerationBroken`."""

import contextlib
import io
import itertools
import json
import pickle
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from nvl.trainer.errors import GenerationBroken, TrainerError
from nvl.trainer.transport import Transport

#: Torch wraps a cause in a source path before it, and advice after.
_WRAPPING = re.compile(r"^\[.*?\] |(\. |\n).*", re.DOTALL)


def broken_by(error: BaseException) -> GenerationBroken:
    """It has no traceback, which would keep an old model and its groups alive."""
    return GenerationBroken(_WRAPPING.sub("", str(error)) or type(error).__name__)


@contextlib.contextmanager
def communicating() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, OSError) as error:
        raise broken_by(error) from None


class Group:
    """Carries tensors, whose values may be invalid until all have voted on the `Control`.

    A group of one has no backend, and its collectives do nothing.
    """

    def __init__(self, transport: Transport, rank: int, size: int) -> None:
        """Its backend is the one that the transport connected last."""
        self.rank, self.size = rank, size
        self._transport = transport
        self._index = len(transport.backends) - 1

    @property
    def _backend(self) -> Any:
        self._transport.check()
        return self._transport.backends[self._index]

    def start_sum(self, tensor: Tensor) -> dist.Work:
        with communicating():
            work: dist.Work = self._backend.allreduce([tensor])
        return work

    def wait(self, work: dist.Work) -> None:
        with communicating():
            self._transport.wait(work)

    def sum(self, tensor: Tensor) -> Tensor:
        if self.size > 1:
            self.wait(self.start_sum(tensor))
        return tensor

    def broadcast(self, tensor: Tensor, root: int) -> Tensor:
        """Returns a new tensor: an abandoned collective may write to its own for a while yet."""
        copy = tensor.to(self._transport.device, copy=True).contiguous()
        if self.size > 1:
            with communicating():
                work = self._backend.broadcast(copy, root)
            self.wait(work)
        return copy

    # Gloo cannot poll a send or a receive, so call these two in `Mesh.in_thread`. They are for the
    # group of all workers.

    def send(self, value: Any, target: int) -> None:
        """Tensors go as they are, from device to device, after an outline of the rest."""
        tensors: list[Tensor] = []

        def outline(tensor: Tensor) -> Tensor:
            if not tensor.dim():
                return tensor.cpu()
            tensors.append(tensor)
            return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")

        data = encode(_map_tensors(outline, value))
        for part in (torch.tensor([len(data)]), data):
            self._transport.controls[0].send([part], target, 0).wait()
        for tensor in tensors:
            if tensor.numel():
                ready = tensor.to(self._transport.device).contiguous()
                self._backend.send([ready], target, 0).wait()

    def receive(self, source: int) -> Any:
        def fill(like: Tensor) -> Tensor:
            if not like.is_meta:
                return like
            tensor = torch.empty(like.shape, dtype=like.dtype, device=self._transport.device)
            if tensor.numel():
                self._backend.recv([tensor], source, 0).wait()
            return tensor

        length = torch.empty(1, dtype=torch.int64)
        self._transport.controls[0].recv([length], source, 0).wait()
        data = torch.empty(int(length), dtype=torch.uint8)
        self._transport.controls[0].recv([data], source, 0).wait()
        return _map_tensors(fill, decode(data))


class Control:
    """Carries the workers' votes, on a connection apart from those that carry tensors.

    A worker votes here only once its own collectives have ended, and it has aborted none. So a
    worker that has heard from all knows that its tensors are valid.
    """

    def __init__(self, transport: Transport, rank: int, size: int, index: int = 0) -> None:
        self._transport, self._rank, self._size, self._index = transport, rank, size, index

    def sum(self, numbers: Sequence[float]) -> list[float]:
        return self._sum(torch.tensor(numbers, dtype=torch.float64)).tolist()

    def gather(self, numbers: Sequence[int]) -> list[list[int]]:
        """Everyone's numbers, by rank. Nobody returns before all have called."""
        table = torch.zeros(self._size, len(numbers), dtype=torch.int64)
        table[self._rank] = torch.tensor(numbers)
        return self._sum(table).tolist()

    def barrier(self) -> None:
        self.gather([0])

    def broadcast(self, value: Any, root: int) -> Any:
        return self.share(value if self._rank == root else None)[root]

    def share(self, value: Any) -> list[Any]:
        """Everyone's value, by rank, as JSON gives it back."""
        data = json.dumps(value).encode()
        ends = [0, *itertools.accumulate(length for (length,) in self.gather([len(data)]))]
        joined = bytearray(ends[-1])
        joined[ends[self._rank] : ends[self._rank + 1]] = data
        self._sum(torch.frombuffer(joined, dtype=torch.uint8))
        return [json.loads(joined[start:end]) for start, end in itertools.pairwise(ends)]

    def _sum(self, tensor: Tensor) -> Tensor:
        with communicating():
            self._transport.settle()
        with self._transport.timing():
            return self._exchange(tensor)

    def _exchange(self, tensor: Tensor) -> Tensor:
        with communicating():
            self._transport.check()
            if self._size > 1:
                self._transport.poll(self._transport.controls[self._index].allreduce([tensor]))
        return tensor


class SideControl(Control):
    """For votes beside the next step. It does not wait for the device, which is busy with that."""

    def _sum(self, tensor: Tensor) -> Tensor:
        return self._exchange(tensor)


def check_serialisable(name: str, stateful: Any) -> None:
    try:
        decode(encode(stateful.state_dict()))
    except (pickle.PickleError, AttributeError, TypeError):
        raise TrainerError(
            f"{name} has no state_dict() made only of tensors and plain Python values"
        ) from None


def encode(value: Any) -> Tensor:
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return torch.frombuffer(bytearray(buffer.getvalue()), dtype=torch.uint8)


def decode(data: Tensor) -> Any:
    """Runs no code of the sender's."""
    content = bytearray(len(data))
    torch.frombuffer(content, dtype=torch.uint8).copy_(data)
    return torch.load(io.BytesIO(content), weights_only=True)


def _map_tensors(change: Callable[[Tensor], Tensor], value: Any) -> Any:
    if isinstance(value, Tensor):
        return change(value)
    if type(value) is dict:
        return {key: _map_tensors(change, item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_map_tensors(change, item) for item in value)
    return value
