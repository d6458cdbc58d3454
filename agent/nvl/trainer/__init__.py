"""PyTorch training that survives the loss of nodes. See docs/recoverable.md and docs/trainer.md."""

import importlib
from typing import TYPE_CHECKING

from nvl.trainer.errors import TrainerError

if TYPE_CHECKING:
    from nvl.trainer.managed.layers import (
        ColumnParallelLinear,
        ParallelAttention,
        RowParallelLinear,
    )
    from nvl.trainer.managed.stepping import Batch, Step
    from nvl.trainer.managed.trainer import Trainer
    from nvl.trainer.own_loop.recoverable import recoverable
    from nvl.trainer.own_loop.run import Run

__all__ = [
    "Batch",
    "ColumnParallelLinear",
    "ParallelAttention",
    "RowParallelLinear",
    "Run",
    "Step",
    "Trainer",
    "TrainerError",
    "recoverable",
]
_MODULES = {
    "Batch": "managed.stepping",
    "Run": "own_loop.run",
    "Step": "managed.stepping",
    "Trainer": "managed.trainer",
    "recoverable": "own_loop.recoverable",
}


def __getattr__(name: str) -> object:
    """Imports on demand, so that the launcher does not wait for torch."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = _MODULES.get(name, "managed.layers")
    return getattr(importlib.import_module(f"{__name__}.{module}"), name)
