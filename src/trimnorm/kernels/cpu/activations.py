"""Each activation and its backward on vectors. A job names one by its number in `CODES`."""

from collections.abc import Callable, Sequence
from typing import Any

from numba.core import cgutils
from numba.extending import intrinsic

from trimnorm.kernels.activations import LEAKY_SLOPE
from trimnorm.kernels.cpu.lanes import Lanes

_intrinsic: Any = intrinsic  # Numba's annotation counts the typing context as an argument


def _relu(z: Lanes) -> Lanes:
    return _relu_backward(z, z)


def _relu_backward(g: Lanes, z: Lanes) -> Lanes:
    return g.unless(z <= 0, 0)


def _relu6(z: Lanes) -> Lanes:
    return z.clamp(0, 6)


def _relu6_backward(g: Lanes, z: Lanes) -> Lanes:
    return g.unless(z <= 0, 0).unless(z >= 6, 0)


def _leaky_relu(z: Lanes) -> Lanes:
    return _leaky_relu_backward(z, z)


def _leaky_relu_backward(g: Lanes, z: Lanes) -> Lanes:
    return (g * LEAKY_SLOPE).unless(z > 0, g)


def _hardswish(z: Lanes) -> Lanes:
    return z * ((z + 3).clamp(0, 6) * (1 / 6))


def _hardswish_backward(g: Lanes, z: Lanes) -> Lanes:
    return g.unless(z < 3, g * z.multiply_add(1 / 3, 0.5)).unless(z <= -3, 0)


def _sigmoid(z: Lanes) -> Lanes:
    return 1 / ((0 - z).exp() + 1)


def _silu(z: Lanes) -> Lanes:
    return z * _sigmoid(z)


def _silu_backward(g: Lanes, z: Lanes) -> Lanes:
    gate = _sigmoid(z)
    return g * gate * z.multiply_add(1 - gate, 1)


def _gelu(z: Lanes) -> Lanes:
    return z * z.normal_cdf()


def _gelu_backward(g: Lanes, z: Lanes) -> Lanes:
    return g * z.multiply_add(z.normal_density(), z.normal_cdf())


_FORMS = {
    "relu": (_relu, _relu_backward),
    "relu6": (_relu6, _relu6_backward),
    "leaky_relu": (_leaky_relu, _leaky_relu_backward),
    "hardswish": (_hardswish, _hardswish_backward),
    "silu": (_silu, _silu_backward),
    "gelu": (_gelu, _gelu_backward),
}
CODES = {name: code for code, name in enumerate([None, *_FORMS])}


def _by_code(forms: Sequence[Callable[..., Lanes]]) -> Callable[..., Any]:
    """Generates the code that applies one of these. The first is the fastest to reach."""

    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        code, _, *vectors = values
        arguments = [Lanes(builder, vector) for vector in vectors]
        result, done = cgutils.alloca_once(builder, vectors[0].type), builder.append_basic_block()
        for own, form in enumerate(forms[:-1], 1):
            with builder.if_then(builder.icmp_signed("==", code, code.type(own)), likely=True):
                builder.store(form(*arguments).value, result)
                builder.branch(done)
        builder.store(forms[-1](*arguments).value, result)
        builder.branch(done)
        builder.position_at_end(done)
        return builder.load(result)

    return codegen


@_intrinsic
def activate(_: Any, code: Any, like: Any, z: Any) -> Any:
    return z(code, like, z), _by_code([forward for forward, _ in _FORMS.values()])


@_intrinsic
def below_activation(_: Any, code: Any, like: Any, g: Any, z: Any) -> Any:
    return z(code, like, g, z), _by_code([backward for _, backward in _FORMS.values()])
