"""The Lightning hooks that `Classifier`, `Regressor` and `LanguageModel` share."""

import abc
import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Iterator, Mapping
from typing import Any, Self

import torch
from lightning.pytorch.callbacks import Callback, ModelPruning
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn

from adactflow import checkpoints, distributed
from adactflow.activations.state import collect_initial_values, restore_initial_values
from adactflow.data.batches import get_batch_inputs, is_empty_batch, unpack_batch
from adactflow.data.metadata import Description
from adactflow.errors import UsageError, check_choice
from adactflow.optim.config import (
    LossConfig,
    OptimizerConfig,
    has_callback,
)
from adactflow.plugins import protocols, registry
from adactflow.tasks import strategies
from adactflow.tasks.model import EvaluationResult, PerRowScores, TaskModel
from adactflow.tasks.strategies import TrainingStrategy
from adactflow.tasks.trainer_plugins import replace_layer_sync, replace_precision_plugin
from adactflow.tasks.training_data import is_validating_on_training_rows

INITIAL_VALUES_KEY = "initial_activation_values"
CLASS_NAME_BY_TASK_TYPE = {
    "classification": "Classifier",
    "regression": "Regressor",
    "language modeling": "LanguageModel",
}


def get_task_type(description: Description) -> str:
    """Return the `task_type` of the classes that train on such data."""
    if description.is_text:
        return "language modeling"
    return "regression" if description.classes is None else "classification"


