"""Giving a new DistributedDataParallel the buckets that the old one had.

It sorts its gradients into buckets by the order in which they came in its first step. Where a
number lies in its bucket decides how its sum is rounded. So a run would otherwise go astray in its
first step after a recovery, if only in the last bit.
"""

from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel


class GradientOrder:
    def __init__(self, model: Any) -> None:
        self._model = model
        self._parameters = [each for each in model.parameters() if each.requires_grad]
        #: Indexes of the parameters.
        self._order: dict[int, None] = {}
        self._hooks = [
            each.register_post_accumulate_grad_hook(lambda _, n=n: self._order.setdefault(n))
            for n, each in enumerate(self._parameters)
        ]

    @staticmethod
    def matters_to(model: Any) -> bool:
        """A hook of the script's may have a state, which a rehearsal would change."""
        return isinstance(model, DistributedDataParallel) and not (
            model.find_unused_parameters or model.static_graph or model._comm_hooks
        )

    def state_dict(self) -> list[int]:
        while self._order and self._hooks:
            self._hooks.pop().remove()
        return [*self._order]

    @torch.enable_grad()
    def load_state_dict(self, order: list[int]) -> None:
        """Rehearse a backward pass, which reaches first what was used last."""
        if sorted(order) == [*range(len(self._parameters))]:
            self._model.reducer.prepare_for_forward()
            self._model.reducer.prepare_for_backward([])
            torch.autograd.backward([self._parameters[n].sum() * 0 for n in reversed(order)])
            self._model.zero_grad()
