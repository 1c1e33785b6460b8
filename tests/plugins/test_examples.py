"""The example packages in plugins/, built and installed with pip."""

import shutil

import pytest
import torch
from torch import nn

from adactflow import calibrate, convert
from adactflow.testing import check_activation
from tests.commands import get_checkpoint_path, read_run_config
from tests.helpers import ROOT, pip_install

PACKAGE_NAMES = sorted(path.name for path in (ROOT / "plugins").iterdir())

pytestmark = pytest.mark.xdist_group("plugins")


@pytest.fixture(scope="module")
def site_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("plugins")
    source_directories = shutil.copytree(ROOT / "plugins", directory / "sources").iterdir()
    pip_install(directory / "site", *source_directories)
    return directory / "site"


@pytest.fixture(autouse=True)
def _installed_examples(site_directory, monkeypatch):
    monkeypatch.syspath_prepend(site_directory)


def test_plugins_command_lists_each_example_with_its_package(cli):
    rows = [line.split() for line in cli("plugins").out.splitlines()]
    assert all([name.removeprefix("adactflow-"), name] in rows for name in PACKAGE_NAMES)


@pytest.mark.parametrize("names", [("monotone", "signum"), ("rational", "resmlp")], ids="+".join)
def test_example_configs_train_and_checkpoint_reproduces_scores(cli, names):
    first, second = (ROOT / f"plugins/adactflow-{name}/config.yaml" for name in names)
    run = cli("fit --config digits --config", first, "--config", second, "--trainer.max_epochs 4")
    assert set(names) <= {str(value) for value in read_run_config(run)["model"].values()}
    assert run.scores["test_accuracy"] > 0.9
    test_scores = cli("test --ckpt_path", get_checkpoint_path(run)).scores
    assert test_scores
    assert test_scores.items() <= run.scores.items()


@pytest.mark.parametrize("name", ["monotone", "rational"])
def test_example_activation_passes_check_activation(isolated_backends, name):
    isolated_backends.clear()  # The check would compile a kernel for each dtype and layout.
    check_activation(name)  # It raises AssertionError if a check fails.


def test_spline_plugin_is_calibrated_and_runs_on_kernels(kernel_runs):
    x = torch.randn(200, 3)
    model = convert(nn.Sequential(nn.Linear(3, 4), nn.ReLU()), "monotone", x)
    calibrate(model, x, "even")
    torch.testing.assert_close(model[1].knots[:, -1], model[0](x).amax(0))
    kernel_runs.clear()
    model(x).sum().backward()
    assert kernel_runs == ["forward", "backward"]
