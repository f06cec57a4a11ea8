"""Choose the number of groups for a group norm that takes a batch norm's place."""


def fitting_groups(channels: int, limit: int) -> int:
    """Return the most groups, up to `limit`, that divide the channels and have at least two each.

    One value alone, as after a linear layer, would normalise to zero.
    """
    most = min(limit, channels // 2)
    return max((n for n in range(1, most + 1) if channels % n == 0), default=1)
