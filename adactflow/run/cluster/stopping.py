"""Stop on SIGTERM or Ctrl-C, with all ranks at the same step."""

import contextlib
import functools
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from lightning.fabric.utilities.seed import pl_worker_init_function
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities.exceptions import SIGTERMException

from adactflow import distributed
from adactflow.run.callbacks.progress import add_step_progress_hook
from adactflow.workers import protect_workers

# How long a validation may continue after a signal. No checkpoint can be written within one, since
# a callback may have swapped the weights. Schedulers usually wait 30 seconds before SIGKILL.
VALIDATION_TIMEOUT_SECONDS = 10


class StopOnSigterm(Callback):
    """Stops before an epoch or an evaluation batch, once `handle_sigterm` has seen a signal.

    `IntervalSaver` stops within an epoch. Lightning's handler broadcasts from wherever the signal
    interrupts a rank, which corrupts any collective in progress, such as a checkpoint's. Its ranks
    then exit independently, and none checks for the signal during evaluation.
    """

    def __init__(self, has_equal_evaluation_batches: bool = True) -> None:
        # Otherwise the ranks cannot agree before each evaluation batch.
        self.stops_evaluation = has_equal_evaluation_batches or distributed.get_world_size() == 1
        self.signal_time: float | None = None
        self.has_started = False
        self.is_training = False

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.has_started = False  # a resumed epoch may first read its loader for a long time
        # Ranks have unequal numbers of chunks in a full-batch step, so they cannot agree within it.
        if distributed.get_world_size() == 1:
            add_step_progress_hook(trainer, lambda fraction: self._raise_if_signalled(trainer))

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._raise_if_signalled(trainer)

    def on_train_batch_start(self, *_: Any) -> None:
        self.has_started = self.is_training = True

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.is_training = False

    def on_validation_batch_start(self, trainer: Trainer, *_: Any) -> None:
        if self.stops_evaluation:
            self.has_started = True
            self._raise_if_signalled(trainer, VALIDATION_TIMEOUT_SECONDS if self.is_training else 0)

    def on_test_batch_start(self, trainer: Trainer, *_: Any) -> None:
        self.on_validation_batch_start(trainer)

    def _raise_if_signalled(self, trainer: Trainer, timeout_seconds: float = 0) -> None:
        signal_time = self.signal_time
        is_due = signal_time is not None and time.monotonic() - signal_time >= timeout_seconds
        if distributed.is_true_on_any_rank(is_due, trainer.strategy.root_device):
            raise SIGTERMException


@contextlib.contextmanager
def handle_sigterm(callback: StopOnSigterm) -> Iterator[None]:
    """Make SIGTERM to any rank raise SIGTERMException, a SystemExit, on all ranks.

    During training, the first Ctrl-C does the same. The Trainer must have `callback`, and must have
    been passed to `disable_sigterm_handling`.
    """
    previous_handler = signal.getsignal(signal.SIGTERM)

    def on_sigterm(signal_number: int, frame: Any) -> None:
        callback.signal_time = callback.signal_time or time.monotonic()
        if callable(previous_handler):
            previous_handler(signal_number, frame)
        # Before the first batch no work can be lost, and counting a stream's rows may take long.
        if not callback.has_started:
            raise SystemExit(1)

    def on_sigint(signal_number: int, frame: Any) -> None:
        if callback.signal_time is not None or not callback.is_training:
            raise KeyboardInterrupt
        callback.signal_time = time.monotonic()

    with contextlib.ExitStack() as handlers:
        if threading.current_thread() is threading.main_thread():
            if previous_handler is not None:
                handlers.enter_context(_use_signal_handler(signal.SIGTERM, on_sigterm))
            if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
                handlers.enter_context(_use_signal_handler(signal.SIGINT, on_sigint))
        try:
            yield
        except RuntimeError as error:
            if callback.signal_time is not None:  # it has killed a loader's workers or another rank
                raise SystemExit(1) from error
            raise


def protect_trainer_workers(trainer: Trainer) -> None:
    """Apply `protect_workers` to each loader that `trainer` receives."""
    strategy: Any = trainer.strategy
    process_loader = strategy.process_dataloader
    # Lightning seeds the workers only of a loader that has no `worker_init_fn`.
    strategy.process_dataloader = lambda loader: protect_workers(
        process_loader(loader), functools.partial(pl_worker_init_function, rank=trainer.global_rank)
    )


@contextlib.contextmanager
def _use_signal_handler(signal_number: int, handler: Callable[[int, Any], None]) -> Iterator[None]:
    previous_handler = signal.signal(signal_number, handler)
    try:
        yield
    finally:
        signal.signal(signal_number, previous_handler)
