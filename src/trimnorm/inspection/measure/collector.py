"""Full statistics of the watched layers: tensors go in, one plain record comes out."""

import math
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from trimnorm._torch import BatchNorm
from trimnorm.common.layer_patterns import Layers
from trimnorm.errors import UserError
from trimnorm.inspection.measure.causes import Causes
from trimnorm.inspection.measure.fit import checked_formats, summarise_fit
from trimnorm.inspection.measure.passes import BatchTails, BitCounts, Inbox, measure_tensor
from trimnorm.inspection.measure.samples import Inputs, Sample, data_uri, make_samples, thumbnails
from trimnorm.inspection.measure.selection import channel_axis, select_layers
from trimnorm.inspection.measure.tails import Tails
from trimnorm.inspection.record import Label, Layer, Mode, Record
from trimnorm.layers.base import FilteredNorm

THRESHOLDS = (2.0, 3.0, 4.0, 6.0)  # compared for each layer's input, beside the user's own
MOST_THUMBNAILS = 512  # but those that the report shows are always kept
MOST_WIDTHS = 8  # of one reused layer
_DEFAULT_EPS = 1e-5


@dataclass
class Probe:
    """All that is known about one tensor of one layer."""

    tails: Tails
    causes: Causes | None
    bits: BitCounts = field(default_factory=BitCounts)


class Collector:
    def __init__(
        self, model: nn.Module, layers: Layers, threshold: float, formats: Iterable[str]
    ) -> None:
        if not hasattr(threshold, "__float__") or not 1 < threshold < math.inf:
            raise UserError(
                f"threshold must be a finite number greater than 1, got {threshold!r}; "
                "it counts deviations, and the default is 4"
            )
        self.threshold = float(threshold)
        self.formats = checked_formats(formats)
        self.layers = select_layers(model, layers)
        self.model_name = type(model).__name__
        self.batch_norms = sum(isinstance(module, BatchNorm) for module in model.modules())
        self.batches = self.inputs = 0
        self.inbox = Inbox()
        # By layer, in the order of first use; then by role; then by number of channels.
        self._probes: dict[str, dict[str, dict[int, Probe]]] = {}
        self._pictured: weakref.WeakSet[Sample] = weakref.WeakSet()
        self._first = 0
        self._size: int | None = None

    def start_batch(self, first: int, size: int | None) -> None:
        """`first` numbers the first input. Without a size, the first layer's input gives it."""
        self._first, self._size = first, size

    @property
    def batch_size(self) -> int:
        return self._size or 0

    def add(self, name: str, role: str, x: Tensor) -> None:
        x = x.detach()
        module = self.layers[name]
        if x.dim() < 2:
            one_input = isinstance(module, nn.Linear | nn.LayerNorm | nn.RMSNorm)
            x = x.reshape((1, -1) if one_input else (-1, 1))
        x = x.movedim(channel_axis(module, x), 1)
        if self._size is None:
            self._size = len(x)
        if x.dim() == 3 and len(x) != self._size == x.shape[2]:  # sequence first
            x = x.transpose(0, 2)
        probe = self._probe(name, role, x.shape[1])
        if probe is None:
            return
        # Rows of another kind (regions, windows) cannot be traced back to inputs.
        causes = probe.causes if len(x) == self._size else None
        grid = (x.shape[2], x.shape[3]) if x.dim() == 4 else (0, math.prod(x.shape[2:]))
        tails, values = probe.tails, x.numel()

        def take(batch: BatchTails) -> None:
            tails.add(batch, values)
            if causes is not None:
                causes.add(batch, grid)

        x = x.reshape(*x.shape[:2], -1)
        measure_tensor(x, tails.thresholds, tails.eps, probe.bits, take, self.inbox)

    def _probe(self, name: str, role: str, channels: int) -> Probe | None:
        widths = self._probes.setdefault(name, {}).setdefault(role, {})
        if channels not in widths and len(widths) < MOST_WIDTHS:
            others = [each for each in THRESHOLDS if role == "input" and each != self.threshold]
            eps = 0.0 if role.startswith("gradient") else _eps(self.layers[name])
            causes = Causes(channels) if role == "input" and not widths else None
            widths[channels] = Probe(Tails(channels, (self.threshold, *others), eps), causes)
        return widths.get(channels)

    def finish_batch(
        self,
        inputs: Inputs | None,
        labels: Sequence[Label] | None,
        ids: Sequence[Any] | None,
    ) -> None:
        self.inbox.deliver()
        samples = make_samples(self._first, self.batch_size, labels, ids)
        for causes in self._causes():
            causes.finish_batch(samples)
        self.batches += 1
        self.inputs += len(samples)
        if inputs is None or len(inputs) != len(samples):
            return

        # Draw only the inputs that some channel has kept hold of.
        kept = weakref.WeakSet(samples)
        del samples
        candidates = {*self._pictured, *kept}
        if len(candidates) > MOST_THUMBNAILS:
            shown = {sample for causes in self._causes() for sample in causes.shown()}
            spare = sorted(candidates - shown, key=lambda sample: (-sample.peak, sample.index))
            for sample in spare[max(0, MOST_THUMBNAILS - len(shown)) :]:
                sample.thumbnail = None
                self._pictured.discard(sample)
                kept.discard(sample)
        drawn = list(kept)
        pictures = thumbnails(inputs, [sample.index - self._first for sample in drawn])
        for sample, picture in zip(drawn, pictures, strict=True):
            if picture is not None:
                sample.thumbnail = picture
                self._pictured.add(sample)

    def _causes(self) -> list[Causes]:
        inputs = (roles.get("input", {}).values() for roles in self._probes.values())
        return [probe.causes for probes in inputs for probe in probes if probe.causes]

    def record(self, mode: Mode) -> Record:
        self.inbox.deliver()
        shown = {sample for causes in self._causes() for sample in causes.shown()}
        return {
            "model": self.model_name,
            "batch_norms": self.batch_norms,
            "threshold": self.threshold,
            "batches": self.batches,
            "inputs": self.inputs,
            "layers": [self._layer(name) for name in self._probes],
            "layers_not_run": [name for name in self.layers if name not in self._probes],
            "thumbnails": {
                str(sample.index): data_uri(sample.thumbnail)
                for sample in sorted(shown, key=lambda sample: sample.index)
                if sample.thumbnail is not None
            },
            "mode": mode,
        }

    def _layer(self, name: str) -> Layer:
        """The input's figures stand at the top level, and other tensors' under `tensors`."""
        module = self.layers[name]
        tensors: dict[str, Any] = {}
        for role, widths in self._probes[name].items():
            for order, (channels, probe) in enumerate(widths.items()):
                tensors[f"{role} ({channels} channels)" if order else role] = {
                    **probe.tails.summary(),
                    **summarise_fit(probe.bits, self.formats),
                    **(probe.causes.summary() if probe.causes else {}),
                }
        no_input: Any = {"max_z": None, "tail_fraction": None, "kurtosis": [], "top_inputs": []}
        return {
            "name": name,
            "type": type(module).__name__,
            "batch_norm": isinstance(module, BatchNorm),
            "filtering": isinstance(module, FilteredNorm) and module.threshold is not None,
            **tensors.pop("input", no_input),
            "tensors": tensors,
        }


def _eps(module: nn.Module) -> float:
    if isinstance(module, FilteredNorm):
        return module._plain_eps()
    eps = getattr(module, "eps", None)
    return float(eps) if isinstance(eps, int | float) else _DEFAULT_EPS
