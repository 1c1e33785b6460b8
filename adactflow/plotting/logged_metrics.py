"""Plot whatever a user's LightningModule has logged."""

import re
from pathlib import Path

from matplotlib.figure import Figure

from adactflow.plotting import figures
from adactflow.plotting.metrics_file import read_metrics

MAX_PANELS = 12
# The words that distinguish the lines of one panel, as in train_loss_epoch and val/loss.
LINE_NAME_PATTERN = r"^(train|training|val|valid|validation)[_/]|[_/](train|val|step|epoch)$"


def plot_logged_metrics(metrics_path: Path) -> Figure | None:
    """Plot the columns of a metrics.csv by step, or return None if training logged nothing."""
    lines_by_title: dict[str, dict[str, dict[int, float]]] = {}
    for name, logged in read_metrics(metrics_path).items():
        if "test" not in name:
            lines = lines_by_title.setdefault(re.sub(LINE_NAME_PATTERN, "", name), {})
            lines[name] = {step: value for _, step, value in logged}
    titles = sorted(lines_by_title, key=lambda title: title != "loss")[:MAX_PANELS]
    if not titles:
        return None
    figure, panels = figures.create_panel_grid(len(titles), max_columns=3, scale=1.4)
    for axes, title in zip(panels, titles, strict=True):
        lines = lines_by_title[title]
        for (name, points), color in zip(sorted(lines.items()), figures.PALETTE, strict=False):
            marker = "o" if len(points) <= figures.MAX_MARKED_POINTS else ""
            steps, values = list(points), list(points.values())
            axes.plot(steps, values, color=color, marker=marker, markersize=3, label=f" {name}")
        for text in axes.legend(fontsize=7, frameon=False).get_texts():
            text.set_parse_math(False)
        figures.set_labels(axes, title, "step")
    return figure
