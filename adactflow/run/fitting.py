"""Train a model from a config."""

import dataclasses
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningDataModule, Trainer
from lightning.pytorch.callbacks import LearningRateMonitor
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins import Precision
from torch import nn

from adactflow import distributed, progress
from adactflow.activations.calibration import calibrate
from adactflow.activations.state import collect_initial_values
from adactflow.checkpoints import CheckpointMetadata, StoredRun, write_checkpoint
from adactflow.errors import UsageError
from adactflow.optim.config import OptimizerConfig
from adactflow.plugins import protocols
from adactflow.run import outputs
from adactflow.run.callbacks import tracking
from adactflow.run.callbacks.averaging import ExponentialMovingAverage
from adactflow.run.callbacks.checkpointing import TaskCheckpoint
from adactflow.run.callbacks.intervals import add_resume_callbacks
from adactflow.run.callbacks.monitors import (
    DivergenceCheck,
    EpochSeeder,
    FinalValidation,
    InputMonitor,
)
from adactflow.run.cluster.stopping import StopOnSigterm, handle_sigterm
from adactflow.run.config.resolution import resolve_config
from adactflow.run.config.schema import RunConfig, TrainerConfig, UserModelConfig
from adactflow.run.config.sources import ConfigArgument, collect_sources
from adactflow.run.isolation import isolate_process_state
from adactflow.run.preparation import PreparedRun, prepare_run
from adactflow.run.result import Run
from adactflow.run.session import fit_and_time, get_scoring_callbacks, open_session
from adactflow.run.trainer import (
    build_trainer,
    has_external_ranks,
    has_native_bfloat16,
    kill_ranks_on_interrupt,
    to_list,
)
from adactflow.run.user_module.fitting import train_user_module
from adactflow.tasks import divergence
from adactflow.tasks.base import SupervisedModule
from adactflow.tasks.factory import restore_task
from adactflow.tasks.strategies import FullBatchStrategy, create_strategy

CALIBRATION_BATCH_COUNT = 8


def fit(
    config: ConfigArgument = None,
    *,
    data: Mapping[str, Any] | LightningDataModule | None = None,
    model: Mapping[str, Any] | nn.Module | None = None,
    trainer: Mapping[str, Any] | None = None,
    checkpointing: Mapping[str, Any] | None = None,
    wandb: Mapping[str, Any] | None = None,
    seed_everything: int | None = None,
    ckpt_path: str | os.PathLike[str] | None = None,
    init_from: str | os.PathLike[str] | None = None,
    verbose: bool = True,
) -> Run:
    """Train a model in a new run directory and score its best epoch, as `adactflow fit` does.

    The keyword arguments override `config`, as one more config would. The caller's random
    generators, warning filters, logging and thread count are restored afterwards.

    Args:
        config: A shipped config's name, a YAML file, a mapping, or a list of those.
        data: Settings such as `path` and `target`, or a LightningDataModule. A table's `path` may
            be a data frame.
        model: Settings such as `activation` and `optimizer`, or your own LightningModule, of which
            a copy is converted and trained by its own steps and optimizers. To combine the two,
            give the module as the `backbone`. That may also be a plain network, of which a copy is
            converted and trained on standardised inputs. If either already has learnable
            activations, it is converted only if this mapping names an `activation`.
        trainer: The arguments of Lightning's Trainer, callbacks and loggers included.
        checkpointing: `every_n_steps` or `every_n_minutes`, for checkpoints within an epoch.
        wandb: Settings for Weights & Biases, such as `project`.
        seed_everything: The seed, by default 0.
        ckpt_path: A checkpoint to resume from.
        init_from: A checkpoint whose weights start a new run.
        verbose: Print the task, the progress and the scores.

    Returns:
        The scores, the run directory and the trained model.

    Raises:
        UsageError: If the settings or the data are invalid, or if training diverges.

    Example:
        >>> run = adactflow.fit("digits", model={"activation": "saaf"}, trainer={"max_epochs": 1})
        >>> accuracy = run.metrics["test_accuracy"]
    """
    with isolate_process_state(), progress.use_progress_prefix("" if verbose else None):
        sources = collect_sources(
            config,
            data=data,
            model=model,
            trainer=trainer,
            checkpointing=checkpointing,
            wandb=wandb,
            seed_everything=seed_everything,
            ckpt_path=ckpt_path,
            init_from=init_from,
        )
        return train(resolve_config(sources), progress.print_message if verbose else None)


