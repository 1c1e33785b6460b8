"""The report's figures: the scores with their differences, and the training curves."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from adactflow.experiments.records import TrainingCurve
from adactflow.experiments.scores import ComparedScores
from adactflow.experiments.table import CONSTANT_PREDICTOR
from adactflow.plotting import figures
from adactflow.plotting.figures import BLUE, GREY, ORANGE
from adactflow.plotting.summaries import MAX_LINEAR_AXIS_RATIO

FIGURE_WIDTH = 8  # in inches
LINE_STYLES = ("-", "--", ":", "-.")  # for more variants than there are colors
MAX_LABEL_LENGTH = 36
LEGEND_WIDTH = 110  # in characters


def plot_scores(scores: ComparedScores) -> Figure:
    """Plot each run's score and, if there are several variants, their differences."""
    values_by_row = [(variant.name, variant.scores) for variant in scores.variants]
    if scores.constant_scores:
        values_by_row.append((CONSTANT_PREDICTOR, scores.constant_scores))
    size = FIGURE_WIDTH, 1.1 + 0.32 * len(values_by_row)
    figure = Figure(size, figures.DPI, layout="constrained")
    panel_count = min(len(scores.variants), 2)
    score_axes, *difference_axes = figure.subplots(1, panel_count, sharey=True, squeeze=False)[0]
    for row, (_, values) in enumerate(values_by_row):
        if values:
            score_axes.plot(values, [row] * len(values), ".", color=GREY, alpha=0.6)
            score_axes.plot(np.mean(values), row, "|", color=BLUE, markersize=14, mew=2)
    labels = [_shorten_label(name) for name, _ in values_by_row]
    score_axes.set_yticks(range(len(labels)), labels, parse_math=False)
    score_axes.set_ylim(len(labels) - 0.5, -0.5)
    metric_label = scores.format_label(scores.metric.name)
    figures.set_labels(score_axes, "each run, and the mean", metric_label)
    for axes in difference_axes:
        _draw_differences(axes, scores)
    for axes in figure.axes:
        figures.style_axes(axes)
        axes.locator_params("x", nbins=5)
    return figure


def _draw_differences(axes: Axes, scores: ComparedScores) -> None:
    for row, variant in enumerate(scores.variants):
        if variant.difference is not None:
            mean, margin = variant.difference
            color = BLUE if variant.difference.is_significant else GREY
            error = margin if math.isfinite(margin) else None
            axes.errorbar(mean, row, xerr=error, fmt="o", color=color, markersize=4, capsize=3)
    axes.axvline(0, color=ORANGE, linewidth=1)
    title = "with 95% intervals; grey is within noise"
    figures.set_labels(axes, title, "difference from the baseline")


def plot_training_curves(curves: Mapping[str, Mapping[str, Sequence[TrainingCurve]]]) -> Figure:
    """Plot a panel for each metric. `curves` has each run's curve, by metric and by variant."""
    names = list(next(iter(curves.values())))
    styles = itertools.cycle(itertools.product(LINE_STYLES, figures.PALETTE))
    style_by_name: dict[str, dict[str, Any]] = {
        name: {"linestyle": linestyle, "color": color}
        for name, (linestyle, color) in zip(names, styles, strict=False)
    }
    labels = [_shorten_label(name) for name in names]
    legend_columns = min(len(labels), LEGEND_WIDTH // (max(map(len, labels)) + 8))
    height = 2.6 + 0.2 * math.ceil(len(labels) / legend_columns)
    figure = Figure((FIGURE_WIDTH, height), figures.DPI, layout="constrained")
    panels = figure.subplots(1, len(curves), squeeze=False)[0]
    for axes, (metric_name, curves_by_variant) in zip(panels, curves.items(), strict=True):
        for name, run_curves in curves_by_variant.items():
            _draw_curves(axes, run_curves, style_by_name[name])
        low, high = axes.dataLim.intervaly
        if high > MAX_LINEAR_AXIS_RATIO * low > 0:
            axes.set_yscale("log")
        axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10], integer=True))
        figures.style_axes(axes)
        figures.set_labels(axes, metric_name, "epochs")
    handles = [Line2D([], [], **style) for style in style_by_name.values()]
    legend = figure.legend(
        handles, labels, loc="outside upper center", ncols=legend_columns, fontsize=8, frameon=False
    )
    for text in legend.get_texts():
        text.set_parse_math(False)
    return figure


def _draw_curves(axes: Axes, curves: Sequence[TrainingCurve], style: dict[str, Any]) -> None:
    """Draw each run faintly, and their mean for as long as all of them lasted."""
    if not curves:
        return
    for curve in curves if len(curves) > 1 else ():
        axes.plot(list(curve), list(curve.values()), linewidth=0.6, alpha=0.25, **style)
    epochs = [epoch for epoch in curves[0] if all(epoch in curve for curve in curves)]
    means = [np.mean([curve[epoch] for curve in curves]) for epoch in epochs]
    marker = "o" if len(epochs) <= figures.MAX_MARKED_POINTS else ""
    axes.plot(epochs, means, marker=marker, markersize=2.5, **style)


def _shorten_label(name: str) -> str:
    return figures.truncate_middle(" ".join(name.split()), MAX_LABEL_LENGTH)
