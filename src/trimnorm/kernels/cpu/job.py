"""One call, as the kernels see it: a record of addresses and numbers."""

import struct
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from trimnorm.kernels.contract import Settings, Tensors

# Addresses, or 0 for none. Parameters, their gradients and running statistics are in the type that
# x is computed in. `table`, (table.ROWS, width), and `partials`, (chunks, PARTIAL_ROWS, width),
# are scratch. `block` channels go through a phase together. With `streams`, `out` is written
# past the cache.
_INTEGERS = [*Tensors._fields, "table", "partials"]
_INTEGERS += ["rows", "channels", "plane", "width", "chunks", "block", "streams", "from_output"]
_FLOATS = [*Settings._fields[:-1], "momentum"]

JOB = np.dtype([(name, "i8") for name in _INTEGERS] + [(name, "f8") for name in _FLOATS])
pack = struct.Struct(f"{len(_INTEGERS)}q{len(_FLOATS)}d").pack

PARTIAL_ROWS = 3
MOST_LANES = 16  # `width` is the number of channels, rounded up to a multiple of this


def _record_at(_: Any, address: Any) -> Any:
    record = numba.from_dtype(JOB)

    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.bitcast(values[0], context.get_value_type(record))

    return record(address), codegen


def _address_of_record(_: Any, record: Any) -> Any:
    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.ptrtoint(values[0], context.get_value_type(numba.int64))

    return numba.int64(record), codegen


def _copy_of_record(_: Any, record: Any) -> Any:
    """LLVM knows that no store can change a copy, and so it can vectorise a loop."""
    fields = [ir.IntType(64)] * len(_INTEGERS) + [ir.DoubleType()] * len(_FLOATS)

    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        original = builder.bitcast(values[0], ir.LiteralStructType(fields).as_pointer())
        copy = cgutils.alloca_once_value(builder, builder.load(original, align=1))
        return builder.bitcast(copy, values[0].type)

    return record(record), codegen


job_at: Any = intrinsic(_record_at)
address_of: Any = intrinsic(_address_of_record)
copy_of: Any = intrinsic(_copy_of_record)
