"""Training from configs: the shipped ones, the `model` settings, and the run's outputs."""

import pickle
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from lightning.pytorch import Callback, Trainer
from sklearn import metrics
from sklearn.dummy import DummyClassifier, DummyRegressor

import adactflow
from adactflow import AdAct, progress
from adactflow.checkpoints import build_network, read_checkpoint
from adactflow.data import Arrays, Table
from adactflow.optim.config import OptimizerConfig
from adactflow.run.config.resolution import resolve_config
from adactflow.run.config.sources import find_shipped_configs, split_command_line
from tests.commands import (
    QUICK_RUN_FLAGS,
    get_checkpoint_path,
    load_run_model,
    read_logged_values,
    read_run_config,
)
from tests.helpers import has_state_dict
from tests.text.models import SIZES

LEARNABLE_ACTIVATIONS = ["saaf", "apl", "plu", "prelu", "maxout"]
FIXED_ACTIVATIONS = ["relu", "leaky_relu", "sigmoid", "tanh", "gelu", "silu"]
SMALL_ENSEMBLE = "--model.backbone_args.members 2 --model.backbone_args.hidden 8"
TABLE_FLAGS = f"--data.path houses.csv --data.target price {SMALL_ENSEMBLE}"
NO_DOWNLOAD = "--model.backbone_args.pretrained false --model.backbone_args.image_size 32"
# For each shipped config, the flags that complete it, and the number of AdAct modules it creates.
TINY_TEXT_FLAGS = "--data.path houses.csv --data.context_length 8 --data.batch_size 4" + "".join(
    f" --model.backbone_args.{name} {size}"
    for name, size in (SIZES | {"num_hidden_layers": 1, "intermediate_size": 8}).items()
)
SHIPPED_CONFIG_CASES = {
    "arrays": ("--data.path blobs.npz", 2),
    "cifar10": ("", 5),
    "curves_only": (f"--data Images --data.path photos {NO_DOWNLOAD}", 17),
    "digits": ("", 3),
    "images": ("--data.path photos", 7),
    "paper": ("--data.path houses.csv --data.target price", 1),
    "pretrained": (f"--data Images --data.path photos {NO_DOWNLOAD}", 17),
    "rosenbrock": ("", 1),
    "sine": ("", 1),
    "table": (TABLE_FLAGS, 1),
    "text": (TINY_TEXT_FLAGS, 1),
    "text_8gpu": (
        f"{TINY_TEXT_FLAGS} --data.tokenizer null --model.compile false --trainer.devices 1 "
        "--trainer.precision 32 --model.backbone_args.vocab_size 256",
        1,
    ),
    "text_pretrained": (
        f"{TINY_TEXT_FLAGS} --model.backbone_args.name qwen3 "
        "--model.backbone_args.pretrained false",
        1,
    ),
    "wandb": ("--config digits", 3),
    "transfer_resnet18": (NO_DOWNLOAD, 4),
}


@pytest.fixture
def fit_blobs(fast_run, blobs):
    """Return a function that trains an MLP on three classes, with flags for its settings."""
    np.savez("blobs.npz", *blobs)

    def fit(flags):
        argv = f"-c arrays --data.path blobs.npz --trainer.max_epochs 1 {flags}".split()
        return adactflow.fit(split_command_line(argv), verbose=False)

    return fit


@pytest.fixture
def fake_cifar10(tmp_path, monkeypatch):
    """Write random images in the official layout, and disable torchvision's checksums."""
    directory = tmp_path / "data/cifar-10-batches-py"
    directory.mkdir(parents=True)
    generator = np.random.default_rng(0)
    for name in [f"data_batch_{number}" for number in range(1, 6)] + ["test_batch"]:
        pixels = generator.integers(256, size=(10, 3072), dtype=np.uint8)
        (directory / name).write_bytes(pickle.dumps({"data": pixels, "labels": list(range(10))}))
    (directory / "batches.meta").write_bytes(pickle.dumps({"label_names": list("abcdefghij")}))
    monkeypatch.setattr(torchvision.datasets.cifar, "check_integrity", lambda *_: True)


def find_adact_modules(task):
    return [module for module in task.modules() if isinstance(module, AdAct)]


