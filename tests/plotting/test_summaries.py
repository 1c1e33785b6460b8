import numpy as np
import pytest
from sklearn.metrics import confusion_matrix

from adactflow.plotting.summaries import (
    plot_column_effects,
    plot_confusion_matrix,
    plot_learning_curves,
)


def test_confusion_matrix_counts_match_sklearn():
    targets, predictions = np.random.default_rng(0).integers(3, size=(2, 50))
    (axes,) = plot_confusion_matrix(targets, predictions, ["$a$", "b", "c", "unused"], "test").axes
    counts = {text.get_position()[::-1]: int(text.get_text()) for text in axes.texts}
    assert counts == dict(np.ndenumerate(confusion_matrix(targets, predictions)))


def test_confusion_matrix_of_many_classes_shows_most_confused():
    classes = np.arange(500)
    predictions = np.where(classes == 400, 300, classes)
    (axes,) = plot_confusion_matrix(classes, predictions, classes, "test").axes
    assert {"300", "400"} < {label.get_text() for label in axes.get_yticklabels()}
    assert axes.get_title() == "500 test rows: the 20 most confused of 500 classes"


def test_learning_curves_use_log_axis_only_for_wide_range(tmp_path):
    path = tmp_path / "metrics.csv"
    path.write_text("epoch,step,train_loss,val_rmse\n0,4,100,3\n1,9,1,2\n")
    loss_axes, rmse_axes = plot_learning_curves(path).axes
    assert (loss_axes.get_yscale(), rmse_axes.get_yscale()) == ("log", "linear")
    assert rmse_axes.lines[0].get_xydata().tolist() == [[0, 3], [1, 2]]


def test_learning_curves_use_steps_if_epoch_has_several_validations(tmp_path):
    path = tmp_path / "metrics.csv"
    path.write_text("epoch,lr,step,train_loss,val_loss\n,0.1,0,,\n0,,4,,3\n0,,9,,2\n0,,9,2.5,\n")
    (axes,) = plot_learning_curves(path).axes
    assert axes.get_xlabel() == "step"
    assert [line.get_xydata().tolist() for line in axes.lines] == [[[9, 2.5]], [[4, 3], [9, 2]]]


@pytest.mark.parametrize("name", ["age", "W" * 40])
def test_importance_labels_are_inside_figure_and_left_of_bars(name):
    effect = np.arange(2.0), np.eye(2), np.full(2, 0.5)
    figure = plot_column_effects({name: 0.7, "b": 0.3}, {name: effect}, ["y"], False)
    axes = figure.axes[0]
    for label, bar in zip(axes.get_yticklabels(), axes.patches, strict=True):
        label_box, bar_box = label.get_window_extent(), bar.get_window_extent()
        assert 0 <= label_box.x0 < label_box.x1 <= bar_box.x0 < bar_box.x1
