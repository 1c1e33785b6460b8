"""`Classifier` and `Regressor` under a user's Trainer."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from torch import nn

import adactflow
from adactflow import Classifier, Regressor, UsageError
from adactflow.backbones.committee import Committee
from adactflow.backbones.mlp import mlp
from adactflow.data import Table
from adactflow.optim import CG
from tests.helpers import has_state_dict
from tests.optim.problems import (
    FULL_BATCH_OPTIMIZERS,
    build_model_and_optimizer,
    make_dataset,
    train_model,
)
from tests.tasks.training import create_loader, create_trainer, run_fit

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize("task_class", [Regressor, Classifier])
@pytest.mark.parametrize("name", [*FULL_BATCH_OPTIMIZERS, "olf", "deep molf"])
def test_second_order_fit_matches_plain_loop(name, task_class):
    x, y = make_dataset(is_classification=task_class is Classifier)
    network, _ = build_model_and_optimizer(name)
    train_loader = create_loader(x, y, batch_size=32 if name in FULL_BATCH_OPTIMIZERS else len(x))
    trainer = create_trainer(3, num_sanity_val_steps=0)
    task = task_class(network, name.removeprefix("deep "))
    trainer.fit(task, train_loader, create_loader(x, y, batch_size=len(x)))
    expected_state, _ = train_model(name, x, y, steps=trainer.current_epoch)
    torch.testing.assert_close(network.state_dict(), expected_state)
    assert trainer.global_step == trainer.current_epoch


@pytest.mark.parametrize("has_length", [True, False])
def test_full_batch_respects_limit_train_batches(has_length):
    x, y = make_dataset()
    network, _ = build_model_and_optimizer("cg")
    loader = create_loader(x, y) if has_length else iter(list(create_loader(x, y)))
    create_trainer(1, limit_train_batches=2).fit(Regressor(network, CG), loader)
    expected_state, _ = train_model("cg", x[:64], y[:64], steps=1)
    torch.testing.assert_close(network.state_dict(), expected_state)


def test_adam_with_integer_inputs_matches_pytorch_loop():
    x, y = torch.randint(9, (64, 2)), torch.randint(3, (64, 1), dtype=torch.int32)
    network = nn.Sequential(nn.Embedding(9, 4), nn.Flatten(), adactflow.AdAct(8), nn.Linear(8, 3))
    reference = copy.deepcopy(network)
    create_trainer(1).fit(Classifier(network, curve_lr=0.1), create_loader(x, y))
    optimizer = torch.optim.Adam(adactflow.parameter_groups(reference, curve_lr=0.1))
    for inputs, targets in create_loader(x, y):
        optimizer.zero_grad()
        F.cross_entropy(reference(inputs), targets[:, 0].long()).backward()
        optimizer.step()
    assert has_state_dict(network, reference.state_dict())


@pytest.mark.parametrize("optimizer", ["adam", "olf", "lm"])
def test_lightning_checkpoint_loads_and_resumes(tmp_path, optimizer):
    def build_network():
        torch.manual_seed(0)
        return adactflow.convert(mlp([3], 2, 6), "adact", torch.ones(2, 3))

    x, y = make_dataset(is_classification=True)
    loader = create_loader(x, y, batch_size=64)
    saver = ModelCheckpoint(tmp_path, monitor="val_loss", save_last=True)
    task = Classifier(build_network(), optimizer)
    create_trainer(2, callbacks=saver, enable_checkpointing=True).fit(task, loader, loader)

    loaded = Classifier.load_from_checkpoint(saver.best_model_path, network=build_network())
    assert (loaded.hparams["optimizer"], loaded.temperature) == (optimizer, task.temperature)
    (metrics,) = create_trainer().test(loaded, loader, verbose=False)
    probabilities = torch.cat(create_trainer().predict(loaded, loader))
    for expected_loss in (saver.best_model_score, F.nll_loss(probabilities.log(), y)):
        assert metrics["test_loss"] == pytest.approx(expected_loss.item(), rel=1e-5)
    with pytest.raises(UsageError, match="network="):
        Classifier.load_from_checkpoint(saver.best_model_path)

    resumed = Classifier(build_network(), optimizer)
    create_trainer().fit(resumed, loader, loader, ckpt_path=saver.last_model_path)
    uninterrupted = Classifier(build_network(), optimizer)
    create_trainer().fit(uninterrupted, loader, loader)
    assert has_state_dict(resumed, uninterrupted.state_dict())

    early_stopping = EarlyStopping("train_loss", min_delta=10, patience=1)
    create_trainer(callbacks=early_stopping).fit(copy.deepcopy(task), loader)
    assert early_stopping.stopped_epoch == 1


@pytest.mark.parametrize("optimizer", ["adam", "olf", "lm"])
@pytest.mark.parametrize("is_output_squeezed", [False, True])
def test_single_target_is_not_broadcast_against_other_shape(optimizer, is_output_squeezed):
    x = torch.randn(64, 1)
    targets = 3 * x if is_output_squeezed else 3 * x.flatten()
    network = nn.Sequential(nn.Linear(1, 1), nn.Flatten(0) if is_output_squeezed else nn.Identity())
    task = Regressor(network, optimizer, {} if optimizer == "lm" else {"lr": 0.3})
    loader = create_loader(x, targets, batch_size=8, shuffle=True)
    trainer = create_trainer(12)
    trainer.fit(task, loader)
    assert trainer.validate(task, loader, verbose=False)[0]["val_rmse"] < 0.1


@pytest.mark.parametrize(
    ("task_class", "output_count", "task_args", "trainer_args", "message"),
    [
        (Classifier, 1, {}, {}, "a logit for each class"),
        (Regressor, 2, {}, {}, "does not match the targets' shape"),
        (Classifier, 2, {"optimizer": "olff"}, {}, "did you mean olf"),
        (Classifier, 2, {"optimizer": "cg"}, {"precision": "bf16-mixed"}, "precision"),
        (Classifier, 2, {"penalties": {"smoothness": 1}}, {}, "Unknown penalty"),
    ],
)
def test_invalid_setup_raises_usage_error(
    task_class, output_count, task_args, trainer_args, message
):
    trainer, network = create_trainer(**trainer_args), nn.Linear(3, output_count)
    with pytest.raises(UsageError, match=message):
        trainer.fit(
            task_class(network, **task_args), create_loader(*make_dataset(is_classification=True))
        )


def test_table_trains_with_description_under_plain_trainer(table, tmp_path):
    data = Table(table, "price")
    network = Committee(data.description.input_shape, 1)
    task = Regressor(network, "anneal", description=data.description)
    trainer = create_trainer(2, enable_checkpointing=True, default_root_dir=tmp_path)
    trainer.fit(task, data)
    (metrics,) = trainer.test(task, data, verbose=False)
    assert metrics["test_rmse"] < 0.3 * data.description.target_std[0]
    path = trainer.checkpoint_callback.best_model_path
    loaded = Regressor.load_from_checkpoint(path, network=copy.deepcopy(network))
    assert create_trainer().test(loaded, data, verbose=False) == [metrics]


def test_load_from_checkpoint_rebuilds_network_of_fit(tmp_path):
    run = run_fit(tmp_path, "digits", model={"activation": "relu"}, trainer={"max_steps": 2})
    assert has_state_dict(Classifier.load_from_checkpoint(run.checkpoint), run.module.state_dict())
    with pytest.raises(UsageError, match="holds a Classifier"):
        Regressor.load_from_checkpoint(run.checkpoint)


@pytest.mark.parametrize("optimizer", ["adam", "olf", "cg"])
def test_input_transforms_are_fitted_only_in_first_fit(optimizer):
    x = torch.randn(200, 2).exp() @ torch.tensor([[1.0, 1], [0, 1]])
    network = Committee([2], 1, members=2, hidden=4)
    expected = copy.deepcopy(network)
    expected.adapt(x)
    for scale in (1, 5):
        loader = create_loader(scale * x, x[:, 0], shuffle=True)
        create_trainer(1).fit(Regressor(network, optimizer), loader)
        torch.testing.assert_close(dict(network.named_buffers()), dict(expected.named_buffers()))


def test_task_pickle_does_not_name_optimizer_plugin():
    task = Regressor(nn.Linear(3, 2), "cg")
    assert task.optimizer_config.factory is CG
    content = pickle.dumps(task)
    assert CG.__module__.encode() not in content
    assert pickle.loads(content).optimizer_config.factory is CG
