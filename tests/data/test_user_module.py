"""`UserDataModule` on one rank. tests/cluster covers several ranks."""

import copy

import pytest
import torch
from lightning.pytorch import Callback, LightningDataModule
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import adactflow
from adactflow import Classifier, UsageError, checkpoints
from adactflow.backbones.committee import Committee
from adactflow.data import user_module
from adactflow.data.batches import unpack_batch
from adactflow.data.module import DataRequirements
from adactflow.data.user_module import UserDataModule
from adactflow.optim.config import compute_one_cycle_factor
from tests.commands import get_checkpoint_path
from tests.data.streamed_modules import (
    ROW_COUNT,
    Common,
    Endless,
    GeneratorLoader,
    OverstatedLength,
    Padded,
    RowRecorder,
    RowStream,
    X,
    Y,
)
from tests.data.user_modules import Rings, RingsWithHooks
from tests.tasks.training import create_trainer, run_fit

BATCHES_PER_EPOCH = 8
SMALL_COMMITTEE = {"backbone": "committee", "backbone_args": {"members": 2, "hidden": 4}}

pytestmark = pytest.mark.filterwarnings("ignore")


class ScheduleRecorder(Callback):
    def __init__(self):
        self.learning_rates = []
        self.validation_count = 0

    def on_before_optimizer_step(self, trainer, task, optimizer):
        self.learning_rates.append(optimizer.param_groups[0]["lr"])

    def on_validation_end(self, trainer, task):
        self.validation_count += 1


class SecondEpochInterrupter(Callback):
    def on_train_batch_end(self, trainer, *_):
        if trainer.current_epoch == 1:
            raise KeyboardInterrupt


def train_classifier(module, network=None, optimizer="adam", **trainer_args):
    """Wrap `module` as `fit` does, and train a small network on it under a plain Trainer."""
    trainer = create_trainer(num_sanity_val_steps=0, **trainer_args)
    data = UserDataModule(module, DataRequirements(), trainer)
    network = network or nn.Linear(3, 3)
    task = Classifier(network, optimizer, schedule="one_cycle", description=data.description)
    trainer.fit(task, data)
    return task


@pytest.mark.parametrize(
    "model", [{"optimizer_args": {"lr": 0.03}}, {"optimizer": "adact", "backbone": "auto"}], ids=str
)
def test_fit_and_evaluate_give_same_scores(tmp_path, model):
    run = run_fit(tmp_path, trainer={"max_epochs": 3}, data=Rings(held_out=50), model=model)
    assert run.metrics["val_accuracy"] > 0.9
    arguments = {"data": Rings(held_out=50), "verbose": False}
    assert adactflow.evaluate(run.checkpoint, split="val", **arguments) == run.metrics
    with pytest.raises(UsageError, match="no test rows"):
        adactflow.evaluate(run.checkpoint, **arguments)


@pytest.mark.parametrize(
    "model",
    [{"calibration": "quantile"}, {"optimizer": "cg", "backbone": "auto"}, SMALL_COMMITTEE],
    ids=str,
)
def test_whole_run_sees_batches_after_transfer_hooks(tmp_path, model):
    plain, hooked = (
        run_fit(tmp_path, trainer={"max_epochs": 1}, data=data, model=model)
        for data in (Rings(), RingsWithHooks())
    )
    torch.testing.assert_close(hooked.module.state_dict(), plain.module.state_dict())
    assert hooked.metrics == plain.metrics


@pytest.mark.parametrize(
    ("module_class", "trainer_args", "step_count"),
    [
        (Common, {}, 2 * BATCHES_PER_EPOCH),
        (GeneratorLoader, {"accumulate_grad_batches": 3}, 6),
        (OverstatedLength, {"max_steps": 1000}, 2 * BATCHES_PER_EPOCH),
        (Common, {"limit_train_batches": 1000}, 2 * BATCHES_PER_EPOCH),
        (Endless, {"limit_train_batches": 5}, 10),
    ],
)
def test_stream_schedule_spans_run_and_each_epoch_validates(module_class, trainer_args, step_count):
    module, recorder = module_class(), ScheduleRecorder()
    module.num_classes = 3
    train_classifier(module, max_epochs=2, callbacks=recorder, **trainer_args)
    expected = [1e-3 * compute_one_cycle_factor(step / step_count) for step in range(step_count)]
    assert recorder.learning_rates == pytest.approx(expected)
    assert recorder.validation_count == 2


def test_stream_yields_every_row_in_new_order_each_epoch(tmp_path):
    recorder = RowRecorder()
    trainer = {"max_epochs": 2, "limit_train_batches": 1000, "callbacks": recorder}
    run = run_fit(tmp_path, trainer=trainer, data=Common(), model={"activation": None})
    assert sorted(recorder.epochs[0]) == sorted(recorder.epochs[1]) == list(range(ROW_COUNT))
    assert recorder.epochs[0] != recorder.epochs[1]
    is_correct = run.predict(X.numpy())["prediction"] == Y.numpy()
    assert run.metrics["test_accuracy"] == pytest.approx(is_correct.mean())


