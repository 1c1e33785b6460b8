"""Figures of a model's learned activations."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray
from torch import Tensor, nn

from adactflow.activations import inspection
from adactflow.activations.inspection import InputHistogram
from adactflow.activations.piecewise import Piecewise
from adactflow.activations.state import copy_with_initial_values
from adactflow.errors import UsageError
from adactflow.plotting import figures
from adactflow.plotting.figures import BLUE, GREY, ORANGE

POINTS_PER_CURVE = 161
POINTS_PER_UNIT_FIT = 121
MAX_CHANNELS = 12
MAX_LAYERS = 24
MAX_UNITS = 6
MAX_TITLE_LENGTH = 36
DEFAULT_INPUT_RANGE = (-4.0, 4.0)
# A curve's change grows with the distance from its knots, so rare inputs would set the y-axes.
PLOTTED_INPUT_FRACTION = 0.9
SCALING_INPUT_FRACTION = 0.7  # Over these, the y-axis of the change fits the channels' spread.
BAND_QUANTILES = (0.05, 0.95)
# The height of the axes that show the change, and the space above them, as fractions of a panel.
CHANGE_AXES_HEIGHT, CHANGE_AXES_SPACING = 0.47, 0.06
MIN_CHANGE_LIMIT = 1e-4  # A smaller y-limit would magnify rounding errors.
INITIAL_LINE_STYLE: dict[str, Any] = {"color": ORANGE, "linewidth": 1.1, "dashes": (3, 2)}


def plot(model: nn.Module, example_input: Any = None, path: str | Path | None = None) -> Figure:
    """Plot the learnable activations of `model`, and return the Matplotlib figure.

    Args:
        model: A learnable activation, or a module that contains some.
        example_input: A batch, in any form that `convert` accepts, for histograms of the inputs.
        path: A .png, .pdf or .svg file to save the figure to.

    Returns:
        The figure. Each layer has a panel, with its change since initialization below it.

    Example:
        >>> figure = adactflow.plot(model, x, "curves.png")
    """
    histograms = {}
    if example_input is not None:
        histograms = inspection.compute_input_histograms(model, example_input)
    figure = plot_activations(model, histograms)
    if path is not None:
        figures.save_figure(figure, path)
    return figure


def plot_activations(model: nn.Module, histograms: Mapping[str, InputHistogram]) -> Figure:
    """Plot up to `MAX_LAYERS` evenly spaced layers, each over its entry in `histograms`, if any."""
    layers = list(inspection.find_elementwise_activations(model).items())
    if not layers:
        raise UsageError(
            "The model has no piecewise activations, and no other learnable elementwise "
            "activations, to plot; use an activation such as adact or saaf."
        )
    panel_count = min(len(layers), MAX_LAYERS)
    layer_indices = np.linspace(0, len(layers) - 1, panel_count).round().astype(int)
    max_columns = 6 if panel_count > 16 else 5 if panel_count % 5 == 0 else 4
    scale = 2 if panel_count == 1 else 1
    figure, panels = figures.create_panel_grid(
        panel_count, max_columns, scale, 1 + CHANGE_AXES_HEIGHT
    )
    column_count = panels[0].get_gridspec().ncols  # type: ignore[union-attr]
    for index, axes in enumerate(panels):
        path, module = layers[layer_indices[index]]
        is_first_column = index % column_count == 0
        x_label = "input" if index >= panel_count - column_count else ""
        y_label = "output" if is_first_column else ""
        title = figures.truncate_middle(path or type(module).__name__, MAX_TITLE_LENGTH)
        figures.set_labels(axes, title, y_label=y_label)
        change_axes = _draw_layer(figure, axes, module, histograms.get(path))
        (change_axes or axes).set_xlabel(x_label, fontsize=9, labelpad=2)
        if change_axes and is_first_column:
            change_axes.set_ylabel("change", fontsize=9, labelpad=2)
    figures.add_legend(figure, panels[0])
    return figure


def _draw_layer(
    figure: Figure, axes: Axes, module: nn.Module, histogram: InputHistogram | None
) -> Axes | None:
    """Draw `module`, and return the axes of its change, or None if it has no initial values."""
    low, high = _get_input_range(module, histogram)
    x = np.linspace(low, high, POINTS_PER_CURVE)
    axes.set_xlim(low, high)
    if histogram:
        heights = 0.35 * np.array(histogram.counts) / max(*histogram.counts, 1)
        edges = _compute_bin_edges(histogram)
        style: dict[str, Any] = {"color": "0.85", "linewidth": 0, "step": "post", "label": "inputs"}
        axes.fill_between(edges, [*heights, 0], transform=axes.get_xaxis_transform(), **style)
    values = _evaluate_curves(module, x)
    _draw_channels(axes, x, values, "median" if len(values) > 1 else "learned")
    initial_module = copy_with_initial_values(module)
    if initial_module is None:
        return None
    initial_values = _evaluate_curves(initial_module, x)
    axes.plot(x, np.median(initial_values, 0), label="start", **INITIAL_LINE_STYLE)

    # Fine-tuning changes a curve by far less than its range, so the change needs its own y-axis.
    change_axes = _add_change_axes(figure, axes)
    changes = values - initial_values
    _draw_channels(change_axes, x, changes, "change")
    change_axes.axhline(0, **INITIAL_LINE_STYLE)
    if histogram:
        low, high = _find_dense_range(histogram, SCALING_INPUT_FRACTION)
    band = np.quantile(changes, BAND_QUANTILES, 0)[:, (low <= x) & (x <= high)]
    visible = [*band.flat, *np.median(changes, 0), -MIN_CHANGE_LIMIT, MIN_CHANGE_LIMIT]
    margin = 0.1 * (max(visible) - min(visible))
    change_axes.set_ylim(min(visible) - margin, max(visible) + margin)
    return change_axes


def _get_input_range(module: nn.Module, histogram: InputHistogram | None) -> tuple[float, float]:
    low, high = DEFAULT_INPUT_RANGE
    if histogram:
        low, high = _find_dense_range(histogram, PLOTTED_INPUT_FRACTION)
    elif isinstance(module, Piecewise):
        low, high = (knot.item() for knot in module.tables()[0].aminmax())
    return (low, high) if high > low else DEFAULT_INPUT_RANGE


def _find_dense_range(histogram: InputHistogram, fraction: float) -> tuple[float, float]:
    """Return the span of the fullest bins that together hold `fraction` of the inputs.

    Unlike a range of quantiles, it omits little of a distribution that has no tails.
    """
    counts = np.sort(histogram.counts)[::-1]
    min_count = counts[np.searchsorted(counts.cumsum(), fraction * counts.sum())]
    indices = np.flatnonzero(np.array(histogram.counts) >= min_count)
    edges = _compute_bin_edges(histogram)
    return edges[indices[0]], edges[indices[-1] + 1]


def _compute_bin_edges(histogram: InputHistogram) -> NDArray[Any]:
    return np.linspace(histogram.low, histogram.high, len(histogram.counts) + 1)


def _evaluate_curves(module: nn.Module, x: NDArray[Any]) -> NDArray[Any]:
    values = inspection.evaluate_activation(module, torch.tensor(x))
    assert values is not None
    return _to_numpy(values)


def _to_numpy(tensor: Tensor) -> NDArray[Any]:
    return tensor.cpu().double().numpy()


def _draw_channels(axes: Axes, x: NDArray[Any], values: NDArray[Any], label: str) -> None:
    """Draw the median of `values` (channels, points), a 90% interval, and a few channels."""
    lower, upper, median = np.quantile(values, [*BAND_QUANTILES, 0.5], 0)
    if len(values) > 1:
        band_label = "90% of channels"
        axes.fill_between(x, lower, upper, label=band_label, color=BLUE, alpha=0.18, linewidth=0)
        stride = max(len(values) // MAX_CHANNELS, 1)
        axes.plot(x, values[::stride][:MAX_CHANNELS].T, color=BLUE, alpha=0.35, linewidth=0.5)
    axes.plot(x, median, color=BLUE, linewidth=1.7, label=label)


def _add_change_axes(figure: Figure, axes: Axes) -> Axes:
    """Shrink `axes`, and return new axes below it that share its x-axis."""
    left, bottom, width, height = axes.get_position().bounds
    reserved_height = (CHANGE_AXES_HEIGHT + CHANGE_AXES_SPACING) * height
    axes.set_position((left, bottom + reserved_height, width, height - reserved_height))
    change_axes = figure.add_axes((left, bottom, width, CHANGE_AXES_HEIGHT * height), sharex=axes)
    figures.style_axes(change_axes)
    change_axes.yaxis.set_major_locator(MaxNLocator(3, steps=[1, 2, 5, 10]))
    axes.tick_params(labelbottom=False)
    return change_axes


def plot_unit_fits(
    model: nn.Module, inputs: Tensor, targets: Tensor, target_name: str
) -> Figure | None:
    """Plot the SAAF paper's diagnostic: units of the last activation as models of `targets`.

    Each unit's curve is scaled to the targets by least squares, and the best units are shown.
    Return None unless the input of the last learnable activation has shape (rows, units).
    """
    calls: list[tuple[nn.Module, Tensor]] = []
    with inspection.hook_activation_inputs(model, lambda _, module, x: calls.append((module, x))):
        model(inputs)
    if not calls or calls[-1][1].ndim != 2:
        return None
    activation, unit_inputs = calls[-1]
    unit_outputs = _to_numpy(activation(unit_inputs))
    y = _to_numpy(targets)
    means, variances = unit_outputs.mean(0), unit_outputs.var(0) + 1e-30
    slopes = (unit_outputs - means).T @ (y - y.mean()) / len(y) / variances
    ranked_units = np.argsort(-(slopes**2) * variances)
    # Show only the best of the units that have the same input, as in a Committee.
    input_norms = _to_numpy(unit_inputs.abs().sum(0))
    _, first_indices = np.unique(input_norms[ranked_units], return_index=True)
    units = ranked_units[np.sort(first_indices)[:MAX_UNITS]]

    fractions = torch.linspace(0, 1, POINTS_PER_UNIT_FIT).to(unit_inputs)[:, None]
    points = torch.lerp(unit_inputs.amin(0), unit_inputs.amax(0), fractions)
    fits = y.mean() + slopes * (_to_numpy(activation(points)) - means)
    figure, panels = figures.create_panel_grid(len(units), max_columns=3)
    for index, (axes, unit) in enumerate(zip(panels, units, strict=True)):
        x = _to_numpy(unit_inputs[:, unit])
        axes.plot(x, y, ".", color=GREY, markersize=2.5, alpha=0.6, label="rows")
        x = _to_numpy(points[:, unit])
        axes.plot(x, fits[:, unit], color=BLUE, label="the unit's curve, scaled")
        x_label = "input" if index >= len(panels) - 3 else ""
        y_label = target_name[:24] if index % 3 == 0 else ""
        figures.set_labels(axes, f"unit {unit}", x_label, y_label)
    figures.add_legend(figure, panels[0])
    return figure
