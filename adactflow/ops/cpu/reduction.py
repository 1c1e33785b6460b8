"""Reduce the per-lane accumulators of the tiles to per-channel statistics and gradients.

Each worker has float64 sums for each channel: (piece_count, term_count) moments, and then the two
sums of the norm.
"""

import functools
from typing import Any

import numpy as np

from adactflow.ops.cpu.arguments import ArgumentRecord, KernelVariant
from adactflow.ops.cpu.compilation import jit_inline
from adactflow.ops.cpu.memory import ROW_SIZE, cast_to_pointer, offset_pointer, sum_entry
from adactflow.ops.cpu.scratch import FACTORIALS, TileScratch, load_statistics_origin
from adactflow.ops.cpu.simd import LANES, Pointer


@functools.cache
def make_reducers(variant: KernelVariant) -> tuple[Any, Any]:
    """Return the jitted functions that reduce the lanes of a tile, and the sums of the workers."""
    is_planar, uses_scan, term_count = variant.is_planar, variant.uses_scan, variant.term_count
    row_copies = variant.row_copies
    norm_sum_dtype = dtype = variant.compute_dtype
    if variant.pass_name == "statistics":
        write_outputs = _make_statistics_writer(getattr(np, variant.storage_dtype), dtype)
        norm_sum_dtype = np.float64
    else:
        write_outputs = _make_gradient_writer(dtype, uses_scan, term_count, variant.is_integral)

    @jit_inline
    def reduce_tile(args: ArgumentRecord, scratch: TileScratch, tile: int, worker: int) -> None:
        moment_count = scratch.piece_count * term_count
        norm_sums = cast_to_pointer(scratch.norm_sums, norm_sum_dtype)
        for lane in range(1 if is_planar else min(LANES, args.row_width - tile * LANES)):
            channel = np.int64(scratch.channels[lane])
            # Complete sums are consumed immediately, so all the channels reuse one buffer.
            sums = get_channel_sums(args, worker, 0 if args.has_complete_sums else channel)
            if args.has_complete_sums:
                fill_zeros(sums, args.sums_per_channel)
            if uses_scan:
                _add_lane_sums(sums, scratch.moments, moment_count, lane, is_planar)
            else:
                for copy in range(row_copies) if is_planar else range(lane, lane + 1):
                    for piece in range(scratch.piece_count):
                        row = (piece * row_copies + copy) * ROW_SIZE
                        for power in range(term_count):
                            sums[piece * term_count + power] += scratch.moments[row + power]
            if args.mean != 0:
                _add_lane_sums(offset_pointer(sums, moment_count), norm_sums, 2, lane, is_planar)
            if args.has_complete_sums:
                write_outputs(args, channel, sums)

    @jit_inline
    def reduce_workers(args: ArgumentRecord) -> None:
        for channel in range(0 if args.has_complete_sums else args.channel_count):
            sums = get_channel_sums(args, 0, channel)
            for worker in range(1, args.worker_count):
                worker_sums = get_channel_sums(args, worker, channel)
                for index in range(args.sums_per_channel):
                    sums[index] += worker_sums[index]
            write_outputs(args, channel, sums)

    return reduce_tile, reduce_workers


@jit_inline
def get_channel_sums(args: ArgumentRecord, worker: int, channel: int) -> Pointer:
    """Return the sums of `worker` for `channel`. They are at the end of the worker's workspace."""
    end = cast_to_pointer(args.workspace + (worker + 1) * args.worker_bytes, np.float64)
    return offset_pointer(end, (channel - args.channel_count) * args.sums_per_channel)


@jit_inline
def fill_zeros(data: Pointer, count: int) -> None:
    for index in range(count):
        data[index] = 0


@jit_inline
def _add_lane_sums(sums: Pointer, table: Pointer, count: int, lane: int, is_planar: bool) -> None:
    """Add one lane of `count` entries of a lane table to `sums`, or all lanes if `is_planar`."""
    for entry in range(count):
        sums[entry] += sum_entry(table, entry) if is_planar else table[entry * LANES + lane]


@functools.cache
def _make_statistics_writer(storage_dtype: Any, dtype: Any) -> Any:
    @jit_inline
    def write_statistics(args: ArgumentRecord, channel: int, sums: Pointer) -> None:
        count = args.element_count // args.channel_count
        origin = load_statistics_origin(args, cast_to_pointer(args.x, storage_dtype), channel)
        mean_deviation = sums[0] / count
        mean = origin + mean_deviation
        variance = sums[1] / count - mean_deviation * mean_deviation
        cast_to_pointer(args.mean, dtype)[channel] = mean
        cast_to_pointer(args.variance, dtype)[channel] = variance
        if args.batch_count != 0:
            momentum = args.momentum
            means = cast_to_pointer(args.running_mean, dtype)
            means[channel] = (1 - momentum) * means[channel] + momentum * mean
            unbiased_variance = variance * count / (count - 1)
            variances = cast_to_pointer(args.running_variance, dtype)
            variances[channel] = (1 - momentum) * variances[channel] + momentum * unbiased_variance
            if channel == 0:
                cast_to_pointer(args.batch_count, np.int64)[0] += 1

    return write_statistics


