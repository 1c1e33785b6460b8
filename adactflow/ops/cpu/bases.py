"""The base functions on vector blocks. Each returns its value and its slope at `x`."""

import math

from adactflow.ops import constants
from adactflow.ops.constants import GELU_CUBIC, GELU_LINEAR, LOG2_E
from adactflow.ops.cpu.compilation import jit_inline
from adactflow.ops.cpu.simd import Block, split_power_of_two, where

# The Taylor polynomial of 2^f on [-1/2, 1/2]. The highest power comes first.
EXP2_POLYNOMIAL = tuple(math.log(2) ** power / math.factorial(power) for power in range(6, -1, -1))


@jit_inline
def _evaluate_zero(x: Block) -> tuple[float, float]:
    return -0.0, -0.0  # LLVM removes an addition of -0.0, but not of 0.0


@jit_inline
def _evaluate_gelu(x: Block) -> tuple[Block, Block]:
    density = _exp2(x * x * (-0.5 * LOG2_E)) * constants.NORMAL_PEAK_DENSITY
    t = 1 / (1 + where(x < 0, 0 - x, x) * constants.NORMAL_TAIL_SCALE)
    tail = density * t * _evaluate_polynomial(constants.NORMAL_TAIL_POLYNOMIAL, t)
    gate = where(x < 0, tail, 1 - tail)
    return x * gate, gate + x * density


@jit_inline
def _evaluate_gelu_tanh(x: Block) -> tuple[Block, Block]:
    gate = _sigmoid(x * (x * x * GELU_CUBIC + GELU_LINEAR))
    return x * gate, gate + x * gate * (1 - gate) * (x * x * (3 * GELU_CUBIC) + GELU_LINEAR)


@jit_inline
def _evaluate_hardswish(x: Block) -> tuple[Block, Block]:
    gate = _evaluate_relu6(x + 3)[0] * (1 / 6)
    return x * gate, where(x > -3, where(x < 3, x * (1 / 3) + 0.5, 1), 0)


@jit_inline
def _evaluate_relu6(x: Block) -> tuple[Block, Block]:
    value = where(x < 0, 0, where(x > 6, 6, x))
    return value, where(x > 0, where(x < 6, value * 0 + 1, 0), 0)


@jit_inline
def _evaluate_silu(x: Block) -> tuple[Block, Block]:
    gate = _sigmoid(x)
    return x * gate, gate + x * gate * (1 - gate)


BASE_FUNCTIONS = {
    None: _evaluate_zero,
    "gelu": _evaluate_gelu,
    "gelu_tanh": _evaluate_gelu_tanh,
    "hardswish": _evaluate_hardswish,
    "relu6": _evaluate_relu6,
    "silu": _evaluate_silu,
}


@jit_inline
def _sigmoid(x: Block) -> Block:
    return 1 / (1 + _exp2(x * -LOG2_E))


@jit_inline
def _exp2(exponent: Block) -> Block:
    # In float32 these bounds give 0 and infinity, which avoids the slow denormal range.
    exponent = where(exponent < -100, -127, where(exponent > 100, 128, exponent))
    power, fraction = split_power_of_two(exponent)
    return power * _evaluate_polynomial(EXP2_POLYNOMIAL, fraction)


@jit_inline
def _evaluate_polynomial(coefficients: tuple[float, ...], t: Block) -> Block:
    value = t * coefficients[0] + coefficients[1]
    for index in range(2, len(coefficients)):
        value = value * t + coefficients[index]
    return value
