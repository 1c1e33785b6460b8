"""The steps that training and scoring share: load the data, build the task, connect the ranks."""

import contextlib
from dataclasses import dataclass, replace
from typing import Any, Literal

from lightning.pytorch import Trainer, seed_everything

from adactflow import distributed, lightning_internals, progress
from adactflow.checkpoints import Checkpoint, CheckpointMetadata, build_network
from adactflow.data import InMemory, Text
from adactflow.data.metadata import Description
from adactflow.data.module import DataModule, DataRequirements
from adactflow.data.row_record import RowRecord
from adactflow.data.user_module import UserDataModule
from adactflow.errors import UsageError
from adactflow.optim.config import OptimizerConfig
from adactflow.run.config.schema import RunConfig
from adactflow.run.trainer import (
    build_trainer,
    can_move_to_cpu,
    connect_ranks,
    has_external_ranks,
    is_on_one_gpu,
    is_small_workload,
)
from adactflow.tasks.base import SupervisedModule
from adactflow.tasks.factory import build_task, restore_task

ScoredSplit = Literal["val", "test"]


@dataclass(frozen=True)
class PreparedRun:
    """A run whose data is described, whose task is built, and whose ranks are connected.

    The callbacks, loggers and precision depend on those steps, which themselves need a Trainer. So
    `setup_trainer` only launches the ranks and serves the data module's hooks, and `build_trainer`
    constructs the Trainers that train and score.
    """

    config: RunConfig  # with the accelerator that was chosen
    setup_trainer: Trainer
    data: DataModule
    task: SupervisedModule

    def build_trainer(self, **arguments: Any) -> Trainer:
        """Construct a Trainer with `arguments` overridden, and attach the data module to it."""
        # A UserDataModule may have removed the limit, in order to apply it in its own loader.
        arguments["limit_train_batches"] = self.setup_trainer.limit_train_batches
        trainer = build_trainer(self.config.trainer.replace_arguments(arguments))
        lightning_internals.disable_sigterm_handling(trainer)
        self.data.trainer = trainer
        if isinstance(self.data, UserDataModule):
            self.data.module.trainer = trainer
        return trainer


def prepare_run(
    config: RunConfig, trainer: Trainer, scored_split: ScoredSplit | None = None
) -> PreparedRun:
    """Prepare the run, with `trainer`, built from `config.trainer`, as the setup Trainer."""
    data = create_data_module(config, trainer, scored_split)
    # Launching last lets one process report an error that every rank would otherwise repeat. A
    # user's data module may ask for its rank, so it is set up only once the ranks are connected.
    launches_last = isinstance(data, InMemory | Text) and not has_external_ranks(trainer)
    if not launches_last:
        connect_ranks(config, trainer)
    with contextlib.nullcontext() if launches_last else distributed.propagate_usage_errors():
        if trainer.local_rank == 0:
            data.prepare_data()

    shows_progress = trainer.is_global_zero and trainer.progress_bar_callback is not None
    with contextlib.nullcontext() if shows_progress else progress.use_progress_prefix(None):
        description = data.description
    is_in_memory_on_gpu = isinstance(data, InMemory) and is_on_one_gpu(trainer)
    if is_in_memory_on_gpu and should_train_on_cpu(config, description):
        config = replace(config, trainer=replace(config.trainer, accelerator="cpu"))
        trainer = data.trainer = build_trainer(config.trainer)
        data.notes.append("This is small enough for the CPU; trainer.accelerator cuda overrides.")
    seed_everything(config.seed, verbose=False)
    if config.checkpoint is None:
        task = build_task(config.model, description)
    else:
        _check_data_matches_checkpoint(config, data, config.checkpoint.metadata)
        if config.init_from and not (config.resume_path or scored_split):
            config = _adopt_new_data(config, config.checkpoint, description)
        assert config.checkpoint is not None
        task = restore_task(config.checkpoint.replace_metadata(model=config.model))
    if launches_last:
        connect_ranks(config, trainer)
        with distributed.propagate_usage_errors():
            pass  # matches the block in which the new ranks wait for `prepare_data`
    return PreparedRun(config, trainer, data, task)


