"""Every use of Lightning's private attributes. Check these functions when Lightning is upgraded."""

import inspect
import operator
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Literal

from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from lightning.pytorch.loops.loop import _Loop
from lightning.pytorch.plugins import LayerSync
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.trainer import call
from lightning.pytorch.trainer.connectors.logger_connector.result import (
    _Metadata,
    _ResultMetric,
    _Sync,
)

LoopStage = Literal[
    "loader_setup", "epoch_start", "iteration_start", "batch", "validation", "epoch_end"
]
METHOD_BY_STAGE: dict[LoopStage, str] = {
    # Directly precedes `iter` on a new training loader.
    "loader_setup": "fit_loop._load_combined_loader_states",
    "epoch_start": "fit_loop.on_advance_start",
    # Calls `iter` on the training loader, except in epoch 0.
    "iteration_start": "fit_loop.epoch_loop.on_run_start",
    "batch": "fit_loop.epoch_loop.advance",
    # Follows every batch, and validates if that is due.
    "validation": "fit_loop.epoch_loop.on_advance_end",
    "epoch_end": "fit_loop.on_advance_end",
}


def disable_sigterm_handling(trainer: Any) -> None:
    """Stop `trainer` from installing its SIGTERM handler, for which it has no option.

    The handler broadcasts from wherever the signal interrupts the process, which corrupts any
    collective in progress. Without it, the broadcast in each step would only wait for the device.
    """
    trainer._signal_connector.register_signal_handlers = lambda: None
    trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor = lambda: None


def dump_checkpoint(trainer: Trainer) -> dict[str, Any]:
    """Return the checkpoint's content without writing it.

    `Trainer.save_checkpoint` ends with a barrier, at which the other ranks would wait forever if
    the write failed on rank 0.
    """
    return trainer._checkpoint_connector.dump_checkpoint()


def is_subprocess_ddp(strategy: object) -> bool:
    """Distinguish `ddp` from `ddp_spawn` and `ddp_fork`, which have the same class."""
    return isinstance(strategy, DDPStrategy) and strategy._start_method == "popen"


def get_layer_sync(trainer: Trainer) -> LayerSync | None:
    """Return the plugin of `sync_batchnorm=True`, an argument that the Trainer does not expose."""
    return getattr(trainer.strategy, "_layer_sync", None)


def set_layer_sync(trainer: Any, layer_sync: LayerSync) -> None:
    """Replace that plugin in a Trainer that the user has constructed."""
    trainer.strategy._layer_sync = layer_sync


def get_processed_epoch_count(trainer: Any) -> int:
    """Unlike `current_epoch`, this is correct while a resumed run prefetches its first batch."""
    return trainer.fit_loop.epoch_progress.current.processed


def restart_train_iterator(trainer: Any) -> None:
    """Restart the first epoch after a hook has iterated over the training loader.

    Lightning opens the epoch before `on_train_start`, and persistent workers have one iterator.
    """
    trainer.fit_loop._load_combined_loader_states()  # the "loader_setup" stage
    iter(trainer.fit_loop._data_fetcher)


def get_train_loaders_argument(trainer: Any) -> Any:
    """Return the loaders that were passed to `fit`, or None if a hook provides them."""
    source = trainer.fit_loop._data_source.instance
    return None if isinstance(source, LightningModule | LightningDataModule) else source


def set_up_module_early(trainer: Any) -> None:
    """From a callback's `setup`, run the module's `setup` and `configure_model` in advance.

    Lightning runs them after all callbacks' `setup`, and has no hook between them and the
    restoring of a checkpoint. Its own calls are skipped, since they could rebuild the layers.
    """
    module = trainer.lightning_module
    call._call_lightning_module_hook(trainer, "setup", stage=trainer.state.fn)
    call._call_configure_model(trainer)
    for name in ("setup", "configure_model"):
        if getattr(type(module), name) is not getattr(LightningModule, name):
            _replace_once(module, name, lambda *args, **kwargs: None)


