"""Intrinsics that move vector blocks between registers and memory.

They take raw pointers, so that inner loops do no reference counting, and they check no bounds.
A lane table has the shape (entries, LANES): each entry holds one number for each lane.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from adactflow.ops.cpu.simd import (
    BLOCK_SIZE,
    HAS_AVX512,
    INT32,
    INT64,
    LANES,
    VECTORS_PER_BLOCK,
    Builder,
    IRValue,
    VectorBlock,
    broadcast_scalar,
    call_llvm,
    define_intrinsic,
    get_operand_type,
    join_vectors,
    shuffle_vectors,
    split_vector,
)

# NumPy has no bfloat16 and Numba has no float16, so these integer types represent them.
BFLOAT16, FLOAT16 = types.int16, types.uint16
CACHE_LINE_BYTES = 64
ROW_SIZE = 4  # numbers that one lookup fetches
ROW_PAIR_SIZE = 2 * ROW_SIZE  # the transposition works on 256-bit vectors of two rows

_INT16_BLOCK = ir.VectorType(ir.IntType(16), BLOCK_SIZE)
_INT32_BLOCK = ir.VectorType(INT32, BLOCK_SIZE)
_FLOAT16_BLOCK = ir.VectorType(ir.HalfType(), BLOCK_SIZE)
_FLOAT32_BLOCK = ir.VectorType(ir.FloatType(), BLOCK_SIZE)

# The elements of a tensor in one block: (offset, vector_stride, lane_count, end). Vector i starts
# at offset + i * vector_stride. Its lanes from `lane_count` on, or at or after `end`, are outside.
MemoryRange = tuple[int, int, int, int]


@intrinsic
def cast_to_pointer(_: Any, address: types.Type, dtype: types.NumberClass) -> Any:
    """Cast an integer or a pointer to a `dtype` pointer. The caller keeps the memory alive."""
    is_pointer = isinstance(address, types.CPointer)

    def emit(context: Any, builder: Builder, signature: Any, values: Any) -> IRValue:
        cast = builder.bitcast if is_pointer else builder.inttoptr
        return cast(values[0], context.get_value_type(signature.return_type))

    return types.CPointer(dtype.instance_type)(address if is_pointer else types.intp, dtype), emit


@define_intrinsic(lambda data, offset: data(data, types.intp))
def offset_pointer(builder: Builder, data: IRValue, offset: IRValue) -> IRValue:
    """Return the address of `data[offset]`."""
    return builder.gep(data, [offset])


@intrinsic
def prefetch_block(_: Any, data: types.CPointer, offset: types.Integer) -> Any:
    """Prefetch BLOCK_SIZE elements from `data[offset]` on. An invalid address has no effect."""

    def emit(context: Any, builder: Builder, signature: Any, values: Any) -> None:
        for line_start in range(0, BLOCK_SIZE, CACHE_LINE_BYTES * 8 // data.dtype.bitwidth):
            address = builder.gep(values[0], [builder.add(values[1], INT64(line_start))])
            call_llvm(builder, "prefetch", ir.VoidType(), [address, INT32(0), INT32(3), INT32(1)])

    return types.void(data, types.intp), emit


@intrinsic
def load_block(_: Any, data: types.CPointer, memory_range: types.UniTuple) -> Any:
    """Read a `MemoryRange` of a tensor in the compute dtype. Elements outside it are 0."""

    def emit(context: Any, builder: Builder, signature: Any, values: Any) -> IRValue:
        def load_vector(index: int, address: IRValue, mask: IRValue | None) -> IRValue:
            if mask is None:
                return builder.load(address, align=1)
            zeros = address.type.pointee(None)
            return call_llvm(builder, "masked.load", zeros.type, [address, INT32(1), mask, zeros])

        block = _access_range(builder, values[0], values[1], load_vector)
        if data.dtype == BFLOAT16:
            bits = builder.shl(builder.zext(block, _INT32_BLOCK), _make_int32_block(16))
            return builder.bitcast(bits, _FLOAT32_BLOCK)
        if data.dtype == FLOAT16:
            return builder.fpext(builder.bitcast(block, _FLOAT16_BLOCK), _FLOAT32_BLOCK)
        return block

    compute_dtype = types.float64 if data.dtype == types.float64 else types.float32
    return VectorBlock(compute_dtype)(data, memory_range), emit


@intrinsic
def store_block(_: Any, data: types.CPointer, memory_range: types.UniTuple, block: Any) -> Any:
    """Write `block` to a `MemoryRange` of a tensor, rounding to nearest even."""

    def emit(context: Any, builder: Builder, signature: Any, values: Any) -> None:
        rounded = values[2]
        if data.dtype == BFLOAT16:
            rounded = _round_to_bfloat16(builder, rounded)
        if data.dtype == FLOAT16:
            rounded = builder.bitcast(builder.fptrunc(rounded, _FLOAT16_BLOCK), _INT16_BLOCK)
        vectors = split_vector(builder, rounded)

        def store_vector(index: int, address: IRValue, mask: IRValue | None) -> IRValue:
            if mask is None:
                builder.store(vectors[index], address, align=1)
            else:
                arguments = [vectors[index], address, INT32(1), mask]
                call_llvm(builder, "masked.store", ir.VoidType(), arguments)
            return vectors[index]

        _access_range(builder, values[0], values[1], store_vector)

    return types.void(data, memory_range, block), emit


@define_intrinsic(lambda memory_range: VectorBlock(types.boolean)(memory_range))
def is_in_range(builder: Builder, memory_range: IRValue) -> IRValue:
    """Return the mask of the elements of a block that lie inside `memory_range`."""
    masks = [_build_lane_mask(builder, memory_range, i) for i in range(VECTORS_PER_BLOCK)]
    return join_vectors(builder, masks)


def _count_valid_lanes(builder: Builder, memory_range: IRValue, index: int) -> IRValue:
    """Count the lanes of vector `index` inside `memory_range`. The result may be negative."""
    offset, stride, lane_count, end = cgutils.unpack_tuple(builder, memory_range)
    start = builder.add(offset, builder.mul(stride, INT64(index)))
    count = call_llvm(builder, "smin", INT64, [lane_count, builder.sub(end, start)])
    return call_llvm(builder, "smin", INT64, [count, INT64(LANES)])


def _build_lane_mask(builder: Builder, memory_range: IRValue, index: int) -> IRValue:
    count = _count_valid_lanes(builder, memory_range, index)
    count = builder.trunc(call_llvm(builder, "smax", INT64, [count, INT64(0)]), INT32)
    lane_indices = ir.VectorType(INT32, LANES)(list(range(LANES)))
    return builder.icmp_signed("<", lane_indices, broadcast_scalar(builder, count, LANES))


def _access_range(
    builder: Builder, data: IRValue, memory_range: IRValue, access: Callable[..., IRValue]
) -> IRValue:
    """Emit `access(index, address, mask)` for each vector of a block, and join the results."""
    offset, stride, lane_count, end = cgutils.unpack_tuple(builder, memory_range)
    indices = range(VECTORS_PER_BLOCK)
    starts = [builder.add(offset, builder.mul(stride, INT64(index))) for index in indices]

    def access_vector(index: int, is_masked: bool = False) -> IRValue:
        mask = _build_lane_mask(builder, memory_range, index) if is_masked else None
        return access(index, _get_vector_address(builder, data, starts[index], LANES), mask)

    def access_boundary_vector(index: int) -> IRValue:
        if HAS_AVX512:
            return access_vector(index, is_masked=True)
        # Masked accesses are slow on AVX2, so only a vector that is partly inside uses one.
        count = _count_valid_lanes(builder, memory_range, index)
        zeros = ir.VectorType(data.type.pointee, LANES)(None)
        is_full = builder.icmp_signed(">=", count, INT64(LANES))
        is_nonempty = builder.icmp_signed(">=", count, INT64(1))

        def access_partial_vector() -> IRValue:
            return _emit_if(builder, is_nonempty, lambda: access_vector(index, True), lambda: zeros)

        return _emit_if(builder, is_full, lambda: access_vector(index), access_partial_vector)

    # The fast path needs one comparison, with a bound that LLVM hoists out of the loop.
    block_span = builder.mul(stride, INT64(VECTORS_PER_BLOCK - 1))
    max_offset = builder.sub(builder.sub(end, INT64(LANES)), block_span)
    has_all_lanes = builder.icmp_signed(">=", lane_count, INT64(LANES))
    return _emit_if(
        builder,
        builder.icmp_signed(">=", builder.select(has_all_lanes, max_offset, INT64(-1)), offset),
        lambda: join_vectors(builder, [access_vector(index) for index in indices]),
        lambda: join_vectors(builder, [access_boundary_vector(index) for index in indices]),
    )


def _emit_if(builder: Builder, condition: IRValue, emit_likely: Any, emit_unlikely: Any) -> IRValue:
    """Emit `emit_likely() if condition else emit_unlikely()`."""
    incoming = []
    with builder.if_else(condition, likely=True) as branches:
        for branch, emit in zip(branches, (emit_likely, emit_unlikely), strict=True):
            with branch:
                incoming.append((emit(), builder.block))
    result = builder.phi(incoming[0][0].type)
    for value, basic_block in incoming:
        result.add_incoming(value, basic_block)
    return result


def _round_to_bfloat16(builder: Builder, block: IRValue) -> IRValue:
    bits = builder.bitcast(block, _INT32_BLOCK)
    is_odd = builder.and_(builder.lshr(bits, _make_int32_block(16)), _make_int32_block(1))
    biased = builder.add(builder.add(bits, _make_int32_block(0x7FFF)), is_odd)
    rounded = builder.lshr(biased, _make_int32_block(16))
    is_nan = builder.fcmp_unordered("uno", block, block)
    return builder.trunc(builder.select(is_nan, _make_int32_block(0x7FC0), rounded), _INT16_BLOCK)


def _make_int32_block(value: int) -> IRValue:
    return _INT32_BLOCK([value] * BLOCK_SIZE)


@define_intrinsic(lambda table, entry: VectorBlock(table.dtype)(table, types.intp))
def load_entry(builder: Builder, table: IRValue, entry: IRValue) -> IRValue:
    """Read one entry of a lane table into every vector of a block."""
    vector = builder.load(_get_entry_address(builder, table, entry), align=1)
    return join_vectors(builder, [vector] * VECTORS_PER_BLOCK)


@define_intrinsic(
    lambda table, entry, value: types.void(table, types.intp, get_operand_type(value, table.dtype))
)
def store_entry(builder: Builder, table: IRValue, entry: IRValue, value: IRValue) -> None:
    """Write a scalar, or the first vector of a block, to one entry of a lane table."""
    vector = split_vector(builder, broadcast_scalar(builder, value, LANES))[0]
    builder.store(vector, _get_entry_address(builder, table, entry), align=1)


@define_intrinsic(lambda table, entry: table.dtype(table, types.intp))
def sum_entry(builder: Builder, table: IRValue, entry: IRValue) -> IRValue:
    """Return the sum over the lanes of one entry of a lane table."""
    vector = builder.load(_get_entry_address(builder, table, entry), align=1)
    while vector.type.count > 1:
        vector = builder.fadd(*split_vector(builder, vector, vector.type.count // 2))
    return builder.extract_element(vector, INT32(0))


@define_intrinsic(lambda table, entry, block: types.void(table, types.intp, block))
def add_to_entry(builder: Builder, table: IRValue, entry: IRValue, block: IRValue) -> None:
    """Add every vector of `block` to one entry of a lane table."""
    add = functools.partial(builder.fadd, flags=["contract"])
    vector_sum = functools.reduce(add, split_vector(builder, block))
    _add_to_address(builder, _get_entry_address(builder, table, entry), vector_sum)


@define_intrinsic(lambda table, entry, *blocks: types.void(table, types.intp, *blocks))
def add_masked_moments(
    builder: Builder, table: IRValue, entry: IRValue, mask: IRValue, grad: IRValue, t: IRValue
) -> None:
    """Where `mask` is true, add `grad` to an entry of a lane table, and `grad * t` to the next."""
    addresses = [_get_entry_address(builder, table, builder.add(entry, INT64(i))) for i in (0, 1)]
    moments = [builder.load(address, align=1) for address in addresses]
    vectors = (split_vector(builder, block) for block in (mask, grad, t))
    for lane_mask, weight, distance in zip(*vectors, strict=True):
        # AVX512 masks an addition at no cost. On AVX2, one select is faster than two.
        if not HAS_AVX512:
            weight = builder.select(lane_mask, weight, weight.type(None))
        for power, term in enumerate((weight, builder.fmul(weight, distance, flags=["contract"]))):
            updated = builder.fadd(moments[power], term, flags=["contract"])
            if HAS_AVX512:
                updated = builder.select(lane_mask, updated, moments[power])
            moments[power] = updated
    for moment, address in zip(moments, addresses, strict=True):
        builder.store(moment, address, align=1)


@define_intrinsic(lambda data, indices: VectorBlock(data.dtype)(data, indices))
def gather_elements(builder: Builder, data: IRValue, indices: IRValue) -> IRValue:
    """Return the block `data[indices]`."""
    block = ir.VectorType(data.type.pointee, BLOCK_SIZE)(None)
    for position, index in enumerate(_extract_indices(builder, indices)):
        value = builder.load(builder.gep(data, [index]))
        block = builder.insert_element(block, value, INT32(position))
    return block


def _get_columns_type(data: types.CPointer) -> types.UniTuple:
    return types.UniTuple(VectorBlock(data.dtype), ROW_SIZE)


@define_intrinsic(lambda data, indices: _get_columns_type(data)(data, indices))
def gather_rows(builder: Builder, data: IRValue, indices: IRValue) -> IRValue:
    """Return `data[indices + i]` for each i < ROW_SIZE, with one load for each element."""
    columns = _load_columns(builder, data, list(_extract_indices(builder, indices)))
    return cgutils.pack_array(builder, columns)


@define_intrinsic(
    lambda data, channels, stride: _get_columns_type(data)(data, channels, types.intp)
)
def gather_channel_rows(builder: Builder, data: IRValue, channels: IRValue, stride: IRValue) -> Any:
    """Return `data[channels[lane] * stride + i]` for each i < ROW_SIZE, in every vector."""
    loaded = (builder.load(builder.gep(channels, [INT64(lane)])) for lane in range(LANES))
    offsets = [builder.mul(builder.zext(channel, INT64), stride) for channel in loaded]
    columns = _load_columns(builder, data, offsets)
    blocks = [join_vectors(builder, [column] * VECTORS_PER_BLOCK) for column in columns]
    return cgutils.pack_array(builder, blocks)


@define_intrinsic(lambda data, indices, blocks: types.void(data, indices, blocks))
def scatter_add_rows(builder: Builder, data: IRValue, indices: IRValue, blocks: IRValue) -> None:
    """Add `blocks[i]` to `data[indices + i]` for each i < ROW_SIZE, one element at a time."""
    offsets = _extract_indices(builder, indices)
    columns = cgutils.unpack_tuple(builder, blocks)
    for vectors in zip(*(split_vector(builder, c, ROW_PAIR_SIZE) for c in columns), strict=True):
        row_pairs = _transpose_halves(builder, list(vectors))
        for half in (range(ROW_SIZE), range(ROW_SIZE, ROW_PAIR_SIZE)):
            for row_pair in row_pairs:
                address = _get_vector_address(builder, data, next(offsets), ROW_SIZE)
                row = shuffle_vectors(builder, row_pair, row_pair, half)
                _add_to_address(builder, address, row)


def _load_columns(builder: Builder, data: IRValue, offsets: list[IRValue]) -> list[IRValue]:
    """Return, for each i < ROW_SIZE, the vector of `data[offset + i]` over the `offsets`."""
    rows = [builder.load(_get_vector_address(builder, data, i, ROW_SIZE), align=1) for i in offsets]
    column_segments = []
    for first in range(0, len(rows), ROW_PAIR_SIZE):
        group = rows[first : first + ROW_PAIR_SIZE]
        row_pairs = [join_vectors(builder, group[i::ROW_SIZE]) for i in range(ROW_SIZE)]
        column_segments.append(_transpose_halves(builder, row_pairs))
    return [join_vectors(builder, list(column)) for column in zip(*column_segments, strict=True)]


def _transpose_halves(builder: Builder, vectors: list[IRValue]) -> list[IRValue]:
    """Transpose the 4 x 4 matrix in each half of four `vectors` of eight elements."""

    def interleave_pair(pair: list[IRValue], order: list[int]) -> IRValue:
        return shuffle_vectors(builder, pair[0], pair[1], order + [i + ROW_SIZE for i in order])

    low = [interleave_pair(pair, [0, 8, 1, 9]) for pair in (vectors[:2], vectors[2:])]
    high = [interleave_pair(pair, [2, 10, 3, 11]) for pair in (vectors[:2], vectors[2:])]
    orders = [0, 1, 8, 9], [2, 3, 10, 11]
    return [interleave_pair(pair, order) for pair in (low, high) for order in orders]


def _extract_indices(builder: Builder, indices: IRValue) -> Iterator[IRValue]:
    """Return the elements of `indices` by way of the stack, which beats register extraction."""
    with builder.goto_entry_block():
        buffer = builder.alloca(indices.type)
    builder.store(indices, buffer)
    # Without this compiler barrier, LLVM turns the loads back into extractions.
    builder.asm(ir.FunctionType(ir.VoidType(), [buffer.type]), "", "r,~{memory}", [buffer], True)
    elements = builder.bitcast(buffer, INT32.as_pointer())
    loaded = (builder.load(builder.gep(elements, [INT32(i)])) for i in range(BLOCK_SIZE))
    return (builder.zext(index, INT64) for index in loaded)


def _get_vector_address(builder: Builder, data: IRValue, offset: IRValue, count: int) -> IRValue:
    vector_type = ir.VectorType(data.type.pointee, count)
    return builder.bitcast(builder.gep(data, [offset]), vector_type.as_pointer())


def _get_entry_address(builder: Builder, table: IRValue, entry: IRValue) -> IRValue:
    return _get_vector_address(builder, table, builder.mul(entry, INT64(LANES)), LANES)


def _add_to_address(builder: Builder, address: IRValue, vector: IRValue) -> None:
    builder.store(builder.fadd(builder.load(address, align=1), vector), address, align=1)
