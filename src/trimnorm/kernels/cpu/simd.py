"""Explicit vectors for Numba: 64 bytes of float32 or float64, which LLVM fits to the processor.

Numba's own vectoriser needs fastmath to reorder a sum and leaves short rows to scalar code. Here
the order of each sum is written down, and the end of a row is one masked load.

Half-precision values are widened on load and rounded on store. Numba has no such types, so a
pointer to int16 stands for float16, and one to uint16 for bfloat16.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

VECTOR_BYTES = 64
_I32, _I64 = ir.IntType(32), ir.IntType(64)
_FLOAT16, _BFLOAT16 = types.int16, types.uint16


class Vector(types.Type):
    def __init__(self, element: Any, lanes: int) -> None:
        self.element, self.lanes = element, lanes
        super().__init__(f"Vector({element} x {lanes})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        element = manager.lookup(vector.element).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, vector.lanes))


def _vector_of(stored: Any) -> Vector:
    element = types.float64 if stored == types.float64 else types.float32
    return Vector(element, 8 * VECTOR_BYTES // element.bitwidth)


def _primitive(result: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    """Define an intrinsic by its result type and by `emit(context, builder, types, *values)`."""

    def define(emit: Callable[..., Any]) -> Any:
        def typer(_: Any, *arguments: Any) -> Any:
            def codegen(context: Any, builder: Any, signature: Any, packed: Any) -> Any:
                values = cgutils.unpack_tuple(builder, packed[0])
                return emit(context, builder, arguments, *values) or context.get_dummy_value()

            return result(*arguments)(types.StarArgTuple.from_types(arguments)), codegen

        return intrinsic(typer)

    return define


def _call(builder: Any, name: str, result: Any, *values: Any) -> Any:
    signature = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), values)


def _suffix(vector: Any) -> str:
    return f"v{vector.count}{vector.element.intrinsic_name}"


def _broadcast(builder: Any, value: Any, lanes: int) -> Any:
    single = builder.insert_element(ir.VectorType(value.type, lanes)(None), value, _I32(0))
    return builder.shuffle_vector(single, single, ir.VectorType(_I32, lanes)(None))


def _first_lanes(builder: Any, count: Any, lanes: int) -> Any:
    order = ir.VectorType(_I32, lanes)(list(range(lanes)))
    return builder.icmp_signed("<", order, _broadcast(builder, builder.trunc(count, _I32), lanes))


def _place(builder: Any, pointer: Any, index: Any, vector: Any) -> Any:
    return builder.bitcast(builder.gep(pointer, [index]), vector.as_pointer())


def _widened(builder: Any, stored: Any, raw: Any) -> Any:
    floats, bits = (ir.VectorType(t, raw.type.count) for t in (ir.FloatType(), _I32))
    if stored == _FLOAT16:
        halves = builder.bitcast(raw, ir.VectorType(ir.HalfType(), raw.type.count))
        return builder.fpext(halves, floats)
    if stored == _BFLOAT16:
        return builder.bitcast(builder.shl(builder.zext(raw, bits), bits(16)), floats)
    return raw


def _narrowed(builder: Any, stored: Any, value: Any) -> Any:
    raw, bits = (ir.VectorType(t, value.type.count) for t in (ir.IntType(16), _I32))
    if stored == _FLOAT16:
        halves = builder.fptrunc(value, ir.VectorType(ir.HalfType(), value.type.count))
        return builder.bitcast(halves, raw)
    if stored == _BFLOAT16:  # to nearest, ties to even
        whole = builder.bitcast(value, bits)
        odd = builder.and_(builder.lshr(whole, bits(16)), bits(1))
        rounded = builder.lshr(builder.add(builder.add(whole, bits(0x7FFF)), odd), bits(16))
        is_nan = builder.fcmp_unordered("uno", value, value)
        return builder.trunc(builder.select(is_nan, bits(0x7FC0), rounded), raw)
    return value


@_primitive(lambda like, address: types.CPointer(like))
def pointer(context: Any, builder: Any, kinds: Any, like: Any, address: Any) -> Any:
    """A pointer to values of the same type as `like`."""
    return builder.inttoptr(address, like.type.as_pointer())


@_primitive(lambda like: _vector_of(like).element)
def wide_zero(context: Any, builder: Any, kinds: Any, like: Any) -> Any:
    """Zero in the type that values stored as `like` are computed in."""
    return context.get_constant(_vector_of(kinds[0]).element, 0.0)


@_primitive(lambda like, value: _vector_of(like).element)
def rounded_up(context: Any, builder: Any, kinds: Any, like: Any, value: Any) -> Any:
    """The least number of that same type that is not below a float64."""
    if kinds[0] == types.float64:
        return value
    nearest = builder.fptrunc(value, ir.FloatType())
    bits = builder.bitcast(nearest, _I32)
    upward = builder.select(builder.icmp_signed("<", bits, _I32(0)), _I32(-1), _I32(1))
    below = builder.fcmp_ordered("<", builder.fpext(nearest, value.type), value)
    return builder.bitcast(builder.add(bits, builder.select(below, upward, _I32(0))), nearest.type)


@_primitive(lambda like: types.int64)
def lanes_of(context: Any, builder: Any, kinds: Any, like: Any) -> Any:
    return _I64(_vector_of(kinds[0]).lanes)


@_primitive(lambda like, value: _vector_of(like))
def splat(context: Any, builder: Any, kinds: Any, like: Any, value: Any) -> Any:
    """`value` in every lane."""
    vector = _vector_of(kinds[0])
    return _broadcast(builder, context.cast(builder, value, kinds[1], vector.element), vector.lanes)


@_primitive(lambda source, index, count, fill: _vector_of(source.dtype))
def load(
    context: Any, builder: Any, kinds: Any, source: Any, index: Any, count: Any, fill: Any
) -> Any:
    """`count` values from source[index] on, and `fill` in the other lanes. Reads no further."""
    stored, lanes = kinds[0].dtype, fill.type.count
    raw = ir.VectorType(context.get_value_type(stored), lanes)
    place, result = _place(builder, source, index, raw), cgutils.alloca_once(builder, fill.type)
    with builder.if_else(builder.icmp_signed(">=", count, _I64(lanes)), likely=True) as branches:
        with branches[0]:
            builder.store(_widened(builder, stored, builder.load(place, align=1)), result)
        with branches[1]:
            mask = _first_lanes(builder, count, lanes)
            name = f"llvm.masked.load.{_suffix(raw)}.p0"
            part = _widened(
                builder, stored, _call(builder, name, raw, place, _I32(1), mask, raw(0))
            )
            builder.store(builder.select(mask, part, fill), result)
    return builder.load(result)


@_primitive(lambda source, index: types.float64)
def read(context: Any, builder: Any, kinds: Any, source: Any, index: Any) -> Any:
    """source[index] alone, as a float64."""
    raw = _broadcast(builder, builder.load(builder.gep(source, [index])), 1)
    value = builder.extract_element(_widened(builder, kinds[0].dtype, raw), _I32(0))
    return builder.fpext(value, ir.DoubleType())


@_primitive(lambda *_: types.void)
def store(
    context: Any, builder: Any, kinds: Any, target: Any, index: Any, count: Any, value: Any
) -> None:
    """Write the first `count` lanes at target[index]."""
    raw, lanes = _narrowed(builder, kinds[0].dtype, value), value.type.count
    place = _place(builder, target, index, raw.type)
    with builder.if_else(builder.icmp_signed(">=", count, _I64(lanes)), likely=True) as branches:
        with branches[0]:
            builder.store(raw, place, align=1)
        with branches[1]:
            name = f"llvm.masked.store.{_suffix(raw.type)}.p0"
            mask = _first_lanes(builder, count, lanes)
            _call(builder, name, ir.VoidType(), raw, place, _I32(1), mask)


@_primitive(lambda *_: types.void)
def stream(context: Any, builder: Any, kinds: Any, target: Any, index: Any, value: Any) -> None:
    """Write a whole, aligned vector past the cache, which spares reading the old values first."""
    raw = _narrowed(builder, kinds[0].dtype, value)
    size = context.get_abi_sizeof(raw.type)
    written = builder.store(raw, _place(builder, target, index, raw.type), align=size)
    written.set_metadata("nontemporal", builder.module.add_metadata([_I32(1)]))


@_primitive(lambda: types.void)
def finish_streams(context: Any, builder: Any, kinds: Any) -> None:
    """Other threads may not see what `stream` wrote until this is done."""
    builder.fence("seq_cst")


@_primitive(lambda value: types.float64)
def sum_of_lanes(context: Any, builder: Any, kinds: Any, value: Any) -> Any:
    """In float64, half upon half."""
    lanes = value.type.count
    value = builder.fpext(value, ir.VectorType(ir.DoubleType(), lanes))
    while lanes := lanes // 2:
        halves = (ir.VectorType(_I32, lanes)(list(range(i, i + lanes))) for i in (0, lanes))
        value = builder.fadd(*(builder.shuffle_vector(value, value, half) for half in halves))
    return builder.extract_element(value, _I32(0))


@_primitive(lambda *_: types.void)
def call(context: Any, builder: Any, kinds: Any, address: Any, *arguments: Any) -> None:
    """Call the C function at an address."""
    function = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
    builder.call(builder.inttoptr(address, function.as_pointer()), arguments)


@_primitive(lambda *_: types.void)
def add_into(context: Any, builder: Any, kinds: Any, totals: Any, index: Any, value: Any) -> None:
    """Add each lane to its own float64, from totals[index] on."""
    doubles = ir.VectorType(ir.DoubleType(), value.type.count)
    place = _place(builder, totals, index, doubles)
    total = builder.fadd(builder.load(place, align=1), builder.fpext(value, doubles))
    builder.store(total, place, align=1)


@_primitive(lambda *_: types.void)
def prefetch(context: Any, builder: Any, kinds: Any, source: Any, index: Any) -> None:
    """Ask for source[index] in the cache. Harmless at any address."""
    place = _place(builder, source, index, ir.IntType(8))
    _call(builder, "llvm.prefetch.p0", ir.VoidType(), place, _I32(0), _I32(3), _I32(1))


@_primitive(lambda mask, chosen, other: chosen)
def where(context: Any, builder: Any, kinds: Any, mask: Any, chosen: Any, other: Any) -> Any:
    return builder.select(mask, chosen, other)


@_primitive(lambda a, b, c: a)
def multiply_add(context: Any, builder: Any, kinds: Any, a: Any, b: Any, c: Any) -> Any:
    return _call(builder, f"llvm.fmuladd.{_suffix(a.type)}", a.type, a, b, c)


def _operator(symbol: Any, emit: Callable[..., Any], compares: bool = False) -> None:
    @type_callable(symbol)
    def _(context: Any) -> Any:
        def typer(a: Any, b: Any) -> Any:
            if isinstance(a, Vector) and a == b:
                return Vector(types.boolean, a.lanes) if compares else a
            return None

        return typer

    lower_builtin(symbol, Vector, Vector)(lambda context, builder, _, pair: emit(builder, *pair))


_operator(operator.add, ir.IRBuilder.fadd)
_operator(operator.sub, ir.IRBuilder.fsub)
_operator(operator.mul, ir.IRBuilder.fmul)
_operator(operator.truediv, ir.IRBuilder.fdiv)
_operator(operator.and_, ir.IRBuilder.and_)
_operator(operator.le, lambda builder, a, b: builder.fcmp_ordered("<=", a, b), compares=True)
