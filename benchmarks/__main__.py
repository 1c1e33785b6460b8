"""Run the benchmarks, and write their tables and chart into the performance page."""

import argparse
import contextlib
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from matplotlib.figure import Figure

from adactflow.plotting import figures
from benchmarks import (
    activations,
    commands,
    fusion,
    language_model,
    models,
    optimizers,
    own_module,
    plugins,
    timing,
    trainer,
)

DOCS_DIRECTORY = Path(__file__).parents[1] / "docs"
PERFORMANCE_PAGE = DOCS_DIRECTORY / "results/performance.md"
DEVICE_LABELS = {"cpu": "CPU", "cuda": "GPU"}


class Benchmark(NamedTuple):
    measure: Callable[[str], timing.ResultTable]  # takes the device type
    devices: tuple[str, ...] = ("cpu", "cuda")
    is_single_threaded: bool = False  # on the CPU, where that gives steadier timings


# The keys name the tables in the performance page.
BENCHMARKS = {
    "layouts": Benchmark(activations.measure_layouts, is_single_threaded=True),
    "alternatives": Benchmark(activations.measure_alternatives, is_single_threaded=True),
    "families": Benchmark(activations.measure_activation_types, is_single_threaded=True),
    "small": Benchmark(activations.measure_small_input, is_single_threaded=True),
    "formulas": Benchmark(plugins.measure_compiled_formulas, is_single_threaded=True),
    "with_norm": Benchmark(fusion.measure_fused_norm, is_single_threaded=True),
    "with_gate": Benchmark(fusion.measure_fused_gate, is_single_threaded=True),
    "small_images": Benchmark(fusion.measure_small_image_networks, is_single_threaded=True),
    "host_cost": Benchmark(models.measure_host_overhead, is_single_threaded=True),
    "networks": Benchmark(fusion.measure_networks),
    "training": Benchmark(models.measure_training),
    "inference": Benchmark(models.measure_inference),
    "language_model": Benchmark(language_model.measure_steps, is_single_threaded=True),
    "language_model_fit": Benchmark(language_model.measure_fit, ("cpu",), is_single_threaded=True),
    "epochs": Benchmark(trainer.measure_epochs),
    "own_module": Benchmark(own_module.measure_fit, is_single_threaded=True),
    "olf": Benchmark(trainer.measure_olf_step),
    "start_up": Benchmark(commands.measure_startup),
    "loading": Benchmark(commands.measure_table_loading, ("cpu",)),
    "one_row": Benchmark(commands.measure_single_row_latency, ("cpu",)),
    "scaling": Benchmark(commands.measure_scaling, ("cpu",)),
    "default_fit": Benchmark(commands.measure_default_fit, ("cpu",)),
    "races": Benchmark(optimizers.measure_time_to_error, ("cpu",)),
    "iterations": Benchmark(optimizers.measure_iteration_time, ("cpu",)),
    "resnet50": Benchmark(models.measure_resnet50, ("cuda",)),
}


def compile_section_pattern(name: str, device: str) -> re.Pattern[str]:
    """Return a pattern whose groups are a table's start marker, its text and its end marker."""
    return re.compile(rf"(<!-- {name}: {device} -->\n)(.*?)(<!-- end -->)", re.DOTALL)


def write_section(name: str, device: str, text: str) -> None:
    """Replace a table in the performance page, or append it if the page has none for `device`."""
    page = PERFORMANCE_PAGE.read_text("utf-8")
    pattern = compile_section_pattern(name, device)
    if not pattern.search(page):
        page += f"\n## {name}, {device}\n\n<!-- {name}: {device} -->\n<!-- end -->\n"
    page = pattern.sub(lambda match: f"{match[1]}{text}\n{match[3]}", page)
    PERFORMANCE_PAGE.write_text(page, "utf-8")


def plot_alternatives() -> None:
    """Plot the nine-hinge row of the `alternatives` table of each device."""
    page = PERFORMANCE_PAGE.read_text("utf-8")
    tables = {
        device: match[2]
        for device in DEVICE_LABELS
        if (match := compile_section_pattern("alternatives", device).search(page))
    }
    figure = Figure((2 + 3 * len(tables), 2.1), figures.DPI, layout="constrained")
    for position, (device, table) in enumerate(tables.items(), 1):
        header, *rows = ([c.strip() for c in line.split("|")[1:-1]] for line in table.splitlines())
        (row,) = (row for row in rows if row[0] == "9 hinges")
        ratio_by_name = dict(zip(header[1:-1], map(float, row[1:-1]), strict=True))
        names = sorted(ratio_by_name, key=ratio_by_name.get)
        ratios = [ratio_by_name[name] for name in names]
        colors = [figures.BLUE if name == "AdAct" else figures.GREY for name in names]

        axes = figure.add_subplot(1, len(tables), position)
        axes.bar_label(axes.barh(names, ratios, color=colors), fmt="%.3g", padding=3, fontsize=8)
        axes.set(xlim=(0, 1.15 * max(ratios)), ylim=(len(names) - 0.5, -0.5))
        figures.style_axes(axes)
        figures.set_labels(axes, DEVICE_LABELS[device], "time relative to ReLU")
    figures.save_figure(figure, DOCS_DIRECTORY / "images/speed.png")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=DEVICE_LABELS, default="cpu")
    parser.add_argument("--tables", nargs="+", choices=BENCHMARKS, default=list(BENCHMARKS))
    arguments = parser.parse_args()
    device = arguments.device
    timing.disable_malloc_trimming()
    write_section("hardware", device, timing.describe_hardware(device))
    for name in arguments.tables:
        benchmark = BENCHMARKS[name]
        if device not in benchmark.devices:
            continue
        print(f"\n{name}")
        torch.manual_seed(0)
        uses_one_thread = device == "cpu" and benchmark.is_single_threaded
        with timing.limit_threads(1) if uses_one_thread else contextlib.nullcontext():
            write_section(name, device, timing.print_table(benchmark.measure(device)))
    plot_alternatives()


if __name__ == "__main__":
    main()
