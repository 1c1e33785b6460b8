"""The scratch memory of a tile, and the functions that fill it before the tile is processed."""

import functools
import itertools
import math
from typing import Any, NamedTuple

import numpy as np

from adactflow.ops.constants import MAX_FINITE_INPUT
from adactflow.ops.cpu.arguments import ArgumentRecord, KernelVariant, ScratchOffsets
from adactflow.ops.cpu.compilation import jit_inline
from adactflow.ops.cpu.memory import (
    ROW_SIZE,
    cast_to_pointer,
    gather_channel_rows,
    load_block,
    load_entry,
    offset_pointer,
    store_entry,
    sum_entry,
)
from adactflow.ops.cpu.simd import LANES, Pointer, get_first_element, sqrt, where

FACTORIALS = 1.0, 1.0, 2.0, 6.0
# A bisection step costs about as much as 16 comparisons. Above this number of pieces, a lookup
# uses bisection, or arithmetic if the knots are uniformly spaced.
MAX_COMPARISONS = 32
# Knots count as uniform if their deviations from a line span less than this many knot spacings.
MAX_SPACING_ERROR = 0.9

# The entries of `TileScratch.table` that follow the pieces. Entry 0 is the last knot.
MIN_INPUT, MAX_INPUT, INDEX_SCALE, INDEX_SHIFT, IS_UNIFORM = range(1, 6)
TRAILING_ENTRY_COUNT = 6
# The entries of `TileScratch.norm`. The statistics pass stores the origin of its sums in MEAN.
MEAN, BIAS, SCALE, INVERSE_STD, GRAD_BIAS, GRAD_WEIGHT = range(6)
NORM_ENTRY_COUNT = 6


class TileScratch(NamedTuple):
    """The buffers of one tile, and their dimensions. `memory` defines a lane table."""

    table: Pointer  # a lane table: the first knot and the coefficients of each piece
    norm: Pointer  # a lane table: the parameters of the norm
    channels: Pointer  # the int32 channel of each lane
    addends: Pointer  # a lane table: one coefficient of each piece of `start`
    rows: Pointer  # (piece_count, row_copies, ROW_SIZE): the leading entries of each piece
    moments: Pointer  # the sums of grad * t^power; a lane table for a scan, or else like `rows`
    norm_sums: Pointer  # a lane table with two entries, which are float64 in the statistics pass
    piece_count: int
    term_count: int
    row_copies: int  # lane i uses copy i % row_copies of `rows`


def compute_scratch_offsets(variant: KernelVariant, piece_count: int) -> ScratchOffsets:
    rows_size = 0 if variant.uses_scan else piece_count * variant.row_copies * ROW_SIZE
    moments_size = piece_count * 2 * LANES if variant.uses_scan else rows_size
    sizes = {
        "table": (piece_count * (variant.term_count + 1) + TRAILING_ENTRY_COUNT) * LANES,
        "norm": NORM_ENTRY_COUNT * LANES,
        "channels": LANES,
        "addends": (piece_count + 1) * LANES,
        "rows": rows_size,
        "moments": moments_size if variant.pass_name == "backward" else 0,
        "norm_sums": 4 * LANES,
    }
    return ScratchOffsets(*itertools.accumulate(sizes.values()))


@jit_inline
def get_tile_scratch(
    args: ArgumentRecord, workspace: Pointer, index: int, term_count: int, row_copies: int
) -> TileScratch:
    """Return the scratch of the tile at `index` in a worker's current group."""
    table = offset_pointer(workspace, index * args.scratch_size)
    return TileScratch(
        table,
        offset_pointer(table, args.norm_offset),
        cast_to_pointer(offset_pointer(table, args.channels_offset), np.int32),
        offset_pointer(table, args.addends_offset),
        offset_pointer(table, args.rows_offset),
        offset_pointer(table, args.moments_offset),
        offset_pointer(table, args.norm_sums_offset),
        args.piece_count,
        term_count,
        row_copies,
    )


