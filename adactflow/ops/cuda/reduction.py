"""Reduce the partial sums of the programs, of shape (chunks, entries, channels, columns per curve).

`torch.sum` launches few blocks for that shape, and takes up to a tenth of the backward pass.
"""

import triton
import triton.language as tl

from adactflow.ops.cuda.curves import upcast_half


@triton.jit(
    do_not_specialize=["chunk_count", "channel_count"], do_not_specialize_on_alignment=["knots_ptr"]
)
def reduce_gradients_kernel(
    partials_ptr: tl.tensor,
    knots_ptr: tl.tensor,
    grad_table_ptr: tl.tensor,
    grad_weight_ptr: tl.tensor,
    grad_bias_ptr: tl.tensor,
    chunk_count: tl.tensor,
    channel_count: tl.tensor,
    COLUMNS_PER_CURVE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    CURVE_ENTRIES: tl.constexpr,
    NORM_ENTRIES: tl.constexpr,
    HAS_KNOT_VALUES: tl.constexpr,
    KNOT_CHANNEL_STRIDE: tl.constexpr,
    KNOT_STRIDE: tl.constexpr,
) -> None:
    """Store the gradients of the table and of the norm, if any. A program computes one output.

    With HAS_KNOT_VALUES, the entries are the moments of the linear pieces between the knots.
    """
    TABLE_OUTPUTS: tl.constexpr = CURVE_ENTRIES // 2 + 1 if HAS_KNOT_VALUES else CURVE_ENTRIES
    OUTPUTS: tl.constexpr = TABLE_OUTPUTS + min(NORM_ENTRIES, 2)
    ENTRIES: tl.constexpr = CURVE_ENTRIES + NORM_ENTRIES
    output = tl.program_id(0) % OUTPUTS
    channel = tl.program_id(0).to(tl.int64) // OUTPUTS * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    channel_mask = channel < channel_count
    partials = (partials_ptr, chunk_count, channel_count, channel)
    if output < TABLE_OUTPUTS:
        if HAS_KNOT_VALUES:
            # A knot value is the right end of one piece, and the left end of the next.
            # `&` would fail in the interpreter, which broadcasts a scalar bool as int32.
            has_left = tl.where(output > 0, channel_mask, False)
            has_right = tl.where(output < TABLE_OUTPUTS - 1, channel_mask, False)
            knot_ptr = knots_ptr + channel * KNOT_CHANNEL_STRIDE + output * KNOT_STRIDE
            knot = tl.load(knot_ptr, channel_mask, other=0.0)
            left_knot = tl.load(knot_ptr - KNOT_STRIDE, has_left)
            left_factor = tl.where(has_left, 1 / (knot - left_knot), 0.0)
            right_knot = tl.load(knot_ptr + KNOT_STRIDE, has_right)
            right_factor = tl.where(has_right, 1 / (knot - right_knot), 0.0)
            terms = (
                (2 * output, has_right, 1),
                (2 * output - 1, has_left, left_factor),
                (2 * output + 1, has_right, right_factor),
            )
        else:
            terms = ((output, channel_mask, 1),)
        result = _sum_partials(partials, terms, ENTRIES, COLUMNS_PER_CURVE, ROWS)
        tl.store(grad_table_ptr + channel * TABLE_OUTPUTS + output, result, channel_mask)
    elif grad_bias_ptr is not None:
        norm_output = output - TABLE_OUTPUTS  # 0 for the bias, 1 for the weight
        group_terms = ()
        for first_entry in tl.static_range(CURVE_ENTRIES, ENTRIES, 2):
            group_terms += ((first_entry + norm_output, channel_mask, 1),)
        result = _sum_partials(partials, group_terms, ENTRIES, COLUMNS_PER_CURVE, ROWS)
        out_ptr = grad_bias_ptr if norm_output == 0 else grad_weight_ptr
        tl.store(out_ptr + channel, result, channel_mask)


@triton.jit(
    do_not_specialize=["chunk_count", "channel_count", "count", "inner_size"],
    do_not_specialize_on_alignment=["running_mean_ptr", "running_variance_ptr", "batch_count_ptr"],
)
def reduce_statistics_kernel(
    partials_ptr: tl.tensor,
    x_ptr: tl.tensor,
    running_mean_ptr: tl.tensor,
    running_variance_ptr: tl.tensor,
    batch_count_ptr: tl.tensor,
    mean_ptr: tl.tensor,
    variance_ptr: tl.tensor,
    momentum: tl.float64,
    count: tl.tensor,
    inner_size: tl.tensor,
    chunk_count: tl.tensor,
    channel_count: tl.tensor,
    COLUMNS_PER_CURVE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Reduce the sums of `statistics_kernel` to means and variances, and update their averages."""
    channel = tl.program_id(0).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    channel_mask = channel < channel_count
    partials = (partials_ptr, chunk_count, channel_count, channel)
    origin = upcast_half(tl.load(x_ptr + channel * inner_size, channel_mask)).to(tl.float64)
    count = count.to(tl.float64)
    sum_d = _sum_partials(partials, ((0, channel_mask, 1),), 2, COLUMNS_PER_CURVE, ROWS)
    mean_deviation = sum_d / count
    sum_d2 = _sum_partials(partials, ((1, channel_mask, 1),), 2, COLUMNS_PER_CURVE, ROWS)
    variance = sum_d2 / count - mean_deviation * mean_deviation
    tl.store(mean_ptr + channel, origin + mean_deviation, channel_mask)
    tl.store(variance_ptr + channel, variance, channel_mask)
    if batch_count_ptr is not None:
        unbiased = variance * count / (count - 1)
        _update_average(running_mean_ptr + channel, origin + mean_deviation, momentum, channel_mask)
        _update_average(running_variance_ptr + channel, unbiased, momentum, channel_mask)
        if tl.program_id(0) == 0:
            batch_count = tl.load(batch_count_ptr)
            tl.debug_barrier()
            tl.store(batch_count_ptr, batch_count + 1)


@triton.jit
def _update_average(
    pointers: tl.tensor, value: tl.tensor, momentum: tl.tensor, mask: tl.tensor
) -> None:
    average = tl.load(pointers, mask).to(tl.float64)
    tl.debug_barrier()  # several warps hold each value, and all must load it before one stores it
    tl.store(pointers, average + (value - average) * momentum, mask)


@triton.jit
def _sum_partials(
    partials: tl.tuple,
    terms: tl.tuple,
    ENTRIES: tl.constexpr,
    COLUMNS_PER_CURVE: tl.constexpr,
    ROWS: tl.constexpr,
) -> tl.tensor:
    """Sum each channel over the chunks and the `terms`, each of which is (entry, mask, factor)."""
    partials_ptr, chunk_count, channel_count, channel = partials
    result = tl.zeros((ROWS, channel.shape[1]), partials_ptr.dtype.element_ty)
    for first_row in range(0, chunk_count * COLUMNS_PER_CURVE, ROWS):
        row = first_row + tl.arange(0, ROWS)[:, None]
        for index in tl.static_range(len(terms)):
            term_entry, term_mask, factor = terms[index]
            entry = (row // COLUMNS_PER_CURVE).to(tl.int64) * ENTRIES + term_entry
            entry_ptr = partials_ptr + (entry * channel_count + channel) * COLUMNS_PER_CURVE
            pointers = entry_ptr + row % COLUMNS_PER_CURVE
            mask = (row < chunk_count * COLUMNS_PER_CURVE) & term_mask
            result += tl.load(pointers, mask, other=0.0) * factor
    return tl.sum(result, 0, keep_dims=True)