def get_data_requirements(
    config: RunConfig, scored_split: ScoredSplit | None = None
) -> DataRequirements:
    metadata = config.checkpoint.metadata if config.checkpoint else None
    return DataRequirements(
        seed=config.seed,
        holds_out_rows=OptimizerConfig(**config.model.optimizer_settings).holds_out_rows,
        image_format=config.model.image_format,
        trained_on=metadata.description if metadata else None,
        trained_rows=RowRecord.from_checkpoint(metadata.rows)
        if metadata and metadata.rows
        else None,
        scored_split=scored_split,
        counts_all_labels=config.model.class_weight == "balanced" and metadata is None,
        tokenizer=None if metadata else config.model.find_tokenizer(),
    )


def create_data_module(
    config: RunConfig, trainer: Trainer, scored_split: ScoredSplit | None = None
) -> DataModule:
    """Return the run's own data module, without reading any data."""
    requirements = get_data_requirements(config, scored_split)
    assert config.data.module is not None
    if not isinstance(config.data.module, InMemory | Text):
        return UserDataModule(config.data.module, requirements, trainer)
    data = config.data.module.copy_for_run(requirements)
    data.trainer = trainer  # a subclass's hooks run before Lightning sets this
    return data


def should_train_on_cpu(config: RunConfig, description: Description) -> bool:
    """Return whether a run on in-memory data is too small to gain from a GPU, and requests none."""
    row_count = description.rows
    if not (can_move_to_cpu(config.trainer) and is_small_workload(description, row_count, 1)):
        return False
    parameter_count = sum(p.numel() for p in build_network(config.model, description).parameters())
    return is_small_workload(description, row_count, parameter_count)


def _adopt_new_data(
    config: RunConfig, checkpoint: Checkpoint, description: Description
) -> RunConfig:
    """A model that starts from `checkpoint` keeps its scaling, but has the new data's identity.

    It may also predict negative values, if the new targets have them.
    """
    adapted = replace(
        checkpoint.metadata.description,
        non_negative_targets=description.non_negative_targets,
        text_digest=description.text_digest,
        training_statistics=description.statistics,
    )
    if description.is_text:
        adapted = replace(adapted, class_shares=description.class_shares)
    return replace(config, checkpoint=checkpoint.replace_metadata(description=adapted))


def _check_data_matches_checkpoint(
    config: RunConfig, data: DataModule, metadata: CheckpointMetadata
) -> None:
    if not metadata.description.is_compatible_with(data.description):
        raise UsageError(
            f"The checkpoint is for {metadata.description}, but this data has other inputs or "
            f"labels ({data.description}); use the run's config.yaml."
        )
    if isinstance(data, InMemory) and not config.resume_path:
        if metadata.rows:
            return  # the data module's notes say which rows the checkpoint was trained on
        if data.requirements.scored_split:
            # Without row hashes, an edited training file would be scored whole, like new data.
            stored, requested = metadata.data, config.data.to_stored()
            has_same_args = stored and requested and stored.args.items() <= requested.args.items()
            is_same_file = has_same_args and stored and "path" in stored.args
            if is_same_file and "train" not in data.split_sizes:
                raise UsageError(
                    "The run's data has changed, and the checkpoint has no hashes to identify its "
                    "training rows; restore the data, or set data.path to a file of new rows."
                )
            return
    if not data.has_training_rows_of(metadata.description):
        if config.resume_path:
            raise UsageError(
                "The training rows are not those that the checkpoint was trained on; restore them, "
                "or start a new run from its weights with init_from."
            )
        data.notes.append("The checkpoint was trained on other rows, which may overlap any split.")
