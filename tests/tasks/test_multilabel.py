"""Multi-label classification through `fit`, for each type of data."""

import numpy as np
import onnxruntime
import pytest
import torch
from lightning.pytorch import LightningDataModule
from PIL import Image
from sklearn import metrics

import adactflow
from adactflow import UsageError
from adactflow.checkpoints import read_checkpoint
from adactflow.data import Arrays, Table
from adactflow.plotting.summaries import plot_confusion_matrix
from tests.tasks.training import create_loader, run_fit

INPUTS = np.random.default_rng(0).normal(size=(400, 4)).astype(np.float32)
LABELS = INPUTS[:, :3] > [0, 0.8, -0.5]
ADAM = {"activation": "relu", "optimizer_args": {"lr": 0.02}}


class LoaderData(LightningDataModule):
    def __init__(self, targets, batch_size=50, **attributes):
        super().__init__()
        self.loader = create_loader(torch.tensor(INPUTS), targets, batch_size=batch_size)
        vars(self).update(attributes)

    def train_dataloader(self):
        return self.loader

    val_dataloader = test_dataloader = train_dataloader


def test_table_with_label_columns_is_trained_and_scored(tmp_path):
    columns = {"a": INPUTS[:, 0], "b": INPUTS[:, 1], "c": INPUTS[:, 2], "red": LABELS[:, 0] * 1}
    columns |= {"big": LABELS[:, 1], "old": np.where(LABELS[:, 2], "Yes", "no")}
    path = tmp_path / "items.csv"
    rows = [columns, *zip(*columns.values(), strict=True)]
    path.write_text("".join(",".join(map(str, row)) + "\n" for row in rows))
    names = ["red", "big", "old"]
    run = run_fit(tmp_path, "table", {"max_epochs": 3}, data={"path": path, "target": names})
    assert run.metrics["test_average_precision"] > 0.95
    assert run.constant_metrics["test_auc"] == 0.5
    scores = adactflow.evaluate(run.checkpoint, data={"path": path}, verbose=False)
    assert scores == pytest.approx({name: run.metrics[name] for name in scores})

    predictions = adactflow.load(run.checkpoint).predict(path)
    assert list(predictions) == [f"{k}_{n}" for k in ("prediction", "probability") for n in names]
    predicted_labels = np.stack([predictions[f"prediction_{name}"] for name in names], 1)
    assert metrics.accuracy_score(LABELS, predicted_labels) > 0.9
    assert run.explain().importances.min() > 0


@pytest.mark.parametrize("optimizer", ["adam", "olf", "cg", "scg", "lm"])
def test_optimizer_trains_on_label_arrays(optimizer, tmp_path):
    model = ADAM if optimizer == "adam" else {"activation": "relu", "optimizer": optimizer}
    model = {**model, "backbone": "bypass", "backbone_args": {"hidden": 4}}
    if optimizer == "olf":
        model["optimizer_args"] = {"lr": 0.02}
    data = {"path": {"x": INPUTS, "y": LABELS}, "batch_size": 32}
    run = run_fit(tmp_path, "arrays", {"max_epochs": 6}, data=data, model=model)
    assert run.metrics["test_auc"] > 0.95
    assert run.metrics["test_loss"] < 0.8 * run.constant_metrics["test_loss"]


@pytest.mark.parametrize("optimizer", ["owo", "molf", "adact"])
def test_least_squares_optimizer_rejects_labels(optimizer, tmp_path):
    model = {"optimizer": optimizer, "backbone": "bypass"}
    with pytest.raises(UsageError, match="cannot minimize BinaryCrossEntropy"):
        run_fit(tmp_path, "arrays", data={"path": {"x": INPUTS, "y": LABELS}}, model=model)