def test_fitting_input_transforms_consumes_no_rows_of_persistent_workers():
    class PersistentWorkers(Common):
        def train_dataloader(self):
            options = {"persistent_workers": True, "multiprocessing_context": "fork"}
            return DataLoader(RowStream(self.get_indices), 12, num_workers=1, **options)

    recorder, network = RowRecorder(), Committee([3], 3, members=2, hidden=4)
    train_classifier(PersistentWorkers(), network, max_epochs=1, callbacks=recorder)
    assert recorder.epochs[0] == list(range(ROW_COUNT))


def test_endless_stream_stops_at_max_steps(monkeypatch):
    monkeypatch.setattr(user_module, "MAX_CLASS_SEARCH_BATCHES", 10)
    recorder = ScheduleRecorder()
    task = train_classifier(Endless(), max_steps=7, callbacks=recorder)
    assert len(recorder.learning_rates) == 7
    assert task.description.classes == [0, 1, 2]


def test_class_beyond_searched_batches_raises_usage_error(monkeypatch):
    monkeypatch.setattr(user_module, "SAMPLE_BATCH_COUNT", 1)
    monkeypatch.setattr(user_module, "MAX_CLASS_SEARCH_BATCHES", 1)
    monkeypatch.setattr(Common, "train_dataloader", Common.val_dataloader)
    with pytest.raises(UsageError, match=r"class index 2, .* num_classes"):
        train_classifier(Common(), max_steps=20)


@pytest.mark.parametrize(
    ("module_class", "trainer", "model"),
    [
        (Padded, {}, {"activation": None}),
        (Endless, {"limit_train_batches": 5, "max_steps": 15}, {"activation": None}),
        (Common, {}, {**SMALL_COMMITTEE, "calibration": "quantile"}),
    ],
)
def test_resumed_run_matches_uninterrupted_run(tmp_path, monkeypatch, module_class, trainer, model):
    def fit_module(callbacks, **arguments):
        settings = {"max_epochs": 3, "callbacks": callbacks, **trainer}
        return run_fit(tmp_path, trainer=settings, data=module_class(), model=model, **arguments)

    monkeypatch.setattr(user_module, "MAX_CLASS_SEARCH_BATCHES", 10)
    with pytest.raises(KeyboardInterrupt):
        fit_module([SecondEpochInterrupter()])
    (path,) = tmp_path.rglob("last.ckpt")
    runs = fit_module([], ckpt_path=path), fit_module([])
    assert runs[0].metrics == runs[1].metrics
    last_paths = [get_checkpoint_path(run, "last") for run in runs]
    for paths in ([run.checkpoint for run in runs], last_paths):
        states = (checkpoints.read_checkpoint(path).state_dict for path in paths)
        torch.testing.assert_close(*states, rtol=0, atol=0)


def test_full_batch_optimizer_takes_whole_stream():
    network = nn.Linear(3, 3).double()
    streamed = train_classifier(Common(), copy.deepcopy(network), "lm", max_epochs=1)
    indexed = train_classifier(Padded(), network, "lm", max_epochs=1)
    torch.testing.assert_close(streamed(X), indexed(X))


def test_single_use_stream_raises_usage_error(monkeypatch):
    batches = iter(Common().train_dataloader())
    monkeypatch.setattr(Common, "train_dataloader", lambda _: batches)
    with pytest.raises(UsageError, match="train loader of Common"):
        train_classifier(Common())


def test_batch_without_targets_raises_usage_error(monkeypatch):
    monkeypatch.setattr(Common, "train_dataloader", lambda _: DataLoader([{"x": X[0]}] * 4, 2))
    with pytest.raises(UsageError, match="Each batch of Common has the keys x"):
        train_classifier(Common())


def test_dict_batches_train_and_predict_under_plain_trainer():
    network = nn.Linear(3, 3).double()
    with pytest.raises(UsageError, match="max_steps"):
        create_trainer(1).fit(Classifier(network, schedule="cosine"), Common())
    task, trainer = Classifier(network), create_trainer(1)
    trainer.fit(task, Common())
    assert trainer.global_step == BATCHES_PER_EPOCH
    predictions = trainer.predict(task, DataLoader([{"x": row} for row in X], 50))
    torch.testing.assert_close(torch.cat(predictions), network(X).softmax(1))


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ({"x": X, "label": Y, "target": Y}, "keys x, label, target"),
        ({"sound": X, "y": Y}, "keys sound, y"),
        ((X, Y, Y), "two tensors"),
    ],
)
def test_unpack_batch_rejects_ambiguous_batch(batch, message):
    with pytest.raises(UsageError, match=message):
        unpack_batch(batch)


def test_list_of_validation_loaders_raises_usage_error(tmp_path):
    class TwoLoaders(LightningDataModule):
        def train_dataloader(self):
            return DataLoader(TensorDataset(torch.randn(8, 2), torch.randn(8)), 4)

        def val_dataloader(self):
            return [self.train_dataloader()] * 2

    with pytest.raises(UsageError, match="val_dataloader returns a list of loaders"):
        adactflow.fit(data=TwoLoaders(), trainer={"default_root_dir": tmp_path}, verbose=False)
