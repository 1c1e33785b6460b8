"""Helpers that train a task quickly, with a plain Trainer or with `adactflow.fit`."""

from lightning.pytorch import Trainer
from torch.utils.data import DataLoader, TensorDataset

import adactflow
from tests.commands import skip_figures


def create_trainer(max_epochs=4, **options):
    defaults = {
        "accelerator": "cpu",
        "enable_checkpointing": False,
        "enable_model_summary": False,
        "enable_progress_bar": False,
        "logger": False,
    }
    return Trainer(max_epochs=max_epochs, **(defaults | options))


def create_loader(*tensors, batch_size=32, **options):
    return DataLoader(TensorDataset(*tensors), batch_size, **options)


def run_fit(directory, config=None, trainer=None, **arguments):
    """Call `adactflow.fit` in `directory` without drawing figures, which takes a second."""
    trainer = {"default_root_dir": directory / "runs", **(trainer or {})}
    with skip_figures():
        return adactflow.fit(config, trainer=trainer, verbose=False, **arguments)
