"""One call, as the kernels see it: a record of addresses and numbers, and a set of stages."""

import struct

import numpy as np

# Tensors of x's shape. `added` is the residual going forward, and `Saved.extra` going back.
_ADDRESSES = ["x", "out", "added", "grad", "gated"]
# Per-channel tensors, in the type that x is computed in, or 0 for none; then those in float64.
_ADDRESSES += ["weight", "bias", "running_mean", "running_var", "grad_weight", "grad_bias"]
_ADDRESSES += ["stats", "tally", "grad_sums"]
# Scratch: `table` is (TABLE_ROWS, width), and `partials` is (chunks, PARTIAL_ROWS, width).
_ADDRESSES += ["table", "partials"]
_INTEGERS = [*_ADDRESSES, "rows", "channels", "plane", "width", "chunks", "activation"]
_FLOATS = ["threshold", "eps", "target_mean", "target_std", "variance_floor", "momentum"]

JOB = np.dtype([(name, "i8") for name in _INTEGERS] + [(name, "f8") for name in _FLOATS])
pack = struct.Struct(f"{len(_INTEGERS)}q{len(_FLOATS)}d").pack

NO_ACTIVATION, RELU, SILU = range(3)
ACTIVATIONS = {None: NO_ACTIVATION, "relu": RELU, "silu": SILU}

# Rows of `table`: what the sweeps need of each channel. With d = x − CENTRE,
#   z = d·SCALE + SHIFT,   ∂L/∂x = g·SCALE − (d·SLOPE + OFFSET), by KEPT_ or DROPPED_ rows.
CENTRE, LOWEST, HIGHEST, SCALE, SHIFT = range(5)
KEPT_SLOPE, KEPT_OFFSET, DROPPED_SLOPE, DROPPED_OFFSET = range(5, 9)
TABLE_ROWS = 9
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
SWEEPS = SUM_ALL | SUM_KEPT | APPLY | SUM_GRAD | APPLY_GRAD
