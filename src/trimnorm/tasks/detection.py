"""Detection with masks, scored by COCO's box and mask AP from pycocotools."""

import contextlib
import io
import math
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor, nn

from trimnorm.common.replica import Replica
from trimnorm.datasets import Batch
from trimnorm.datasets.coco import CocoSamples
from trimnorm.datasets.streamed import StreamedSplit
from trimnorm.tasks.metrics import Metric
from trimnorm.tasks.task import RowFilter, Task

BOX_AP = Metric("box_ap", "box AP", higher_is_better=True, percent=True)
BOX_AP50 = Metric("box_ap50", "box AP50", higher_is_better=True, percent=True)
MASK_AP = Metric("seg_ap", "mask AP", higher_is_better=True, percent=True)
MASK_AP50 = Metric("seg_ap50", "mask AP50", higher_is_better=True, percent=True)

# pycocotools' names for an overlap and for the shape that it compares, and the metrics it gives.
_OVERLAPS = {("bbox", "bbox"): (BOX_AP, BOX_AP50), ("segm", "segmentation"): (MASK_AP, MASK_AP50)}

Found = dict[str, object]  # one object, in COCO's format for results


class Detection(Task):
    """A detector returns its own losses in training, and objects in evaluation."""

    metrics = (BOX_AP, BOX_AP50, MASK_AP, MASK_AP50)
    deciding = (MASK_AP, BOX_AP)
    by_step = True

    def loss(self, model: nn.Module, batch: Batch, sound: RowFilter | None = None) -> Tensor:
        losses = model(batch.inputs, batch.targets)
        return torch.stack([loss.float() for loss in losses.values()]).sum()

    def evaluate(
        self, model: nn.Module, batches: Iterable[Batch], replica: Replica
    ) -> dict[Metric, float]:
        assert isinstance(self.data.val, StreamedSplit)
        assert isinstance(self.data.val.samples, CocoSamples)
        detections: list[Found] = []
        for batch in batches:
            for image, target in zip(batch.inputs, batch.targets, strict=True):
                # Alone, as padding to a neighbour's size would tie the result to the batching.
                (output,) = model([image])
                detections += _as_detections(output, int(target["image_id"]))
        detections = [each for shard in replica.gather(detections) for each in shard]
        truth = self.data.val.samples.ground_truth()
        self.own.add_whole(detections, truth)
        return _average_precisions(truth, detections)


def _average_precisions(truth: dict[str, object], detections: list[Found]) -> dict[Metric, float]:
    """NaN where the images hold no object to find."""
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    metrics = {}
    with contextlib.redirect_stdout(io.StringIO()):  # pycocotools prints as it goes
        expected = COCO()
        expected.dataset = truth
        expected.createIndex()
        for (overlap, shape), given in _OVERLAPS.items():
            keys = ("image_id", "category_id", "score", shape)
            results = [{key: detection[key] for key in keys} for detection in detections]
            # loadRes fails on an empty list, which an untrained detector often gives.
            found = expected.loadRes(results) if results else COCO()
            evaluation = COCOeval(expected, found, overlap)
            evaluation.evaluate()
            evaluation.accumulate()
            evaluation.summarize()
            for metric, value in zip(given, evaluation.stats[:2], strict=True):
                metrics[metric] = 100 * float(value) if value >= 0 else math.nan
    return metrics


def _as_detections(output: dict[str, Tensor], image_id: int) -> list[Found]:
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
