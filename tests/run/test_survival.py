"""Resuming a run after an interruption, a signal or a failed write."""

import errno
import os
import shlex
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback

from adactflow import checkpoints
from adactflow.run.outputs import create_run_directory
from tests.cluster.fork_server import ForkedProcess, run_command, uses_fork_server
from tests.commands import (
    QUICK_RUN_FLAGS,
    get_checkpoint_path,
    load_run_model,
    read_logged_values,
    wait_until,
)

FIT_HOUSES = "fit --config table --data.path houses.csv --data.target price --trainer.max_epochs 4"
FIT_COMMITTEE = f"{FIT_HOUSES} --model.backbone_args.members 2"
FIT_BYPASS = f"{FIT_HOUSES} --model.backbone_args.hidden 4"
FIT_MLP = (
    f"{FIT_HOUSES} --model.backbone mlp --model.backbone_args.hidden [8,8] "
    "--model.backbone_args.dropout 0.2 --data.batch_size 64"
)
FIT_PHOTOS = "fit --config images --data.path photos --model.backbone_args.blocks 1"
FIT_RINGS = "fit --data tests.data.user_modules.Rings"
INTERRUPTED_STATUS = 130


pytestmark = pytest.mark.usefixtures("no_figures")


class InterruptThirdEpoch(Callback):
    """Simulates Ctrl-C after the first step of the third epoch."""

    def on_train_batch_end(self, trainer, *_):
        if trainer.current_epoch == 2:
            raise KeyboardInterrupt


class InterruptBeforeTraining(Callback):
    def on_train_start(self, *_):
        raise KeyboardInterrupt


class SendSigtermWithinStep(Callback):
    """Sends SIGTERM from each progress report of the second epoch, and counts them."""

    signal_count = 0

    def on_train_batch_start(self, trainer, *_):
        if trainer.current_epoch == 1:
            trainer.optimizers[0].progress_hooks.append(self.send_signal)

    def send_signal(self, fraction):
        SendSigtermWithinStep.signal_count += 1
        os.kill(os.getpid(), signal.SIGTERM)


def format_callback_flag(callback_type):
    return f"--trainer.callbacks+={__name__}.{callback_type.__name__}"


def find_last_checkpoints():
    return sorted(Path("runs").glob("*/checkpoints/last.ckpt"), key=os.path.getmtime)


def read_checkpoint_epoch(path):
    return checkpoints.read_checkpoint(path).trainer_state["epoch"]


def assert_identical_results(run, expected_run):
    assert run.scores == expected_run.scores
    for name in ("best", "last"):
        actual, expected = (load_run_model(r, name).state_dict() for r in (run, expected_run))
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)


# tests/optim checks that the state dict of every second-order optimizer resumes exactly.
@pytest.mark.parametrize(
    "command",
    [
        pytest.param(FIT_COMMITTEE, id="anneal"),
        pytest.param(f"{FIT_BYPASS} --model.optimizer adact", id="adact"),
        pytest.param(f"{FIT_BYPASS} --model.optimizer scg", id="scg"),
        pytest.param(f"{FIT_MLP} --model.optimizer olf", id="olf"),
        pytest.param(f"{FIT_MLP} --model.optimizer sgd", id="sgd"),
        pytest.param(f"{FIT_MLP} --model.optimizer adamw --model.calibration quantile", id="adamw"),
        pytest.param(f"{FIT_PHOTOS} --data.batch_size 8 --trainer.max_epochs 4", id="images"),
        pytest.param(f"{FIT_RINGS} --trainer.max_epochs 4", id="user data module"),
        pytest.param(f"{FIT_RINGS} --trainer.max_steps 40", id="max_steps"),
    ],
)
def test_resumed_run_equals_uninterrupted_run(cli, table, photos, command):
    cli(command, format_callback_flag(InterruptThirdEpoch), status=INTERRUPTED_STATUS)
    (path,) = find_last_checkpoints()
    assert read_checkpoint_epoch(path) == 1
    assert_identical_results(cli(command, "--ckpt_path", path), cli(command))


@uses_fork_server
@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGKILL])
def test_run_resumes_exactly_after_external_signal(cli, table, signal_number):
    command = f"{FIT_MLP} --model.optimizer adam --trainer.max_epochs 40"
    process = ForkedProcess(run_command, command)
    wait_until(lambda: find_last_checkpoints() or not process.is_running())
    os.kill(process.pid, signal_number)
    stopped_run = process.wait(status=None)
    assert stopped_run.status != 0
    if signal_number == signal.SIGTERM:  # use the command that the run suggests
        resume_command = shlex.split(stopped_run.err.rpartition("To resume: adactflow")[2])
    else:
        resume_command = ["fit", "--ckpt_path", *find_last_checkpoints()]
    assert_identical_results(cli(*resume_command), cli(command))


