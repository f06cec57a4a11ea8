"""`SampleGuard`'s work on a table on the CPU, in one pass.

It gives what `scoring.score` and `repair.repair` give, whose thirty small operations would take
as long as a small network's whole step. Numba loads when the first table arrives.
"""

import math

import numpy as np

from trimnorm.common.jit import serial_kernel


@serial_kernel
def guard_table(
    x: np.ndarray, figures: np.ndarray, weights: np.ndarray, sizes: np.ndarray, counts: np.ndarray
) -> tuple[np.ndarray, np.ndarray, bool]:
    """Return the repaired table, which rows changed, and whether any did; add to `counts`.

    `x` is (N, C) and contiguous. The next three are a `Memory`'s first three buffers.
    """
    rows, columns = x.shape
    centre, inverse_scale, bound = np.empty((3, columns), x.dtype)
    for j in range(columns):
        weight = max(weights[j], 1e-30)
        centre[j], inverse_scale[j] = figures[0, j] / weight, figures[1, j] / weight
        bound[j] = figures[2, j] / weight
    log_size_bound = sizes[2] / max(sizes[0], 1e-30)
    zero, one, infinity = x.dtype.type(0), x.dtype.type(1), x.dtype.type(math.inf)

    out, flagged, changed = x, np.zeros(rows, np.bool_), False
    distance = np.empty(columns, x.dtype)
    for i in range(rows):
        gaps = present = far = roots = zero
        for j in range(columns):
            value = x[i, j]
            finite = abs(value) < infinity
            d = abs(value - centre[j]) * inverse_scale[j] if finite & (value != zero) else zero
            distance[j] = d
            gaps += zero if finite else one
            present += one if d > zero else zero
            far += one if d > bound[j] else zero
            roots += np.sqrt(d) - one if d > one else zero

        # log d ≤ 2(√d − 1), so few rows need their logarithms.
        oversized, allowed = False, log_size_bound * max(present - 1, 2)
        if 2 * roots > allowed:
            total = largest = 0.0
            for j in range(columns):
                log = math.log(max(distance[j], one))
                total, largest = total + log, max(largest, log)
            oversized = total - largest > allowed
        too_large = oversized or far > 0
        counts[0] += 1
        if not too_large and not gaps:
            continue

        if not changed:
            out, changed = x.copy(), True
        flagged[i] = True
        counts[1] += 1
        counts[2] += too_large
        counts[3] += gaps > 0
        for j in range(columns):
            out[i, j] = x[i, j] if abs(x[i, j]) < infinity else centre[j]
        if too_large:
            target = one if oversized else one + one
            for j in range(columns):
                if distance[j] > (one if oversized else bound[j]):
                    out[i, j] = centre[j] + (x[i, j] - centre[j]) * (target / distance[j])
    return out, flagged, changed
