"""The CPU kernel: the loop over tasks, tiles and vector blocks that every pass shares.

`CpuTiling` defines those terms. For each tile the kernel fills its scratch (`scratch`), computes
each block (`passes`), and reduces the accumulators (`reduction`).
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numba
import numpy as np

from adactflow.ops.cpu.arguments import (
    ARGUMENTS_DTYPE,
    FINAL_REDUCTION,
    REDUCTION_PASSES,
    ArgumentRecord,
    KernelVariant,
)
from adactflow.ops.cpu.compilation import ClosureFunction, jit_inline
from adactflow.ops.cpu.memory import cast_to_pointer, prefetch_block
from adactflow.ops.cpu.passes import PassOperands, get_block_function
from adactflow.ops.cpu.reduction import fill_zeros, get_channel_sums, make_reducers
from adactflow.ops.cpu.scratch import get_tile_scratch, make_scratch_loader
from adactflow.ops.cpu.simd import BLOCK_SIZE, LANES, VECTORS_PER_BLOCK

KERNEL_SIGNATURE = numba.void(numba.types.voidptr, numba.int64)
PREFETCH_DISTANCE = 512  # in elements, along a plane


class TileSegment(NamedTuple):
    """A plane, or a few rows, that is processed in every tile of a group before the next one."""

    length: int  # in the unit of `CpuTiling.tile_length`
    offset: int  # of the first element in the first tile; this and the rest are in elements
    extent: int
    vector_stride: int
    block_stride: int
    tile_stride: int


def make_kernel(variant: KernelVariant) -> Callable[[Any, int], None]:
    """Return the function of (argument record address, worker index) to compile for `variant`.

    Numba treats closure variables as constants, and removes the branches that they rule out.
    """
    is_statistics = variant.pass_name == "statistics"
    is_forward = variant.pass_name == "forward"
    is_backward = variant.pass_name == "backward"
    is_reduction = variant.pass_name in REDUCTION_PASSES
    has_curve = is_forward or is_backward
    is_planar, term_count, row_copies = variant.is_planar, variant.term_count, variant.row_copies
    storage_dtype = getattr(np, variant.storage_dtype)
    compute_dtype = variant.compute_dtype
    load_scratch = ClosureFunction(make_scratch_loader(variant))
    process_block = ClosureFunction(get_block_function(variant))
    reduce_tile, reduce_workers = map(ClosureFunction, make_reducers(variant._replace(base=None)))

    # This function has no nested functions, because Numba takes seconds to inline those.
    def run_kernel(address: Any, worker: int) -> None:
        args = numba.carray(address, 1, ARGUMENTS_DTYPE)[0]
        if worker == FINAL_REDUCTION:
            if is_reduction:
                reduce_workers(args)
            return

        grad_address = args.grad_y if is_backward else args.grad_preactivation
        operands = PassOperands(
            x=cast_to_pointer(args.x, storage_dtype),
            residual=cast_to_pointer(args.residual, storage_dtype),
            gate=cast_to_pointer(args.gate, storage_dtype),
            grad=cast_to_pointer(grad_address, storage_dtype),
            output=cast_to_pointer(args.y if is_forward else args.grad_x, storage_dtype),
            grad_preactivation=cast_to_pointer(args.grad_preactivation, storage_dtype),
            grad_gate=cast_to_pointer(args.grad_gate, storage_dtype),
            has_norm=is_statistics or args.mean != 0,
            has_residual=has_curve and args.residual != 0,
            has_gate=has_curve and args.gate != 0,
            has_output=is_forward or args.grad_x != 0,
            has_grad_preactivation=args.grad_preactivation != 0,
            inverse_count=compute_dtype(1 / (args.element_count // args.channel_count)),
        )
        element_count, row_width, inner_size = args.element_count, args.row_width, args.inner_size
        is_stacked = is_planar and args.is_stacked != 0
        is_along_plane = is_planar and not is_stacked
        workspace = cast_to_pointer(args.workspace + worker * args.worker_bytes, compute_dtype)
        if not args.has_complete_sums:
            sum_count = args.channel_count * args.sums_per_channel
            fill_zeros(get_channel_sums(args, worker, 0), sum_count)

        first_task = worker * args.task_count // args.worker_count
        for task in range(first_task, (worker + 1) * args.task_count // args.worker_count):
            first_tile = task // args.chunk_count * args.tiles_per_group
            group_size = min(args.tiles_per_group, args.tile_count - first_tile)
            chunk = task % args.chunk_count
            for tile in range(group_size):
                scratch = get_tile_scratch(args, workspace, tile, term_count, row_copies)
                if chunk == 0 or task == first_task:
                    load_scratch(args, scratch, first_tile + tile)
                if is_reduction:
                    fill_zeros(scratch.moments, args.scratch_size - args.moments_offset)

            position = chunk * args.chunk_length
            chunk_end = min(position + args.chunk_length, args.tile_length)
            while position < chunk_end:
                segment = _locate_segment(args, first_tile, position, chunk_end, is_planar)
                position += segment.length
                # Tiles cut across rows, so the next rows are prefetched in memory order.
                next_row, next_column = segment.offset + segment.extent, 0
                for tile in range(group_size):
                    scratch = get_tile_scratch(args, workspace, tile, term_count, row_copies)
                    offset = segment.offset + tile * segment.tile_stride
                    end = min(offset + segment.extent, element_count)
                    stop = offset + inner_size if is_stacked else end
                    column_count = row_width - (first_tile + tile) * LANES
                    while offset < stop:
                        target = next_row + next_column
                        if is_along_plane:
                            target = offset + PREFETCH_DISTANCE
                        _prefetch_operands(operands, target, is_statistics, is_forward, is_backward)
                        next_column += BLOCK_SIZE
                        if next_column >= group_size * segment.tile_stride:
                            next_row, next_column = next_row + segment.vector_stride, 0
                        lane_count = stop - offset if is_planar else column_count
                        memory_range = offset, segment.vector_stride, lane_count, end
                        process_block(operands, scratch, memory_range)
                        offset += segment.block_stride

            if is_reduction:
                for tile in range(group_size):
                    scratch = get_tile_scratch(args, workspace, tile, term_count, row_copies)
                    reduce_tile(args, scratch, first_tile + tile, worker)

    return run_kernel


@jit_inline
def _locate_segment(
    args: ArgumentRecord, first_tile: int, position: int, chunk_end: int, is_planar: bool
) -> TileSegment:
    """Return the segment that starts at `position` along the tiles of a group."""
    row_width, inner_size = args.row_width, args.inner_size
    if is_planar and not args.is_stacked:
        plane, plane_offset = divmod(position, inner_size)
        length = min(inner_size - plane_offset, chunk_end - position)
        offset = plane * row_width + first_tile * inner_size + plane_offset
        return TileSegment(length, offset, length, LANES, BLOCK_SIZE, inner_size)
    length = min(args.rows_per_segment, chunk_end - position)
    block_stride = LANES if is_planar else VECTORS_PER_BLOCK * row_width
    tile_stride = inner_size if is_planar else LANES
    offset = position * row_width + first_tile * tile_stride
    return TileSegment(length, offset, length * row_width, row_width, block_stride, tile_stride)


@jit_inline
def _prefetch_operands(
    operands: PassOperands, offset: int, is_statistics: bool, is_forward: bool, is_backward: bool
) -> None:
    prefetch_block(operands.x, offset)
    if not is_statistics:
        output = operands.output if operands.has_output else operands.grad_preactivation
        prefetch_block(output, offset)
        if not is_forward:
            prefetch_block(operands.grad, offset)
    if operands.has_residual:
        prefetch_block(operands.residual, offset)
    if operands.has_gate:
        prefetch_block(operands.gate, offset)
        if is_backward:
            prefetch_block(operands.grad_gate, offset)