def test_digits_run_writes_outputs_and_suggests_valid_commands(cli, request):
    run = cli("fit --config digits")
    assert run.scores["test_accuracy"] >= 0.98
    assert "Epoch 19" in run.out
    assert {path.relative_to(run.folder).as_posix() for path in run.folder.rglob("*.*")} == {
        "config.yaml",
        "metrics.csv",
        "splits.pt",
        "learning.png",
        "activations.png",
        "confusion.png",
        "checkpoints/best.ckpt",
        "checkpoints/last.ckpt",
    }
    best_accuracy = max(read_logged_values(run, "val_accuracy"))
    assert run.scores["val_accuracy"] == pytest.approx(best_accuracy, abs=1e-5)
    logged_test_accuracy = read_logged_values(run, "test_accuracy")
    assert logged_test_accuracy == pytest.approx([run.scores["test_accuracy"]], abs=1e-5)
    assert read_checkpoint(get_checkpoint_path(run, "last")).trainer_state["epoch"] == 19
    assert all(module.offset.any() for module in find_adact_modules(load_run_model(run)))

    request.getfixturevalue("no_figures")
    test_argv, baseline_argv = (shlex.split(line)[1:] for line in run.out.splitlines()[-2:])
    assert cli(*test_argv).scores.items() <= run.scores.items()
    assert read_run_config(cli(*baseline_argv, *QUICK_RUN_FLAGS))["model"]["activation"] == "relu"
    validation = cli("validate --ckpt_path", get_checkpoint_path(run))
    assert validation.scores["val_loss"] == run.scores["val_loss"]


def test_saved_config_reproduces_run(fit_blobs):
    first = fit_blobs("--model.calibration quantile --seed_everything 7")
    second = adactflow.fit(first.folder / "config.yaml")
    assert first.folder != second.folder
    assert has_state_dict(second.module, first.module.state_dict())


@pytest.mark.parametrize("name", SHIPPED_CONFIG_CASES)
def test_shipped_config_trains(name, cli, fast_run, blobs, table, photos, fake_cifar10):
    np.savez("blobs.npz", *blobs)
    flags, adact_count = SHIPPED_CONFIG_CASES[name]
    sources = split_command_line(["-c", name, *flags.split(), *QUICK_RUN_FLAGS])
    run = adactflow.fit(sources, trainer={"enable_checkpointing": False})
    assert np.isfinite(run.metrics["test_loss"])
    assert len(find_adact_modules(run.module)) == adact_count


def test_transfer_vgg11_config_converts_last_stage(fast_run, fake_cifar10):
    # Its 129 million weights take too long to train here.
    config = resolve_config(split_command_line(f"-c transfer_vgg11 {NO_DOWNLOAD}".split()))
    network = build_network(config.model, config.data.module.description)
    assert len(find_adact_modules(network)) == 2


def test_every_shipped_config_is_tested():
    names = {name for name in find_shipped_configs() if not name.startswith("experiments/")}
    # tests/cluster/test_imagenet_config.py trains imagenet.
    assert names == {*SHIPPED_CONFIG_CASES, "transfer_vgg11", "imagenet"}


@pytest.mark.parametrize("activation", LEARNABLE_ACTIVATIONS + FIXED_ACTIVATIONS)
def test_built_in_activation_learns(fit_blobs, activation):
    run = fit_blobs(f"--model.activation {activation} --data.batch_size 32 --trainer.max_epochs 8")
    assert run.metrics["test_accuracy"] > 0.95


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true", "64-true"])
def test_model_learns_in_precision(fit_blobs, device, precision):
    run = fit_blobs(
        f"--trainer.accelerator {device} --trainer.precision {precision} --trainer.max_epochs 10 "
        "--model.calibration even"
    )
    assert run.metrics["test_accuracy"] > 0.95


def test_default_bfloat16_applies_to_training_but_not_to_final_scores(fast_run, monkeypatch):
    class RecordPrecision(Callback):
        def setup(self, trainer, task, stage):
            precision_by_stage[stage] = trainer.precision

    precision_by_stage = {}
    monkeypatch.setattr("adactflow.run.fitting.has_native_bfloat16", lambda _: True)
    sources = split_command_line(["-c", "digits", "--model.activation=null", *QUICK_RUN_FLAGS])
    adactflow.fit(sources, trainer={"callbacks": RecordPrecision()})
    assert precision_by_stage == {"fit": "bf16-mixed", "validate": "32-true", "test": "32-true"}


def test_trainers_get_callbacks_and_loggers_only_from_constructor(fit_blobs, monkeypatch):
    def construct_and_record(**arguments):
        trainer = Trainer(**arguments)
        snapshots.append((trainer, list_components(trainer)))
        return trainer

    def list_components(trainer):
        return [*trainer.callbacks, *trainer.loggers, trainer.precision_plugin]

    snapshots = []
    monkeypatch.setattr("adactflow.run.trainer.Trainer", construct_and_record)
    fit_blobs("")
    assert any(trainer.loggers for trainer, _ in snapshots)
    assert all(list_components(trainer) == initial for trainer, initial in snapshots)


