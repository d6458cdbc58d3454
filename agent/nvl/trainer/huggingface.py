"""Recovery in place for Hugging Face's `Trainer`. See docs/recoverable.md."""

import dataclasses
import json
import tempfile
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_callback import ExportableState

from nvl.trainer.errors import TrainerError
from nvl.trainer.own_loop import generators
from nvl.trainer.own_loop.run import Run

#: With these, the `Trainer` would load from a folder what `restore` is about to.
_LOADERS = (
    "_load_from_checkpoint",
    "_load_optimizer_and_scheduler",
    "_load_scaler",
    "_load_rng_state",
)


def train(run: Run, trainer: Trainer, resume_from_checkpoint: Any = None, **more: Any) -> Any:
    """In place of `trainer.train`. Its own checkpoint is used only if no commit is left."""
    if trainer.is_deepspeed_enabled:
        raise TrainerError(
            "DeepSpeed's state cannot be committed; use FSDP2, or --recovery restart"
        )
    # The last step is left to its own checkpoint, since it would go on from there by one more.
    run._saves_last_step = False
    trainer.add_callback(_Commits(run, trainer))
    if (progress := run.saved("progress")) is None:
        return trainer.train(resume_from_checkpoint, **more)
    # It finds its place in the data by this file.
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, TRAINER_STATE_NAME).write_text(progress)
        vars(trainer).update(dict.fromkeys(_LOADERS, lambda *_: None))
        # Otherwise early stopping, for one, would lose its count.
        chosen = trainer.args.restore_callback_states_from_checkpoint
        trainer.args.restore_callback_states_from_checkpoint = True
        try:
            return trainer.train(folder, **more)
        finally:
            trainer.args.restore_callback_states_from_checkpoint = chosen
            for name in _LOADERS:
                delattr(trainer, name)


class _Commits(TrainerCallback):
    """It commits a step as the next begins, so that its logging, evaluating and saving are done."""

    def __init__(self, run: Run, trainer: Trainer) -> None:
        self._run, self._trainer = run, trainer
        self._generators: dict[str, Any] | None = None

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        trainer = self._trainer
        done = self._run.restore(
            model=trainer.model_wrapped,
            # Accelerate wraps it.
            optimiser=getattr(trainer.optimizer, "optimizer", trainer.optimizer),
            schedule=trainer.lr_scheduler,
            scaler=trainer.accelerator.scaler,
            progress=self,
            unlogged=_Unlogged(trainer) if hasattr(trainer, "_tr_loss") else None,
        )
        self._generators = generators.capture(self._run.device) if done else None

    def on_step_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        # To find its place in the data, it has drawn numbers that an undisturbed run does not.
        if self._generators:
            generators.load(self._generators, self._run.device)
            self._generators = None
        try:
            if state.global_step > self._run.step:
                self._run.commit(state.global_step)
        except SystemExit:
            # Every worker has been warned.
            if not self._run.has_checkpoints:
                self._trainer._save_checkpoint(self._trainer.model_wrapped, trial=None)
            raise

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        # An aborted collective may have spoilt the weights. An evaluation can lead to a save.
        if control.should_save or control.should_evaluate:
            self._run._confirm()

    on_epoch_end = on_step_end

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        if not self._run.step and state.global_step:
            self._run.commit(state.global_step)
        self._run._confirm()

    def state_dict(self) -> str:
        trainer = self._trainer
        state = {
            each.name: getattr(trainer.state, each.name)
            for each in dataclasses.fields(trainer.state)
        }
        callbacks = (*trainer.callback_handler.callbacks, trainer.control)
        exported: list[Any] = [each for each in callbacks if isinstance(each, ExportableState)]
        state["stateful_callbacks"] = TrainerState(stateful_callbacks=exported).stateful_callbacks
        return json.dumps(state)

    def load_state_dict(self, _: str) -> None:
        """The `Trainer` has read it from the file."""


@dataclasses.dataclass
class _Unlogged:
    """The sum of the losses since the last that was logged, and that one's step."""

    trainer: Trainer

    def state_dict(self) -> tuple[Tensor, int]:
        return self.trainer._tr_loss, self.trainer._globalstep_last_logged

    def load_state_dict(self, state: tuple[Tensor, int]) -> None:
        self.trainer._tr_loss, self.trainer._globalstep_last_logged = state
        # Its final mean is over the steps of this call alone.
        self.trainer._total_loss_scalar = -self.trainer.accelerator.reduce(state[0], "mean").item()
