"""A backbone that has its own learnable activation, in new runs and in those of older releases."""

import shutil
from pathlib import Path

import pytest
import torch

import adactflow
from adactflow import checkpoints
from adactflow.tasks.factory import load_task
from tests.commands import get_checkpoint_path
from tests.tasks.mixed_backbone import Mixed
from tests.tasks.training import create_loader, create_trainer, run_fit

STORED_DIRECTORY = Path(__file__).parents[1] / "migrations/stored"

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def installed_plugin(tmp_path, monkeypatch):
    """Register the backbone as "mixed", and provide the table that the stored runs name."""
    metadata_directory = tmp_path / "site/mixed-1.dist-info"
    metadata_directory.mkdir(parents=True)
    (metadata_directory / "METADATA").write_text("Name: mixed\nVersion: 1\n")
    entry_points = f"[adactflow.backbones]\nmixed = {Mixed.__module__}:Mixed\n"
    (metadata_directory / "entry_points.txt").write_text(entry_points)
    monkeypatch.syspath_prepend(metadata_directory.parent)
    monkeypatch.chdir(tmp_path)
    shutil.copy(STORED_DIRECTORY / "format2.csv", tmp_path)


@pytest.mark.parametrize("is_converted", [False, True])
def test_curve_lr_and_penalties_apply_to_built_in_activation(is_converted):
    x = torch.randn(64, 3)

    def train_activation(**options):
        torch.manual_seed(0)
        network = Mixed([3], 1)
        if is_converted:
            adactflow.convert(network, "adact", x)
        create_trainer(2).fit(adactflow.Regressor(network, **options), create_loader(x, x[:, 0]))
        return network.own

    assert not train_activation(curve_lr=0).offset.any()
    unpenalized = train_activation(penalties={"smoothness": 0})
    penalized = train_activation(penalties={"smoothness": 100})
    assert penalized.smoothness_penalty() < unpenalized.smoothness_penalty()


@pytest.mark.parametrize("activation", ["adact", "gelu", "null"])
def test_format_3_run_resumes_as_in_its_release(installed_plugin, tmp_path, activation):
    expected = torch.load(STORED_DIRECTORY / "format3_mixed_resumed.pt")[activation]
    path = STORED_DIRECTORY / f"format3_mixed_{activation}.ckpt"
    run = run_fit(tmp_path, trainer={"max_epochs": 3}, ckpt_path=path)
    path = get_checkpoint_path(run, "last")
    state = checkpoints.read_checkpoint(path).state_dict
    torch.testing.assert_close({key: state[key] for key in expected}, expected)
    # Release 0.3 did not convert functional calls, so later checkpoints must not either.
    if activation == "adact":
        run = run_fit(tmp_path, trainer={"max_epochs": 4}, ckpt_path=path)
        path = get_checkpoint_path(run, "last")
    assert not hasattr(load_task(path).network, "relu")


def test_format_4_checkpoint_gives_stored_score(installed_plugin):
    path = STORED_DIRECTORY / "format4_mixed.ckpt"
    assert load_task(path).network.relu.offset.any()
    assert adactflow.evaluate(path, verbose=False)["test_mse"] == pytest.approx(3963.1, rel=1e-4)
