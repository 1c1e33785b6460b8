"""The devices, loader workers and BatchNorm synchronisation of a run."""

import copy
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import lightning
import pytest
import timm
import torch
from torch import nn

import adactflow
from adactflow.data import Images
from adactflow.lightning_internals import get_layer_sync
from adactflow.run.config import sources
from adactflow.run.config.resolution import resolve_config
from adactflow.run.preparation import should_train_on_cpu
from adactflow.tasks.trainer_plugins import SyncBatchNormInPlace
from tests.cluster.fork_server import ForkedProcess, uses_fork_server
from tests.cluster.runs import ADAM_FLAGS
from tests.commands import get_checkpoint_path, read_logged_values
from tests.helpers import ROOT

UNGUARDED_SCRIPT = """
import adactflow
from adactflow.data.images import module

print("started")
module.MAX_MEMORY_BYTES = 0
data = {"path": "photos", "num_workers": 1}
model = {"backbone_args": {"blocks": 1}}
adactflow.fit("images", data=data, model=model, trainer={"max_epochs": 1})
"""


pytestmark = pytest.mark.usefixtures("no_figures")


def test_device_check_script_runs_on_cpu(cli):
    """Run only its cheapest checks; `scripts/gpu cpu` runs all of them."""
    script = runpy.run_path(str(ROOT / "scripts/check_device.py"))
    assert script["main"]("cpu", "owo", "predict") is None
    assert script["compute_relative_error"]([[1.0], [5.0]], [[0.0], [4.0]]) == 0.5


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("fit --trainer.accelerator mps", "cannot run on mps"),
        ("compare --trainer.accelerator mps", "cannot run on mps"),
        ("compare --trainer.accelerator cpu --trainer.devices 0", "trainer.devices"),
    ],
)
def test_unsupported_device_settings_are_rejected(cli, command, message):
    assert message in cli(command, "--config sine", status=2).err


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, True),
        ({"trainer": {"accelerator": "gpu"}}, False),
        ({"trainer": {"devices": [1]}}, False),
        ({"trainer": {"precision": "16-mixed"}}, False),
        ({"model": {"optimizer": "adam", "backbone_args": {"hidden": [2000] * 4}}}, False),
    ],
)
def test_cpu_is_preferred_only_for_small_run_with_default_device(table, settings, expected):
    data = {"path": table, "target": "price"}
    config = resolve_config(sources.collect_sources("table", data=data, **settings))
    assert should_train_on_cpu(config, config.data.module.description) is expected


def test_small_table_on_gpu_machine_trains_on_cpu(cli, table, monkeypatch):
    command = "fit --config table --data.path houses.csv --data.target price --trainer.max_epochs 1"
    expected = cli(command)
    monkeypatch.setattr("adactflow.run.preparation.is_on_one_gpu", lambda trainer: True)
    run = cli(command)
    assert "small enough for the CPU" in run.out
    assert run.scores == expected.scores


@pytest.mark.parametrize(
    ("usable_cores", "slurm_cores", "rank_count", "expected"),
    [(64, None, 8, 8), (64, 16, 4, 4), (6, 48, 8, 6), (2, None, 4, 1), (128, None, 1, 16)],
)
def test_default_worker_count_follows_cores_per_rank(
    monkeypatch, usable_cores, slurm_cores, rank_count, expected
):
    monkeypatch.setattr("loky.cpu_count", lambda: usable_cores)
    monkeypatch.delenv("SLURM_CPUS_ON_NODE", raising=False)
    if slurm_cores is not None:
        monkeypatch.setenv("SLURM_CPUS_ON_NODE", str(slurm_cores))
    images = Images("photos")
    images.trainer = SimpleNamespace(num_devices=rank_count)
    assert images.worker_count == expected


def test_worker_count_may_change_on_resume(cli, photos, monkeypatch):
    monkeypatch.setattr("adactflow.data.images.module.MAX_MEMORY_BYTES", 0)
    command = "fit --config images --data.path photos --model.backbone_args.blocks 1"
    first_run = cli(command, "--trainer.max_epochs 1 --data.num_workers 0")
    resume_flags = "--trainer.max_epochs 2 --data.num_workers 1 --ckpt_path"
    resumed_run = cli(command, resume_flags, get_checkpoint_path(first_run, "last"))
    assert read_logged_values(resumed_run, "epoch")[0] == 1


def run_script(path):
    runpy.run_path(path, run_name="__main__")


@uses_fork_server
@pytest.mark.skipif(sys.platform != "linux", reason="workers are forked on Linux only")
def test_loader_workers_do_not_rerun_script_without_main_guard(cli, photos):
    Path("train.py").write_text(UNGUARDED_SCRIPT)
    assert ForkedProcess(run_script, "train.py").wait().out.count("started") == 1


def test_sync_batchnorm_plugin_preserves_outputs_and_reverts():
    x = torch.randn(4, 3, 32, 32)
    model = adactflow.convert(timm.create_model("regnetx_002"), "adact", x, where="last_stage")
    plugin = SyncBatchNormInPlace()
    synced_model = plugin.apply(copy.deepcopy(model))
    norms = [m for m in synced_model.modules() if isinstance(m, nn.modules.batchnorm._BatchNorm)]
    assert {isinstance(norm, nn.SyncBatchNorm) for norm in norms} == {True}
    torch.testing.assert_close(synced_model(x), model(x))
    torch.testing.assert_close(synced_model.state_dict(), model.state_dict())
    reverted_model = plugin.revert(synced_model)
    assert list(map(type, reverted_model.modules())) == list(map(type, model.modules()))


def test_sync_batchnorm_plugin_rejects_overridden_forward():
    class DoubledBatchNorm(nn.BatchNorm1d):
        def forward(self, x):
            return 2 * super().forward(x)

    with pytest.raises(adactflow.UsageError, match="DoubledBatchNorm"):
        SyncBatchNormInPlace().apply(nn.Sequential(DoubledBatchNorm(2)))


def test_task_installs_sync_batchnorm_plugin_in_user_trainer():
    trainer = lightning.Trainer(accelerator="cpu", devices=2, sync_batchnorm=True, logger=False)
    task = adactflow.Classifier(nn.BatchNorm1d(2))
    task.trainer = trainer
    task.setup("fit")
    assert isinstance(get_layer_sync(trainer), SyncBatchNormInPlace)


def test_sync_batchnorm_on_cpu_is_rejected(cli, table):
    flags = "--trainer.devices 2 --trainer.sync_batchnorm true"
    assert "only on GPUs" in cli("fit", ADAM_FLAGS, flags, status=2).err
