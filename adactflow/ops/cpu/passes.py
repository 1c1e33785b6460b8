"""The computation of each pass on one vector block.

A curve is evaluated by one of two methods. A scan tests every piece on every element, which is
fastest for a few linear pieces. Each piece then has three table entries: knot, value and slope. A
lookup finds the piece of each element, and gathers its row.

`z` is the input of the curve, and `t` is that input minus the origin of a polynomial.
"""

import functools
from typing import Any, NamedTuple

import numpy as np

from adactflow.ops.cpu import memory, simd
from adactflow.ops.cpu.arguments import KernelVariant
from adactflow.ops.cpu.bases import BASE_FUNCTIONS
from adactflow.ops.cpu.compilation import jit_inline
from adactflow.ops.cpu.memory import MemoryRange, add_to_entry, load_block, load_entry, store_block
from adactflow.ops.cpu.scratch import (
    BIAS,
    GRAD_BIAS,
    GRAD_WEIGHT,
    INDEX_SCALE,
    INDEX_SHIFT,
    INVERSE_STD,
    IS_UNIFORM,
    MAX_COMPARISONS,
    MAX_INPUT,
    MEAN,
    MIN_INPUT,
    SCALE,
    TileScratch,
)
from adactflow.ops.cpu.simd import LANES, Block, Pointer, invert_mask, where


class PassOperands(NamedTuple):
    """The values that the inner loop reads from the argument record, held in registers."""

    x: Pointer
    residual: Pointer
    gate: Pointer
    grad: Pointer  # `grad_y`, or `grad_preactivation` in the "norm_backward" pass
    output: Pointer  # `y` or `grad_x`
    grad_preactivation: Pointer
    grad_gate: Pointer
    has_norm: bool
    has_residual: bool
    has_gate: bool
    has_output: bool
    has_grad_preactivation: bool
    inverse_count: float  # 1 / the number of elements in a channel


def get_block_function(variant: KernelVariant) -> Any:
    """Return the jitted function of (operands, scratch, span) for `variant.pass_name`."""
    if variant.pass_name == "statistics":
        return _accumulate_statistics
    if variant.pass_name == "norm_backward":
        return _compute_norm_backward
    return _make_curve_functions(variant.uses_scan, variant.base)[variant.pass_name]


@functools.cache
def _make_curve_functions(uses_scan: bool, base: str | None) -> dict[str, Any]:
    evaluate_curve = _evaluate_by_scan if uses_scan else _evaluate_by_lookup
    differentiate_curve = _differentiate_by_scan if uses_scan else _differentiate_by_lookup
    evaluate_base = BASE_FUNCTIONS[base]

    @jit_inline
    def compute_forward(operands: PassOperands, scratch: TileScratch, span: MemoryRange) -> None:
        z = _compute_preactivation(load_block(operands.x, span), operands, scratch.norm, span)
        y = evaluate_curve(_clamp_in_constant_tails(z, scratch), scratch) + evaluate_base(z)[0]
        if operands.has_gate:
            y = y * load_block(operands.gate, span)
        store_block(operands.output, span, y)

    @jit_inline
    def compute_backward(operands: PassOperands, scratch: TileScratch, span: MemoryRange) -> None:
        x = load_block(operands.x, span)
        grad = load_block(operands.grad, span)
        z = _compute_preactivation(x, operands, scratch.norm, span)
        base_value, base_slope = evaluate_base(z)
        if operands.has_gate:
            store_block(operands.grad_gate, span, grad * (evaluate_curve(z, scratch) + base_value))
            grad = grad * load_block(operands.gate, span)
        grad = grad * (differentiate_curve(z, grad, scratch) + base_slope)
        if operands.has_grad_preactivation:
            store_block(operands.grad_preactivation, span, grad)
        if operands.has_norm:
            add_to_entry(scratch.norm_sums, 0, grad)
            add_to_entry(scratch.norm_sums, 1, grad * _standardize_input(x, scratch.norm))
            grad = grad * load_entry(scratch.norm, SCALE)
        if operands.has_output:
            store_block(operands.output, span, grad)

    return {"forward": compute_forward, "backward": compute_backward}


@jit_inline
def _accumulate_statistics(operands: PassOperands, scratch: TileScratch, span: MemoryRange) -> None:
    centered = load_block(operands.x, span) - load_entry(scratch.norm, MEAN)
    deviations = simd.cast_to_float64(where(memory.is_in_range(span), centered, 0))
    sums = memory.cast_to_pointer(scratch.norm_sums, np.float64)
    add_to_entry(sums, 0, deviations)
    add_to_entry(sums, 1, deviations * deviations)


