"""How a tensor is cut up among programs. It follows from shape and device alone, so sums repeat."""

import math
from functools import lru_cache
from typing import NamedTuple

VECTOR_BYTES = 16  # the widest load
SECTOR_BYTES = 32  # the least that memory delivers
LINE_BYTES = 128
WARP = 32
ALL_REGISTERS = 255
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
    depth: int  # tiles that a loop loads at once, to keep enough bytes in flight
    pack: int  # values that a thread loads as one vector
    parts: int  # spans whose results a program can join
    planar: bool
    held: bool  # one tile covers its channels
    wide: bool  # 64-bit offsets


class Plan(NamedTuple):
    """Program (i, j) owns the i-th block of `tile.width` channels and their j-th span of values."""

    blocks: int
    splits: int
    warps: int
    registers: int  # per thread, at most
    tile: Tile
    sizes: tuple[int, int, int, int]  # values per channel, channels, plane, values per span


@lru_cache(maxsize=4096)
def plan_for(rows: int, channels: int, plane: int, itemsize: int, limits: Limits) -> Plan:
    """The first of three paths that fits: held, whole or split."""
    count, planar = rows * plane, plane > 1
    enough = 4 * limits.processors  # programs, so that the last few leave little idle time
    widest_pack = math.gcd(VECTOR_BYTES // itemsize, plane if planar else channels)

    def width_for(run_bytes: int) -> int:
        return power_of_two(min(channels, ceil_div(run_bytes, plane * itemsize)))

    def loop_length(width: int, pack: int) -> int:
        return limits.warps * WARP * max(pack, 4) // width

    def cut(width: int, length: int, span: int, pack: int, warps: int, held: bool) -> Plan:
        parts = max(1, limits.parts * warps // limits.warps // width)
        wide = count * channels > limits.narrow
        tile = Tile(width, length, 1 if held else 4, pack, parts, planar, held, wide)
        blocks, splits = ceil_div(channels, width), ceil_div(count, span)
        # 128 where that suffices, so two programs fit a processor. Unasked, ptxas spills for more.
        registers = 128 if (planar or splits > 1) and not wide else ALL_REGISTERS
        return Plan(blocks, splits, warps, registers, tile, (count, channels, plane, span))

    # An interleaved vector spans channels, and a thread that does all of a step for many channels
    # runs out of registers.
    pack = widest_pack if planar else min(widest_pack, 2)
    width = width_for(SECTOR_BYTES)
    length = max(power_of_two(count), WARP // width)
    if width * length <= limits.held:
        # Short channels share a program, as long as enough programs remain.
        while width * length <= limits.held // 8 and channels > enough * width:
            width *= 2
        warps = min(ceil_div(width * length, 8 * WARP), limits.warps)
        return cut(width, length, count, pack, warps, held=True)

    pack = widest_pack if planar else min(widest_pack, 4)
    length = loop_length(width, pack)
    if count <= length * (limits.most_tiles if channels >= enough * width else limits.few_tiles):
        return cut(width, length, count, pack, limits.warps, held=False)

    width = width_for(SECTOR_BYTES if planar else LINE_BYTES)
    length = loop_length(width, widest_pack)
    tiles = ceil_div(count, length)
    splits = ceil_div(2 * enough, ceil_div(channels, width))
    each = min(max(ceil_div(tiles, splits), limits.few_tiles // 2), limits.most_tiles)
    each = max(each, ceil_div(tiles, GRID_HEIGHT))
    return cut(width, length, each * length, widest_pack, limits.warps, held=False)


def power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


def ceil_div(total: int, part: int) -> int:
    return -(-total // part)
