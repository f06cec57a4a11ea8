"""Fusing forwards for torchvision's ResNet and detection backbone. This imports torchvision."""

from collections import OrderedDict

import torch
from torch import Tensor, nn
from torchvision.models import resnet
from torchvision.models._utils import IntermediateLayerGetter

from trimnorm.surgery.fused.base import Fused
from trimnorm.surgery.fused.pairs import end_residual_block, run_in_order


class FusedBasicBlock(Fused):
    _DIGEST = "526c00339e03"

    def forward(self: resnet.BasicBlock, x: Tensor) -> Tensor:
        if not self._may_fuse(x):
            return super().forward(x)
        out = run_in_order([self.conv1, self.bn1, self.relu, self.conv2], x)
        return end_residual_block(self.bn2, self.relu, self.downsample, out, x)


class FusedBottleneck(Fused):
    _DIGEST = "69ff145d4433"

    def forward(self: resnet.Bottleneck, x: Tensor) -> Tensor:
        if not self._may_fuse(x):
            return super().forward(x)
        relu = self.relu
        out = run_in_order([self.conv1, self.bn1, relu, self.conv2, self.bn2, relu, self.conv3], x)
        return end_residual_block(self.bn3, relu, self.downsample, out, x)


class FusedResNet(Fused):
    _METHOD, _DIGEST = "_forward_impl", "cf452043a233"

    def _forward_impl(self: resnet.ResNet, x: Tensor) -> Tensor:
        if not self._may_fuse(x):
            return super()._forward_impl(x)  # type: ignore[misc]
        x = run_in_order([self.conv1, self.bn1, self.relu, self.maxpool], x)
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return self.fc(torch.flatten(self.avgpool(x), 1))


class FusedBackbone(Fused):
    """A detector's backbone, which runs its children in order and returns some of their outputs."""

    _DIGEST = "e6a43450f333"

    def forward(self: IntermediateLayerGetter, x: Tensor) -> dict[str, Tensor]:
        if not self._may_fuse(x):
            return super().forward(x)
        outputs, steps = OrderedDict(), []
        for name, module in self.items():
            steps.append(module)
            if name in self.return_layers:
                x = outputs[self.return_layers[name]] = run_in_order(steps, x)
                steps = []
        run_in_order(steps, x)
        return outputs


MIXINS: dict[type[nn.Module], type[Fused]] = {
    resnet.BasicBlock: FusedBasicBlock,
    resnet.Bottleneck: FusedBottleneck,
    resnet.ResNet: FusedResNet,
    IntermediateLayerGetter: FusedBackbone,
}
