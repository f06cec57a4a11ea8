"""Thumbnails of the inputs that are likeliest to prove suspect, which is known only at the end."""

from collections.abc import Sequence

import numpy as np

from trimnorm.inspection.measure.samples import Inputs, data_uri, thumbnails
from trimnorm.inspection.record import Suspect

PER_REASON = 8


class Portraits:
    """Of the inputs whose values span the most, those that span the least, and some with a NaN."""

    def __init__(self) -> None:
        self._indices, self._spans = np.empty(0, np.int64), np.empty(0)
        self._pictures: dict[int, np.ndarray | None] = {}

    def add(self, inputs: Inputs, first: int, spans: np.ndarray) -> None:
        indices = np.concatenate([self._indices, first + np.arange(len(spans))])
        spans = np.concatenate([self._spans, spans])
        rankings = -spans, spans, ~np.isnan(spans)  # NaN sorts last
        kept = np.unique([ranking.argsort(kind="stable")[:PER_REASON] for ranking in rankings])
        self._indices, self._spans = indices[kept], spans[kept]
        new = [index - first for index in self._indices.tolist() if index >= first]
        drawn = zip((first + row for row in new), thumbnails(inputs, new), strict=True)
        pictures = self._pictures | dict(drawn)
        self._pictures = {index: pictures[index] for index in self._indices.tolist()}

    def of(self, suspects: Sequence[Suspect]) -> dict[str, str]:
        """Data URIs, by index."""
        pictures = ((each["index"], self._pictures.get(each["index"])) for each in suspects)
        return {str(index): data_uri(pixels) for index, pixels in pictures if pixels is not None}
