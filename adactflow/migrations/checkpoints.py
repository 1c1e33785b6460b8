"""Upgrade checkpoints of older formats, and rebuild and resume the runs that began in them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from adactflow.activations.parameters import parameter_groups
from adactflow.conversion.replacement import REPLACEMENTS_ATTRIBUTE
from adactflow.migrations.conversion import was_converted_by_0_3
from adactflow.modules import get_trainable_parameters


def upgrade_checkpoint(checkpoint: dict[str, Any], metadata: dict[str, Any]) -> None:
    """Upgrade a stored checkpoint and its `metadata` entry to the current format, in place."""
    while metadata["format"] in UPGRADE_BY_FORMAT:
        UPGRADE_BY_FORMAT[metadata["format"]](checkpoint, metadata)
        metadata["format"] += 1


def _upgrade_format_1(checkpoint: dict[str, Any], metadata: dict[str, Any]) -> None:
    metadata.update(run=None, selection=None, inputs={})
    checkpoint["callbacks"] = {}  # the state of a ModelCheckpoint, which runs no longer use
    if metadata["description"]["classes"] is not None:
        checkpoint["state_dict"]["temperature"] = torch.ones(())


def _upgrade_format_2(checkpoint: dict[str, Any], metadata: dict[str, Any]) -> None:
    if metadata["description"].get("keypoints"):
        metadata["selection"] = None  # a squared error, not comparable with a mean distance


def _upgrade_format_3(checkpoint: dict[str, Any], metadata: dict[str, Any]) -> None:
    metadata["as_in_0_3"] = True


def _upgrade_format_4(checkpoint: dict[str, Any], metadata: dict[str, Any]) -> None:
    description = metadata["description"]
    description["keeps_proportions"] = False
    if description["pixels"]:  # integers of over 8 bits lost their low byte; floats were unscaled
        integer_scales = dict.fromkeys(("uint16", "int16", "uint32", "int32"), 2.0**-8)
        description["value_scales"] = {"uint8": 1.0, "float": 1.0, **integer_scales}
    description["decimal"] = description.get("decimal") or "."
    for column in description.get("columns", ()):
        # Units were ignored, so 29% was 29. The fraction of missing values was not recorded.
        column.update(unit=None, usable=0.0)
        date_format = column.pop("format", None) or ""
        if column["kind"] == "date":
            date_order = {"%d-%m": "day", "%m-%d": "month"}.get(date_format[:5])
            column.update(order=date_order, separators="-/. ")


def _keep_unchanged(checkpoint: dict[str, Any], metadata: dict[str, Any]) -> None:
    """Every field that the next format adds has a default."""


UPGRADE_BY_FORMAT = {
    1: _upgrade_format_1,
    2: _upgrade_format_2,
    3: _upgrade_format_3,
    4: _upgrade_format_4,
    5: _keep_unchanged,
    6: _keep_unchanged,
}


@dataclass(frozen=True)
class LegacyOptions:
    """Metadata keys that a run inherits from an older checkpoint. The field names are stored.

    Attributes:
        as_in_0_3: The run began in release 0.3 or earlier, which converted fewer call sites.
    """

    as_in_0_3: bool = False

    @classmethod
    def from_dict(cls, metadata: dict[str, Any]) -> Self:
        return cls(metadata.get("as_in_0_3", False))

    @property
    def conversion_filter(self) -> Callable[..., bool] | None:
        """A predicate for the activations that the checkpoint has weights for, or None for all."""
        return was_converted_by_0_3 if self.as_in_0_3 else None

    def create_callbacks(self) -> list[Callback]:
        """Return the callbacks that a Trainer needs in order to resume the run."""
        return [RegroupOptimizer()] if self.as_in_0_3 else []


class RegroupOptimizer(Callback):
    """Moves the optimizer state of a backbone's own learnable activations to the `curves` group.

    Release 0.3 kept them in the `weights` group, and optimizers index parameters in group order.
    """

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        groups = parameter_groups(pl_module)
        converted = {
            p
            for m in pl_module.modules()
            if REPLACEMENTS_ATTRIBUTE in vars(m)
            for p in m.parameters()
        }
        old_order = sorted(
            get_trainable_parameters(pl_module).values(), key=lambda p: p in converted
        )
        new_order = [parameter for group in groups for parameter in group["params"]]
        new_indices = {parameter: index for index, parameter in enumerate(new_order)}
        for optimizer_state in checkpoint.get("optimizer_states", ()):
            old_groups = optimizer_state["param_groups"]
            is_ungrouped = len(old_groups) == 1 and "name" not in old_groups[0]
            old_sizes = [len(group["params"]) for group in old_groups if group["params"]]
            if is_ungrouped or old_sizes == [len(group["params"]) for group in groups]:
                continue
            optimizer_state["state"] = {
                new_indices[old_order[key]] if isinstance(key, int) else key: value
                for key, value in optimizer_state["state"].items()
            }
            optimizer_state["param_groups"] = [
                {**old, "name": new["name"], "params": [new_indices[p] for p in new["params"]]}
                for new, old in zip(groups, (old_groups[0], old_groups[-1]), strict=False)
            ]
            for scheduler in checkpoint["lr_schedulers"]:
                for key in ("base_lrs", "_last_lr", "lr_lambdas"):
                    scheduler[key] = [scheduler[key][0], scheduler[key][-1]][: len(groups)]
