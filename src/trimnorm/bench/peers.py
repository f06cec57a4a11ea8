"""Our layer and its peers, each as a module of (x, residual)."""

import torch
from torch import Tensor, nn

from trimnorm.bench.cases import Case
from trimnorm.bench.timing import OURS
from trimnorm.layers import FilteredBatchNorm2d

STOCK, FORMULA = "stock", "formula"
COMPILED_STOCK, COMPILED_FORMULA = "compiled stock", "compiled formula"


class Formula(nn.BatchNorm2d):
    """The method as one would write it in plain torch, without the edge rules."""

    def forward(self, input: Tensor) -> Tensor:
        x, over = input.to(self.weight.dtype), (0, 2, 3)
        with torch.no_grad():
            var, mean = torch.var_mean(x, over, correction=0, keepdim=True)
            kept = (x - mean).abs() <= 4 * torch.sqrt(var + self.eps)
            count = kept.sum(over, keepdim=True)
        centred = x - (x * kept).sum(over, keepdim=True) / count
        var = (centred.square() * kept).sum(over, keepdim=True) / count
        scale = self.weight.view(-1, 1, 1) * torch.rsqrt(var + self.eps)
        return (centred * scale + self.bias.view(-1, 1, 1)).to(input.dtype)


class Unfused(nn.Module):
    """In place, as torchvision's blocks do it."""

    def __init__(self, norm: nn.Module, relu: bool) -> None:
        super().__init__()
        self.norm, self.relu = norm, relu

    def forward(self, x: Tensor, residual: Tensor | None) -> Tensor:
        y = self.norm(x)
        if residual is not None:
            y += residual
        return y.relu_() if self.relu else y


def build(name: str, case: Case, channels: int, device: torch.device) -> nn.Module:
    relu, dtype = case.operation != "norm", torch.promote_types(case.dtype, torch.float32)
    if name == OURS:
        activation = "relu" if relu else None
        return FilteredBatchNorm2d(channels, device=device, dtype=dtype, activation=activation)
    norm = nn.BatchNorm2d if name in (STOCK, COMPILED_STOCK) else Formula
    module = Unfused(norm(channels, device=device, dtype=dtype), relu)
    if name in (COMPILED_STOCK, COMPILED_FORMULA):
        module.compile(fullgraph=True, dynamic=False)
    return module
