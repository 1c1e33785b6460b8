"""Merging config files, mappings and flags into a `RunConfig`."""

import dataclasses
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import EarlyStopping
from torch import nn

import adactflow
from adactflow.data import Digits
from adactflow.run.config.parser import parse_options
from adactflow.run.config.resolution import resolve_config
from adactflow.run.config.sources import collect_sources, split_command_line
from tests.commands import QUICK_RUN_FLAGS, read_run_config

pytestmark = pytest.mark.usefixtures("fast_run")

FRAME = pd.DataFrame({"size": [1.0, 2.0], "price": [3.0, 4.0]})


def resolve_flags(flags):
    return resolve_config(split_command_line(flags.split()))


def resolve_settings(config=None, **settings):
    return resolve_config(collect_sources(config, **settings))


def test_later_config_overrides_earlier_one():
    Path("more.yaml").write_text("model:\n  schedule: cosine\n  activation: saaf\n")
    model = resolve_flags("--config digits --config more.yaml").model
    assert (model.backbone, model.schedule, model.activation) == ("vgg", "cosine", "saaf")
    assert (model.activation_args, model.optimizer_args) == ({}, {"lr": 0.003})


def test_files_mappings_and_keyword_arguments_equal_flags():
    Path("more.yaml").write_text("model: {curve_lr: 1e-2}\ntrainer: {max_epochs: 9}")
    from_python = resolve_settings(
        ["digits", Path("more.yaml"), {"model": {"activation": adactflow.SAAF}}],
        data={"batch_size": np.int64(200), "fold": (0, 2)},
        trainer={"max_epochs": 2, "default_root_dir": Path("out")},
        seed_everything=3,
    )
    from_flags = resolve_flags(
        "-c digits --seed_everything 3 --model.activation saaf --model.curve_lr 0.01 "
        "--data.batch_size 200 --data.fold [0,2] --trainer.max_epochs 2 "
        "--trainer.default_root_dir out"
    )
    assert from_python.to_dict() == from_flags.to_dict()
    assert from_python.data.module.batch_size == 200


@pytest.mark.parametrize(
    ("flags", "expected_names"),
    [
        ("--model.activation adact", {"hinges"}),
        ("--model.activation=saaf", set()),
        ("--model.activation saaf --model.activation_args.degree 1", {"degree"}),
        ("--model.activation_args.degree 1 --model.activation saaf", {"degree"}),
        ("--model.activation_args.init tanh", {"hinges", "init"}),
    ],
)
def test_changing_plugin_drops_arguments_from_earlier_configs(flags, expected_names):
    assert resolve_flags(f"--config digits {flags}").model.activation_args.keys() == expected_names


def test_plugin_argument_flags_are_parsed_to_their_types():
    model = resolve_flags(
        "-c digits --model.activation_args.hinges [-1,0,2.5] --model.activation_args.shared true "
        "--model.activation_args.init tanh --model.optimizer_args.lr 1e-3"
    ).model
    assert model.activation_args == {"hinges": [-1, 0, 2.5], "shared": True, "init": "tanh"}
    assert model.optimizer_args == {"lr": 0.001}


def test_local_file_takes_precedence_over_shipped_config():
    Path("digits").mkdir()
    assert resolve_flags("--config digits").model.backbone == "vgg"
    Path("digits.yaml").write_bytes("\ufeffmodel:\r\n  backbone: mlp\r\n".encode())
    assert resolve_flags("--config digits.yaml --data Digits").model.backbone == "mlp"


def test_nested_config_path_is_relative_to_its_parent_file():
    Path("configs").mkdir()
    Path("configs/model.yaml").write_text("schedule: cosine")
    Path("configs/run.yaml").write_text("model: model.yaml")
    assert resolve_flags("-c digits -c configs/run.yaml").model.schedule == "cosine"


def test_one_device_in_config_file_is_not_read_as_unset():
    Path("one.yaml").write_text("trainer: {devices: 1, num_nodes: 1}")
    trainer = resolve_flags("-c digits -c one.yaml").trainer
    assert (trainer.devices, trainer.num_nodes) == (1, 1)


