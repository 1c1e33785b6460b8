"""The Classifier's losses and metrics, against PyTorch's and scikit-learn's."""

import copy
import csv
import functools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn import metrics
from sklearn.utils.class_weight import compute_class_weight
from torch import nn

import adactflow
from adactflow import Classifier, UsageError
from adactflow.optim.classification_losses import BinaryCrossEntropy, WeightedCrossEntropy
from tests.tasks.training import create_loader, create_trainer, run_fit

WEIGHTS = torch.tensor([0.5, 3.0, 1.25], dtype=torch.float64)
SGD = {"optimizer": "sgd", "optimizer_args": {"lr": 0.5}}


def create_rows(kind, row_count=96):
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(row_count, 4, generator=generator)
    logits = 2 * inputs[:, :3] + torch.randn(row_count, 3, generator=generator)
    logits += torch.tensor([1.5, 0, -1.5])
    targets = {
        "indices": logits.argmax(1),
        "probabilities": logits.softmax(1),
        "labels": logits > 0,
    }
    return inputs, targets[kind]


def compute_torch_loss(kind, logits, targets, smoothing=0.2):
    weights = WEIGHTS.to(logits)
    if kind != "labels":
        return F.cross_entropy(logits, targets, weights, label_smoothing=smoothing)
    smoothed = targets.to(logits) * (1 - smoothing) + smoothing / 2
    return F.binary_cross_entropy_with_logits(logits, smoothed, pos_weight=weights)


@pytest.mark.parametrize("kind", ["indices", "probabilities", "labels"])
def test_weighted_smoothed_training_equals_a_plain_pytorch_loop(kind):
    inputs, targets = create_rows(kind)
    loader = create_loader(inputs, targets, batch_size=40)
    expected = nn.Linear(4, 3)
    settings = {"class_weight": WEIGHTS, "label_smoothing": 0.2, "multilabel": kind == "labels"}
    module = Classifier(copy.deepcopy(expected), **SGD, **settings)
    trainer = create_trainer(1)
    trainer.fit(module, loader, loader)
    optimizer = torch.optim.SGD(expected.parameters(), 0.5)
    for batch_inputs, batch_targets in loader:
        optimizer.zero_grad()
        compute_torch_loss(kind, expected(batch_inputs), batch_targets).backward()
        optimizer.step()
    torch.testing.assert_close(module.network.weight, expected.weight)
    expected_loss = compute_torch_loss(kind, expected(inputs), targets)
    torch.testing.assert_close(trainer.callback_metrics["val_loss"], expected_loss)


@pytest.mark.parametrize("kind", ["indices", "labels"])
def test_row_loss_and_its_derivatives_equal_those_of_pytorch(kind):
    _, targets = create_rows(kind, row_count=5)
    logits, tangents = torch.randn(2, 5, 3, dtype=torch.float64)
    loss = (BinaryCrossEntropy if kind == "labels" else WeightedCrossEntropy)(WEIGHTS, 0.2)
    denominator = len(targets) if kind == "labels" else WEIGHTS[targets].sum()

    def compute_total(outputs):
        return compute_torch_loss(kind, outputs, targets) * denominator

    totals = loss(torch.stack([logits, tangents]), targets).sum(1)
    torch.testing.assert_close(
        totals, torch.stack([compute_total(logits), compute_total(tangents)])
    )
    gradient = torch.func.grad(compute_total)(logits)
    torch.testing.assert_close(loss.compute_gradient(logits, targets), gradient)
    _, product = torch.autograd.functional.hvp(compute_total, logits, tangents)
    curvature = loss.apply_hessian_root(logits, tangents, targets).square().sum()
    torch.testing.assert_close(curvature, (product * tangents).sum())


@pytest.mark.parametrize("kind", ["indices", "labels"])
def test_constant_predictor_minimizes_the_weighted_smoothed_loss(kind):
    inputs, targets = create_rows(kind)
    arrays = {"x": inputs.numpy(), "y": targets.numpy()}
    data = adactflow.data.Arrays(arrays, val_fraction=0, test_fraction=0)
    settings = {"class_weight": WEIGHTS, "label_smoothing": 0.2, "description": data.description}
    constant = Classifier(nn.Linear(4, 3), **settings).compute_constant_outputs(inputs[:, :3])
    gradient = torch.func.grad(functools.partial(compute_torch_loss, kind))(constant, targets)
    assert gradient.sum(0).abs().max() < 1e-6


@pytest.mark.parametrize("optimizer", ["sgd", "olf"])
def test_balanced_weights_are_counted_in_the_training_loader_and_saved(optimizer, tmp_path):
    inputs, targets = create_rows("indices")
    loader = create_loader(inputs, targets)
    weights = compute_class_weight("balanced", classes=np.arange(3), y=targets.numpy())
    network = nn.Linear(4, 3)
    balanced, expected = (
        Classifier(copy.deepcopy(network), optimizer, {"lr": 0.1}, class_weight=class_weight)
        for class_weight in ("balanced", weights)
    )
    with pytest.raises(UsageError, match="known only after training"):
        create_trainer().validate(balanced, loader)
    for module in (expected, balanced):
        trainer = create_trainer(1)
        trainer.fit(module, loader, loader)
    torch.testing.assert_close(balanced.network.weight, expected.network.weight)
    trainer.save_checkpoint(tmp_path / "model.ckpt")
    loaded = Classifier.load_from_checkpoint(tmp_path / "model.ckpt", network=network)
    assert loaded.hparams.class_weight == pytest.approx(weights)


