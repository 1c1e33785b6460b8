"""The multilayer perceptron."""

import math
from collections.abc import Sequence

from torch import nn

from adactflow.errors import check_count


def mlp(
    input_shape: Sequence[int],
    outputs: int,
    hidden: int | Sequence[int] = (128, 128),
    batch_norm: bool = False,
    dropout: float = 0.0,
) -> nn.Module:
    """Build fully connected layers on the flattened input.

    Args:
        hidden: The width of each hidden layer.
        batch_norm: Apply BatchNorm before each activation.
        dropout: The dropout probability after each activation.
    """
    layers: list[nn.Module] = [nn.Flatten()]
    fan_in = math.prod(input_shape)
    for fan_out in hidden if isinstance(hidden, Sequence) else [hidden]:
        layers += build_dense_layer(fan_in, fan_out, batch_norm, dropout)
        fan_in = fan_out
    return nn.Sequential(*layers, nn.Linear(fan_in, outputs))


def build_dense_layer(
    fan_in: int, fan_out: int, batch_norm: bool, dropout: float
) -> list[nn.Module]:
    check_count("hidden", fan_out)
    norm = [nn.BatchNorm1d(fan_out)] if batch_norm else []
    return [nn.Linear(fan_in, fan_out, bias=not batch_norm), *norm, nn.ReLU(), nn.Dropout(dropout)]
