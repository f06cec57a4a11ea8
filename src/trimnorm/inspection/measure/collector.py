"""Collect the full statistics of the watched layers, batch by batch, in bounded memory."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import cast

import numpy as np
from torch import Tensor, nn

from trimnorm._torch import BatchNorm
from trimnorm.common.layer_patterns import Layers
from trimnorm.errors import UserError
from trimnorm.inspection.measure.causes import Causes
from trimnorm.inspection.measure.fit import checked_formats, summarise_fit
from trimnorm.inspection.measure.layers import channel_axis, is_linear, select_layers
from trimnorm.inspection.measure.padding import Masks, MaskTracker, match_mask
from trimnorm.inspection.measure.passes import BatchTails, BitCounts, measure_tensor
from trimnorm.inspection.measure.peak import FeatureMap, Peak
from trimnorm.inspection.measure.samples import Inputs, Sample, data_uri, thumbnails
from trimnorm.inspection.measure.suspects import Screener
from trimnorm.inspection.measure.tails import Tails
from trimnorm.inspection.measure.transfer import HostQueue
from trimnorm.inspection.record import FORMAT_VERSION, Label, Layer, RecordBase, TensorFigures
from trimnorm.layers.base import FilteredNorm

THRESHOLDS = (2.0, 3.0, 4.0, 6.0)  # compared for each layer's input, beside the user's own
MOST_THUMBNAILS = 512  # but those that the report shows are always kept
MOST_WIDTHS = 8  # numbers of channels that one reused layer is measured at
_DEFAULT_EPS = 1e-5
_LINEAR_EPS = 1e-12  # it has none, and a transformer's may get live inputs of 1e-3


@dataclass
class TensorStats:
    """The running statistics of one tensor of one layer."""

    tails: Tails
    causes: Causes | None  # only for a layer's input
    bits: BitCounts = field(default_factory=BitCounts)
    dead_bits: BitCounts = field(default_factory=BitCounts)  # the dead channels' part of `bits`
    peak: Peak = field(default_factory=Peak)


class Collector:
    """Accumulates the tensors of the chosen layers, and turns them into a record.

    For each batch, call `start_batch`, then `add` for each tensor, then `finish_batch`. The
    arguments are those of `inspect`.
    """

    def __init__(
        self, model: nn.Module, layers: Layers, threshold: float, formats: Iterable[str]
    ) -> None:
        if not hasattr(threshold, "__float__") or not 1 < threshold < math.inf:
            raise UserError(
                f"threshold must be a finite number greater than 1, got {threshold!r}; "
                "it counts deviations, and the default is 4"
            )
        self._model, self._threshold = model, float(threshold)
        self._formats = checked_formats(formats)
        self.layers = select_layers(model, layers)
        self.masks, self.screener = MaskTracker(model), Screener(model)
        self.queue = HostQueue()
        self.batches = self.inputs = 0  # finished so far
        self.batch_size: int | None = None
        self._first = 0  # the index of the current batch's first input
        # By layer, in the order of first use; then by role; then by number of channels.
        self._stats: dict[str, dict[str, dict[int, TensorStats]]] = {}
        self._every_stats: list[TensorStats] = []
        self._samples: dict[int, Sample] = {}  # by index: those that are some channel's top inputs
        self._with_padding: dict[str, None] = {}  # an ordered set of layers that no mask fitted

    def start_batch(self, first: int, size: int | None) -> None:
        """Begin a batch whose first input has the index `first`.

        Without a `size`, the first tensor that is added gives it.
        """
        self._first, self.batch_size = first, size

    def add(self, name: str, role: str, x: Tensor, masks: Masks, first: int | None = None) -> None:
        """Measure one tensor.

        Args:
            name: Of its layer.
            role: Such as "input", "output[0]" or "gradient".
            x: The tensor, which is not kept.
            masks: Those that apply to it.
            first: The index of its first input, if its batch is no longer the current one.
        """
        module = self.layers[name]
        x, layout, real = self._as_channels(name, x.detach(), masks)
        shape, channels = x.shape, x.shape[1]
        by_width = self._stats.setdefault(name, {}).setdefault(role, {})
        if channels not in by_width:
            if len(by_width) == MOST_WIDTHS:
                return
            if role.startswith("gradient"):
                eps = 0.0
            elif isinstance(module, FilteredNorm):
                eps = module._plain_eps()
            elif isinstance(own := getattr(module, "eps", None), int | float):
                eps = own
            else:
                eps = _LINEAR_EPS if is_linear(module) else _DEFAULT_EPS
            others = [each for each in THRESHOLDS if role == "input" and each != self._threshold]
            tails = Tails(channels, (self._threshold, *others), eps)
            causes = Causes(channels) if role == "input" and not by_width else None
            by_width[channels] = TensorStats(tails, causes)
            self._every_stats.append(by_width[channels])
        stats = by_width[channels]
        # Rows of another kind (regions, windows) cannot be traced back to inputs.
        start = (self._first if first is None else first) if len(x) == self.batch_size else None

        def accumulate(real: np.ndarray | None, peak: float, at: int, *fields: np.ndarray) -> None:
            batch, values = BatchTails(*fields), math.prod(shape)
            if real is not None:
                values = values // real.size * int(real.sum())
            on_host = FeatureMap(layout.height, layout.width, real, layout.tokens_down)
            stats.tails.add(batch, values)
            stats.peak.add(float(peak), int(at), shape, on_host, start)
            if stats.causes is not None and start is not None:
                stats.causes.add(batch, on_host)

        settings = stats.tails.thresholds, stats.tails.eps
        results = measure_tensor(x, *settings, stats.bits, stats.dead_bits, self.queue)
        self.queue.put(accumulate, [real, *results])

    def _as_channels(
        self, name: str, x: Tensor, masks: Masks
    ) -> tuple[Tensor, FeatureMap, Tensor | None]:
        """Reshape a layer's tensor to (N, C, S), with NaN at the padding, which every pass skips.

        Returns:
            That tensor, the layout of its last dimension, and the mask that fitted it, if any.
        """
        module = self.layers[name]
        if x.dim() < 2:
            one_input = is_linear(module) or isinstance(module, nn.LayerNorm | nn.RMSNorm)
            x = x.reshape((1, -1) if one_input else (-1, 1))
        channel_dim = channel_axis(module, x)
        if padded := match_mask(x, channel_dim, masks):
            x, channel_dim = padded.filled(math.nan), padded.channel_dim
        x = x.movedim(channel_dim, 1)
        if self.batch_size is None:
            self.batch_size = len(x)
        if not padded and x.dim() == 3 and len(x) != self.batch_size == x.shape[2]:
            x = x.transpose(0, 2)  # it came sequence first
        if not padded and (x.dim(), len(x)) != (2, self.batch_size):  # pooled rows have no padding
            for mask in masks.values():
                self.queue.put(partial(self._note_unmatched_mask, name), [mask.real])
        height, width = x.shape[2:] if x.dim() == 4 else (0, math.prod(x.shape[2:]))
        tokens_down = bool(padded and height and padded.token_dim == 1)
        layout = FeatureMap(height, width, tokens_down=tokens_down)
        return x.reshape(*x.shape[:2], -1), layout, padded.real if padded else None

    def _note_unmatched_mask(self, name: str, real: np.ndarray) -> None:
        if not real.all():
            self._with_padding[name] = None

    def finish_batch(
        self, inputs: Inputs | None, labels: Sequence[Label] | None, ids: Sequence[object] | None
    ) -> None:
        """Wait for the batch's results, name its top inputs, and draw their thumbnails."""
        self.queue.flush()
        first, size = self._first, self.batch_size or 0
        if ids is not None and len(ids) != size:
            raise UserError(
                f"ids has {first + len(ids)} entries, but there are at least {first + size} "
                "inputs; give one id per input, in the order of the batches"
            )
        batch = [
            Sample(first + row, str(ids[row]) if ids else None, labels[row] if labels else None)
            for row in range(size)
        ]
        for stats in self._every_stats:
            if stats.causes:
                stats.causes.finish_batch(batch)
            if stats.peak.index is not None and stats.peak.index - first in range(size):
                stats.peak.id = batch[stats.peak.index - first].id
        self.batches += 1
        self.inputs += size

        known = self._samples | {sample.index: sample for sample in batch}
        self._samples = {index: known[index] for index in self._top_inputs(only_reported=False)}
        if inputs is None or len(inputs) != size:
            return
        wanted = [s for s in self._samples.values() if s.index >= first or s.thumbnail is not None]
        if len(wanted) > MOST_THUMBNAILS:
            reported = set(self._top_inputs(only_reported=True))
            wanted.sort(key=lambda sample: (sample.index not in reported, -sample.max_z))
            room = max(MOST_THUMBNAILS, len(reported))
            for sample in wanted[room:]:
                sample.thumbnail = None
            del wanted[room:]
        rows = [sample.index - first for sample in wanted if sample.index >= first]
        for row, thumbnail in zip(rows, thumbnails(inputs, rows), strict=True):
            batch[row].thumbnail = thumbnail

    def _top_inputs(self, *, only_reported: bool) -> list[int]:
        """List the indices of all layers' top inputs, in ascending order."""
        causes = [stats.causes for stats in self._every_stats if stats.causes]
        indices = [each.input_indices(only_reported=only_reported) for each in causes]
        return np.unique(np.concatenate(indices)).tolist() if indices else []

    def record(self) -> RecordBase:
        """Summarise all batches so far. The verdicts and findings are left to fill in."""
        self.queue.flush()
        suspects, screening = self.screener.result()
        modules = list(self._model.modules())
        batch_norms = sum(isinstance(module, BatchNorm) for module in modules)
        pictures = {i: self._samples[i].thumbnail for i in self._top_inputs(only_reported=True)}
        drawn = self.screener.thumbnails
        pictures |= {s["index"]: drawn[s["index"]][1] for s in suspects if s["index"] in drawn}
        return {
            "format_version": FORMAT_VERSION,
            "findings": [],
            "model": type(self._model).__name__,
            "batch_norms": batch_norms,
            "filterable": bool(batch_norms) or any(map(_filters, modules)),
            "threshold": self._threshold,
            "batches": self.batches,
            "inputs": self.inputs,
            "suspects": suspects,
            "screening": screening,
            "guard": None,
            "first_nonfinite": None,
            "plain_batches": False,
            "layers": [self._layer_record(name) for name in self._stats],
            "layers_not_run": [name for name in self.layers if name not in self._stats],
            "layers_with_padding": list(self._with_padding),
            "thumbnails": {str(i): data_uri(x) for i, x in pictures.items() if x is not None},
        }

    def _layer_record(self, name: str) -> Layer:
        """Summarise one layer: its input's figures at the top level, the rest under "tensors"."""
        module = self.layers[name]
        tensors: dict[str, TensorFigures] = {}
        of_input: dict[str, object] = {"max_z": None, "tail_fraction": None}
        of_input |= {"kurtosis": [], "top_inputs": []}
        for role, by_width in self._stats[name].items():
            for order, (channels, stats) in enumerate(by_width.items()):
                tails, live = stats.tails.summary(), stats.bits.sizes()
                # If every channel is flat, the whole tensor is small, and a format may lose it.
                if 0 < len(tails["dead"]) < channels:
                    live = live - stats.dead_bits.sizes()
                figures: TensorFigures = {
                    **tails,
                    **summarise_fit(stats.bits, live, abs(stats.peak.value), self._formats),
                    "peak": stats.peak.summary(live),
                }
                if stats.causes:
                    of_input = {**figures, **stats.causes.summary(self._samples, tails)}
                else:
                    tensors[f"{role} ({channels} channels)" if order else role] = figures
        layer = {
            "name": name,
            "type": type(module).__name__,
            "batch_norm": isinstance(module, BatchNorm),
            "filtering": _filters(module),
            "variance_floor": module.variance_floor if _filters(module) else None,
            "verdict": "unknown",
            **of_input,
            "tensors": tensors,
        }
        return cast(Layer, layer)


def _filters(module: nn.Module) -> bool:
    return isinstance(module, FilteredNorm) and module.threshold is not None