@pytest.mark.parametrize("optimizer", ["adam", "adamw", "sgd"])
def test_curve_lr_sets_rate_of_activation_parameters(fit_blobs, optimizer):
    run = fit_blobs(
        f"--model.optimizer {optimizer} --model.optimizer_args.lr 1e-2 --model.curve_lr 0 "
        "--model.schedule constant"
    )
    (optimizer_state,) = read_checkpoint(run.checkpoint).trainer_state["optimizer_states"]
    rates = {group["name"]: group["lr"] for group in optimizer_state["param_groups"]}
    assert rates == {"weights": 0.01, "curves": 0}
    assert not any(module.offset.any() for module in find_adact_modules(run.module))


@pytest.mark.parametrize(
    ("row_count", "expected"), [(0, 0.05), (100, 0.3), (24_000, 0.1), (10**6, 0.05)]
)
def test_auto_weight_decay_depends_on_row_count(row_count, expected):
    config = OptimizerConfig("adamw", {"weight_decay": "auto"}, None, "constant", {})
    optimizer = config.build_optimizer([torch.zeros(1)], row_count=row_count)
    assert optimizer.defaults["weight_decay"] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("schedule", "factor_by_epoch"),
    [("cosine", {0: 1, 5: 0.5}), ("one_cycle", {0: 0.04, 3: 1, 9: 0.0495})],
)
def test_schedule_scales_learning_rate(fit_blobs, schedule, factor_by_epoch):
    run = fit_blobs(f"--model.schedule {schedule} --trainer.max_epochs 10")
    rates = read_logged_values(run, "lr-AdamW/weights")
    factors = {epoch: rates[epoch] / 0.003 for epoch in factor_by_epoch}
    assert factors == pytest.approx(factor_by_epoch, abs=1e-4)


def test_smoothness_penalty_reduces_roughness(fit_blobs):
    def compute_roughness(weight):
        run = fit_blobs(f"--model.penalties.smoothness {weight} --data.batch_size 32")
        return sum(module.smoothness_penalty() for module in find_adact_modules(run.module))

    assert compute_roughness(100) < 0.99 * compute_roughness(0)


def test_calibration_runs_before_training_and_not_on_resume(fit_blobs):
    flags = "--model.calibration quantile --model.schedule constant"
    untrained_run = fit_blobs(f"{flags} --model.optimizer_args.lr 0")
    first_run = fit_blobs(flags)
    last_path = get_checkpoint_path(first_run, "last")
    resumed_run = adactflow.fit(ckpt_path=last_path, trainer={"max_epochs": 2})
    untrained, trained, resumed = (
        find_adact_modules(load_run_model(run))[0]
        for run in (untrained_run, first_run, resumed_run)
    )
    assert not torch.equal(untrained.hinges, AdAct(len(untrained.offset)).hinges)
    assert torch.equal(untrained.hinges, trained.hinges)
    assert torch.equal(untrained.hinges, resumed.hinges)
    assert not torch.equal(trained.offset, resumed.offset)
    assert read_logged_values(resumed_run, "epoch")[0] == 1


def test_regression_metrics_are_in_target_units(fast_run):
    x = np.random.default_rng(0).uniform(-1, 1, (600, 2))
    # float32 could not resolve the variation around these offsets.
    inputs = x + 1e9
    targets = 1e10 + 1000 * np.stack([np.sin(3 * x[:, 0]), x.prod(1)], 1)
    arrays = {
        "x": inputs[:500],
        "y": targets[:500],
        "x_test": inputs[500:],
        "y_test": targets[500:],
    }
    run = adactflow.fit("arrays", data={"path": arrays})
    errors = np.stack(list(run.predict(inputs[500:]).values()), 1) - targets[500:]
    assert run.metrics["test_rmse"] == pytest.approx(np.sqrt(np.mean(errors**2)), rel=1e-3)
    assert run.metrics["test_mae"] == pytest.approx(np.abs(errors).mean(), rel=1e-3)
    assert run.metrics["test_rmse"] < 50


