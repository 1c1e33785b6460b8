"""Checkpoints within an epoch, in one process."""

import signal
import time
from functools import partial

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler

from adactflow import UsageError, checkpoints
from adactflow.data import Arrays, in_memory
from adactflow.data.images import module as images_module
from adactflow.errors import Interrupted
from adactflow.run.cluster import stopping
from tests.commands import get_checkpoint_path, read_logged_values
from tests.data import streamed_modules
from tests.run.interruptions import (
    CopyRunDirectory,
    SendSignal,
    assert_resumed_exactly,
    fit_quietly,
    fit_until_interrupted,
    read_plain_checkpoint,
)

pytestmark = pytest.mark.usefixtures("fast_run")

EVERY_STEP = {"every_n_steps": 1}
FEATURES = np.random.default_rng(0).normal(size=(60, 3)).astype(np.float32)
TARGETS = FEATURES[:, 0] * FEATURES[:, 1]


def create_arrays(batch_size=8):
    """The 36 training rows make five batches."""
    return Arrays({"x": FEATURES, "y": TARGETS}, batch_size=batch_size, val_fraction=0.25)


def build_config(model=None, **trainer):
    backbone_args = {"hidden": [4], "dropout": 0.3}
    model = {"backbone_args": backbone_args, "schedule": "cosine", **(model or {})}
    return {"model": model, "trainer": {"max_epochs": 2, **trainer}}


fit_arrays = partial(fit_quietly, data=create_arrays)
interrupt_arrays = partial(fit_until_interrupted, data=create_arrays)


def read_step(path):
    return read_plain_checkpoint(path)["global_step"]


class WeightedData(streamed_modules.Common):
    """Its sampler draws from its own generator, and its hook from the global one."""

    num_classes = 3

    def create_loader(self, is_training):
        generator = torch.Generator().manual_seed(1)
        weights = range(1, streamed_modules.ROW_COUNT + 1)
        sampler = WeightedRandomSampler(weights, 60, generator=generator) if is_training else None
        dataset = TensorDataset(streamed_modules.X, streamed_modules.Y)
        return DataLoader(dataset, 12, sampler=sampler)

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch[0] + self.trainer.training * torch.randn_like(batch[0]), batch[1]


class RequestStop(Callback):
    """Does what `max_time` does when it expires in batch `batch_index` of the first epoch."""

    def __init__(self, batch_index):
        self.batch_index = batch_index

    def on_train_batch_end(self, trainer, task, outputs, batch, batch_index):
        trainer.should_stop |= batch_index == self.batch_index


@pytest.mark.parametrize(
    ("config", "data", "steps"),
    [
        (build_config(val_check_interval=2), create_arrays, [1, 2, 4, 5, 8]),
        (build_config(accumulate_grad_batches=2, val_check_interval=3), create_arrays, [1, 2]),
        (build_config({"optimizer": "olf"}), create_arrays, [7]),
        (build_config(limit_train_batches=4), streamed_modules.Common, [1, 7]),
        (build_config(), WeightedData, [8]),
    ],
    ids=["validation", "accumulation", "olf", "stream", "own sampler"],
)
def test_run_killed_after_any_step_resumes_exactly(config, data, steps):
    copier = CopyRunDirectory()
    expected = fit_quietly(config, copier, data=data, checkpointing=EVERY_STEP)
    for step in steps:
        assert read_step(copier.last_paths[step]) == step
        resumed = fit_quietly(config, data=data, ckpt_path=copier.last_paths[step])
        assert_resumed_exactly(resumed, expected)


def test_each_signal_saves_at_next_optimizer_step():
    config = build_config(val_check_interval=2, max_epochs=3)
    signals_and_steps = [
        (SendSignal(1, "on_train_batch_start"), 1),
        (SendSignal(2), 2),  # just before a validation
        (SendSignal(4, "on_validation_batch_start"), 5),
        (SendSignal(7, "on_validation_end"), 8),
        (SendSignal(9, signal_number=signal.SIGINT), 9),
        (SendSignal(10), 10),  # the epoch's last batch
    ]
    path = None
    for callback, expected_step in signals_and_steps:
        path = interrupt_arrays(config, callback, ckpt_path=path)
        assert read_step(path) == expected_step

    assert_resumed_exactly(fit_arrays(config, ckpt_path=path), fit_arrays(config))


def test_second_ctrl_c_stops_without_saving():
    signals = [SendSignal(2, signal_number=signal.SIGINT) for _ in range(2)]
    with pytest.raises(Interrupted, match=r"^Stopped\.$"):
        fit_arrays(build_config(), *signals)


def test_signal_ends_validation_that_exceeds_timeout(monkeypatch):
    monkeypatch.setattr(stopping, "VALIDATION_TIMEOUT_SECONDS", 0)
    assert read_step(interrupt_arrays(build_config(), SendSignal(10, "on_validation_start"))) == 5


