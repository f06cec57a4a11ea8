"""Each activation and its backward on a tile.

Branches, since Triton's cache would not notice a change to a function that came from a table.
"""

import triton
import triton.language as tl

NAMES = {None, "relu", "relu6", "leaky_relu", "hardswish", "silu", "gelu"}


@triton.jit
def _normal_cdf(z: tl.tensor) -> tl.tensor:
    return 0.5 + 0.5 * tl.erf(z * 0.7071067811865476)  # 1/√2


@triton.jit
def activate(z: tl.tensor, OPTIONS: tl.constexpr) -> tl.tensor:
    if OPTIONS.activation == "relu":
        z = tl.where(z <= 0, 0.0, z)  # NaN passes
    elif OPTIONS.activation == "relu6":
        z = tl.where(z <= 0, 0.0, tl.where(z >= 6, 6.0, z))
    elif OPTIONS.activation == "leaky_relu":
        z = tl.where(z > 0, z, z * 0.01)
    elif OPTIONS.activation == "hardswish":
        z *= tl.where(z <= -3, 0.0, tl.where(z < 3, (z + 3) * (1 / 6), 1.0))
    elif OPTIONS.activation == "silu":
        z *= tl.sigmoid(z)
    elif OPTIONS.activation == "gelu":
        z *= _normal_cdf(z)
    else:
        tl.static_assert(OPTIONS.activation is None, "this activation has no forward on Triton")
    return z


@triton.jit
def below_activation(g: tl.tensor, z: tl.tensor, OPTIONS: tl.constexpr) -> tl.tensor:
    if OPTIONS.activation == "relu":
        g = tl.where(z <= 0, 0.0, g)
    elif OPTIONS.activation == "relu6":
        g = tl.where((z <= 0) | (z >= 6), 0.0, g)
    elif OPTIONS.activation == "leaky_relu":
        g = tl.where(z > 0, g, g * 0.01)
    elif OPTIONS.activation == "hardswish":
        g = tl.where(z <= -3, 0.0, tl.where(z < 3, g * (z * (1 / 3) + 0.5), g))
    elif OPTIONS.activation == "silu":
        gate = tl.sigmoid(z)
        g = g * gate * (1 + z * (1 - gate))
    elif OPTIONS.activation == "gelu":
        g *= _normal_cdf(z) + z * tl.exp(-0.5 * z * z) * 0.3989422804014327  # 1/√(2π)
    else:
        tl.static_assert(False, "this activation has no backward on Triton")
    return g
