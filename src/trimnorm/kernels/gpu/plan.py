"""How a tensor is cut up among programs. It follows from shape and device alone, so sums repeat."""

import math
from functools import lru_cache
from typing import NamedTuple

VECTOR_BYTES = 16  # the widest load
SECTOR_BYTES = 32  # the least that memory delivers
LINE_BYTES = 128
WARP = 32
GRID_HEIGHT = 65535


class Limits(NamedTuple):
    """Where one path gives way to the next. Tests shrink these to reach each with little data."""

    processors: int
    held: int = 8192  # values that a program may keep in registers
    warps: int = 8  # of a program that loops over tiles
    few_tiles: int = 32  # a loop this short costs less than more launches would
    most_tiles: int = 512  # a longer loop would let float32 sums drift
    parts: int = 1024  # partial results that a program joins at once
    narrow: int = 2**30  # elements up to which 32-bit offsets have room to spare


class Tile(NamedTuple):
    """What a kernel is compiled for. A tile is (width channels, length values of each)."""

    width: int
    length: int
    depth: int  # loads that a loop keeps in flight, in tiles
    pack: int  # this many neighbours in memory always lie in the tensor together
    planar: bool
    held: bool  # one tile covers its channels
    wide: bool  # 64-bit offsets


class Plan(NamedTuple):
    """Program (i, j) owns the i-th block of `tile.width` channels and their j-th span of values."""

    blocks: int
    splits: int
    warps: int
    tile: Tile
    sizes: tuple[int, int, int, int]  # values per channel, channels, plane, values per span


@lru_cache(maxsize=4096)
def plan_for(rows: int, channels: int, plane: int, itemsize: int, limits: Limits) -> Plan:
    count = rows * plane
    pack = math.gcd(VECTOR_BYTES // itemsize, plane if plane > 1 else channels)
    enough = limits.processors * 3 // 2  # programs that keep the device busy

    def width_for(run_bytes: int) -> int:
        return power_of_two(min(channels, ceil_div(run_bytes, plane * itemsize)))

    def cut(width: int, length: int, span: int, warps: int, held: bool = False) -> Plan:
        wide = count * channels > limits.narrow
        tile = Tile(width, length, 1 if held else 4, pack, plane > 1, held, wide)
        sizes = count, channels, plane, span
        return Plan(ceil_div(channels, width), ceil_div(count, span), warps, tile, sizes)

    width = width_for(SECTOR_BYTES)
    length = max(power_of_two(count), WARP // width)
    if width * length <= limits.held:
        # Short channels share a program, as long as enough programs remain.
        while 2 * width * length <= limits.held // 4 and ceil_div(channels, width) > 2 * enough:
            width *= 2
        warps = max(1, min(16, width * length // (8 * WARP)))
        return cut(width, length, count, warps, held=True)

    values = limits.warps * WARP * max(pack, 4)
    tiles = ceil_div(count, values // width)
    if tiles <= (limits.most_tiles if channels >= enough * width else limits.few_tiles):
        return cut(width, values // width, count, limits.warps)

    width = width_for(LINE_BYTES if plane == 1 else SECTOR_BYTES)
    length = values // width
    tiles = ceil_div(count, length)
    splits = max(1, 4 * limits.processors // ceil_div(channels, width))
    each = max(ceil_div(tiles, splits), limits.few_tiles // 4)
    each = max(min(each, limits.most_tiles), ceil_div(tiles, GRID_HEIGHT))
    return cut(width, length, each * length, limits.warps)


def power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


def ceil_div(total: int, part: int) -> int:
    return -(-total // part)
