"""Which inputs excite a layer's channels most, and how much of the outliers they explain."""

from collections import Counter
from typing import Any

import numpy as np

from trimnorm.inspection.measure.passes import BatchTails
from trimnorm.inspection.measure.peak import Grid, position_in
from trimnorm.inspection.measure.samples import Sample
from trimnorm.inspection.record import CauseFigures, Label, TopClass, TopInput, WorstChannel

INPUTS_PER_CHANNEL = 5
INPUTS_PER_LAYER = 10
WORST_CHANNELS = 3
MOST_CLASSES = 1024  # past this the labels are probably ids, and counting them would never end

# Arrays of one shape. Each position describes one input's peak in one channel.
Hits = dict[str, np.ndarray]
_FIELDS = {
    "z": np.float64,
    "sample": object,
    "channel": np.int32,
    "outliers": np.int32,
    "place": np.int32,
    "height": np.int32,
    "width": np.int32,
}


class TopHits:
    """For each column, the hits of largest |z| so far, best first. Earlier ones win ties."""

    def __init__(self, size: int, columns: int) -> None:
        self.hits: Hits = {key: np.zeros((size, columns), kind) for key, kind in _FIELDS.items()}

    def add(self, hits: Hits) -> None:
        size = len(self.hits["z"])
        columns = np.flatnonzero(np.abs(hits["z"]).max(0) > np.abs(self.hits["z"][-1]))
        both = np.concatenate([self.hits["z"][:, columns], hits["z"][:, columns]])
        order = np.argsort(-np.abs(both), 0, kind="stable")[:size]
        old, new = np.minimum(order, size - 1), np.maximum(order - size, 0)
        for key, kept in self.hits.items():
            kept[:, columns] = np.where(order < size, kept[old, columns], hits[key][new, columns])

    def samples(self, columns: Any) -> list[Sample]:
        return list(self.hits["sample"][:, columns][self.hits["z"][:, columns] != 0])

    def column(self, column: int) -> list[dict[str, Any]]:
        rows = np.flatnonzero(self.hits["z"][:, column])
        return [{key: kept[row, column] for key, kept in self.hits.items()} for row in rows]


class Causes:
    def __init__(self, channels: int) -> None:
        self.by_channel = TopHits(INPUTS_PER_CHANNEL, channels)
        self.overall = TopHits(INPUTS_PER_LAYER, 1)
        self.outliers = np.zeros(channels, np.int64)
        self.inputs = 0
        self.class_sizes: Counter[Label] = Counter()
        self.by_class: dict[Label, np.ndarray] | None = {}
        self._pending: Hits | None = None

    def add(self, batch: BatchTails, grid: Grid) -> None:
        """Note one call of the layer. A reused layer has several, and an input counts once."""
        hits = {"z": batch.peak, "outliers": batch.outliers}
        for key, part in zip(("place", "height", "width"), grid.unpadded(batch.place), strict=True):
            hits[key] = np.broadcast_to(part, batch.peak.shape)
        if (earlier := self._pending) is not None:
            higher = np.abs(hits["z"]) > np.abs(earlier["z"])
            hits = {key: np.where(higher, hits[key], earlier[key]) for key in hits}
            hits["outliers"] = earlier["outliers"] + batch.outliers
        self._pending = hits

    def finish_batch(self, samples: np.ndarray) -> None:
        hits, self._pending = self._pending, None
        if hits is None:
            return
        shape = hits["z"].shape
        hits["sample"] = np.broadcast_to(samples[:, None], shape)
        hits["channel"] = np.broadcast_to(np.arange(shape[1]), shape)
        self.by_channel.add(hits)
        rows, strongest = np.arange(shape[0]), np.abs(hits["z"]).argmax(1)
        peaks = {key: values[rows, strongest, None] for key, values in hits.items()}
        self.overall.add(peaks)
        self.outliers += hits["outliers"].sum(0)
        self.inputs += len(samples)
        for sample, z in zip(samples, peaks["z"][:, 0].tolist(), strict=True):
            sample.peak = max(sample.peak, abs(z))
        self._count_classes([sample.label for sample in samples], hits["outliers"])

    def _count_classes(self, labels: list[Label | None], outliers: np.ndarray) -> None:
        if self.by_class is None:
            return
        for label, counts in zip(labels, outliers, strict=True):
            if label is not None:
                self.class_sizes[label] += 1
                if label not in self.by_class:
                    self.by_class[label] = np.zeros(len(counts), np.uint32)
                self.by_class[label] += counts.astype(np.uint32)
        if len(self.by_class) > MOST_CLASSES:
            self.by_class = None

    def worst_channels(self) -> np.ndarray:
        peaks = np.abs(self.by_channel.hits["z"][0])
        return np.argsort(-peaks, kind="stable")[: min(WORST_CHANNELS, np.count_nonzero(peaks))]

    def shown(self) -> list[Sample]:
        """The inputs that the summary names, as things stand."""
        return self.overall.samples(0) + self.by_channel.samples(self.worst_channels())

    def summary(self) -> CauseFigures:
        return {
            "top_inputs": [_describe(hit) for hit in self.overall.column(0)],
            "worst_channels": [self._channel(int(each)) for each in self.worst_channels()],
        }

    def _channel(self, channel: int) -> WorstChannel:
        top = [_describe(hit) for hit in self.by_channel.column(channel)]
        outliers, from_top = int(self.outliers[channel]), sum(hit["outliers"] for hit in top)
        top_class: TopClass | None = None
        if outliers and self.by_class and len(self.by_class) > 1:
            label, counts = max(self.by_class.items(), key=lambda item: item[1][channel])
            top_class = {
                "label": label,
                "share": int(counts[channel]) / outliers,
                "even_share": self.class_sizes[label] / self.inputs,
            }
        return {
            "channel": channel,
            "max_z": abs(top[0]["z"]),
            "outliers": outliers,
            "top_inputs": top,
            "top_inputs_share": from_top / outliers if outliers else None,
            "even_share": len(top) / self.inputs,
            "top_class": top_class,
        }


def _describe(hit: dict[str, Any]) -> TopInput:
    sample = hit["sample"]
    position, grid = position_in(int(hit["place"]), int(hit["height"]), int(hit["width"]))
    return {
        "index": sample.index,
        "id": sample.id,
        "label": sample.label,
        "channel": int(hit["channel"]),
        "z": float(hit["z"]),
        "outliers": int(hit["outliers"]),
        "position": position,
        "grid": grid,
    }
