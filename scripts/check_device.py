"""Run the whole product on a device, and compare each result with the CPU's.

`scripts/gpu` runs this as `python -m scripts.check_device DEVICE [NAME...]`, where the names select
checks. With the device `cpu`, the digits checks train in Triton's interpreter, and the other checks
use the CPU kernels on both sides.
"""

import contextlib
import csv
import functools
import io
import sys
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnxruntime
import torch
from lightning.pytorch import Callback, LightningDataModule
from torch.utils.data import DataLoader

import adactflow
from adactflow.cli.main import main as run_cli
from adactflow.ops.backends import FALLBACK_MESSAGE
from adactflow.run.result import Run
from adactflow.tasks.factory import load_task
from tests import kernels
from tests.tasks.fused_network import FUSED_PASSES, FusedNetwork
from tests.user_modules.modules import Regression

MAX_TOTAL_SECONDS = 600
# The RMS error of the outputs, relative to the standard deviation of the CPU's outputs.
FLOAT64_TOLERANCE = 1e-6
FLOAT32_TOLERANCE = 1e-2
MIXED_PRECISION_TOLERANCE = 1e-1
# The error of a weight, relative to the largest in its tensor, since curve parameters start at 0.
WEIGHT_TOLERANCE = 1e-3

generator = np.random.default_rng(0)
FEATURES = generator.normal(size=(400, 4)).astype(np.float32)
COLUMNS = dict(zip("abcd", FEATURES.T, strict=True))
COLUMNS["y"] = np.sin(2 * COLUMNS["a"]) + COLUMNS["b"] ** 2
TABLE_DATA = {"path": COLUMNS, "target": "y"}
LABELS = generator.integers(3, size=200)
IMAGES = generator.normal(size=(200, 3, 16, 16)).astype(np.float32)
IMAGES[np.arange(200), LABELS] += 1
TEXT = " ".join(generator.choice(["the", "cat", "sat", "on", "a", "mat."], 2000))

# Adam would amplify the rounding errors of near-zero gradients into full steps.
SGD_SETTINGS = {"optimizer": "sgd", "optimizer_args": {"lr": 0.05}, "schedule": "constant"}
VGG_SETTINGS = {"backbone": "vgg", "backbone_args": {"blocks": 1, "batch_norm": True}}
# Most of this network's activations stay unconverted, inside timm's BatchNormAct2d.
TIMM_SETTINGS = {
    "backbone": "timm",
    "backbone_args": {"name": "test_efficientnet"},
    "where": "last_stage",
}


class DeviceCheck(NamedTuple):
    compute_error: Callable[[str], float]  # takes the device type
    tolerance: float


class AssertDevice(Callback):
    """Fails a run that falls back to another device, which would make its check meaningless."""

    def __init__(self, device: str) -> None:
        self.device = device

    def on_train_start(self, trainer: Any, module: Any) -> None:
        assert module.device.type == self.device, f"trained on {module.device}, not {self.device}"
        if trainer.strategy.launcher is not None and self.device == "cuda":
            assert torch.distributed.get_backend() == "nccl"


class StreamedImages(LightningDataModule):
    def train_dataloader(self) -> Iterator[Any]:
        yield from DataLoader([{"x": x, "y": y} for x, y in zip(IMAGES, LABELS, strict=True)], 32)


def fit_on_device(device: str, config: Any, trainer: dict[str, Any], **settings: Any) -> Run:
    defaults = {
        "accelerator": device,
        "max_epochs": 2,
        "precision": 32,
        "callbacks": AssertDevice(device),
    }
    return adactflow.fit(config, trainer=defaults | trainer, verbose=False, **settings)


def fit_images(
    device: str, model: dict[str, Any] = VGG_SETTINGS, ckpt_path: Any = None, **trainer: Any
) -> Run:
    data = {"class_path": "Arrays", "path": {"x": IMAGES, "y": LABELS}, "batch_size": 32}
    model = SGD_SETTINGS | model
    return fit_on_device(device, None, trainer, data=data, model=model, ckpt_path=ckpt_path)


@functools.cache
def get_default_run(device: str) -> Run:
    return fit_images(device)