@jit_inline
def load_statistics_origin(args: ArgumentRecord, x: Pointer, channel: int) -> float:
    """Return the first element of `channel`. Sums about it do not cancel for a large mean."""
    return get_first_element(load_block(x, (channel * args.inner_size, 0, 1, args.element_count)))


def make_scratch_loader(variant: KernelVariant) -> Any:
    """Return a jitted function that copies the parameters of a tile's channels to its scratch."""
    if variant.pass_name == "statistics":
        return _make_origin_loader(getattr(np, variant.storage_dtype), variant.is_planar)
    # Variants that differ only in the base or the storage dtype share one compiled function.
    dtype_name = variant.compute_dtype.__name__
    return _make_parameter_loader(variant._replace(base=None, storage_dtype=dtype_name))


def _make_origin_loader(storage_dtype: Any, is_planar: bool) -> Any:
    @jit_inline
    def load_origins(args: ArgumentRecord, scratch: TileScratch, tile: int) -> None:
        _store_lane_channels(args, scratch.channels, tile, is_planar)
        x = cast_to_pointer(args.x, storage_dtype)
        for lane in range(1 if is_planar else LANES):
            scratch.norm[lane] = load_statistics_origin(args, x, scratch.channels[lane])
        if is_planar:
            store_entry(scratch.norm, MEAN, scratch.norm[0])

    return load_origins


@functools.cache
def _make_parameter_loader(variant: KernelVariant) -> Any:
    is_planar, uses_scan, is_integral = variant.is_planar, variant.uses_scan, variant.is_integral
    term_count, row_copies = variant.term_count, variant.row_copies
    dtype = variant.compute_dtype
    is_forward = variant.pass_name == "forward"
    has_curve = variant.pass_name != "norm_backward"
    step = term_count + 1  # the table entries of one piece
    tail_count = int(is_integral)  # the pieces on each side that lie outside the knots

    @jit_inline
    def load_parameters(args: ArgumentRecord, scratch: TileScratch, tile: int) -> None:
        table, channels, piece_count = scratch.table, scratch.channels, scratch.piece_count
        _store_lane_channels(args, channels, tile, is_planar)
        if has_curve:
            knot_count = piece_count + 1 - 2 * tail_count
            source = cast_to_pointer(args.knots, dtype)
            strides = args.knot_channel_stride, args.knot_stride
            entries = tail_count * step, step, knot_count
            _copy_entries(table, entries, source, strides, channels, is_planar)

            strides = args.coefficient_channel_stride, args.piece_stride
            count = knot_count if args.has_knot_values else knot_count - 1
            for power in range(1 if is_integral or args.has_knot_values else term_count):
                first_entry = step + term_count if is_integral else 1 + power
                entries = first_entry, step, count
                term_offset = power * args.term_stride
                source = offset_pointer(cast_to_pointer(args.coefficients, dtype), term_offset)
                _copy_entries(table, entries, source, strides, channels, is_planar)
                if args.start != 0:
                    addends = scratch.addends
                    source = offset_pointer(cast_to_pointer(args.start, dtype), term_offset)
                    _copy_entries(addends, (0, 1, count), source, strides, channels, is_planar)
                    for index in range(count):
                        entry = first_entry + index * step
                        coefficient = load_entry(table, entry) + load_entry(addends, index)
                        store_entry(table, entry, coefficient)

            if is_integral:
                source = cast_to_pointer(args.derivatives, dtype)
                strides = args.derivative_channel_stride, 1
                _copy_entries(table, (1, 1, term_count - 1), source, strides, channels, is_planar)
                _integrate_table(table, piece_count, term_count)
            if args.has_knot_values:
                _store_slopes(table, piece_count)
            if is_forward:
                _store_input_limits(table, piece_count, term_count)
            if not uses_scan:
                _store_rows(scratch.rows, table, piece_count, term_count, row_copies)
                if piece_count > MAX_COMPARISONS:
                    _store_index_mapping(table, piece_count, term_count)

        if args.mean != 0:
            # SCALE first receives the weight, and INVERSE_STD the variance.
            norm = scratch.norm
            addresses = (
                args.mean, args.bias, args.weight, args.variance, args.grad_bias, args.grad_weight
            )  # fmt: skip
            for entry in range(GRAD_BIAS if has_curve else NORM_ENTRY_COUNT):
                if addresses[entry] != 0:  # the "norm_backward" pass has no bias
                    source = cast_to_pointer(addresses[entry], dtype)
                    _copy_entry(norm, entry, source, 1, channels, is_planar)
            inverse_std = 1 / sqrt(load_entry(norm, INVERSE_STD) + args.eps)
            store_entry(norm, INVERSE_STD, inverse_std)
            store_entry(norm, SCALE, load_entry(norm, SCALE) * inverse_std)

    return load_parameters


