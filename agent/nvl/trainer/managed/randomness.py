"""Seeding random numbers, so that a redone step and a replica's workers draw the same ones.

All random state is in torch's own generators, which activation checkpointing puts back.
"""

import contextlib
import random
import sys
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch._compile import _disable_dynamo

#: As `torch.compiler.disable`, which would import the compiler now.
uncompiled = _disable_dynamo


@contextlib.contextmanager
def seeded(*key: int) -> Iterator[None]:
    """Torch's generators are not put back, since the loop's body may sample from split layers."""
    seed = _mix(*key)
    for generator in _generators():
        generator.manual_seed(seed)
    with contextlib.ExitStack() as put_back:
        put_back.callback(random.setstate, random.getstate())
        random.seed(seed)
        # NumPy loads this module on first use, which may be in the pass itself.
        if numpy := sys.modules.get("numpy"):
            put_back.callback(numpy.random.set_state, numpy.random.get_state(legacy=False))
            numpy.random.seed(_mix(seed, 0) % 2**32)
        yield


def reseed() -> None:
    """Bring a replica's workers to one new stream, however much each has drawn from the last."""
    for generator in _generators():
        generator.manual_seed(_mix(generator.initial_seed(), 0))


class SplitFeatures(Tensor):
    """One worker's features, and all that is computed from them. Its draws are that worker's own.

    The mark is on the data, and not on a stretch of the forward pass, since a model may also draw
    for whole tensors between a column-parallel layer and its row-parallel one.
    """

    #: This process's place in its replica.
    position: ClassVar[int] = 0

    @classmethod
    @uncompiled
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        call: Callable[..., Any] = super().__torch_function__
        if getattr(func, "__name__", "") == "__get__":
            return call(func, types, args, kwargs)
        generators = _generators()
        shared = [generator.get_state() for generator in generators]
        for generator in generators:
            generator.manual_seed(_mix(generator.initial_seed(), cls.position + 1))
        unused = [generator.get_state() for generator in generators]
        try:
            return call(func, types, args, kwargs)
        finally:
            has_drawn = not all(map(torch.equal, unused, (each.get_state() for each in generators)))
            for generator, state in zip(generators, shared, strict=True):
                generator.set_state(state)
            if has_drawn:
                reseed()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.as_subclass(Tensor).__reduce_ex__(protocol)  # type: ignore[no-untyped-call]


def _generators() -> list[torch.Generator]:
    if not torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        return [torch.default_generator]
    return [torch.default_generator, torch.cuda.default_generators[torch.cuda.current_device()]]


def _mix(*numbers: int) -> int:
    return hash(numbers) % 2**63