@jit_inline
def _compute_norm_backward(operands: PassOperands, scratch: TileScratch, span: MemoryRange) -> None:
    norm = scratch.norm
    grad = load_block(operands.grad, span)
    x = load_block(operands.x, span)
    weighted = _standardize_input(x, norm) * load_entry(norm, GRAD_WEIGHT)
    # The gradient that flows through the batch statistics cancels this component of `grad`.
    projection = (load_entry(norm, GRAD_BIAS) + weighted) * operands.inverse_count
    store_block(operands.output, span, (grad - projection) * load_entry(norm, SCALE))


@jit_inline
def _compute_preactivation(
    x: Block, operands: PassOperands, norm: Pointer, span: MemoryRange
) -> Block:
    """Return `norm(x) + residual`."""
    if operands.has_norm:
        # Folding the mean into the bias would save a subtraction, but lose digits if it is large.
        x = (x - load_entry(norm, MEAN)) * load_entry(norm, SCALE) + load_entry(norm, BIAS)
    if operands.has_residual:
        x = x + load_block(operands.residual, span)
    return x


@jit_inline
def _standardize_input(x: Block, norm: Pointer) -> Block:
    return (x - load_entry(norm, MEAN)) * load_entry(norm, INVERSE_STD)


@jit_inline
def _clamp_in_constant_tails(z: Block, scratch: TileScratch) -> Block:
    """Make `z` finite where the curve is constant, so that 0 * z is 0. NaN is preserved."""
    trailing_entry = scratch.piece_count * (scratch.term_count + 1)
    min_input = load_entry(scratch.table, trailing_entry + MIN_INPUT)
    max_input = load_entry(scratch.table, trailing_entry + MAX_INPUT)
    z = where(z < min_input, min_input, z)
    return where(max_input < z, max_input, z)


@jit_inline
def _scan_values(z: Block, scratch: TileScratch) -> Block:
    """Select among the values of the pieces. An AVX2 select is slow, but tests a sign for free."""
    table = scratch.table
    z = z + 0.0  # otherwise -0.0 would be left of a knot at 0
    y = load_entry(table, 1) + load_entry(table, 2) * (z - load_entry(table, 0))
    for piece in range(1, scratch.piece_count):
        t = z - load_entry(table, 3 * piece)
        value = load_entry(table, 3 * piece + 1) + load_entry(table, 3 * piece + 2) * t
        y = where(simd.has_sign_bit(t), y, value)
    return y


@jit_inline
def _scan_coefficients(z: Block, scratch: TileScratch) -> Block:
    """Select the coefficients of each element's piece, and then evaluate once."""
    table = scratch.table
    origin, value, slope = load_entry(table, 0), load_entry(table, 1), load_entry(table, 2)
    for piece in range(1, scratch.piece_count):
        knot = load_entry(table, 3 * piece)
        is_past_knot = invert_mask(z < knot)
        origin = where(is_past_knot, knot, origin)
        value = where(is_past_knot, load_entry(table, 3 * piece + 1), value)
        slope = where(is_past_knot, load_entry(table, 3 * piece + 2), slope)
    return value + slope * (z - origin)


# The two functions give bitwise identical results.
_evaluate_by_scan = _scan_coefficients if simd.HAS_AVX512 else _scan_values


