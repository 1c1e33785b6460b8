"""Determine a LightningModule's conversion by tracing its first training step.

A step may update metrics, step optimizers or append to lists. It therefore runs on a copy of the
module, under a temporary Trainer that provides the batch and the hooks that the step relies on.
"""

import contextlib
import copy
import functools
import inspect
import logging
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from lightning.fabric.plugins.environments.lightning import LightningEnvironment
from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.utilities.seed import isolate_rng
from torch import nn
from torch.utils.data import DataLoader, Dataset

from adactflow import lightning_internals
from adactflow.conversion import report
from adactflow.conversion.analysis.grouping import CallGroup
from adactflow.conversion.analysis.recognition import EXCLUDED_ATTRIBUTE
from adactflow.conversion.convert import NothingConvertedError, convert_eligible
from adactflow.conversion.serialization import describe_conversion
from adactflow.errors import UsageError, format_list
from adactflow.progress import set_lightning_log_level

UNTRAINED_REASON = "its weights are not trained; name it in `where` to convert it"
# These have run for the original, or would add callbacks to the temporary Trainer.
SKIPPED_HOOKS = ("prepare_data", "setup", "teardown", "configure_model", "configure_callbacks")


@dataclass(frozen=True)
class TracedConversion:
    """The result of tracing, which applies to the original module."""

    conversion: dict[str, Any]  # from `describe_conversion`
    # For each untrained copy of a trained submodule, such as a moving average, the latter's path.
    source_by_copy: dict[str, str]


class _TracingFinished(Exception):
    """Stops the temporary Trainer. The argument is the `TracedConversion`."""


