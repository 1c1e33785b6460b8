"""Figures that summarize results: learning curves, confusion, column effects and comparisons."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.figure import Figure
from numpy.typing import NDArray

from adactflow.plotting import figures
from adactflow.plotting.figures import BLUE, ORANGE
from adactflow.plotting.metrics_file import read_metrics

# The first of these that was logged is plotted.
PRIMARY_METRICS = (
    "micro_f1",
    "accuracy",
    "pinball",
    "deviance",
    "rmse",
    "distance",
    "bits_per_byte",
)
MAX_LINEAR_AXIS_RATIO = 30  # Values that span a larger ratio get a logarithmic axis.
MAX_CONFUSION_CLASSES = 20
LABEL_OUTCOMES = ["true positive", "false negative", "true negative", "false positive"]
MAX_CLASS_NAME_LENGTH = 18
CELL_INCHES, CHARACTER_INCHES = 0.4, 0.068
MAX_EFFECT_PANELS = 19
MAX_IMPORTANCE_BARS = 12
MAX_COLUMN_NAME_LENGTH = 22
LABEL_PADDING_PIXELS = 20

# The fields of `adactflow.deploy.explanation.Effect`: a column's values, the predictions at those
# values, and the fraction of the rows at each value.
EffectArrays = tuple[NDArray[Any], NDArray[Any], NDArray[Any]]


def plot_learning_curves(metrics_path: Path) -> Figure | None:
    """Plot the loss and the primary metric in a metrics.csv, or return None if it has no epoch.

    The x-axis counts epochs, or steps if a loss was logged several times in one epoch.
    """
    series = read_metrics(metrics_path)
    if "train_loss" not in series:
        return None
    losses = series["train_loss"], series.get("val_loss", [])
    is_by_step = any(len({point.epoch for point in points}) < len(points) for points in losses)
    x_name = "step" if is_by_step else "epoch"
    logged_metrics = [name for name in PRIMARY_METRICS if f"val_{name}" in series]
    metrics = ["loss", *logged_metrics[:1]]
    figure, panels = figures.create_panel_grid(len(metrics), scale=1.4)
    for axes, metric in zip(panels, metrics, strict=True):
        for split, label, color in (("train", "training", ORANGE), ("val", "validation", BLUE)):
            if points := series.get(f"{split}_{metric}"):
                x, values = [getattr(p, x_name) for p in points], [p.value for p in points]
                marker = "o" if len(points) <= figures.MAX_MARKED_POINTS else ""
                axes.plot(x, values, color=color, marker=marker, markersize=3, label=label)
        axes.locator_params("x", integer=True, min_n_ticks=1)
        low, high = axes.dataLim.intervaly
        if high > MAX_LINEAR_AXIS_RATIO * low > 0:
            axes.set_yscale("log")
        figures.set_labels(axes, "RMSE" if metric == "rmse" else metric, x_name)
    figures.add_legend(figure, panels[0])
    return figure


def plot_confusion_matrix(
    targets: NDArray[Any], predictions: NDArray[Any], classes: Sequence[Any], split_name: str
) -> Figure:
    """Plot the counts of the predictions, shaded by their fraction of the true class.

    `targets` and `predictions` are class indices, or booleans of shape (rows, labels).
    """
    is_error, is_multilabel = targets != predictions, targets.ndim == 2
    if is_multilabel:
        error_counts = is_error.sum(0)
    else:
        confused_classes = np.concatenate([targets[is_error], predictions[is_error]])
        error_counts = np.bincount(confused_classes, minlength=len(classes))
    indices = np.sort(np.argsort(-error_counts, kind="stable")[:MAX_CONFUSION_CLASSES])
    names = [
        figures.truncate_middle(str(classes[index]), MAX_CLASS_NAME_LENGTH) for index in indices
    ]
    if is_multilabel:
        outcomes = (2 * ~targets + is_error)[:, indices]
        counts = np.array([np.bincount(column, minlength=4) for column in outcomes.T])
        true_counts = counts.reshape(-1, 2, 2).sum(2).repeat(2, 1)
        figure = _plot_counts(counts, true_counts, names, LABEL_OUTCOMES)
    else:
        counts = np.array(
            [np.bincount(predictions[targets == i], minlength=len(classes)) for i in indices]
        )
        figure = _plot_counts(counts[:, indices], counts.sum(1, keepdims=True), names, names)
    title = f"{len(targets):,} {split_name} rows"
    if len(names) < len(classes):
        title += f": the {len(names)} most confused of {len(classes):,} classes"
    axis_labels = ("", "label") if is_multilabel else ("predicted", "true")
    figures.set_labels(figure.axes[0], title, *axis_labels)
    return figure


def _plot_counts(
    counts: NDArray[Any], totals: NDArray[Any], row_names: list[str], column_names: list[str]
) -> Figure:
    """Plot a matrix of `counts`, shaded by their fraction of `totals`."""
    fractions = counts / totals.clip(1)
    matrix_size = max(CELL_INCHES * len(row_names), 2.4)
    margin = 0.55 + CHARACTER_INCHES * max(map(len, row_names + column_names))
    figure_size = margin + matrix_size + 0.4
    figure = Figure((figure_size, figure_size), figures.DPI)
    origin, extent = margin / figure_size, matrix_size / figure_size
    axes = figure.add_axes((origin, origin, extent, extent))
    axes.imshow(fractions, cmap="Blues", vmin=0, vmax=1, aspect="auto")
    for row, column in np.argwhere(fractions):
        color = "white" if fractions[row, column] > 0.55 else "black"
        text = str(counts[row, column])
        axes.text(column, row, text, ha="center", va="center", color=color, fontsize=8)
    axes.set_xticks(range(len(column_names)), column_names, rotation=90, parse_math=False)
    axes.set_yticks(range(len(row_names)), row_names, parse_math=False)
    axes.tick_params(labelsize=8, length=0)
    return figure


def plot_column_effects(
    importances: Mapping[str, float],
    effects: Mapping[str, EffectArrays],
    output_names: Sequence[str],
    is_classification: bool,
) -> Figure:
    """Plot the importances and partial dependence of columns, given in order of importance."""
    if not is_classification:
        output_indices = [0]  # Only the first of several targets is plotted.
    elif len(output_names) == 2:
        output_indices = [1]  # The probability of the other class is its complement.
    else:
        output_indices = list(range(min(len(output_names), len(figures.PALETTE))))
    figure, (importance_axes, *panels) = figures.create_panel_grid(1 + len(effects), scale=1.15)
    _draw_importances(importance_axes, importances)
    if not effects:
        return figure
    # All panels have the same y-range, so that the effects can be compared.
    y = np.concatenate([predictions[:, output_indices] for _, predictions, _ in effects.values()])
    margin = 0.08 * (y.max() - y.min()) or 1
    for axes, (name, effect) in zip(panels, effects.items(), strict=True):
        _draw_effect(axes, effect, {index: output_names[index] for index in output_indices})
        axes.set_ylim(y.min() - margin, y.max() + margin)
        figures.set_labels(axes, name[: 2 * MAX_COLUMN_NAME_LENGTH])
    figures.add_legend(figure, panels[0])
    return figure


def _draw_importances(axes: Axes, importances: Mapping[str, float]) -> None:
    names = list(importances)[:MAX_IMPORTANCE_BARS]
    labels = [name[:MAX_COLUMN_NAME_LENGTH] for name in names]
    axes.barh(range(len(names)), [importances[name] for name in names], color=BLUE)
    axes.set_yticks(range(len(names)), labels, parse_math=False)
    axes.tick_params("y", length=0)
    axes.set_ylim(len(names) - 0.5, -0.5)
    figures.set_labels(axes, "importance")
    # The figure's margins are fixed, so the panel gives up the width that its labels need.
    label_width = max(label.get_window_extent().width for label in axes.get_yticklabels())
    box = axes.get_position()
    left = max(box.x0, (label_width + LABEL_PADDING_PIXELS) / axes.figure.bbox.width)
    axes.set_position((left, box.y0, box.x1 - left, box.height))


def _draw_effect(axes: Axes, effect: EffectArrays, output_names: Mapping[int, str]) -> None:
    values, predictions, row_fractions = effect
    is_categorical = values.dtype.kind == "U"
    x = np.arange(len(values)) if is_categorical else values
    heights = 0.3 * row_fractions / row_fractions.max(initial=1e-9)
    transform = axes.get_xaxis_transform()
    axes.vlines(x, 0, heights, linewidth=5, label="rows", color="0.85", transform=transform)
    line_format = "o" if is_categorical else "-"
    for (index, name), color in zip(output_names.items(), figures.PALETTE, strict=False):
        # Matplotlib parses "$" as mathtext, and hides a label that starts with "_".
        label = " " + name.replace("probability_", "probability of ").replace("$", r"\$")[:40]
        axes.plot(x, predictions[:, index], line_format, color=color, markersize=4, label=label)
    if is_categorical:
        levels = [level[:9] or "(blank)" for level in values]
        rotation, font_size = (40, 6) if len(levels) > 4 else (0, 7)
        axes.set_xticks(x, levels, rotation=rotation, fontsize=font_size, parse_math=False)
    elif values.dtype.kind == "M":
        locator = AutoDateLocator(minticks=2, maxticks=5)
        axes.xaxis.set_major_locator(locator)
        axes.xaxis.set_major_formatter(ConciseDateFormatter(locator))
