"""Numeric constants that the CPU and CUDA kernels share."""

import math

# Replaces an infinite input in a constant tail, where 0 * inf would give NaN.
MAX_FINITE_INPUT = 1e30

LOG2_E = math.log2(math.e)

# The tanh approximation of GELU is x * sigmoid(GELU_LINEAR * x + GELU_CUBIC * x^3).
GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
GELU_CUBIC = 0.044715 * GELU_LINEAR

# The tail probability of the normal distribution, within 7.5e-8 (Abramowitz and Stegun, 26.2.17),
# is density(x) * t * polynomial(t), with t = 1 / (1 + NORMAL_TAIL_SCALE * |x|).
NORMAL_PEAK_DENSITY = 1 / math.sqrt(2 * math.pi)
NORMAL_TAIL_SCALE = 0.2316419
# The highest power comes first.
NORMAL_TAIL_POLYNOMIAL = (1.330274429, -1.821255978, 1.781477937, -0.356563782, 0.319381530)
