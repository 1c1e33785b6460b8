"""An exponential moving average of a task's weights."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelPruning, WeightAveraging
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from adactflow.errors import UsageError
from adactflow.optim.config import has_callback

# The checkpoint entry with the weights that the optimizer updates, as in `WeightAveraging`.
TRAINING_STATE_KEY = "current_model_state"
# Until it reaches `decay`, the average's mean age is the number of steps divided by this.
WARMUP_DIVISOR = 10


class ExponentialMovingAverage(Callback):
    """Averages the trainable parameters and the running statistics after each optimizer step.

    The average is used for validation, is a checkpoint's `state_dict`, and replaces the weights
    after training. Lightning's EMAWeightAveraging has no warm-up, waits for the device in each
    step, and also averages frozen weights and constant buffers, which rounding then changes.
    """

    def __init__(self, decay: float) -> None:
        self.decay = decay
        self._averages: dict[Tensor, Tensor] = {}  # by the module's tensor
        self._training_values: dict[Tensor, Tensor] = {}  # while the module holds the averages
        self._resumed_state: Mapping[str, Tensor] | None = None
        self._last_step = 0

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        for callback_class in (ModelPruning, WeightAveraging):  # They also replace `state_dict`.
            if has_callback(trainer, callback_class):
                raise UsageError(
                    f"model.ema_decay cannot work with {callback_class.__name__}; remove one."
                )

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._last_step = trainer.global_step
        if self._resumed_state is not None:
            self._start_average(pl_module, self._resumed_state)
            self._resumed_state = None

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        if trainer.global_step == self._last_step:  # Gradients are still accumulating.
            return
        step = self._last_step = trainer.global_step
        if not self._averages:
            self._start_average(pl_module, pl_module.state_dict())
            return
        decay = min(self.decay, step / (step + WARMUP_DIVISOR - 1))
        values = [tensor.detach().to(average.dtype) for tensor, average in self._averages.items()]
        get_ema_multi_avg_fn(decay)(list(self._averages.values()), values, None)

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._training_values = {tensor: tensor.detach().clone() for tensor in self._averages}
        _assign_values(self._averages)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        _assign_values(self._training_values)
        self._training_values = {}

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        _assign_values(self._averages)

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if not self._averages:
            return
        state = checkpoint["state_dict"]
        for key, values in (
            ("state_dict", self._averages),
            (TRAINING_STATE_KEY, self._training_values),
        ):
            checkpoint[key] = copy.copy(state)  # Unlike dict(), this keeps the layers' versions.
            for name, tensor in _find_averaged_tensors(pl_module).items():
                checkpoint[key][name] = values.get(tensor, state[name])

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if TRAINING_STATE_KEY in checkpoint:
            self._resumed_state = checkpoint["state_dict"]
            pl_module.load_state_dict(checkpoint[TRAINING_STATE_KEY])

    def _start_average(self, module: nn.Module, state: Mapping[str, Tensor]) -> None:
        for name, tensor in _find_averaged_tensors(module).items():
            # Half precision would round the small updates away.
            dtype = torch.promote_types(tensor.dtype, torch.float32)
            self._averages[tensor] = torch.empty_like(tensor, dtype=dtype).copy_(state[name])


def _find_averaged_tensors(module: nn.Module) -> dict[str, Tensor]:
    return {
        name: value
        for name, value in module.state_dict(keep_vars=True).items()
        if isinstance(value, Tensor)
        and (value.requires_grad or name.endswith(("running_mean", "running_var")))
    }


@torch.no_grad()
def _assign_values(value_by_tensor: Mapping[Tensor, Tensor]) -> None:
    for tensor, value in value_by_tensor.items():
        tensor.copy_(value)
