"""Helpers that run the command line and read a run's output files."""

import contextlib
import csv
import os
import re
import socket
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import yaml

from adactflow.tasks.factory import load_task
from tests.helpers import ROOT

QUICK_RUN_FLAGS = [
    "--trainer.max_epochs=1",
    "--trainer.limit_train_batches=3",
    "--trainer.limit_val_batches=1",
    "--trainer.limit_test_batches=1",
]


@contextlib.contextmanager
def skip_figures():
    """Keep `fit` and `compare` from drawing figures, which take half of a short run."""
    with (
        mock.patch("adactflow.run.outputs.save_figures", return_value=[]),
        mock.patch("adactflow.run.outputs.save_module_figures", return_value=[]),
        mock.patch("adactflow.experiments.documents.write_figures"),
    ):
        yield


def parse_command_output(status, out, err):
    """Parse the scores and the run directory from a command's output."""
    folder = re.search(r"Run folder: (.*)", out)
    scores = {
        k: float(v) for k, v in re.findall(r"^  ((?:val|test)_\w+) +(\S+)$", out, re.MULTILINE)
    }
    return SimpleNamespace(
        status=status, out=out, err=err, scores=scores, folder=folder and Path(folder[1])
    )


def split_arguments(arguments):
    """Split strings at spaces, and convert any other value to one argument."""
    return [word for a in arguments for word in (a.split() if isinstance(a, str) else [str(a)])]


def start_command(*arguments, launcher=(), **environment):
    """Start the real command in its own process group."""
    return subprocess.Popen(
        [sys.executable, *launcher, "-m", "adactflow", *split_arguments(arguments)],
        env={**os.environ, **environment},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


def wait_for_command(process, status=0):
    """Wait for `process` and for every rank that inherited its pipes."""
    try:
        out, err = process.communicate(timeout=150)
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, 9)
        raise
    assert status is None or process.returncode == status, out[-2000:] + err[-4000:]
    return parse_command_output(process.returncode, out, err)


def wait_until(predicate, timeout_seconds=150):
    """Return the first true value that `predicate` returns."""
    deadline = time.monotonic() + timeout_seconds
    while not (value := predicate()):
        assert time.monotonic() < deadline, f"{predicate} is false after {timeout_seconds} s"
        time.sleep(0.1)
    return value


def find_free_ports(count):
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.socket()) for _ in range(count)]
        for listener in sockets:
            listener.bind(("127.0.0.1", 0))
        return [listener.getsockname()[1] for listener in sockets]


def read_run_config(run):
    return yaml.safe_load((run.folder / "config.yaml").read_text())


def get_checkpoint_path(run, name="best"):
    return run.folder / "checkpoints" / f"{name}.ckpt"


def load_run_model(run, name="last"):
    return load_task(get_checkpoint_path(run, name))


def read_csv_rows(path):
    with Path(path).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def read_logged_values(run, column):
    return [float(row[column]) for row in read_csv_rows(run.folder / "metrics.csv") if row[column]]


def get_shared_data_path(name):
    path = ROOT.parent / "shared/data" / name
    if not path.exists():
        pytest.skip(f"needs the public data in {path.parent}")
    return path
