"""Tracking in Weights & Biases, read back from the files of offline runs."""

import json
import struct
from pathlib import Path
from typing import NamedTuple

import pytest
import wandb
import yaml
from wandb.proto import wandb_internal_pb2

import adactflow
from tests.commands import (
    QUICK_RUN_FLAGS,
    get_checkpoint_path,
    read_csv_rows,
    read_run_config,
    skip_figures,
)
from tests.helpers import ROOT, run_python
from tests.user_modules.helpers import build_config

# An offline run's file is a LevelDB log of protocol buffers.
HEADER_BYTES = 7
BLOCK_BYTES = 32768
FULL_FRAGMENT = 1
LAST_FRAGMENT = 4


class OfflineRun(NamedTuple):
    run_id: str
    group: str
    name: str
    config: dict
    metric_names: set


def read_records(path):
    content = path.read_bytes()
    offset = HEADER_BYTES
    payload = b""
    while offset + HEADER_BYTES <= len(content):
        remaining_block_bytes = BLOCK_BYTES - offset % BLOCK_BYTES
        if remaining_block_bytes < HEADER_BYTES:
            offset += remaining_block_bytes
            continue
        _, size, fragment_type = struct.unpack_from("<IHB", content, offset)
        payload += content[offset + HEADER_BYTES : offset + HEADER_BYTES + size]
        offset += HEADER_BYTES + size
        if fragment_type in (FULL_FRAGMENT, LAST_FRAGMENT):
            yield wandb_internal_pb2.Record.FromString(payload)
            payload = b""


def read_offline_run(run_directory):
    (path,) = run_directory.rglob("offline-run-*/*.wandb")
    records = list(read_records(path))
    (run,) = (record.run for record in records if record.HasField("run"))
    config = {item.key: json.loads(item.value_json) for item in run.config.update}
    metric_names = {item.key or item.nested_key[0] for r in records for item in r.history.item}
    return OfflineRun(run.run_id, run.run_group, run.display_name, config, metric_names)


@pytest.fixture(autouse=True)
def _isolated_client(tmp_path, monkeypatch):
    for name in ("CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path / "home"))
    yield
    wandb.teardown()


def test_offline_run_logs_everything_and_resumes_as_new_run_in_same_group(cli):
    flags = "--model.optimizer olf --model.backbone_args.blocks 1"
    run = cli("fit --config digits --config wandb", flags, *QUICK_RUN_FLAGS)
    tracked = read_offline_run(run.folder)
    assert tracked.config.items() >= read_run_config(run).items()
    assert tracked.metric_names >= {"train_loss", "val_accuracy", "test_accuracy", "lr-OLF"}
    assert tracked.metric_names >= {"factor", "rows_per_second", "outside/block1.2"}
    assert tracked.metric_names >= {"activations", "learning"}  # figures

    resume_flags = "--trainer.max_epochs 2 --ckpt_path", get_checkpoint_path(run, "last")
    with skip_figures():
        resumed_run = cli("fit --config", run.folder / "config.yaml", *resume_flags)
    resumed = read_offline_run(resumed_run.folder)
    assert resumed.run_id != tracked.run_id  # or `wandb sync` would overwrite the first history
    assert resumed.group == tracked.group != ""


def test_users_module_logs_its_metrics_and_curves(tmp_path):
    run = adactflow.fit(
        build_config(trainer={"default_root_dir": tmp_path}),
        wandb={"project": "own"},
        verbose=False,
    )

    expected_names = {
        "train_loss_epoch",
        "val_dice",
        "test_dice",
        "outside/network.1",
        "activations",
    }
    assert expected_names <= read_offline_run(run.folder).metric_names


def test_wandb_is_not_imported_without_project(tmp_path):
    script = f"""
import sys
from adactflow.cli.main import main
assert main(["fit", "--config", "sine", *{QUICK_RUN_FLAGS}]) == 0
print("wandb" in sys.modules)
"""
    assert run_python("-c", script, cwd=tmp_path).stdout.endswith("False\n")


def test_sweep_command_logs_its_parameters_and_metric(cli):
    sweep = yaml.safe_load((ROOT / "scripts/sweep.yaml").read_text())
    values = {name: p.get("max") or p["values"][-1] for name, p in sweep["parameters"].items()}
    flags = [f"--{name}={value}" for name, value in values.items()]
    macros = {"${env}": [], "${program}": [sweep["program"]], "${args}": flags}
    program, *arguments = (word for item in sweep["command"] for word in macros.get(item, [item]))
    assert program == "adactflow"
    with skip_figures():
        tracked = read_offline_run(cli(*arguments, *QUICK_RUN_FLAGS).folder)
    assert tracked.config["model"]["curve_lr"] == values["model.curve_lr"]
    assert sweep["metric"]["name"] in tracked.metric_names


def test_comparison_runs_share_one_group(cli):
    flags = "--activations prelu,relu --folds 1 --output comparison --model.backbone_args.blocks 1"
    cli("compare --config digits --config wandb", flags, *QUICK_RUN_FLAGS)
    rows = read_csv_rows("comparison/results.csv")
    prelu_run, relu_run = (read_offline_run(Path("comparison", row["folder"])) for row in rows)
    assert prelu_run.group == relu_run.group == "comparison"
    assert prelu_run.name.startswith("prelu")
    assert relu_run.name.startswith("relu")
    assert prelu_run.run_id != relu_run.run_id
