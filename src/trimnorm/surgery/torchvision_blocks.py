"""Fused forms of torchvision's ResNet blocks. Imported only once torchvision is."""

from torch import Tensor, nn
from torchvision.models import resnet

from trimnorm.surgery.recipes import Link, Recipe, add_shortcut


class FusedBasicBlock(resnet.BasicBlock):
    def forward(self, x: Tensor) -> Tensor:
        out = self.bn1(self.conv1(x))
        return add_shortcut(self, self.bn2, self.conv2(out), x)


class FusedBottleneck(resnet.Bottleneck):
    def forward(self, x: Tensor) -> Tensor:
        out = self.bn1(self.conv1(x))
        out = self.bn2(self.conv2(out))
        return add_shortcut(self, self.bn3, self.conv3(out), x)


# One `relu` serves a whole block, so its norms are fused all together or not at all.
RECIPES: dict[type[nn.Module], Recipe] = {
    resnet.BasicBlock: Recipe(
        "conv1 bn1 relu conv2 bn2 downsample", [], Link(["bn1", "bn2"], "relu"), FusedBasicBlock
    ),
    resnet.Bottleneck: Recipe(
        "conv1 bn1 relu conv2 bn2 conv3 bn3 downsample",
        [],
        Link(["bn1", "bn2", "bn3"], "relu"),
        FusedBottleneck,
    ),
    resnet.ResNet: Recipe("_forward_impl", [Link(["bn1"], "relu")]),
}
