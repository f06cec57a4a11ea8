"""Keep a copy of the norms' running statistics, to see them jump and to put them back."""

import math

import torch
from torch import Tensor, nn

from trimnorm.guards.samples import SampleGuard

_COUNT = "num_batches_tracked"


def running_buffers(module: nn.Module) -> dict[str, Tensor]:
    """Return a norm's own running statistics by name, and nothing for any other module."""
    if isinstance(module, SampleGuard):  # it must see bad batches, to follow a lasting change
        return {}
    return {
        name: buffer
        for name, buffer in module.named_buffers(recurse=False)
        if (name.startswith("running_") or name == _COUNT) and not nn.parameter.is_lazy(buffer)
    }


class StatisticsBackup:
    """The running statistics of a model's norms, as they were after the last step."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.saved: dict[nn.Module, dict[str, Tensor]] = {}
        self.save(model)

    def save(self, root: nn.Module, *_: object) -> None:
        """Copy the statistics of every norm in `root`. It also serves as a hook after loading."""
        for module in root.modules():
            if buffers := running_buffers(module):
                self.saved[module] = {name: buffer.clone() for name, buffer in buffers.items()}

    def restore(self) -> None:
        """Put the copies back."""
        for module, saved in self.saved.items():
            for name, buffer in running_buffers(module).items():
                buffer.data.copy_(saved.get(name, buffer))  # a backward pass may still hold it

    def variance_jump(self, steps: int) -> float:
        """Return how many times the usual variance the batches since the last step had.

        This is the median over a norm's channels, for the norm where it is largest. It is worked
        out from the running variance's change, since a hook on a norm would undo its fusion.

        Args:
            steps: how many steps the running statistics are known to have learnt from.

        Returns:
            The ratio; inf if a statistic is no longer finite; 0 without norms.
        """
        figures, momenta = [], []
        for module, saved in self.saved.items():
            now = running_buffers(module)
            if now.keys() != saved.keys() or any(now[key].shape != saved[key].shape for key in now):
                continue  # the layer was rebuilt meanwhile
            old = {name: saved[name].to(buffer.device) for name, buffer in now.items()}
            spoiled = [(old[key].isfinite() > now[key].isfinite()).any() for key in now]
            growth = batches = spoiled[0].new_zeros((), dtype=torch.float32)
            if "running_var" in now:
                eps = getattr(module, "eps", 1e-5)
                growth = ((now["running_var"] + eps) / (old["running_var"] + eps)).float().median()
            if _COUNT in now:
                batches = now[_COUNT] - old[_COUNT]
            figures.append(torch.stack([torch.stack(spoiled).any(), growth, batches]))
            momenta.append(getattr(module, "momentum", None) or 0.0)
        if not figures:
            return 0.0
        rows = torch.stack([row.to(figures[0].device) for row in figures]).tolist()
        jump = 0.0
        for (spoiled_any, ratio, count), momentum in zip(rows, momenta, strict=True):
            if spoiled_any:
                return math.inf
            if count >= 0:  # else the statistics were reset, as by update_bn
                # A young average grows as if its momentum were 1 / steps.
                weight = max(1 - (1 - momentum) ** max(count, 1), 1 / (steps + 1))
                jump = max(jump, 1 + (ratio - 1) / weight)
        return jump
