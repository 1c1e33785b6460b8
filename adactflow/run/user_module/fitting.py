"""Train and score a user's LightningModule, with its own steps, optimizers and data."""

import functools
import importlib.util
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightning.pytorch import (
    Callback,
    LightningDataModule,
    LightningModule,
    Trainer,
    seed_everything,
)
from lightning.pytorch.loggers import Logger, TensorBoardLogger
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch.optim import Optimizer

from adactflow import distributed, lightning_internals
from adactflow.callbacks import optimization
from adactflow.callbacks.conversion import ConvertActivations
from adactflow.callbacks.first_step import UNTRAINED_REASON, copy_module
from adactflow.callbacks.monitor import ActivationMonitor
from adactflow.callbacks.state import restore_conversion
from adactflow.conversion.report import get_skipped
from adactflow.errors import UsageError, format_list
from adactflow.run import outputs
from adactflow.run.callbacks import tracking
from adactflow.run.callbacks.intervals import add_resume_callbacks
from adactflow.run.cluster.stopping import StopOnSigterm, handle_sigterm, protect_trainer_workers
from adactflow.run.config.parser import instantiate_class
from adactflow.run.config.schema import RunConfig, UserModelConfig
from adactflow.run.result import Run
from adactflow.run.session import RunSession, fit_and_time, get_scoring_callbacks, open_session
from adactflow.run.trainer import build_trainer, connect_ranks, kill_ranks_on_interrupt, to_list
from adactflow.run.user_module import checkpoints
from adactflow.run.user_module.checkpoints import CheckpointContent, PreloadedCheckpointIO

UserRunConfig = RunConfig[UserModelConfig]
MessageSink = Callable[[str], None]


@dataclass(frozen=True)
class UserComponents:
    """The user's module and data module, constructed for one run."""

    module: LightningModule
    data: LightningDataModule | None

    @classmethod
    def construct(cls, config: UserRunConfig) -> "UserComponents":
        """Seed, and construct in the order of LightningCLI, which then gives the same weights."""
        seed_everything(config.seed, workers=True, verbose=False)
        if config.model.backbone is not None:
            module = copy_module(config.model.backbone)
        else:
            module = instantiate_class(LightningModule, "model", config.model.module_spec)
        data = config.data.module
        if (data_spec := config.data.to_dict()) and not config.data.object_args:
            data = instantiate_class(LightningDataModule, "data", data_spec)
        return cls(module, data)

    def read_checkpoint(self, path: str | Path) -> CheckpointContent:
        with checkpoints.allow_hyperparameter_types(self.module, self.data):
            return checkpoints.read_module_checkpoint(path)

    def has_loop(self, split: str) -> bool:
        step_name = "validation_step" if split == "val" else f"{split}_step"
        return is_overridden(step_name, self.module) and self.has_loader(split)

    def has_loader(self, split: str) -> bool:
        owners = filter(None, (self.module, self.data))
        return any(is_overridden(f"{split}_dataloader", owner) for owner in owners)


def train_user_module(
    config: UserRunConfig,
    setup_trainer: Trainer,
    settings: dict[str, Any],
    log: MessageSink,
    draw_figures: bool,
) -> Run:
    """Run `fit`. `settings` become config.yaml, and `log` receives the messages on rank 0."""
    components = UserComponents.construct(config)
    if not components.has_loader("train"):
        raise UsageError(
            f"Nothing has a train_dataloader; set data, or add one to {config.model.name}."
        )
    resumed, stored_run = None, None
    if config.resume_path:
        resumed = components.read_checkpoint(config.resume_path)
        checkpoints.check_resumable(config, resumed)
        stored_run = checkpoints.get_stored_run(resumed)
    converter = _RunConversion(config, components, log)
    connect_ranks(config, setup_trainer)
    run_id = stored_run.id if stored_run else distributed.broadcast_object(tracking.create_run_id())
    scored = components
    if config.trainer.strategy == "fsdp":  # sharding cannot be undone
        scored = UserComponents(copy_module(components.module), components.data)

    with open_session(config, settings, run_id) as session:
        saver = checkpoints.ModuleCheckpoint(session.directory, config, run_id)
        if config.resume_path:
            with checkpoints.allow_hyperparameter_types(components.module, components.data):
                if note := saver.inherit_best(config.resume_path):
                    log(note)
        monitor = ActivationMonitor()
        sigterm_callback = StopOnSigterm(has_equal_evaluation_batches=False)
        callbacks = [converter, monitor, *to_list(config.trainer.callbacks)]
        callbacks = add_resume_callbacks(callbacks, config, saver, sigterm_callback)
        loggers = _get_loggers(session)
        trainer = _build_user_trainer(config, resumed, callbacks, loggers, shards_data=True)
        del resumed  # the Trainer frees it once it is restored
        with handle_sigterm(sigterm_callback), kill_ranks_on_interrupt(setup_trainer):
            seconds = fit_and_time(trainer, components.module, components.data, config.resume_path)
            best_path, best = saver.load_best(trainer)
            scoring_callbacks = [sigterm_callback, *get_scoring_callbacks(config)]
            score = functools.partial(_score_split, config, scored, best, scoring_callbacks)
            # With the loggers, Lightning would log the validation as one more epoch.
            val_metrics = score("val", [DummyLogger()], monitor) if scored.has_loop("val") else {}
            test_metrics = score("test", loggers) if scored.has_loop("test") else {}
        module = scored.module.cpu().eval()
        if not (scored.has_loop("val") or scored.has_loop("test")):
            _load_weights(module, best, best_path)
        module.trainer = None
        run = Run(
            metrics=val_metrics | test_metrics,
            constant_metrics={},
            folder=session.directory,
            checkpoint=best_path,
            seconds=seconds,
            module=module,
            _sample={},
            _val_names=frozenset(val_metrics),
        )
        if trainer.is_global_zero:
            figures = outputs.save_module_figures(run, monitor.histograms) if draw_figures else []
            session.upload_results(best_path, figures)
    if val_metrics and best_path == saver.last_path:
        log(f"No {saver.metric.name} was logged, so the last epoch is used; set model.monitor.")
    return run


