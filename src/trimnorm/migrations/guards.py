"""Open a `SampleGuard` that commit 3876164 stored, as a state dict or pickled.

That guard held each channel's centre and size, and the moments of its last 1,024 samples.
"""

import math

import torch
from torch import Tensor

from trimnorm._torch import buffer_slots
from trimnorm.guards import scoring
from trimnorm.guards.memory import PERIOD, Memory
from trimnorm.guards.samples import DEFAULT_ROOM, SampleGuard
from trimnorm.guards.scoring import Moments

_OLD_KEYS = "centre", "typical", "channel_size", "known", "history", "recorded", "learnt_at"


def upgrade_state_dict(state_dict: dict[str, Tensor], prefix: str, limit: float) -> None:
    """Replace an old guard's keys under `prefix`, if they are there, with today's."""
    if not all(prefix + key in state_dict for key in _OLD_KEYS):
        return
    old = {key: state_dict.pop(prefix + key) for key in _OLD_KEYS}
    channels = old["history"].shape[2]
    memory = Memory.empty(max(channels, DEFAULT_ROOM), old["history"].device)
    state_dict.update({prefix + key: value for key, value in memory._asdict().items()})
    known = old["known"]  # a weight each for the centre, the typical size and the channel's size
    if not known.any():
        return

    dtype = memory.running_channels.dtype
    mean, std, finite_share = old["history"][:, : max(int(old["recorded"]), 1)].to(dtype)
    centre = (old["centre"] / known[0]).to(dtype)
    size = (old["channel_size"] / known[2]).nan_to_num(0).to(dtype)  # nine in ten lay within it
    mean = torch.where(finite_share > 0, mean, math.nan)
    baseline = scoring.learn(Moments(mean, std if std.any() else None), limit=limit)
    if ((known > 0) & (known < 1)).any() or (size * baseline.inverse_scale).median() > 4:
        # An average of the model has an average for a history too, which is far too narrow.
        # Samples of the size that it had learnt stand in for it.
        mean = centre.expand(256, channels)
        baseline = scoring.learn(Moments(mean, size.expand_as(mean)), limit=limit)
    if not old["typical"]:  # it had seen too few samples to judge any
        baseline = baseline._replace(inverse_scale=torch.zeros_like(centre))
    memory.write(baseline._replace(centre=centre))
    memory.num_batches_tracked.fill_(PERIOD if old["typical"] else 0)


def upgrade_module(guard: SampleGuard) -> None:
    """Turn an old guard that has just been unpickled into today's, in place."""
    old = dict(buffer_slots(guard))
    channels = old["history"].shape[2]
    with old["history"].device:
        new = SampleGuard(guard.limit, channels=channels if channels > DEFAULT_ROOM else None)
    new.load_state_dict(old)
    kept = vars(guard) | {"_buffers": buffer_slots(new)}  # its settings, counts, mode and hooks
    vars(guard).update(vars(new) | kept)