def test_image_listing_with_label_columns_is_trained_and_exported(tmp_path, cli):
    lines = ["image,red,green,blue"]
    for index, labels in enumerate(LABELS[:100] * 1):
        Image.new("RGB", (4, 4), tuple(200 * labels)).save(tmp_path / f"{index}.png")
        lines.append(f"{index}.png,{','.join(map(str, labels))}")
    (tmp_path / "list.csv").write_text("\n".join(lines))
    data = {"path": tmp_path / "list.csv", "num_workers": 0, "batch_size": 16}
    model = {**ADAM, "backbone": "mlp"}
    run = run_fit(tmp_path, "images", {"max_epochs": 5}, data=data, model=model)
    assert run.metrics["test_exact_match"] == 1
    cli(f"export --ckpt_path {run.checkpoint} --output {tmp_path / 'model.onnx'}")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    yellow = np.full((1, 4, 4, 3), [200, 200, 0], np.float32).transpose(0, 3, 1, 2)
    (probabilities,) = session.run(None, {session.get_inputs()[0].name: yellow})
    assert (probabilities > 0.5).tolist() == [[True, True, False]]


@pytest.mark.parametrize(
    ("targets", "attributes", "task"),
    [
        (LABELS, {}, "multilabel"),
        (LABELS.astype(np.float32), {}, "multilabel"),
        (LABELS.astype(np.float32), {"task": "regression"}, "regression"),
        (LABELS[:, 0].astype(np.float32), {"task": "multilabel"}, "multilabel"),
        (np.eye(3, dtype=np.int64)[INPUTS[:, :3].argmax(1)], {}, "classification"),
    ],
)
def test_task_of_a_users_data_module(targets, attributes, task, tmp_path):
    data = LoaderData(torch.tensor(targets), **attributes)
    run = run_fit(tmp_path, None, {"max_epochs": 3}, data=data, model=ADAM)
    assert run.module.description.task == task
    assert run.metrics["test_loss"] < 0.6 * run.constant_metrics["test_loss"]


def test_balanced_weights_count_every_row_of_a_users_data_module(tmp_path):
    data = LoaderData((torch.arange(400) >= 320).long(), batch_size=8, num_classes=2)
    model = {**ADAM, "class_weight": "balanced"}
    run = run_fit(tmp_path, None, {"max_steps": 1}, data=data, model=model)
    assert run.module.label_format.class_weights.tolist() == pytest.approx([0.625, 2.5])


def test_task_setting_overrides_the_inference():
    arrays = {"x": INPUTS, "y": LABELS}
    one_hot = {"x": INPUTS, "y": np.eye(2)[LABELS[:, 0] * 1]}
    table = {"x": INPUTS[:, 0], "a": LABELS[:, 0] * 1, "b": LABELS[:, 1] * 2}
    assert Arrays(arrays, task="regression").description.task == "regression"
    assert Arrays(arrays, task="classification").description.task == "multilabel"
    assert Arrays(one_hot).description.task == "classification"
    assert Arrays(one_hot, task="multilabel").description.task == "multilabel"
    assert Table(table, ["a", "b"]).description.task == "regression"
    with pytest.raises(UsageError, match=r"must be 0 or 1, got 2"):
        Table(table, ["a", "b"], "multilabel").read()


def test_confusion_figure_counts_each_labels_outcomes():
    predictions = INPUTS[:, :3] > 0.3
    figure = plot_confusion_matrix(LABELS, predictions, ["a", "b", "c"], "test")
    (true_negatives, false_positives), (false_negatives, true_positives) = np.moveaxis(
        metrics.multilabel_confusion_matrix(LABELS, predictions), 0, -1
    )
    expected = np.stack([true_positives, false_negatives, true_negatives, false_positives], 1)
    assert [int(text.get_text()) for text in figure.axes[0].texts] == list(expected[expected > 0])


def test_anneal_scores_and_calibrates_on_the_validation_split(tmp_path):
    data = {"path": {"x": INPUTS, "y": LABELS}, "val_fraction": 0.2}
    model = {
        "optimizer": "anneal",
        "backbone": "auto",
        "optimizer_args": {},
        "class_weight": [3, 1, 2],
    }
    run = run_fit(tmp_path, "arrays", {"max_epochs": 1}, data=data, model=model)
    held_out_loss = read_checkpoint(run.checkpoint).metadata.selection_score
    assert held_out_loss == pytest.approx(run.metrics["val_loss"], rel=1e-5)
