"""Find the inputs that excite a layer's channels most, and their share of the outliers."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from trimnorm.inspection.measure.passes import BatchTails
from trimnorm.inspection.measure.peak import FeatureMap, position_and_grid
from trimnorm.inspection.measure.samples import Sample
from trimnorm.inspection.record import (
    CauseFigures,
    Label,
    TailFigures,
    TopClass,
    TopInput,
    WorstChannel,
)

INPUTS_PER_CHANNEL = 5
INPUTS_PER_LAYER = 10
WORST_CHANNELS = 3
MOST_CLASSES = 1024  # past this the labels are probably ids, and counting them would never end

# One input's value of largest |z| in one channel. A z of 0 marks an empty slot.
_HIT = np.dtype(
    [("z", np.float64), ("index", np.int64)]
    + [(name, np.int32) for name in ("channel", "outliers", "place", "height", "width")]
)


class Causes:
    """Keeps the top inputs of one layer's input tensor, overall and for each channel."""

    def __init__(self, channels: int) -> None:
        self._by_channel = np.zeros((INPUTS_PER_CHANNEL, channels), _HIT)  # largest |z| first
        self._overall = np.zeros((INPUTS_PER_LAYER, 1), _HIT)
        self._batch: np.ndarray | None = None  # (N, C) hits, until the batch ends
        self._outliers = np.zeros(channels, np.int64)
        self._inputs = 0
        self._class_sizes: Counter[Label] = Counter()
        self._by_class: dict[Label, np.ndarray] | None = {}  # each channel's outliers

    def add(self, tails: BatchTails, layout: FeatureMap) -> None:
        """Take in one call of the layer. A reused layer has several, and an input counts once."""
        hits = np.zeros(tails.peak.shape, _HIT)
        hits["z"], hits["outliers"] = tails.peak, tails.outliers
        hits["place"], hits["height"], hits["width"] = layout.without_padding(tails.place)
        if (earlier := self._batch) is not None:
            hits = np.where(np.abs(hits["z"]) > np.abs(earlier["z"]), hits, earlier)
            hits["outliers"] = earlier["outliers"] + tails.outliers
        self._batch = hits

    def finish_batch(self, samples: Sequence[Sample]) -> None:
        """Merge the batch into the top inputs, and update each sample's `max_z`."""
        hits, self._batch = self._batch, None
        if hits is None:
            return
        hits["index"] = [[sample.index] for sample in samples]
        hits["channel"] = np.arange(hits.shape[1])
        strongest = np.take_along_axis(hits, np.abs(hits["z"]).argmax(1, keepdims=True), 1)
        for kept, new in (self._by_channel, hits), (self._overall, strongest):
            changed = np.flatnonzero(np.abs(new["z"]).max(0) > np.abs(kept["z"][-1]))
            both = np.concatenate([kept[:, changed], new[:, changed]])
            order = np.argsort(-np.abs(both["z"]), 0, kind="stable")  # earlier inputs win ties
            kept[:, changed] = np.take_along_axis(both, order[: len(kept)], 0)

        self._outliers += hits["outliers"].sum(0)
        self._inputs += len(samples)
        for sample, z, counts in zip(samples, strongest["z"].flat, hits["outliers"], strict=True):
            sample.max_z = max(sample.max_z, abs(z))
            if sample.label is not None and self._by_class is not None:
                self._class_sizes[sample.label] += 1
                self._by_class[sample.label] = counts + self._by_class.get(sample.label, 0)
        if len(self._class_sizes) > MOST_CLASSES:
            self._by_class = None

    def input_indices(self, *, only_reported: bool) -> np.ndarray:
        """Return the indices of the inputs that are kept, or of those that `summary` would name."""
        channels = self._worst_channels() if only_reported else slice(None)
        kept = self._overall, self._by_channel[:, channels]
        return np.concatenate([hits["index"][hits["z"] != 0] for hits in kept])

    def summary(self, samples: Mapping[int, Sample], tails: TailFigures) -> CauseFigures:
        """Describe the top inputs and the worst channels. `samples` are by index."""

        def describe(hits: np.ndarray) -> list[TopInput]:
            described: list[TopInput] = []
            for z, index, channel, outliers, *place in hits[hits["z"] != 0].tolist():
                position, grid = position_and_grid(*place)
                described.append(
                    {
                        "index": index,
                        "id": samples[index].id,
                        "label": samples[index].label,
                        "channel": channel,
                        "z": z,
                        "outliers": outliers,
                        "position": position,
                        "grid": grid,
                    }
                )
            return described

        worst: list[WorstChannel] = []
        for channel in self._worst_channels():
            top = describe(self._by_channel[:, channel])
            outliers, from_top = int(self._outliers[channel]), sum(hit["outliers"] for hit in top)
            top_class: TopClass | None = None
            if outliers and self._by_class and len(self._by_class) > 1:
                label, counts = max(self._by_class.items(), key=lambda item: item[1][channel])
                top_class = {
                    "label": label,
                    "share": int(counts[channel]) / outliers,
                    "even_share": self._class_sizes[label] / self._inputs,
                }
            worst.append(
                {
                    "channel": channel,
                    "max_z": abs(top[0]["z"]),
                    "mean": tails["mean"][channel],
                    "std": tails["std"][channel],
                    "skew": tails["skew"][channel],
                    "kurtosis": tails["kurtosis"][channel],
                    "outliers": outliers,
                    "top_inputs": top,
                    "top_inputs_share": from_top / outliers if outliers else None,
                    "even_share": len(top) / self._inputs,
                    "top_class": top_class,
                }
            )
        return {"top_inputs": describe(self._overall[:, 0]), "worst_channels": worst}

    def _worst_channels(self) -> list[int]:
        max_z = np.abs(self._by_channel["z"][0])
        order = np.argsort(-max_z, kind="stable")
        return order[: min(WORST_CHANNELS, np.count_nonzero(max_z))].tolist()