def test_saved_config_keeps_class_paths_and_auto_backbone():
    config = resolve_flags(
        "-c table --data.path houses.csv --trainer.callbacks+=EarlyStopping "
        "--trainer.callbacks.monitor val_loss"
    )
    assert (config.model.backbone_name, config.python_objects) == ("committee", {})
    Path("saved.yaml").write_text(yaml.safe_dump(config.to_dict()))
    reloaded = resolve_flags("-c saved.yaml")
    assert reloaded.to_dict() == config.to_dict()
    assert reloaded.trainer.callbacks[0].monitor == "val_loss"
    assert resolve_flags("-c saved.yaml --model.optimizer adam").model.backbone_name == "mlp"


def test_objects_stay_in_config_and_become_placeholders_when_saved():
    network, callbacks = nn.Linear(1, 1), [EarlyStopping("val_loss")]
    config = resolve_settings(
        "table", data={"path": FRAME}, model=network, trainer={"callbacks": callbacks}
    )
    assert config.model.backbone is network
    assert config.data.object_args["path"] is FRAME
    assert config.trainer.callbacks is callbacks
    assert config.python_objects.keys() == {"data.path", "model.backbone", "trainer.callbacks"}

    saved = config.to_dict()
    assert saved["model"]["backbone"] == "<Linear>"
    assert saved["data"]["init_args"]["path"] == "<DataFrame>"
    assert "callbacks" not in saved["trainer"]
    assert pickle.loads(pickle.dumps(config)).to_dict() == saved
    with pytest.raises(adactflow.UsageError, match=r"data\.path was a Python object, <DataFrame>"):
        resolve_settings(saved)


@pytest.mark.parametrize(
    ("with_object", "override"),
    [
        ({"data": {"path": FRAME}}, {"data": {"path": "houses.csv"}}),
        ({"data": {"path": FRAME}}, {"data": {"class_path": "Digits"}}),
        ({"data": Digits()}, {"data": {"class_path": "Sine"}}),
        ({"model": nn.Linear(1, 1)}, {"model": {"backbone": "mlp"}}),
        ({"trainer": {"callbacks": EarlyStopping("val_loss")}}, {"trainer": {"callbacks": None}}),
    ],
)
def test_later_source_replaces_object(with_object, override):
    config = resolve_settings(["table", {"data": {"path": "a.csv"}}, with_object, override])
    assert config.python_objects == {}


