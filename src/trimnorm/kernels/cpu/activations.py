"""Each activation and its backward on vectors. A job names one by its number in `CODES`."""

from typing import Any

from trimnorm.common.jit import inlined
from trimnorm.kernels.cpu.simd import exp, multiply_add, splat, where


@inlined
def _relu(like: Any, z: Any) -> Any:
    return _relu_backward(like, z, z)  # NaN passes


@inlined
def _relu_backward(like: Any, g: Any, z: Any) -> Any:
    zero = splat(like, 0.0)
    return where(z <= zero, zero, g)


@inlined
def _sigmoid(like: Any, z: Any) -> Any:
    one = splat(like, 1.0)
    return one / (one + exp(splat(like, 0.0) - z))


@inlined
def _silu(like: Any, z: Any) -> Any:
    return z * _sigmoid(like, z)


@inlined
def _silu_backward(like: Any, g: Any, z: Any) -> Any:
    gate, one = _sigmoid(like, z), splat(like, 1.0)
    return g * gate * multiply_add(z, one - gate, one)


_FORMS = {"relu": (_relu, _relu_backward), "silu": (_silu, _silu_backward)}
CODES = {name: code for code, name in enumerate([None, *_FORMS])}


def _by_code(first: Any, *others: Any, own: int = 1) -> Any:
    """A function of (code, ...) that calls one of these; compiled code cannot index them."""
    rest = _by_code(*others, own=own + 1) if others else inlined(lambda _, *args: first(*args))
    return inlined(lambda code, *args: first(*args) if code == own else rest(code, *args))


activate, below_activation = (_by_code(*forms) for forms in zip(*_FORMS.values(), strict=True))
