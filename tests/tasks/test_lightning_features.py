"""The tasks with several loaders, the learning rate finder, pruning and `load_from_checkpoint`."""

import copy

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import LearningRateFinder, ModelPruning
from lightning.pytorch.tuner import Tuner
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

import adactflow
from adactflow import Classifier, Regressor, UsageError
from tests.helpers import has_state_dict
from tests.tasks.training import create_loader, create_trainer, run_fit

INPUTS = torch.randn(64, 4, generator=torch.Generator().manual_seed(0))


class Stream(IterableDataset):
    def __iter__(self):
        return zip(INPUTS, INPUTS[:, 1] + 3, strict=True)


def build_network(output_count=1):
    network = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, output_count))
    return adactflow.convert(network, "adact", INPUTS)


@pytest.mark.parametrize("split", ["val", "test"])
def test_each_of_several_loaders_is_scored_as_it_is_alone(split):
    module = Regressor(nn.Linear(4, 1))
    loaders = [create_loader(INPUTS[:40], INPUTS[:40, 0]), DataLoader(Stream(), 24)]
    loaders.append(create_loader(INPUTS, -5 * INPUTS[:, 2]))
    evaluate = getattr(create_trainer(), "validate" if split == "val" else "test")
    expected = {
        f"{name}/dataloader_idx_{index}": value
        for index, loader in enumerate(loaders)
        for name, value in evaluate(module, loader, verbose=False)[0].items()
    }
    results = evaluate(module, loaders, verbose=False)
    assert {name: value for result in results for name, value in result.items()} == expected
    assert results[0] == {name: expected[name] for name in expected if name.endswith("_0")}


def test_first_validation_loader_selects_and_each_loader_is_predicted():
    module = Regressor(nn.Linear(4, 1))
    loaders = [create_loader(INPUTS, INPUTS[:, 0]), create_loader(INPUTS[:5], INPUTS[:5, 0] + 9)]
    trainer = create_trainer(2)
    trainer.fit(module, loaders[0], loaders)
    first_loss = trainer.callback_metrics["val_loss/dataloader_idx_0"].item()
    assert module.selection_score == pytest.approx(first_loss)
    first, second = map(torch.cat, trainer.predict(module, loaders))
    torch.testing.assert_close(first, module.network(INPUTS))
    torch.testing.assert_close(second, first[:5])


@pytest.mark.parametrize("is_callback", [False, True])
def test_learning_rate_finder_sets_the_rate_of_groups_without_their_own(is_callback, tmp_path):
    module = Classifier(build_network(2), curve_lr=0.123)
    loader = create_loader(INPUTS, (INPUTS[:, 0] > 0).long(), batch_size=8)
    callbacks = [LearningRateFinder(num_training_steps=20)] if is_callback else []
    trainer = create_trainer(1, default_root_dir=tmp_path, callbacks=callbacks)
    finder = None if is_callback else Tuner(trainer).lr_find(module, loader, num_training=20)
    trainer.fit(module, loader)
    expected = (finder or callbacks[0].optimal_lr).suggestion()
    assert [group["lr"] for group in trainer.optimizers[0].param_groups] == [expected, 0.123]
    assert module.hparams.optimizer_args == {"lr": expected}
    assert trainer.global_step == len(loader)  # The search took more steps than `max_epochs` has.


def test_learning_rate_finder_may_diverge_and_restores_the_weights(tmp_path):
    module = Regressor(build_network(), "sgd")
    expected = copy.deepcopy(module.state_dict())
    loader = create_loader(INPUTS, INPUTS[:, 0], batch_size=8)
    tuner = Tuner(create_trainer(default_root_dir=tmp_path))
    options = {"max_lr": 1e12, "num_training": 30, "early_stop_threshold": None}
    assert not np.isfinite(tuner.lr_find(module, loader, loader, **options).results["loss"][-1])
    assert has_state_dict(module, expected)


@pytest.mark.parametrize("callback", [LearningRateFinder(), ModelPruning("l1_unstructured")])
def test_second_order_optimizer_rejects_the_callback(callback):
    trainer = create_trainer(callbacks=[callback])
    with pytest.raises(UsageError, match="cannot work with"):
        trainer.fit(Regressor(nn.Linear(4, 1), "lm"), create_loader(INPUTS, INPUTS[:, 0]))


@pytest.mark.parametrize("is_permanent", [True, False])
def test_pruned_convolutional_checkpoint_is_sparse_and_predicts(is_permanent, tmp_path):
    images = np.random.default_rng(0).normal(size=(40, 3, 6, 6)).astype(np.float32)
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(64, 2)
    network = nn.Sequential(*layers)
    pruning = ModelPruning(
        "l1_unstructured", use_global_unstructured=False, make_pruning_permanent=is_permanent
    )
    data = {"path": {"x": images, "y": images[:, 0, 0, 0] > 0}, "val_fraction": 0}
    trainer = {"max_epochs": 2, "callbacks": [pruning]}
    run = run_fit(tmp_path, "arrays", trainer, data=data, model={"backbone": network})
    predictor = adactflow.load(run.checkpoint, network)
    assert (predictor.module.trained.network[0].weight == 0).float().mean() == 0.75
    expected = run.predict(images)["probability_True"]
    np.testing.assert_array_equal(predictor.predict(images)["probability_True"], expected)


def test_load_from_checkpoint_applies_map_location_and_overrides(tmp_path):
    data = {"path": {"x": INPUTS.numpy(), "y": INPUTS[:, :3].numpy() > 0}}
    run = run_fit(tmp_path, "arrays", {"max_epochs": 1}, data=data, model={"activation": "relu"})

    class Subclass(Classifier):
        pass

    loaded = Subclass.load_from_checkpoint(run.checkpoint, optimizer="sgd", label_smoothing=0.1)
    assert type(loaded) is Subclass
    assert has_state_dict(loaded, run.module.state_dict())
    assert (loaded.optimizer_config.optimizer, loaded.loss_config.label_smoothing) == ("sgd", 0.1)
    for map_location in ("meta", {"cpu": "meta"}):
        assert Classifier.load_from_checkpoint(run.checkpoint, map_location).temperature.is_meta
    with pytest.raises(UsageError, match="did you mean curve_lr"):
        Classifier.load_from_checkpoint(run.checkpoint, curves_lr=0.1)

    other = {
        "network": nn.Sequential(
            nn.Identity(), nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 3))
        )
    }
    with pytest.raises(UsageError, match="do not fit"):
        Classifier.load_from_checkpoint(run.checkpoint, **other)
    partial = Classifier.load_from_checkpoint(run.checkpoint, strict=False, **other)
    assert partial.scale_inputs.mean.equal(run.module.scale_inputs.mean)
