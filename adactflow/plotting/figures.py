"""The layout and style that all figures share, and saving them."""

import math
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from adactflow import files
from adactflow.errors import check_choice

# The colors are from Okabe and Ito's colorblind-safe palette.
BLUE, ORANGE, GREEN, GREY = "#0072B2", "#D55E00", "#009E73", "#8C8C8C"
PALETTE = (BLUE, ORANGE, GREEN, "#CC79A7", "#E69F00", "#56B4E9")
FILE_FORMATS = ("png", "pdf", "svg")
DPI = 160
MAX_MARKED_POINTS = 30  # A line with more points has no markers.
# Sizes are in inches. Fixed margins render three times as fast as a layout engine.
PANEL_WIDTH, PANEL_HEIGHT, PANEL_SPACING = 2.0, 1.6, 0.62
LEFT_MARGIN, RIGHT_MARGIN, BOTTOM_MARGIN, TOP_MARGIN = 0.72, 0.18, 0.52, 0.62


def create_panel_grid(
    panel_count: int, max_columns: int = 4, scale: float = 1.0, height_scale: float = 1.0
) -> tuple[Figure, list[Axes]]:
    """Return a figure with space for a legend at the top, and its axes in row-major order."""
    row_count = math.ceil(panel_count / max_columns)
    column_count = math.ceil(panel_count / row_count)
    panel_width = PANEL_WIDTH * scale
    panel_height = PANEL_HEIGHT * scale**0.5 * height_scale
    width = LEFT_MARGIN + RIGHT_MARGIN + column_count * panel_width
    width += (column_count - 1) * PANEL_SPACING
    height = BOTTOM_MARGIN + TOP_MARGIN + row_count * panel_height + (row_count - 1) * PANEL_SPACING
    figure = Figure((width, height), DPI)
    figure.subplots_adjust(
        left=LEFT_MARGIN / width,
        bottom=BOTTOM_MARGIN / height,
        right=1 - RIGHT_MARGIN / width,
        top=1 - TOP_MARGIN / height,
        wspace=PANEL_SPACING / panel_width,
        hspace=PANEL_SPACING / panel_height,
    )
    panels = [figure.add_subplot(row_count, column_count, i + 1) for i in range(panel_count)]
    for axes in panels:
        style_axes(axes)
        axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
        axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    return figure, panels


def style_axes(axes: Axes) -> None:
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(labelsize=8, length=3)


def set_labels(axes: Axes, title: str = "", x_label: str = "", y_label: str = "") -> None:
    """Set the labels without parsing them as mathtext, since they may be a user's column names."""
    axes.set_title(title, fontsize=9, y=1, parse_math=False)
    axes.set_xlabel(x_label, fontsize=9, labelpad=2, parse_math=False)
    axes.set_ylabel(y_label, fontsize=9, labelpad=2, parse_math=False)


def truncate_middle(name: str, max_length: int) -> str:
    """Keep both ends of a long `name`, since such names often differ only at one end."""
    half = max_length // 2
    return name if len(name) <= max_length else f"{name[:half]}…{name[1 - half :]}"


def add_legend(figure: Figure, axes: Axes) -> None:
    """Add a one-row legend for the artists in `axes` at the top of `figure`."""
    handles, labels = axes.get_legend_handles_labels()
    style = {"fontsize": 8, "frameon": False, "columnspacing": 1.2, "handlelength": 1.6}
    figure.legend(handles, labels, loc="upper center", ncols=len(labels), **style)


def save_figure(figure: Figure, path: str | Path) -> Path:
    """Write `figure` as PNG, PDF or SVG, according to the extension of `path`."""
    extension = Path(path).suffix.lower().removeprefix(".")
    check_choice("figure format", extension, FILE_FORMATS)
    with files.open_atomically(path) as file:
        figure.savefig(file, format=extension)
    return Path(path)
