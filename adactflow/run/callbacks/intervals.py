"""Write last.ckpt within an epoch: at intervals, and when the run stops."""

import contextlib
import enum
import time
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities.exceptions import SIGTERMException

from adactflow import distributed, lightning_internals
from adactflow.readback import DelayedScalar
from adactflow.run.callbacks.checkpointing import BestAndLastCheckpoint
from adactflow.run.callbacks.resumption import ExactResume
from adactflow.run.cluster.stopping import StopOnSigterm
from adactflow.run.config.schema import CheckpointingConfig, RunConfig


class _Request(enum.IntEnum):
    """What a rank asks for after the next optimizer step. All ranks follow the largest."""

    CONTINUE = 0
    SAVE = 1
    SAVE_AND_STOP = 2


def add_resume_callbacks(
    callbacks: Sequence[Callback],
    config: RunConfig[Any],
    saver: BestAndLastCheckpoint,
    sigterm_callback: StopOnSigterm,
) -> list[Callback]:
    """Return `callbacks` and those that save, stop and resume a run, in the order they need."""
    resume = ExactResume()
    savers = [] if config.trainer.enable_checkpointing is False else [saver]
    interval_saver = IntervalSaver(config.checkpointing, resume, sigterm_callback, *savers)
    return [resume, sigterm_callback, *callbacks, interval_saver, *savers]


class IntervalSaver(Callback):
    """Saves between an optimizer step and its validation, and then stops if there was a signal.

    An epoch's last batch is left to the checkpoint at its end: the module's `on_train_epoch_end`
    may need outputs that it has collected, of which a resumed epoch must then have some.
    """

    def __init__(
        self,
        config: CheckpointingConfig,
        resume: ExactResume,
        sigterm_callback: StopOnSigterm,
        saver: BestAndLastCheckpoint | None = None,
    ) -> None:
        self.config = config
        self.resume = resume
        self.sigterm_callback = sigterm_callback
        self.saver = saver
        self._shared_request: DelayedScalar | None = None
        self._is_stop_deferred = False
        self._is_saved = False  # whether last.ckpt has the current batch

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.trainer = trainer
        lightning_internals.wrap_loop_stage(trainer, "batch", self._save_after_batch)
        lightning_internals.wrap_loop_stage(trainer, "validation", self._save_if_truncated)

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        # The result is read after the batch is queued, so that the device is never left idle.
        if trainer.world_size > 1:
            request = torch.full((), self._get_request().value, device=trainer.strategy.root_device)
            self._shared_request = DelayedScalar(distributed.all_reduce_max(request))

    @contextlib.contextmanager
    def _save_after_batch(self) -> Iterator[None]:
        trainer = self.trainer
        previous_step, self._is_saved = trainer.global_step, False
        yield
        is_last_batch = lightning_internals.is_last_batch(trainer)
        # `max_time` can expire between two optimizer steps, which would lose the gradients so far.
        should_stop = trainer.should_stop or self._is_stop_deferred
        self._is_stop_deferred = should_stop and not (self.resume.has_stepped or is_last_batch)
        trainer.should_stop = should_stop and not self._is_stop_deferred
        # A run at `max_steps` cannot resume, so its checkpoint must follow the final validation.
        if not self.resume.has_stepped or is_last_batch or trainer.global_step == trainer.max_steps:
            return
        request = self._shared_request.read() if self._shared_request else self._get_request()
        interval = self.config.every_n_steps
        is_due = interval and trainer.global_step // interval > previous_step // interval
        # A stop triggers a validation that an uninterrupted run would not have.
        if request or is_due or lightning_internals.is_stop_requested(trainer):
            self._save()
        if request == _Request.SAVE_AND_STOP:
            raise SIGTERMException

    @contextlib.contextmanager
    def _save_if_truncated(self) -> Iterator[None]:
        yield
        if not self._is_saved and lightning_internals.is_epoch_truncated(self.trainer):
            self._save()

    def _get_request(self) -> _Request:
        if self.sigterm_callback.signal_time is not None:
            return _Request.SAVE_AND_STOP
        minutes = self.config.every_n_minutes
        if self.saver and minutes and time.monotonic() - self.saver.last_save_time >= 60 * minutes:
            return _Request.SAVE
        return _Request.CONTINUE

    def _save(self) -> None:
        self._is_saved = True
        if self.saver is not None:
            self.saver.save_last(self.trainer)
