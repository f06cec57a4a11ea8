"""See a batch that is out of scale, in a model that has no running statistics to show it.

A layer norm or a group norm makes the gradient blind to scale, as a batch norm does.
"""

from collections import deque
from contextlib import ExitStack

import torch
from torch import Tensor, nn

from trimnorm._torch import under_func_or_forward_mode
from trimnorm.common.hooks import TransientHook


class InputScale:
    """The mean square of the median sample that enters a model's first linear or convolution."""

    def __init__(self, window: int) -> None:
        self.recent: deque[float] = deque(maxlen=window)  # of the steps that were taken
        self._current: Tensor | None = None

    def watch(self, model: nn.Module, stack: ExitStack) -> None:
        """Hook the first such layer, until `stack` closes."""
        kinds = nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d
        for layer in [module for module in model.modules() if isinstance(module, kinds)][:1]:
            stack.enter_context(layer.register_forward_pre_hook(TransientHook(self._measure)))

    def jump(self) -> float:
        """Return the largest scale since the last step, over the largest of the recent steps."""
        usual = max(self.recent, default=0.0)
        return float(self._current) / usual if usual and self._current is not None else 0.0

    def end_step(self, *, taken: bool) -> None:
        if taken and self._current is not None:
            self.recent.append(float(self._current))
        self._current = None

    def _measure(self, layer: nn.Module, args: tuple) -> None:
        if torch.compiler.is_compiling() or under_func_or_forward_mode():
            return  # their values must not leave the graph
        if layer.training and torch.is_grad_enabled() and args and type(args[0]) is Tensor:
            if args[0].layout != torch.strided or not args[0].numel():
                return
            rows = torch.atleast_2d(args[0].detach()).flatten(1)
            scale = rows.abs().float().square().mean(1).median().nan_to_num(0, 0)
            self._current = (
                scale if self._current is None else self._current.maximum(scale.to(self._current))
            )
