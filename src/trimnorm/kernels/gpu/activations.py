"""Each activation and its backward on a tile.

Branches, since Triton's cache would not notice a change to a function that came from a table.
"""

import triton
import triton.language as tl

NAMES = {None, "relu", "silu"}


@triton.jit
def activate(z: tl.tensor, OPTIONS: tl.constexpr) -> tl.tensor:
    if OPTIONS.activation == "relu":
        z = tl.where(z <= 0, 0.0, z)  # NaN passes
    elif OPTIONS.activation == "silu":
        z *= tl.sigmoid(z)
    else:
        tl.static_assert(OPTIONS.activation is None, "this activation has no forward on Triton")
    return z


@triton.jit
def below_activation(g: tl.tensor, z: tl.tensor, OPTIONS: tl.constexpr) -> tl.tensor:
    if OPTIONS.activation == "relu":
        g = tl.where(z <= 0, 0.0, g)
    elif OPTIONS.activation == "silu":
        gate = tl.sigmoid(z)
        g = g * gate * (1 + z * (1 - gate))
    else:
        tl.static_assert(False, "this activation has no backward on Triton")
    return g