def test_batch_with_only_zero_weights_has_no_effect():
    module = Classifier(nn.Linear(4, 2), class_weight=[0, 1])
    expected = module.network.weight.clone()
    create_trainer(1).fit(module, create_loader(torch.randn(8, 4), torch.zeros(8)))
    assert module.network.weight.equal(expected)


@pytest.mark.parametrize("class_count", [2, 3])
def test_single_label_metrics_equal_those_of_scikit_learn(class_count):
    logits = torch.randn(200, class_count)
    targets = (logits + torch.randn_like(logits) + 2 * torch.arange(class_count)).argmax(1)
    (scores,) = create_trainer().test(
        Classifier(nn.Identity()), create_loader(logits, targets), verbose=False
    )
    ranked_classes = slice(1 if class_count == 2 else None)  # Class 0 is the rarest.
    ranked = F.one_hot(targets)[:, ranked_classes], logits.softmax(1)[:, ranked_classes]
    expected = {
        "test_balanced_accuracy": metrics.balanced_accuracy_score(targets, logits.argmax(1)),
        "test_auc": metrics.roc_auc_score(*ranked),
        "test_average_precision": metrics.average_precision_score(*ranked),
    }
    assert {name: scores[name] for name in expected} == pytest.approx(expected, abs=1e-6)


def test_multilabel_metrics_equal_those_of_scikit_learn():
    inputs, targets = create_rows("labels")
    logits = inputs[:, :3]
    module = Classifier(nn.Identity(), multilabel=True)
    (scores,) = create_trainer().test(module, create_loader(logits, targets), verbose=False)
    balanced_accuracies = list(map(metrics.balanced_accuracy_score, targets.T, logits.T > 0))
    expected = {
        "test_loss": F.binary_cross_entropy_with_logits(logits, targets.float()).item(),
        "test_accuracy": 1 - metrics.hamming_loss(targets, logits > 0),
        "test_exact_match": metrics.accuracy_score(targets, logits > 0),
        "test_balanced_accuracy": np.mean(balanced_accuracies),
        "test_macro_f1": metrics.f1_score(targets, logits > 0, average="macro"),
        "test_micro_f1": metrics.f1_score(targets, logits > 0, average="micro"),
        "test_auc": metrics.roc_auc_score(targets, logits),
        "test_average_precision": metrics.average_precision_score(targets, logits),
    }
    assert scores == pytest.approx(expected, abs=1e-6)
    predictions = create_trainer().predict(module, create_loader(logits))
    torch.testing.assert_close(torch.cat(predictions), logits.sigmoid())


def test_class_weights_in_the_table_config_recall_a_rare_class(tmp_path):
    generator = np.random.default_rng(0)
    size = generator.normal(size=1500)
    labels = np.where(generator.random(1500) < 1 / (1 + np.exp(4 - 1.5 * size)), "fraud", "ok")
    data = {"path": {"size": size, "label": labels}, "target": "label", "test_fraction": 0.5}
    model = {"backbone_args": {"members": 2, "hidden": 8}}
    plain, balanced, by_label = (
        run_fit(tmp_path, "table", {"max_epochs": 1}, data=data, model=model | {"class_weight": w})
        for w in (None, "balanced", {"fraud": 20})
    )
    assert plain.metrics["test_balanced_accuracy"] < 0.6
    assert balanced.metrics["test_balanced_accuracy"] > 0.7
    assert by_label.metrics["test_balanced_accuracy"] > 0.7
    assert plain.constant_metrics["test_auc"] == 0.5
    rare_fraction = 1 - plain.constant_metrics["test_accuracy"]
    assert plain.constant_metrics["test_average_precision"] == pytest.approx(rare_fraction)
    assert adactflow.evaluate(by_label.checkpoint, data=data, verbose=False) == pytest.approx(
        {name: value for name, value in by_label.metrics.items() if name.startswith("test_")}
    )


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        ("labels", {}, "multilabel=True"),
        ("indices", {"multilabel": True}, "must be 0 or 1"),
        ("indices", {"class_weight": [1, 2]}, "2 weights, but the network has 3"),
        ("indices", {"class_weight": [1, -2, 1]}, "not negative"),
        ("indices", {"class_weight": 2}, "class_weight must have"),
        ("indices", {"class_weight": "balance"}, "did you mean balanced"),
        ("indices", {"class_weight": {0: 2}}, "needs a description"),
        ("indices", {"label_smoothing": 1}, "below 1"),
        ("probabilities", {"optimizer": "olf"}, "olf needs class indices"),
    ],
)
def test_invalid_loss_setting_raises_usage_error(kind, settings, message):
    loader = create_loader(*create_rows(kind))
    with pytest.raises(UsageError, match=message):
        create_trainer(1).fit(Classifier(nn.Linear(4, 3), **settings), loader)


@pytest.mark.parametrize("mode", [None, "min"])
def test_monitor_selects_the_best_checkpoint(mode, tmp_path):
    inputs, targets = create_rows("indices")
    data = {"path": {"x": inputs.numpy(), "y": targets.numpy()}, "val_fraction": 0.4}
    model = {"activation": "relu", "monitor": "val_auc", "mode": mode}
    run = run_fit(tmp_path, "arrays", {"max_epochs": 4}, data=data, model=model)
    rows = csv.DictReader((run.folder / "metrics.csv").read_text().splitlines())
    aucs = [float(row["val_auc"]) for row in rows if row["val_auc"]]
    assert max(aucs) > min(aucs) + 0.01
    assert run.metrics["val_auc"] == pytest.approx(min(aucs) if mode else max(aucs))


def test_setting_of_another_task_raises_usage_error(tmp_path):
    with pytest.raises(UsageError, match="loss is 'poisson', but does not apply to classification"):
        run_fit(tmp_path, "digits", model={"loss": "poisson", "activation": "relu"})
