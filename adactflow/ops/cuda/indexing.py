"""The memory indexing that all Triton kernels share. `ThreadIndexing` defines the terms.

A thread stays on one column, and therefore on one channel. Per-thread tensors have one row for each
of the LANES * COLUMNS threads of a program.
"""

import triton
import triton.language as tl


@triton.jit
def locate_program(program: tl.tensor, width: tl.tensor, COLUMNS: tl.constexpr) -> tl.tuple:
    """Return the chunk and the first column of `program`."""
    column_group_count = tl.cast((width + COLUMNS - 1) // COLUMNS, tl.int32)
    return (program // column_group_count).to(tl.int64), (program % column_group_count).to(
        tl.int64
    ) * COLUMNS


@triton.jit
def create_cursor(
    chunk: tl.tensor,
    first_column: tl.tensor,
    length: tl.tensor,
    inner_size: tl.tensor,
    chunk_length: tl.tensor,
    width: tl.tensor,
    WIDTH_UNIT: tl.constexpr,
    IS_PLANAR: tl.constexpr,
    COLUMNS: tl.constexpr,
    LANES: tl.constexpr,
) -> tl.tuple:
    """Return a cursor, the vector count of `chunk`, and each thread's lane and column mask.

    A cursor holds the offset of each thread, and the number of vectors that remain in its plane.
    """
    start = chunk * chunk_length
    vector_count = tl.minimum(chunk_length, length - start).to(tl.int32)
    thread_index = tl.arange(0, LANES * COLUMNS)
    column = first_column + thread_index % COLUMNS
    lane = thread_index // COLUMNS
    column_mask = (column < width) | (WIDTH_UNIT % COLUMNS == 0)
    if IS_PLANAR:
        position = start.to(length.dtype) + lane
        offset = (
            (position // inner_size).to(tl.int64) * width + column
        ) * inner_size + position % inner_size
        cursor = (offset, inner_size - position % inner_size)
    else:
        cursor = ((start + lane) * width + column, 0)
    return cursor, vector_count, lane, column_mask


@triton.jit
def advance_cursor(
    cursor: tl.tuple,
    inner_size: tl.tensor,
    width: tl.tensor,
    IS_PLANAR: tl.constexpr,
    LANES: tl.constexpr,
    VECTOR_SIZE: tl.constexpr,
    UNROLL: tl.constexpr,
) -> tl.tuple:
    """Return the indices of the next UNROLL steps, and the cursor after them."""
    offset, remaining = cursor
    indices = ()
    for _ in tl.static_range(UNROLL):
        indices += (offset[:, None] * VECTOR_SIZE + tl.arange(0, VECTOR_SIZE)[None, :],)
        if IS_PLANAR:
            remaining -= LANES % inner_size
            crossed_planes = LANES // inner_size + (remaining <= 0)
            offset += LANES + crossed_planes * (inner_size.to(tl.int64) * (width - 1))
            remaining += tl.where(remaining <= 0, inner_size, 0)
        else:
            offset += LANES * width
    return indices, (offset, remaining)


@triton.jit
def load_operands(sources: tl.tuple, indices: tl.tuple, mask: tl.tensor) -> tl.tuple:
    """Return a tuple for each of the `indices`, with the values of the `sources` at that index."""
    loaded = ()
    for step in tl.static_range(len(indices)):
        values = ()
        for source in tl.static_range(len(sources)):
            values += (tl.load(sources[source] + indices[step], mask[:, None], other=0.0),)
        loaded += (values,)
    return loaded


@triton.jit
def load_for_lanes(pointers: tl.tensor, LANES: tl.constexpr) -> tl.tensor:
    """Load one value for each column, and broadcast it to the threads of that column."""
    return broadcast_to_lanes(tl.load(pointers), LANES)


@triton.jit
def broadcast_to_lanes(values: tl.tensor, LANES: tl.constexpr) -> tl.tensor:
    """Broadcast the value of each column to the threads of that column."""
    COLUMNS: tl.constexpr = values.shape[0]
    return values[None, :].broadcast_to(LANES, COLUMNS).reshape(LANES * COLUMNS, 1)


@triton.jit
def store_partial_sums(
    partials_ptr: tl.tensor, sums: tl.tuple, columns: tl.tensor, width: tl.tensor
) -> None:
    """Reduce the per-thread `sums` over the lanes, and store them as (len(sums), width)."""
    # The sums share one reduction, because each reduction needs barriers between the warps.
    THREADS: tl.constexpr = sums[0].shape[0]
    COLUMNS: tl.constexpr = columns.shape[0]
    ENTRIES: tl.constexpr = triton.next_power_of_2(len(sums))
    entry = tl.arange(0, ENTRIES)[None, :]
    stacked = sums[0].broadcast_to(THREADS, ENTRIES)
    for index in tl.static_range(1, len(sums)):
        stacked = tl.where(entry == index, sums[index], stacked)
    lane_sums = tl.sum(stacked.reshape(THREADS // COLUMNS, COLUMNS, ENTRIES), 0)
    mask = (columns < width)[:, None] & (entry < len(sums))
    tl.store(partials_ptr + entry.to(tl.int64) * width + columns[:, None], lane_sums, mask)
