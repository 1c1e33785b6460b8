"""BatchNorm in Triton: its parameters, and the "statistics" and "norm_backward" passes."""

import triton
import triton.language as tl

from adactflow.ops.cuda import indexing
from adactflow.ops.cuda.curves import upcast_half
from adactflow.ops.cuda.indexing import advance_cursor, load_for_lanes


@triton.jit
def load_norm(
    mean_ptr: tl.tensor,
    variance_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    channel: tl.tensor,
    LANES: tl.constexpr,
    EPS: tl.constexpr,
) -> tl.tuple:
    """Return the mean, scale, bias and inverse standard deviation of each thread."""
    variance = load_for_lanes(variance_ptr + channel, LANES)
    inverse_std = 1 / tl.sqrt(variance + tl.full((), EPS, variance.dtype))
    scale = load_for_lanes(weight_ptr + channel, LANES) * inverse_std
    mean = load_for_lanes(mean_ptr + channel, LANES)
    return mean, scale, load_for_lanes(bias_ptr + channel, LANES), inverse_std


@triton.jit(do_not_specialize=["length", "inner_size", "chunk_length"])
def statistics_kernel(
    x_ptr: tl.tensor,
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
) -> None:
    """Store float64 partial sums of d and d^2, where d is x minus the first element of its channel.

    Float64 is slow on most GPUs. A thread therefore sums in the compute dtype, about the first
    element that it loads, and shifts its sums at the end.
    """
    width = tl.cast(width_in_units, tl.int64) * WIDTH_UNIT
    chunk, first_column = indexing.locate_program(tl.program_id(0), width, COLUMNS)
    cursor, vector_count, lane, column_mask = indexing.create_cursor(
        chunk, first_column, length, inner_size, chunk_length, width,
        WIDTH_UNIT, IS_PLANAR, COLUMNS, LANES,
    )  # fmt: skip
    first_element = tl.load(
        x_ptr + cursor[0] * VECTOR_SIZE, column_mask & (lane < vector_count), other=0.0
    )
    thread_origin = upcast_half(first_element)[:, None]
    sum_d, sum_d2 = tl.zeros_like(thread_origin), tl.zeros_like(thread_origin)
    for position in range(0, vector_count, LANES * UNROLL):
        indices, cursor = advance_cursor(
            cursor, inner_size, width, IS_PLANAR, LANES, VECTOR_SIZE, UNROLL
        )
        for step in tl.static_range(UNROLL):
            mask = (column_mask & (lane < vector_count - position - step * LANES))[:, None]
            x = upcast_half(tl.load(x_ptr + indices[step], mask, other=0.0))
            d = tl.where(mask, x - thread_origin, 0.0)
            sum_d += tl.sum(d, 1, keep_dims=True)
            sum_d2 += tl.sum(d * d, 1, keep_dims=True)

    columns = first_column + tl.arange(0, COLUMNS)
    channel = tl.minimum(columns, width - 1) // COLUMNS_PER_CURVE
    origin = load_for_lanes(
        x_ptr + channel * (inner_size.to(tl.int64) * VECTOR_SIZE * COLUMNS_PER_CURVE), LANES
    )
    shift = thread_origin.to(tl.float64) - upcast_half(origin).to(tl.float64)
    count = ((vector_count - lane + LANES - 1) // LANES * VECTOR_SIZE).to(tl.float64)[:, None]
    shifted_sum = sum_d.to(tl.float64) + count * shift
    sums = (shifted_sum, sum_d2.to(tl.float64) + shift * (sum_d.to(tl.float64) + shifted_sum))
    indexing.store_partial_sums(partials_ptr + chunk * 2 * width, sums, columns, width)


@triton.jit(
    do_not_specialize=["count", "length", "inner_size", "chunk_length"],
    do_not_specialize_on_alignment=["mean_ptr", "variance_ptr", "weight_ptr"],
)
def norm_backward_kernel(
    x_ptr: tl.tensor,
    mean_ptr: tl.tensor,
    variance_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    grad_weight_ptr: tl.tensor,
    grad_bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    count: tl.tensor,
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
    EPS: tl.constexpr,
) -> None:
    """Store the gradient of x, including the batch statistics. `out_ptr` may equal `grad_ptr`."""
    width = tl.cast(width_in_units, tl.int64) * WIDTH_UNIT
    chunk, first_column = indexing.locate_program(tl.program_id(0), width, COLUMNS)
    cursor, vector_count, lane, column_mask = indexing.create_cursor(
        chunk, first_column, length, inner_size, chunk_length, width,
        WIDTH_UNIT, IS_PLANAR, COLUMNS, LANES,
    )  # fmt: skip
    channel = tl.minimum(first_column + tl.arange(0, COLUMNS), width - 1) // COLUMNS_PER_CURVE
    # This pass needs no bias, so `load_norm` loads the gradient of the bias instead.
    mean, scale, grad_bias, inverse_std = load_norm(
        mean_ptr, variance_ptr, weight_ptr, grad_bias_ptr, channel, LANES, EPS
    )
    grad_weight = load_for_lanes(grad_weight_ptr + channel, LANES)
    offset = grad_bias / count.to(mean.dtype)
    slope = grad_weight * inverse_std / count.to(mean.dtype)
    for position in range(0, vector_count, LANES * UNROLL):
        indices, cursor = advance_cursor(
            cursor, inner_size, width, IS_PLANAR, LANES, VECTOR_SIZE, UNROLL
        )
        masks, operands = (), ()
        # All the loads come first, because the compiler cannot move them past an aliasing store.
        for step in tl.static_range(UNROLL):
            masks += (column_mask & (lane < vector_count - position - step * LANES),)
            operands += indexing.load_operands((x_ptr, grad_ptr), (indices[step],), masks[step])
        for step in tl.static_range(UNROLL):
            x, grad = operands[step]
            projection = tl.fma(x.to(mean.dtype) - mean, slope, offset)
            out = (grad.to(mean.dtype) - projection) * scale
            tl.store(out_ptr + indices[step], out, masks[step][:, None])
