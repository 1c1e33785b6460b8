"""`VectorBlock`, a SIMD type for Numba with arithmetic, comparisons and `where`.

Numba has no vector type, and LLVM does not vectorize loops that gather from tables or accumulate
into them. LLVM lowers a block to the vector instructions of the host CPU.
"""

import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
LANES = 16 if HAS_AVX512 else 8  # elements in one vector; each lane has a copy of its curve
# The vectors of a block share their table loads. More vectors would not fit in the registers.
VECTORS_PER_BLOCK = 4 if HAS_AVX512 else 2
BLOCK_SIZE = LANES * VECTORS_PER_BLOCK

INT32, INT64 = ir.IntType(32), ir.IntType(64)

# Annotations for jitted code, whose types exist only in Numba.
Block = Any  # a VectorBlock value
Pointer = Any
# Annotations for code generation. llvmlite has no type information.
Builder = Any
IRValue = Any


class VectorBlock(types.Type):
    """The Numba type of BLOCK_SIZE values of one dtype."""

    def __init__(self, dtype: types.Type) -> None:
        self.dtype = dtype
        super().__init__(f"VectorBlock({dtype})")


@register_model(VectorBlock)
class _VectorBlockModel(models.PrimitiveModel):
    def __init__(self, manager: Any, block_type: VectorBlock) -> None:
        element_type = manager.lookup(block_type.dtype).get_value_type()
        super().__init__(manager, block_type, ir.VectorType(element_type, BLOCK_SIZE))


