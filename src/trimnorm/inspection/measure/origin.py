"""Where the first inf or NaN comes from."""

import math
from functools import partial
from typing import Any

from torch import Tensor, nn

from trimnorm.inspection.measure.collector import Collector
from trimnorm.inspection.measure.masks import Masks, blanked, padded_inputs
from trimnorm.inspection.measure.passes import largest
from trimnorm.inspection.measure.selection import channel_axis, float_tensors
from trimnorm.inspection.record import FirstNonFinite

Peaks = list[float | Tensor]


class NonFiniteOrigin:
    """Finds the first module, watched or not, whose output holds one outside the padding."""

    def __init__(self, collector: Collector) -> None:
        self.collector = collector
        self.found: FirstNonFinite | None = None

    def check_batch(self, peaks: Peaks) -> None:
        """After its forward pass, whose layers are not to blame for what their input held."""
        if self.found is None or self.found["batch"] == self.collector.batches:
            self.collector.inbox.post(self._note_batch, peaks)

    def check_layer(self, name: str, module: nn.Module, args: tuple, output: Any) -> None:
        if self.found is not None:
            return
        source = args[0] if args else None
        peaks = self._peaks(module, output, source)
        # From a GPU the answer comes at the end of the batch, too late to look at the input.
        if not all(map(_known_finite, peaks)):
            before = self._peaks(module, source, None) if source is not output else []
            self.collector.inbox.post(partial(self._note_layer, name, len(before)), before + peaks)

    def _peaks(self, module: nn.Module, value: Any, source: Any) -> Peaks:
        def peak_of(x: Tensor) -> float | Tensor:
            masks, x = self.collector.masks.of(x, source), x.detach()
            if not masks or x.dim() < 2:
                return largest(x)
            if x.is_cpu and _known_finite(peak := largest(x)):  # spares the copy
                return peak
            return largest(blanked(x, 3 if x.dim() == 4 else channel_axis(module, x), masks))

        return [peak_of(x) for _, x in float_tensors(value)]

    def _note_batch(self, *peaks: float) -> None:
        if not all(map(math.isfinite, peaks)):
            self.found = {"layer": None, "tensor": "batch", "batch": self.collector.batches}

    def _note_layer(self, layer: str, inputs: int, *peaks: float) -> None:
        """The first `inputs` of the peaks are those of the layer's input."""
        spoilt = [not math.isfinite(peak) for peak in peaks]
        if self.found is None and any(spoilt[inputs:]):
            tensor = "input" if any(spoilt[:inputs]) else "output"
            self.found = {"layer": layer, "tensor": tensor, "batch": self.collector.batches}


def input_peaks(inputs: Any, masks: Masks) -> Peaks:
    found = padded_inputs(inputs, masks)
    return [largest(x.detach()) for _, x in float_tensors(found.filled(0) if found else inputs)]


def _known_finite(peak: float | Tensor) -> bool:
    return isinstance(peak, float) and math.isfinite(peak)
