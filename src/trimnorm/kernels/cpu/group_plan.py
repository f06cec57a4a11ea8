"""How a group norm's work is cut up. No sum crosses a cut, so any thread may take any part."""

import functools
import math
import struct
from typing import NamedTuple

import torch

from trimnorm.kernels.activations import saves_output
from trimnorm.kernels.cpu.group_worker import Batch, frame_bytes
from trimnorm.kernels.cpu.job import MOST_LANES
from trimnorm.kernels.cpu.plan import BLOCK_BYTES, STREAMS_FROM


class GroupPlan(NamedTuple):
    numbers: tuple[int, ...]  # the first sample's job's integers, from `rows` on
    batch: bytes
    frame: int  # float64s of scratch for each thread


@functools.lru_cache(maxsize=1024)
def group_plan_for(
    extent: tuple[int, int, int],
    samples: int,
    groups: int,
    dtype: torch.dtype,
    activation: str | None,
) -> GroupPlan:
    rows, channels, plane = extent[0] // samples, *extent[1:]
    size, sample_bytes = channels // groups, rows * channels * plane * dtype.itemsize
    if plane > 1:
        grain, block = 1, max(1, BLOCK_BYTES * groups // sample_bytes) * size
    else:  # a thread's channels start on a vector
        grain, block = MOST_LANES // math.gcd(MOST_LANES, size), channels
    width = (-(-channels // MOST_LANES) | 1) * MOST_LANES  # as in `plan`
    whole_vectors = (plane if plane > 1 else channels) % MOST_LANES == 0
    streams = whole_vectors and samples * sample_bytes >= STREAMS_FROM
    batch = Batch(samples, groups, sample_bytes, grain, frame_bytes(width))
    return GroupPlan(
        (
            rows,
            channels,
            plane,
            width,
            1,
            block,
            streams,
            saves_output(activation),
            samples * channels,
        ),
        struct.pack(f"{len(batch)}q", *batch),
        batch.frame_bytes // 8,
    )
