"""Time startup, table loading and prediction, and how other calls scale with their input."""

import functools
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import timm
import torch
from pyarrow import csv, parquet

import adactflow
from adactflow.deploy.export import export_model
from benchmarks.tables import DATA_DIRECTORY, DATASETS
from benchmarks.timing import ResultTable, TimedCall, time_call

# Prints the seconds of the first forward call, and of the first backward call.
FIRST_CALL_SCRIPT = """
import sys, time, torch, adactflow
x = torch.randn(8, 64, 32, 32, device=sys.argv[1], requires_grad=True)
layer = adactflow.AdAct(64).to(x.device)
x.relu().sum().backward()
start_time = time.perf_counter()
layer(x).sum().item()
forward_end_time = time.perf_counter()
layer(x).sum().backward()
x.grad.sum().item()
print(forward_end_time - start_time, time.perf_counter() - forward_end_time)
"""
# Prints the seconds to load a table, and the increase in peak resident memory.
LOAD_TABLE_SCRIPT = """
import sys, time
from adactflow.data import Table

def read_memory_bytes(field):
    return int(open("/proc/self/status").read().split(field)[1].split()[0]) * 1024

initial_bytes = read_memory_bytes("VmRSS:")
start_time = time.perf_counter()
Table(sys.argv[1], -1).description
print(time.perf_counter() - start_time, read_memory_bytes("VmHWM:") - initial_bytes)
"""
# Prints the seconds of the whole command, of `Trainer.fit`, of the optimizer and of the figures.
DEFAULT_FIT_SCRIPT = """
import sys, time
import adactflow.ops.cpu.launch, adactflow.plotting.curves, adactflow.plotting.summaries
from lightning.pytorch import Trainer
from adactflow.cli.main import main
from adactflow.optim import Anneal
from adactflow.run import outputs

def record_durations(owner, name):
    function = getattr(owner, name)
    durations = []
    def wrapper(*args, **kwargs):
        start_time = time.perf_counter()
        result = function(*args, **kwargs)
        durations.append(time.perf_counter() - start_time)
        return result
    setattr(owner, name, wrapper)
    return durations

timed_functions = (Trainer, "fit"), (Anneal, "_iterate"), (outputs, "save_figures")
durations = [record_durations(owner, name) for owner, name in timed_functions]
start_time = time.perf_counter()
main(["fit", "--config=table", "--data.target=-1", *sys.argv[1:]])
print(time.perf_counter() - start_time, *map(sum, durations))
"""


def run_python(*arguments: object, **environment: str) -> str:
    command = [sys.executable, *map(str, arguments)]
    return subprocess.check_output(command, env=os.environ | environment, text=True)


def run_script(script: str, *arguments: object, **environment: str) -> list[float]:
    """Run `script` in a new process, and return the numbers on the last line of its output."""
    last_line = run_python("-c", script, *arguments, **environment).splitlines()[-1]
    return [float(number) for number in last_line.split()]


def make_random_table(row_count: int, column_count: int) -> pa.Table:
    generator = np.random.default_rng(0)
    columns = (generator.normal(size=row_count).astype(np.float32) for _ in range(column_count))
    return pa.table({f"x{index}": column for index, column in enumerate(columns)})


def measure_startup(device: str) -> ResultTable:
    yield ["call", "seconds"]
    for arguments in ("--help", "fit --help", "--version", "plugins"):
        run_command = functools.partial(run_python, "-m", "adactflow", *arguments.split())
        yield [f"`adactflow {arguments}`", f"{min(time_call(run_command) for _ in range(3)):.2f}"]
    with tempfile.TemporaryDirectory() as cache_directory:
        environment = {"NUMBA_CACHE_DIR": cache_directory, "TRITON_CACHE_DIR": cache_directory}
        for cache_state in ("cold", "cached"):
            forward_seconds, backward_seconds = run_script(FIRST_CALL_SCRIPT, device, **environment)
            yield [f"the first forward call, {cache_state}", f"{forward_seconds:.2f}"]
            yield [f"the first backward call, {cache_state}", f"{backward_seconds:.2f}"]


