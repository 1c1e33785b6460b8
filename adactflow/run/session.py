"""What every training run has, whatever its model: a directory, loggers, and a way to stop."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelPruning, WeightAveraging
from lightning.pytorch.loggers import CSVLogger, WandbLogger
from lightning.pytorch.utilities.exceptions import SIGTERMException

from adactflow import distributed
from adactflow.errors import Interrupted, UsageError
from adactflow.run import outputs
from adactflow.run.callbacks import tracking
from adactflow.run.config.schema import RunConfig
from adactflow.run.trainer import to_list


@dataclass(frozen=True)
class RunSession:
    config: RunConfig[Any]
    directory: Path
    csv_logger: CSVLogger
    wandb_logger: WandbLogger | None  # only on rank 0

    def upload_results(self, checkpoint_path: Path | None, figure_paths: list[Path]) -> None:
        if self.wandb_logger is not None:
            wandb = self.config.wandb
            tracking.upload_results(self.wandb_logger, wandb, checkpoint_path, figure_paths)


@contextlib.contextmanager
def open_session(
    config: RunConfig[Any], settings: dict[str, Any], run_id: str
) -> Iterator[RunSession]:
    """Create the run directory, with `settings` as config.yaml, and start tracking.

    Every rank must call this. A stop within the block raises `Interrupted`, with a hint to resume.
    """
    root = config.trainer.default_root_dir or "runs"
    directory, csv_logger = outputs.initialize_run_directory(root, settings)
    wandb_logger = None
    with distributed.propagate_usage_errors():
        if config.wandb.project is not None and distributed.get_rank() == 0:
            is_resumed = config.resume_path is not None
            wandb_logger = config.wandb.create_logger(directory, run_id, is_resumed, settings)
    try:
        with tracking.finish_run_on_exit(wandb_logger):
            yield RunSession(config, directory, csv_logger, wandb_logger)
    except (KeyboardInterrupt, SystemExit) as stop:  # on SIGTERM, Lightning's status is success
        if isinstance(stop, SIGTERMException):
            # A launcher kills the other ranks when one exits, so all wait for rank 0's logs.
            distributed.all_gather(None)
        raise Interrupted(outputs.format_resume_hint(config, directory)) from stop


def fit_and_time(
    trainer: Trainer,
    module: LightningModule,
    data: LightningDataModule | None,
    resume_path: Path | None,
) -> float:
    """Train `module`, and return the duration in seconds."""
    start_time = time.perf_counter()
    try:
        trainer.fit(module, datamodule=data, ckpt_path=resume_path, weights_only=True)
    except MisconfigurationException as error:
        raise UsageError(f"Invalid trainer settings: {error}") from error
    except ValueError as error:
        if "more than 1 value per channel" not in str(error):
            raise
        raise UsageError("BatchNorm cannot train on one row; raise data.batch_size.") from error
    return time.perf_counter() - start_time


def get_scoring_callbacks(config: RunConfig[Any]) -> list[Callback]:
    """Return the user's callbacks, except those that would change a checkpoint's weights."""
    callbacks = to_list(config.trainer.callbacks)
    return [c for c in callbacks if not isinstance(c, ModelPruning | WeightAveraging)]