@jit_inline
def _store_lane_channels(
    args: ArgumentRecord, channels: Pointer, tile: int, is_planar: bool
) -> None:
    """Store the channel of each lane. A planar tile has one channel, which is stored in lane 0."""
    if is_planar:
        channels[0] = tile
        return
    inner_size, channel_count = args.inner_size, args.channel_count
    channel, position = divmod(tile * LANES, inner_size)
    channel %= channel_count
    for lane in range(LANES):
        channels[lane] = channel
        position += 1
        if position == inner_size:
            channel = 0 if channel + 1 == channel_count else channel + 1
            position = 0


@jit_inline
def _copy_entry(
    table: Pointer, entry: int, source: Pointer, stride: int, channels: Pointer, is_planar: bool
) -> None:
    """Copy `source[channel * stride]` for the channel of each lane to one entry of `table`."""
    if is_planar or stride == 0:
        store_entry(table, entry, source[channels[0] * stride])
    elif stride == 1 and channels[LANES - 1] - channels[0] == LANES - 1:  # consecutive channels
        store_entry(table, entry, load_entry(offset_pointer(source, channels[0]), 0))
    else:
        for lane in range(LANES):
            table[entry * LANES + lane] = source[channels[lane] * stride]


@jit_inline
def _copy_entries(
    table: Pointer,
    entries: tuple[int, int, int],
    source: Pointer,
    strides: tuple[int, int],
    channels: Pointer,
    is_planar: bool,
) -> None:
    """Copy each lane's row of a (channels, count) `source` to `entries` = (first, step, count)."""
    first, step, count = entries
    channel_stride, column_stride = strides
    if is_planar or channel_stride == 0 or column_stride != 1 or count < ROW_SIZE:
        for index in range(count):
            column = offset_pointer(source, index * column_stride)
            _copy_entry(table, first + index * step, column, channel_stride, channels, is_planar)
        return
    for window_start in range(0, count, ROW_SIZE):
        index = min(window_start, count - ROW_SIZE)  # the last window overlaps the previous one
        columns = gather_channel_rows(offset_pointer(source, index), channels, channel_stride)
        for column_index in range(ROW_SIZE):
            store_entry(table, first + (index + column_index) * step, columns[column_index])