def get_last_checkpoint(run: Run) -> str:
    """The best checkpoint cannot be compared, since rounding may select another epoch."""
    return str(run.folder / "checkpoints/last.ckpt")


@torch.no_grad()
def compute_cpu_outputs(run: Run, inputs: np.ndarray = IMAGES) -> torch.Tensor:
    return load_task(get_last_checkpoint(run))(torch.tensor(inputs))


def compute_relative_error(actual: Any, expected: Any) -> float:
    actual = np.asarray(actual, float)
    expected = np.asarray(expected, float)
    return float(np.sqrt(np.mean((actual - expected) ** 2) / expected.var(0).mean()))


def compare_runs(run: Run, reference: Run, inputs: np.ndarray = IMAGES) -> float:
    expected = compute_cpu_outputs(reference, inputs)
    return compute_relative_error(compute_cpu_outputs(run, inputs), expected)


def train_on_digits(device: str, activation: str, step_count: int) -> dict[str, torch.Tensor]:
    """Return the last weights, and assert that every fused pass ran in a kernel."""
    torch.manual_seed(0)
    model = {"backbone": FusedNetwork(), "activation": activation, "activation_args": {}}
    trainer = {
        "max_steps": step_count,
        "limit_val_batches": 1,
        "limit_test_batches": 1,
        "num_sanity_val_steps": 0,
    }
    with kernels.forbid_reference(), kernels.record_passes() as passes:
        data = {"batch_size": 16}
        run = fit_on_device(device, "digits", trainer, data=data, model=SGD_SETTINGS | model)
    assert set(passes) >= FUSED_PASSES, f"no kernel ran {FUSED_PASSES - set(passes)}"
    return torch.load(get_last_checkpoint(run), map_location="cpu")["state_dict"]


def check_digits(activation: str, step_count: int, device: str) -> float:
    """Return the largest relative difference between weights trained by Triton and by Numba."""
    expected = train_on_digits("cpu", activation, step_count)
    with kernels.isolate_backends(), kernels.record_launches() as launches:
        if device == "cpu":
            kernels.use_interpreter()
        actual = train_on_digits(device, activation, step_count)
    assert launches.count("norm_backward_kernel") >= step_count, "Triton's kernels did not train"
    errors = [
        (actual[name] - tensor).abs().max() / tensor.abs().max().clamp_min(1e-12)
        for name, tensor in expected.items()
        if tensor.is_floating_point()
    ]
    return float(torch.stack([error.double() for error in errors]).max())


def check_optimizer(name: str, device: str) -> float:
    model = {"optimizer": name, "activation_args": {"hinges": 9}}
    run, reference = (
        fit_on_device(run_device, "table", {"precision": 64}, data=TABLE_DATA, model=model)
        for run_device in (device, "cpu")
    )
    return compare_runs(run, reference, FEATURES)


def make_settings_check(
    tolerance: float, model: dict[str, Any] = VGG_SETTINGS, **trainer: Any
) -> DeviceCheck:
    def compute_error(device: str) -> float:
        with kernels.forbid_reference(), kernels.record_passes() as passes:
            run = fit_images(device, model, **trainer)
        assert "backward norm" in passes, "no fused kernel trained"
        return compare_runs(run, get_default_run("cpu"))

    return DeviceCheck(compute_error, tolerance)


def check_sync_batchnorm(device: str) -> float:
    reference = fit_images("cpu", TIMM_SETTINGS, precision=64)
    is_supported = device != "cpu"  # PyTorch has no SyncBatchNorm for the CPU
    run = fit_images(
        device, TIMM_SETTINGS, strategy="ddp", sync_batchnorm=is_supported, precision=64
    )
    return compare_runs(run, reference)


def check_streamed_data(device: str) -> float:
    model = SGD_SETTINGS | VGG_SETTINGS
    run, reference = (
        fit_on_device(run_device, None, {}, data=StreamedImages(), model=model)
        for run_device in (device, "cpu")
    )
    return compare_runs(run, reference)


