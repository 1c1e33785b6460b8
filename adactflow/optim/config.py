"""The optimizer and loss settings of a task, and the learning-rate schedules that they can name.

Pickled tasks name both dataclasses, so their import paths and their fields are stable.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import LearningRateFinder, ModelPruning
from torch import nn

from adactflow.activations.parameters import find_activation_modules
from adactflow.errors import UsageError, check_choice, make_unknown_choice_error
from adactflow.lightning_internals import get_layer_sync
from adactflow.optim.base import SelfValidating
from adactflow.plugins import protocols, registry

MIN_AUTO_WEIGHT_DECAY = 0.05
MAX_AUTO_WEIGHT_DECAY = 0.3
MIN_WEIGHT_DECAY_ROW_COUNT = 48_000
WARMUP_FRACTION = 0.3
WARMUP_START_FACTOR = 0.04
WSD_WARMUP_FRACTION = 0.02
WSD_DECAY_FRACTION = 0.7
REGRESSION_LOSSES = ("squared_error", "quantile", "poisson")

# "balanced", a weight for each class in order, or weights by label.
ClassWeight = str | Sequence[float] | torch.Tensor | Mapping[Any, float]


def compute_cosine_factor(progress: float) -> float:
    return (1 + math.cos(math.pi * min(progress, 1))) / 2


def compute_one_cycle_factor(progress: float) -> float:
    if progress < WARMUP_FRACTION:
        return 1 - (1 - WARMUP_START_FACTOR) * compute_cosine_factor(progress / WARMUP_FRACTION)
    return compute_cosine_factor((progress - WARMUP_FRACTION) / (1 - WARMUP_FRACTION))


def compute_wsd_factor(progress: float) -> float:
    """Warmup-stable-decay: rise linearly, stay constant, and then fall linearly to 0."""
    warmup = WARMUP_START_FACTOR + (1 - WARMUP_START_FACTOR) * progress / WSD_WARMUP_FRACTION
    return max(min(warmup, 1, (1 - progress) / WSD_DECAY_FRACTION), 0)


# A schedule maps the completed fraction of the run to a factor of the learning rate. It leaves the
# momentum unchanged, so it suits any optimizer, and it stretches if a resumed run is extended.
SCHEDULES: dict[str, Callable[[float], float]] = {
    "constant": lambda progress: 1.0,
    "cosine": compute_cosine_factor,
    "one_cycle": compute_one_cycle_factor,
    "wsd": compute_wsd_factor,
}


@dataclasses.dataclass(frozen=True)
class LossConfig:
    """The settings of every task's loss. `ModelConfig` documents them."""

    loss: str | None = None
    quantile: float | None = None
    class_weight: list[float] | dict[Any, float] | str | None = None
    label_smoothing: float = 0.0
    multilabel: bool = False  # In a run, the data decides this.
    mixup_alpha: float = 0.0
    cutmix_alpha: float = 0.0

    def __post_init__(self) -> None:
        if self.loss is not None:
            check_choice("loss", self.loss, REGRESSION_LOSSES)
        if self.loss == "quantile" and (self.quantile is None or not 0 < self.quantile < 1):
            raise UsageError(f"quantile must be between 0 and 1, got {self.quantile}.")
        if self.loss != "quantile" and self.quantile is not None:
            raise UsageError(f"quantile needs loss to be 'quantile', got {self.loss!r}.")
        if not 0 <= self.label_smoothing < 1:
            raise UsageError(
                f"label_smoothing must be at least 0 and below 1, got {self.label_smoothing}."
            )
        check_rates(mixup_alpha=self.mixup_alpha, cutmix_alpha=self.cutmix_alpha)
        if isinstance(self.class_weight, str):
            check_choice("class_weight", self.class_weight, ["balanced"])
        elif self.class_weight is not None:
            _check_class_weights(self.class_weight)

    def check_applicable(self, accepted_names: Collection[str], task_type: str) -> None:
        """Raise if a setting outside `accepted_names` differs from its default."""
        for setting in dataclasses.fields(self):
            value = getattr(self, setting.name)
            if setting.name not in accepted_names and value != setting.default:
                raise UsageError(
                    f"{setting.name} is {value!r}, but does not apply to {task_type}; remove it."
                )


def check_rates(**rates: float | None) -> None:
    for name, rate in rates.items():
        if rate is not None and not rate >= 0:
            raise UsageError(f"{name} must not be negative, got {rate}.")


def check_penalties(penalties: dict[str, float], network: nn.Module) -> None:
    """Raise if one of `penalties` is not offered by any learnable activation of `network`."""
    layers = find_activation_modules(network)
    offered = {name for layer in layers for name in protocols.get_penalty_methods(layer)}
    for name in penalties.keys() - offered:
        raise make_unknown_choice_error("penalty", name, offered)