def define_intrinsic(get_signature: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    """Return a decorator that makes `emit(builder, *values)` callable from jitted code.

    `get_signature` maps the Numba types of the arguments to a signature, and Numba casts the
    arguments to it. `emit` receives and returns LLVM values. Jitted callers omit `builder`.
    """

    def decorate(emit: Callable[..., IRValue]) -> Any:
        @functools.wraps(emit)
        def infer_types(typing_context: Any, *argument_types: types.Type) -> Any:
            signature = get_signature(*argument_types)
            return signature, lambda context, builder, signature, values: emit(builder, *values)

        return intrinsic(infer_types)

    return decorate


def shuffle_vectors(builder: Builder, left: IRValue, right: IRValue, order: Iterable[int]) -> Any:
    """Select the elements at the indices `order` of the concatenation of `left` and `right`."""
    indices = list(order)
    return builder.shuffle_vector(left, right, ir.VectorType(INT32, len(indices))(indices))


def broadcast_scalar(builder: Builder, value: IRValue, count: int) -> IRValue:
    """Return a vector of `count` copies of the scalar `value`. A vector is returned unchanged."""
    if isinstance(value.type, ir.VectorType):
        return value
    vector = builder.insert_element(ir.VectorType(value.type, 1)(None), value, INT32(0))
    return shuffle_vectors(builder, vector, vector, [0] * count)


def split_vector(builder: Builder, vector: IRValue, count: int = LANES) -> list[IRValue]:
    """Split `vector` into vectors of `count` elements."""
    starts = range(0, vector.type.count, count)
    return [shuffle_vectors(builder, vector, vector, range(i, i + count)) for i in starts]


def join_vectors(builder: Builder, vectors: list[IRValue]) -> IRValue:
    """Concatenate `vectors`, whose number must be a power of two."""
    while len(vectors) > 1:
        order = range(2 * vectors[0].type.count)
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [shuffle_vectors(builder, left, right, order) for left, right in pairs]
    return vectors[0]


def call_llvm(builder: Builder, name: str, return_type: Any, arguments: list[IRValue]) -> IRValue:
    """Call the LLVM intrinsic `name`. LLVM replaces the suffix with that of the overload."""
    function_type = ir.FunctionType(return_type, [argument.type for argument in arguments])
    suffix = "".join(filter(str.isalnum, str(function_type)))
    symbol = f"llvm.{name}.{suffix}"
    function = cgutils.get_or_insert_function(builder.module, function_type, symbol)
    return builder.call(function, arguments)


def get_operand_type(value_type: types.Type, dtype: types.Type) -> types.Type:
    """Return the signature type of a block or scalar argument, which casts a scalar to `dtype`."""
    return value_type if isinstance(value_type, VectorBlock) else dtype


def _find_block_type(*argument_types: types.Type) -> Any:
    return next((each for each in argument_types if isinstance(each, VectorBlock)), None)


def _define_operator(operation: Any, float_opcode: str = "", integer_opcode: str = "") -> None:
    """Define a binary operator on blocks. A scalar operand is cast to the dtype of the block."""
    comparison = {operator.lt: "<", operator.gt: ">"}.get(operation)

    def infer_result_type(left: types.Type, right: types.Type) -> VectorBlock | None:
        block_type = _find_block_type(left, right)
        return VectorBlock(types.boolean) if block_type and comparison else block_type

    type_callable(operation)(lambda context: infer_result_type)

    @lower_builtin(operation, VectorBlock, VectorBlock)
    @lower_builtin(operation, VectorBlock, types.Number)
    @lower_builtin(operation, types.Number, VectorBlock)
    def emit_operation(context: Any, builder: Builder, signature: Any, values: Any) -> IRValue:
        dtype = _find_block_type(*signature.args).dtype
        operands = []
        for value, value_type in zip(values, signature.args, strict=True):
            value = context.cast(builder, value, value_type, get_operand_type(value_type, dtype))
            operands.append(broadcast_scalar(builder, value, BLOCK_SIZE))
        is_integer = isinstance(dtype, types.Integer)
        if comparison:
            compare = builder.icmp_signed if is_integer else builder.fcmp_ordered
            return compare(comparison, *operands)
        if is_integer:
            return getattr(builder, integer_opcode)(*operands)
        # Fused multiply-add is the only fast-math flag, so NaN and infinity follow IEEE 754.
        return getattr(builder, float_opcode)(*operands, flags=["contract"])


_define_operator(operator.add, "fadd", "add")
_define_operator(operator.sub, "fsub", "sub")
_define_operator(operator.mul, "fmul", "mul")
_define_operator(operator.truediv, "fdiv")
_define_operator(operator.mod, integer_opcode="srem")
_define_operator(operator.lt)
_define_operator(operator.gt)


def _get_where_signature(mask: VectorBlock, *value_types: types.Type) -> Any:
    block_type = _find_block_type(*value_types)
    return block_type(mask, *(get_operand_type(each, block_type.dtype) for each in value_types))


@define_intrinsic(_get_where_signature)
def where(builder: Builder, mask: IRValue, if_true: IRValue, if_false: IRValue) -> IRValue:
    """Select elementwise, as `torch.where` does. One of the two values may be a scalar."""
    blocks = [broadcast_scalar(builder, value, BLOCK_SIZE) for value in (if_true, if_false)]
    return builder.select(mask, *blocks)


@define_intrinsic(lambda mask: mask(mask))
def invert_mask(builder: Builder, mask: IRValue) -> IRValue:
    """Negate the result of a comparison. Unlike the opposite comparison, this is true for NaN."""
    return builder.not_(mask)


@define_intrinsic(lambda block: VectorBlock(types.boolean)(block))
def has_sign_bit(builder: Builder, block: IRValue) -> IRValue:
    """Return the mask of the negative elements, including -0.0 and NaNs with the sign bit."""
    bits = _reinterpret_as_integers(builder, block)
    return builder.icmp_signed("<", bits, bits.type(None))


@define_intrinsic(lambda: VectorBlock(types.int32)())
def get_lane_indices(builder: Builder) -> IRValue:
    return ir.VectorType(INT32, BLOCK_SIZE)(list(range(LANES)) * VECTORS_PER_BLOCK)


@define_intrinsic(lambda block: block.dtype(block))
def get_first_element(builder: Builder, block: IRValue) -> IRValue:
    return builder.extract_element(block, INT32(0))


@define_intrinsic(lambda block: VectorBlock(types.int32)(block))
def truncate_to_int32(builder: Builder, block: IRValue) -> IRValue:
    """Round the elements towards zero. They must be finite."""
    return builder.fptosi(block, ir.VectorType(INT32, BLOCK_SIZE))


@define_intrinsic(lambda block: VectorBlock(types.float64)(block))
def cast_to_float64(builder: Builder, block: IRValue) -> IRValue:
    return builder.fpext(block, ir.VectorType(ir.DoubleType(), BLOCK_SIZE))


@define_intrinsic(lambda block: block(block))
def sqrt(builder: Builder, block: IRValue) -> IRValue:
    return call_llvm(builder, "sqrt", block.type, [block])


@define_intrinsic(lambda exponent: types.UniTuple(exponent, 2)(exponent))
def split_power_of_two(builder: Builder, exponent: IRValue) -> IRValue:
    """Return 2^n and `exponent` - n, for the integer n nearest to an `exponent` in [-127, 128]."""
    bias, mantissa_bits = (127, 23) if exponent.type.element == ir.FloatType() else (1023, 52)
    # This addition leaves n + bias in the low bits. A conversion would be undefined for NaN.
    rounding_offset = exponent.type([1.5 * 2**mantissa_bits + bias] * BLOCK_SIZE)
    rounded = builder.fadd(exponent, rounding_offset)
    bits = _reinterpret_as_integers(builder, rounded)
    power = builder.shl(bits, bits.type([mantissa_bits] * BLOCK_SIZE))
    fraction = builder.fsub(exponent, builder.fsub(rounded, rounding_offset))
    return cgutils.pack_array(builder, [builder.bitcast(power, exponent.type), fraction])


def _reinterpret_as_integers(builder: Builder, block: IRValue) -> IRValue:
    integer_type = INT32 if block.type.element == ir.FloatType() else INT64
    return builder.bitcast(block, ir.VectorType(integer_type, BLOCK_SIZE))
