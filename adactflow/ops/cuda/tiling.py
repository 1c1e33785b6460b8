"""Divide a tensor among GPU threads. The constants were tuned on an H100."""

import math
from typing import NamedTuple

from triton import cdiv, next_power_of_2

from adactflow.ops.operands import ChannelLayout

WARP_SIZE = 32
# This occupies a large GPU. It is fixed, so that the summation order is the same on every GPU.
MIN_WARPS = 2048
# The number of pieces whose coefficients and moments fit in a thread's registers, by term count.
MAX_GROUP_SIZE = {2: 24, 3: 24, 4: 12}


class ThreadIndexing(NamedTuple):
    """The arguments that locate a thread's elements in (outer, width, inner) vectors of memory."""

    length: int  # vectors in a column: outer * inner
    inner_size: int
    chunk_length: int
    width_in_units: int
    width_unit: int  # the compile-time factor of the width, so that many widths share a kernel
    columns_per_curve: int
    is_planar: bool  # the threads lie along the planes of one column, instead of across columns
    columns: int  # in one program
    lanes: int  # threads on each column
    vector_size: int  # consecutive elements that a thread loads at once
    unroll: int  # loads that a thread has in flight


class CudaTiling(NamedTuple):
    """A program processes a few columns, one chunk of their length, and one group of pieces."""

    indexing: ThreadIndexing
    width: int
    group_size: int  # pieces in registers; a longer curve takes several programs
    pieces_per_origin: int
    warp_count: int
    chunk_count: int
    program_count: int


def compute_tiling(
    layout: ChannelLayout,
    itemsize: int,
    piece_count: int,
    term_count: int,
    is_backward: bool,
    has_base: bool = False,
    fused_operand_count: int = 0,
) -> CudaTiling:
    """Choose the tiling of one launch. The fused operands are the norm, residual and gate."""
    outer_size, channel_count, plane_size = layout
    registers_per_value = 2 if itemsize == 8 else 1
    group_count = cdiv(piece_count, MAX_GROUP_SIZE[term_count] // registers_per_value**2)
    group_size = cdiv(piece_count, group_count)
    table_registers = group_size * term_count * registers_per_value

    vector_size = math.gcd(plane_size, 16 // itemsize)
    # Short planes, and many planes that allow no vector loads, are faster as separate columns.
    has_short_planes = plane_size * itemsize < 64
    has_narrow_loads = vector_size * itemsize < 8 and plane_size < 256 <= outer_size
    is_planar = channel_count == 1 or not (has_short_planes or has_narrow_loads)
    if is_planar:
        inner_size, width, columns_per_curve = plane_size // vector_size, channel_count, 1
        columns, lanes, warp_count = 1, WARP_SIZE, 1
        unroll = min(8, (16 if table_registers <= 20 else 8) // registers_per_value // vector_size)
    else:
        inner_size, width, columns_per_curve = 1, channel_count * plane_size, plane_size
        vector_size = 1
        columns, lanes, warp_count = _distribute_columns(
            width, itemsize, table_registers, is_backward
        )
        # If a thread holds the sums of two channels, fewer loads in flight raise the occupancy.
        # With a base as well, the assembler would spill registers to reach that occupancy.
        is_register_bound = is_backward and 6 < table_registers <= 20 and not has_base
        unroll = (6 if is_register_bound else 8) // registers_per_value
    # Each operand takes registers. This formula is from the compiler's counts, not from timings.
    unroll = max(1, 2 * unroll // (2 + fused_operand_count))

    # Long chunks amortize loading the table and storing its gradient.
    length = outer_size * inner_size
    programs_per_chunk = cdiv(width, columns) * group_count
    entry_count = piece_count * term_count
    elements_per_thread = max(32, entry_count * (8 if is_backward else 4))
    if is_backward and not is_planar:
        elements_per_thread = max(256, 32 * entry_count)
    min_chunk_count = MIN_WARPS // (programs_per_chunk * warp_count)
    chunk_count = max(cdiv(length * vector_size, elements_per_thread * lanes), min_chunk_count)
    chunk_length = cdiv(length, chunk_count * lanes * unroll) * lanes * unroll
    chunk_count = cdiv(length, chunk_length)

    # A constant width saves instructions and registers if the threads lie across the columns, and
    # Triton compiles a `width_in_units` of 1 as a constant. Only widths of 2^k or 3 * 2^k get that,
    # because a network such as DenseNet would otherwise compile hundreds of kernels.
    is_common_width = width // (width & -width) in (1, 3)
    width_unit = width if is_common_width and not is_planar else math.gcd(width, columns)
    # Sharing an origin saves arithmetic but increases rounding errors, so short curves share less.
    pieces_per_origin = 8 if group_size > 12 else 2 if is_backward else 1
    indexing = ThreadIndexing(
        length, inner_size, chunk_length, width // width_unit, width_unit, columns_per_curve,
        is_planar, columns, lanes, vector_size, unroll,
    )  # fmt: skip
    program_count = chunk_count * programs_per_chunk
    return CudaTiling(
        indexing, width, group_size, pieces_per_origin, warp_count, chunk_count, program_count
    )


def _distribute_columns(
    width: int, itemsize: int, table_registers: int, is_backward: bool
) -> tuple[int, int, int]:
    """Return the columns, lanes and warps of a program whose threads lie across the columns."""
    # A thread takes several columns if their tables fit in its registers, for wider loads. Warps on
    # the same columns share one partial sum, but must synchronize to reduce it.
    if table_registers <= 6:
        max_thread_columns, backward_warp_count = 8 // itemsize, 4
    elif table_registers <= 20:
        max_thread_columns, backward_warp_count = 2, 2
    else:
        max_thread_columns, backward_warp_count = 1, 1
    warp_columns = WARP_SIZE * math.gcd(width, max_thread_columns)
    warp_count = backward_warp_count if is_backward else 1
    columns = math.gcd(width, warp_columns)
    if columns < WARP_SIZE:
        # The rows straddle cache lines, so one program takes a large part of a row.
        columns = min(4 * warp_columns, next_power_of_2(width))
        warp_count = max(warp_count, columns // warp_columns)
    return columns, warp_count * warp_columns // columns, warp_count
