"""Each test fails if Lightning changes the private attribute that a function relies on.

test_resume_within_epoch.py covers the functions that restore a position within an epoch.
"""

import contextlib
import signal
from functools import partial

import pytest
import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.demos.boring_classes import BoringModel
from lightning.pytorch.plugins import TorchSyncBatchNorm
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy
from torch.utils.data import DataLoader

from adactflow import lightning_internals

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore:.*LeafSpec")


def build_trainer(**arguments):
    return Trainer(
        accelerator="cpu",
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        limit_val_batches=0,
        **arguments,
    )


def build_loader():
    """Return three batches of one row, each filled with its index."""
    return DataLoader(torch.arange(3.0)[:, None].expand(3, 32))


class RecordBatches(Callback):
    def __init__(self):
        self.batches = []  # (epoch, the batch's value)
        self.sigterm_handler = None

    def on_train_batch_start(self, trainer, module, batch, batch_index):
        self.batches.append((trainer.current_epoch, int(batch[0, 0])))
        self.sigterm_handler = signal.getsignal(signal.SIGTERM)


def test_disable_sigterm_handling_keeps_existing_handler():
    recorder = RecordBatches()
    trainer = build_trainer(max_epochs=1, callbacks=recorder)
    assert callable(trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor)
    lightning_internals.disable_sigterm_handling(trainer)
    trainer.fit(BoringModel(), build_loader())
    assert recorder.sigterm_handler == signal.getsignal(signal.SIGTERM)


def test_dumped_checkpoint_resumes_at_next_epoch_with_max_steps(tmp_path):
    class SaveAtEpochEnd(Callback):
        def on_train_epoch_end(self, trainer, module):
            torch.save(lightning_internals.dump_checkpoint(trainer), tmp_path / "last.ckpt")

    class RestartAtEpoch(Callback):
        def on_load_checkpoint(self, trainer, module, checkpoint):
            assert lightning_internals.count_trained_batches(checkpoint) == (1, 0)
            lightning_internals.restart_at_epoch(trainer, 1)

    build_trainer(max_steps=3, callbacks=SaveAtEpochEnd()).fit(BoringModel(), build_loader())
    recorder = RecordBatches()
    trainer = build_trainer(max_steps=6, callbacks=[RestartAtEpoch(), recorder])
    trainer.fit(BoringModel(), build_loader(), ckpt_path=tmp_path / "last.ckpt")
    assert recorder.batches == [(1, 0), (1, 1), (1, 2)]


def test_loop_stages_run_in_order_around_hooks():
    events = []

    @contextlib.contextmanager
    def record_stage(stage):
        events.append(stage)
        yield

    class RecordHooks(Callback):
        def on_train_epoch_start(self, *_):
            events.append("start hook")

        def on_train_batch_end(self, *_):
            events.append("batch hook")

        def on_train_epoch_end(self, *_):
            events.append("end hook")

    trainer = build_trainer(max_steps=1, callbacks=RecordHooks())
    for stage in lightning_internals.METHOD_BY_STAGE:
        lightning_internals.wrap_loop_stage(trainer, stage, partial(record_stage, stage))
    trainer.fit(BoringModel(), build_loader())
    assert ", ".join(events) == (
        "loader_setup, epoch_start, start hook, iteration_start, batch, batch hook, validation, "
        "epoch_end, end hook"
    )
    assert lightning_internals.is_epoch_truncated(trainer)


def test_observe_loaded_batches_does_not_restart_prefetched_stream():
    class ObserveBatches(Callback):
        def on_train_start(self, trainer, module):
            lightning_internals.observe_loaded_batches(trainer, observed.append)

    class Stream:
        def __iter__(self):
            return iter(build_loader())

    observed, recorder = [], RecordBatches()
    build_trainer(max_epochs=1, callbacks=[ObserveBatches(), recorder]).fit(BoringModel(), Stream())
    assert recorder.batches == [(0, 0), (0, 1), (0, 2)]
    assert [int(batch[0, 0]) for batch in observed] == [1, 2]


def test_get_processed_epoch_count_counts_finished_epochs():
    trainer = build_trainer(max_epochs=2)
    assert lightning_internals.get_processed_epoch_count(trainer) == 0
    trainer.fit(BoringModel(), build_loader())
    assert lightning_internals.get_processed_epoch_count(trainer) == 2


def test_restart_train_iterator_starts_again_from_first_batch():
    class ConsumeOneBatch(Callback):
        def on_train_start(self, trainer, module):
            next(trainer.fit_loop._data_fetcher)
            lightning_internals.restart_train_iterator(trainer)

    recorder = RecordBatches()
    trainer = build_trainer(max_epochs=1, callbacks=[ConsumeOneBatch(), recorder])
    trainer.fit(BoringModel(), build_loader())
    assert recorder.batches == [(0, 0), (0, 1), (0, 2)]


def test_is_subprocess_ddp_distinguishes_start_methods():
    assert lightning_internals.is_subprocess_ddp(DDPStrategy())
    assert not lightning_internals.is_subprocess_ddp(DDPStrategy(start_method="spawn"))
    assert not lightning_internals.is_subprocess_ddp(SingleDeviceStrategy())


def test_layer_sync_plugin_can_be_read_and_replaced():
    assert lightning_internals.get_layer_sync(build_trainer(devices=2)) is None
    trainer = build_trainer(devices=2, sync_batchnorm=True)
    assert isinstance(lightning_internals.get_layer_sync(trainer), TorchSyncBatchNorm)
    replacement = TorchSyncBatchNorm()
    lightning_internals.set_layer_sync(trainer, replacement)
    assert lightning_internals.get_layer_sync(trainer) is replacement