def load_checkpoint_early(trainer: Any) -> dict[str, Any]:
    """From a callback's `setup`, return the checkpoint that `fit` resumes from, or {}.

    Until Lightning loads it, its path is only an argument of `Trainer._run`.
    """
    if trainer.strategy.restore_checkpoint_after_setup:  # such a strategy loads into the module
        return {}
    frames = (info.frame for info in inspect.stack(context=0))
    arguments = next(frame.f_locals for frame in frames if frame.f_code is Trainer._run.__code__)
    connector = trainer._checkpoint_connector
    connector.resume_start(arguments["ckpt_path"], arguments["weights_only"])
    _replace_once(connector, "resume_start", lambda *args, **kwargs: None)
    return connector._loaded_checkpoint


def call_before_loading_weights(trainer: Any, function: Callable[[dict[str, Any]], None]) -> None:
    """Pass a checkpoint's state dict to `function`. A callback's hook comes after the loading."""
    connector = trainer._checkpoint_connector

    def restore_model() -> None:
        if connector._loaded_checkpoint:
            function(connector._loaded_checkpoint["state_dict"])
        connector.restore_model()

    _replace_once(connector, "restore_model", restore_model)


def wrap_loop_stage(
    trainer: Trainer, stage: LoopStage, context: Callable[[], AbstractContextManager[None]]
) -> None:
    """Run each execution of `stage` inside `context()`.

    Lightning's hooks are all within these stages, where a checkpoint would miss the rest of one.
    """
    owner_path, _, name = METHOD_BY_STAGE[stage].rpartition(".")
    owner = operator.attrgetter(owner_path)(trainer)
    method = getattr(owner, name)

    def call_in_context(*args: Any) -> None:
        with context():
            method(*args)

    setattr(owner, name, call_in_context)


def is_last_batch(trainer: Any) -> bool:
    """Unlike `Trainer.is_last_batch`, this also holds at the limit of a loader without a length."""
    return trainer.fit_loop.epoch_loop._num_ready_batches_reached()


def is_stop_requested(trainer: Any) -> bool:
    """Return whether `should_stop` is set, and `min_epochs` and `min_steps` allow it."""
    return trainer.should_stop and trainer.fit_loop._can_stop_early


def is_epoch_truncated(trainer: Trainer) -> bool:
    """Return whether training stops before the last batch, although the epoch's end hooks run."""
    is_stopping = is_stop_requested(trainer) or 0 <= trainer.max_steps <= trainer.global_step
    return is_stopping and not is_last_batch(trainer)


def force_next_validation(trainer: Any) -> bool:
    """Before the "validation" stage, make it validate. Return whether it would not have."""
    epoch_loop = trainer.fit_loop.epoch_loop
    is_due = epoch_loop._should_check_val_fx(trainer.fit_loop._data_fetcher)
    if is_due or not trainer.enable_validation:
        return False
    _replace_once(epoch_loop, "_should_check_val_fx", lambda fetcher: True)
    return True


def get_train_loader_epoch(trainer: Any) -> float:
    """Return the epoch from which `reload_dataloaders_every_n_epochs` counts."""
    return trainer.fit_loop._last_train_dl_reload_epoch


def set_train_loader_epoch(trainer: Any, epoch: float) -> None:
    trainer.fit_loop._last_train_dl_reload_epoch = epoch


def observe_loaded_batches(trainer: Any, observe: Callable[[Any], None]) -> None:
    """Pass this epoch's remaining batches to `observe`, before any transfer hook changes them."""
    fetcher = trainer.fit_loop._data_fetcher
    iterator = fetcher.iterator

    def load_and_observe() -> tuple[Any, int, int]:
        item = next(iterator)
        observe(item[0])
        return item

    fetcher.iterator = iter(load_and_observe, None)  # `iter(iterator)` would restart the loader


def get_consumed_batch_count(trainer: Any) -> int:
    """Count the batches that the epoch has taken from its loader, except a prefetched one."""
    fetcher = trainer.fit_loop._data_fetcher
    return fetcher.fetched - len(getattr(fetcher, "batches", ()))


def add_consumed_batches(trainer: Any, batch_count: int) -> None:
    """Account for the batches that a loader skips by itself, so that its last one is recognized."""
    trainer.fit_loop._data_fetcher.fetched += batch_count


def discard_next_batch(trainer: Any) -> bool:
    """Take a batch from the training loader, and return whether there was one."""
    fetcher = trainer.fit_loop._data_fetcher
    # A `training_step` that takes an iterator reads through the wrapper.
    return next(getattr(fetcher, "iterator_wrapper", fetcher), None) is not None