def test_parse_options_separates_options_from_merged_settings():
    @dataclasses.dataclass
    class RepeatOptions:
        repeats: int = 1

    sources = collect_sources("table", data={"path": FRAME}) + split_command_line(["--repeats=3"])
    options, base = parse_options(sources, RepeatOptions)
    assert options == RepeatOptions(3)
    config = resolve_settings(base, model={"activation": "relu"})
    assert config.data.object_args["path"] is FRAME
    assert (config.model.optimizer, config.model.activation_args) == ("anneal", {})


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--model.activation adcat", "did you mean adact"),
        ("--model.backbone vg", "did you mean vgg"),
        ("--model.optimizer adamm", "did you mean adam"),
        ("--model.activation_args.hinge 5", "did you mean hinges"),
        ("--model.activation_args.init rleu", "did you mean relu"),
        ("--model.activation_args.hinges 1", "at least 2"),
        ("--model.activation sigmoid --model.activation_args.hinges 3", "there are none"),
        ("--model.backbone_args.block 2", "did you mean blocks"),
        ("--model.backbone timm", "argument 'name'"),
        ("--model.backbone timm --model.backbone_args.name resnet81", "did you mean resnet"),
        ("--model.backbone timm --model.backbone_args.name resnet18.a9", "did you mean resnet18.a"),
        ("--model.backbone torchvision --model.backbone_args.name vg11", "did you mean vgg11"),
        ("--model.optimizer_args.weight_decy 1", "did you mean weight_decay"),
        ("--model.optimizer_args.lr -1", "Invalid learning rate"),
        ("--model.optimizer_args.lr fast", "optimizer_args"),
        ("--model.schedule onecycle", "did you mean one_cycle"),
        ("--model.calibration quantiles", "did you mean quantile"),
        ("--model.penalties.smothness 1", "did you mean smoothness"),
        ("--model.activaton relu", "did you mean model.activation"),
        ("--trainer.max_epoch 3", "did you mean trainer.max_epochs"),
        ("--trainer.max_epochs many", "trainer.max_epochs cannot be 'many'; it takes int"),
        ("--trainer.accelerator abacus", "invalid accelerator"),
        ("--trainer.strategy ddp_spawn", "use auto, ddp or fsdp"),
        ("--data Digts", "did you mean Digits"),
        ("--data Arrays", "data.path is required"),
        ("--data.bach_size 3", "did you mean batch_size"),
        ("--data.batch_size all", "data.batch_size cannot be 'all'; it takes int"),
        ("--data.val_fraction 2", "between 0 and 1"),
        ("--lr 0.1", "did you mean model.optimizer_args.lr?"),
        ("--model.lr 0.1", "did you mean model.optimizer_args.lr?"),
        ("--epochs 3", "did you mean trainer.max_epochs?"),
        ("--batch-size 3", "did you mean data.batch_size?"),
        ("--activation relu", "did you mean model.activation?"),
        ("--data.path t.csv", "Unknown option 'path'"),
        ("stray", "Unknown option 'stray'"),
        ("--config digts", "did you mean digits"),
        ("--config misspelt.yaml", "did you mean model.activation"),
        ("--config broken.yaml", "Cannot read broken.yaml as YAML"),
        ("--config utf16.yaml", "in UTF-8"),
        ("--config list.yaml", "must map sections"),
        ("--ckpt_path missing.ckpt", "Cannot read missing.ckpt"),
    ],
)
def test_invalid_flag_fails_before_data_is_loaded(cli, monkeypatch, flags, message):
    Path("misspelt.yaml").write_text("model: {activaton: relu}")
    Path("broken.yaml").write_text("model: [")
    Path("utf16.yaml").write_text("model: {}", "utf-16")
    Path("list.yaml").write_text("- model")
    monkeypatch.setattr(Digits, "read", lambda _: pytest.fail("the data was loaded"))
    assert message in cli("fit --config digits", flags, status=2).err
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"config": nn.Linear(2, 2)}, "as model="),
        ({"config": "table", "data": "houses.csv"}, "give a mapping"),
        ({"data": {"path": "houses.csv"}}, "such as table"),
        ({"config": "table", "data": {"frame": FRAME}}, "Unknown option 'frame'"),
        ({"config": "digits", "trainer": Trainer}, "give a mapping"),
        ({"config": "digits", "trainer": {"max_epochs": 1.5}}, "max_epochs cannot be '1.5'"),
        ({"config": "digits", "trainer": {"calbacks": [object()]}}, "mean trainer.callbacks"),
        ({"config": "digits", "model": {"activation": nn.GELU()}}, "plugin's name"),
        ({"config": "digits", "model": {"where": {1}}}, "model.where cannot be a set"),
        ({"config": "digits", "model": {"lr": 1}}, "mean model.optimizer_args.lr"),
        ({"config": "digits", "model": nn.Linear(2, 2)}, "cannot take inputs of shape"),
        ({"config": "table", "data": {"path": nn.ReLU(), "target": "a"}}, "Cannot read the data"),
    ],
)
def test_invalid_argument_of_fit_raises_usage_error(settings, message):
    with pytest.raises(adactflow.UsageError, match=message):
        adactflow.fit(**settings)
    assert not Path("runs").exists()


@pytest.mark.usefixtures("no_figures")
def test_callback_with_an_enum_default_is_saved_in_the_config(cli):
    run = cli("fit --config digits --trainer.callbacks+=Timer", *QUICK_RUN_FLAGS)

    assert read_run_config(run)["trainer"]["callbacks"][0]["init_args"]["interval"] == "step"
