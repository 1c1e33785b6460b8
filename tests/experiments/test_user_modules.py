import importlib
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml

import adactflow
from adactflow.errors import UsageError
from tests.commands import read_csv_rows
from tests.experiments.reports import parse_table
from tests.user_modules.helpers import build_config
from tests.user_modules.modules import DiscData, Gan, Segmenter

pytestmark = pytest.mark.usefixtures("no_figures")

# A project with no test loop, whose module has its own loaders and imports a second file.
PROJECT_SOURCE = """
import numpy as np
import torch
from lightning.pytorch import LightningModule
from project_layers import WIDTH

class Model(LightningModule):
    def __init__(self):
        super().__init__()
        layers = torch.nn.Linear(2, WIDTH), torch.nn.ReLU(), torch.nn.Linear(WIDTH, 1)
        self.network = torch.nn.Sequential(*layers)

    def train_dataloader(self):
        return torch.utils.data.DataLoader([{"x": x, "id": "a"} for x in np.load("rows.npy")], 4)

    val_dataloader = train_dataloader

    def training_step(self, batch):
        return self.network(batch["x"]).square().mean()

    def validation_step(self, batch):
        self.log("loss", self.training_step(batch), batch_size=4)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)
"""


@pytest.fixture(autouse=True)
def _temporary_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_yaml_config_gives_scores_of_fit_at_the_chosen_rate(cli):
    config = build_config(init_args={"width": 2}, trainer={"max_epochs": 2})
    Path("own.yaml").write_text(yaml.safe_dump(config))
    flags = "--activations adact,gelu --metric test_dice --learning_rates 1e-9,0.05 --seeds 1"
    output = cli("compare -c own.yaml --seed_everything 3 --jobs 1 --output out", flags).out
    adact, gelu = read_csv_rows("out/results.csv")
    assert int(adact["parameters"]) > int(gelu["parameters"])
    model = {"activation": "gelu", "lr": 0.05}
    expected = adactflow.fit("own.yaml", model=model, seed_everything=3).metrics
    assert {name: float(gelu[name]) for name in expected} == expected
    assert float(parse_table(output)["gelu"]["test_dice"]) == pytest.approx(
        expected["test_dice"], abs=1e-4
    )


def test_objects_are_unchanged_and_repeated_over_three_seeds():
    module = Segmenter(width=2)
    weights = torch.nn.utils.parameters_to_vector(module.parameters())
    settings = {"model": module, "data": DiscData(), "trainer": {"max_epochs": 1}}
    comparison = adactflow.compare(activations=["gelu"], **settings)
    assert [row["seed"] for row in comparison.results] == [0, 1, 2]
    assert len({row["test_loss"] for row in comparison.results}) == 3
    assert "test_loss" in parse_table(comparison.table)["gelu"]
    assert torch.equal(weights, torch.nn.utils.parameters_to_vector(module.parameters()))
    with pytest.raises(UsageError, match="Set folds to 1"):
        adactflow.compare(folds=2, **settings)


def test_module_without_evaluation_is_compared_on_a_training_metric():
    trainer = {"max_epochs": 1, "log_every_n_steps": 1}
    comparison = adactflow.compare(
        model=Gan(), trainer=trainer, activations=["gelu"], seeds=1, metric="generator_loss"
    )
    (result,) = comparison.results
    rows = read_csv_rows(comparison.folder / result["folder"] / "metrics.csv")
    losses = [float(row["generator_loss"]) for row in rows if row["generator_loss"]]
    assert result["generator_loss"] == pytest.approx(np.mean(losses))


def test_runs_are_reused_until_data_or_imported_source_changes(tmp_path, monkeypatch):
    def get_run_directory():
        comparison = adactflow.compare(
            {"model": {"class_path": "project.Model", "monitor": "loss"}},
            trainer={"max_epochs": 1},
            activations=[None],
            seeds=1,
        )
        assert "optimistic: val_loss" in (comparison.folder / "report.md").read_text()
        return comparison.results[0]["folder"]

    monkeypatch.syspath_prepend(tmp_path)
    Path("project.py").write_text(PROJECT_SOURCE)
    Path("project_layers.py").write_text("WIDTH = 2")
    np.save("rows.npy", np.ones((8, 2), np.float32))
    try:
        first_directory = get_run_directory()
        assert get_run_directory() == first_directory
        np.save("rows.npy", np.zeros((8, 2), np.float32))
        directories = [first_directory, get_run_directory()]
        Path("project_layers.py").write_text("WIDTH = 30")
        directories.append(get_run_directory())  # with the old code, which is still imported
        for name in ("project_layers", "project"):
            importlib.reload(sys.modules[name])
        directories.append(get_run_directory())
        assert len(set(directories)) == 4
    finally:
        del sys.modules["project"], sys.modules["project_layers"]
