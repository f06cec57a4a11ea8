"""How a job's work is cut up. That follows from the shape alone, and so does the order of sums."""

import functools
from typing import NamedTuple

import torch

from trimnorm.kernels.activations import saves_output
from trimnorm.kernels.cpu import table
from trimnorm.kernels.cpu.activations import CODES
from trimnorm.kernels.cpu.job import MOST_LANES, PARTIAL_ROWS
from trimnorm.kernels.cpu.stages import Stages, with_codes
from trimnorm.kernels.cpu.worker import Program, program_for

# Interleaved threads share the channels of a few rows, and else chunks of the rows.
FEW_ROWS = 512
ROWS_PER_CHUNK = 128
MOST_CHUNKS = 64

BLOCK_BYTES = 64 << 10  # of x
NARROWEST_BLOCK = 256  # interleaved channels
# A smaller output had better stay in cache, for the next layer.
STREAMS_FROM = 4 << 20  # bytes


class Plan(NamedTuple):
    program: Program
    values: int
    numbers: tuple[int, ...]  # the job's integers, from `rows` on
    scratch: int  # float64s, for `sums` and then for these two, which are offsets in bytes
    table: int
    partials: int


@functools.lru_cache(maxsize=1024)
def plan_for(
    stages: Stages,
    dtype: torch.dtype,
    extent: tuple[int, int, int],
    activation: str | None,
    coded: bool,
) -> Plan:
    rows, channels, plane = extent
    planar, values = plane > 1, rows * channels * plane
    # An odd number of cache lines, so that the rows of a table do not evict one another.
    width, chunks = (-(-channels // MOST_LANES) | 1) * MOST_LANES, 1
    block = max(1, BLOCK_BYTES // (rows * plane * dtype.itemsize))
    if not planar:
        block = -(-block // NARROWEST_BLOCK) * NARROWEST_BLOCK
        if rows > FEW_ROWS:  # a power of two, which most thread counts divide
            chunks = min(MOST_CHUNKS, 1 << (rows // (2 * ROWS_PER_CHUNK)).bit_length())
    whole_vectors = (plane if planar else channels) % MOST_LANES == 0
    streams = whole_vectors and values * dtype.itemsize >= STREAMS_FROM
    return Plan(
        program_for(
            with_codes(stages) if coded else stages, dtype, planar, chunks > 1, CODES[activation]
        ),
        values,
        (*extent, width, chunks, block, streams, saves_output(activation), channels),
        scratch=(2 + table.ROWS + chunks * PARTIAL_ROWS) * width,
        table=8 * 2 * width,
        partials=8 * (2 + table.ROWS) * width,
    )