def find_penalty_terms(
    penalties: dict[str, float], network: nn.Module
) -> list[tuple[float, Callable[[], torch.Tensor]]]:
    """Return the weight and the method of each of `penalties`, for each activation that has it."""
    return [
        (penalties[name], compute_penalty)
        for activation in find_activation_modules(network)
        for name, compute_penalty in protocols.get_penalty_methods(activation).items()
        if name in penalties
    ]


def _check_class_weights(class_weight: list[float] | dict[Any, float]) -> None:
    # The classes that a mapping omits have a weight of 1.
    weights = [1, *class_weight.values()] if isinstance(class_weight, dict) else class_weight
    is_valid = isinstance(weights, list) and all(
        isinstance(weight, int | float) and 0 <= weight < math.inf for weight in weights
    )
    if not (is_valid and any(weights)):
        raise UsageError(
            "class_weight must have finite weights that are not negative and not all 0, got "
            f"{class_weight}."
        )


def convert_class_weight(class_weight: ClassWeight | None) -> Any:
    """Return a tensor, an array or any container as the plain values that a checkpoint stores."""
    if isinstance(class_weight, Mapping):
        return {_to_plain(label): _to_plain(weight) for label, weight in class_weight.items()}
    if isinstance(class_weight, list | tuple):
        return list(map(_to_plain, class_weight))
    return _to_plain(class_weight)


def _to_plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


@dataclasses.dataclass
class OptimizerConfig:
    """Optimizer settings. The plugin is loaded on first use, so prediction works without it."""

    optimizer: str
    optimizer_args: dict[str, Any]
    curve_lr: float | None
    schedule: str
    penalties: dict[str, float]
    head_lr: float | None = None

    def __post_init__(self) -> None:
        check_choice("schedule", self.schedule, SCHEDULES)
        check_rates(curve_lr=self.curve_lr, head_lr=self.head_lr)

    def __getstate__(self) -> dict[str, Any]:
        """Omit the cached properties, which would put the plugin's import path in a pickle."""
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    @functools.cached_property
    def factory(self) -> protocols.PluginFactory:
        return registry.load_and_check_plugin("optimizer", self.optimizer, self.optimizer_args)

    @functools.cached_property
    def runs_model(self) -> bool:
        """Whether the optimizer takes the model and runs its own forward and backward passes."""
        return protocols.has_model_parameter(self.factory)

    @property
    def holds_out_rows(self) -> bool:
        return isinstance(self.factory, type) and issubclass(self.factory, SelfValidating)

    def build_optimizer(
        self, *args: Any, row_count: int = 0, network: nn.Module | None = None, **kwargs: Any
    ) -> Any:
        """Call the plugin with these arguments too. `row_count` is the training size, if known."""
        kwargs |= protocols.filter_accepted_arguments(self.factory, network=network)
        user_args = dict(self.optimizer_args)
        if user_args.get("weight_decay") == "auto":
            # AdamW decays at every step, so fewer rows need more for the same effect per epoch.
            factor = max(MIN_WEIGHT_DECAY_ROW_COUNT / row_count, 1) if row_count else 1
            user_args["weight_decay"] = min(MIN_AUTO_WEIGHT_DECAY * factor, MAX_AUTO_WEIGHT_DECAY)
        with registry.translate_argument_errors("optimizer", self.optimizer, self.optimizer_args):
            return self.factory(*args, **kwargs, **user_args)

    def check_arguments(self) -> None:
        """Validate `optimizer_args` on a dummy parameter, unless the optimizer needs a model."""
        if not self.runs_model:
            self.build_optimizer([{"params": [nn.Parameter(torch.zeros(1))]}], network=nn.Module())

    def check_trainer(self, trainer: Trainer, **other_conflicts: object) -> None:
        """Raise for settings that a second-order optimizer does not support.

        `other_conflicts` maps the names of further settings to whether they are in use.
        """
        is_full_precision = trainer.precision in ("32-true", "64-true")
        conflicts = {
            f"trainer.precision {trainer.precision}": not is_full_precision,
            "trainer.accumulate_grad_batches": trainer.accumulate_grad_batches != 1,
            "trainer.gradient_clip_val": trainer.gradient_clip_val,
            "trainer.sync_batchnorm": trainer.world_size > 1 and get_layer_sync(trainer),
            "ModelPruning": has_callback(trainer, ModelPruning),
            "the learning rate finder": has_callback(trainer, LearningRateFinder),
            "model.penalties": self.penalties,
            "model.head_lr": self.head_lr is not None,
            **other_conflicts,
        }
        for setting, is_used in conflicts.items():
            if is_used and self.runs_model:
                raise UsageError(
                    f"{self.optimizer} uses exact derivatives and chooses its own steps, so it "
                    f"cannot work with {setting}. Remove that setting, or use adam."
                )


def has_callback(trainer: Any, callback_class: type) -> bool:
    return any(isinstance(callback, callback_class) for callback in trainer.callbacks)
