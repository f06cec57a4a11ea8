"""How many groups a group norm gets when it takes a batch norm's place."""

from typing import Any


def fitting_groups(channels: int, limit: int) -> int:
    """The most groups, up to `limit`, that divide the channels and have at least two each.

    One value alone, as after a linear layer, would normalise to zero.
    """
    most = min(limit, channels // 2)
    return max((n for n in range(1, most + 1) if channels % n == 0), default=1)


def set_groups(layer: Any, channels: int, limit: int) -> None:
    layer.num_channels, layer.num_groups = channels, fitting_groups(channels, limit)
    layer._stores_groups = 1 < channels <= limit
