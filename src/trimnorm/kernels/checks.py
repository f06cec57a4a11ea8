"""Argument checks. The kernels trust what passes these."""

import math
import warnings

from torch import Tensor

from trimnorm.errors import UserError
from trimnorm.kernels.activations import ACTIVATIONS
from trimnorm.kernels.contract import Settings


def checked_settings(
    threshold: float | None,
    eps: float,
    target_mean: float,
    target_std: float,
    variance_floor: float,
    activation: str | None,
) -> Settings:
    # Each comparison is written so that NaN fails it.
    if threshold is not None and not number("threshold", threshold) > 1:
        raise UserError(
            f"threshold must be greater than 1, got {threshold}; use None to turn filtering off"
        )
    if not 0 <= number("eps", eps) < math.inf:
        raise UserError(f"eps must be finite and not negative, got {eps}; the default is 1e-5")
    if not -math.inf < number("target_mean", target_mean) < math.inf:
        raise UserError(f"target_mean must be finite, got {target_mean}; the default is 0")
    if not 0 < number("target_std", target_std) < math.inf:
        raise UserError(
            f"target_std must be finite and greater than 0, got {target_std}; the default is 1"
        )
    if not 1e-150 <= target_std <= 1e150:  # the running variance is divided by its square
        raise UserError(f"target_std must be between 1e-150 and 1e150, got {target_std}")
    if not 0 <= number("variance_floor", variance_floor) <= 1:
        raise UserError(
            f"variance_floor must be between 0 and 1, got {variance_floor}; it is a share of the "
            "unfiltered variance, such as 0.01, and 0 turns it off"
        )
    if activation is not None and not (isinstance(activation, str) and activation in ACTIVATIONS):
        names = ", ".join(f'"{name}"' for name in ACTIVATIONS)
        raise UserError(f"activation must be {names} or None, got {activation!r}")
    return Settings(
        math.inf if threshold is None else float(threshold),
        float(eps),
        float(target_mean),
        float(target_std),
        float(variance_floor),
        activation,
    )


def check_tensors(x: Tensor, residual: Tensor | None, **per_channel: Tensor | None) -> None:
    shape, device = x.shape, x.device
    if len(shape) < 2:
        raise UserError(f"expected an input of shape (N, C, ...), got {tuple(shape)}")
    if not x.is_floating_point():
        raise UserError(f"expected a floating-point input, got {x.dtype}; call .float() on it")
    for name, tensor in per_channel.items():
        if tensor is None:
            continue
        if tensor.dim() != 1 or tensor.numel() != shape[1]:
            raise UserError(
                f"the input has {shape[1]} channels, but {name} has shape {tuple(tensor.shape)}; "
                "it needs one value per channel"
            )
        if tensor.device != device:
            raise _wrong_device(name, tensor, x)
        if not tensor.is_floating_point():
            raise UserError(f"{name} must be floating-point, got {tensor.dtype}")
    if residual is not None:
        if residual.shape != shape:
            raise UserError(
                f"residual must have the input's shape {tuple(shape)}, got {tuple(residual.shape)}"
            )
        if residual.device != device:
            raise _wrong_device("residual", residual, x)


def check_channels(x: Tensor, expected: int) -> None:
    if x.dim() >= 2 and x.shape[1] != expected:
        raise UserError(
            f"the layer was built for {expected} channels, but the input of shape "
            f"{tuple(x.shape)} has {x.shape[1]}; channels go in dimension 1"
        )


def check_batch(x: Tensor, settings: Settings, synchronised: bool = False) -> None:
    """What the stock layer demands before it takes a batch's statistics."""
    if not synchronised and x.numel() == x.shape[1] > 0:
        raise UserError(
            f"Expected more than 1 value per channel when training, got input size {x.shape}; "
            "use a larger batch, drop the last one, or call eval()"
        )
    if settings.eps == 0:
        raise UserError("eps must be greater than 0 when training; the default is 1e-5")


def warn_if_nothing_can_be_filtered(count: int, threshold: float) -> bool:
    """No value among n lies further than √(n − 1) deviations from their mean."""
    if threshold == math.inf or not 0 < count - 1 <= threshold * threshold:
        return False
    warnings.warn(
        f"with {count} values to take statistics over, none can lie beyond threshold="
        f"{threshold:g} deviations, so nothing is filtered; use more than "
        f"{threshold * threshold + 1:g} values (a larger batch) or a lower threshold",
        stacklevel=2,
    )
    return True


def number(name: str, value: float) -> float:
    if type(value) is not float and not hasattr(value, "__float__"):
        raise UserError(f"{name} must be a number, got {value!r}")
    return value


def _wrong_device(name: str, tensor: Tensor, x: Tensor) -> UserError:
    return UserError(
        f"the input is on {x.device}, but {name} is on {tensor.device}; move them to one device"
    )