def trace_conversion(
    trainer: Trainer, activation: str, where: str | Sequence[str], arguments: dict[str, Any]
) -> TracedConversion:
    """Return how to convert the module that `trainer` is about to fit, which is left unchanged."""
    module = copy_module(trainer.lightning_module)
    data = copy.copy(getattr(trainer, "datamodule", None))
    for owner in filter(None, (module, data)):
        vars(owner).update({name: _do_nothing for name in SKIPPED_HOOKS if hasattr(owner, name)})
    vars(module)["manual_backward"] = _do_nothing
    device = trainer.strategy.root_device
    with set_lightning_log_level(logging.ERROR), warnings.catch_warnings(), isolate_rng():
        # The real Trainer gives the same messages, if they apply.
        warnings.filterwarnings("ignore", module="lightning")
        temporary_trainer = Trainer(
            accelerator=device.type,
            devices=1 if device.index is None else [device.index],
            plugins=[LightningEnvironment()],
            precision=trainer.precision,
            max_epochs=trainer.max_epochs or None,
            max_steps=trainer.max_steps or -1,
            limit_val_batches=0,
            default_root_dir=trainer.default_root_dir,
            callbacks=[_ConvertAtFirstBatch(activation, where, arguments)],
            logger=DummyLogger(),
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        loaders = lightning_internals.get_train_loaders_argument(trainer)
        try:
            temporary_trainer.fit(module, loaders, datamodule=data)
        except _TracingFinished as finished:
            return finished.args[0]
    raise UsageError("The training loader is empty, and conversion needs its first batch.")


def copy_module[Module: LightningModule](module: Module) -> Module:
    """Return a deep copy that shares only the data that `module` holds as attributes."""
    data_types = Dataset, DataLoader, LightningDataModule
    shared = {id(value): value for value in vars(module).values() if isinstance(value, data_types)}
    try:
        return copy.deepcopy(module, shared)
    except (TypeError, RuntimeError) as error:  # as for an open file, and for a non-leaf tensor
        raise UsageError(
            f"copy.deepcopy fails for {type(module).__name__} ({error}); create that attribute in "
            "on_fit_start, or omit it in __getstate__."
        ) from error


class _ConvertAtFirstBatch(Callback):
    def __init__(
        self, activation: str, where: str | Sequence[str], arguments: dict[str, Any]
    ) -> None:
        self.activation = activation
        self.where = where
        self.arguments = arguments

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
        trained = {p for group in groups for p in group["params"] if p.requires_grad}
        untrained = dict(_find_untrained_modules(pl_module, trained))
        source_by_copy = _match_copies(pl_module, untrained, trained)
        # A loss network or a teacher must keep its function, unless a pattern asks otherwise.
        is_keyword = self.where in ("all", "last_stage", "output")
        excluded_paths = list(untrained if is_keyword else source_by_copy)
        for path in excluded_paths:
            vars(untrained[path])[EXCLUDED_ATTRIBUTE] = True
        skipped_paths = [path for path in excluded_paths if path not in source_by_copy]
        try:
            with trainer.precision_plugin.train_step_context():
                self._convert(pl_module, batch)
        except NothingConvertedError as error:
            if not skipped_paths:
                raise
            raise UsageError(
                f"Nothing was converted, since {format_list(skipped_paths)} has no trained "
                f"weights. To convert it anyway, set `where` to {skipped_paths[0]}."
            ) from error
        skipped = [(path, UNTRAINED_REASON) for path in skipped_paths]
        vars(pl_module)[report.SKIPPED_ATTRIBUTE] += skipped
        raise _TracingFinished(TracedConversion(describe_conversion(pl_module), source_by_copy))

    def _convert(self, module: LightningModule, batch: Any) -> None:
        example: Any = module.example_input_array
        if example is not None:
            example = tuple(example) if isinstance(example, list) else example
            convert_eligible(module, self.activation, example, self.where, self.arguments)
            return
        if "dataloader_iter" in inspect.signature(module.training_step).parameters:
            raise UsageError(
                f"{type(module).__name__}.training_step takes an iterator, so it has no first "
                "batch; set the module's example_input_array."
            )
        module.on_train_batch_start(batch, 0)
        training_modes = {path: child.training for path, child in module.named_modules()}
        vars(module)["forward"] = functools.partial(_run_steps, module, training_modes)
        convert_eligible(
            module, self.activation, (batch,), self.where, self.arguments, _is_followed_by_weights
        )


def _run_steps(module: LightningModule, training_modes: dict[str, bool], batch: Any) -> Any:
    """Stand in for `forward`: run the training step in training mode, then in evaluation mode."""
    takes_index = len(inspect.signature(module.training_step).parameters) > 1
    arguments = (batch, 0) if takes_index else (batch,)
    stand_in = vars(module).pop("forward")  # the step itself may call `forward`
    try:
        with torch.enable_grad():  # a loss may contain derivatives
            for path, child in module.named_modules():
                child.training = training_modes.get(path, True)
            output = module.training_step(*copy.deepcopy(arguments))
            # This reaches the layers that training drops at random. Some steps cannot run in this
            # mode: a detector then returns boxes in place of losses.
            with contextlib.suppress(Exception):
                module.eval().training_step(*arguments)
    finally:
        vars(module)["forward"] = stand_in
    return output


def _is_followed_by_weights(_: object, group: CallGroup) -> bool:
    """A step includes the loss, whose activations could learn to lower it without the model."""
    return any(c.usage.feeds_weights or c.usage.feeds_weights_directly for c in group.calls)


def _find_untrained_modules(
    module: nn.Module, trained: set[nn.Parameter], prefix: str = ""
) -> Iterator[tuple[str, nn.Module]]:
    """Yield the outermost submodules that have both children and parameters, but train none."""
    for name, child in module.named_children():
        parameters = set(child.parameters())
        if not trained.isdisjoint(parameters):
            yield from _find_untrained_modules(child, trained, f"{prefix}{name}.")
        elif parameters and list(child.children()):
            yield f"{prefix}{name}", child


def _match_copies(
    module: nn.Module, untrained: dict[str, nn.Module], trained: set[nn.Parameter]
) -> dict[str, str]:
    """Find the untrained modules that equal a trained one, and must keep its parameter list."""
    sources = {p: m for p, m in module.named_modules() if not trained.isdisjoint(m.parameters())}
    source_by_copy = {}
    for path, candidate in list(untrained.items()):
        if isinstance(candidate, torch.optim.swa_utils.AveragedModel):
            del untrained[path]
            path, candidate = f"{path}.module", candidate.module
            untrained[path] = candidate
        for source_path, source in sources.items():
            if type(source) is type(candidate) and _have_equal_weights(source, candidate):
                source_by_copy[path] = source_path
    return source_by_copy


def _have_equal_weights(first: nn.Module, second: nn.Module) -> bool:
    weights, other_weights = list(first.parameters()), list(second.parameters())
    return len(weights) == len(other_weights) and all(map(torch.equal, weights, other_weights))


def _do_nothing(*_: Any, **__: Any) -> None:
    pass
