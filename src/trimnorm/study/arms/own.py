"""A user's norm: their function builds the replacement of each batch norm."""

import inspect
from pathlib import Path

from torch import nn
from torch.nn.parameter import is_lazy

from trimnorm._torch import BatchNorm
from trimnorm.common.state import random_state_kept
from trimnorm.common.user_code import UserFunction
from trimnorm.errors import UserError
from trimnorm.study.arms.replacements import OWN_MARK, replace_batch_norms
from trimnorm.study.schema import NormConfig


def install_own(model: nn.Module, config: NormConfig, base: Path) -> None:
    """Replace each batch norm by what the arm's function returns for it."""
    function = UserFunction("norm", config.norm, base)
    function.check_call("the stock layer, then the arm's args", 1, config.args)
    build = function.load()

    def make(stock: BatchNorm) -> nn.Module:
        if list(stock.children()) and isinstance(stock, nn.BatchNorm2d):
            # timm's norm holds an activation, which would run twice if the function kept the layer.
            options = stock.eps, stock.momentum, stock.affine, stock.track_running_stats
            tensors = *stock.named_parameters(recurse=False), *stock.named_buffers(recurse=False)
            stock = nn.BatchNorm2d(stock.num_features, *options)
            for name, tensor in tensors:
                setattr(stock, name, tensor)
        layer = build(stock, **config.args)
        if not isinstance(layer, nn.Module):
            given = "a class" if inspect.isclass(layer) else f"{layer!r:.60}"
            raise UserError(
                f"{function.setting} returned {given}, not an nn.Module; return the layer that "
                "takes the stock one's place, or the stock one to keep it"
            )
        if any(map(is_lazy, [*layer.parameters(), *layer.buffers()])):
            raise UserError(
                f"{function.setting} returned a lazy layer, whose weights would not exist when "
                "the optimizer is built; give it its size, the stock layer's num_features"
            )
        vars(layer)[OWN_MARK] = True
        return layer

    with random_state_kept(weight.device for weight in model.parameters()):
        replace_batch_norms(model, make)
