"""Lightning's checkpoints of a user's module, with what a run needs to resume exactly."""

import contextlib
import dataclasses
import io
import math
import pickle
import pkgutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint

from adactflow import distributed, lightning_internals
from adactflow.callbacks.state import allow_plain_types
from adactflow.checkpoints import METADATA_KEY
from adactflow.checkpoints.format import load_plain_values
from adactflow.errors import UsageError
from adactflow.reuse.sources import REUSE_ACTIVATION
from adactflow.run.callbacks.checkpointing import AtomicCheckpointIO, BestAndLastCheckpoint
from adactflow.run.config.resolution import check_settings_match
from adactflow.run.config.schema import RunConfig, UserModelConfig

RUN_KEY = "adactflow_run"
RUN_FORMAT_VERSION = 1
# With this entry in the hyperparameters, Lightning constructs nested `class_path` values.
INSTANTIATOR = {"_instantiator": "lightning.pytorch.cli.instantiate_module"}

CheckpointContent = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class StoredModuleRun:
    """The entry under `RUN_KEY`."""

    id: str
    settings: dict[str, Any]  # those that affect the result, by dotted key
    score: float | None = None  # the best checkpoint has the lowest
    format: int = RUN_FORMAT_VERSION


def read_module_checkpoint(path: str | Path) -> CheckpointContent:
    """Read any Lightning checkpoint, without executing code from it."""
    try:
        with allow_plain_types():
            content = load_plain_values(path)
    except UsageError as error:
        if isinstance(error.__cause__, pickle.UnpicklingError) and (
            names := torch.serialization.get_unsafe_globals_in_checkpoint(path)
        ):
            raise UsageError(
                f"{path} holds objects of {', '.join(names)}. If you trust it, call "
                "torch.serialization.add_safe_globals with them where your module is defined."
            ) from error
        raise
    if not (isinstance(content, dict) and "state_dict" in content) or METADATA_KEY in content:
        raise UsageError(f"{path} is not a checkpoint of your own LightningModule.")
    if content.get(RUN_KEY, {}).get("format", 0) > RUN_FORMAT_VERSION:
        raise UsageError(f"{path} is from a later release; upgrade adactflow.")
    return content


def allow_hyperparameter_types(*owners: Any) -> contextlib.AbstractContextManager[None]:
    """Let checkpoints hold the types, such as dataclasses, that these modules were given."""
    buffer = io.BytesIO()
    hyperparameters = [owner.hparams for owner in owners if owner is not None]
    torch.save([_omit_networks(values) for values in hyperparameters], buffer)
    buffer.seek(0)
    names = torch.serialization.get_unsafe_globals_in_checkpoint(buffer)
    return allow_plain_types(*map(pkgutil.resolve_name, names))


def get_stored_run(content: CheckpointContent) -> StoredModuleRun | None:
    """Return None for a checkpoint that the user's own Trainer wrote."""
    return StoredModuleRun(**content[RUN_KEY]) if RUN_KEY in content else None


def flatten_settings(config: RunConfig[UserModelConfig]) -> dict[str, Any]:
    model = config.model.to_dict()
    if config.model.activation == REUSE_ACTIVATION:  # `ConvertActivations` stores the curves
        model["activation_args"] = model["activation_args"] | {"source": None}
    sections = {
        "model.init_args": model.pop("init_args", {}),
        "model": {k: v for k, v in model.items() if k not in ("class_path", "backbone")},
        "trainer": config.trainer.to_stored(),
    }
    settings = {f"{s}.{name}": v for s, section in sections.items() for name, v in section.items()}
    return settings | {"seed_everything": config.seed}


def check_resumable(config: RunConfig[UserModelConfig], content: CheckpointContent) -> None:
    if "optimizer_states" not in content:
        raise UsageError(
            f"{config.resume_path} holds only a model, and cannot be resumed; use init_from."
        )
    if stored_run := get_stored_run(content):
        check_settings_match(flatten_settings(config), stored_run.settings)


class PreloadedCheckpointIO(AtomicCheckpointIO):
    """Gives the Trainer a checkpoint that was read already, or that another rank has sent."""

    def __init__(self, content: CheckpointContent | None = None) -> None:
        self.content = content

    def load_checkpoint(self, path: Any, *_: Any, **__: Any) -> CheckpointContent:
        content, self.content = self.content, None  # a callback may load other files later
        return dict(content) if content else read_module_checkpoint(path)


