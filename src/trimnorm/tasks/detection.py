"""COCO box and mask AP, from pycocotools."""

import contextlib
import io
import math
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from trimnorm.common.state import in_mode
from trimnorm.datasets import Data
from trimnorm.datasets.coco import CocoSamples
from trimnorm.datasets.streamed import StreamedSplit

Detection = dict[str, Any]

# Each metric's prefix, with pycocotools' names for the overlap and for the shape that it compares.
_OVERLAPS = {"box": ("bbox", "bbox"), "seg": ("segm", "segmentation")}


def evaluate_detection(
    model: nn.Module, data: Data, batch_size: int, *, rank: int = 0, world_size: int = 1
) -> dict[str, float]:
    """`box_ap`, `box_ap50`, `seg_ap` and `seg_ap50` in percent, the same on every rank."""
    assert isinstance(data.val, StreamedSplit)
    assert isinstance(data.val.samples, CocoSamples)
    detections: list[Detection] = []
    with in_mode(model, train=False), torch.no_grad():
        for batch in data.val_batches(batch_size, rank=rank, world_size=world_size):
            for image, target in zip(batch.inputs, batch.targets, strict=True):
                # Alone, as padding to a neighbour's size would tie the result to the batching.
                (output,) = model([image])
                detections += _as_detections(output, int(target["image_id"]))
    if world_size > 1:
        shards: list[Any] = [None] * world_size
        dist.all_gather_object(shards, detections)
        detections = [detection for shard in shards for detection in shard]
    return average_precisions(data.val.samples.ground_truth(), detections)


def average_precisions(truth: dict[str, Any], detections: list[Detection]) -> dict[str, float]:
    """NaN where the images hold no object to find."""
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    metrics = {}
    with contextlib.redirect_stdout(io.StringIO()):  # pycocotools prints as it goes
        expected = COCO()
        expected.dataset = truth
        expected.createIndex()
        for prefix, (overlap, shape) in _OVERLAPS.items():
            keys = ("image_id", "category_id", "score", shape)
            results = [{key: detection[key] for key in keys} for detection in detections]
            # loadRes fails on an empty list, which an untrained detector often gives.
            found = expected.loadRes(results) if results else COCO()
            evaluation = COCOeval(expected, found, overlap)
            evaluation.evaluate()
            evaluation.accumulate()
            evaluation.summarize()
            for name, value in zip(("ap", "ap50"), evaluation.stats[:2], strict=True):
                metrics[f"{prefix}_{name}"] = 100 * float(value) if value >= 0 else math.nan
    return metrics


def _as_detections(output: dict[str, Tensor], image_id: int) -> list[Detection]:
    from pycocotools import mask as rle

    corners = output["boxes"].float()
    boxes = torch.cat([corners[:, :2], corners[:, 2:] - corners[:, :2]], dim=1).tolist()
    masks = (output["masks"][:, 0] > 0.5).to(torch.uint8).cpu().numpy()
    labels, scores = output["labels"].tolist(), output["scores"].tolist()
    return [
        {
            "image_id": image_id,
            "category_id": label,
            "score": score,
            "bbox": box,
            "segmentation": rle.encode(np.asfortranarray(mask)),
        }
        for label, score, box, mask in zip(labels, scores, boxes, masks, strict=True)
    ]
