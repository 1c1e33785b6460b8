"""Time activations that are fused with a BatchNorm, a residual or a gate."""

import copy
import functools
import statistics
from collections.abc import Callable, Iterable

import timm
import torch
import torchvision
from torch import Tensor, nn

from adactflow import AdAct, convert, fuse
from benchmarks.activations import make_gradient_step
from benchmarks.models import make_training_step
from benchmarks.timing import ResultTable, format_ratios, time_relative

FEATURE_MAP_SHAPES = (
    (32, 64, 56, 56),
    (32, 128, 28, 28),
    (32, 1024, 14, 14),
    (32, 2048, 7, 7),
    (8, 101, 13, 13),
)
GATE_SHAPES = (2048, 1408), (512, 11008), (64, 5632)
BATCH_MULTIPLIERS = {"cpu": 1, "cuda": 16}  # for the first axis of the shapes above
DTYPES = {"cpu": torch.float32, "cuda": torch.bfloat16}
MEMORY_FORMATS = {"NCHW": torch.contiguous_format, "channels-last": torch.channels_last}

TORCHVISION_NETWORKS = "resnet18", "resnet50", "vgg11_bn", "densenet121", "mobilenet_v2"
TIMM_NETWORKS = "mobilenetv3_large_100", "efficientnet_b0", "regnety_008", "resnext26ts", "dla34"
NETWORK_INPUT_SHAPES = {"cpu": (8, 3, 224, 224), "cuda": (128, 3, 224, 224)}
# These timm networks have many layers with little work in each, so per-call overhead is visible.
SMALL_IMAGE_NETWORKS = (
    "regnetx_004",
    "mobilenetv2_100",
    "mnasnet_100",
    "resnet26d",
    "efficientnet_lite0",
    "ghostnet_100",
)
SMALL_IMAGE_INPUT_SHAPE = 16, 3, 128, 128
SINGLE_IMAGE_SAMPLE_COUNT = 21


class NormBlock(nn.Module):
    def __init__(self, activation: nn.Module, channel_count: int) -> None:
        super().__init__()
        self.norm = nn.BatchNorm2d(channel_count)
        self.activation = activation

    def forward(self, x: Tensor) -> Tensor:
        return self.activation(self.norm(x))


class ResidualBlock(NormBlock):
    def forward(self, x: Tensor, shortcut: Tensor) -> Tensor:
        y = self.norm(x)
        y += shortcut
        return self.activation(y)


class GatedBlock(nn.Module):
    def __init__(self, activation: nn.Module) -> None:
        super().__init__()
        self.activation = activation

    def forward(self, gate: Tensor, value: Tensor) -> Tensor:
        return self.activation(gate) * value


def time_fused_blocks(blocks: Iterable[nn.Module], x: Tensor, input_count: int) -> list[float]:
    """Return the forward and backward time of each block after the first, as a ratio to it."""
    steps = [make_gradient_step(fuse(block), x, input_count) for block in blocks]
    return time_relative(steps, x.device.type)[1]


def measure_fused_norm(device: str) -> ResultTable:
    yield ["shape", "format", "3 hinges", "9 hinges", "9, with a residual"]
    for batch_size, channel_count, *map_size in FEATURE_MAP_SHAPES:
        shape = batch_size * BATCH_MULTIPLIERS[device], channel_count, *map_size
        for format_name, memory_format in MEMORY_FORMATS.items():
            x = torch.randn(shape, device=device).to(DTYPES[device], memory_format=memory_format)
            relu = nn.ReLU(inplace=True)
            adact_3, adact_9 = AdAct(channel_count, 3), AdAct(channel_count, 9)
            norm_blocks = [NormBlock(f, channel_count) for f in (relu, adact_3, adact_9)]
            residual_blocks = [ResidualBlock(f, channel_count) for f in (relu, adact_9)]
            ratios = time_fused_blocks(norm_blocks, x, 1) + time_fused_blocks(residual_blocks, x, 2)
            yield ["x".join(map(str, shape)), format_name, *format_ratios(ratios)]


def measure_fused_gate(device: str) -> ResultTable:
    yield ["shape", "3 hinges", "9 hinges", "9, shared", "compiled SwiGLU", "9 over compiled"]
    for row_count, width in GATE_SHAPES:
        shape = row_count * BATCH_MULTIPLIERS[device], width
        x = torch.randn(shape, device=device, dtype=DTYPES[device])
        torch.compiler.reset()
        blocks = [
            GatedBlock(nn.SiLU()),
            GatedBlock(AdAct(width, hinges=3, base="silu")),
            GatedBlock(AdAct(width, hinges=9, base="silu")),
            GatedBlock(AdAct(width, shared=True, base="silu")),
            torch.compile(GatedBlock(nn.SiLU()), dynamic=False),
        ]
        ratios = time_fused_blocks(blocks, x, 2)
        _, nine_hinge_ratio, _, compiled_ratio = ratios
        yield [f"{len(x)}x{width}", *format_ratios([*ratios, nine_hinge_ratio / compiled_ratio])]


def measure_networks(device: str) -> ResultTable:
    factories = dict.fromkeys(TORCHVISION_NETWORKS, torchvision.models.get_model)
    factories |= dict.fromkeys(TIMM_NETWORKS, timm.create_model)
    return _measure_conversions(factories, NETWORK_INPUT_SHAPES[device], device)


def measure_small_image_networks(device: str) -> ResultTable:
    factories = dict.fromkeys(SMALL_IMAGE_NETWORKS, timm.create_model)
    return _measure_conversions(factories, SMALL_IMAGE_INPUT_SHAPE, device)


def _measure_conversions(
    factories: dict[str, Callable[[str], nn.Module]], input_shape: tuple[int, ...], device: str
) -> ResultTable:
    yield ["network", *(f"step, {name}" for name in MEMORY_FORMATS), "one image", "saved memory"]
    rows = []
    for name, create_model in factories.items():
        x = torch.randn(input_shape, device=device)
        original = create_model(name).to(device, memory_format=torch.channels_last)
        converted = convert(copy.deepcopy(original), "adact", x[:1])
        memory_ratio = _count_saved_bytes(converted, x) / _count_saved_bytes(original, x)
        with torch.inference_mode():
            image = x[:1].contiguous(memory_format=torch.channels_last)
            calls = [functools.partial(model.eval(), image) for model in (original, converted)]
            _, inference_ratios = time_relative(calls, device, SINGLE_IMAGE_SAMPLE_COUNT)
        step_ratios = []
        for memory_format in MEMORY_FORMATS.values():
            steps = [make_training_step(m.train(), x, memory_format) for m in (original, converted)]
            step_ratios += time_relative(steps, device)[1]
        rows.append([*step_ratios, *inference_ratios, memory_ratio])
        yield [name, *format_ratios(rows[-1])]
    means = map(statistics.geometric_mean, zip(*rows, strict=True))
    yield ["geometric mean", *format_ratios(means)]


def _count_saved_bytes(model: nn.Module, x: Tensor) -> int:
    """Return the bytes that a forward pass saves for the backward pass, excluding parameters."""
    size_by_address = {}

    def record_tensor(tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        size_by_address[storage.data_ptr()] = storage.nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record_tensor, lambda tensor: tensor):
        model(x)
    for parameter in model.parameters():
        size_by_address.pop(parameter.data_ptr(), None)
    return sum(size_by_address.values())
