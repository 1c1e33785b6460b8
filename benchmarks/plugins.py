"""Time the activations that use `compile_elementwise`, relative to nn.GELU."""

import runpy
from pathlib import Path

import torch
from torch import Tensor, nn

from adactflow import XIELU, ReLUSquared
from benchmarks import timing
from benchmarks.activations import LAYERS_PER_STEP, make_gradient_step

RATIONAL_PATH = Path(__file__).parents[1] / "plugins/adactflow-rational/adactflow_rational.py"
SEQUENCE_SHAPES = ((2, 16, 256), (2, 64, 256), (4, 128, 256), (32, 128, 256), (8, 256, 2048))


class Formula(nn.Module):
    """Runs the `forward` method of `activation` without its decorator."""

    def __init__(self, activation: nn.Module) -> None:
        super().__init__()
        self.activation = activation
        self.formula = type(activation).forward.__wrapped__

    def forward(self, x: Tensor) -> Tensor:
        return self.formula(self.activation, x)


def measure_compiled_formulas(device: str) -> timing.ResultTable:
    rational_type = runpy.run_path(str(RATIONAL_PATH))["Rational"]
    images = torch.randn(16, 64, 32, 32)
    channels_last_images = images.to(memory_format=torch.channels_last)
    cases = [
        *(("xIELU", XIELU(), torch.randn(shape)) for shape in SEQUENCE_SHAPES),
        ("ReLU²", ReLUSquared(), torch.randn(32, 128, 256)),
        ("rational, NCHW", rational_type(64), images),
        ("rational, channels-last", rational_type(64), channels_last_images),
        ("rational, (N, L, C)", rational_type(256), torch.randn(32, 128, 256).mT),
    ]
    yield ["activation", "elements", "GELU, ms", "formula", "torch.compile", "compile_elementwise"]
    for name, activation, x in cases:
        torch.compiler.reset()
        formula = Formula(activation)
        modules = formula, torch.compile(formula, dynamic=False), activation
        steps = [make_gradient_step(nn.GELU(), x.contiguous().to(device))]  # its fastest layout
        steps += [make_gradient_step(module, x.to(device)) for module in modules]
        gelu_seconds, ratios = timing.time_relative(steps, device)
        gelu_milliseconds = timing.format_milliseconds(gelu_seconds / LAYERS_PER_STEP[device])
        yield [name, f"{x.numel():,}", gelu_milliseconds, *timing.format_ratios(ratios)]
