"""One call, as the kernels see it: a record of addresses and numbers, and a set of stages."""

import struct

import numpy as np

from trimnorm.kernels.contract import Settings, Tensors

# Addresses, or 0 for none. Parameters, their gradients and running statistics are in the type that
# x is computed in. `table`, (table.ROWS, width), and `partials`, (chunks, PARTIAL_ROWS, width),
# are scratch.
_INTEGERS = [*Tensors._fields, "table", "partials"]
_INTEGERS += ["rows", "channels", "plane", "width", "chunks", "activation", "from_output"]
_FLOATS = [*Settings._fields[:-1], "momentum"]

JOB = np.dtype([(name, "i8") for name in _INTEGERS] + [(name, "f8") for name in _FLOATS])
pack = struct.Struct(f"{len(_INTEGERS)}q{len(_FLOATS)}d").pack

PARTIAL_ROWS = 3
MOST_LANES = 16  # `width` is the number of channels, rounded up to a multiple of this

# The stages, one bit each, in the order in which they run.
(
    PICK_CENTRE,
    SUM_ALL,
    FINISH_ALL,
    SET_BOUNDS,
    LOAD_BOUNDS,
    SUM_KEPT,
    FINISH_KEPT,
    SETTLE,
    LOAD_AFFINE,
    APPLY,
    SUM_GRAD,
    FINISH_GRAD,
    LOAD_SLOPES,
    APPLY_GRAD,
) = (1 << bit for bit in range(14))
# These go over x; the others work on one channel's numbers.
PASSES = SUM_ALL | SUM_KEPT | APPLY | SUM_GRAD | APPLY_GRAD
