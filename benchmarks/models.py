"""Time whole converted models, relative to the unconverted model. AdAct has 9 hinges."""

import copy
import functools
from collections.abc import Callable
from typing import NamedTuple

import timm
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.models.resnet import BasicBlock

from adactflow import convert
from adactflow.backbones.vgg import vgg
from benchmarks.timing import (
    ResultTable,
    TimedCall,
    format_milliseconds,
    format_ratios,
    measure_peak_bytes,
    time_relative,
)


class ModelCase(NamedTuple):
    create_model: Callable[[], nn.Module]
    image_size: int
    cpu_batch_size: int
    gpu_batch_size: int


MODEL_CASES = {
    "2-block VGG": ModelCase(lambda: vgg((3, 32, 32), 10, batch_norm=True), 32, 128, 2048),
    "ResNet-18": ModelCase(lambda: timm.create_model("resnet18"), 224, 8, 256),
    "ResNet-50": ModelCase(lambda: timm.create_model("resnet50"), 224, 4, 256),
    "ConvNeXt-T": ModelCase(lambda: timm.create_model("convnext_tiny"), 224, 4, 256),
    "ViT-S": ModelCase(lambda: timm.create_model("vit_small_patch16_224"), 224, 4, 256),
}
# So small that Python and the dispatcher take nearly all the time.
HOST_BOUND_INPUT_SHAPE = 2, 8, 4, 4
HOST_BOUND_BLOCK_COUNT = 20
HOST_BOUND_SAMPLE_COUNT = 31


class PointwiseBlock(nn.Module):
    """A residual block with a 1x1 convolution, where the activation's overhead matters most."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(width, width, 1, bias=False)
        self.norm = nn.BatchNorm2d(width)
        self.activation = nn.ReLU()

    def forward(self, x: Tensor) -> Tensor:
        return self.activation(self.norm(self.conv(x)) + x)


def make_training_step(
    model: nn.Module, x: Tensor, memory_format: torch.memory_format = torch.channels_last
) -> TimedCall:
    """Return a call that takes one AdamW step, under bf16 autocast on a GPU."""
    model.to(memory_format=memory_format)
    x = x.contiguous(memory_format=memory_format)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    labels = torch.randint(10, (len(x),), device=x.device)

    def run_step() -> None:
        with torch.autocast(x.device.type, torch.bfloat16, enabled=x.is_cuda):
            loss = F.cross_entropy(model(x), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return run_step


def create_model_and_batch(name: str, device: str) -> tuple[nn.Module, Tensor]:
    """Return an unconverted model and an input batch, both in channels-last format."""
    case = MODEL_CASES[name]
    batch_size = case.gpu_batch_size if device == "cuda" else case.cpu_batch_size
    x = torch.randn(batch_size, case.image_size, case.image_size, 3, device=device)
    return case.create_model().to(device, memory_format=torch.channels_last), x.permute(0, 3, 1, 2)


def convert_copy(model: nn.Module, activation: str, x: Tensor, where: str = "all") -> nn.Module:
    return convert(copy.deepcopy(model), activation, x[:1], where)


def measure_training(device: str) -> ResultTable:
    yield ["model", "batch", "unconverted, ms", "all", "last stage", "memory", "memory over GELU"]
    for name in MODEL_CASES:
        model, x = create_model_and_batch(name, device)
        adact_step = make_training_step(convert_copy(model, "adact", x), x)
        last_stage_step = make_training_step(convert_copy(model, "adact", x, "last_stage"), x)
        original_step = make_training_step(model, x)
        seconds, ratios = time_relative([original_step, adact_step, last_stage_step], device)

        gelu_step = make_training_step(convert_copy(model, "gelu", x), x)
        gelu_step()  # allocates the optimizer's state
        adact_bytes = measure_peak_bytes(adact_step, device)
        ratios += [adact_bytes / measure_peak_bytes(s, device) for s in (original_step, gelu_step)]
        yield [name, str(len(x)), f"{seconds * 1e3:.1f}", *format_ratios(ratios)]


def measure_resnet50(device: str) -> ResultTable:
    """Measure ResNet-50 at batch sizes where host overhead matters, eager and compiled."""
    yield ["batch", "mode", "unconverted, ms", "converted"]
    model, x = create_model_and_batch("ResNet-50", device)
    for batch_size, mode in ((128, None), (32, None), (128, "default"), (32, "reduce-overhead")):
        variants = [copy.deepcopy(model), convert_copy(model, "adact", x)]
        if mode is not None:
            torch.compiler.reset()
            variants = [torch.compile(variant, mode=mode, dynamic=False) for variant in variants]
        steps = [make_training_step(variant, x[:batch_size]) for variant in variants]
        seconds, ratios = time_relative(steps, device)
        label = "eager" if mode is None else f"compiled, {mode}"
        yield [str(batch_size), label, format_milliseconds(seconds), *format_ratios(ratios)]


def measure_host_overhead(device: str) -> ResultTable:
    yield ["block", "call", "unconverted, ms", "AdAct", "SAAF"]
    x = torch.randn(HOST_BOUND_INPUT_SHAPE, device=device)
    factories = {"ResNet's BasicBlock": lambda w: BasicBlock(w, w), "1x1": PointwiseBlock}
    for name, create_block in factories.items():
        blocks = [create_block(x.shape[1]) for _ in range(HOST_BOUND_BLOCK_COUNT)]
        model = nn.Sequential(*blocks, nn.Flatten()).to(device)
        variants = [model, convert_copy(model, "adact", x), convert_copy(model, "saaf", x)]

        steps = [make_training_step(variant, x, torch.contiguous_format) for variant in variants]
        seconds, ratios = time_relative(steps, device, HOST_BOUND_SAMPLE_COUNT)
        yield [name, "training step", format_milliseconds(seconds), *format_ratios(ratios)]

        with torch.inference_mode():
            calls = [functools.partial(variant.eval(), x) for variant in variants]
            seconds, ratios = time_relative(calls, device, HOST_BOUND_SAMPLE_COUNT)
        yield [name, "inference", format_milliseconds(seconds), *format_ratios(ratios)]


@torch.no_grad()
def measure_inference(device: str) -> ResultTable:
    runtimes = {"eager": _make_eager_call, "compiled": _make_compiled_call}
    yield ["model", *runtimes]
    for name in ("2-block VGG", "ResNet-18", "ViT-S"):
        model, x = create_model_and_batch(name, device)
        variants = [model.eval(), convert_copy(model, "adact", x).eval()]
        ratios = []
        for make_call in runtimes.values():
            torch.compiler.reset()
            ratios += time_relative([make_call(variant, x) for variant in variants], device)[1]
        yield [name, *format_ratios(ratios)]


def _make_eager_call(model: Callable[[Tensor], Tensor], x: Tensor) -> TimedCall:
    autocast = torch.autocast(x.device.type, torch.bfloat16, enabled=x.is_cuda)
    return functools.partial(autocast(model), x)


def _make_compiled_call(model: nn.Module, x: Tensor) -> TimedCall:
    return _make_eager_call(torch.compile(model, dynamic=False), x)