class ModuleCheckpoint(BestAndLastCheckpoint):
    """Selects the best checkpoint by a metric that the module logs."""

    def __init__(self, directory: Path, config: RunConfig[UserModelConfig], run_id: str) -> None:
        super().__init__(directory, run_id)
        self.model = config.model
        self.stored_run = StoredModuleRun(run_id, flatten_settings(config))
        self.metric = self.model.monitored_metric
        self.validated_step: int | None = None
        self.score: float | None = None  # of the current weights

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        @contextlib.contextmanager
        def save_afterwards() -> Iterator[None]:
            yield
            self._save_epoch(trainer)

        # Lightning steps a ReduceLROnPlateau after the last hook of an epoch.
        lightning_internals.wrap_loop_stage(trainer, "epoch_end", save_afterwards)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Keep the user's own ModelCheckpoint from overwriting best.ckpt and last.ckpt."""
        directory = self.best_path.parent
        for callback in trainer.checkpoint_callbacks:
            if (
                isinstance(callback, ModelCheckpoint)
                and directory.resolve() == Path(callback.dirpath or "").resolve()
            ):
                callback.dirpath = str(directory / "lightning")

    def on_train_batch_start(self, *_: Any) -> None:
        self.score = None

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.sanity_checking:
            return
        self.validated_step = trainer.global_step
        # A training metric may not be logged until the epoch ends.
        is_expected = self.metric.name in trainer.callback_metrics or "val" in self.metric.name
        if is_expected and not trainer.is_last_batch:
            self._update_score(trainer)
            self.save_if_best(trainer, self.score)

    def _save_epoch(self, trainer: Trainer) -> None:
        try:
            if self.validated_step == trainer.global_step or not sum(trainer.num_val_batches):
                self._update_score(trainer)
                self.save_if_best(trainer, self.score)
        except UsageError:  # a misspelt `monitor` does not cost the epoch
            self.save_last_if_epoch_complete(trainer)
            raise
        self.save_last_if_epoch_complete(trainer)

    def _update_score(self, trainer: Trainer) -> None:
        """Average over the ranks, since the module may log without `sync_dist`."""
        score = None
        is_logged = any(distributed.all_gather(self.metric.name in trainer.callback_metrics))
        with distributed.propagate_usage_errors():
            if self.metric.name in trainer.callback_metrics or (
                self.model.monitor and not is_logged
            ):
                score = self.metric.compute_score(trainer.callback_metrics)
        scores = [value for value in distributed.all_gather(score) if value is not None]
        self.score = math.fsum(scores) / len(scores) if scores else None

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: CheckpointContent
    ) -> None:
        checkpoint[RUN_KEY] = dataclasses.asdict(self.stored_run) | {"score": self.score}
        key = pl_module.CHECKPOINT_HYPER_PARAMS_KEY
        if self.model.class_path is not None:  # the module need not call `save_hyperparameters`
            checkpoint[key] = self.model.init_args | self.model.dict_kwargs | INSTANTIATOR
            checkpoint.pop(pl_module.CHECKPOINT_HYPER_PARAMS_NAME, None)
        elif key in checkpoint:
            checkpoint[key] = _omit_networks(checkpoint[key])

    def read_score(self, path: Path) -> float | None:
        stored_run = get_stored_run(read_module_checkpoint(path))
        return stored_run.score if stored_run and stored_run.id == self.run_id else None

    def load_best(self, trainer: Trainer) -> tuple[Path | None, CheckpointContent]:
        """Return the best checkpoint's path and content, or None and the current state.

        Every rank must call this. Only rank 0 reads, since the ranks may not share a file system.
        """
        path = self.find_best_path()
        content: CheckpointContent = {"state_dict": {}}
        if path is None:
            content = lightning_internals.dump_checkpoint(trainer)
        elif trainer.is_global_zero:  # this run wrote the file, or has read it without unpickling
            content = torch.load(path, map_location="cpu", weights_only=False)
        for key in ("optimizer_states", "lr_schedulers", "callbacks"):
            content.pop(key, None)
        device = trainer.strategy.root_device
        state_dict = distributed.broadcast_state_dict(content.pop("state_dict"), device)
        return path, distributed.broadcast_object(content) | {"state_dict": state_dict}


def _omit_networks(hyperparameters: Mapping[str, Any]) -> dict[str, Any]:
    """A network among the hyperparameters would be pickled, although the state dict has it."""
    return {k: v for k, v in hyperparameters.items() if not isinstance(v, torch.nn.Module)}
