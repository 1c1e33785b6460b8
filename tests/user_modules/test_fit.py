"""`fit` and `evaluate` with a LightningModule that a user wrote."""

import copy
import dataclasses
import sys
from pathlib import Path

import lightning
import pytest
import torch
import yaml
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.cli import LightningCLI
from torch import nn

import adactflow
from tests.commands import get_checkpoint_path, read_logged_values, read_run_config
from tests.user_modules import modules
from tests.user_modules.helpers import (
    MODULES,
    InterruptAtEpoch,
    assert_equal_weights,
    build_config,
    build_trainer,
    read_last_weights,
)

pytestmark = pytest.mark.filterwarnings(
    "ignore::lightning.fabric.utilities.warnings.PossibleUserWarning"
)


def fit_quietly(*arguments, **settings):
    return adactflow.fit(*arguments, **settings, verbose=False)


@pytest.mark.usefixtures("no_figures")
@pytest.mark.parametrize("name", ["Segmenter", "Gan"])
def test_unconverted_module_ends_with_the_weights_of_a_plain_trainer(name):
    lightning.seed_everything(3)
    expected = getattr(modules, name)()
    data = modules.DiscData() if name == "Segmenter" else None
    build_trainer(max_epochs=3).fit(expected, datamodule=data)

    run = fit_quietly(build_config(name, activation=None), seed_everything=3)

    assert_equal_weights(read_last_weights(run), expected.state_dict())


@pytest.mark.usefixtures("no_figures")
def test_module_object_is_copied_and_trained_by_its_own_step():
    module = modules.Segmenter()
    initial_weights = copy.deepcopy(module.state_dict())

    run = fit_quietly(model=module, data=modules.DiscData(), trainer={"max_epochs": 2})

    assert_equal_weights(module.state_dict(), initial_weights)
    assert len(run.module.epoch_losses) == 6
    assert all(curve.any() for curve in adactflow.curve_parameters(run.module))
    assert set(run.metrics) == {"val_loss", "val_dice", "test_loss", "test_dice"}
    scores = adactflow.evaluate(run.checkpoint, network=module, data=modules.DiscData())
    assert scores == {name: run.metrics[name] for name in ("test_loss", "test_dice")}
    with pytest.raises(adactflow.UsageError, match=r"call run\.module"):
        run.predict(torch.zeros(1, 1, 8, 8))


@pytest.mark.usefixtures("no_figures")
@pytest.mark.parametrize(
    "config",
    [
        build_config(
            curve_lr=0.1, penalties={"smoothness": 0.1}, data_args={"has_own_generator": True}
        ),
        build_config(
            init_args={"scheduler": "one_cycle"}, lr=0.01, curve_lr=0.1, trainer={"max_steps": 18}
        ),
        build_config(
            init_args={"scheduler": "numpy"}, trainer={"reload_dataloaders_every_n_epochs": 1}
        ),
        build_config(trainer={"val_check_interval": 2}),
        build_config("Gan", curve_lr=0.1),
    ],
    ids=["plateau", "one cycle", "reloaded loaders", "frequent validation", "manual"],
)
def test_resumed_run_equals_unbroken_run(config):
    expected = fit_quietly(config)
    with pytest.raises(KeyboardInterrupt, match="add ckpt_path="):
        fit_quietly(config, trainer={"callbacks": [InterruptAtEpoch(2)], "default_root_dir": "cut"})

    resumed = fit_quietly(config, ckpt_path=next(Path("cut").rglob("last.ckpt")))

    assert_equal_weights(read_last_weights(resumed), read_last_weights(expected))
    assert resumed.metrics == expected.metrics


@pytest.mark.usefixtures("no_figures")
@pytest.mark.parametrize(("mode", "select"), [(None, max), ("min", min)])
def test_best_checkpoint_follows_monitor(mode, select):
    run = fit_quietly(build_config(monitor="val_dice", mode=mode))

    logged_scores = read_logged_values(run, "val_dice")
    assert min(logged_scores) < max(logged_scores)
    assert run.metrics["val_dice"] == select(logged_scores)


def test_misspelt_monitor_raises_usage_error_after_saving_the_epoch():
    with pytest.raises(adactflow.UsageError, match="did you mean val_dice"):
        fit_quietly(build_config(monitor="valid_dice"))

    assert list(Path("runs").rglob("last.ckpt"))


def test_command_trains_tests_and_draws_from_a_yaml_file(cli):
    Path("own.yaml").write_text(yaml.safe_dump(build_config(trainer={"logger": None})))

    run = cli("fit --config own.yaml --model.width 3 --model.activation_args.hinges 9")

    model_section = read_run_config(run)["model"]
    assert model_section["init_args"] == {"width": 3, "scheduler": "plateau", "dropout": 0.1}
    assert {"learning.png", "activations.png", "tensorboard"} <= {
        p.name for p in run.folder.iterdir()
    }
    checkpoint_path = get_checkpoint_path(run)
    scored = cli("test --config", run.folder / "config.yaml", "--ckpt_path", checkpoint_path)
    assert scored.scores == {name: run.scores[name] for name in ("test_loss", "test_dice")}
    module = adactflow.load_from_checkpoint(modules.Segmenter, checkpoint_path)
    (scores,) = build_trainer().test(module, modules.DiscData(), verbose=False)
    assert scores["test_loss"] == pytest.approx(run.scores["test_loss"], rel=1e-4)
    assert "load_from_checkpoint" in cli("test --ckpt_path", checkpoint_path, status=2).err
    resume_flags = "fit --config own.yaml --ckpt_path", get_checkpoint_path(run, "last")
    assert "model.init_args.width = 3, not 4" in cli(*resume_flags, status=2).err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--model.widht 3", "did you mean width"),
        ("--model.width wide", "width cannot be 'wide'"),
        ("--model.optimizer sgd", "Unknown option 'optimizer'"),
        ("--model.class_path absent.Module", "No module named 'absent'"),
        ("--model.class_path torch.nn.Linear", "LightningModule"),
        ("--model.monitor val_thing", "set model.mode"),
        ("--model.activation adcat", "did you mean adact"),
        ("--model.penalties {smothness:1}", "smoothness"),
        ("--trainer.callbacks adactflow.ConvertActivations", "ConvertActivations twice"),
        ("--optimizer Adam", "configure_optimizers"),
        ("--data null", "Nothing has a train_dataloader"),
    ],
)
def test_invalid_setting_gives_one_line_that_names_it(cli, flags, message):
    Path("own.yaml").write_text(yaml.safe_dump(build_config()))
    flags = flags.replace("{smothness:1}", '{"smothness":1}')

    assert message in cli("fit --config own.yaml", flags, status=2).err


