"""Filtered forms of timm's norm-act layers and ResNet blocks. Imported only once timm is."""

from typing import Any

from timm.layers import norm, norm_act
from timm.models import checkpoint_seq, resnet
from torch import Tensor, fx, nn

from trimnorm.layers import FilteredBatchNorm2d, FilteredGroupNorm, SyncFilteredBatchNorm
from trimnorm.layers.base import FilteredNorm
from trimnorm.surgery.kinds import Kind
from trimnorm.surgery.owners import Fused
from trimnorm.surgery.steps import end_block, fusible, is_idle, run_steps


class _ThenAct(FilteredNorm):
    """The filtered norm, then timm's dropout and activation. Only `convert` makes these.

    They subclass timm's layers too, so that timm's own tools keep the activation.
    """

    drop: nn.Module
    act: nn.Module

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        if isinstance(x, fx.Proxy):
            return self._as_fx_leaf(x, residual)
        if is_idle(self.drop) and (activation := fusible(self, self.act, x)):
            return self._normalise(x, residual, activation)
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


class _Block(Fused):
    def _finish(self: Any, norm: nn.Module, act: nn.Module, out: Tensor, x: Tensor) -> Tensor:
        between = [step for step in (self.se, self.drop_path) if step is not None]
        if not between:
            return end_block(self, norm, act, out, x)
        out = run_steps([norm, *between], out)
        out += x if self.downsample is None else self.downsample(x)
        return act(out)


class _BasicBlock(_Block):
    _READS = "conv1 bn1 drop_block act1 aa conv2 bn2 se drop_path downsample act2"

    def forward(self: Any, x: Tensor) -> Tensor:
        if not self._may_fuse(x):
            return super().forward(x)
        out = run_steps([self.conv1, self.bn1, self.drop_block, self.act1, self.aa, self.conv2], x)
        return self._finish(self.bn2, self.act2, out, x)


class _Bottleneck(_Block):
    _READS = "conv1 bn1 act1 conv2 bn2 drop_block act2 aa conv3 bn3 se drop_path downsample act3"

    def forward(self: Any, x: Tensor) -> Tensor:
        if not self._may_fuse(x):
            return super().forward(x)
        out = run_steps([self.conv1, self.bn1, self.act1, self.conv2], x)
        out = run_steps([self.bn2, self.drop_block, self.act2, self.aa, self.conv3], out)
        return self._finish(self.bn3, self.act3, out, x)


class _ResNet(Fused):
    _METHOD = "forward_features"
    _READS = (
        "conv1 bn1 act1 maxpool grad_checkpointing torch jit is_scripting checkpoint_seq "
        "layer1 layer2 layer3 layer4"
    )

    def forward_features(self: Any, x: Tensor) -> Tensor:
        if not self._may_fuse(x):
            return super().forward_features(x)  # type: ignore[misc]
        x = run_steps([self.conv1, self.bn1, self.act1, self.maxpool], x)
        stages = [self.layer1, self.layer2, self.layer3, self.layer4]
        if self.grad_checkpointing:
            return checkpoint_seq(stages, x, flatten=True)
        return run_steps(stages, x)


MIXINS: dict[type[nn.Module], type[Fused]] = {
    resnet.BasicBlock: _BasicBlock,
    resnet.Bottleneck: _Bottleneck,
    resnet.ResNet: _ResNet,
}

# Named by the first release's pickles; see `marks.py`.
FusedBasicBlock, FusedBottleneck = resnet.BasicBlock, resnet.Bottleneck
