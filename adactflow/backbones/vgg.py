"""The small VGG networks of the AdAct paper."""

from collections import OrderedDict
from collections.abc import Sequence

from torch import nn

from adactflow.backbones.base import check_image_shape
from adactflow.backbones.mlp import build_dense_layer
from adactflow.errors import UsageError

FILTERS_PER_BLOCK = (32, 64, 64)


def vgg(
    input_shape: Sequence[int],
    outputs: int,
    blocks: int = 2,
    hidden: int = 128,
    batch_norm: bool = False,
    dropout: float = 0.0,
) -> nn.Module:
    """Build blocks of two 3x3 convolutions and a 2x2 max-pool, followed by one dense layer.

    Args:
        blocks: The number of blocks: 1, 2 or 3, with 32, 64 and 64 filters.
        hidden: The width of the dense layer.
        batch_norm: Apply BatchNorm before each activation, unlike the paper.
        dropout: The dropout probability after the dense layer.
    """
    check_image_shape("vgg", input_shape)
    if not isinstance(blocks, int) or not 1 <= blocks <= len(FILTERS_PER_BLOCK):
        raise UsageError(f"blocks must be 1, 2 or 3, got {blocks!r}.")
    height, width = (size // 2**blocks for size in input_shape[1:])
    if min(height, width) == 0:
        raise UsageError(f"blocks={blocks} needs image sides >= {2**blocks}, got {input_shape}.")

    channels = input_shape[0]
    stages: OrderedDict[str, nn.Module] = OrderedDict()
    for number, filters in enumerate(FILTERS_PER_BLOCK[:blocks], 1):
        layers: list[nn.Module] = []
        for _ in range(2):
            layers.append(nn.Conv2d(channels, filters, 3, padding=1, bias=not batch_norm))
            layers += [nn.BatchNorm2d(filters), nn.ReLU()] if batch_norm else [nn.ReLU()]
            channels = filters
        stages[f"block{number}"] = nn.Sequential(*layers, nn.MaxPool2d(2))
    dense = build_dense_layer(channels * height * width, hidden, batch_norm, dropout)
    stages["head"] = nn.Sequential(nn.Flatten(), *dense, nn.Linear(hidden, outputs))

    network = nn.Sequential(stages)
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            nn.init.xavier_normal_(layer.weight)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)
    return network
