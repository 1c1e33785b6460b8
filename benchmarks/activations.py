"""Time the forward and backward pass of single activations, relative to nn.ReLU."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from adactflow import APL, SAAF, AdAct, PReLU
from benchmarks import timing
from benchmarks.baselines import build_baselines
from benchmarks.timing import ResultTable, TimedCall, format_ratios


class InputLayout(NamedTuple):
    sample_shape: tuple[int, ...]
    is_channels_last: bool


class ComparisonCase(NamedTuple):
    layout: str = "NCHW"
    dtype: torch.dtype = torch.float32
    hinge_count: int = 9


HINGE_COUNTS = (3, 9, 23)
# Autograd runs each GPU backward pass on another thread. A network pays for that handoff once per
# step, so a timed GPU step has several layers.
LAYERS_PER_STEP = {"cpu": 1, "cuda": 4}
INPUT_MEGABYTES = {"cpu": 16, "cuda": 256}
DTYPES = {"cpu": (torch.float32, torch.bfloat16), "cuda": (torch.bfloat16, torch.float32)}
LAYOUTS = {
    "NCHW": InputLayout((64, 32, 32), False),
    "channels-last": InputLayout((64, 32, 32), True),
    "(N, L, C), C = 768": InputLayout((768, 197), True),
    "(N, C), C = 256": InputLayout((256,), True),
    "NCHW, 7x7": InputLayout((512, 7, 7), False),
    "(N, C), C = 101": InputLayout((101,), True),
    "(N, C), C = 3072": InputLayout((3072,), True),
    "NCHW, one channel": InputLayout((1, 256, 256), False),
    "NCHW, 101 channels of 13x13": InputLayout((101, 13, 13), False),
}
COMPARISON_CASES = {
    **{f"{count} hinges": ComparisonCase(hinge_count=count) for count in (*HINGE_COUNTS, 64, 256)},
    "bfloat16": ComparisonCase(dtype=torch.bfloat16),
    "7x7 maps": ComparisonCase("NCHW, 7x7"),
    "one channel": ComparisonCase("NCHW, one channel"),
    "101 channels of 13x13": ComparisonCase("NCHW, 101 channels of 13x13"),
}
COMPARISON_SAMPLE_COUNT = 5  # the baselines are slow
ACTIVATION_FACTORIES: dict[str, Callable[[int], nn.Module]] = {
    "nn.GELU": lambda channels: nn.GELU(),
    "nn.PReLU": nn.PReLU,
    "PReLU": PReLU,
    "APL, 5 hinges": APL,
    "SAAF, degree 2, 22 segments": SAAF,
    "AdAct, 9 hinges on GELU": lambda channels: AdAct(channels, base="gelu"),
    "AdAct, 9 hinges on SiLU": lambda channels: AdAct(channels, base="silu"),
    "AdAct, 9 hinges, shared": lambda channels: AdAct(channels, shared=True),
    "AdAct, 64 hinges": lambda channels: AdAct(channels, 64),
    "AdAct, 256 hinges": lambda channels: AdAct(channels, 256),
}


def make_input(layout_name: str, dtype: torch.dtype, device: str) -> Tensor:
    layout = LAYOUTS[layout_name]
    sample_bytes = math.prod(layout.sample_shape) * dtype.itemsize
    batch_size = math.ceil(INPUT_MEGABYTES[device] * 2**20 / sample_bytes)
    x = torch.randn(batch_size, *layout.sample_shape, dtype=dtype, device=device) * 1.5
    return x.movedim(1, -1).contiguous().movedim(-1, 1) if layout.is_channels_last else x


def make_gradient_step(module: nn.Module, x: Tensor, input_count: int = 1) -> TimedCall:
    """Return a call that computes the output, and the gradients of all inputs and parameters."""
    module.to(x.device)
    layer_inputs = [
        [x.clone().requires_grad_() for _ in range(input_count)]
        for _ in range(LAYERS_PER_STEP[x.device.type])
    ]
    leaves = [*itertools.chain(*layer_inputs), *(p for p in module.parameters() if p.requires_grad)]
    grad_outputs = [torch.randn_like(module(*layer_inputs[0]))] * len(layer_inputs)

    def run_step() -> None:
        torch.autograd.grad([module(*inputs) for inputs in layer_inputs], leaves, grad_outputs)

    return run_step


def time_relative_to_relu(
    modules: Iterable[nn.Module], x: Tensor, sample_count: int = timing.DEFAULT_SAMPLE_COUNT
) -> tuple[float, list[float]]:
    """Return the seconds of one ReLU layer, and each module's time as a ratio to it."""
    steps = [make_gradient_step(module, x) for module in (nn.ReLU(), *modules)]
    relu_seconds, ratios = timing.time_relative(steps, x.device.type, sample_count)
    return relu_seconds / LAYERS_PER_STEP[x.device.type], ratios


