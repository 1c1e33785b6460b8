"""The per-thread arithmetic of a curve, whose table is in registers and is scanned piece by piece.

Tables are tuples, indexed [piece] or [piece][power], of per-thread tensors. Every `tl.where` here
compiles to a predicated instruction or a select.

PIECES_PER_ORIGIN consecutive pieces are expanded about one origin, their middle knot, so that they
share the powers of x - origin. A small value keeps the expansion well conditioned.
"""

import torch
import triton
import triton.language as tl

from adactflow.ops import constants
from adactflow.ops.cuda.indexing import broadcast_to_lanes, load_for_lanes

HAS_PTX = tl.constexpr(torch.version.hip is None and not triton.knobs.runtime.interpret)
MAX_FINITE_INPUT = tl.constexpr(constants.MAX_FINITE_INPUT)
LOG2_E = tl.constexpr(constants.LOG2_E)
GELU_CUBIC = tl.constexpr(constants.GELU_CUBIC)
GELU_LINEAR = tl.constexpr(constants.GELU_LINEAR)
NORMAL_PEAK_DENSITY = tl.constexpr(constants.NORMAL_PEAK_DENSITY)
NORMAL_TAIL_SCALE = tl.constexpr(constants.NORMAL_TAIL_SCALE)
NORMAL_TAIL_POLYNOMIAL = tl.constexpr(constants.NORMAL_TAIL_POLYNOMIAL)
NORMAL_TAIL_TERMS = tl.constexpr(len(constants.NORMAL_TAIL_POLYNOMIAL))


@triton.jit
def upcast_half(x: tl.tensor) -> tl.tensor:
    """Convert half precision to float32."""
    if x.dtype.primitive_bitwidth == 16:
        x = x.to(tl.float32)
        if HAS_PTX:
            # This copy is free, but opaque to LLVM, which would otherwise vectorize the comparisons
            # and pack their results into bits. That doubles the instruction count.
            x = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], tl.float32, True, 1)
    return x


