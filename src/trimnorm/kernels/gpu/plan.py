"""How a tensor is cut up among programs. It follows from shape and device alone, so sums repeat."""

import math
from functools import lru_cache
from typing import NamedTuple

VECTOR_BYTES = 16  # the widest load
SECTOR_BYTES = 32  # the least that memory delivers
INTERLEAVED_WIDTH = 16  # channels: whole sectors in any dtype, yet few partial results to join
DEPTH = 4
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
    parts: int = 256  # spans whose results a program joins at once
    narrow: int = 2**30  # elements up to which 32-bit offsets have room to spare


class Tile(NamedTuple):
    """What a kernel is compiled for. A tile is (width channels, length values of each)."""

    width: int
    length: int
    depth: int  # tiles that a loop loads at once, to keep enough bytes in flight
    pack: int  # values that a thread loads as one vector
    parts: int  # spans whose results a program joins at once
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
    """The first of three paths that fits: held, whole or split."""
    count, planar = rows * plane, plane > 1
    enough = 4 * limits.processors  # programs, so that the last few leave little idle time
    widest_pack = math.gcd(VECTOR_BYTES // itemsize, plane if planar else channels)

    def cut(width: int, length: int, span: int, pack: int, warps: int, held: bool) -> Plan:
        parts = max(1, min(8 if held else limits.parts, 4 * warps * WARP // width))
        wide = count * channels > limits.narrow
        tile = Tile(width, length, 1 if held else DEPTH, pack, parts, planar, held, wide)
        blocks, splits = ceil_div(channels, width), ceil_div(count, span)
        return Plan(blocks, splits, warps, tile, (count, channels, plane, span))

    width = power_of_two(min(channels, ceil_div(SECTOR_BYTES, plane * itemsize)))
    length = max(power_of_two(count), WARP // width)
    if width * length <= limits.held:
        # Short channels share a program, as long as enough programs remain.
        while width * length <= limits.held // 8 and channels > enough * width:
            width *= 2
        # Each tile is a kernel to compile, so there are few: small ones come in steps of four.
        if width * length < limits.held // 4 and (width * length).bit_length() % 2:
            length *= 2
        # An interleaved vector spans channels, and a thread that holds many runs out of registers.
        pack = (4 if widest_pack >= 4 else 1) if planar else min(widest_pack, 2)
        # Every warp repeats the per-channel arithmetic, so each gets as many values as it can hold.
        warps = min(ceil_div(width * length, 32 * WARP), limits.warps)
        return cut(width, length, count, pack, warps, held=True)

    width = width if planar else min(power_of_two(channels), INTERLEAVED_WIDTH)
    length = limits.warps * WARP * max(widest_pack, 4) // width
    tiles, blocks = ceil_div(count, length), ceil_div(channels, width)
    each = tiles
    fills_half = planar or 2 * blocks > limits.processors
    if tiles > (limits.most_tiles if blocks >= enough else limits.few_tiles if fills_half else 0):
        # Each program joins the results of all spans, so there are no more than it takes at once,
        # unless processors would then be idle.
        at_once = cut(width, length, count, widest_pack, limits.warps, held=False).tile.parts
        most = max(at_once, ceil_div(limits.processors, blocks))
        shortest = min(max(tiles * blocks // limits.processors, 2), limits.few_tiles // 2)
        each = max(ceil_div(tiles, min(ceil_div(2 * enough, blocks), most)), shortest)
        each = max(min(each, limits.most_tiles), ceil_div(tiles, GRID_HEIGHT))
    return cut(width, length, each * length, widest_pack, limits.warps, held=False)


def power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


def ceil_div(total: int, part: int) -> int:
    return -(-total // part)
