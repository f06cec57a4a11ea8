"""Compute new values for a norm's tensors that leave its eval-mode function as it is.

A batch norm with target mean m and deviation s stores its statistics μ and v folded:

    running_var = v/s²      eps = plain eps/s²      running_mean = μ − m·√(running_var + eps)

All values are computed in float64, and checked before any is written, so an error changes nothing.
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from trimnorm._torch import buffer_slots, parameter_slots
from trimnorm.errors import UserError
from trimnorm.layers.base import FilteredNorm
from trimnorm.surgery.kinds import Norm
from trimnorm.surgery.selection import Model, describe

Values = dict[str, Tensor]  # by attribute name, in float64 on the CPU


class Target(NamedTuple):
    """The mean and standard deviation of a norm's output before γ and β."""

    mean: float = 0.0
    std: float = 1.0


def tensors_of(layer: Norm) -> dict[str, Tensor]:
    """Return those of weight, bias, running_mean and running_var that the layer has."""
    names = "weight", "bias", "running_mean", "running_var"
    return {name: tensor for name in names if (tensor := getattr(layer, name, None)) is not None}


def has_statistics(layer: nn.Module) -> bool:
    """Return whether the layer has running statistics, and so does not filter in eval mode."""
    return getattr(layer, "running_mean", None) is not None


def plain_eps(layer: Norm) -> float:
    """Return the layer's eps without the target folded in."""
    eps = layer._plain_eps() if isinstance(layer, FilteredNorm) else layer.eps
    # Rounded, so that 1e-5 comes back as 1e-5 after a division and a product.
    return eps if eps == layer.eps else float(f"{eps:.15g}")


def is_trained(layer: Norm) -> bool:
    """Return whether the running statistics have moved or, in a layer without them, β has."""
    tensors, target = tensors_of(layer), _target_of(layer)
    if any(tensor.is_meta for tensor in tensors.values()):
        return False
    if not has_statistics(layer):
        return "bias" in tensors and bool(tensors["bias"].any())
    # The stock 0 and 1 are exact, but folded values have been rounded.
    rounding = max(torch.finfo(tensors["running_var"].dtype).eps, 1e-6)
    tolerance = 0 if target == Target() else rounding
    return not all(
        torch.allclose(_float64(tensors[name]), value, rtol=tolerance, atol=0)
        for name, value in _initial_statistics(layer, target).items()
    )


def change_target(name: str, layer: Norm, new: Target, *, keep_function: bool) -> Values:
    """Return the tensors that change when the layer takes on a new target.

    With `keep_function`, γ and β absorb the difference. Without, the layer must be untrained: they
    stay, and its output takes on the new target.
    """
    tensors, old = tensors_of(layer), _target_of(layer)
    if old == new or any(tensor.is_meta for tensor in tensors.values()):
        return {}
    if not keep_function:
        return _initial_statistics(layer, new) if has_statistics(layer) else {}

    gain = old.std / new.std
    shift = old.mean - gain * new.mean
    if "weight" not in tensors or (shift and "bias" not in tensors):
        raise UserError(
            f"{describe({layer: name})} has no {'β' if 'weight' in tensors else 'γ and β'} to "
            f"absorb the change from target_mean={old.mean:g}, target_std={old.std:g} to "
            f"{new.mean:g}, {new.std:g}, so its outputs would change; build it with affine=True "
            "and a bias, or leave it out with convert(model, layers=...). The model is unchanged"
        )
    now = {key: _float64(tensor) for key, tensor in tensors.items()}
    values = {"weight": now["weight"] * gain}
    if shift:
        values["bias"] = now["bias"] + now["weight"] * shift
    if has_statistics(layer):
        mean = now["running_mean"] + old.mean * torch.sqrt(now["running_var"] + layer.eps)
        values |= _fold(layer, mean, now["running_var"] * old.std**2, new)
    return values


def change_statistics(layer: Norm, mean: Tensor, var: Tensor) -> Values:
    """Return the tensors for new, unfolded running statistics. NaN leaves a channel as it is."""
    tensors = tensors_of(layer)
    now = {key: _float64(tensor) for key, tensor in tensors.items()}
    # γ and β make up for the buffers as they will be stored, rounding included.
    folded = _fold(layer, mean, var, _target_of(layer))
    mean, var = (_float64(value.to(tensors[key].dtype)) for key, value in folded.items())
    usable = mean.isfinite() & var.isfinite() & (var + layer.eps > 0)
    mean = torch.where(usable, mean, now["running_mean"])
    var = torch.where(usable, var, now["running_var"])
    slope = now["weight"] / torch.sqrt(now["running_var"] + layer.eps)
    return {
        "running_mean": mean,
        "running_var": var,
        "weight": slope * torch.sqrt(var + layer.eps),
        "bias": now["bias"] + slope * (mean - now["running_mean"]),
    }


def write(model: nn.Module, changes: Mapping[Model, Values]) -> None:
    """Check every change, then copy the values into the layers' existing tensors."""
    names = {module: name for name, module in model.named_modules()}
    new = {(id(layer), key): value for layer in changes for key, value in changes[layer].items()}
    holders = defaultdict(list)  # of each tensor: the (module, attribute) pairs that register it
    for module in names:
        for key, tensor in (*parameter_slots(module).items(), *buffer_slots(module).items()):
            holders[id(tensor)].append((id(module), key))

    for layer, values in changes.items():
        for key, value in values.items():
            tensor = getattr(layer, key)
            sharing = holders[id(tensor)]
            if (id(layer), key) not in sharing:
                problem = "is computed, as by pruning or a parametrization; remove that first"
            elif not all(
                holder in new and (new[holder] is value or torch.equal(new[holder], value))
                for holder in sharing
            ):
                problem = "is shared with a layer that needs another value; untie them first"
            elif (_float64(tensor).isfinite() & ~value.to(tensor.dtype).isfinite()).any():
                problem = f"would not be finite in {tensor.dtype}; call model.float() first"
            else:
                continue
            raise UserError(
                f"the {key} of {describe({layer: names[layer]})} has to change, but {problem}. "
                "The model is unchanged"
            )

    for layer, values in changes.items():
        for key, value in values.items():
            tensor = getattr(layer, key)
            with torch.inference_mode(tensor.is_inference()), torch.no_grad():
                tensor.copy_(value.to(tensor.dtype))


def _target_of(layer: Norm) -> Target:
    return Target(*layer._target) if isinstance(layer, FilteredNorm) else Target()


def _initial_statistics(layer: Norm, target: Target) -> Values:
    zeros = torch.zeros(tensors_of(layer)["running_mean"].shape, dtype=torch.float64, device="cpu")
    return _fold(layer, zeros, zeros + 1, target)


def _fold(layer: Norm, mean: Tensor, var: Tensor, target: Target) -> Values:
    var, eps = var / target.std**2, plain_eps(layer) / target.std**2
    return {"running_mean": mean - target.mean * torch.sqrt(var + eps), "running_var": var}


def _float64(tensor: Tensor) -> Tensor:
    return tensor.detach().cpu().double()  # some devices have no float64