@triton.jit
def load_curve(
    knots_ptr: tl.tensor,
    coefficients_ptr: tl.tensor,
    start_ptr: tl.tensor,
    table_offset: tl.tensor,
    KNOT_STRIDE: tl.constexpr,
    PIECE_STRIDE: tl.constexpr,
    TERM_STRIDE: tl.constexpr,
    HAS_KNOT_VALUES: tl.constexpr,
    LANES: tl.constexpr,
    PIECES: tl.constexpr,
    TERMS: tl.constexpr,
    PIECES_PER_ORIGIN: tl.constexpr,
) -> tl.tuple:
    """Return the curve as (knots, origins, coefficients about the origins), and zero moments."""
    knots, origins, table, moments = (), (), (), ()
    for knot in tl.static_range(PIECES + 1):
        knots += (load_for_lanes(knots_ptr + knot * KNOT_STRIDE, LANES),)
    for piece in tl.static_range(PIECES):
        origin = knots[
            min(piece // PIECES_PER_ORIGIN * PIECES_PER_ORIGIN + PIECES_PER_ORIGIN // 2, PIECES - 1)
        ]
        row, zeros = (), ()
        for power in tl.static_range(TERMS):
            offset = piece * PIECE_STRIDE + power * TERM_STRIDE
            coefficient = tl.load(coefficients_ptr + table_offset + offset)
            if start_ptr is not None:
                coefficient += tl.load(start_ptr + table_offset + offset)
            row += (broadcast_to_lanes(coefficient, LANES),)
            zeros += (tl.zeros_like(origin),)
        if HAS_KNOT_VALUES:
            row = (row[0], _compute_slope(row[1] - row[0], knots[piece + 1] - knots[piece]))
        if PIECES_PER_ORIGIN > 1:
            row = _shift_polynomial(row, origin - knots[piece])
        origins += (origin,)
        table += (row,)
        moments += (zeros,)
    return (knots, origins, table), moments


@triton.jit
def _compute_slope(increment: tl.tensor, width: tl.tensor) -> tl.tensor:
    """Refine the approximate `/` once, which is cheaper than `div_rn` and exact for ReLU."""
    inverse = 1 / width
    slope = increment * inverse
    return tl.fma(tl.fma(-slope, width, increment), inverse, slope)


@triton.jit
def _shift_polynomial(row: tl.tuple, shift: tl.tensor) -> tl.tuple:
    """Return the coefficients of p(t + shift), for the polynomial p in `row` (a Taylor shift)."""
    shifted = ()
    for _ in tl.static_range(len(row)):
        value = row[len(row) - 1]
        quotient = ()
        for power in tl.static_range(len(row) - 2, -1, -1):
            quotient = (value,) + quotient
            value = value * shift + row[power]
        shifted += (value,)
        row = quotient
    return shifted


@triton.jit
def evaluate_curve(x: tl.tensor, curve: tl.tuple) -> tl.tensor:
    """Return the value of `curve` at `x`, which has the shape (threads, VECTOR_SIZE)."""
    knots, origins, table = curve
    TERMS: tl.constexpr = len(table[0])
    for piece in tl.static_range(len(table)):
        t = x - origins[piece]
        if piece == 0:
            t = tl.maximum(t, -_get_tail_limit(table[piece]), propagate_nan=tl.PropagateNan.ALL)
        if piece == len(table) - 1:
            t = tl.minimum(t, _get_tail_limit(table[piece]), propagate_nan=tl.PropagateNan.ALL)
        value = table[piece][TERMS - 1]
        for power in tl.static_range(TERMS - 2, -1, -1):
            value = tl.fma(value, t, table[piece][power])
        if piece == 0:
            y = value
        else:
            y = tl.where(x < knots[piece], y, value)
    return y


@triton.jit
def _get_tail_limit(tail: tl.tuple) -> tl.tensor:
    """Return the limit of |t| in an end piece, which is finite only if the piece is constant."""
    magnitude = tl.abs(tail[1])
    for power in tl.static_range(2, len(tail)):
        magnitude += tl.abs(tail[power])
    return tl.where(magnitude == 0, MAX_FINITE_INPUT, float("inf")).to(magnitude.dtype)


@triton.jit
def differentiate_curve(
    x: tl.tensor,
    grad: tl.tensor,
    curve: tl.tuple,
    moments: tl.tuple,
    PIECES_PER_ORIGIN: tl.constexpr,
) -> tl.tuple:
    """Return the gradient of `x`, and `moments` plus each element of each thread in turn."""
    THREADS: tl.constexpr = x.shape[0]
    VECTOR_SIZE: tl.constexpr = x.shape[1]
    if VECTOR_SIZE == 1:
        grad_x, moments = _differentiate_element(x, grad, curve, moments, PIECES_PER_ORIGIN)
    else:
        x_even, x_odd = x.reshape(THREADS, VECTOR_SIZE // 2, 2).split()
        grad_even, grad_odd = grad.reshape(THREADS, VECTOR_SIZE // 2, 2).split()
        even, moments = differentiate_curve(x_even, grad_even, curve, moments, PIECES_PER_ORIGIN)
        odd, moments = differentiate_curve(x_odd, grad_odd, curve, moments, PIECES_PER_ORIGIN)
        grad_x = tl.join(even, odd).reshape(THREADS, VECTOR_SIZE)
    return grad_x, moments


@triton.jit
def _differentiate_element(
    x: tl.tensor,
    grad: tl.tensor,
    curve: tl.tuple,
    moments: tl.tuple,
    PIECES_PER_ORIGIN: tl.constexpr,
) -> tl.tuple:
    knots, origins, table = curve
    TERMS: tl.constexpr = len(table[0])
    new_moments = ()
    remaining_grad = grad
    for piece in tl.static_range(len(table)):
        t = x - origins[piece]
        piece_slope = (TERMS - 1) * table[piece][TERMS - 1]
        for power in tl.static_range(TERMS - 2, 0, -1):
            piece_slope = tl.fma(piece_slope, t, power * table[piece][power])
        # A predicated multiply-add has twice the throughput of selecting the slope.
        piece_grad_x = tl.fma(grad, piece_slope, 0.0) if TERMS == 2 else piece_slope
        if piece == 0:
            grad_x = piece_grad_x
        else:
            grad_x = tl.where(x < knots[piece], grad_x, piece_grad_x)

        # The moments of a piece include those of the earlier pieces with the same origin. The first
        # piece is separate, so that an outlier in it affects no other piece.
        is_before_end = True if piece == len(table) - 1 else x < knots[piece + 1]
        row = (tl.where(is_before_end, moments[piece][0] + remaining_grad, moments[piece][0]),)
        weight = remaining_grad
        for power in tl.static_range(1, TERMS):
            moment = moments[piece][power]
            row += (tl.where(is_before_end, tl.fma(weight, t, moment), moment),)
            weight *= t
        new_moments += (row,)
        if piece == 0 or piece % PIECES_PER_ORIGIN == PIECES_PER_ORIGIN - 1:
            remaining_grad = tl.where(is_before_end, 0.0, remaining_grad)
    return grad_x if TERMS == 2 else grad * grad_x, new_moments


@triton.jit
def localize_moments(
    moments: tl.tuple, curve: tl.tuple, PIECES_PER_ORIGIN: tl.constexpr
) -> tl.tuple:
    """Convert cumulative `moments` to a flat tuple of each piece's sums of grad * (x - knot)^d."""
    knots, origins, _ = curve
    piece_moments = ()
    for piece in tl.static_range(len(moments)):
        row = ()
        for power in tl.static_range(len(moments[0])):
            moment = moments[piece][power]
            if piece > 1 and piece % PIECES_PER_ORIGIN > 0:
                moment -= moments[piece - 1][power]
            row += (moment,)
        if PIECES_PER_ORIGIN > 1:
            row = _shift_moments(row, origins[piece] - knots[piece])
        piece_moments += row
    return piece_moments


@triton.jit
def _shift_moments(row: tl.tuple, shift: tl.tensor) -> tl.tuple:
    """Convert the sums of w * t^d to the sums of w * (t + shift)^d, by Pascal's triangle."""
    shifted = ()
    for _ in tl.static_range(len(row)):
        shifted += (row[0],)
        next_row = ()
        for power in tl.static_range(1, len(row)):
            next_row += (row[power] + shift * row[power - 1],)
        row = next_row
    return shifted


@triton.jit
def evaluate_base(NAME: tl.constexpr, x: tl.tensor) -> tl.tuple:
    """Return the value and the slope at `x` of the base function NAME."""
    if NAME == "gelu":
        # This needs far fewer instructions than `tl.erf`, and also yields the density.
        density = tl.exp2(x * x * (-0.5 * LOG2_E)) * NORMAL_PEAK_DENSITY
        t = 1 / (1 + tl.abs(x) * NORMAL_TAIL_SCALE)
        series = t * NORMAL_TAIL_POLYNOMIAL[0]
        for term in tl.static_range(1, NORMAL_TAIL_TERMS):
            series = (series + NORMAL_TAIL_POLYNOMIAL[term]) * t
        gate = tl.where(x < 0, density * series, 1 - density * series)
        value, slope = x * gate, gate + x * density
    elif NAME == "gelu_tanh":
        gate = _sigmoid(x * (x * x * GELU_CUBIC + GELU_LINEAR))
        value = x * gate
        slope = gate + value * (1 - gate) * (x * x * (3 * GELU_CUBIC) + GELU_LINEAR)
    elif NAME == "hardswish":
        value = x * _relu6(x + 3) * (1 / 6)
        slope = tl.where(x > -3, tl.where(x < 3, x * (1 / 3) + 0.5, 1.0), 0.0)
    elif NAME == "relu6":
        value = _relu6(x)
        slope = tl.where((x > 0) & (x < 6), 1.0, 0.0)
    else:
        tl.static_assert(NAME == "silu")
        gate = _sigmoid(x)
        value, slope = x * gate, gate + x * gate * (1 - gate)
    return value, slope


@triton.jit
def _relu6(x: tl.tensor) -> tl.tensor:
    return tl.clamp(x, 0.0, 6.0, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _sigmoid(x: tl.tensor) -> tl.tensor:
    return 1 / (1 + tl.exp2(x * -LOG2_E))