@jit_inline
def _differentiate_by_scan(z: Block, grad: Block, scratch: TileScratch) -> Block:
    """Accumulate the moments of `grad`, and return the slope at `z`.

    To save arithmetic, the moments are about the middle knot, and those of an inner piece include
    the later inner pieces. The end pieces are separate, so that an outlier affects no other piece.
    """
    table, moments, piece_count = scratch.table, scratch.moments, scratch.piece_count
    t = z - load_entry(table, 3 * (piece_count // 2))
    slope = load_entry(table, 2)
    if piece_count == 1:
        add_to_entry(moments, 0, grad)
        add_to_entry(moments, 1, grad * t)
        return slope
    memory.add_masked_moments(moments, 0, z < load_entry(table, 3), grad, t)
    is_in_last_piece = invert_mask(z < load_entry(table, 3 * (piece_count - 1)))
    memory.add_masked_moments(moments, 2 * (piece_count - 1), is_in_last_piece, grad, t)
    inner_grad = where(is_in_last_piece, 0.0, grad)
    for piece in range(1, piece_count - 1):
        is_past_knot = invert_mask(z < load_entry(table, 3 * piece))
        memory.add_masked_moments(moments, 2 * piece, is_past_knot, inner_grad, t)
        slope = where(is_past_knot, load_entry(table, 3 * piece + 2), slope)
    return where(is_in_last_piece, load_entry(table, 3 * piece_count - 1), slope)


@jit_inline
def _evaluate_by_lookup(z: Block, scratch: TileScratch) -> Block:
    _, t, c0, c1, c2, c3 = _gather_pieces(z, scratch)
    if scratch.term_count == 4:
        c2 = c2 + c3 * t
    if scratch.term_count >= 3:
        c1 = c1 + c2 * t
    return c0 + c1 * t


@jit_inline
def _differentiate_by_lookup(z: Block, grad: Block, scratch: TileScratch) -> Block:
    """Accumulate the moments of `grad`, and return the slope at `z`."""
    row_offset, t, _, c1, c2, c3 = _gather_pieces(z, scratch)
    # The unused elements of a row repeat earlier moments, which saves shuffles.
    moment1 = grad * t
    if scratch.term_count == 2:
        memory.scatter_add_rows(scratch.moments, row_offset, (grad, moment1, grad, moment1))
        return c1
    moment2 = moment1 * t
    moment3 = moment2 * t if scratch.term_count == 4 else moment2
    memory.scatter_add_rows(scratch.moments, row_offset, (grad, moment1, moment2, moment3))
    return c1 + (2 * c2 + 3 * c3 * t if scratch.term_count == 4 else 2 * c2) * t


@jit_inline
def _gather_pieces(z: Block, scratch: TileScratch) -> tuple[Block, ...]:
    """Return the row offset, `t` and four coefficients of the piece of each element."""
    table, piece_count, row_copies = scratch.table, scratch.piece_count, scratch.row_copies
    step = scratch.term_count + 1
    lane = simd.get_lane_indices()
    if piece_count > MAX_COMPARISONS and table[(piece_count * step + IS_UNIFORM) * LANES] > 0:
        piece = _compute_uniform_piece(z, table, piece_count, step)
    else:
        piece = _search_piece(z, table, piece_count, step)
    row_offset = (piece * row_copies + lane % row_copies) * memory.ROW_SIZE
    knot, c0, c1, c2 = memory.gather_rows(scratch.rows, row_offset)
    c3 = c2
    if scratch.term_count == 4:  # the row has no room for this coefficient
        c3 = memory.gather_elements(table, (piece * step + 4) * LANES + lane)
    return row_offset, z - knot, c0, c1, c2, c3


@jit_inline
def _compute_uniform_piece(z: Block, table: Pointer, piece_count: int, step: int) -> Block:
    """Map `z` to the index of the nearest knot, and then compare it with that knot."""
    scale = load_entry(table, piece_count * step + INDEX_SCALE)
    shift = load_entry(table, piece_count * step + INDEX_SHIFT)
    position = (z - load_entry(table, step)) * scale + shift
    position = where(position < piece_count - 1, position, piece_count - 1)  # also replaces NaN
    index = simd.truncate_to_int32(where(position < 1, 1, position))
    knot = memory.gather_elements(table, index * (step * LANES) + simd.get_lane_indices())
    return where(z < knot, index - 1, index)


@jit_inline
def _search_piece(z: Block, table: Pointer, piece_count: int, step: int) -> Block:
    """Compare `z` with every (2^bisection_count)-th knot, and then bisect between two of those."""
    lane = simd.get_lane_indices()
    bisection_count = 0
    while piece_count > MAX_COMPARISONS << bisection_count:
        bisection_count += 1
    comparison_count = (piece_count - 1) >> bisection_count
    piece = lane * 0 + comparison_count
    for index in range(1, comparison_count + 1):
        piece = where(z < load_entry(table, (index << bisection_count) * step), piece - 1, piece)
    piece = piece * (1 << bisection_count)
    for bisection in range(bisection_count):
        middle = piece + (1 << bisection_count - 1 - bisection)
        middle = where(middle < piece_count, middle, piece_count - 1)
        knot = memory.gather_elements(table, middle * (step * LANES) + lane)
        piece = where(z < knot, piece, middle)
    return piece
