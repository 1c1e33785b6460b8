"""Divide a tensor into tiles, and the tiles into tasks for the CPU threads."""

import math
from typing import NamedTuple

from adactflow.ops.cpu.simd import BLOCK_SIZE, LANES, VECTORS_PER_BLOCK
from adactflow.ops.operands import ChannelLayout

TASKS_PER_THREAD = 4
# The contiguous elements that a task should read, so that the hardware prefetcher is effective.
PLANAR_READ_LENGTH = 65536
ROW_READ_LENGTH = 1024
# The tables of a tile group fit in the L2 cache up to this total number of pieces.
MAX_CACHED_PIECES = 8192 // LANES
# With fewer tiles for each thread, whole tiles cannot be distributed evenly.
MIN_TILES_PER_THREAD = 8
# Building the table of one column takes about as long as processing this many elements.
TABLE_COST = 200


class CpuTiling(NamedTuple):
    """The division of a tensor. A tile is all the vectors whose lanes have the same channels.

    - Planar: a tile is one channel, and a block is BLOCK_SIZE consecutive elements of a plane.
    - Planar and stacked: a tile is one channel, and each vector of a block is from a different
      plane. This leaves fewer lanes unused if the planes are short.
    - Columnar: memory is rows of `row_width` columns, a tile is LANES columns, and each vector of a
      block is from a different row. This serves channels-last formats and the shortest planes.

    A task processes one chunk of the length of a group of consecutive tiles.
    """

    is_planar: bool
    is_stacked: bool
    element_count: int
    channel_count: int
    inner_size: int
    row_width: int  # one plane of every channel, or several short rows
    tile_count: int
    tiles_per_group: int
    tile_length: int  # in elements if planar and not stacked, and otherwise in rows
    chunk_length: int
    chunk_count: int
    task_count: int
    rows_per_segment: int  # processed in one tile before the next tile of the group
    has_complete_sums: bool  # each channel is in one lane or planar tile of one task


def compute_tiling(
    layout: ChannelLayout, piece_count: int, thread_count: int, is_reduction: bool
) -> CpuTiling:
    """Choose the tiling of one pass. `is_reduction` is whether the pass sums over each channel."""
    outer_size, channel_count, inner_size = layout
    element_count = outer_size * channel_count * inner_size
    row_width = channel_count * inner_size
    is_planar, is_stacked = _choose_traversal(layout)
    tile_count = channel_count
    vectors_per_position = 1.0
    positions_per_block = VECTORS_PER_BLOCK
    # Rows that are 4 KB apart map to one cache set, which has eight ways.
    rows_per_segment = 8 if row_width >= 1024 else 16
    if is_stacked:
        tile_length = outer_size
        max_group_size = math.ceil(ROW_READ_LENGTH / inner_size)
        rows_per_segment = VECTORS_PER_BLOCK
        vectors_per_position = math.ceil(inner_size / LANES)
    elif is_planar:
        tile_length = outer_size * inner_size
        max_group_size = math.ceil(PLANAR_READ_LENGTH / inner_size)
        vectors_per_position = 1 / LANES
        positions_per_block = BLOCK_SIZE
    else:
        if row_width < 8 * LANES:
            row_width = math.lcm(row_width, LANES)  # join short rows to fill the vectors
        tile_count = math.ceil(row_width / LANES)
        tile_length = math.ceil(element_count / row_width)
        max_group_size = ROW_READ_LENGTH // LANES
    max_group_size = min(max_group_size, max(8, MAX_CACHED_PIECES // piece_count))
    group_count = math.ceil(tile_count / max_group_size)

    # Long chunks amortize the reduction of the gradient. Short chunks balance the threads, and
    # limit the rounding error of the sums.
    target_task_count = 1 if thread_count == 1 else TASKS_PER_THREAD * thread_count
    tile_vectors = tile_length * vectors_per_position
    max_chunk_vectors = max(256 * piece_count, 2048)
    chunk_vectors = max(tile_vectors * group_count / target_task_count, 32 * piece_count, 128)
    chunk_count = math.ceil(tile_vectors / min(chunk_vectors, max_chunk_vectors))
    has_enough_tiles = tile_count >= MIN_TILES_PER_THREAD * thread_count
    if is_reduction and tile_vectors <= max_chunk_vectors and has_enough_tiles:
        chunk_count = 1  # avoids the slow reduction across threads
    chunk_length = _round_up(math.ceil(tile_length / chunk_count), positions_per_block)
    chunk_count = math.ceil(tile_length / chunk_length)
    # Add groups until the threads get equal numbers of tasks.
    while (
        group_count * chunk_count % thread_count
        and group_count * chunk_count < target_task_count
        and group_count < tile_count
    ):
        group_count += 1
    tiles_per_group = math.ceil(tile_count / group_count)
    return CpuTiling(
        is_planar, is_stacked, element_count, channel_count, inner_size, row_width,
        tile_count, tiles_per_group, tile_length, chunk_length, chunk_count,
        task_count=chunk_count * math.ceil(tile_count / tiles_per_group),
        rows_per_segment=rows_per_segment,
        has_complete_sums=chunk_count == 1 and (is_planar or row_width == channel_count),
    )  # fmt: skip


def _choose_traversal(layout: ChannelLayout) -> tuple[bool, bool]:
    """Return the (is_planar, is_stacked) pair in which one channel occupies the fewest lanes."""
    outer_size, channel_count, inner_size = layout
    if channel_count == 1 or inner_size == 1:
        return channel_count == 1, False
    padded_outer_size = _round_up(outer_size, VECTORS_PER_BLOCK)
    costs = {
        # The factor favors this traversal, because it reads memory sequentially.
        (True, False): 0.95 * outer_size * _round_up(inner_size, BLOCK_SIZE),
        (True, True): padded_outer_size * _round_up(inner_size, LANES),
        (False, False): padded_outer_size * inner_size + (inner_size - 1) * TABLE_COST,
    }
    return min(costs, key=costs.__getitem__)


def _round_up(count: int, multiple: int) -> int:
    return count + -count % multiple
