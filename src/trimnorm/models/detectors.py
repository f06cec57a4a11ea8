"""Mask R-CNN with trainable norms; torchvision's own builders freeze them."""

import inspect
from dataclasses import dataclass, field
from pathlib import Path

from torch import nn

from trimnorm.models.config import ModelConfig
from trimnorm.models.weights import apply_weights, read_weights


@dataclass(frozen=True)
class Detector:
    """The sizes of one Mask R-CNN."""

    backbone: str
    channels: int  # of the feature pyramid and the mask head
    box_features: int
    image_size: int  # the shorter side, unless the data sets one
    smallest_anchor: int
    options: dict[str, int] = field(default_factory=dict)


DETECTORS = {
    "mask-rcnn": Detector("resnet50", 256, 1024, 800, 32),
    "mask-rcnn-slim": Detector(
        "resnet18",
        channels=64,
        box_features=256,
        image_size=128,
        smallest_anchor=8,
        options={
            "rpn_pre_nms_top_n_train": 200,
            "rpn_pre_nms_top_n_test": 200,
            "rpn_post_nms_top_n_train": 100,
            "rpn_post_nms_top_n_test": 100,
            "box_batch_size_per_image": 32,
            "box_detections_per_img": 30,
        },
    ),
}


def mask_rcnn(config: ModelConfig, image_size: int | None, classes: int, base: Path) -> nn.Module:
    """Build the detector that `config` names. `classes` counts the background."""
    from torchvision.models import get_model
    from torchvision.models.detection import anchor_utils, backbone_utils, faster_rcnn
    from torchvision.models.detection.mask_rcnn import MaskRCNN, MaskRCNNHeads, MaskRCNNPredictor

    detector = DETECTORS[config.name]
    resnet = get_model(detector.backbone)
    features = resnet.fc.in_features
    if weights := config.start_backbone_weights:
        state = read_weights("model.backbone_weights", weights, detector.backbone, base)
        resnet.fc = nn.Identity()
        apply_weights(resnet, {k: v for k, v in state.items() if not k.startswith("fc.")}, weights)
    channels, side = detector.channels, image_size or detector.image_size
    backbone = backbone_utils.BackboneWithFPN(
        resnet,
        return_layers={f"layer{level + 1}": str(level) for level in range(4)},
        in_channels_list=[features // 8, features // 4, features // 2, features],
        out_channels=channels,
    )
    anchor_sizes = [(detector.smallest_anchor * 2**level,) for level in range(5)]
    options = {"min_size": side, "max_size": side * 1333 // 800} | detector.options | config.args
    return MaskRCNN(
        backbone,
        rpn_anchor_generator=anchor_utils.AnchorGenerator(anchor_sizes, [(0.5, 1.0, 2.0)] * 5),
        box_head=faster_rcnn.TwoMLPHead(channels * 7 * 7, detector.box_features),
        box_predictor=faster_rcnn.FastRCNNPredictor(detector.box_features, classes),
        mask_head=MaskRCNNHeads(channels, [channels] * 4, dilation=1),
        mask_predictor=MaskRCNNPredictor(channels, channels, classes),
        **options,
    )


def detector_options() -> list[str]:
    """Return the numeric arguments of torchvision's MaskRCNN, which [model.args] may set."""
    from torchvision.models.detection import MaskRCNN

    parameters = inspect.signature(MaskRCNN).parameters.values()
    return [item.name for item in parameters if isinstance(item.default, int | float)]