def score_user_module(
    config: UserRunConfig, setup_trainer: Trainer, split: str, log: MessageSink
) -> dict[str, float]:
    """Run `evaluate`."""
    assert config.scored_path is not None
    components = UserComponents.construct(config)
    checkpoint = components.read_checkpoint(config.scored_path)
    checkpoint.pop("callbacks", None)
    if not components.has_loop(split):
        raise UsageError(f"{config.model.name} has no step or no loader for the {split} split.")
    connect_ranks(config, setup_trainer)
    metrics = _score_split(config, components, checkpoint, [], split, [DummyLogger()])
    log(f"The checkpoint scores:\n{outputs.format_metrics(metrics)}")
    return metrics


def _score_split(
    config: UserRunConfig,
    components: UserComponents,
    checkpoint: CheckpointContent,
    callbacks: Sequence[Callback],
    split: str,
    loggers: Sequence[Logger],
    monitor: ActivationMonitor | None = None,
) -> dict[str, float]:
    """Return what the module logs for `split`, with the weights of `checkpoint`.

    Every rank scores all rows, since Lightning's sampler would repeat some to fill the shards.
    """
    callbacks = [ConvertActivations(None), *to_list(monitor), *callbacks]
    trainer = _build_user_trainer(config, checkpoint, callbacks, loggers, shards_data=False)
    run_loop = trainer.test if split == "test" else trainer.validate
    results = run_loop(
        components.module, datamodule=components.data, ckpt_path="checkpoint", verbose=False
    )
    local_metrics = {name: value for result in results for name, value in result.items()}
    # A loader that shards itself gives each rank other rows.
    metrics_by_rank = distributed.all_gather(local_metrics)
    metrics = {}
    for name in dict.fromkeys(name for values in metrics_by_rank for name in values):
        values = [rank_metrics[name] for rank_metrics in metrics_by_rank if name in rank_metrics]
        mean = values[0] if len(set(values)) == 1 else sum(values) / len(values)
        metrics[name if split in name.lower() else f"{split}_{name}"] = mean
    return metrics


class _RunConversion(ConvertActivations):
    """Also applies `init_from` and `model.lr`, and describes the model to the user."""

    def __init__(self, config: UserRunConfig, components: UserComponents, log: MessageSink) -> None:
        model = config.model
        super().__init__(
            model.activation, model.activation_args, model.where, model.curve_lr, model.penalties
        )
        self.model = model
        self.log_message = log
        self.init_from = config.init_from
        self.initial_checkpoint = None
        if config.init_from:
            self.initial_checkpoint = components.read_checkpoint(config.init_from)
        self.rate_factor: float | None = None

    def prepare_weights(self, module: LightningModule) -> None:
        if self.initial_checkpoint is not None:
            _load_weights(module, self.initial_checkpoint, self.init_from)
            self.initial_checkpoint = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        self.log_message(outputs.format_model(self.model.name, self.activation, pl_module))
        if paths := [path for path, reason in get_skipped(pl_module) if reason == UNTRAINED_REASON]:
            self.log_message(f"Not trained, and so not converted: {format_list(paths)}.")

    def prepare_optimizer(self, optimizer: Optimizer, module: LightningModule) -> None:
        if self.model.lr is not None and self.rate_factor is None:
            self.rate_factor = self.model.lr / optimization.get_peak_rate(optimizer.param_groups[0])
            if self.curve_lr is not None:  # the factor applies to the curves as well
                self.curve_lr /= self.rate_factor
        super().prepare_optimizer(optimizer, module)
        if self.rate_factor is not None:
            optimization.scale_rates(optimizer, self.rate_factor)


def _load_weights(
    module: LightningModule, checkpoint: CheckpointContent, path: str | Path | None
) -> None:
    restore_conversion(module, checkpoint["state_dict"], path)
    try:
        module.load_state_dict(checkpoint["state_dict"], strict=module.strict_loading)
    except RuntimeError as error:
        raise UsageError(
            f"The weights in {path} do not fit {type(module).__name__}. {str(error)[:300]}"
        ) from error


def _build_user_trainer(
    config: UserRunConfig,
    checkpoint: CheckpointContent | None,
    callbacks: Sequence[Callback],
    loggers: Sequence[Logger],
    shards_data: bool,
) -> Trainer:
    arguments = config.trainer.replace_arguments({"callbacks": callbacks, "logger": loggers})
    uses_sampler = shards_data and arguments.arguments.get("use_distributed_sampler", True)
    trainer = build_trainer(arguments, PreloadedCheckpointIO(checkpoint), uses_sampler)
    lightning_internals.disable_sigterm_handling(trainer)
    protect_trainer_workers(trainer)
    return trainer


def _get_loggers(session: RunSession) -> list[Logger]:
    """Put first the logger that the module expects as `self.logger`."""
    logger_setting = session.config.trainer.logger
    loggers = [*to_list(logger_setting), *to_list(session.wandb_logger)]
    is_tracked = loggers or session.config.wandb.project is not None
    if not is_tracked and logger_setting is not False and importlib.util.find_spec("tensorboard"):
        # This is Lightning's default, so a module may call `self.logger.experiment.add_image`.
        loggers = [TensorBoardLogger(session.directory, name="tensorboard", version="")]
    if is_tracked and not loggers:  # only rank 0 has the W&B run
        loggers = [DummyLogger()]
    return [*loggers, session.csv_logger]
