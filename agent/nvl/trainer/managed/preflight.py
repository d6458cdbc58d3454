"""Refusing, before it starts, what the `Trainer` cannot train."""

from collections.abc import Sequence

from torch import nn

from nvl.trainer.errors import TrainerError

_WHOLE = "give the Trainer the plain model, built whole on the CPU, or use `recoverable`"
#: By class name, since importing these takes seconds.
_REFUSED = {
    "FSDPModule": ("FSDP (fully_shard)", _WHOLE),
    "FullyShardedDataParallel": ("FSDP", _WHOLE),
    "DistributedDataParallel": ("DistributedDataParallel", _WHOLE),
    "DTensor": ("a DTensor parameter, as FSDP makes,", _WHOLE),
    "UninitializedParameter": ("a lazy layer", "run the model once first, to give it its shape"),
    "ZeroRedundancyOptimizer": ("ZeroRedundancyOptimizer", "use the optimiser that it wraps"),
    "LBFGS": ("LBFGS", "it needs many passes for one step"),
    "ReduceLROnPlateau": ("ReduceLROnPlateau", "use a schedule that depends only on the step"),
}


def check_parts(
    model: nn.Module, optimisers: Sequence[object], schedulers: Sequence[object]
) -> None:
    if not isinstance(model, nn.Module):
        raise TrainerError(f"the model must be one nn.Module, and is a {type(model).__name__}")
    parts = (*model.modules(), *model.parameters(), *optimisers, *schedulers)
    for kind in dict.fromkeys(map(type, parts)):
        for base in kind.__mro__:
            if base.__name__ in _REFUSED and base.__module__.startswith("torch."):
                name, advice = _REFUSED[base.__name__]
                raise TrainerError(f"{name} is not supported; {advice}")
    if any(parameter.is_meta for parameter in model.parameters()):
        raise TrainerError(f"a parameter on the meta device is not supported; {_WHOLE}")
    if not optimisers or not all(hasattr(each, "param_groups") for each in optimisers):
        raise TrainerError("the optimiser must be a torch.optim.Optimizer, or a list of them")
