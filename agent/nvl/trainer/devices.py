"""Choosing the device to train on."""

import os
import shutil

import torch

from nvl.trainer.errors import TrainerError, log


def take_device(chosen: torch.device | str | None, local_rank: int) -> torch.device:
    device = _default_device(local_rank) if chosen is None else torch.device(chosen)
    if device.type == "cuda":
        if not torch.cuda.is_available():
            raise TrainerError(f"the device is {device}, but {_why_no_cuda()}")
        device = torch.device("cuda", local_rank if device.index is None else device.index)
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
                f"this node has NVIDIA's driver, but {cause}; to train on the CPU, pass "
                'device="cpu"'
            )
        log.warning("training on the CPU, since %s", cause)
    return torch.device("cpu")
