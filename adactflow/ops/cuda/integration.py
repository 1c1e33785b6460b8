"""Convert a table of the "integral" form to polynomials, and backpropagate through that.

A program processes a (ROWS, COLUMNS) tile of piece and channel indices. The arithmetic is that of
`tables.expand_tables`.
"""

import triton
import triton.language as tl

FACTORIALS = tl.constexpr((1, 1, 2, 6))


@triton.jit(do_not_specialize=["channel_count"])
def integrate_kernel(
    knots_ptr: tl.tensor,
    coefficients_ptr: tl.tensor,
    start_ptr: tl.tensor,
    derivatives_ptr: tl.tensor,
    out_knots_ptr: tl.tensor,
    out_table_ptr: tl.tensor,
    channel_count: tl.tensor,
    PIECES: tl.constexpr,
    TERMS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    KNOT_CHANNEL_STRIDE: tl.constexpr,
    KNOT_STRIDE: tl.constexpr,
    COEFFICIENT_CHANNEL_STRIDE: tl.constexpr,
    PIECE_STRIDE: tl.constexpr,
    DERIVATIVE_CHANNEL_STRIDE: tl.constexpr,
) -> None:
    """Store knots as (PIECES + 1, channels), and polynomials as (PIECES, TERMS, channels)."""
    piece, channel, channel_mask, inner_mask = _locate_tile(channel_count, PIECES, ROWS, COLUMNS)
    first_knot, knot, width = _load_knots(
        knots_ptr + channel * KNOT_CHANNEL_STRIDE, piece, channel_mask, PIECES, KNOT_STRIDE
    )
    pointers = out_knots_ptr + piece * channel_count + channel
    tl.store(pointers, knot, channel_mask & (piece <= PIECES))
    offset = channel * COEFFICIENT_CHANNEL_STRIDE + (piece - 1) * PIECE_STRIDE
    highest_derivative = tl.load(coefficients_ptr + offset, inner_mask, other=0.0)
    if start_ptr is not None:
        highest_derivative += tl.load(start_ptr + offset, inner_mask, other=0.0)

    knot_derivatives = (highest_derivative,)
    origin_derivatives = ()
    for order in tl.static_range(TERMS - 2, -1, -1):
        derivative_ptr = derivatives_ptr + channel * DERIVATIVE_CHANNEL_STRIDE + order
        origin_derivatives = (tl.load(derivative_ptr, channel_mask),) + origin_derivatives
        increments = _sum_taylor_series(knot_derivatives, width, 1) * width
        exclusive_sum = tl.cumsum(increments, 0) - increments
        derivative = exclusive_sum + _sum_taylor_series(origin_derivatives, first_knot, 0)
        knot_derivatives = (derivative,) + knot_derivatives
    for power in tl.static_range(TERMS):
        pointers = out_table_ptr + (piece * TERMS + power) * channel_count + channel
        coefficient = knot_derivatives[power] / FACTORIALS[power]
        tl.store(pointers, coefficient, channel_mask & (piece < PIECES))


@triton.jit(do_not_specialize=["channel_count"])
def integrate_backward_kernel(
    knots_ptr: tl.tensor,
    grad_table_ptr: tl.tensor,
    grad_coefficients_ptr: tl.tensor,
    grad_derivatives_ptr: tl.tensor,
    channel_count: tl.tensor,
    PIECES: tl.constexpr,
    TERMS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    KNOT_CHANNEL_STRIDE: tl.constexpr,
    KNOT_STRIDE: tl.constexpr,
) -> None:
    """Apply the transpose of `integrate_kernel` to a (channels, PIECES, TERMS) gradient."""
    piece, channel, channel_mask, inner_mask = _locate_tile(channel_count, PIECES, ROWS, COLUMNS)
    first_knot, _, width = _load_knots(
        knots_ptr + channel * KNOT_CHANNEL_STRIDE, piece, channel_mask, PIECES, KNOT_STRIDE
    )
    # These hold the gradients of the increments, and of the value at the first knot, of each order
    # so far. The highest order comes first.
    grad_increments, grad_first_values = (), ()
    for order in tl.static_range(TERMS):
        pointers = grad_table_ptr + (channel * PIECES + piece) * TERMS + order
        grad = tl.load(pointers, channel_mask & (piece < PIECES), other=0.0) / FACTORIALS[order]
        if order > 0:
            grad += _sum_taylor_series(grad_increments, width, 1) * width
        if order == TERMS - 1:
            tl.store(grad_coefficients_ptr + channel * (PIECES - 2) + piece - 1, grad, inner_mask)
        else:
            grad_increments = (tl.cumsum(grad, 0, reverse=True) - grad,) + grad_increments
            grad_first_values = (tl.sum(grad, 0, keep_dims=True),) + grad_first_values
            result = _sum_taylor_series(grad_first_values, first_knot, 0)
            tl.store(grad_derivatives_ptr + channel * (TERMS - 1) + order, result, channel_mask)


@triton.jit
def _locate_tile(
    channel_count: tl.tensor, PIECES: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tuple:
    """Return the piece and channel indices, the channel mask, and the mask without the tails."""
    piece = tl.arange(0, ROWS).to(tl.int64)[:, None]
    channel = tl.program_id(0).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    channel_mask = channel < channel_count
    return piece, channel, channel_mask, channel_mask & (piece > 0) & (piece < PIECES - 1)


@triton.jit
def _load_knots(
    knots_ptr: tl.tensor,
    piece: tl.tensor,
    channel_mask: tl.tensor,
    PIECES: tl.constexpr,
    STRIDE: tl.constexpr,
) -> tl.tuple:
    """Return the first knot, and the start and width of each piece. The tails have zero width."""
    start_index = tl.minimum(tl.maximum(piece - 1, 0), PIECES - 2)
    start = tl.load(knots_ptr + start_index * STRIDE, channel_mask, other=0.0)
    end = tl.load(knots_ptr + tl.minimum(piece, PIECES - 2) * STRIDE, channel_mask, other=0.0)
    return tl.load(knots_ptr, channel_mask, other=0.0), start, end - start


@triton.jit
def _sum_taylor_series(derivatives: tl.tuple, step: tl.tensor, SHIFT: tl.constexpr) -> tl.tensor:
    """Sum derivatives[i] * step^i / (i + SHIFT)!, for a SHIFT of 0 or 1."""
    result = derivatives[len(derivatives) - 1]
    for index in tl.static_range(len(derivatives) - 2, -1, -1):
        result = derivatives[index] + result * step / (index + 1 + SHIFT)
    return result
