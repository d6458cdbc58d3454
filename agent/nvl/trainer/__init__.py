"""A PyTorch training loop that survives the loss of nodes and GPUs. See docs/trainer.md."""

import importlib
from typing import TYPE_CHECKING

from nvl.trainer.errors import TrainerError

if TYPE_CHECKING:
    from nvl.trainer.layers import ColumnParallelLinear, ParallelAttention, RowParallelLinear
    from nvl.trainer.stepping import Batch, Step
    from nvl.trainer.trainer import Trainer

__all__ = [
    "Batch",
    "ColumnParallelLinear",
    "ParallelAttention",
    "RowParallelLinear",
    "Step",
    "Trainer",
    "TrainerError",
]


def __getattr__(name: str) -> object:
    """Imports on demand, so that the launcher does not wait for torch."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = {"Batch": "stepping", "Step": "stepping", "Trainer": "trainer"}.get(name, "layers")
    return getattr(importlib.import_module(f"{__name__}.{module}"), name)