def check_own_module(strategy: str, device: str) -> float:
    """Train a user's module for one epoch, and resume it for another."""
    model = {"backbone": Regression(), "curve_lr": 0.5, "penalties": {"smoothness": 0.1}}
    trainer = {"strategy": strategy, "logger": False}
    first = fit_on_device(device, None, trainer | {"max_epochs": 1}, model=model)
    run = fit_on_device(device, None, trainer, model=model, ckpt_path=get_last_checkpoint(first))
    reference = fit_on_device("cpu", None, {"logger": False}, model=model)
    inputs = torch.tensor(FEATURES[:, :2])
    with torch.no_grad():
        return compute_relative_error(run.module(inputs), reference.module(inputs))


def fit_text(device: str, optimizer: str, **trainer: Any) -> Run:
    Path("corpus.txt").write_text(TEXT)
    data = {"path": "corpus.txt", "context_length": 32, "batch_size": 8}
    trainer |= {"max_epochs": 1, "limit_train_batches": 8, "val_check_interval": 1.0}
    model = SGD_SETTINGS if optimizer == "sgd" else {"optimizer": optimizer}
    return fit_on_device(device, "text", trainer, data=data, model=model)


@functools.cache
def get_text_reference(optimizer: str) -> Run:
    return fit_text("cpu", optimizer, precision=64)


def make_text_check(tolerance: float, optimizer: str, **trainer: Any) -> DeviceCheck:
    def compute_error(device: str) -> float:
        with kernels.forbid_reference(), kernels.record_passes() as passes:
            run = fit_text(device, optimizer, **trainer)
        assert any(name.startswith("backward") for name in passes), "no kernel trained"
        tokens = np.array(list(TEXT[:32].encode())).reshape(4, 8)
        return compare_runs(run, get_text_reference(optimizer), tokens)

    return DeviceCheck(compute_error, tolerance)


def check_resuming(device: str) -> float:
    ckpt_path = get_last_checkpoint(fit_images(device, max_epochs=1))
    return compare_runs(fit_images(device, ckpt_path=ckpt_path), get_default_run("cpu"))


def run_command(*arguments: str) -> None:
    with contextlib.redirect_stdout(io.StringIO()):
        assert run_cli(list(arguments)) == 0, arguments


def check_predict_command(device: str) -> float:
    run = get_default_run(device)
    np.savez("new.npz", x=IMAGES)
    flags = "--data.path=new.npz", "--output=new.csv", f"--trainer.accelerator={device}"
    run_command("predict", f"--ckpt_path={get_last_checkpoint(run)}", *flags)
    with Path("new.csv").open(newline="") as file:
        actual = [[row[f"probability_{n}"] for n in range(3)] for row in csv.DictReader(file)]
    return compute_relative_error(actual, compute_cpu_outputs(run).softmax(1))


def check_export_command(device: str) -> float:
    ckpt_path = get_last_checkpoint(get_default_run(device))
    run_command("export", f"--ckpt_path={ckpt_path}", "--output=model.onnx")
    session = onnxruntime.InferenceSession("model.onnx", providers=["CPUExecutionProvider"])
    actual = session.run(None, {session.get_inputs()[0].name: IMAGES})[0]
    return compute_relative_error(actual, compute_cpu_outputs(get_default_run("cpu")).softmax(1))


def check_small_table_trains_on_cpu(device: str) -> float:
    run, reference = (
        fit_on_device("cpu", "table", {"accelerator": accelerator}, data=TABLE_DATA)
        for accelerator in ("auto", "cpu")
    )
    return compare_runs(run, reference, FEATURES)


