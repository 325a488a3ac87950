"""Vectors of 16 floats for Numba, whose own vectorizer cannot keep a matrix product's accumulators in registers.

Each function is one or two LLVM instructions with IEEE 754 semantics. LLVM maps a vector to the registers of the
processor at hand, so the results are the same on all of them. No index is checked.
"""

from collections.abc import Callable
from typing import Any, cast

from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

from dpxfin.models.sgd.accumulation import LANE_COUNT

_INDEX_TYPE = ir.IntType(32)


def compile_inline[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile `function` into each compiled function that calls it."""
    return cast(Function, njit(function, forceinline=True, error_model="numpy", no_cpython_wrapper=True))


def compile_entry_point[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile `function` for calls from Python. It releases the GIL, and its machine code is cached on disk."""
    return cast(Function, njit(function, nogil=True, cache=True, error_model="numpy"))


class VectorType(types.Type):  # type: ignore[misc]
    """Numba's type of a vector of `LANE_COUNT` values of `dtype`."""

    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(name=f"Vector[{dtype}]")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, vector_type: VectorType) -> None:
        element_type = manager.lookup(vector_type.dtype).get_value_type()
        super().__init__(manager, vector_type, ir.VectorType(element_type, LANE_COUNT))


def _define_intrinsic(definition: Callable[..., Any]) -> Callable[..., Any]:
    """Define a Numba intrinsic. Callers omit the definition's first parameter, the typing context."""
    return cast(Callable[..., Any], intrinsic(definition))


def _make_generator(emit_code: Callable[..., Any]) -> Callable[..., Any]:
    """Adapt `emit_code(builder, *arguments)` to the signature of a Numba code generator."""
    return lambda context, builder, signature, arguments: emit_code(builder, *arguments)


def _get_address(context: Any, builder: Any, array_type: Any, array: Any, index: Any) -> tuple[Any, Any]:
    """Return the address of `array[index]`, and the type of a vector stored there."""
    vector_type = context.get_value_type(VectorType(array_type.dtype))
    address = builder.gep(context.make_array(array_type)(context, builder, array).data, [index], inbounds=True)
    return builder.bitcast(address, vector_type.as_pointer()), vector_type


def _call_llvm(builder: Any, name: str, *operands: Any) -> Any:
    vector_type = operands[0].type
    function_type = ir.FunctionType(vector_type, [vector_type] * len(operands))
    full_name = f"llvm.{name}.v{LANE_COUNT}{vector_type.element.intrinsic_name}"
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, full_name), operands)


