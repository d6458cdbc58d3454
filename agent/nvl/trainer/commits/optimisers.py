"""Giving an optimiser back the very state that it had."""

from typing import Any

from torch import Tensor
from torch.optim import Optimizer


def keep_types(optimiser: Any, saved: Any) -> None:
    """Call after `load_state_dict`, which rounds each tensor to its parameter's type.

    NAdam keeps a float32 beside weights of any type, and others keep whole float32 copies. An
    object that loads its state in its own way is left alone.
    """
    if getattr(type(optimiser), "load_state_dict", None) is not Optimizer.load_state_dict:
        return
    for group, saved_group in zip(optimiser.param_groups, saved["param_groups"], strict=True):
        for parameter, index in zip(group["params"], saved_group["params"], strict=True):
            for key, value in saved["state"].get(index, {}).items():
                loaded = optimiser.state[parameter].get(key)
                is_tensor = isinstance(value, Tensor) and isinstance(loaded, Tensor)
                if is_tensor and key != "step" and loaded.dtype != value.dtype:
                    optimiser.state[parameter][key] = value.to(loaded.device)
