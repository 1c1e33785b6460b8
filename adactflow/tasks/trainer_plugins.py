"""Replacements for two Lightning plugins that would change the data or the network's function."""

from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.plugins import HalfPrecision, LayerSync, TorchSyncBatchNorm
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from adactflow.conversion.runtime import get_original_class
from adactflow.errors import UsageError
from adactflow.lightning_internals import get_layer_sync, set_layer_sync
from adactflow.tasks.model import Standardize

HALF_DTYPES = {"bf16-true": torch.bfloat16, "16-true": torch.float16}


class NetworkOnlyHalfPrecision(HalfPrecision):
    """`bf16-true` or `16-true` precision that rounds inputs only after they are standardized.

    Lightning's plugin also casts each batch and the standardization's statistics. In bfloat16, all
    targets from 2,044 to 2,056 then become 2,048.
    """

    def convert_module(self, module: nn.Module) -> nn.Module:
        for child in module.children():
            if not isinstance(child, Standardize):
                child.to(HALF_DTYPES[self.precision])
        return module

    def convert_input(self, data: Any) -> Any:
        return data


def replace_precision_plugin(trainer: Trainer) -> None:
    """Replace a plugin that would round the data. Call this before the module is cast."""
    plugin = trainer.precision_plugin
    if type(plugin) is HalfPrecision:
        trainer.strategy.precision_plugin = NetworkOnlyHalfPrecision(plugin.precision)
    elif plugin.precision in HALF_DTYPES and not isinstance(plugin, NetworkOnlyHalfPrecision):
        raise UsageError(
            f"{type(plugin).__name__} with precision {plugin.precision} would round the inputs and "
            "targets before they are standardized. Use precision bf16-mixed."
        )


class SyncBatchNormInPlace(LayerSync):
    """Changes the class of each BatchNorm, which keeps its hooks, its children and its mode.

    Lightning's plugin replaces every subclass with a plain SyncBatchNorm. That drops whatever else
    the subclass's `forward` does, such as the activation in timm's BatchNormAct2d.
    """

    def __init__(self) -> None:
        self.original_classes: dict[nn.Module, type] = {}

    def apply(self, model: nn.Module) -> nn.Module:
        sync_classes = {
            layer: _select_sync_class(name, get_original_class(layer))
            for name, layer in model.named_modules()
            if isinstance(layer, _BatchNorm) and not isinstance(layer, nn.SyncBatchNorm)
        }
        for layer, sync_class in sync_classes.items():
            self.original_classes[layer] = type(layer)
            layer.__class__ = sync_class
            vars(layer)["process_group"] = None  # None means all ranks.
        return model

    def revert(self, model: nn.Module) -> nn.Module:
        for layer, layer_class in self.original_classes.items():
            layer.__class__ = layer_class
            del layer.process_group
        self.original_classes.clear()
        return model


def replace_layer_sync(trainer: Trainer) -> None:
    if type(get_layer_sync(trainer)) is TorchSyncBatchNorm:
        set_layer_sync(trainer, SyncBatchNormInPlace())


def _select_sync_class(name: str, layer_class: type[_BatchNorm]) -> type[nn.SyncBatchNorm]:
    if layer_class.forward is _BatchNorm.forward:
        return nn.SyncBatchNorm
    from timm.layers.norm_act import BatchNormAct2d, SyncBatchNormAct  # timm is slow to import.

    if layer_class.forward is BatchNormAct2d.forward:
        return SyncBatchNormAct
    raise UsageError(
        f"{name} ({layer_class.__name__}) overrides BatchNorm's forward, which SyncBatchNorm would "
        "discard. Unset trainer.sync_batchnorm, or derive that class from nn.SyncBatchNorm."
    )
