"""Read the metrics.csv that Lightning's CSVLogger writes for a run."""

import csv
from pathlib import Path
from typing import NamedTuple


class LoggedValue(NamedTuple):
    epoch: int | None  # None for a value logged outside the loops, such as a learning rate
    step: int
    value: float


def read_metrics(path: Path) -> dict[str, list[LoggedValue]]:
    """Return each metric's values in the order of logging, without the `outside/` diagnostics."""
    values_by_name: dict[str, list[LoggedValue]] = {}
    with path.open(newline="", encoding="utf-8") as file:
        for row in csv.DictReader(file):
            epoch_cell, step = row.pop("epoch", None), int(float(row.pop("step")))
            epoch = int(float(epoch_cell)) if epoch_cell else None
            for name, cell in row.items():
                if cell and not name.startswith("outside/"):
                    values = values_by_name.setdefault(name, [])
                    values.append(LoggedValue(epoch, step, float(cell)))
    return values_by_name
