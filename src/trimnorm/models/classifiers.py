"""The papers' classifiers, at any width. At width 1, ResNet and VGG take torchvision's weights."""

import math
from collections import OrderedDict

from torch import Tensor, nn

from trimnorm.errors import UserError
from trimnorm.models.config import ModelConfig

Shape = tuple[int, ...]

_VGG16_STAGES = ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3))


def small_cnn(config: ModelConfig, shape: Shape, classes: int) -> nn.Module:
    """Three conv-norm-ReLU blocks, with max pooling between them, then a linear layer."""
    layers: dict[str, nn.Module] = {}
    inputs = shape[0]
    for block, channels in enumerate([16, 32, 64], 1):
        outputs = _scaled(channels, config.width)
        layers[f"conv{block}"] = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
        layers[f"norm{block}"] = nn.BatchNorm2d(outputs)
        layers[f"relu{block}"] = nn.ReLU()
        if block < 3:
            layers[f"pool{block}"] = nn.MaxPool2d(2, ceil_mode=True)
        inputs = outputs
    if config.head == "flatten":
        inputs *= _area_after_halving(shape, times=2)
    else:
        layers["pool"] = nn.AdaptiveAvgPool2d(1)
    return _named(**layers, flatten=nn.Flatten(), fc=nn.Linear(inputs, classes))


def lenet5(config: ModelConfig, shape: Shape, classes: int) -> nn.Module:
    """LeNet-5 with ReLU, max pooling, and a norm after each of its four hidden layers."""
    padding = 2 if min(shape[1:]) < 32 else 0  # the original pads MNIST to 32 pixels
    height, width = (((side + 2 * padding - 4) // 2 - 4) // 2 for side in shape[1:])
    if min(height, width) < 1:
        raise UserError(f"lenet5 needs images of 12 pixels or more, got {shape[1]} × {shape[2]}")
    return _named(
        conv1=nn.Conv2d(shape[0], 6, 5, padding=padding),
        norm1=nn.BatchNorm2d(6),
        relu1=nn.ReLU(),
        pool1=nn.MaxPool2d(2),
        conv2=nn.Conv2d(6, 16, 5),
        norm2=nn.BatchNorm2d(16),
        relu2=nn.ReLU(),
        pool2=nn.MaxPool2d(2),
        flatten=nn.Flatten(),
        fc3=nn.Linear(16 * height * width, 120),
        norm3=nn.BatchNorm1d(120),
        relu3=nn.ReLU(),
        fc4=nn.Linear(120, 84),
        norm4=nn.BatchNorm1d(84),
        relu4=nn.ReLU(),
        fc=nn.Linear(84, classes),
    )


def resnet18(config: ModelConfig, shape: Shape, classes: int, *, small: bool = False) -> nn.Module:
    """ResNet-18. For `small` images the stem is a 3 × 3 convolution, which keeps the resolution."""
    from torchvision.models.resnet import BasicBlock

    inputs = _scaled(64, config.width)
    kernel, stride = (3, 1) if small else (7, 2)
    layers: dict[str, nn.Module] = {
        "conv1": nn.Conv2d(3, inputs, kernel, stride, padding=kernel // 2, bias=False),
        "bn1": nn.BatchNorm2d(inputs),
        "relu": nn.ReLU(inplace=True),
    }
    if not small:
        layers["maxpool"] = nn.MaxPool2d(3, stride=2, padding=1)
    for stage, channels in enumerate([64, 128, 256, 512], 1):
        outputs, stride, shortcut = _scaled(channels, config.width), min(stage, 2), None
        if stride > 1:
            projection = nn.Conv2d(inputs, outputs, 1, stride, bias=False)
            shortcut = nn.Sequential(projection, nn.BatchNorm2d(outputs))
        first = BasicBlock(inputs, outputs, stride, shortcut)
        layers[f"layer{stage}"] = nn.Sequential(first, BasicBlock(outputs, outputs))
        inputs = outputs
    pool = nn.AdaptiveAvgPool2d(1)
    model = _named(**layers, avgpool=pool, flatten=nn.Flatten(), fc=nn.Linear(inputs, classes))
    _initialise_convolutions(model)
    return accept_grey(model, shape)


def vgg16(config: ModelConfig, shape: Shape, classes: int, *, small: bool = False) -> nn.Module:
    """VGG-16 with a norm after each convolution. For `small` images the head is one layer."""
    features = nn.Sequential()
    inputs = 3
    for channels, depth in _VGG16_STAGES:
        outputs = _scaled(channels, config.width)
        for _ in range(depth):
            convolution = nn.Conv2d(inputs, outputs, 3, padding=1)
            features.extend([convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)])
            inputs = outputs
        features.append(nn.MaxPool2d(2, ceil_mode=True))
    _initialise_convolutions(features)
    inputs *= _area_after_halving(shape, times=5)
    classifier = nn.Sequential()
    for _ in range(0 if small else 2):
        outputs = _scaled(4096, config.width)
        classifier.extend([nn.Linear(inputs, outputs), nn.ReLU(inplace=True), nn.Dropout()])
        inputs = outputs
    classifier.append(nn.Linear(inputs, classes))
    model = _named(features=features, flatten=nn.Flatten(), classifier=classifier)
    return accept_grey(model, shape)


def accept_grey(model: nn.Module, shape: Shape) -> nn.Module:
    """Let a network for colour images take grey ones, so that its weights keep their shapes."""
    if shape[0] == 1:
        model.register_forward_pre_hook(_repeat_grey)
    elif shape[0] != 3:
        raise UserError(f"the model takes images of 1 or 3 channels, but the data's are {shape}")
    return model


def _repeat_grey(model: nn.Module, inputs: tuple[Tensor]) -> tuple[Tensor]:
    return (inputs[0].expand(-1, 3, -1, -1),)


def _initialise_convolutions(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, nn.Conv2d):
            nn.init.kaiming_normal_(module.weight, mode="fan_out", nonlinearity="relu")
            if module.bias is not None:
                nn.init.zeros_(module.bias)


def _scaled(channels: int, width: float) -> int:
    return max(1, round(channels * width))


def _area_after_halving(shape: Shape, times: int) -> int:
    return math.prod(math.ceil(side / 2**times) for side in shape[1:])


def _named(**layers: nn.Module) -> nn.Sequential:
    return nn.Sequential(OrderedDict(layers))