@functools.cache
def _make_gradient_writer(dtype: Any, uses_scan: bool, term_count: int, is_integral: bool) -> Any:
    tail_count = int(is_integral)
    degree = term_count - 1

    @jit_inline
    def write_gradients(args: ArgumentRecord, channel: int, sums: Pointer) -> None:
        piece_count = args.piece_count
        moment_count = piece_count * term_count
        if args.mean != 0:
            cast_to_pointer(args.grad_bias, dtype)[channel] = sums[moment_count]
            cast_to_pointer(args.grad_weight, dtype)[channel] = sums[moment_count + 1]
        knots = cast_to_pointer(args.knots, dtype)
        knots = offset_pointer(knots, channel * args.knot_channel_stride)
        if uses_scan:
            _localize_scan_moments(sums, knots, args.knot_stride, piece_count, tail_count)
        # The gradient of `coefficients` is `count` elements of `sums`, from `first` on.
        first, step, count = 0, 1, moment_count
        if is_integral:
            _backpropagate_integration(sums, knots, args.knot_stride, piece_count, term_count)
            first, step, count = term_count + degree, term_count, piece_count - 2
            grad_derivatives = cast_to_pointer(args.grad_derivatives, dtype)
            for order in range(degree):
                grad_derivatives[channel * degree + order] = sums[order]
        elif args.has_knot_values:
            _backpropagate_slopes(sums, knots, args.knot_stride, piece_count)
            count = piece_count + 1
        gradient = offset_pointer(cast_to_pointer(args.grad_coefficients, dtype), channel * count)
        for index in range(count):
            gradient[index] = sums[first + index * step]

    return write_gradients


@jit_inline
def _localize_scan_moments(
    sums: Pointer, knots: Pointer, stride: int, piece_count: int, tail_count: int
) -> None:
    """Convert the cumulative moments of a scan to those of each piece about its first knot.

    `tail_count` is 1 if the first piece is a tail that shares the knot of the second, or else 0.
    """
    middle_knot = float(knots[(piece_count // 2 - tail_count) * stride])
    for piece in range(piece_count):
        if 0 < piece < piece_count - 2:
            sums[2 * piece] -= sums[2 * piece + 2]
            sums[2 * piece + 1] -= sums[2 * piece + 3]
        shift = middle_knot - knots[max(piece - tail_count, 0) * stride]
        sums[2 * piece + 1] += shift * sums[2 * piece]


@jit_inline
def _backpropagate_slopes(sums: Pointer, knots: Pointer, stride: int, piece_count: int) -> None:
    """Convert a (piece_count, 2) gradient to that of the piece_count + 1 knot values, in place."""
    grad_from_left = 0.0
    for piece in range(piece_count):
        grad_increment = sums[2 * piece + 1] / (knots[(piece + 1) * stride] - knots[piece * stride])
        sums[piece] = sums[2 * piece] - grad_increment + grad_from_left
        grad_from_left = grad_increment
    sums[piece_count] = grad_from_left


@jit_inline
def _backpropagate_integration(
    sums: Pointer, knots: Pointer, stride: int, piece_count: int, term_count: int
) -> None:
    """Apply the transpose of `scratch._integrate_table` to a (piece_count, term_count) gradient.

    The gradient of each derivative replaces that of the coefficient at the derivative's position.
    """
    degree = term_count - 1
    for piece in range(piece_count - 1, -1, -1):
        row = piece * term_count
        knot = float(knots[max(piece - 1, 0) * stride])
        width = knot - knots[max(piece - 2, 0) * stride] if piece > 0 else knot
        grad_highest_derivative = sums[row + degree] / FACTORIALS[degree]
        # This is the transpose of shifting the previous polynomial to the knot of this piece.
        sums[row + degree] = 0.0
        for min_power in range(degree - 1, -1, -1):
            for power in range(min_power, degree):
                sums[row + power + 1] += width * sums[row + power]
        for power in range(term_count):
            if piece > 0:
                sums[row - term_count + power] += sums[row + power]
            else:
                sums[power] /= FACTORIALS[power]
        sums[row + degree] = grad_highest_derivative
