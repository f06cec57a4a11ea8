"""Checkpoints of group norms from before they recorded their groups."""

from torch import Tensor

from trimnorm.layers.group import GROUPS_KEY, FilteredGroupNorm


def ambiguous_groups(
    layer: FilteredGroupNorm, state_dict: dict[str, Tensor], prefix: str
) -> str | None:
    """Return the error for a checkpoint that does not say which groups its weights suit.

    The first release's `convert(groups=32)` gave a layer of up to 32 channels one group for each
    channel. Later ones, and studies, give each group at least two. Both store the same tensors.
    """
    if layer.weight is not None and prefix + "weight" not in state_dict:
        return None  # the checkpoint holds nothing for this layer
    if prefix + "running_var" in state_dict:
        return None  # a batch norm's weights were trained with no groups at all
    assignment = f'state_dict["{prefix}{GROUPS_KEY}"] = torch.tensor'
    return (
        f"the checkpoint does not record the groups of {prefix.rstrip('.') or 'the layer'}. Say "
        f"which its weights were trained with, and load again: `{assignment}({layer.num_groups})` "
        f"for those that it has now, or `{assignment}({layer.num_channels})` if the first "
        "release's convert(groups=...) made it"
    )