def train(
    config: RunConfig[Any],
    log: Callable[[str], None] | None,
    *,
    draw_figures: bool = True,
    trainer_config: TrainerConfig | None = None,
) -> Run:
    """Run `fit` for a resolved `config`. Call it inside `isolate_process_state`.

    Args:
        config: The run's settings.
        log: Receives the messages for the user, on rank 0.
        draw_figures: Whether to save the figures into the run directory.
        trainer_config: Replaces `config.trainer` for this execution, but not in config.yaml.
    """
    settings = config.to_dict()
    config = dataclasses.replace(config, trainer=trainer_config or config.trainer)
    setup_trainer = build_trainer(config.trainer)
    if not has_external_ranks(setup_trainer):  # otherwise it is checked when all ranks can be told
        config.wandb.check_api_key()
    log = log if log and setup_trainer.is_global_zero else lambda message: None
    train_model = train_user_module if isinstance(config.model, UserModelConfig) else _train_task
    run = train_model(config, setup_trainer, settings, log, draw_figures)
    log(outputs.format_conclusion(config, run))
    return run


def _train_task(
    config: RunConfig,
    setup_trainer: Trainer,
    settings: dict[str, Any],
    log: Callable[[str], None],
    draw_figures: bool,
) -> Run:
    _check_settings(config, setup_trainer)
    prepared = prepare_run(config, setup_trainer)
    log(outputs.format_introduction(config, prepared.data, prepared.task))
    _prepare_task(prepared)
    precision = config.trainer.precision
    if _should_use_bfloat16(prepared):
        log("Training in bf16-mixed; trainer.precision 32 overrides.")
        precision = "bf16-mixed"

    run_id = _get_run_id(config)
    metadata = _create_metadata(prepared, run_id)
    monitor = InputMonitor(prepared.data.get_example_batch("val")[0])
    check = DivergenceCheck(prepared.data.get_example_batch("train"))
    with open_session(config, settings, run_id) as session:
        saver = TaskCheckpoint(session.directory, metadata, monitor)
        if config.resume_path and (note := saver.inherit_best(config.resume_path)):
            log(note)
        callbacks = [EpochSeeder(config.seed), monitor, check, *metadata.legacy.create_callbacks()]
        if not prepared.task.full_batch:
            callbacks.append(LearningRateMonitor("epoch"))
        if config.model.ema_decay is not None:
            callbacks.append(ExponentialMovingAverage(config.model.ema_decay))
        sigterm_callback = StopOnSigterm()
        callbacks += [*to_list(config.trainer.callbacks), FinalValidation()]
        callbacks = add_resume_callbacks(callbacks, config, saver, sigterm_callback)
        loggers = [session.csv_logger, *to_list(session.wandb_logger)]
        loggers += to_list(config.trainer.logger)
        trainer = _build_training_trainer(prepared, callbacks, loggers, precision)
        with handle_sigterm(sigterm_callback), kill_ranks_on_interrupt(setup_trainer):
            note_count = len(prepared.data.notes)
            seconds = fit_and_time(trainer, prepared.task, prepared.data, config.resume_path)
            for data_note in prepared.data.notes[note_count:]:
                log(data_note)
            best_path, best = saver.load_best(trainer)
            task = restore_task(best.replace_metadata(model=config.model))
            task.to(trainer.strategy.root_device)
            divergence.check_loss_magnitude(task, check.batch, "the best epoch's weights")
            scoring_callbacks = [*get_scoring_callbacks(config), sigterm_callback]
            _compute_final_scores(prepared, task, scoring_callbacks, loggers)
        metrics = outputs.collect_metrics(task)
        run = Run(
            metrics=metrics,
            constant_metrics=outputs.collect_metrics(task, of_constant_predictor=True),
            folder=session.directory,
            checkpoint=best_path,
            seconds=seconds,
            module=task.cpu().eval(),
            _sample=prepared.data.column_sample,
            _val_names=frozenset(name for name in metrics if name.startswith("val_")),
        )
        if trainer.is_global_zero:
            if best_path and (adapter := best.create_adapter(task)):
                adapter_path = best_path.with_name("adapter.ckpt")
                write_checkpoint(adapter, adapter_path)
                size = adapter_path.stat().st_size / 1e6
                log(f"Without the frozen weights, the model is {adapter_path} ({size:.2f} MB).")
            histograms = best.metadata.input_histograms
            figures = outputs.save_figures(run, histograms, prepared.data) if draw_figures else []
            session.upload_results(best_path, figures)
    return run