def test_class_path_replaces_the_model_of_an_earlier_config(cli, capsys):
    with pytest.raises(SystemExit):
        cli(f"fit --config digits --model {MODULES}.Regression --print_config")

    model_section = yaml.safe_load(capsys.readouterr().out)["model"]
    assert model_section["class_path"] == f"{MODULES}.Regression"
    assert "optimizer" not in model_section


@pytest.mark.usefixtures("no_figures")
def test_nested_class_path_is_constructed_in_fit_and_on_loading():
    network = {"class_path": "torchvision.ops.MLP"}
    network["init_args"] = {"in_channels": 2, "hidden_channels": [4, 1]}

    run = fit_quietly(build_config("Regression", {"network": network}))

    loaded = adactflow.load_from_checkpoint(modules.Regression, run.checkpoint)
    assert isinstance(loaded.network[1], adactflow.AdAct)
    assert_equal_weights(loaded.state_dict(), run.module.state_dict())


@pytest.mark.usefixtures("no_figures")
def test_init_from_converts_the_weights_of_a_plain_checkpoint():
    pretrained = modules.Regression()
    trainer = build_trainer()
    trainer.fit(pretrained)
    trainer.save_checkpoint("plain.ckpt")
    trainer.fit_loop.max_epochs = 2
    trainer.fit(pretrained)

    config = build_config("Regression", curve_lr=0, trainer={"max_epochs": 1})
    run = fit_quietly(config, init_from="plain.ckpt")

    assert isinstance(run.module.network[1], adactflow.AdAct)
    torch.testing.assert_close(run.module.network[0].weight, pretrained.network[0].weight)


@pytest.mark.usefixtures("no_figures")
def test_lr_equals_constructing_the_optimizer_with_that_rate():
    class SlowerRegression(modules.Regression):
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.025)

    network = nn.Sequential(nn.Linear(2, 4), nn.ReLU(), nn.Linear(4, 1))
    trainer = {"max_epochs": 3, "logger": False}
    settings = {"backbone": SlowerRegression(network), "curve_lr": 0.5}
    expected = fit_quietly(model=settings, trainer=trainer)

    settings |= {"backbone": modules.Regression(network), "lr": 0.025}
    run = fit_quietly(model=settings, trainer=trainer)

    torch.testing.assert_close(run.module.state_dict(), expected.module.state_dict())


@pytest.mark.usefixtures("no_figures")
def test_config_that_lightning_cli_printed_runs_for_all_its_steps(capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["main.py"])
    flags = [f"--model={MODULES}.Regression", "--trainer.max_steps=25", "--trainer.logger=false"]
    with pytest.raises(SystemExit):
        LightningCLI(args=["fit", *flags, "--print_config"])
    Path("cli.yaml").write_text(capsys.readouterr().out)

    run = fit_quietly("cli.yaml")

    assert torch.load(run.checkpoint)["global_step"] == 25
    with pytest.raises(adactflow.UsageError, match="converted to adact already, not to gelu"):
        fit_quietly("cli.yaml", model={"activation": "gelu"}, init_from=run.checkpoint)


@dataclasses.dataclass
class Widths:
    hidden: int


class Configured(modules.Regression):
    def __init__(self, widths):
        super().__init__(nn.Sequential(nn.LazyLinear(widths.hidden), nn.ReLU(), nn.LazyLinear(1)))
        self.save_hyperparameters(logger=False)


@pytest.mark.usefixtures("no_figures")
def test_only_the_types_of_the_modules_own_hyperparameters_are_unpickled():
    settings = {"model": Configured(Widths(4)), "trainer": {"max_epochs": 2, "logger": False}}
    first = fit_quietly(model=settings["model"], trainer={"max_epochs": 1, "logger": False})

    resumed = fit_quietly(**settings, ckpt_path=first.checkpoint)

    assert torch.load(resumed.checkpoint, weights_only=False)["global_step"] == 2
    with pytest.raises(adactflow.UsageError, match=r"holds objects of \S+Widths"):
        fit_quietly(model=modules.Regression(), ckpt_path=first.checkpoint)


@pytest.mark.usefixtures("no_figures")
def test_users_model_checkpoint_does_not_overwrite_the_runs_files():
    worst = ModelCheckpoint(
        filename="best", monitor="val_loss", mode="max", enable_version_counter=False
    )

    run = fit_quietly(build_config(), trainer={"callbacks": [worst]})

    assert Path(worst.best_model_path).parent == run.checkpoint.parent / "lightning"
    assert run.metrics["val_loss"] == pytest.approx(min(read_logged_values(run, "val_loss")))
