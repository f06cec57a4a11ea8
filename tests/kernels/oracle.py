"""The method in float64, one channel at a time, with gradients from autograd.

It shares no code with the package.
"""

import math
from types import SimpleNamespace

import torch
import torch.nn.functional as F

# Where the slope jumps.
KINKS = {"relu": [0], "relu6": [0, 6], "leaky_relu": [0], "hardswish": [-3, 3]}


def channel_statistics(values, threshold, eps, variance_floor):
    """μ′, v′, k, and how near a value lies to the threshold, in deviations."""
    kept, margin = values, math.inf
    if threshold is not None:
        z = ((values - values.mean()) / (values.var(correction=0) + eps).sqrt()).abs().detach()
        kept, margin = values[z <= threshold], (z - threshold).abs().min().item()
    if len(kept) < 2 or kept.var(correction=0) < eps:
        kept = values
    var = max(kept.var(correction=0), variance_floor * values.var(correction=0))
    return kept.mean(), var, len(kept), margin


def formula(
    x,
    weight=None,
    bias=None,
    residual=None,
    grad=None,
    *,
    threshold=4.0,
    eps=1e-5,
    target_mean=0.0,
    target_std=1.0,
    variance_floor=0.01,
    activation=None,
):
    inputs = _leaves({"x": x, "weight": weight, "bias": bias, "residual": residual})
    outputs, statistics = [], []
    for c, values in enumerate(inputs["x"].unbind(1)):
        mean, var, kept, margin = channel_statistics(
            values.flatten(), threshold, eps, variance_floor
        )
        z = target_std * (values - mean) / (var + eps).sqrt() + target_mean
        z = z if weight is None else z * inputs["weight"][c]
        outputs.append(z if bias is None else z + inputs["bias"][c])
        statistics.append([mean.item(), var.item() * kept / max(kept - 1, 1), kept, margin])
    z = torch.stack(outputs, 1) + inputs.get("residual", 0)
    y = z if activation is None else getattr(F, activation)(z)
    mean, var, kept, margin = torch.tensor(statistics, dtype=torch.float64).T
    grads = {}
    if grad is not None:
        found = torch.autograd.grad(y, list(inputs.values()), grad.cpu().double())
        grads = dict(zip(inputs, found, strict=True))
    return SimpleNamespace(
        y=y.detach(), z=z.detach(), grads=grads, mean=mean, var=var, kept=kept, margin=margin.min()
    )


def group_formula(x, groups, weight, bias, residual, grad, *, activation=None, **settings):
    """Each group of each sample as a channel; then γ, β, the residual and the activation."""
    sets = x.reshape(1, x.shape[0] * groups, -1)
    inputs = {"x": formula(sets, **settings).y.view(x.shape), "weight": weight, "bias": bias}
    inputs = _leaves({**inputs, "residual": residual})
    z = inputs["x"].movedim(1, -1) * inputs.get("weight", 1) + inputs.get("bias", 0)
    z = z.movedim(-1, 1) + inputs.get("residual", 0)
    y = z if activation is None else getattr(F, activation)(z)
    found = torch.autograd.grad(y, list(inputs.values()), grad.cpu().double())
    grads = dict(zip(inputs, found, strict=True))
    normalised = formula(sets, grad=grads["x"].reshape(sets.shape), **settings)
    grads["x"] = normalised.grads["x"].view(x.shape)
    return SimpleNamespace(y=y.detach(), z=z.detach(), grads=grads, sets=normalised)


def _leaves(tensors):
    return {
        k: t.detach().cpu().double().requires_grad_() for k, t in tensors.items() if t is not None
    }


def stored_after_one_step(want, momentum=0.1, eps=1e-5, target_mean=0.0, target_std=1.0, **_):
    """A fresh layer's running mean and variance after that batch."""
    var = (1 - momentum + momentum * want.var) / target_std**2
    return momentum * want.mean - target_mean * (var + eps / target_std**2).sqrt(), var
