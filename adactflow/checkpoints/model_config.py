"""The `model` section of a config."""

import functools
from dataclasses import dataclass, field, fields
from typing import Any

import torch
from torch import nn

from adactflow.activations.calibration import CALIBRATION_METHODS
from adactflow.checkpoints.monitoring import MonitoredMetric
from adactflow.conversion.replacement import build_activation
from adactflow.errors import UsageError, check_choice
from adactflow.optim.config import LossConfig, OptimizerConfig, check_penalties
from adactflow.plugins import protocols, registry


def format_placeholder(value: object) -> str:
    """Return the text, such as "<DataFrame>", that is written in place of a Python object."""
    return f"<{type(value).__name__}>"


def is_placeholder(value: object) -> bool:
    return isinstance(value, str) and value.startswith("<") and value.endswith(">")


def build_sample_activation(name: str, arguments: dict[str, Any]) -> nn.Module:
    """Build one instance of an activation plugin, to inspect it, without consuming random state."""
    with (
        registry.translate_argument_errors("activation", name, arguments),
        torch.random.fork_rng([]),
    ):
        factory = registry.load_and_check_plugin("activation", name, arguments)
        return build_activation(factory, 8, 1, arguments)


@dataclass(frozen=True)
class ModelConfig:
    """Which network to train, and how. `adactflow plugins` lists the names and their arguments.

    Args:
        backbone: A backbone's name, or from Python a network.
        backbone_args: The backbone's arguments.
        activation: The activation that replaces those of the backbone; null keeps them.
        activation_args: The activation's arguments.
        where: Which activations to replace: all, last_stage, output, or patterns such as layer4.*.
        calibration: How to set the knots from training data: quantile, even or centered.
        freeze_statistics: Keep BatchNorm's running means and variances fixed.
        optimizer: The optimizer's name.
        optimizer_args: The optimizer's arguments, such as lr.
        curve_lr: The learning rate of the activations' parameters; by default the optimizer's.
        head_lr: The learning rate of the last layer; by default the optimizer's.
        schedule: The learning rate schedule: one_cycle, cosine, wsd or constant.
        penalties: The weight of each activation penalty, such as smoothness, by name.
        loss: A regression's loss: squared_error (the default), quantile or poisson.
        quantile: The quantile that the quantile loss predicts, such as 0.9.
        class_weight: The classes' weights in the loss: balanced, a list, or a mapping by label.
        label_smoothing: The fraction of each target that is spread evenly over the classes.
        mixup_alpha: The parameter of Mixup's beta distribution, such as 0.8; 0 turns Mixup off.
        cutmix_alpha: The same for CutMix, such as 1.0. With both, each batch gets one at random.
        ema_decay: Validate and save a moving average of the weights, with a decay such as 0.9999.
        monitor: The logged metric that selects the best checkpoint, such as val_auc.
        mode: Whether the best checkpoint has its min or its max; by default its name decides.
        compile: Train with torch.compile.
    """

    backbone: str | nn.Module = "mlp"
    backbone_args: dict[str, Any] = field(default_factory=dict)
    activation: str | None = "adact"
    activation_args: dict[str, Any] = field(default_factory=dict)
    where: str | list[str] = "all"
    calibration: str | None = None
    freeze_statistics: bool = False
    optimizer: str = "adam"
    optimizer_args: dict[str, Any] = field(default_factory=dict)
    curve_lr: float | None = None
    head_lr: float | None = None
    schedule: str = "one_cycle"
    penalties: dict[str, float] = field(default_factory=dict)
    loss: str | None = None
    quantile: float | None = None
    class_weight: list[float] | dict[Any, float] | str | None = None
    label_smoothing: float = 0.0
    mixup_alpha: float = 0.0
    cutmix_alpha: float = 0.0
    ema_decay: float | None = None
    monitor: str | None = None
    mode: str | None = None
    compile: bool = False

    @functools.cached_property
    def backbone_name(self) -> str:
        """The plugin's name, with `auto` resolved, or the placeholder of a user's network."""
        if isinstance(self.backbone, nn.Module):
            return format_placeholder(self.backbone)
        if self.backbone == "auto":
            return protocols.get_preferred_backbone(self.load_plugin("optimizer"))
        return self.backbone

    @property
    def optimizer_settings(self) -> dict[str, Any]:
        """The keyword arguments of `OptimizerConfig`, which the task classes also take."""
        return {setting.name: getattr(self, setting.name) for setting in fields(OptimizerConfig)}

    @property
    def loss_settings(self) -> dict[str, Any]:
        """The keyword arguments of `LossConfig`."""
        names = {setting.name for setting in fields(LossConfig)}
        return {name: value for name, value in vars(self).items() if name in names}

    @property
    def task_settings(self) -> dict[str, Any]:
        """The optimizer settings, and the loss settings that differ from their defaults."""
        defaults = vars(LossConfig())
        changed = {name: v for name, v in self.loss_settings.items() if v != defaults[name]}
        return self.optimizer_settings | changed

    @property
    def monitored_metric(self) -> MonitoredMetric | None:
        """The metric that selects the best checkpoint, or None for the task's default."""
        return None if self.monitor is None else MonitoredMetric(self.monitor, self.mode)

    @property
    def image_format(self) -> protocols.ImageFormat:
        factory = None if is_placeholder(self.backbone_name) else self.load_plugin("backbone")
        return protocols.get_image_format(factory, self.backbone_args)

    def find_tokenizer(self) -> str | None:
        """Return the name of a pretrained backbone's tokenizer. This may query the Hub."""
        factory = None if is_placeholder(self.backbone_name) else self.load_plugin("backbone")
        return protocols.get_tokenizer_name(factory, self.backbone_args)

    def to_dict(self) -> dict[str, Any]:
        """Return the section as the plain values that a checkpoint stores."""
        values = {setting.name: getattr(self, setting.name) for setting in fields(self)}
        return {**values, "backbone": self.backbone_name}

    def load_plugin(self, plugin_type: protocols.PluginType) -> protocols.PluginFactory:
        """Return the factory of the backbone, the activation or the optimizer."""
        name = self.backbone_name if plugin_type == "backbone" else getattr(self, plugin_type)
        if is_placeholder(name):
            raise UsageError(
                f"model.backbone was a Python object, {name}, whose code is not stored. Pass it "
                "again from Python, as adactflow.load(path, network) or as model.backbone."
            )
        return registry.load_and_check_plugin(
            plugin_type, name, getattr(self, f"{plugin_type}_args")
        )

    def validate(self) -> None:
        """Raise `UsageError` for any invalid setting that can be detected without data."""
        is_built_in_backbone = False
        if not is_placeholder(self.backbone_name):
            factory = self.load_plugin("backbone")
            protocols.run_precheck(factory, self.backbone_args)
            is_built_in_backbone = factory.__module__.startswith("adactflow.")
        elif self.backbone_args:
            raise UsageError(
                f"model.backbone_args must be empty when model.backbone is a network, got "
                f"{self.backbone_args}."
            )
        if self.calibration is not None:
            check_choice("calibration", self.calibration, CALIBRATION_METHODS)
        if self.monitored_metric is None and self.mode is not None:
            raise UsageError(f"model.mode is {self.mode!r}, but model.monitor names no metric.")
        if self.ema_decay is not None and not 0 < self.ema_decay < 1:
            raise UsageError(f"model.ema_decay must be between 0 and 1, got {self.ema_decay}.")
        LossConfig(**self.loss_settings)
        optimizer_config = OptimizerConfig(**self.optimizer_settings)
        optimizer_config.check_arguments()
        sample_activation = nn.Module()
        if self.activation is not None:
            sample_activation = build_sample_activation(self.activation, self.activation_args)
        # Other backbones may contain learnable activations that offer further penalties.
        if is_built_in_backbone:
            check_penalties(self.penalties, sample_activation)
