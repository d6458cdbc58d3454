"""Tensor-parallel layers for groups of any size, whether or not it divides theirs.

Each is built whole, and is then an ordinary layer. A `Trainer` cuts it, and cuts it anew whenever
the group changes.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from nvl.trainer.errors import TrainerError
from nvl.trainer.managed.randomness import SplitFeatures, reseed, uncompiled
from nvl.trainer.meeting.group import Group
from nvl.trainer.meeting.layout import Span


@dataclass(frozen=True)
class Split:
    """Along `dim`, a parameter is `units` blocks of `width`. No block is ever cut."""

    dim: int
    units: int
    width: int
    #: "features" or "heads". Checkpoints store it, so it must not be reworded.
    noun: str

    def cut(self, tensor: Tensor, held: Span, wanted: Span) -> Tensor:
        """A view of `wanted`, from a tensor that is `held` of the whole."""
        units = wanted.of(self.units)
        start = units.start - held.of(self.units).start
        return tensor.narrow(self.dim, start * self.width, len(units) * self.width)


class ParallelLinear(nn.Linear):
    #: By parameter name.
    splits: dict[str, Split]
    #: The workers that hold the other parts.
    peers: Group | None = None
    #: Is shown the inputs of column-parallel layers that are split.
    on_input: Callable[[Tensor], None] | None = None


class ColumnParallelLinear(ParallelLinear):
    """Splits its outputs. Follow it with a `RowParallelLinear` of as many units.

    Between the two, features are split: use nothing there that has parameters or mixes units.
    """

    def __init__(
        self, in_features: int, out_features: int, bias: bool = True, *, heads: int | None = None
    ) -> None:
        super().__init__(in_features, out_features, bias)
        split = _split(0, out_features, heads)
        self.splits = {"weight": split, "bias": split} if bias else {"weight": split}

    def forward(self, input: Tensor) -> Tensor:
        if not (self.peers and self.peers.size > 1):
            return super().forward(input)
        return self._forward_split(input, self.peers)

    @uncompiled
    def _forward_split(self, input: Tensor, peers: Group) -> Tensor:
        if self.on_input:
            self.on_input(input)
        SplitFeatures.position = peers.rank
        return super().forward(_sum_backward(input, peers)).as_subclass(SplitFeatures)


class RowParallelLinear(ParallelLinear):
    """Takes split inputs, and gives every worker the whole output."""

    def __init__(
        self, in_features: int, out_features: int, bias: bool = True, *, heads: int | None = None
    ) -> None:
        super().__init__(in_features, out_features, bias)
        self.splits = {"weight": _split(1, in_features, heads)}

    def forward(self, input: Tensor) -> Tensor:
        if not (self.peers and self.peers.size > 1):
            # So that the shared stream is the same in groups of any size.
            if self.peers and not torch.compiler.is_compiling():
                reseed()
            return super().forward(input)
        return self._forward_split(input, self.peers)

    @uncompiled
    def _forward_split(self, input: Tensor, peers: Group) -> Tensor:
        reseed()
        output = _sum_forward(functional.linear(_unmarked(input), self.weight), peers)
        return output if self.bias is None else output + self.bias.to(output.dtype)


class ParallelAttention(nn.Module):
    """Self-attention over (batch, position, features), with whole heads on each worker."""

    def __init__(self, features: int, heads: int, *, causal: bool = True) -> None:
        super().__init__()
        self.head_features, self.causal = _split(0, features, heads).width, causal
        # A head's query, key and value lie together, so that a run of rows is a run of heads.
        self.qkv = ColumnParallelLinear(features, 3 * features, heads=heads)
        self.out = RowParallelLinear(features, features, heads=heads)

    def forward(self, input: Tensor) -> Tensor:
        packed = torch.unflatten(_unmarked(self.qkv(input)), -1, (-1, 3, self.head_features))
        query, key, value = packed.permute(3, 0, 2, 1, 4)
        mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=self.causal)
        output: Tensor = self.out(mixed.transpose(1, 2).flatten(2))
        return output


def _unmarked(features: Tensor) -> Tensor:
    return features.as_subclass(Tensor) if isinstance(features, SplitFeatures) else features


def _split(dim: int, features: int, heads: int | None) -> Split:
    if heads is None:
        return Split(dim, features, 1, "features")
    if heads < 1 or features % heads:
        raise TrainerError(f"{features} features cannot be shared equally among {heads} heads")
    return Split(dim, heads, features // heads, "heads")


class _SumForward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, partial: Tensor, peers: Group) -> Tensor:
        return peers.sum(partial.clone(memory_format=torch.contiguous_format))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


class _SumBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, shared: Tensor, peers: Group) -> Tensor:
        ctx.peers = peers
        return shared

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.peers.sum(gradient.clone(memory_format=torch.contiguous_format)), None


_sum_forward: Callable[[Tensor, Group], Tensor] = _SumForward.apply
_sum_backward: Callable[[Tensor, Group], Tensor] = _SumBackward.apply
