"""The Triton kernel of the forward and the backward pass.

A thread holds the curve of its channel in registers, and accumulates the gradient of the curve
there. Each program stores one partial sum, and `reduce_gradients_kernel` adds those in a fixed
order. No atomics are used, so the results are bitwise reproducible.

Scalar arguments are annotated `tl.tensor`, because Triton treats `int` as 32 bits.
"""

import triton
import triton.language as tl

from adactflow.ops.cuda import curves, indexing
from adactflow.ops.cuda.indexing import advance_cursor, load_operands, store_partial_sums
from adactflow.ops.cuda.norm import load_norm


@triton.jit(
    do_not_specialize=["length", "inner_size", "chunk_length"],
    do_not_specialize_on_alignment=[
        "knots_ptr", "coefficients_ptr", "start_ptr",
        "mean_ptr", "variance_ptr", "weight_ptr", "bias_ptr",
    ],
)  # fmt: skip
def piecewise_kernel(
    x_ptr: tl.tensor,
    knots_ptr: tl.tensor,
    coefficients_ptr: tl.tensor,
    start_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    gate_ptr: tl.tensor,
    mean_ptr: tl.tensor,
    variance_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    out_ptr: tl.tensor,
    grad_z_ptr: tl.tensor,
    grad_gate_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    length: tl.tensor,
    inner_size: tl.tensor,
    chunk_length: tl.tensor,
    width_in_units: tl.tensor,
    WIDTH_UNIT: tl.constexpr,
    COLUMNS_PER_CURVE: tl.constexpr,
    IS_PLANAR: tl.constexpr,
    COLUMNS: tl.constexpr,
    LANES: tl.constexpr,
    VECTOR_SIZE: tl.constexpr,
    UNROLL: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    PIECES_PER_ORIGIN: tl.constexpr,
    PIECES: tl.constexpr,
    TERMS: tl.constexpr,
    HAS_KNOT_VALUES: tl.constexpr,
    BASE: tl.constexpr,
    KNOT_CHANNEL_STRIDE: tl.constexpr,
    KNOT_STRIDE: tl.constexpr,
    COEFFICIENT_CHANNEL_STRIDE: tl.constexpr,
    PIECE_STRIDE: tl.constexpr,
    TERM_STRIDE: tl.constexpr,
    EPS: tl.constexpr,
) -> None:
    """Run the forward pass, or the backward pass if `grad_ptr` is not None.

    `PiecewiseInputs`, `ThreadIndexing` and `CudaTiling` define the arguments. An absent tensor is
    None. `out_ptr` receives y or the gradient of x, and `grad_z_ptr` that of the preactivation.
    """
    GROUP_COUNT: tl.constexpr = (PIECES + GROUP_SIZE - 1) // GROUP_SIZE
    HAS_GRAD: tl.constexpr = grad_ptr is not None
    HAS_RESIDUAL: tl.constexpr = residual_ptr is not None
    HAS_GATE: tl.constexpr = gate_ptr is not None
    program = tl.program_id(0)
    width = tl.cast(width_in_units, tl.int64) * WIDTH_UNIT
    chunk, first_column = indexing.locate_program(program // GROUP_COUNT, width, COLUMNS)
    first_piece = 0
    if GROUP_COUNT > 1:
        # The last group overlaps the previous one. That repeats some stores, but needs no masks.
        first_piece = tl.minimum(program % GROUP_COUNT * GROUP_SIZE, PIECES - GROUP_SIZE)
    cursor, vector_count, lane, column_mask = indexing.create_cursor(
        chunk, first_column, length, inner_size, chunk_length, width,
        WIDTH_UNIT, IS_PLANAR, COLUMNS, LANES,
    )  # fmt: skip

    sources = (x_ptr,)
    if HAS_GRAD:
        sources += (grad_ptr,)
    if HAS_RESIDUAL:
        sources += (residual_ptr,)
    if HAS_GATE:
        sources += (gate_ptr,)
    # Unrolled steps share one mask, because a thread has only seven predicate registers.
    unrolled_count = vector_count if UNROLL == 1 else vector_count - vector_count % (LANES * UNROLL)
    indices = advance_cursor(cursor, inner_size, width, IS_PLANAR, LANES, VECTOR_SIZE, UNROLL)[0]
    operands = load_operands(sources, indices, column_mask & (lane < unrolled_count))

    columns = first_column + tl.arange(0, COLUMNS)
    channel = tl.minimum(columns, width - 1) // COLUMNS_PER_CURVE
    knots_ptr += channel * KNOT_CHANNEL_STRIDE
    first_knot_ptr = knots_ptr + first_piece * KNOT_STRIDE
    table_offset = channel * COEFFICIENT_CHANNEL_STRIDE + first_piece * PIECE_STRIDE
    curve, moments = curves.load_curve(
        first_knot_ptr, coefficients_ptr, start_ptr, table_offset, KNOT_STRIDE, PIECE_STRIDE,
        TERM_STRIDE, HAS_KNOT_VALUES, LANES, GROUP_SIZE, TERMS, PIECES_PER_ORIGIN,
    )  # fmt: skip
    group = None
    if GROUP_COUNT > 1:
        # The pieces from this knot on are in no earlier group.
        knot_offset = program % GROUP_COUNT * GROUP_SIZE * KNOT_STRIDE
        exclusive_start = indexing.load_for_lanes(knots_ptr + knot_offset, LANES)
        # This is a per-thread tensor, because the interpreter broadcasts a scalar bool as int32.
        first_pieces = first_piece + tl.zeros(exclusive_start.shape, tl.int32)
        group = (first_pieces == 0, first_pieces + GROUP_SIZE == PIECES, exclusive_start)
    norm = None
    if mean_ptr is not None:
        norm = load_norm(mean_ptr, variance_ptr, weight_ptr, bias_ptr, channel, LANES, EPS)
    sums = (moments, (moments[0][0], moments[0][0]))  # all the moments are still zero

    for position in range(0, unrolled_count, LANES * UNROLL):
        indices, cursor = advance_cursor(
            cursor, inner_size, width, IS_PLANAR, LANES, VECTOR_SIZE, UNROLL
        )
        # Issue the loads of the next iteration first, so that they overlap with the arithmetic.
        next_indices = advance_cursor(
            cursor, inner_size, width, IS_PLANAR, LANES, VECTOR_SIZE, UNROLL
        )[0]
        next_mask = column_mask & (lane < unrolled_count - position - LANES * UNROLL)
        next_operands = load_operands(sources, next_indices, next_mask)
        mask = column_mask & (lane < unrolled_count - position) if UNROLL == 1 else column_mask
        sums = _process_operands(
            out_ptr, grad_z_ptr, grad_gate_ptr, indices, mask, operands, sums,
            curve, group, norm, PIECES_PER_ORIGIN, BASE, HAS_GRAD, HAS_RESIDUAL, HAS_GATE,
        )  # fmt: skip
        operands = next_operands
    if UNROLL > 1:
        for position in range(unrolled_count, vector_count, LANES):
            index, cursor = advance_cursor(
                cursor, inner_size, width, IS_PLANAR, LANES, VECTOR_SIZE, 1
            )
            mask = column_mask & (lane < vector_count - position)
            tail_operands = load_operands(sources, index, mask)
            sums = _process_operands(
                out_ptr, grad_z_ptr, grad_gate_ptr, index, mask, tail_operands, sums,
                curve, group, norm, PIECES_PER_ORIGIN, BASE, HAS_GRAD, HAS_RESIDUAL, HAS_GATE,
            )  # fmt: skip

    if HAS_GRAD:
        # A chunk has the moments of the curve, and then two norm sums for each group.
        NORM_ENTRIES: tl.constexpr = 0 if mean_ptr is None else 2 * GROUP_COUNT
        partials_ptr += chunk * (PIECES * TERMS + NORM_ENTRIES) * width
        moments, norm_sums = sums
        moments = curves.localize_moments(moments, curve, PIECES_PER_ORIGIN)
        store_partial_sums(partials_ptr + first_piece * TERMS * width, moments, columns, width)
        if mean_ptr is not None:
            partials_ptr += (PIECES * TERMS + 2 * (program % GROUP_COUNT)) * width
            _, _, _, inverse_std = norm
            norm_gradients = (norm_sums[0], norm_sums[1] * inverse_std)
            store_partial_sums(partials_ptr, norm_gradients, columns, width)


@triton.jit
def _process_operands(
    out_ptr: tl.tensor,
    grad_z_ptr: tl.tensor,
    grad_gate_ptr: tl.tensor,
    indices: tl.tuple,
    mask: tl.tensor,
    operands: tl.tuple,
    sums: tl.tuple,
    curve: tl.tuple,
    group: tl.tuple,
    norm: tl.tuple,
    PIECES_PER_ORIGIN: tl.constexpr,
    BASE: tl.constexpr,
    HAS_GRAD: tl.constexpr,
    HAS_RESIDUAL: tl.constexpr,
    HAS_GATE: tl.constexpr,
) -> tl.tuple:
    """Store the outputs for the loaded `operands`, and return the updated `sums`.

    `sums` are the moments of the curve, and the sums of grad_z and grad_z * (x - mean) for the
    norm, where z is the input of the curve. `group` is None if `curve` has all the pieces.
    """
    knots = curve[0]
    moments, norm_sums = sums
    if norm is not None:
        mean, scale, bias, _ = norm
    if group is not None:
        is_first_group, is_last_group, exclusive_start = group
    for step in tl.static_range(len(indices)):
        values = operands[step]  # x, and then the grad, the residual and the gate, if present
        index = indices[step]
        z = curves.upcast_half(values[0])
        store_mask = mask[:, None]
        if norm is not None:
            centered = z - mean
            z = tl.fma(centered, scale, bias)
        if HAS_RESIDUAL:
            z += values[2 if HAS_GRAD else 1].to(z.dtype)
        if HAS_GATE:
            gate = values[len(values) - 1].to(z.dtype)
        if group is not None:
            store_mask &= ~(z < knots[0]) | is_first_group
            store_mask &= (z < knots[len(knots) - 1]) | is_last_group
        if BASE is not None:
            base, base_slope = curves.evaluate_base(BASE, z)
        if HAS_GATE or not HAS_GRAD:
            y = curves.evaluate_curve(z, curve)
            if BASE is not None:
                y += base

        if HAS_GRAD:
            grad = values[1].to(z.dtype)
            if HAS_GATE:
                tl.store(grad_gate_ptr + index, grad * y, store_mask)
                grad *= gate
            if group is not None:
                grad = tl.where(store_mask, grad, 0.0)
            out, moments = curves.differentiate_curve(z, grad, curve, moments, PIECES_PER_ORIGIN)
            if BASE is not None:
                out += grad * base_slope
            if grad_z_ptr is not None:
                tl.store(grad_z_ptr + index, out, store_mask)
            if norm is not None:
                summand = out
                if group is not None:  # the previous group has summed the overlapping pieces
                    summand = tl.where((z < exclusive_start) & ~is_first_group, 0.0, out)
                norm_sums = (
                    norm_sums[0] + tl.sum(summand, 1, keep_dims=True),
                    norm_sums[1] + tl.sum(summand * centered, 1, keep_dims=True),
                )
                out *= scale
        else:
            out = y * gate if HAS_GATE else y
        if out_ptr is not None:
            tl.store(out_ptr + index, out, store_mask)
    return moments, norm_sums
