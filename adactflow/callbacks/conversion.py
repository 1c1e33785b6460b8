"""The callback that converts a LightningModule, and trains its curves with its own optimizers."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import StochasticWeightAveraging, WeightAveraging
from lightning.pytorch.strategies import DDPStrategy, FSDPStrategy
from torch import nn
from torch.optim import Optimizer

from adactflow import distributed, lightning_internals
from adactflow.activations.parameters import curve_parameters
from adactflow.activations.state import collect_initial_values, restore_initial_values
from adactflow.callbacks import optimization, state
from adactflow.callbacks.first_step import trace_conversion
from adactflow.conversion.replacement import SiteAwareFactory, is_converted
from adactflow.conversion.serialization import apply_conversion, describe_conversion
from adactflow.errors import UsageError
from adactflow.integrations.pretrained import extend_library_models
from adactflow.optim.config import check_penalties, check_rates
from adactflow.optim.curves import decay_towards_initial_values, record_missing_initial_values
from adactflow.plugins import registry
from adactflow.tasks.trainer_plugins import replace_layer_sync

INITIAL_VALUES_KEY = "adactflow_initial_values"
# The attribute of a module, and the entry of its checkpoints, that holds `embed_arguments`.
EMBEDDED_ARGUMENTS_KEY = "adactflow_activation_args"


class ConvertActivations(Callback):
    """Converts a LightningModule's activations in place, when `Trainer.fit` starts.

    The example input is the module's `example_input_array`, or else its first training step. The
    other stages, such as `Trainer.test`, convert the module as their `ckpt_path` records.

    Args:
        activation: The name of an activation. None converts nothing, and applies the settings
            below to the learnable activations that the module already has.
        activation_args: The activation's arguments, such as the `source` of "reuse".
        where: "all", "last_stage", "output", or patterns for module paths, such as "decoder".
        curve_lr: The peak learning rate of the curves. They follow their optimizer's schedule.
        penalties: The weight of each activation penalty, such as "smoothness", by name.

    Example:
        >>> callbacks = [adactflow.ConvertActivations("adact", {"hinges": 5}, curve_lr=0.02)]
    """

    def __init__(
        self,
        activation: str | None = "adact",
        activation_args: dict[str, Any] | None = None,
        where: str | Sequence[str] = "all",
        curve_lr: float | None = None,
        penalties: dict[str, float] | None = None,
    ) -> None:
        self.activation_args = dict(activation_args or {})
        self.activation = activation and registry.get_plugin_name("activation", activation)
        if self.activation is not None:
            registry.load_and_check_plugin("activation", self.activation, self.activation_args)
        check_rates(curve_lr=curve_lr)
        self.where = where
        self.curve_lr = curve_lr
        self.penalties = dict(penalties or {})
        self._new_curve_names: set[str] = set()
        self._prepared_optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage != "fit":
            lightning_internals.call_before_loading_weights(
                trainer,
                lambda state_dict: state.restore_conversion(
                    pl_module, state_dict, trainer.ckpt_path
                ),
            )
            return
        self._check_trainer(trainer)
        replace_layer_sync(trainer)
        # The layers must exist now, since the next callbacks may copy, freeze or prune them.
        lightning_internals.set_up_module_early(trainer)
        record_missing_initial_values(pl_module)
        self.prepare_weights(pl_module)
        if self.activation is not None and state.has_stored_conversion(pl_module):
            state.check_activation(pl_module, self.activation, self.activation_args)
        elif self.activation is not None:
            self._convert(trainer, pl_module, self.activation)
        if curve_parameters(pl_module):  # a baseline with fixed activations has no penalties
            check_penalties(self.penalties, pl_module)

    def prepare_weights(self, module: LightningModule) -> None:
        """A hook for subclasses, between the construction of the layers and their conversion."""

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """The optimizers exist, and a checkpoint has not restored their state yet."""
        new_optimizers = [o for o in trainer.optimizers if o not in self._prepared_optimizers]
        self._prepared_optimizers.update(new_optimizers)
        parameters = dict(pl_module.named_parameters())
        curves = {parameters[name] for name in self._new_curve_names & parameters.keys()}
        trainable_curves = {curve for curve in curves if curve.requires_grad}
        optimization.add_missing_curves(new_optimizers, pl_module, trainable_curves)
        for optimizer in new_optimizers:
            self.prepare_optimizer(optimizer, pl_module)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.on_fit_start(trainer, pl_module)  # a LearningRateFinder rebuilds the optimizers

    def prepare_optimizer(self, optimizer: Optimizer, module: LightningModule) -> None:
        if not curve_parameters(module):
            return
        if isinstance(optimizer, torch.optim.LBFGS) and (
            self.curve_lr is not None or self.penalties
        ):
            raise UsageError("LBFGS chooses its own steps; unset curve_lr and penalties.")
        if self.penalties:
            optimization.add_penalty_gradients(optimizer, module, self.penalties)
        if self.curve_lr is not None:
            optimization.set_curve_rate(optimizer, module, self.curve_lr)
        decay_towards_initial_values(optimizer, module)

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        checkpoint[INITIAL_VALUES_KEY] = collect_initial_values(pl_module)
        if EMBEDDED_ARGUMENTS_KEY in vars(pl_module):
            checkpoint[EMBEDDED_ARGUMENTS_KEY] = vars(pl_module)[EMBEDDED_ARGUMENTS_KEY]

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        restore_initial_values(pl_module, checkpoint.get(INITIAL_VALUES_KEY, {}))

    def _check_trainer(self, trainer: Trainer) -> None:
        strategy = trainer.strategy
        if isinstance(strategy, DDPStrategy) and not lightning_internals.is_subprocess_ddp(
            strategy
        ):
            raise UsageError(
                "With ddp_spawn or ddp_notebook, the calling process would receive the weights "
                "without their curves; use strategy ddp, or call adactflow.convert before fit."
            )
        callbacks = trainer.callbacks  # type: ignore[attr-defined]
        for callback in callbacks[: callbacks.index(self)]:
            if isinstance(callback, ConvertActivations):
                raise UsageError(
                    "The Trainer has ConvertActivations twice. adactflow.fit adds one itself, so "
                    "move the settings of yours to the model section."
                )
            if isinstance(callback, WeightAveraging | StochasticWeightAveraging):
                raise UsageError(
                    f"{type(callback).__name__} copies the module, so list it after "
                    "ConvertActivations in the Trainer's callbacks."
                )

    def _convert(self, trainer: Trainer, module: LightningModule, activation: str) -> None:
        name = type(module).__name__
        if is_converted(module):
            raise UsageError(f"{name} is converted already; set activation to null.")
        if _is_sharded(trainer, module):
            raise UsageError(
                f"{name}.configure_model shards it, and curves added afterwards would not be "
                "synchronized; call adactflow.convert there first, and set activation to null."
            )
        existing_curves = set(curve_parameters(module))
        arguments = self._embed_arguments(trainer, activation)
        traced = trace_conversion(trainer, activation, self.where, arguments)
        traced = distributed.broadcast_object(traced)  # the ranks have different batches
        apply_conversion(module, traced.conversion, name)
        new_curves = set(curve_parameters(module)) - existing_curves
        self._new_curve_names = {n for n, p in module.named_parameters() if p in new_curves}
        for copy_path, source_path in traced.source_by_copy.items():
            _convert_copy(module.get_submodule(copy_path), module.get_submodule(source_path))
        restore_initial_values(module, distributed.broadcast_object(collect_initial_values(module)))
        extend_library_models(module)
        state.store_conversion(module)

    def _embed_arguments(self, trainer: Trainer, activation: str) -> dict[str, Any]:
        """A resumed run takes the source from its checkpoint, since the file may have changed."""
        factory = registry.load_plugin("activation", activation)
        if not isinstance(factory, SiteAwareFactory):
            return self.activation_args
        stored = lightning_internals.load_checkpoint_early(trainer).get(EMBEDDED_ARGUMENTS_KEY, {})
        with distributed.propagate_usage_errors():
            arguments = factory.embed_arguments(self.activation_args | stored)
        vars(trainer.lightning_module)[EMBEDDED_ARGUMENTS_KEY] = arguments
        return arguments


def _is_sharded(trainer: Trainer, module: nn.Module) -> bool:
    if isinstance(trainer.strategy, FSDPStrategy):
        return any(hasattr(child, "_fsdp_wrapped_module") for child in module.modules())
    return any(hasattr(parameter, "device_mesh") for parameter in module.parameters())


def _convert_copy(module_copy: nn.Module, source: nn.Module) -> None:
    """Keep an untrained copy, such as a moving average, equal to its converted `source`."""
    if is_converted(source):
        apply_conversion(module_copy, describe_conversion(source), type(source).__name__)
        module_copy.load_state_dict(source.state_dict())
        for parameter in curve_parameters(module_copy):
            parameter.requires_grad_(False)
