"""Full statistics of the watched layers: tensors go in, one plain record comes out."""

import math
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor, nn

from trimnorm._torch import BatchNorm
from trimnorm.common.layer_patterns import Layers
from trimnorm.errors import UserError
from trimnorm.inspection.measure.causes import Causes
from trimnorm.inspection.measure.fit import checked_formats, summarise_fit
from trimnorm.inspection.measure.masks import Masks, MaskTracker, padded
from trimnorm.inspection.measure.passes import BatchTails, BitCounts, Inbox, measure_tensor
from trimnorm.inspection.measure.peak import Grid, Peak
from trimnorm.inspection.measure.samples import Inputs, Sample, data_uri, make_samples, thumbnails
from trimnorm.inspection.measure.selection import channel_axis, is_linear, select_layers
from trimnorm.inspection.measure.tails import Tails
from trimnorm.inspection.record import Label, Layer, Mode, Record
from trimnorm.layers.base import FilteredNorm

THRESHOLDS = (2.0, 3.0, 4.0, 6.0)  # compared for each layer's input, beside the user's own
MOST_THUMBNAILS = 512  # but those that the report shows are always kept
MOST_WIDTHS = 8  # of one reused layer
_DEFAULT_EPS = 1e-5
_LINEAR_EPS = 1e-12  # it has none, and a transformer's may get live inputs of 1e-3


@dataclass
class Probe:
    """All that is known about one tensor of one layer."""

    tails: Tails
    causes: Causes | None
    bits: BitCounts = field(default_factory=BitCounts)
    peak: Peak = field(default_factory=Peak)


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
        self.filterable = bool(self.batch_norms) or any(map(_filters, model.modules()))
        self.masks = MaskTracker(model)
        self._norms_first = layers is None
        self._with_padding: dict[str, None] = {}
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

    def add(self, name: str, role: str, x: Tensor, masks: Masks, first: int | None = None) -> None:
        """`first` is for a gradient that comes after a later batch has started."""
        x, grid, real = self._laid_out(name, x.detach(), masks)
        probe = self._probe(name, role, x.shape[1])
        if probe is None:
            return
        # Rows of another kind (regions, windows) cannot be traced back to inputs.
        shape, traced = x.shape, len(x) == self._size
        start = (self._first if first is None else first) if traced else None
        tails: list[BatchTails] = []

        def take(value: float, at: int, real: np.ndarray | None) -> None:
            values, own = math.prod(shape), Grid(grid.height, grid.width, real, grid.tokens_down)
            if real is not None:
                values = values // real.size * int(real.sum())
            probe.tails.add(tails[0], values)
            probe.peak.add(float(value), int(at), shape, own, start)
            if probe.causes is not None and traced:
                probe.causes.add(tails[0], own)

        settings = probe.tails.thresholds, probe.tails.eps
        peak = measure_tensor(x, *settings, probe.bits, tails.append, self.inbox)
        self.inbox.post(take, [*peak, real])

    def _laid_out(self, name: str, x: Tensor, masks: Masks) -> tuple[Tensor, Grid, Tensor | None]:
        """As (N, C, S). Padding becomes NaN, which every pass leaves out."""
        module = self.layers[name]
        if x.dim() < 2:
            one_input = is_linear(module) or isinstance(module, nn.LayerNorm | nn.RMSNorm)
            x = x.reshape((1, -1) if one_input else (-1, 1))
        channels = channel_axis(module, x)
        if found := padded(x, channels, masks):
            x, channels = found.filled(math.nan), found.channels
        x = x.movedim(channels, 1)
        if self._size is None:
            self._size = len(x)
        if not found and x.dim() == 3 and len(x) != self._size == x.shape[2]:  # sequence first
            x = x.transpose(0, 2)
        if not found and (x.dim(), len(x)) != (2, self._size):  # pooled rows have no padding
            for mask in masks.values():
                self.inbox.post(partial(self._note_padding, name), [mask.real])
        height, width = x.shape[2:] if x.dim() == 4 else (0, math.prod(x.shape[2:]))
        grid = Grid(height, width, tokens_down=bool(found and height and found.tokens == 1))
        return x.reshape(*x.shape[:2], -1), grid, found.real if found else None

    def _note_padding(self, name: str, real: np.ndarray) -> None:
        if not real.all():
            self._with_padding[name] = None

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
        if ids is not None:
            for probe in self._every_probe():
                probe.peak.name(self._first, ids)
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

    def _every_probe(self) -> list[Probe]:
        by_role = (widths for roles in self._probes.values() for widths in roles.values())
        return [probe for widths in by_role for probe in widths.values()]

    def _causes(self) -> list[Causes]:
        return [probe.causes for probe in self._every_probe() if probe.causes]

    def record(self, mode: Mode) -> Record:
        self.inbox.deliver()
        shown = {sample for causes in self._causes() for sample in causes.shown()}
        # The first release watched only the norms, and programs may count on their places.
        names = sorted(self._probes, key=lambda x: self._norms_first and is_linear(self.layers[x]))
        return {
            "model": self.model_name,
            "batch_norms": self.batch_norms,
            "filterable": self.filterable,
            "threshold": self.threshold,
            "batches": self.batches,
            "inputs": self.inputs,
            "layers": [self._layer(name) for name in names],
            "layers_not_run": [name for name in self.layers if name not in self._probes],
            "layers_with_padding": list(self._with_padding),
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
                    **summarise_fit(probe.bits, abs(probe.peak.value), self.formats),
                    "peak": probe.peak.summary(probe.bits),
                    **(probe.causes.summary() if probe.causes else {}),
                }
        no_input: Any = {"max_z": None, "tail_fraction": None, "kurtosis": [], "top_inputs": []}
        return {
            "name": name,
            "type": type(module).__name__,
            "batch_norm": isinstance(module, BatchNorm),
            "filtering": _filters(module),
            **tensors.pop("input", no_input),
            "tensors": tensors,
        }


def _filters(module: nn.Module) -> bool:
    return isinstance(module, FilteredNorm) and module.threshold is not None


def _eps(module: nn.Module) -> float:
    if isinstance(module, FilteredNorm):
        return module._plain_eps()
    eps = getattr(module, "eps", _LINEAR_EPS if is_linear(module) else None)
    return float(eps) if isinstance(eps, int | float) else _DEFAULT_EPS
