"""See a batch that is out of scale, in a model that has no running statistics to show it.

A layer norm or a group norm makes the gradient blind to scale, as a batch norm does.
"""

from collections import deque

import torch
from torch import Tensor, nn

from trimnorm._torch import under_func_or_forward_mode


class InputScale:
    """The mean square of the median sample that enters a model's first linear or convolution."""

    def __init__(self, model: nn.Module | None, window: int) -> None:
        kinds = nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d
        modules = () if model is None else model.modules()
        self.layer = next((module for module in modules if isinstance(module, kinds)), None)
        self.recent: deque[float] = deque(maxlen=window)  # of the steps that were taken
        self._current: Tensor | None = None

    def jump(self) -> float:
        """Return the largest scale since the last step, over the largest of the recent steps."""
        usual = max(self.recent, default=0.0)
        return float(self._current) / usual if usual and self._current is not None else 0.0

    def end_step(self, *, taken: bool) -> None:
        """Forget the scale since the last step or, if this one was taken, count it as usual."""
        if taken and self._current is not None:
            self.recent.append(float(self._current))
        self._current = None

    def measure(self, layer: nn.Module, args: tuple) -> None:
        """Note the scale of a batch. This is a forward pre-hook for `self.layer`."""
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