@pytest.mark.parametrize("class_count", [2, 4])
def test_classification_metrics_match_scikit_learn(fast_run, class_count):
    generator = np.random.default_rng(0)
    class_weights = np.arange(1, class_count + 1)
    y = generator.choice(class_count, 400, p=class_weights / class_weights.sum())
    x = generator.normal(size=(400, class_count)) + np.eye(class_count)[y]
    x_test, y_test = x[300:], y[300:]
    arrays = {"x": x[:300], "y": y[:300], "x_test": x_test, "y_test": y_test}
    run = adactflow.fit("arrays", data={"path": arrays}, trainer={"max_epochs": 5})

    predictions, *columns = run.predict(x_test).values()
    probabilities = columns[1] if class_count == 2 else np.stack(columns, 1)
    auc = metrics.roc_auc_score(y_test, probabilities, multi_class="ovr")
    assert run.metrics["test_auc"] == pytest.approx(auc, abs=1e-6)
    assert run.metrics["test_macro_f1"] == metrics.f1_score(y_test, predictions, average="macro")
    dummy = DummyClassifier().fit(*Arrays(arrays).splits["train"])
    assert run.constant_metrics["test_accuracy"] == dummy.score(x_test, y_test)
    dummy_loss = metrics.log_loss(y_test, dummy.predict_proba(x_test))
    assert run.constant_metrics["test_loss"] == pytest.approx(dummy_loss, rel=1e-5)


def test_constant_predictor_uses_training_mean(fast_run, table, capsys):
    data = Table(table, "price", val_fraction=0.1)
    run = adactflow.fit("arrays", data=data, trainer={"max_epochs": 1})
    x_test, y_test = data.splits["test"]
    predictions = DummyRegressor().fit(*data.splits["train"]).predict(x_test)
    expected = metrics.root_mean_squared_error(y_test, predictions)
    assert run.constant_metrics["test_rmse"] == pytest.approx(expected)
    assert f"test_rmse {expected:.5g}." in capsys.readouterr().out


def test_test_split_does_not_affect_weights(fit_blobs, blobs):
    x, y = blobs
    runs = []
    for scale in (1, -100):
        np.savez("blobs.npz", x_train=x, y_train=y, x_test=x * scale, y_test=y)
        runs.append(fit_blobs("--model.calibration even"))
    assert has_state_dict(runs[0].module, runs[1].module.state_dict())


def test_non_finite_loss_fails_with_layer_name_and_saves_nothing(cli):
    flags = "--model.optimizer sgd --model.optimizer_args.lr 1e30"
    run = cli("fit --config digits", flags, *QUICK_RUN_FLAGS, status=2)
    assert re.search(r"diverged in epoch 0: .* the output of block1\.\d \(\w+\)", run.err)
    assert not list(Path("runs").rglob("*.ckpt"))


@pytest.mark.parametrize(
    ("target", "limit"), [("price", "--trainer.max_steps 1"), ("grade", "--trainer.max_epochs 10")]
)
def test_huge_finite_loss_fails_run(cli, table, target, limit):
    flags = f"--data.target {target} --model.optimizer adam --model.optimizer_args.lr 1e3 {limit}"
    run = cli("fit -c table --data.path houses.csv", flags, status=2)
    assert "diverged" in run.err
    assert "Trained" not in run.out


def test_huge_loss_on_test_split_is_not_divergence(fit_blobs, blobs):
    x, y = blobs[0], blobs[0].sum(1)
    np.savez("blobs.npz", x_train=x, y_train=y, x_test=1e9 * x, y_test=y)
    assert fit_blobs("--trainer.max_epochs 3").metrics["test_rmse"] > 1e6


def test_piped_output_shows_progress_within_steps(cli, fast_run, table, monkeypatch):
    monkeypatch.setattr(progress, "INITIAL_DELAY_SECONDS", 0)
    monkeypatch.setattr(progress, "APPEND_INTERVAL_SECONDS", 0)
    run = cli("fit -c table --data.path houses.csv --data.target price --trainer.max_epochs 2")
    percentages = list(map(int, re.findall(r"(?m)^Epoch 0/1: (\d+)%, [\d:]+ left; ", run.out)))
    assert percentages == sorted(percentages)
    assert percentages[0] < 10
    assert len(percentages) > 20
    assert "\r" not in run.out

    Path("many.csv").write_text("size,age,town,grade\n" + "50,50,York,dear\n" * 5000)
    output = cli("predict --data.path many.csv --ckpt_path", get_checkpoint_path(run)).out
    percentages = list(map(int, re.findall(r"Predicting: (\d+)%, [\d:]+ left", output)))
    assert 0 < percentages[0] < 50
    # The batches have equal sizes, so each adds the percentage of the first.
    assert np.diff(percentages).max() == pytest.approx(percentages[0], abs=1)