def _shuffle_lanes(builder: Any, vector: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(vector, vector, ir.Constant(ir.VectorType(_INDEX_TYPE, len(lanes)), lanes))


def _broadcast_value(builder: Any, scalar: Any) -> Any:
    vector = builder.insert_element(ir.VectorType(scalar.type, LANE_COUNT)(ir.Undefined), scalar, _INDEX_TYPE(0))
    return _shuffle_lanes(builder, vector, [0] * LANE_COUNT)


def _get_integer_type(dtype: Any) -> Any:
    return ir.VectorType(ir.IntType(dtype.bitwidth), LANE_COUNT)


@_define_intrinsic
def load_vector(typing_context: Any, array: Any, index: Any) -> Any:
    """Load `array[index : index + LANE_COUNT]` from a contiguous array, counting in its flattened form."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address, vector_type = _get_address(context, builder, array, *arguments)
        return builder.load(address, typ=vector_type, align=1)

    return VectorType(array.dtype)(array, types.intp), emit_code


@_define_intrinsic
def prefetch_element(typing_context: Any, array: Any, index: Any) -> Any:
    """Start to load the cache line of `array[index]`, counting in its flattened form."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address = builder.bitcast(_get_address(context, builder, array, *arguments)[0], cgutils.voidptr_t)
        function_type = ir.FunctionType(ir.VoidType(), [address.type, *[_INDEX_TYPE] * 3])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        builder.call(function, [address, *map(_INDEX_TYPE, (0, 3, 1))])  # a read of data, into all cache levels

    return types.none(array, types.intp), emit_code


@_define_intrinsic
def store_vector(typing_context: Any, array: Any, index: Any, vector: Any) -> Any:
    """Store `vector` in `array[index : index + LANE_COUNT]`, rounding it if the array has less precision."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address, vector_type = _get_address(context, builder, array, *arguments[:2])
        builder.store(builder.fptrunc(arguments[2], vector_type), address, align=1)

    return types.none(array, types.intp, vector), emit_code


@_define_intrinsic
def accumulate_vector(typing_context: Any, sums: Any, index: Any, vector: Any) -> Any:
    """Add `vector` to float64 `sums` from `index` on, or round it to integers and add it to int64 `sums`."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address, sum_type = _get_address(context, builder, sums, *arguments[:2])
        previous = builder.load(address, typ=sum_type, align=1)
        if isinstance(sums.dtype, types.Integer):
            integers = builder.fptosi(_call_llvm(builder, "rint", arguments[2]), _get_integer_type(vector.dtype))
            total = builder.add(previous, builder.sext(integers, sum_type))
        else:
            total = builder.fadd(previous, builder.fpext(arguments[2], sum_type))
        builder.store(total, address, align=1)

    return types.none(sums, types.intp, vector), emit_code


@_define_intrinsic
def broadcast_scalar(typing_context: Any, value: Any) -> Any:
    """Return a vector with `value` in every lane."""
    return VectorType(value)(value), _make_generator(_broadcast_value)


@_define_intrinsic
def multiply_add(typing_context: Any, left: Any, right: Any, addend: Any) -> Any:
    """Return `left * right + addend` with a single rounding."""
    return addend(left, right, addend), _make_generator(
        lambda builder, *operands: _call_llvm(builder, "fma", *operands)
    )


@_define_intrinsic
def multiply_vectors(typing_context: Any, left: Any, right: Any) -> Any:
    """Return `left * right`."""
    return left(left, right), _make_generator(ir.IRBuilder.fmul)


@_define_intrinsic
def subtract_vectors(typing_context: Any, left: Any, right: Any) -> Any:
    """Return `left - right`."""
    return left(left, right), _make_generator(ir.IRBuilder.fsub)


@_define_intrinsic
def mask_non_positive(typing_context: Any, vector: Any, condition: Any) -> Any:
    """Return `vector` with 0 in each lane where `condition` is at most 0. A NaN in `condition` masks nothing."""

    def emit_code(builder: Any, values: Any, conditions: Any) -> Any:
        zeros = values.type(None)
        return builder.select(builder.fcmp_ordered("<=", conditions, zeros), zeros, values)

    return vector(vector, condition), _make_generator(emit_code)


@_define_intrinsic
def keep_lanes(typing_context: Any, vector: Any, lane_count: Any) -> Any:
    """Return `vector` with 0 in each lane from `lane_count` on."""

    def emit_code(builder: Any, values: Any, count: Any) -> Any:
        indices = ir.Constant(ir.VectorType(_INDEX_TYPE, LANE_COUNT), list(range(LANE_COUNT)))
        counts = _broadcast_value(builder, builder.trunc(count, _INDEX_TYPE))
        return builder.select(builder.icmp_signed("<", indices, counts), values, values.type(None))

    return vector(vector, types.intp), _make_generator(emit_code)


@_define_intrinsic
def set_lowest_bit(typing_context: Any, vector: Any) -> Any:
    """Make the significand of each non-zero lane odd."""

    def emit_code(builder: Any, values: Any) -> Any:
        integer_type = _get_integer_type(vector.dtype)
        is_non_zero = builder.zext(builder.fcmp_ordered("!=", values, values.type(None)), integer_type)
        return builder.bitcast(builder.or_(builder.bitcast(values, integer_type), is_non_zero), values.type)

    return vector(vector), _make_generator(emit_code)


@_define_intrinsic
def sum_lanes(typing_context: Any, vector: Any) -> Any:
    """Return the sum of the lanes, added in a fixed balanced tree."""

    def emit_code(builder: Any, values: Any) -> Any:
        while (half := values.type.count // 2) > 0:
            lanes = list(range(2 * half))
            values = builder.fadd(*(_shuffle_lanes(builder, values, part) for part in (lanes[:half], lanes[half:])))
        return builder.extract_element(values, _INDEX_TYPE(0))

    return vector.dtype(vector), _make_generator(emit_code)
