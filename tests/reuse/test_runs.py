"""Reused curves in `fit`, `compare` and a user's Trainer."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

import adactflow
from adactflow import ConvertActivations, UsageError, convert, save_curves
from adactflow.backbones.bypass import Bypass
from tests.commands import skip_figures
from tests.kernels import isolate_backends
from tests.reuse.helpers import INPUT, assert_has_curves, build_mlp, create_source, sample_curves
from tests.user_modules.helpers import (
    assert_equal_weights,
    build_config,
    build_trainer,
    read_last_weights,
)
from tests.user_modules.modules import DiscData, Segmenter

pytestmark = pytest.mark.usefixtures("no_figures", "reference_operator")
TRAINER = {"max_epochs": 1, "accelerator": "cpu"}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "points.npz"
    features = np.random.default_rng(0).normal(size=(60, 3)).astype(np.float32)
    np.savez(path, x=features, y=(features[:, 0] > 0).astype(int))
    return {"path": str(path)}


@pytest.fixture(scope="module")
def source_run(data, tmp_path_factory):
    model = {"backbone_args": {"hidden": [4, 4]}, "activation_args": {"shared": True}}
    trainer = TRAINER | {"default_root_dir": str(tmp_path_factory.mktemp("runs"))}
    with skip_figures(), isolate_backends() as backends:
        backends.clear()
        return adactflow.fit("arrays", data=data, model=model, trainer=trainer, verbose=False)


def build_settings(source, trainable=True, **settings):
    arguments = {"source": source, "trainable": trainable}
    return {"activation": "reuse", "activation_args": arguments, **settings}


def test_fixed_run_works_after_its_source_is_deleted(cli, data, source_run):
    shutil.copy(source_run.checkpoint, "origin.ckpt")
    command = (
        f"fit --config arrays --data.path {data['path']} --model.backbone_args.hidden=[6,5,7] "
        "--model.calibration quantile --model.activation reuse "
        "--model.activation_args.source origin.ckpt --model.activation_args.trainable false"
    )
    cli(f"{command} --trainer.max_epochs 1")
    Path("origin.ckpt").unlink()
    (checkpoint,) = Path("runs").rglob("last.ckpt")
    assert b"origin.ckpt" not in checkpoint.read_bytes()
    cli(f"{command} --trainer.max_epochs 2 --ckpt_path {checkpoint}")
    config_path = checkpoint.parents[1] / "config.yaml"
    assert "test_loss" in cli(f"test --config {config_path} --ckpt_path {checkpoint}").out
    assert_has_curves(adactflow.load(checkpoint).module, source_run.module, [0, 0, 1])
    assert "origin.ckpt is not a file" in cli(command, status=2).err
    error = cli(f"fit --ckpt_path {checkpoint} --model.activation_args.trainable true", status=2)
    assert "'trainable': False" in error.err
    assert len(error.err) < 600


def test_run_object_initializes_curves_that_then_train(data, source_run):
    model = build_settings(source_run, backbone_args={"hidden": [6, 5]}, curve_lr=0.1)
    run = adactflow.fit("arrays", data=data, model=model, trainer=TRAINER, verbose=False)
    activation = run.module.network[5]
    assert torch.equal(activation.start, source_run.module.network[5].heights)
    assert activation.offset.any()
    assert_has_curves(convert(build_mlp(3), "reuse", INPUT, source=run.checkpoint), run.module, [0])


@pytest.mark.parametrize(
    "settings",
    [
        {"optimizer": "adact", "optimizer_args": {"preset": "paper"}},
        {"optimizer": "olf"},
    ],
)
def test_second_order_optimizer_keeps_fixed_curves(data, settings):
    source = create_source(Bypass((3,), 2, hidden=4))
    model = build_settings(source, False, backbone="bypass", backbone_args={"hidden": 5})
    run = adactflow.fit("arrays", data=data, model=model | settings, trainer=TRAINER, verbose=False)
    expected = sample_curves(source)["activation"]
    torch.testing.assert_close(sample_curves(run.module.float())["network.activation"], expected)


def test_compare_takes_reuse_as_a_variant_and_notices_a_changed_source(data):
    def run_comparison():
        variants = {
            "reused": "--model.activation reuse --model.activation_args.source curves.safetensors",
            "plain": "--model.activation null",
        }
        model = {"backbone_args": {"hidden": [5]}}
        options = {"variants": variants, "folds": 1, "jobs": 1, "output": "out", "verbose": False}
        adactflow.compare("arrays", data=data, model=model, trainer=TRAINER, **options)
        return len(list(Path("out").rglob("result.json")))

    for expected_count in (2, 3):
        save_curves(create_source(build_mlp(4)), "curves.safetensors")
        assert run_comparison() == expected_count


def test_user_module_resumes_after_its_source_is_deleted():
    source, trainer = Segmenter(), build_trainer(ConvertActivations("adact", {"shared": True}))
    trainer.fit(source, DiscData())
    trainer.save_checkpoint("origin.ckpt")

    def fit_module(epoch_count, **options):
        trainer = {"max_epochs": epoch_count}
        config = build_config(init_args={"width": 6}, trainer=trainer, **settings)
        return adactflow.fit(config, verbose=False, **options)

    settings = build_settings("origin.ckpt")
    unbroken, first = fit_module(2), fit_module(1)
    assert torch.equal(first.module.network[4].start, source.network[4].heights)
    Path("origin.ckpt").unlink()
    checkpoint = first.folder / "checkpoints" / "last.ckpt"
    assert b"origin.ckpt" not in checkpoint.read_bytes()
    resumed = fit_module(2, ckpt_path=checkpoint)
    assert_equal_weights(read_last_weights(resumed), read_last_weights(unbroken))


def test_own_trainer_resumes_after_its_source_has_changed():
    def fit_module(module, epoch_count, **options):
        arguments = {"source": "curves.safetensors", "trainable": False}
        callbacks = ConvertActivations("reuse", arguments), ModelCheckpoint(".", "last")
        trainer = build_trainer(*callbacks, max_epochs=epoch_count, enable_checkpointing=True)
        trainer.fit(module, DiscData(), **options)
        return module

    source = create_source(build_mlp(4, 4))
    save_curves(source, "curves.safetensors")
    module = fit_module(Segmenter(), 1)
    save_curves(create_source(build_mlp(4), hinges=3), "curves.safetensors")
    assert_has_curves(fit_module(Segmenter(), 2, ckpt_path="last.ckpt"), source, [0, 1])
    assert_has_curves(fit_module(module, 1), source, [0, 1])
    assert_has_curves(adactflow.load_from_checkpoint(Segmenter, "last.ckpt"), source, [0, 1])


def test_checkpoint_without_conversion_raises_usage_error():
    torch.save({"state_dict": build_mlp(4).state_dict()}, "plain.ckpt")
    with pytest.raises(UsageError, match=r"plain\.ckpt records no conversion; load it"):
        convert(build_mlp(4), "reuse", INPUT, source="plain.ckpt")
