"""Checks before training: refusing what the library cannot train, and choosing the device."""

import os
import shutil
from collections.abc import Sequence

import torch
from torch import nn

from nvl.trainer.errors import TrainerError, log

_WHOLE = "the Trainer shares the work itself, so give it the plain model, built whole on the CPU"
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


def take_device(chosen: torch.device | str | None, local_rank: int) -> torch.device:
    device = _default_device(local_rank) if chosen is None else torch.device(chosen)
    if device.type == "cuda":
        if not torch.cuda.is_available():
            raise TrainerError(f"the device is {device}, but {_why_no_cuda()}")
        device = torch.device("cuda", device.index or 0)
        torch.cuda.set_device(device)
    return device


def _why_no_cuda() -> str:
    return "CUDA does not start" if torch.version.cuda else "this build of torch has no CUDA"


def _default_device(local_rank: int) -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda", local_rank)
    if "NVL_MEMBERSHIP" in os.environ:
        cause = _why_no_cuda()
        # Simulated nodes have GPUs and no driver.
        if shutil.which("nvidia-smi") and os.environ.get("CUDA_VISIBLE_DEVICES") != "":
            raise TrainerError(
                f"this node has NVIDIA's driver, but {cause}; to train on the CPU, give the "
                'Trainer device="cpu"'
            )
        log.warning("training on the CPU, since %s", cause)
    return torch.device("cpu")
