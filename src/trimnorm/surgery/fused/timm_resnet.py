"""Fusing forwards for timm's ResNet. This imports timm."""

from typing import Any

from timm.models import checkpoint_seq, resnet
from torch import Tensor, nn

from trimnorm.surgery.fused.base import Fused
from trimnorm.surgery.fused.pairs import end_residual_block, run_in_order


class FusedBasicBlock(Fused):
    _DIGEST = "24d1455c841b"

    def forward(self: Any, x: Tensor) -> Tensor:
        if not self._may_fuse(x):
            return super().forward(x)
        steps = [self.conv1, self.bn1, self.drop_block, self.act1, self.aa, self.conv2]
        return _end_block(self, self.bn2, self.act2, run_in_order(steps, x), x)


class FusedBottleneck(Fused):
    _DIGEST = "45e56d6e40f2"

    def forward(self: Any, x: Tensor) -> Tensor:
        if not self._may_fuse(x):
            return super().forward(x)
        out = run_in_order([self.conv1, self.bn1, self.act1, self.conv2], x)
        out = run_in_order([self.bn2, self.drop_block, self.act2, self.aa, self.conv3], out)
        return _end_block(self, self.bn3, self.act3, out, x)


class FusedResNet(Fused):
    _METHOD, _DIGEST = "forward_features", "5221fbb9f9a6"

    def forward_features(self: Any, x: Tensor) -> Tensor:
        if not self._may_fuse(x):
            return super().forward_features(x)  # type: ignore[misc]
        x = run_in_order([self.conv1, self.bn1, self.act1, self.maxpool], x)
        stages = [self.layer1, self.layer2, self.layer3, self.layer4]
        if self.grad_checkpointing:
            return checkpoint_seq(stages, x, flatten=True)
        return run_in_order(stages, x)


def _end_block(
    block: resnet.BasicBlock | resnet.Bottleneck,
    norm: nn.Module,
    activation: nn.Module,
    out: Tensor,
    x: Tensor,
) -> Tensor:
    """Fuse the residual sum, unless squeeze-excite or drop path comes between it and the norm."""
    between = [step for step in (block.se, block.drop_path) if step is not None]
    if not between:
        return end_residual_block(norm, activation, block.downsample, out, x)
    out = run_in_order([norm, *between], out)
    out += x if block.downsample is None else block.downsample(x)
    return activation(out)


MIXINS: dict[type[nn.Module], type[Fused]] = {
    resnet.BasicBlock: FusedBasicBlock,
    resnet.Bottleneck: FusedBottleneck,
    resnet.ResNet: FusedResNet,
}
