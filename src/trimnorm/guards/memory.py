"""How a `SampleGuard` keeps its baseline in buffers of one shape, and when it updates them.

Each training call sets a few samples aside in a window, and every 16th learns from the window.
So each batch has the same say whatever its size, and the sorting is paid for seldom.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from trimnorm.guards import scoring
from trimnorm.guards.scoring import FEWEST_SAMPLES, Baseline, Moments

PERIOD = 16  # training calls between updates, after those at calls 1, 2, 4 and 8
_WINDOW_VALUES, _MOST_ROWS, _ENOUGH_ROWS = 1 << 16, 256, 32
_GAP = 2.0**126  # stands for NaN in the window, since tools compare and average buffers
_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2  # its multiples keep step with no pattern of rows


class Memory(NamedTuple):
    """A guard's buffers, with room for K channels.

    An EMA of the model averages them from zero. So each figure has a weight beside it, 1 once it
    is known, and is read as figure / weight. For the same reason none is ever inf or NaN.
    """

    running_channels: Tensor  # (6, K): the first six fields of a Baseline
    running_weights: Tensor  # (K,): theirs
    running_sizes: Tensor  # a weight, the number of channels, then the rest of the Baseline
    running_window: Tensor
    num_batches_tracked: Tensor

    @classmethod
    def empty(cls, room: int, device: torch.device) -> "Memory":
        dtype = state_dtype(device)
        window = min(2 * room * _MOST_ROWS, max(_WINDOW_VALUES, 4 * room))
        shapes = (6, room), (room,), (3 + scoring.SIZE_BINS,), (window,)
        figures = [torch.zeros(shape, dtype=dtype, device=device) for shape in shapes]
        return cls._make([*figures, torch.zeros((), dtype=torch.long, device=device)])

    def channels(self) -> int:
        """The number of channels that was learnt, or 0. This waits for the device."""
        weight, channels = self.running_sizes[:2].tolist()
        return round(channels / weight) if weight else 0

    def read(self, channels: int, dtype: torch.dtype) -> Baseline:
        """Return the baseline of that many channels."""
        weights = self.running_weights[:channels].clamp(min=1e-30)
        figures = (self.running_channels[:, :channels] / weights).to(dtype)
        sizes = (self.running_sizes / self.running_sizes[0].clamp(min=1e-30)).to(dtype)
        return Baseline._make([*figures.unbind(), sizes[2], sizes[3:]])

    def write(self, baseline: Baseline) -> None:
        """Store a baseline in place."""
        channels = len(baseline.centre)
        known = (baseline.centre != 0) | (baseline.seen > 0)
        self.running_channels[:, :channels] = torch.stack(baseline[:6]) * known
        self.running_weights[:channels] = known
        self.running_sizes[0].fill_(1)
        self.running_sizes[1].fill_(channels)
        self.running_sizes[2] = baseline.log_size_bound
        self.running_sizes[3:] = baseline.size_counts

    def observe(self, moments: Moments, limit: float, calls_on_host: Tensor) -> None:
        """Take in one training batch, and update the baseline if that is due.

        `calls_on_host` mirrors `num_batches_tracked`, so that no call waits for the device.
        """
        calls = int(calls_on_host.add_(1))
        self.num_batches_tracked.fill_(calls)
        mean, std = moments
        batch = mean if std is None else torch.cat([mean, std], 1)
        size, width = batch.shape

        rows = min(_MOST_ROWS, max(2 * _ENOUGH_ROWS, _WINDOW_VALUES // 8 // width))
        rows = min(rows, max(_WINDOW_VALUES // width, 2))
        slots = min(PERIOD, rows)
        share = rows // slots
        window = self.running_window[: slots * share * width].view(slots, share, width)
        stride = max(size // share, 1)
        first = int(calls * _GOLDEN_RATIO % 1 * max(size - (share - 1) * stride, 1))
        picked = batch[first : first + share * stride : stride].nan_to_num(_GAP, _GAP, _GAP)
        if size < share:
            window[(calls - 1) % slots].fill_(_GAP)
        window[(calls - 1) % slots, :size] = picked
        if calls % PERIOD and calls not in (1, 2, 4, 8):
            return

        # The first updates take what came since the last that counted, and more of this batch.
        has_scale = calls // 2 * size >= FEWEST_SAMPLES
        recent = window[calls // 2 if calls <= PERIOD and has_scale else 0 : calls]
        samples = recent.flatten(0, 1)
        if size > share and (calls < PERIOD or rows < _ENOUGH_ROWS):
            if size > (most := max(rows, _ENOUGH_ROWS)):
                places = torch.arange(most, device=batch.device) * _GOLDEN_RATIO % 1
                batch = batch[(places * size).long()]
            samples = torch.cat([samples[:-share], batch.to(samples.dtype)])
        samples = torch.where(samples.abs() < _GAP, samples, math.nan)
        previous = self.read(mean.shape[1], samples.dtype)
        moments = Moments(samples, None) if std is None else Moments(*samples.chunk(2, 1))
        baseline = scoring.learn(moments, previous, limit)
        if calls * size < FEWEST_SAMPLES:  # too few for a scale, though gaps need a centre at once
            inverse_scale = baseline.inverse_scale * previous.inverse_scale.sign()
            baseline = baseline._replace(
                inverse_scale=inverse_scale, size_counts=previous.size_counts
            )
        self.write(baseline)


def state_dtype(device: torch.device) -> torch.dtype:
    """Float64 where the device has it, to hold a centre such as 1,700,000,037."""
    return torch.float32 if device.type == "mps" else torch.float64


@torch.library.custom_op(
    "trimnorm::guard_observe",
    mutates_args=("buffers", "calls_on_host"),
    tags=[torch.Tag.cudagraph_unsafe],
)
def observe_in_graph(
    buffers: list[Tensor], mean: Tensor, std: Tensor | None, limit: float, calls_on_host: Tensor
) -> None:
    """`Memory.observe` as one operator, so that a compiled graph need not branch on the count."""
    Memory(*buffers).observe(Moments(mean, std), limit, calls_on_host)