def format_dtype(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def measure_layouts(device: str) -> ResultTable:
    hinge_labels = [f"{count} hinges" for count in HINGE_COUNTS]
    yield ["dtype", "layout", "ReLU, ms", *hinge_labels, "GB/s at 9", "GB/s of a copy"]
    for dtype in DTYPES[device] if device == "cuda" else [torch.float32]:
        for layout in LAYOUTS:
            x = make_input(layout, dtype, device)
            modules = [AdAct(x.shape[1], count) for count in HINGE_COUNTS]
            relu_seconds, ratios = time_relative_to_relu(modules, x)
            copy_input = functools.partial(x.clone().copy_, x)
            (copy_seconds,) = timing.time_interleaved([copy_input], device)
            # The forward pass reads one tensor and writes one; backward reads two and writes one.
            bandwidth = 5 * x.nbytes / (relu_seconds * ratios[HINGE_COUNTS.index(9)])
            copy_bandwidth = 2 * x.nbytes / copy_seconds
            yield [
                format_dtype(dtype),
                layout,
                f"{relu_seconds * 1e3:.2f}",
                *format_ratios(ratios),
                f"{bandwidth / 1e9:.0f}",
                f"{copy_bandwidth / 1e9:.0f}",
            ]


def measure_activation_types(device: str) -> ResultTable:
    columns = {}
    for dtype in DTYPES[device]:
        for layout in ("NCHW", "channels-last"):
            x = make_input(layout, dtype, device)
            modules = {name: factory(x.shape[1]) for name, factory in ACTIVATION_FACTORIES.items()}
            modules["nn.PReLU"].to(dtype)  # it requires the input's dtype
            _, ratios = time_relative_to_relu(modules.values(), x)
            columns[f"{format_dtype(dtype)} {layout}"] = format_ratios(ratios)
    yield ["activation", *columns]
    yield from zip(ACTIVATION_FACTORIES, *columns.values(), strict=True)


def measure_alternatives(device: str) -> ResultTable:
    baseline_names = list(build_baselines(channel_count=1, hinge_count=3))
    yield ["case", "AdAct", *baseline_names, "speedup"]
    for case_name, case in COMPARISON_CASES.items():
        x = make_input(case.layout, case.dtype, device)
        torch.compiler.reset()
        baselines = build_baselines(x.shape[1], case.hinge_count)
        modules = [AdAct(x.shape[1], case.hinge_count), *baselines.values()]
        _, (adact_ratio, *ratios) = time_relative_to_relu(modules, x, COMPARISON_SAMPLE_COUNT)
        cells = dict(zip(baselines, format_ratios(ratios), strict=True))
        yield [
            case_name,
            f"{adact_ratio:.2f}",
            *(cells.get(name, "") for name in baseline_names),
            f"{min(ratios) / adact_ratio:.1f}",
        ]


def measure_small_input(device: str) -> ResultTable:
    """Measure the microseconds of one layer on an input of 8 rows and 32 channels."""
    x = torch.randn(8, 32, device=device)
    modules = {"nn.PReLU": nn.PReLU(32), "AdAct": AdAct(32), "SAAF": SAAF(32), "APL": APL(32)}
    relu_seconds, ratios = time_relative_to_relu(modules.values(), x)
    yield ["nn.ReLU", *modules]
    yield [f"{relu_seconds * ratio * 1e6:.0f}" for ratio in (1, *ratios)]
