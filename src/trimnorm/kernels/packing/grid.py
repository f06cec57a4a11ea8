"""The grid of values that the codes of one block stand for, which all backends share.

A block is up to `BLOCK` values of one channel. With `least` and `largest` its finite extremes:

    origin = the point of [least, largest] that is nearest to zero
    step   = (largest − least) / (2^bits − 2)
    first  = ceil((least − origin) / step)
    code   = ceil((x − origin) / step) − first
    x      ≈ origin + (first + code − ½)·step, clamped to [least, largest]

Zero lies on a border between two codes, so whether x > 0 survives exactly. The one code that this
leaves unused, 2^bits − 1, marks an inf or a NaN, and comes back as NaN.
"""

BLOCK = 256
# Steps are wider by this share of one step over the whole range, so that rounding errors cannot
# push the largest value into the unused code.
SLACK = 1 / 256
SMALLEST_STEP = 1e-37  # its inverse is finite in float32