def measure_default_fit(device: str) -> ResultTable:
    yield [
        "the whole command, s",
        "`Trainer.fit`, s",
        "of that, outside the optimizer",
        "figures, s",
    ]
    path = DATA_DIRECTORY / DATASETS["concrete"].file_name
    with tempfile.TemporaryDirectory() as directory:
        flags = f"--data.path={path}", f"--trainer.default_root_dir={directory}"
        samples = [run_script(DEFAULT_FIT_SCRIPT, *flags) for _ in range(3)]
    total_seconds, fit_seconds, optimizer_seconds, figure_seconds = np.median(samples, 0)
    yield [
        f"{total_seconds:.1f}",
        f"{fit_seconds:.1f}",
        f"{1 - optimizer_seconds / fit_seconds:.0%}",
        f"{figure_seconds:.1f}",
    ]


def measure_table_loading(device: str) -> ResultTable:
    yield ["a million rows of 50 columns", "seconds", "growth in peak memory over its float32 size"]
    table = make_random_table(1_000_000, 50)
    with tempfile.TemporaryDirectory() as directory:
        for name, write_table in (("CSV", csv.write_csv), ("Parquet", parquet.write_table)):
            path = Path(directory, f"table.{name.lower()}")
            write_table(table, path)
            seconds, added_bytes = run_script(LOAD_TABLE_SCRIPT, path)
            label = f"{name}, {path.stat().st_size / 1e6:.0f} MB"
            yield [label, f"{seconds:.1f}", f"{added_bytes / table.nbytes:.1f}"]


def measure_single_row_latency(device: str) -> ResultTable:
    yield ["columns, half of them text", "a record, ms", "a pandas frame, ms"]
    for column_count in (6, 24, 80):
        frame = make_random_table(500, column_count + 1).to_pandas()
        targets = frame.pop("x0")
        text_columns = frame.columns[::2]
        frame[text_columns] = np.where(frame[text_columns] > 0, "high", "low")
        model = adactflow.TableRegressor(max_iter=1).fit(frame, targets)
        cells = [str(column_count)]
        for row in (frame.to_dict("records")[0], frame[:1]):
            predict_row = functools.partial(model.predict, row)
            seconds = np.median([time_call(predict_row) for _ in range(300)])
            cells.append(f"{1e3 * seconds:.2f}")
        yield cells


def measure_scaling(device: str) -> ResultTable:
    yield ["call", "input", "seconds", "ten times the input, over that"]
    cases = {
        "`convert`": (_make_convert_call, 12, "transformer blocks"),
        "`calibrate`": (_make_calibrate_call, 8, "batches"),
        "`predict`": (_make_predict_call, 20_000, "rows"),
        "`export`": (_make_export_call, 1, "layer"),
    }
    with tempfile.TemporaryDirectory() as directory:
        for name, (make_call, size, unit) in cases.items():
            make_call(size, Path(directory))()  # warmup
            seconds = time_call(make_call(size, Path(directory)))
            large_seconds = time_call(make_call(10 * size, Path(directory)))
            yield [name, f"{size:,} {unit}", f"{seconds:.2f}", f"{large_seconds / seconds:.1f}"]


def _create_transformer(block_count: int) -> torch.nn.Module:
    return timm.create_model("vit_tiny_patch16_224", img_size=32, patch_size=8, depth=block_count)


def _fit_random_table(directory: Path, **model: object) -> Any:
    data = {"path": make_random_table(500, 10), "target": -1}
    trainer = {"max_epochs": 1, "default_root_dir": directory}
    return adactflow.fit("table", data=data, model=model, trainer=trainer, verbose=False)


def _make_convert_call(block_count: int, directory: Path) -> TimedCall:
    x = torch.randn(2, 3, 32, 32)
    return functools.partial(adactflow.convert, _create_transformer(block_count), "adact", x)


def _make_calibrate_call(batch_count: int, directory: Path) -> TimedCall:
    x = torch.randn(32, 3, 32, 32)
    model = adactflow.convert(_create_transformer(2), "adact", x[:2])
    return functools.partial(adactflow.calibrate, model, [x] * batch_count)


def _make_predict_call(row_count: int, directory: Path) -> TimedCall:
    predictor = adactflow.load(_fit_random_table(directory).checkpoint)
    csv.write_csv(make_random_table(row_count, 10), directory / "new.csv")
    return functools.partial(predictor.predict, directory / "new.csv")


def _make_export_call(layer_count: int, directory: Path) -> TimedCall:
    backbone_args = {"hidden": [64] * layer_count}
    run = _fit_random_table(directory, optimizer="adam", backbone_args=backbone_args)
    return functools.partial(export_model, run.module, directory / "model.onnx")