@pytest.mark.parametrize("command", [FIT_COMMITTEE, f"{FIT_BYPASS} --model.optimizer lm"])
def test_sigterm_stops_full_batch_step_at_next_progress_report(cli, table, command):
    SendSigtermWithinStep.signal_count = 0
    cli(command, format_callback_flag(SendSigtermWithinStep), status=INTERRUPTED_STATUS)
    (path,) = find_last_checkpoints()
    assert SendSigtermWithinStep.signal_count == 1
    assert read_checkpoint_epoch(path) == 0
    assert_identical_results(cli(command, "--ckpt_path", path), cli(command))


def test_resumed_run_starts_with_exact_copy_of_checkpoint(cli, table):
    """scripts/slurm compares the two files to detect a job that has made no progress."""
    path = get_checkpoint_path(cli(FIT_COMMITTEE, *QUICK_RUN_FLAGS), "last")
    callback_flag = format_callback_flag(InterruptBeforeTraining)
    cli("fit --trainer.max_epochs 3 --ckpt_path", path, callback_flag, status=INTERRUPTED_STATUS)
    assert [file.read_bytes() for file in find_last_checkpoints()] == [path.read_bytes()] * 2


def test_resume_rejects_settings_that_conflict_with_checkpoint(cli, table):
    path = get_checkpoint_path(cli(FIT_HOUSES, *QUICK_RUN_FLAGS), "last")
    conflicts = {
        "seed_everything": 1,
        "data.batch_size": 5,
        "trainer.precision": 64,
        "model.optimizer": "cg",
    }
    for key, value in conflicts.items():
        assert f"has {key} =" in cli("fit --ckpt_path", path, f"--{key}", value, status=2).err


def test_run_without_precision_resumes_with_precision_32(cli, table):
    path = get_checkpoint_path(cli(FIT_COMMITTEE, *QUICK_RUN_FLAGS), "last")
    resumed_run = cli("fit --trainer.precision 32 --trainer.max_epochs 3 --ckpt_path", path)
    assert set(read_logged_values(resumed_run, "epoch")) == {1, 2}


def test_init_from_starts_new_run_on_changed_data(cli, table):
    first_run = cli(FIT_BYPASS, "--model.optimizer adact")
    table.write_text("".join(table.read_text().splitlines(keepends=True)[:-20]))
    path = get_checkpoint_path(first_run)
    assert "init_from" in cli("fit --ckpt_path", path, status=2).err
    frozen_flags = "--model.optimizer sgd --model.optimizer_args.lr 0"
    new_run = cli("fit --init_from", path, frozen_flags, *QUICK_RUN_FLAGS)
    assert read_checkpoint_epoch(get_checkpoint_path(new_run)) == 0
    expected_state = load_run_model(first_run, "best").state_dict()
    torch.testing.assert_close(load_run_model(new_run).state_dict(), expected_state)
    assert "model.backbone =" in cli("fit --model.backbone mlp --init_from", path, status=2).err


def test_run_started_with_init_from_resumes_on_its_own_rows_only(cli, table):
    original_text = table.read_text()
    flags = "--model.optimizer adam", *QUICK_RUN_FLAGS
    first_run = cli(FIT_BYPASS, *flags)
    table.write_text("".join(original_text.splitlines(keepends=True)[:-20]))
    path = get_checkpoint_path(cli("fit --init_from", get_checkpoint_path(first_run)), "last")

    resumed_run = cli("fit --trainer.max_epochs 3 --ckpt_path", path)

    assert set(read_logged_values(resumed_run, "epoch")) == {1, 2}
    table.write_text(original_text)
    assert "init_from" in cli("fit --trainer.max_epochs 3 --ckpt_path", path, status=2).err


def test_full_disk_leaves_last_checkpoint_intact(cli, table, monkeypatch):
    def fail_after_first_epoch(file_descriptor):
        if find_last_checkpoints():
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fail_after_first_epoch)
    assert "No space left" in cli(FIT_MLP, "--model.optimizer adam", status=2).err
    (path,) = find_last_checkpoints()
    assert read_checkpoint_epoch(path) == 0
    assert {file.name for file in path.parent.iterdir()} == {"best.ckpt", "last.ckpt"}


def test_corrupt_best_checkpoint_does_not_prevent_resume(cli, table):
    first_run = cli(FIT_COMMITTEE, *QUICK_RUN_FLAGS)
    get_checkpoint_path(first_run).write_bytes(b"PK")
    path = get_checkpoint_path(first_run, "last")
    resumed_run = cli("fit --trainer.max_epochs 3 --ckpt_path", path)
    assert "best.ckpt cannot be read" in resumed_run.out
    assert read_checkpoint_epoch(get_checkpoint_path(resumed_run)) > 0


def test_concurrent_runs_get_distinct_directories(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(create_run_directory, [tmp_path] * 32))) == 32


def test_compiled_run_writes_same_checkpoint_as_eager_run(cli, table):
    flags = "--model.optimizer adam --model.backbone_args.hidden 8 --trainer.max_epochs 1"
    compiled_state = load_run_model(cli(FIT_HOUSES, flags, "--model.compile true")).state_dict()
    torch.testing.assert_close(compiled_state, load_run_model(cli(FIT_HOUSES, flags)).state_dict())