def _check_settings(config: RunConfig, trainer: Trainer) -> None:
    """Raise for incompatible settings before any data is loaded."""
    full_batch_conflicts = {
        "trainer.strategy fsdp": config.trainer.strategy == "fsdp",
        "model.compile": config.model.compile,
        "model.ema_decay": config.model.ema_decay,
    }
    if config.model.ema_decay is not None and config.trainer.strategy == "fsdp":
        raise UsageError("model.ema_decay cannot work with trainer.strategy fsdp; use ddp.")
    optimizer_config = OptimizerConfig(**config.model.optimizer_settings)
    optimizer_config.check_trainer(trainer, **full_batch_conflicts)


def _prepare_task(prepared: PreparedRun) -> None:
    """Cast, calibrate and compile the task, as the `model` section requires."""
    config, task, model = prepared.config, prepared.task, prepared.config.model
    strategy = create_strategy(task)
    if isinstance(strategy, FullBatchStrategy):
        if model.calibration is not None:
            raise UsageError(f"{model.optimizer} sets its own knots; remove model.calibration.")
        if strategy.optimizer.dtype == torch.float64:
            task.double()
    else:
        prepared.data.create_loader("train")  # raises if the ranks cannot share the batches
    if model.calibration is not None and config.checkpoint is None:
        EpochSeeder(config.seed).seed_epoch(0)
        task.to(prepared.setup_trainer.strategy.root_device)
        calibrate(
            task, prepared.data.load_first_batches(CALIBRATION_BATCH_COUNT), model.calibration
        )
    if model.compile:
        task.network.compile()


def _should_use_bfloat16(prepared: PreparedRun) -> bool:
    """Tabular data stays in float32: bfloat16 keeps 8 bits of a feature, and gains little there."""
    config, description = prepared.config.trainer, prepared.data.description
    return (
        config.precision is None
        and not any(isinstance(plugin, Precision) for plugin in to_list(config.plugins))
        and has_native_bfloat16(prepared.setup_trainer.strategy.root_device)
        and prepared.task.automatic_optimization
        and (description.is_text or len(description.input_shape) > 1)
        and all(parameter.dtype == torch.float32 for parameter in prepared.task.parameters())
    )


def _get_run_id(config: RunConfig) -> str:
    if config.resume_path and config.checkpoint and config.checkpoint.metadata.run:
        return config.checkpoint.metadata.run.id
    return distributed.broadcast_object(tracking.create_run_id())


def _create_metadata(prepared: PreparedRun, run_id: str) -> CheckpointMetadata:
    """Return the metadata that all of the run's checkpoints have in common."""
    config, data = prepared.config, prepared.data
    base = CheckpointMetadata(config.model, data.description)
    if config.checkpoint:  # the run keeps its description and its legacy options
        base = config.checkpoint.metadata
    data_path = getattr(data, "path", None)
    row_record = data.row_record
    return dataclasses.replace(
        base,
        model=config.model,
        data=config.data.to_stored(),
        run=StoredRun(run_id, config.seed, config.trainer.to_stored()),
        rows=None if row_record is None else row_record.to_checkpoint(),
        data_path=str(Path(data_path).resolve()) if isinstance(data_path, str | Path) else None,
        initial_values=collect_initial_values(prepared.task.network),
        architecture=protocols.get_architecture(prepared.task.network),
        frozen_digest=None,
    )


def _build_training_trainer(
    prepared: PreparedRun, callbacks: list[Callback], loggers: list[Logger], precision: Any
) -> Trainer:
    arguments = {"callbacks": callbacks, "logger": loggers, "precision": precision}
    if prepared.task.full_batch:
        arguments["num_sanity_val_steps"] = 0
    if "val" not in prepared.data.split_sizes:
        arguments["limit_val_batches"] = 0
    return prepared.build_trainer(**arguments)


def _compute_final_scores(
    prepared: PreparedRun, task: SupervisedModule, callbacks: list[Callback], loggers: list[Logger]
) -> None:
    """Score `task` without the default bfloat16, as `predict` runs it, and log the test scores."""
    # With loggers, Lightning would log these scores as one more epoch.
    trainer = prepared.build_trainer(callbacks=callbacks, logger=None)
    if "val" in prepared.data.split_sizes:
        trainer.validate(task, prepared.data, verbose=False)
    if "test" in prepared.data.split_sizes:
        trainer.test(task, prepared.data, verbose=False)
    task.trainer = None
    metrics = outputs.collect_metrics(task)
    if test_metrics := {name: metrics[name] for name in metrics if name.startswith("test_")}:
        for logger in loggers:
            logger.log_metrics(test_metrics)
            logger.save()
