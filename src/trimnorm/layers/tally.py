"""Count what a layer has filtered, for `status`."""

from typing import NamedTuple

import torch
from torch import Tensor

from trimnorm._torch import count_dispatch_modes, under_fake_or_proxy_mode
from trimnorm.kernels import dispatch, reference, route
from trimnorm.kernels.contract import COLLAPSED, DROPPED, STEPS, TALLY_ROWS


class Reading(NamedTuple):
    """A tally's counts, summed up over the channels."""

    steps: int  # calls that used the batch's statistics
    dropped: float  # mean share of values left out
    collapsed: float  # share of steps with collapsed variance, in the worst channel
    backend: str | None


class Tally:
    """Per-channel counts that the kernels add to at each step, kept on the layer's device.

    They are not a buffer, since buffers are cast, broadcast, averaged and saved.
    """

    def __init__(self, channels: int, device: torch.device | None) -> None:
        self.counts = _zeros(channels, device or torch.get_default_device())
        # The input's dtype and the forced backend in the last eager call.
        self.served: tuple[torch.dtype, str | None] = torch.float32, None

    def move(self, device: torch.device | None) -> None:
        """Move the counts to the device, unless that is None."""
        if device is not None and self.counts.device != device:
            old, self.counts = self.counts, _zeros(self.counts.shape[1], device)
            if not old.is_meta:
                self.counts.copy_(old.cpu().to(self.counts.dtype))

    def open_for(self, x: Tensor, channels: int) -> Tensor | None:
        """Return the counts that a call on `x` adds to, or None if it is only being traced."""
        if route.needs_plain_torch() or x.is_meta:
            return None
        fits = self.counts.device == x.device and self.counts.shape[1] == channels
        forced = dispatch.choice.forced
        dtype = dispatch.table_dtype(x, forced)
        if torch.compiler.is_compiling():  # where setting an attribute would break checkpointing
            return self.counts if fits and self.counts.dtype in (dtype, torch.float64) else None
        if count_dispatch_modes() and under_fake_or_proxy_mode():
            return None
        if not fits:  # the layer was pruned or widened, or has no tensor that moves it
            if x.is_cuda and self.counts.is_cuda and self.counts.device != x.device:
                return None  # replicas under DataParallel share this object; the first one counts
            self.counts = _zeros(channels, x.device)
        if self.counts.dtype is not dtype:
            with torch.inference_mode(False):
                self.counts = self.counts.to(dtype)
        self.served = x.dtype, forced
        return self.counts

    def read(self) -> Reading:
        """Sum up the counts. This waits for the device."""
        if self.counts.is_meta or not self.counts[STEPS].any():
            return Reading(0, 0.0, 0.0, None)
        counts = self.counts.cpu()
        steps = counts[STEPS].max().item()
        dtype, forced = self.served
        like_input = self.counts.new_empty((1, 1), dtype=dtype)
        return Reading(
            round(steps),
            counts[DROPPED].mean().item() / steps,
            counts[COLLAPSED].max().item() / steps,
            forced or dispatch.choose(like_input, None).name,
        )

    def reset(self) -> None:
        self.counts.zero_()


def _zeros(channels: int, device: torch.device) -> Tensor:
    with torch.inference_mode(False):  # else training could not add to it later
        return torch.zeros(TALLY_ROWS, channels, dtype=reference.stats_dtype(device), device=device)
