"""Resolve config sources into a `RunConfig`, with a checkpoint's settings as the defaults."""

import dataclasses
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import seed_everything

from adactflow import data as built_in_data
from adactflow.checkpoints import (
    Checkpoint,
    CheckpointMetadata,
    ModelConfig,
    StoredData,
    has_metadata,
    read_checkpoint,
)
from adactflow.errors import UsageError
from adactflow.reuse.factory import reuse
from adactflow.reuse.sources import REUSE_ACTIVATION
from adactflow.run.callbacks.tracking import WandbConfig
from adactflow.run.config.parser import contains_class_spec, merge_sources
from adactflow.run.config.schema import (
    STORED_TRAINER_ARGUMENTS,
    CheckpointingConfig,
    RunConfig,
    UserModelConfig,
)
from adactflow.run.config.sources import ConfigSource
from adactflow.run.config.user_model import has_module_object, has_user_module

# The `model` settings that a new run must share with the checkpoint of `init_from`.
ARCHITECTURE_SETTINGS = ("backbone", "backbone_args", "activation", "activation_args", "where")
# The settings that may change when a run is resumed.
CHANGEABLE_KEYS = (
    "model.compile",
    "data.path",
    "data.num_workers",
    "trainer.max_epochs",
    "trainer.max_steps",
)
MAX_VALUE_LENGTH = 200  # in a message; reused curves take kilobytes
INIT_FROM_HINT = " To train its weights with other settings, use init_from."


def resolve_config(sources: Sequence[ConfigSource], for_scoring: bool = False) -> RunConfig[Any]:
    """Merge and validate `sources`, seed the random generators, and construct the data module."""
    ckpt_path = _find_checkpoint_path(sources, "ckpt_path")
    init_from = _find_checkpoint_path(sources, "init_from")
    path = ckpt_path or init_from
    # A built-in task's checkpoint takes a LightningModule object as its network.
    is_network = path and any(map(has_module_object, sources)) and has_metadata(path)
    is_user_run = has_user_module(sources) and not is_network
    checkpoint = None
    if path and not is_user_run:
        checkpoint = read_checkpoint(path)
        sources = [_create_default_source(checkpoint.metadata, path), *sources]
    merged = merge_sources(sources, is_user_run)
    if for_scoring and not ckpt_path:
        raise UsageError("Scoring needs a trained model; set ckpt_path.")
    resume_path = Path(ckpt_path).expanduser() if ckpt_path and not for_scoring else None
    if checkpoint and resume_path and "optimizer_states" not in checkpoint.trainer_state:
        raise UsageError(f"{ckpt_path} holds only a model, and cannot be resumed; use init_from.")

    seed = _set_seed(merged.values.seed_everything)  # the data module may draw random numbers
    model_class: Any = UserModelConfig if is_user_run else ModelConfig
    model = model_class(**merged.values.model.as_dict() | merged.get_objects("model."))
    if model.activation == REUSE_ACTIVATION and "source" in model.activation_args:
        arguments = _embed_reused_curves(model.activation_args, checkpoint, bool(ckpt_path))
        model = dataclasses.replace(model, activation_args=arguments)
    notes: list[str] = []
    if checkpoint and for_scoring:
        model, notes = _restore_model_config(model, checkpoint.metadata.model, sources)
    data, trainer = merged.instantiate_sections()
    wandb = WandbConfig(**merged.values.wandb.as_dict())
    scored_path = Path(ckpt_path).expanduser() if ckpt_path and for_scoring else None
    config = RunConfig(
        seed,
        model,
        data,
        trainer,
        wandb,
        init_from,
        checkpoint,
        resume_path,
        tuple(notes),
        scored_path,
        CheckpointingConfig(**merged.values.checkpointing.as_dict()),
    )
    if checkpoint and not for_scoring:
        _check_matches_checkpoint(config, checkpoint.metadata)
    model.validate()
    return config


def _embed_reused_curves(
    arguments: dict[str, Any], checkpoint: Checkpoint | None, has_ckpt_path: bool
) -> dict[str, Any]:
    """Replace the path in `source` by its curves, so that the run never reads that file again."""
    if not has_ckpt_path:
        return reuse.embed_arguments(arguments)
    # For a user's module, `ConvertActivations` takes the curves from the checkpoint.
    stored = checkpoint.metadata.model.activation_args if checkpoint else {}
    return arguments | {"source": stored.get("source", arguments["source"])}


