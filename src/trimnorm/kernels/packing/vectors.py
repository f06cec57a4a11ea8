"""The operations on `cpu.simd`'s vectors of 16 float32 that packing needs beyond that module's."""

from collections.abc import Callable

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from trimnorm.kernels.cpu.simd import Vector

LANES = 16
_FLOATS = Vector(types.float32, LANES)
_I8, _I16, _I32 = ir.IntType(8), ir.IntType(16), ir.IntType(32)


def _operation(result: types.Type) -> Callable[[Callable], Callable]:
    """Define an intrinsic by its result type and by `emit(builder, *arguments)`."""

    def define(emit: Callable) -> Callable:
        def typer(typing_context, *arguments):  # type: ignore[no-untyped-def]
            def codegen(context, builder, signature, packed):  # type: ignore[no-untyped-def]
                values = cgutils.unpack_tuple(builder, packed[0])
                return emit(builder, *values) or context.get_dummy_value()

            return result(types.StarArgTuple.from_types(arguments)), codegen

        return intrinsic(typer)

    return define


def _call(builder: ir.IRBuilder, name: str, result: ir.Type, *values: ir.Value) -> ir.Value:
    signature = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), values)


def _extreme(builder: ir.IRBuilder, comparison: str, a: ir.Value, b: ir.Value) -> ir.Value:
    """One instruction on x86. It gives `b` where `a` is NaN."""
    return builder.select(builder.fcmp_ordered(comparison, a, b), a, b)


def _extreme_lane(builder: ir.IRBuilder, comparison: str, a: ir.Value) -> ir.Value:
    """The extreme of all lanes, in every lane."""
    for distance in 8, 4, 2, 1:
        partners = ir.VectorType(_I32, LANES)([lane ^ distance for lane in range(LANES)])
        a = _extreme(builder, comparison, a, builder.shuffle_vector(a, a, partners))
    return a


lesser = _operation(_FLOATS)(lambda builder, a, b: _extreme(builder, "<", a, b))
greater = _operation(_FLOATS)(lambda builder, a, b: _extreme(builder, ">", a, b))
least_lane = _operation(_FLOATS)(lambda builder, a: _extreme_lane(builder, "<", a))
largest_lane = _operation(_FLOATS)(lambda builder, a: _extreme_lane(builder, ">", a))
ceil = _operation(_FLOATS)(lambda builder, a: _call(builder, "llvm.ceil.v16f32", a.type, a))
first_lane = _operation(types.float32)(lambda builder, a: builder.extract_element(a, _I32(0)))
as_integer = _operation(types.int64)(lambda builder, place: builder.ptrtoint(place, ir.IntType(64)))


def _first_lanes(builder: ir.IRBuilder, count: ir.Value, lanes: int) -> ir.Value:
    order = ir.VectorType(_I32, lanes)
    single = builder.insert_element(order(None), builder.trunc(count, _I32), _I32(0))
    counts = builder.shuffle_vector(single, single, order(None))
    return builder.icmp_signed("<", order(list(range(lanes))), counts)


def _write(builder: ir.IRBuilder, address: ir.Value, count: ir.Value, data: ir.Value) -> None:
    """Store the first `count` bytes of a vector."""
    lanes, place = data.type.count, builder.inttoptr(address, data.type.as_pointer())
    is_whole = builder.icmp_signed(">=", count, count.type(lanes))
    with builder.if_else(is_whole, likely=True) as (whole, part):
        with whole:
            builder.store(data, place, align=1)
        with part:
            name, mask = f"llvm.masked.store.v{lanes}i8.p0", _first_lanes(builder, count, lanes)
            _call(builder, name, ir.VoidType(), data, place, _I32(1), mask)


def _read(builder: ir.IRBuilder, address: ir.Value, count: ir.Value, lanes: int) -> ir.Value:
    """Load a vector of bytes, and read no more than `count`."""
    kind = ir.VectorType(_I8, lanes)
    place, result = builder.inttoptr(address, kind.as_pointer()), cgutils.alloca_once(builder, kind)
    is_whole = builder.icmp_signed(">=", count, count.type(lanes))
    with builder.if_else(is_whole, likely=True) as (whole, part):
        with whole:
            builder.store(builder.load(place, align=1), result)
        with part:
            name, mask = f"llvm.masked.load.v{lanes}i8.p0", _first_lanes(builder, count, lanes)
            builder.store(_call(builder, name, kind, place, _I32(1), mask, kind(0)), result)
    return builder.load(result)


def _to_bytes(builder: ir.IRBuilder, codes: ir.Value) -> ir.Value:
    whole = builder.fptosi(codes, ir.VectorType(_I32, LANES))
    return builder.trunc(whole, ir.VectorType(_I8, LANES))


def _to_floats(builder: ir.IRBuilder, data: ir.Value) -> ir.Value:
    whole = builder.zext(data, ir.VectorType(_I32, LANES))
    return builder.sitofp(whole, ir.VectorType(ir.FloatType(), LANES))


@_operation(types.void)
def store_bytes(builder: ir.IRBuilder, address: ir.Value, count: ir.Value, codes: ir.Value) -> None:
    """Write the first `count` codes, one to a byte."""
    _write(builder, address, count, _to_bytes(builder, codes))


@_operation(_FLOATS)
def load_bytes(builder: ir.IRBuilder, address: ir.Value, count: ir.Value) -> ir.Value:
    return _to_floats(builder, _read(builder, address, count, LANES))


@_operation(types.void)
def store_nibbles(
    builder: ir.IRBuilder, address: ir.Value, count: ir.Value, codes: ir.Value
) -> None:
    """Write the first `count` bytes of the codes, two to a byte."""
    pairs = builder.bitcast(_to_bytes(builder, codes), ir.VectorType(_I16, LANES // 2))
    joined = builder.or_(pairs, builder.lshr(pairs, pairs.type(4)))
    _write(builder, address, count, builder.trunc(joined, ir.VectorType(_I8, LANES // 2)))


@_operation(_FLOATS)
def load_nibbles(builder: ir.IRBuilder, address: ir.Value, count: ir.Value) -> ir.Value:
    joined = _read(builder, address, count, LANES // 2)
    pairs = builder.zext(joined, ir.VectorType(_I16, LANES // 2))
    pairs = builder.and_(builder.or_(pairs, builder.shl(pairs, pairs.type(4))), pairs.type(0x0F0F))
    return _to_floats(builder, builder.bitcast(pairs, ir.VectorType(_I8, LANES)))


@_operation(types.void)
def store_bits(
    builder: ir.IRBuilder, address: ir.Value, x: ir.Value, low: ir.Value, high: ir.Value
) -> None:
    """Write two bytes, with a bit set for each lane unless x ≤ low or x ≥ high."""
    is_set = builder.and_(builder.fcmp_unordered(">", x, low), builder.fcmp_unordered("<", x, high))
    place = builder.inttoptr(address, _I16.as_pointer())
    builder.store(builder.bitcast(is_set, _I16), place, align=1)


@_operation(Vector(types.boolean, LANES))
def load_bits(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
    word = builder.load(builder.inttoptr(address, _I16.as_pointer()), align=1)
    return builder.bitcast(word, ir.VectorType(ir.IntType(1), LANES))