def count_trained_batches(checkpoint: dict[str, Any]) -> tuple[int, int]:
    """Return the epoch in which `checkpoint` was written and its trained batches, or 0 after it."""
    progress = checkpoint["loops"]["fit_loop"]
    epochs = progress["epoch_progress"]["current"]
    batch_count = progress["epoch_loop.batch_progress"]["current"]["processed"]
    return epochs["processed"], batch_count if epochs["started"] > epochs["processed"] else 0


def restart_at_epoch(trainer: Any, epoch: int) -> None:
    """From `on_load_checkpoint`, make the run start `epoch` as an uninterrupted one would.

    Lightning's own restart omits the epoch's start hooks, repeats its first batches, and opens its
    loader before `set_epoch`. With `max_steps`, it also reenters an epoch that was complete.
    """
    fit_loop = trainer.fit_loop

    def load_state_dict(state_dict: dict[str, Any]) -> None:
        fit_loop.load_state_dict(state_dict)
        for counters in (fit_loop.epoch_progress.current, fit_loop.epoch_progress.total):
            counters.reset()
            counters.increment_by(epoch)
        _Loop.restarting.fset(fit_loop, False)  # type: ignore[attr-defined]
        fit_loop._resuming_from_checkpoint = False

    _replace_once(fit_loop, "load_state_dict", load_state_dict)


def restore_batch_progress(trainer: Any, stored_loops: dict[str, Any], batch_count: int) -> None:
    """After the "iteration_start" stage, count the epoch's first `batch_count` batches as done."""
    stored = stored_loops["fit_loop"]["epoch_loop.batch_progress"]
    progress = trainer.fit_loop.epoch_loop.batch_progress
    progress.reset()
    progress.total.increment_by(stored["total"]["processed"] - stored["current"]["processed"])
    is_last = stored["is_last_batch"] and stored["current"]["ready"] == batch_count
    progress.increment_by(batch_count, is_last)
    trainer._logger_connector._first_loop_iter = False  # or the next batch resets the logged sums


def run_validation_stage(trainer: Any, is_validated: bool) -> None:
    """Run the "validation" stage of a restored batch, without a validation that is complete."""
    trainer.fit_loop.epoch_loop._skip_next_val = is_validated
    trainer.fit_loop.epoch_loop.on_advance_end(trainer.fit_loop._data_fetcher)


def export_logged_values(trainer: Any) -> dict[str, Any]:
    """Return the latest metrics and the epoch's sums of `self.log`, which checkpoints omit."""
    sums = {}
    for key, result in trainer.fit_loop.epoch_loop._results.items():
        meta, sync = result.meta, result.meta.sync
        if result.is_tensor and meta.on_epoch and not result.has_reset and sync.group is None:
            arguments = vars(meta) | {"reduce_fx": meta.reduce_fx.__name__, "_sync": None}
            sums[key] = arguments, sync.should, sync.rank_zero_only, result.metric_state
    return {"latest": dict(trainer._logger_connector._callback_metrics), "sums": sums}


def restore_logged_values(trainer: Any, values: dict[str, Any]) -> None:
    trainer._logger_connector._callback_metrics.update(values["latest"])
    for key, (arguments, is_synchronized, is_rank_zero_only, state) in values["sums"].items():
        meta = _Metadata(**arguments)
        meta.sync = _Sync(trainer.strategy.reduce, is_synchronized, is_rank_zero_only)
        result = _ResultMetric(meta, is_tensor=True)
        vars(result).update(state, _update_count=1)
        trainer.fit_loop.epoch_loop._results[key] = result


def get_validation_metrics(trainer: Any) -> list[Any]:
    """Return the torchmetrics objects that Lightning resets after each validation."""
    results = trainer.fit_loop.epoch_loop.val_loop._results.values()
    return [result.value for result in results if not result.is_tensor]


def _replace_once(owner: object, name: str, replacement: Callable[..., Any]) -> None:
    """Make the next call of the method `name` of `owner` call `replacement`."""

    def restore_and_call(*args: Any, **kwargs: Any) -> Any:
        vars(owner).pop(name, None)
        return replacement(*args, **kwargs)

    vars(owner)[name] = restore_and_call
