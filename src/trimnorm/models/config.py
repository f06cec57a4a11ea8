"""The keys of a study's [model] table."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from annotated_types import Interval

from trimnorm.common.user_code import is_reference

DEFAULT_WEIGHTS = "DEFAULT"
RANDOM_WEIGHTS = "none"
TIMM_PREFIX = "timm/"


@dataclass(frozen=True)
class ModelConfig:
    """The `[model]` table: what to train. A key that does not apply to the model is an error.

    Attributes:
        name: one of these, of which all that are built for colour images take grey ones too.

            - `"small-cnn"`: three conv-norm-ReLU blocks of 16, 32 and 64 channels with max pooling
              between them, global average pooling, and a linear layer.
            - `"lenet5"`: with ReLU, max pooling, and a norm after each of its four hidden layers.
            - `"resnet18"`, `"vgg16"`: torchvision's, the latter with batch norm. `"resnet18-32"`
              and `"vgg16-32"` are for 32 pixels, with a 3 × 3 stem and a one-layer head.
            - `"mask-rcnn"`: ResNet-50 FPN at 800 pixels, in which every layer and norm trains.
              `"mask-rcnn-slim"` has a ResNet-18 and 64-channel heads, at 128 pixels.
            - Any torchvision classifier, such as `"resnet50"`; or, with `trimnorm[timm]`, any of
              timm's, such as `"timm/efficientnet_b0"`. A ViT needs its own `data.image_size`.
            - `"module:function"`, which returns a module with stock norms. It is given
              `num_classes` and `in_channels` if it has parameters of those names.
        width: multiplies every layer's channels, in `small-cnn` and the ResNet-18s and VGGs.
        head: for `small-cnn`; `"flatten"` feeds the whole last feature map to the linear layer.
        weights: what to start from, in place of random weights: a state dict (`.pt`, `.pth`,
            `.safetensors`; read with `weights_only=True`), torchvision's name (`"DEFAULT"`,
            `"IMAGENET1K_V1"`) or timm's (`"timm/resnet18.a1_in1k"`). A name is downloaded once.
            Every tensor must fit, except that a last layer of another shape starts anew. A timm
            model that is named with its tag starts from those weights, unless this is `"none"`.
        backbone_weights: the same, for the ImageNet classifier inside Mask R-CNN.
        loss: `"module:function"`, called as `loss(outputs, targets)` for the batch's mean. The
            default is cross-entropy. Mask R-CNN has its own.
        args: keyword arguments for your function, or for the builder of a torchvision model, a
            timm model (`drop_rate`, `in_chans`) or Mask R-CNN (`box_batch_size_per_image`).

    Example:
        ```toml
        [model]
        name = "resnet18"
        weights = "DEFAULT"
        ```
    """

    name: str = "small-cnn"
    width: Annotated[float, Interval(gt=0, le=16)] = 1.0
    head: Literal["pool", "flatten"] | None = None
    weights: str | None = None
    backbone_weights: str | None = None
    loss: str | None = None
    args: dict[str, Any] = field(default_factory=dict, hash=False)

    @property
    def start_weights(self) -> str | None:
        """The name or file to start from. A timm name with a tag names its weights too."""
        if self.weights is None and "." in self.name and not is_reference(self.name):
            return TIMM_PREFIX + self.name.removeprefix(TIMM_PREFIX)
        return None if self.weights == RANDOM_WEIGHTS else self.weights

    @property
    def start_backbone_weights(self) -> str | None:
        """The name or file that a detector's backbone starts from."""
        return None if self.backbone_weights == RANDOM_WEIGHTS else self.backbone_weights

    @property
    def pretrained(self) -> bool:
        """Whether its norms start with trained statistics, which each arm must calibrate."""
        return self.start_weights is not None or self.start_backbone_weights is not None
