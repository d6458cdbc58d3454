"""Summing gradients across replicas, while the backward pass still runs.

Between unequal groups nothing is gathered first. A worker cuts its gradients by lane, and sums
each piece with whoever holds that piece in the other replicas. So it sends no more bytes than it
would among equals, only more messages.
"""

import functools
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch import Tensor

from nvl.trainer.errors import TrainerError
from nvl.trainer.managed.state import State
from nvl.trainer.meeting.group import Group
from nvl.trainer.meeting.layout import Span
from nvl.trainer.meeting.mesh import Mesh

_BUCKET_BYTES = 16 << 20


@dataclass
class _Message:
    group: Group
    #: None for parameters that are not split.
    span: Span | None
    flat: Tensor
    #: Views of `flat`, by parameter name.
    pieces: dict[str, Tensor]
    work: dist.Work | None = None


@dataclass
class _Bucket:
    names: list[str] = field(default_factory=list)
    size_bytes: int = 0
    messages: list[_Message] = field(default_factory=list)
    missing: set[str] = field(default_factory=set)


class Gradients:
    """Lasts for one generation, as do the buffers that its collectives write to."""

    def __init__(self, state: State, mesh: Mesh) -> None:
        self._state, self._mesh = state, mesh
        self._trained = {name: p for name, p in state.parameters.items() if p.requires_grad}
        self._buckets = [bucket for bucket in self._fill_buckets() if self._address(bucket)]
        self._started = len(self._buckets)
        self._is_last_pass = False
        self._unused: set[str] = set()
        self._hooks = [
            self._trained[name].register_post_accumulate_grad_hook(  # type: ignore[no-untyped-call]
                functools.partial(self._arrived, bucket, name)
            )
            for bucket in self._buckets
            for name in bucket.names
        ]

    def expect(self) -> None:
        """The next backward pass, if any, is this step's last."""
        self._started, self._is_last_pass = 0, True
        self._unused.clear()
        for bucket in self._buckets:
            bucket.missing = set(bucket.names)

    def finish(self) -> list[bool]:
        """Leaves every sum in its `grad`, and returns which parameters this worker used."""
        self._is_last_pass = False
        for name, parameter in self._trained.items():
            if parameter.grad is None:
                self._unused.add(name)
                parameter.grad = torch.zeros_like(parameter)
        for bucket in self._buckets[self._started :]:
            self._start(bucket)
        for bucket in self._buckets:
            for message in bucket.messages:
                assert message.work
                message.group.wait(message.work)
                message.work = None
                for name, piece in message.pieces.items():
                    if message.span or not self._trained[name].is_contiguous():
                        self._part(name, message.span).copy_(piece)
                    else:
                        self._trained[name].grad = piece
        return [name not in self._unused for name in self._trained]

    def share_of_squared_norm(self) -> Tensor:
        """Over all workers, these add up to that of the whole model's gradient."""
        mesh, total = self._mesh, torch.zeros((), dtype=torch.float64, device=self._state.device)
        kinds: dict[tuple[bool, torch.dtype], list[Tensor]] = {}
        for name in self._trained:
            gradient = self._trained[name].grad
            assert gradient is not None
            values = gradient.coalesce().values() if gradient.is_sparse else gradient
            kinds.setdefault((name in self._state.splits, values.dtype), []).append(values)
        for (is_split, dtype), gradients in kinds.items():
            # Halves would overflow.
            wide = torch.promote_types(dtype, torch.float32)
            squares = torch.stack(torch._foreach_norm(gradients, 2, dtype=wide)).square().sum()
            total += squares.double() / (1 if is_split else mesh.peers.size)
        return total / len(mesh.layout.replicas)

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def _arrived(self, bucket: _Bucket, name: str, _: Tensor) -> None:
        if not self._is_last_pass:
            return
        if name not in bucket.missing:
            raise TrainerError(
                f"{name} got two gradients in one backward pass; "
                "checkpoint activations with use_reentrant=False"
            )
        bucket.missing.remove(name)
        # Every worker must start its collectives in the same order.
        while self._started < len(self._buckets) and not self._buckets[self._started].missing:
            self._start(self._buckets[self._started])

    @torch.no_grad()
    def _start(self, bucket: _Bucket) -> None:
        self._started += 1
        for message in bucket.messages:
            for name, piece in message.pieces.items():
                piece.copy_(self._part(name, message.span))
            if not message.span and self._mesh.peers.size > 1:
                # Each worker of this replica has the same gradient, and it must count once.
                message.flat /= self._mesh.peers.size
            message.work = message.group.start_sum(message.flat)

    def _part(self, name: str, span: Span | None) -> Tensor:
        gradient = self._trained[name].grad
        assert gradient is not None
        if gradient.is_sparse:
            raise TrainerError(f"{name} has a sparse gradient; build it with sparse=False")
        return self._state.splits[name].cut(gradient, self._state.span, span) if span else gradient

    def _fill_buckets(self) -> list[_Bucket]:
        """In the order in which they should fill, and by sizes that every worker agrees on."""
        largest = max(len(replica.workers) for replica in self._mesh.layout.replicas)
        filling: dict[tuple[bool, torch.dtype], _Bucket] = {}
        full = []
        for name, parameter in reversed(self._trained.items()):
            split, size_bytes = self._state.splits.get(name), parameter.nbytes
            if split:
                size_bytes = size_bytes // len(self._state.span.of(split.units)) * split.units
                size_bytes //= largest
            kind = split is None, parameter.dtype
            bucket = filling[kind] = filling.pop(kind, _Bucket())
            bucket.names.append(name)
            bucket.size_bytes += size_bytes
            if bucket.size_bytes >= _BUCKET_BYTES:
                full.append(filling.pop(kind))
        return [*full, *filling.values()]

    def _address(self, bucket: _Bucket) -> bool:
        """Give a bucket its messages. Returns whether it has any."""
        state, first = self._state, bucket.names[0]
        routes = self._mesh.lanes if first in state.splits else [(None, self._mesh.world)]
        for span, group in routes:
            parts: dict[str, Tensor] = {name: self._trained[name] for name in bucket.names}
            if span:
                parts = {n: state.splits[n].cut(p, state.span, span) for n, p in parts.items()}
            sizes = [part.numel() for part in parts.values()]
            if group.size > 1 and any(sizes):
                flat = self._trained[first].new_empty(sum(sizes))
                views = zip(parts.items(), torch.split(flat, sizes), strict=True)
                pieces = {name: view.view(part.shape) for (name, part), view in views}
                bucket.messages.append(_Message(group, span, flat, pieces))
        return bool(bucket.messages)
