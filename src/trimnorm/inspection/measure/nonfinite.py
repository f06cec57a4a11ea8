"""Find where the first inf or NaN of an inspection comes from."""

import math
from functools import partial

from torch import Tensor, nn

from trimnorm.inspection.measure.collector import Collector
from trimnorm.inspection.measure.layers import channel_axis, float_tensors
from trimnorm.inspection.measure.padding import zero_padding
from trimnorm.inspection.measure.passes import largest
from trimnorm.inspection.record import FirstNonFinite


class NonFiniteFinder:
    """Finds the first module, watched or not, whose output holds one outside the padding.

    Attributes:
        first: That module, or None so far. It is final once the collector's queue is flushed.
    """

    def __init__(self, collector: Collector) -> None:
        self._collector = collector
        self.first: FirstNonFinite | None = None

    def check_layer(self, name: str, module: nn.Module, args: tuple, output: object) -> None:
        """Look at a module's output, and if need be at its input. This is a forward hook."""
        if self.first is not None:
            return
        source = args[0] if args else None
        of_output = self._maxima(module, output, source)
        # From a GPU the answer comes later, when the input is gone, so that is read now as well.
        if not all(isinstance(peak, float) and math.isfinite(peak) for peak in of_output):
            of_input = self._maxima(module, source, None) if source is not output else []
            note = partial(self._note, name, self._collector.batches, len(of_input))
            self._collector.queue.put(note, of_input + of_output)

    def _maxima(self, module: nn.Module, value: object, source: object) -> list[float | Tensor]:
        """Return the largest |x| outside the padding, for each tensor in `value`."""
        maxima = []
        for _, x in float_tensors(value):
            masks, peak = self._collector.masks.masks_for(x, source), largest(x.detach())
            if masks and x.dim() > 1 and not (isinstance(peak, float) and math.isfinite(peak)):
                channel_dim = 3 if x.dim() == 4 else channel_axis(module, x)
                peak = largest(zero_padding(x.detach(), channel_dim, masks))
            maxima.append(peak)
        return maxima

    def _note(self, layer: str, batch: int, inputs: int, *maxima: float) -> None:
        """Take in a module's maxima on the host. The first `inputs` of them are of its input."""
        if self.first is None and not all(map(math.isfinite, maxima[inputs:])):
            tensor = "output" if all(map(math.isfinite, maxima[:inputs])) else "input"
            self.first = {"layer": layer, "tensor": tensor, "batch": batch}
