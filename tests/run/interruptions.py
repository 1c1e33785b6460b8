"""Interrupt and resume runs, and compare them with uninterrupted ones."""

import itertools
import shutil
import signal
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback

import adactflow
from adactflow import distributed
from adactflow.errors import Interrupted
from tests.commands import get_checkpoint_path, read_csv_rows

UNREPEATABLE_COLUMNS = ("rows_per_second", "tokens_per_second", "lr-")


class SendSignal(Callback):
    """Signals this process, on one rank, from the hook `hook_name` during batch `batch_number`.

    Batches are counted from 1, over all epochs.
    """

    def __init__(
        self, batch_number, hook_name="on_train_batch_end", signal_number=signal.SIGTERM, rank=0
    ):
        self.batch_number = batch_number
        self.signal_number = signal_number
        self.rank = rank
        setattr(self, hook_name, self.send_signal)

    def send_signal(self, trainer, *_):
        is_due = trainer.fit_loop.total_batch_idx + 1 == self.batch_number
        if is_due and trainer.global_rank == self.rank:
            self.batch_number = None
            signal.raise_signal(self.signal_number)


class CopyRunDirectory(Callback):
    """Keeps the files that SIGKILL would leave during each batch, by the steps taken before it."""

    def __init__(self):
        self.last_paths = {}

    def on_train_batch_start(self, trainer, *_):
        directory = Path(trainer.loggers[-1].log_dir)
        if trainer.global_step and trainer.global_step not in self.last_paths:
            copy = shutil.copytree(directory, f"{directory}-step-{trainer.global_step}")
            self.last_paths[trainer.global_step] = Path(copy, "checkpoints", "last.ckpt")


def fit_quietly(config, *callbacks, data=None, trainer=None, **settings):
    """`data` is a function that returns a new data module."""
    trainer = {"callbacks": list(callbacks), "accelerator": "cpu", **(trainer or {})}
    return adactflow.fit(config, data=data and data(), trainer=trainer, verbose=False, **settings)


def fit_until_interrupted(config, *callbacks, **settings):
    """Return the path of last.ckpt."""
    with pytest.raises(Interrupted, match="ckpt_path=") as interruption:
        fit_quietly(config, *callbacks, **settings)
    return Path(str(interruption.value).split("'")[1])


def read_plain_checkpoint(path):
    return torch.load(path, weights_only=True)


def read_logged_scores(run):
    """Return the (step, name, value) of metrics.csv that a resumed run must reproduce."""
    return [
        (row["step"], name, value)
        for row in read_csv_rows(run.folder / "metrics.csv")
        for name, value in sorted(row.items())
        if value and not name.startswith(("step", "epoch", *UNREPEATABLE_COLUMNS))
    ]


def assert_resumed_exactly(resumed, expected):
    """Compare the scores, both checkpoints, and all that the resumed run has logged."""
    assert resumed.metrics == expected.metrics
    if distributed.get_rank() > 0:
        return
    for name, key in itertools.product(("best", "last"), ("state_dict", "global_step")):
        paths = [get_checkpoint_path(run, name) for run in (resumed, expected)]
        if paths[1].exists():
            values = (read_plain_checkpoint(path)[key] for path in paths)
            torch.testing.assert_close(*values, rtol=0, atol=0)
    scores, expected_scores = read_logged_scores(resumed), read_logged_scores(expected)
    assert scores == expected_scores[-len(scores) :]
