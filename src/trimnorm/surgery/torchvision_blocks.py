"""Fusing forms of torchvision's ResNet and backbone. Imported only once torchvision is."""

from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.models import resnet
from torchvision.models._utils import IntermediateLayerGetter

from trimnorm.surgery.owners import Fused
from trimnorm.surgery.steps import end_block, run_steps


class _BasicBlock(Fused):
    _READS = "conv1 bn1 relu conv2 bn2 downsample"

    def forward(self: Any, x: Tensor) -> Tensor:
        if not self._may_fuse(x):
            return super().forward(x)
        out = run_steps([self.conv1, self.bn1, self.relu, self.conv2], x)
        return end_block(self, self.bn2, self.relu, out, x)


class _Bottleneck(Fused):
    _READS = "conv1 bn1 relu conv2 bn2 conv3 bn3 downsample"

    def forward(self: Any, x: Tensor) -> Tensor:
        if not self._may_fuse(x):
            return super().forward(x)
        relu = self.relu
        out = run_steps([self.conv1, self.bn1, relu, self.conv2, self.bn2, relu, self.conv3], x)
        return end_block(self, self.bn3, relu, out, x)


class _ResNet(Fused):
    _METHOD = "_forward_impl"
    _READS = "conv1 bn1 relu maxpool layer1 layer2 layer3 layer4 avgpool torch flatten fc"

    def _forward_impl(self: Any, x: Tensor) -> Tensor:
        if not self._may_fuse(x):
            return super()._forward_impl(x)  # type: ignore[misc]
        x = run_steps([self.conv1, self.bn1, self.relu, self.maxpool], x)
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return self.fc(torch.flatten(self.avgpool(x), 1))


class _Backbone(Fused):
    """A detector's backbone: a chain that also returns some of the values on the way."""

    _READS = "OrderedDict items return_layers"

    def forward(self: Any, x: Tensor) -> dict[str, Tensor]:
        if not self._may_fuse(x):
            return super().forward(x)
        outputs, steps = OrderedDict(), []
        for name, module in self.items():
            steps.append(module)
            if name in self.return_layers:
                x = outputs[self.return_layers[name]] = run_steps(steps, x)
                steps = []
        run_steps(steps, x)
        return outputs


MIXINS: dict[type[nn.Module], type[Fused]] = {
    resnet.BasicBlock: _BasicBlock,
    resnet.Bottleneck: _Bottleneck,
    resnet.ResNet: _ResNet,
    IntermediateLayerGetter: _Backbone,
}

# Named by the first release's pickles; see `marks.py`.
FusedBasicBlock, FusedBottleneck = resnet.BasicBlock, resnet.Bottleneck