@jit_inline
def _integrate_table(table: Pointer, piece_count: int, term_count: int) -> None:
    """Convert a `table` of the "integral" form to polynomials, in place.

    On entry, the first piece holds the lower derivatives at 0, and each inner piece holds its knot
    and its highest derivative. The first and the last piece are the tails.
    """
    step = term_count + 1
    degree = term_count - 1
    store_entry(table, 0, load_entry(table, step))
    store_entry(table, piece_count * step, load_entry(table, (piece_count - 1) * step))
    for tail in (0, piece_count - 1):
        store_entry(table, tail * step + term_count, 0.0)
    # The knot and the coefficients of the previous piece. Those above the degree stay 0.
    previous_knot = c3 = load_entry(table, term_count)
    c0 = load_entry(table, 1)
    c1 = load_entry(table, 2)
    c2 = load_entry(table, 3) * 0.5 if degree == 3 else c3
    for piece in range(piece_count):
        entry = piece * step
        knot = load_entry(table, entry)
        width = knot - previous_knot
        previous_knot = knot
        leading = load_entry(table, entry + term_count) * (1 / FACTORIALS[degree])
        if degree == 1:
            c0, c1 = c0 + c1 * width, leading
        elif degree == 2:
            c0, c1, c2 = c0 + (c1 + c2 * width) * width, c1 + 2 * c2 * width, leading
        else:
            c0 = c0 + (c1 + (c2 + c3 * width) * width) * width
            c1, c2, c3 = c1 + (2 * c2 + 3 * c3 * width) * width, c2 + 3 * c3 * width, leading
        coefficients = c0, c1, c2, c3
        for power in range(term_count):
            store_entry(table, entry + 1 + power, coefficients[power])


@jit_inline
def _store_slopes(table: Pointer, piece_count: int) -> None:
    """Compute the slopes from the knot values. The last knot and value follow the last piece."""
    for piece in range(piece_count):
        increment = load_entry(table, 3 * piece + 4) - load_entry(table, 3 * piece + 1)
        width = load_entry(table, 3 * piece + 3) - load_entry(table, 3 * piece)
        store_entry(table, 3 * piece + 2, increment / width)


@jit_inline
def _store_input_limits(table: Pointer, piece_count: int, term_count: int) -> None:
    """Store MIN_INPUT and MAX_INPUT, each of which is infinite unless its tail is constant."""
    for side in range(2):
        entry = piece_count * (term_count + 1) + MIN_INPUT + side
        sign = 2 * side - 1
        store_entry(table, entry, sign * MAX_FINITE_INPUT)
        for power in range(1, term_count):
            coefficient = load_entry(table, side * (piece_count - 1) * (term_count + 1) + 1 + power)
            is_nonzero = where(coefficient < 0, 0 - coefficient, coefficient) > 0
            store_entry(table, entry, where(is_nonzero, sign * math.inf, load_entry(table, entry)))


@jit_inline
def _store_rows(
    rows: Pointer, table: Pointer, piece_count: int, term_count: int, row_copies: int
) -> None:
    """Copy the first `row_copies` lanes of `table` to `rows`."""
    for piece in range(piece_count):
        for lane in range(row_copies):
            for entry in range(ROW_SIZE):
                value = table[(piece * (term_count + 1) + entry) * LANES + lane]
                rows[(piece * row_copies + lane) * ROW_SIZE + entry] = value


@jit_inline
def _store_index_mapping(table: Pointer, piece_count: int, term_count: int) -> None:
    """Store the affine map from x to the nearest inner knot, and whether it fits every lane."""
    step = term_count + 1
    trailing = offset_pointer(table, piece_count * step * LANES)
    first_knot = load_entry(table, step)
    scale = (piece_count - 2) / (load_entry(table, (piece_count - 1) * step) - first_knot)
    min_error = max_error = zero = first_knot * 0
    for knot in range(1, piece_count):
        error = (load_entry(table, knot * step) - first_knot) * scale + (1 - knot)
        min_error = where(error < min_error, error, min_error)
        max_error = where(max_error < error, error, max_error)
    store_entry(trailing, INDEX_SCALE, scale)
    store_entry(trailing, INDEX_SHIFT, 1.5 - (min_error + max_error) / 2)
    has_valid_scale = where(scale > 0, where(scale < MAX_FINITE_INPUT, zero + 1, 0), 0)
    is_uniform = where(max_error - min_error < MAX_SPACING_ERROR, has_valid_scale, 0)
    store_entry(trailing, IS_UNIFORM, is_uniform)
    store_entry(trailing, IS_UNIFORM, sum_entry(trailing, IS_UNIFORM) == LANES)