class SupervisedModule(TaskModel):
    """Trains a network on batches of (inputs, targets). The subclasses document the arguments."""

    task_type: str
    primary_metric: str  # the metric that the progress line and comparisons show
    loss_setting_names: tuple[str, ...] = ()  # the fields of `LossConfig` that apply
    loss_config = LossConfig()
    strategy: TrainingStrategy  # set only between `setup` and `teardown`

    def __init__(
        self,
        network: nn.Module,
        optimizer: str | protocols.PluginFactory = "adam",
        optimizer_args: Mapping[str, Any] | None = None,
        curve_lr: float | None = None,
        schedule: str = "constant",
        penalties: Mapping[str, float] | None = None,
        description: Description | dict[str, Any] | None = None,
        head_lr: float | None = None,
        **loss_settings: Any,
    ) -> None:
        optimizer = registry.get_plugin_name("optimizer", optimizer)
        optimizer_args, penalties = dict(optimizer_args or {}), dict(penalties or {})
        config = OptimizerConfig(optimizer, optimizer_args, curve_lr, schedule, penalties, head_lr)
        description = Description(**description) if isinstance(description, dict) else description
        super().__init__(network, config, description)
        self.loss_config = LossConfig(**loss_settings)
        self.loss_config.check_applicable(self.loss_setting_names, self.task_type)
        self.save_hyperparameters(ignore=["network", "description"])
        # Added afterwards, these are saved as plain values and are not sent to the loggers.
        self.hparams.update(dataclasses.asdict(config))
        self.hparams["description"] = dataclasses.asdict(description) if description else None
        self.evaluations: dict[str, EvaluationResult] = {}  # the latest, by "val" and "test"
        # The scores of the model and of the constant baseline, for each batch of this epoch.
        self._batch_scores: list[tuple[PerRowScores, PerRowScores]] = []
        self._register_task_state()

    @classmethod
    def load_from_checkpoint(
        cls,
        checkpoint_path: Any,
        map_location: Any = None,
        hparams_file: Any = None,
        strict: bool | None = None,
        weights_only: bool | None = None,
        **overrides: Any,
    ) -> Self:
        """Load a checkpoint as Lightning does. `overrides` replace the constructor's arguments.

        Pass `network=`, unless `adactflow.fit` built the network itself.
        """
        parameters = inspect.signature(cls).parameters
        if not any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
            for name in overrides:  # Lightning would ignore an unknown one.
                check_choice(f"{cls.__name__} argument", name, parameters)
        if not checkpoints.has_metadata(checkpoint_path):
            if "network" in parameters and "network" not in overrides:
                raise UsageError(
                    "The checkpoint holds weights but no code. Build and convert the network as "
                    "before, and pass it as network=."
                )
            return super().load_from_checkpoint(
                checkpoint_path, map_location, hparams_file, strict, weights_only, **overrides
            )
        if hparams_file is not None:
            raise UsageError("A checkpoint of `fit` takes no hparams_file; pass keyword arguments.")
        checkpoint = checkpoints.read_checkpoint(checkpoint_path)
        description = checkpoint.metadata.description
        stored_type = get_task_type(description)
        task_class = cls.select_task_class(description)
        task_class = cls if issubclass(cls, task_class) else task_class
        if stored_type != cls.task_type or not issubclass(task_class, cls):
            name = CLASS_NAME_BY_TASK_TYPE[stored_type]
            raise UsageError(f"{checkpoint_path} holds a {name}, not a {cls.__name__}.")
        task = task_class.from_checkpoint(checkpoint, strict=strict is not False, **overrides)
        if map_location is None:
            return task
        # It may be a mapping or a function of the devices that the file names.
        stored = torch.load(checkpoint_path, map_location, weights_only=True, mmap=True)
        return task.to(next(iter(stored["state_dict"].values())).device)

    @classmethod
    def from_checkpoint(
        cls,
        checkpoint: checkpoints.Checkpoint,
        network: nn.Module | None = None,
        strict: bool = True,
        **overrides: Any,
    ) -> Self:
        metadata = checkpoint.metadata
        settings = {"description": metadata.description, **cls.select_settings(metadata.model)}
        task = cls(checkpoint.build_network(network), **settings | overrides)
        checkpoint.load_weights(task, task.network, strict)
        return task

    @classmethod
    def select_settings(cls, config: checkpoints.ModelConfig) -> dict[str, Any]:
        """Return the constructor's arguments in `config`, which must set no other task's."""
        LossConfig(**config.loss_settings).check_applicable(cls.loss_setting_names, cls.task_type)
        return config.task_settings

    @staticmethod
    @abc.abstractmethod
    def select_task_class(description: Description) -> type["SupervisedModule"]:
        """Return the class of this `task_type` that `fit` uses for `description`."""

    @abc.abstractmethod
    def _register_task_state(self) -> None:
        """Add the subclass's buffers and submodules."""

    @abc.abstractmethod
    def _compute_row_scores(self, outputs: Tensor, targets: Tensor) -> PerRowScores:
        """Return each row's "loss" and "target", and whatever else `_compute_metrics` needs."""

    @abc.abstractmethod
    def _compute_metrics(self, scores: PerRowScores) -> dict[str, float]: ...

    def _compute_selection_score(self, result: EvaluationResult) -> float:
        return result.metrics["loss"]

    def _calibrate_scores(self, scores: PerRowScores) -> PerRowScores:
        return scores

    def _unpack_batch(self, batch: Any) -> tuple[Tensor, Tensor]:
        return unpack_batch(batch)

    def _create_dummy_inputs(self, description: Description) -> Tensor:
        return torch.zeros(1, *description.input_shape, device=self.device)

    # Training

    @property  # type: ignore[misc]
    def automatic_optimization(self) -> bool:
        return not self.optimizer_config.runs_model

    @functools.cached_property
    def full_batch(self) -> bool:
        """Whether each optimizer step takes all the training rows."""
        return isinstance(strategies.create_strategy(self), strategies.FullBatchStrategy)

    @property
    def lr(self) -> float | None:
        """`optimizer_args["lr"]`, under the name that `Tuner.lr_find` sets."""
        return self.optimizer_config.optimizer_args.get("lr")

    @lr.setter
    def lr(self, value: float) -> None:
        optimizer_args = {**self.optimizer_config.optimizer_args, "lr": value}
        self.optimizer_config.optimizer_args = self.hparams["optimizer_args"] = optimizer_args
        if "strategy" in vars(self):
            self.strategy.update_learning_rate(value)

    def configure_callbacks(self) -> list[Callback]:
        # Pruning cannot flatten channels-last weights, and copies them before `setup` is called.
        if has_callback(self.trainer, ModelPruning):
            self.network.to(memory_format=torch.contiguous_format)
        return []

    def setup(self, stage: str) -> None:
        replace_precision_plugin(self.trainer)
        if stage == "fit":
            self.optimizer_config.check_trainer(self.trainer)
            replace_layer_sync(self.trainer)
        if stage == "fit" or is_validating_on_training_rows(self.trainer):
            self.strategy = strategies.create_strategy(self)

    def teardown(self, stage: str) -> None:
        vars(self).pop("strategy", None)  # It may hold all the training rows.

    def configure_optimizers(self) -> OptimizerLRScheduler:
        return self.strategy.configure_optimizers()

    def on_train_start(self) -> None:
        self.strategy.on_train_start()

    def on_train_end(self) -> None:
        self.strategy.on_train_end()

    def on_train_epoch_start(self) -> None:
        self.strategy.on_epoch_start()

    def training_step(self, batch: Any) -> Tensor | None:
        self.selection_score = None  # It applied to the weights before this step.
        return self.strategy.train_on_batch(*self._unpack_batch(batch))

    def on_train_epoch_end(self) -> None:
        self.log_synchronized(self.strategy.on_epoch_end(), "train_loss")

    def on_validation_start(self) -> None:
        if "strategy" in vars(self):
            self.strategy.check_last_loss()

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if "strategy" in vars(self):
            self.strategy.check_last_loss()
        if checkpoints.METADATA_KEY not in checkpoint:  # which would contain them
            # Weight decay needs them on resuming, and a new network may draw other random values.
            checkpoint[INITIAL_VALUES_KEY] = collect_initial_values(self.network)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        restore_initial_values(self.network, checkpoint.get(INITIAL_VALUES_KEY, {}))

    def log_synchronized(self, values: Mapping[str, float], progress_bar_key: str = "") -> None:
        """Log `values` that are equal on all ranks. Their maximum, unlike their mean, is exact."""
        for name, value in values.items():
            self.log(
                name,
                float(value),
                prog_bar=name == progress_bar_key,
                reduce_fx="max",
                sync_dist=True,
                add_dataloader_idx=False,
                batch_size=1,
            )

    # Evaluation

    def validation_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> None:
        with self._track_loader("val", batch_idx, dataloader_idx):
            if is_empty_batch(batch) or not is_validating_on_training_rows(self.trainer):
                self._score_batch(batch)
            else:
                assert isinstance(self.strategy, strategies.SelfValidatingStrategy)
                inputs, targets = self._unpack_batch(batch)
                self._record_scores(*self.strategy.predict_held_out(inputs, targets, batch_idx))

    def test_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> None:
        with self._track_loader("test", batch_idx, dataloader_idx):
            self._score_batch(batch)

    def _score_batch(self, batch: Any) -> None:
        if self.description is not None and is_empty_batch(batch):
            # This rank has no rows, but a sharded network runs only if every rank calls it.
            self(self._create_dummy_inputs(self.description))
        else:
            inputs, targets = self._unpack_batch(batch)
            self._record_scores(self(inputs), targets)

    def predict_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> Tensor:
        return self.compute_predictions(self(get_batch_inputs(batch)))

    def on_validation_epoch_start(self) -> None:
        self._start_evaluation()

    def on_test_epoch_start(self) -> None:
        self._start_evaluation()

    def on_validation_epoch_end(self) -> None:
        self._finish_loaders("val", len(self._get_batch_counts("val")))

    def on_test_epoch_end(self) -> None:
        self._finish_loaders("test", len(self._get_batch_counts("test")))

    def _start_evaluation(self) -> None:
        self._batch_scores.clear()
        self._loader_index = 0  # the loader to which `_batch_scores` belong

    def _get_batch_counts(self, split: str) -> list[int | float]:
        return self.trainer.num_test_batches if split == "test" else self.trainer.num_val_batches

    @contextlib.contextmanager
    def _track_loader(self, split: str, batch_index: int, loader_index: int) -> Iterator[None]:
        """Finish each of several loaders in its last step, so that Lightning reports it apart."""
        self._finish_loaders(split, loader_index)  # those that had no length
        yield
        batch_counts = self._get_batch_counts(split)
        if len(batch_counts) > 1 and batch_index + 1 == batch_counts[loader_index]:
            self._finish_loaders(split, loader_index + 1)

    def _finish_loaders(self, split: str, stop_index: int) -> None:
        while self._loader_index < stop_index:
            self._finish_loader(split)
            self._loader_index += 1

    @property
    def _is_fitting(self) -> bool:
        return self.trainer.state.fn == "fit"

    def _record_scores(self, outputs: Tensor, targets: Tensor) -> None:
        if len(targets) == 0:
            return
        outputs = outputs.to(torch.promote_types(outputs.dtype, torch.float32))
        scores = self._compute_row_scores(outputs, targets)
        constant = None if self._is_fitting else self.compute_constant_outputs(outputs)
        constant_scores = {} if constant is None else self._compute_row_scores(constant, targets)
        self._batch_scores.append((scores, constant_scores))

    def _gather_scores(self, split: str) -> tuple[PerRowScores, PerRowScores]:
        """Remove and return all ranks' recorded scores, of the model and of the baseline."""
        scores = _concatenate_ranks([scores for scores, _ in self._batch_scores])
        constant_scores = _concatenate_ranks([constant for _, constant in self._batch_scores])
        self._batch_scores.clear()
        return scores, constant_scores

    def _finish_loader(self, split: str) -> None:
        """Log the loader's metrics. The first loader also calibrates and selects the model."""
        scores, constant_scores = self._gather_scores(split)
        if not scores:
            return
        if self._loader_index == 0:
            scores = self._calibrate_scores(scores)
        metrics = self._compute_metrics(scores)
        has_one_loader = len(self._get_batch_counts(split)) == 1
        suffix = "" if has_one_loader else f"/dataloader_idx_{self._loader_index}"
        named_metrics = {f"{split}_{name}{suffix}": value for name, value in metrics.items()}
        self.log_synchronized(named_metrics, f"val_{self.primary_metric}{suffix}")
        if self._loader_index > 0:
            return
        constant_metrics = self._compute_metrics(constant_scores) if constant_scores else {}
        self.evaluations[split] = EvaluationResult(metrics, constant_metrics, scores)
        if split == "val":
            scores.pop("logits", None)  # Only those of the test rows are used later.
            if not self.trainer.sanity_checking:
                self.selection_score = self._compute_selection_score(self.evaluations[split])


def _concatenate_ranks(batch_scores: list[PerRowScores]) -> PerRowScores:
    """Concatenate the scores of all ranks on the CPU. Some ranks may have none."""
    return _concatenate_scores(distributed.all_gather(_concatenate_scores(batch_scores)))


def _concatenate_scores(chunks: list[PerRowScores]) -> PerRowScores:
    chunks = [chunk for chunk in chunks if chunk]
    names = chunks[0] if chunks else ()
    return {name: torch.cat([chunk[name] for chunk in chunks]).cpu() for name in names}
