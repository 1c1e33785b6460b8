"""What a task needs to know about the training data that its Trainer holds."""

import math
from collections.abc import Generator
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor

from adactflow.data.batches import unpack_batch
from adactflow.data.in_memory import InMemory
from adactflow.data.module import DataModule
from adactflow.errors import UsageError
from adactflow.lightning_internals import restart_train_iterator


def iterate_training_batches(task: LightningModule) -> Generator[tuple[Tensor, Tensor]]:
    """Yield this rank's training batches in `on_train_start`, and restart the epoch on closing."""
    trainer = task.trainer
    data = get_data_module(trainer)
    has_hook = data is not None and is_overridden("on_before_batch_transfer", data)
    hook_owner = data if has_hook else task
    assert trainer.train_dataloader is not None
    try:
        for batch in trainer.train_dataloader:
            batch = hook_owner.on_before_batch_transfer(batch, 0)
            yield unpack_batch(trainer.strategy.batch_to_device(batch))
    finally:
        restart_train_iterator(trainer)


def is_validating_on_training_rows(trainer: Trainer) -> bool:
    """Return whether the validation loader yields training rows, for the optimizer to hold out."""
    data = get_data_module(trainer)
    return isinstance(data, InMemory) and "val" in data.split_sizes.keys() - data.splits.keys()


def get_data_module(trainer: Trainer) -> Any:
    return getattr(trainer, "datamodule", None)


def count_steps(trainer: Trainer) -> int:
    """Return the number of optimizer steps in the whole run."""
    data = get_data_module(trainer)
    epoch_count = trainer.max_epochs or 1
    if epoch_count < 0 and trainer.max_steps < 0:
        raise UsageError(
            "A schedule needs an end. Set trainer.max_epochs, or set model.schedule to constant."
        )
    is_countable = epoch_count > 0 and isinstance(data, DataModule)
    if is_countable and (batch_count := data.count_epoch_batches()):
        step_count = math.ceil(batch_count / trainer.accumulate_grad_batches) * epoch_count
        return step_count if trainer.max_steps < 0 else min(step_count, trainer.max_steps)
    if trainer.estimated_stepping_batches < 0:
        raise UsageError(
            "A schedule needs the run's length, but the training loader has no length. Set the "
            "Trainer's max_steps or limit_train_batches, or use the constant schedule."
        )
    return int(trainer.estimated_stepping_batches)
