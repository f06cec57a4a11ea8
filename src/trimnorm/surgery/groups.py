"""How many groups a group norm gets when it takes a batch norm's place.

The first release's `convert` allowed one channel per group, and no tensor in a checkpoint shows the
groups. So the layers that it would have split so mark their checkpoints, and read that mark.
"""

import warnings
from typing import Any

from trimnorm._torch import STATE_VERSION

_FOLLOWER = "_trimnorm_follower"  # the hook's handle
_ONE_EACH, _FITTING = 1, 2  # versions in a state dict's metadata; a stock group norm writes 1


def fitting_groups(channels: int, limit: int) -> int:
    """The most groups, up to `limit`, that divide the channels and have at least two each.

    One value alone, as after a linear layer, would normalise to zero.
    """
    most = min(limit, channels // 2)
    return max((n for n in range(1, most + 1) if channels % n == 0), default=1)


def set_groups(layer: Any, channels: int, limit: int) -> None:
    layer.num_channels, layer.num_groups = channels, fitting_groups(channels, limit)
    if 1 < channels <= limit:
        handle = layer.register_load_state_dict_pre_hook(_follow_checkpoint)
        vars(layer).update({STATE_VERSION: _FITTING, _FOLLOWER: handle})


def stop_following(layer: Any) -> None:
    if _FOLLOWER in vars(layer):
        vars(layer).pop(_FOLLOWER).remove()
        del vars(layer)[STATE_VERSION]


def _follow_checkpoint(
    layer: Any, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *_: Any
) -> None:
    version, channels = metadata.get("version"), layer.num_channels
    if version is not None:
        setattr(layer, STATE_VERSION, version)
        layer.num_groups = channels if version == _ONE_EACH else fitting_groups(channels, channels)
    if version == _ONE_EACH or (version is None and prefix + "weight" in state):
        warnings.warn(
            f"the checkpoint does not record the groups of {prefix.rstrip('.') or 'the layer'}, "
            f"which now has {layer.num_groups}: the first release converted it to {channels}, and "
            f"later releases to {fitting_groups(channels, channels)}. If that is the wrong one, "
            "set its num_groups",
            stacklevel=2,
        )