def test_default_saves_five_minutes_after_previous_checkpoint(monkeypatch):
    class TakeTwoMinutesPerBatch(CopyRunDirectory):
        def on_train_batch_end(self, *_):
            clock[0] += 120

    clock = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    copier = TakeTwoMinutesPerBatch()
    fit_arrays(build_config(), copier)

    steps = [read_step(path) if path.exists() else None for path in copier.last_paths.values()]
    assert steps == [None, None, 3, 3, 5, 5, 5, 8, 8]


@pytest.mark.parametrize(
    ("callbacks", "trainer", "expected_step"),
    [([], {"max_steps": 1}, 1), ([RequestStop(2)], {}, 2)],
    ids=["max_steps", "max_time while accumulating"],
)
def test_run_that_ended_within_epoch_continues_that_epoch(callbacks, trainer, expected_step):
    config = build_config({"schedule": "constant"}, accumulate_grad_batches=2, max_steps=-1)
    stopped = fit_quietly(config, *callbacks, data=WeightedData, trainer=trainer)
    path = get_checkpoint_path(stopped, "last")

    assert read_step(path) == expected_step
    assert_resumed_exactly(
        fit_quietly(config, data=WeightedData, ckpt_path=path),
        fit_quietly(config, data=WeightedData),
    )


@pytest.mark.filterwarnings("ignore:Be aware that when using `ckpt_path`")
def test_checkpoints_of_other_callbacks_and_best_checkpoint_resume_exactly():
    config = build_config(val_check_interval=2)
    saver = ModelCheckpoint("own", "{step}", every_n_train_steps=1, save_top_k=-1)
    expected = fit_arrays(config, saver)
    first_epoch = fit_arrays(config, RequestStop(1))

    for path in ("own/step=5.ckpt", first_epoch.checkpoint):
        assert_resumed_exactly(fit_arrays(config, ckpt_path=path), expected)


def test_early_stopping_counts_validations_before_interruption():
    def create_stopper():
        return EarlyStopping("val_loss", min_delta=9, patience=3, check_on_train_epoch_end=False)

    config = build_config(val_check_interval=2)
    path = interrupt_arrays(config, create_stopper(), SendSignal(3))
    resumed = fit_arrays(config, create_stopper(), ckpt_path=path)

    assert read_step(get_checkpoint_path(resumed, "last")) == 9
    assert_resumed_exactly(resumed, fit_arrays(config, create_stopper()))


@pytest.mark.parametrize("trainer", [{"val_check_interval": 2}, {"max_steps": 3}])
def test_last_weights_are_validated(trainer):
    config = build_config({"optimizer_args": {"lr": 0.05}}, max_epochs=1, **trainer)
    run = fit_arrays(config)

    best = checkpoints.read_checkpoint(run.checkpoint)
    assert best.trainer_state["global_step"] == trainer.get("max_steps", 5)
    assert best.metadata.input_histograms
    assert run.metrics["val_loss"] == pytest.approx(read_logged_values(run, "val_loss")[-1])


def test_augmented_images_resume_exactly_without_decoding_trained_batches(photos, monkeypatch):
    network = nn.Sequential(
        nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    ).append(nn.Linear(4, 2))
    data = {"class_path": "Images", "path": str(photos), "batch_size": 6, "num_workers": 0}
    config = {
        "data": data,
        "model": {"backbone": network, "ema_decay": 0.9, "mixup_alpha": 0.5},
        "trainer": {"max_epochs": 1},
    }
    monkeypatch.setattr(images_module, "MAX_MEMORY_BYTES", 0)
    expected, path = fit_quietly(config), fit_until_interrupted(config, SendSignal(3))
    batch_counts = []
    load_shards = in_memory.load_shards

    def count_and_load(shards, load_batches):
        batch_counts.append(len(shards))
        return load_shards(shards, load_batches)

    monkeypatch.setattr(in_memory, "load_shards", count_and_load)
    assert_resumed_exactly(fit_quietly(config, ckpt_path=path), expected)
    assert max(batch_counts) == 3  # of five: the last trained one is read to check its size


@pytest.mark.parametrize(("limit", "message"), [(1.0, "of 5 batches, not 4"), (3, "8 rows, not 9")])
def test_other_batch_size_within_epoch_raises_usage_error(limit, message):
    config = build_config(limit_train_batches=limit)
    path = interrupt_arrays(config, SendSignal(2))
    with pytest.raises(UsageError, match=message):
        fit_quietly(config, data=partial(create_arrays, 9), ckpt_path=path)


def test_stream_that_has_become_shorter_raises_usage_error(monkeypatch):
    path = fit_until_interrupted(build_config(), SendSignal(5), data=streamed_modules.Common)
    monkeypatch.setattr(streamed_modules.Common, "get_indices", lambda self: range(20))
    with pytest.raises(UsageError, match="after 5 batches"):
        fit_quietly(build_config(), data=streamed_modules.Common, ckpt_path=path)


@pytest.mark.parametrize("flag", ["every_n_steps 0", "every_n_minutes -1", "every_n_steps 0.5"])
def test_invalid_interval_raises_usage_error(cli, flag):
    error = cli(f"fit --config sine --checkpointing.{flag}", status=2).err
    assert f"checkpointing.{flag.split()[0]}" in error
