"""Filtered forms of timm's norm-act layers and ResNet blocks. Imported only once timm is."""

from typing import Any

from timm.layers import norm, norm_act
from timm.models import resnet
from torch import Tensor, fx, nn

from trimnorm.errors import UserError
from trimnorm.layers import FilteredBatchNorm2d, FilteredGroupNorm, SyncFilteredBatchNorm
from trimnorm.layers.base import FilteredNorm
from trimnorm.surgery.kinds import Kind
from trimnorm.surgery.recipes import Link, Recipe, add_shortcut


class _ThenAct(FilteredNorm):
    """The filtered norm, then timm's dropout and activation. Only `convert` makes these.

    They subclass timm's layers too, so that timm's own tools keep the activation.
    """

    drop: nn.Module
    act: nn.Module

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        if isinstance(x, fx.Proxy):
            return self._as_fx_leaf(x, residual)
        return self.act(self.drop(super().forward(x, residual)))


class FilteredBatchNormAct2d(_ThenAct, FilteredBatchNorm2d, norm_act.BatchNormAct2d):
    pass


class SyncFilteredBatchNormAct(_ThenAct, SyncFilteredBatchNorm, norm_act.BatchNormAct2d):
    pass


class FilteredGroupNormAct(_ThenAct, FilteredGroupNorm, norm_act.GroupNormAct):
    pass


_GROUP = Kind(FilteredGroupNorm, FilteredGroupNorm)
_GROUP_ACT = Kind(FilteredGroupNormAct, FilteredGroupNormAct)
_SYNC_AND_GROUPED = SyncFilteredBatchNormAct, norm_act.GroupNormAct

KINDS: dict[type[nn.Module], Kind] = {
    norm_act.BatchNormAct2d: Kind(FilteredBatchNormAct2d, *_SYNC_AND_GROUPED),
    norm_act.SyncBatchNormAct: Kind(SyncFilteredBatchNormAct, *_SYNC_AND_GROUPED),
    norm_act.GroupNormAct: _GROUP_ACT,
    norm_act.GroupNorm1Act: _GROUP_ACT,
    norm.GroupNorm: _GROUP,
    norm.GroupNorm1: _GROUP,
}


def _end_of_block(block: Any, norm: nn.Module, out: Tensor, x: Tensor) -> Tensor:
    if block.se is not None or block.drop_path is not None:
        raise UserError(
            "se or drop_path was added to a block after its residual sum was fused; "
            "call trimnorm.convert(model, fuse=True) again"
        )
    return add_shortcut(block, norm, out, x)


class FusedBasicBlock(resnet.BasicBlock):
    def forward(self: Any, x: Tensor) -> Tensor:
        out = self.aa(self.act1(self.drop_block(self.bn1(self.conv1(x)))))
        return _end_of_block(self, self.bn2, self.conv2(out), x)


class FusedBottleneck(resnet.Bottleneck):
    def forward(self: Any, x: Tensor) -> Tensor:
        out = self.act1(self.bn1(self.conv1(x)))
        out = self.aa(self.act2(self.drop_block(self.bn2(self.conv2(out)))))
        return _end_of_block(self, self.bn3, self.conv3(out), x)


# The names are those that the stock forward reads, in order. If a release of timm changes them,
# the copies above may be wrong, and the block is left unfused.
RECIPES: dict[type[nn.Module], Recipe] = {
    resnet.BasicBlock: Recipe(
        "conv1 bn1 drop_block act1 aa conv2 bn2 se drop_path downsample act2",
        [Link(["bn1"], "act1", ["drop_block"])],
        Link(["bn2"], "act2", ["se", "drop_path"]),
        FusedBasicBlock,
    ),
    resnet.Bottleneck: Recipe(
        "conv1 bn1 act1 conv2 bn2 drop_block act2 aa conv3 bn3 se drop_path downsample act3",
        [Link(["bn1"], "act1"), Link(["bn2"], "act2", ["drop_block"])],
        Link(["bn3"], "act3", ["se", "drop_path"]),
        FusedBottleneck,
    ),
    resnet.ResNet: Recipe("forward_features forward_head", [Link(["bn1"], "act1")]),
}
