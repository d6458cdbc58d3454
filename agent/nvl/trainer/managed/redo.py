"""Warning when a step that is redone gets different data from the first time."""

import torch
from torch import Tensor

from nvl.trainer.errors import log
from nvl.trainer.managed.data import sample


class RedoCheck:
    """Samples the first tensor that it sees in a step, and compares it if the step is redone.

    That is the input of the first split layer, or else the first pass's loss. No collective has had
    a part in either.
    """

    def __init__(self) -> None:
        self._subject: tuple[int, range, int] | None = None
        self._seen: Tensor | None = None
        self._is_looking = False

    def expect(self, step: int, rows: range, group_size: int) -> None:
        if (step, rows, group_size) != self._subject:
            self._subject, self._seen = (step, rows, group_size), None
        self._is_looking = True

    def see(self, tensor: Tensor) -> None:
        if not (self._is_looking and self._subject):
            return
        before, now = self._seen, sample(tensor)
        self._seen, self._is_looking = now, False
        if before is None:
            return
        if before.shape != now.shape or not torch.allclose(before, now, equal_nan=True):
            log.warning(
                "step %d was redone and got other data, so the failure has changed this run's "
                "result; choose the data by batch.step, or give the loader to the Trainer",
                self._subject[0],
            )
