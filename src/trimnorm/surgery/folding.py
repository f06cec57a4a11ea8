"""New values for a layer's tensors that leave its eval function as it is.

All are worked out in float64 and checked before any is written, so an error changes nothing.
"""

from collections import defaultdict
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from trimnorm._torch import buffer_slots, parameter_slots
from trimnorm.errors import UserError
from trimnorm.layers.base import FilteredNorm
from trimnorm.surgery.selection import label

Values = dict[str, Tensor]  # by attribute name


class Target(NamedTuple):
    mean: float = 0.0
    std: float = 1.0


def target_of(layer: nn.Module) -> Target:
    if isinstance(layer, FilteredNorm):
        return Target(layer.target_mean, layer.target_std)
    return Target()


def plain_eps(layer: Any) -> float:
    eps = layer._plain_eps() if isinstance(layer, FilteredNorm) else layer.eps
    # Rounded, so that 1e-5 comes back as 1e-5 after a division and a product.
    return eps if eps == layer.eps else float(f"{eps:.15g}")


def has_statistics(layer: nn.Module) -> bool:
    return getattr(layer, "running_mean", None) is not None


def is_trained(layer: Any) -> bool:
    """Whether the running statistics have moved; for a layer without them, whether β has."""
    if not has_statistics(layer):
        return layer.bias is not None and not layer.bias.is_meta and bool(layer.bias.any())
    if layer.running_mean.is_meta:
        return False
    fresh = fresh_statistics(layer, target_of(layer))
    # Folded values are rounded; the stock 0 and 1 are exact.
    rounding = 0 if target_of(layer) == Target() else torch.finfo(layer.running_var.dtype).eps
    tolerance = rounding and max(rounding, 1e-6)
    return not all(
        torch.allclose(_wide(getattr(layer, name)), value, rtol=tolerance, atol=0)
        for name, value in fresh.items()
    )


def fresh_statistics(layer: Any, target: Target) -> Values:
    """μ = 0 and v = 1, folded."""
    zeros = torch.zeros(layer.running_mean.shape, dtype=torch.float64, device="cpu")
    return _folded(layer, zeros, zeros + 1, target)


def retargeted(name: str, layer: Any, new: Target, *, keep_function: bool) -> Values:
    """The tensors for another m and s. To keep the function, γ and β absorb the difference."""
    old = target_of(layer)
    if old == new or any(tensor.is_meta for tensor in _own_tensors(layer).values()):
        return {}
    if not keep_function:
        return fresh_statistics(layer, new) if has_statistics(layer) else {}

    values = {}
    if has_statistics(layer):
        var = _wide(layer.running_var)
        mean = _wide(layer.running_mean) + old.mean * torch.sqrt(var + layer.eps)
        values = _folded(layer, mean, var * old.std**2, new)
    gain = old.std / new.std
    shift = old.mean - gain * new.mean
    if layer.weight is None or (shift and layer.bias is None):
        raise UserError(
            f"{label(name, layer)} has no {'γ and β' if layer.weight is None else 'β'} to absorb "
            f"the change from target_mean={old.mean:g}, target_std={old.std:g} to {new.mean:g}, "
            f"{new.std:g}, so its outputs would change; build it with affine=True and a bias, or "
            "leave it out with convert(model, layers=...). The model is unchanged"
        )
    values["weight"] = _wide(layer.weight) * gain
    if shift:
        values["bias"] = _wide(layer.bias) + _wide(layer.weight) * shift
    return values


def recentred(layer: Any, mean: Tensor, var: Tensor) -> Values:
    """The tensors for new running statistics, given unfolded. NaN keeps a channel as it is."""
    values = _folded(layer, mean, var, target_of(layer))
    # γ and β make up for the buffers as they will be stored, rounding included.
    mean, var = (_wide(value.to(getattr(layer, name).dtype)) for name, value in values.items())
    old_mean, old_var = _wide(layer.running_mean), _wide(layer.running_var)
    usable = mean.isfinite() & var.isfinite() & (var + layer.eps > 0)
    mean, var = torch.where(usable, mean, old_mean), torch.where(usable, var, old_var)
    slope = _wide(layer.weight) / torch.sqrt(old_var + layer.eps)
    return {
        "running_mean": mean,
        "running_var": var,
        "weight": slope * torch.sqrt(var + layer.eps),
        "bias": _wide(layer.bias) + slope * (mean - old_mean),
    }


def write(model: nn.Module, changes: dict[nn.Module, Values]) -> None:
    """Check all the changes, then copy them into the tensors that are there."""
    names = {layer: name for name, layer in model.named_modules()}
    holders = defaultdict(list)
    for module in names:
        for key, tensor in _own_tensors(module).items():
            holders[id(tensor)].append((module, key))
    for layer, values in changes.items():
        for key, value in values.items():
            tensor = getattr(layer, key)
            wanted = [changes.get(module, {}).get(k) for module, k in holders[id(tensor)]]
            if key not in _own_tensors(layer):
                problem = "is computed, as by pruning or a parametrization; remove that first"
            elif any(other is None or not _same(other, value) for other in wanted):
                problem = "is shared with a layer that needs another value; untie them first"
            elif (_wide(tensor).isfinite() & ~value.to(tensor.dtype).isfinite()).any():
                problem = f"would not be finite in {tensor.dtype}; call model.float() first"
            else:
                continue
            raise UserError(
                f"the {key} of {label(names[layer], layer)} has to change, but {problem}. "
                "The model is unchanged"
            )
    for layer, values in changes.items():
        for key, value in values.items():
            tensor = getattr(layer, key)
            with torch.inference_mode(tensor.is_inference()), torch.no_grad():
                tensor.copy_(value.to(tensor.dtype))


def _folded(layer: Any, mean: Tensor, var: Tensor, target: Target) -> Values:
    var, eps = var / target.std**2, plain_eps(layer) / target.std**2
    return {"running_mean": mean - target.mean * torch.sqrt(var + eps), "running_var": var}


def _own_tensors(module: nn.Module) -> dict[str, Tensor]:
    tensors = {**parameter_slots(module), **buffer_slots(module)}
    return {key: tensor for key, tensor in tensors.items() if tensor is not None}


def _same(a: Tensor, b: Tensor) -> bool:
    return a is b or torch.equal(a, b)


def _wide(tensor: Tensor) -> Tensor:
    return tensor.detach().cpu().double()  # some devices have no float64