def _find_checkpoint_path(sources: Sequence[ConfigSource], key: str) -> str | None:
    """Return the value of `key` before parsing. A null in a config file does not undo a flag."""
    path = None
    for source in sources:
        if key in source.settings and (source.flags or source.settings[key]):
            path = source.settings[key]
    return str(path) if path else None


def _set_seed(setting: bool | int) -> int:
    """Seed with the given number; with a random one for true; with torch's own for false."""
    if setting is False:
        setting = torch.initial_seed() % 2**32
    return seed_everything(None if setting is True else setting, verbose=False)


def _create_default_source(metadata: CheckpointMetadata, path: str) -> ConfigSource:
    """Take only known names and settings, so that a checkpoint cannot choose what is imported."""
    defaults: dict[str, Any] = {"model": metadata.model.to_dict()}
    untyped_values = [defaults["model"]]
    if metadata.data and metadata.data.name in built_in_data.__all__:
        defaults["data"] = {"class_path": metadata.data.name, "init_args": metadata.data.args}
        untyped_values.append(metadata.data.args.get("path"))
    if contains_class_spec(untyped_values):
        raise UsageError(f"{path} is damaged, or not from adactflow: it contains a class_path.")
    if metadata.run:
        defaults["seed_everything"] = metadata.run.seed
        stored_trainer = metadata.run.trainer
        defaults["trainer"] = {
            name: value
            for name, value in stored_trainer.items()
            if name in STORED_TRAINER_ARGUMENTS
        }
    return ConfigSource(defaults)


def _restore_model_config(
    requested: ModelConfig, stored: ModelConfig, sources: Sequence[ConfigSource]
) -> tuple[ModelConfig, list[str]]:
    """Return the model to score, and notes. `stored` overrides a config file, but not a flag."""
    notes = []
    requested_values = requested.to_dict()
    for name, stored_value in stored.to_dict().items():
        if requested_values[name] == stored_value:
            continue
        if any(source.flags and name in source.get_section("model") for source in sources):
            raise _create_conflict_error(f"model.{name}", stored_value, requested_values[name])
        notes.append(
            f"The checkpoint has model.{name} = {_format_value(stored_value)}; scoring the "
            "checkpoint's model."
        )
    if requested.backbone_name == stored.backbone_name:  # it may be the user's network
        stored = dataclasses.replace(stored, backbone=requested.backbone)
    return stored, notes


def _check_matches_checkpoint(config: RunConfig, metadata: CheckpointMetadata) -> None:
    """Raise for a setting that must not change on resuming, or with `init_from`."""
    requested = _flatten_settings(config.model, config.data.to_stored(), config.trainer.to_stored())
    requested["seed_everything"] = config.seed
    stored = _flatten_settings(
        metadata.model, metadata.data, metadata.run.trainer if metadata.run else {}
    )
    if metadata.run:
        stored["seed_everything"] = metadata.run.seed
    if config.resume_path:
        check_settings_match(requested, stored)
        return
    fixed_keys = [f"model.{name}" for name in ARCHITECTURE_SETTINGS]
    if "poisson" in (config.model.loss, metadata.model.loss):  # its outputs are logarithms
        fixed_keys.append("model.loss")
    for key in fixed_keys:
        if requested[key] != stored[key]:
            raise _create_conflict_error(key, stored[key], requested[key])


def check_settings_match(requested: dict[str, Any], stored: dict[str, Any]) -> None:
    """Raise for a setting, by dotted key, that must not change when a run is resumed."""
    for key in (key for key in stored if key in requested and key not in CHANGEABLE_KEYS):
        # A run that set no precision may decline a GPU's default of bf16-mixed.
        if key == "trainer.precision" and stored[key] is None and str(requested[key])[:2] == "32":
            continue
        if requested[key] != stored[key]:
            hint = "" if key.removeprefix("model.") in ARCHITECTURE_SETTINGS else INIT_FROM_HINT
            raise _create_conflict_error(key, stored[key], requested[key], hint)


def _flatten_settings(
    model: ModelConfig, data: StoredData | None, trainer: dict[str, Any]
) -> dict[str, Any]:
    sections = {"model": model.to_dict(), "data": data.args if data else {}, "trainer": trainer}
    return {f"{s}.{name}": v for s, section in sections.items() for name, v in section.items()}


def _create_conflict_error(
    key: str, stored: object, requested: object, hint: str = ""
) -> UsageError:
    return UsageError(
        f"The checkpoint has {key} = {_format_value(stored)}, not {_format_value(requested)}; "
        f"remove that setting, or use the run's config.yaml.{hint}"
    )


def _format_value(value: object) -> str:
    return textwrap.shorten(repr(value), MAX_VALUE_LENGTH)