def list_checks() -> dict[str, DeviceCheck]:
    # The step counts are small because the interpreter takes seconds for each step.
    checks = {
        "digits quick": DeviceCheck(functools.partial(check_digits, "adact", 2), WEIGHT_TOLERANCE),
        "digits adact": DeviceCheck(functools.partial(check_digits, "adact", 12), WEIGHT_TOLERANCE),
        "digits saaf": DeviceCheck(functools.partial(check_digits, "saaf", 4), WEIGHT_TOLERANCE),
        "a small table": DeviceCheck(check_small_table_trains_on_cpu, FLOAT64_TOLERANCE),
    }
    for entry_point in entry_points(group="adactflow.optimizers"):
        if entry_point.dist and entry_point.dist.name == "adactflow":
            compute_error = functools.partial(check_optimizer, entry_point.name)
            checks[f"optimizer {entry_point.name}"] = DeviceCheck(compute_error, FLOAT64_TOLERANCE)
    return checks | {
        "float32": make_settings_check(FLOAT32_TOLERANCE),
        "bf16-mixed": make_settings_check(MIXED_PRECISION_TOLERANCE, precision="bf16-mixed"),
        "16-mixed": make_settings_check(MIXED_PRECISION_TOLERANCE, precision="16-mixed"),
        "compile": make_settings_check(FLOAT32_TOLERANCE, VGG_SETTINGS | {"compile": True}),
        "a stream": DeviceCheck(check_streamed_data, FLOAT32_TOLERANCE),
        "resuming": DeviceCheck(check_resuming, FLOAT32_TOLERANCE),
        "own module": DeviceCheck(functools.partial(check_own_module, "auto"), FLOAT32_TOLERANCE),
        "predict": DeviceCheck(check_predict_command, FLOAT32_TOLERANCE),
        "export": DeviceCheck(check_export_command, FLOAT32_TOLERANCE),
        "text": make_text_check(FLOAT32_TOLERANCE, "muon", precision=64),
        "text, bf16-mixed": make_text_check(
            MIXED_PRECISION_TOLERANCE, "sgd", precision="bf16-mixed"
        ),
        # The distributed checks come last, since their process group stays initialized.
        "sync_batchnorm": DeviceCheck(check_sync_batchnorm, FLOAT64_TOLERANCE),
        "ddp": make_settings_check(FLOAT32_TOLERANCE, strategy="ddp"),
        "fsdp": make_settings_check(FLOAT32_TOLERANCE, strategy="fsdp"),
        # In float32, a GPU orthogonalizes Muon's updates in bfloat16.
        "text, fsdp": make_text_check(MIXED_PRECISION_TOLERANCE, "muon", strategy="fsdp"),
        "own module, fsdp": DeviceCheck(
            functools.partial(check_own_module, "fsdp"), FLOAT32_TOLERANCE
        ),
        "fsdp, 16-mixed": make_settings_check(
            MIXED_PRECISION_TOLERANCE, strategy="fsdp", precision="16-mixed"
        ),
    }


def run_check(name: str, check: DeviceCheck, device: str) -> bool:
    """Print the result of `check`, and return whether it passed."""
    start_time = time.monotonic()
    try:
        error = check.compute_error(device)
    except Exception:  # the remaining checks must still run
        traceback.print_exc()
        error = float("nan")
    has_passed = error <= check.tolerance
    status = "ok" if has_passed else "FAILED"
    seconds = time.monotonic() - start_time
    line = f"{name:<20}{status:<8}error {error:.0e} of {check.tolerance:.0e}{seconds:7.1f} s"
    print(line, flush=True)
    return has_passed


def main(device: str = "cuda", *name_filters: str) -> str | None:
    """Return an error message, or None if every selected check passes."""
    if device not in ("cuda", "cpu"):
        return __doc__
    if device == "cuda" and not torch.cuda.is_available():
        return "No CUDA device was found; `scripts/gpu cpu` runs this check without one."
    checks = list_checks()
    names = [n for n in checks if not name_filters or any(text in n for text in name_filters)]
    if not names:
        return f"No check matches {', '.join(name_filters)}; choose from {', '.join(checks)}."
    print(f"On {torch.cuda.get_device_name() if device == 'cuda' else 'the CPU'}:")
    start_time = time.monotonic()
    failed_names = [name for name in names if not run_check(name, checks[name], device)]
    seconds = time.monotonic() - start_time
    print(f"{len(names) - len(failed_names)} of {len(names)} passed in {seconds:.0f} s.")
    if failed_names:
        return f"Failed: {', '.join(failed_names)}."
    if seconds > MAX_TOTAL_SECONDS:
        return f"The checks took {seconds:.0f} s, over the limit of {MAX_TOTAL_SECONDS} s."
    return None


if __name__ == "__main__":
    warnings.filterwarnings("error", FALLBACK_MESSAGE)
    torch.backends.cudnn.allow_tf32 = False  # TF32 would round convolutions to 10 bits
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        sys.exit(main(*sys.argv[1:]))
