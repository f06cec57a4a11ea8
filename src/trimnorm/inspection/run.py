"""`inspect`: run a model over batches, and leave no trace."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.backends import mha

from trimnorm.common import hooks
from trimnorm.common.layer_patterns import Layers
from trimnorm.errors import UserError
from trimnorm.formats.catalog import USUAL_FORMATS
from trimnorm.inspection.findings import judge
from trimnorm.inspection.measure.collector import Collector
from trimnorm.inspection.measure.guards import guard_of
from trimnorm.inspection.measure.hooks import watch_layer
from trimnorm.inspection.measure.masks import padded_inputs
from trimnorm.inspection.measure.origin import NonFiniteOrigin, input_peaks
from trimnorm.inspection.measure.portraits import Portraits
from trimnorm.inspection.measure.samples import file_names, inputs_of, labels_of, listed_ids
from trimnorm.inspection.measure.screen import Screen, Sketch, sketch
from trimnorm.inspection.result import Inspection
from trimnorm.layers import SampleGuard
from trimnorm.surgery.batches import Forward, check_batches, run_batches, state_kept


def inspect(
    model: nn.Module,
    batches: Iterable[Any],
    threshold: float = 4.0,
    *,
    layers: Layers = None,
    forward: Forward | None = None,
    train: bool = False,
    ids: Sequence[Any] | None = None,
    formats: Iterable[str] = USUAL_FORMATS,
) -> Inspection:
    """Find the suspect inputs, the model's outliers, and the number formats that fit it.

    Args:
        batches: tensors, dicts of the model's arguments, or tuples of (inputs, labels, ids) of
            which only the first is needed. Padding that an `attention_mask` marks is left out.
        threshold: a value further than this many deviations from its channel's mean is an outlier.
        layers: patterns for the layers' names or types, or a function of (name, module).
            By default all norm layers, and in a model without batch norms the linear ones too.
        forward: called as `forward(model, batch)`, for batches of any other kind.
        train: run in train mode. The running statistics still stay as they are.
        ids: a name for each input, in the order seen.
        formats: the number formats to try.
    """
    collector = Collector(model, layers, threshold, formats)
    origin, tracker = NonFiniteOrigin(collector), collector.masks
    screen, portraits = Screen(), Portraits()
    shapes: set[torch.Size | None] = set()  # None for inputs that are no plain tensor
    guarded = any(isinstance(module, SampleGuard) for module in model.modules())
    check_batches(batches)
    names = file_names(batches) if ids is None else listed_ids(ids)

    def collected() -> Iterator[Any]:
        for batch in batches:
            parts = list(batch) if isinstance(batch, tuple | list) else [batch]
            inputs = inputs_of([batch] if forward else parts[:1])
            first = collector.inputs
            collector.start_batch(first, None if inputs is None else len(inputs))
            tracker.start_batch(parts[0] if parts else None)
            masks = tracker.of_inputs
            # Before the model can overwrite them.
            rows, peaks = sketch(inputs, masks), input_peaks(inputs, masks)
            if rows is not None:
                assert inputs is not None
                portraits.add(inputs, first, Sketch.of(rows).span.cpu().numpy())
                if len(shapes) < 2:
                    shapes.add(inputs[0].shape if torch.is_tensor(parts[0]) else None)
            yield batch
            if padded_inputs(inputs, tracker.of_inputs) and not masks:  # `forward` gave a mask
                masks = tracker.of_inputs
                rows, peaks = sketch(inputs, masks), input_peaks(inputs, masks)
            if not guarded:
                origin.check_batch(peaks)
            size = collector.batch_size
            labels, own_ids = (labels_of(part, size) for part in [*parts, None, None][1:3])
            if isinstance(batch, Mapping):
                labels = labels_of(batch.get("labels"), size)
            batch_ids = own_ids if names is None else names[first : first + size]
            collector.finish_batch(inputs, labels, batch_ids)
            if rows is not None:
                screen.add(rows, first, batch_ids, bool(padded_inputs(inputs, masks)))

    def see(name: str, role: str, x: Tensor, source: Any) -> None:
        collector.add(name, role, x, tracker.of(x, source))

    with ExitStack() as stack:
        stack.enter_context(state_kept(model))
        # A transformer's fast path packs a padded batch, whose rows are then no longer inputs.
        stack.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
        mha.set_fastpath_enabled(False)
        tracker.follow(stack)
        for name, module in collector.layers.items():
            watch_layer(stack, name, module, see)
        for name, module in model.named_modules():
            if not isinstance(module, torch.jit.ScriptModule):
                hooks.after(stack, module, partial(origin.check_layer, name, module))
        run_batches(model, collected(), forward, train=train)
        guard = guard_of(model, counted=True)

    record = collector.record("train" if train else "eval")
    if not record["layers"]:
        raise UserError(
            f"none of the {len(collector.layers)} chosen layers was called with a floating-point "
            "tensor; choose layers that the forward pass calls as modules"
        )
    record["suspects"], record["screening"] = screen.result()
    record["thumbnails"] |= portraits.of(record["suspects"])
    record["guard"] = guard
    used_up = isinstance(batches, Iterator)
    record["plain_batches"] = forward is None and len(shapes) == 1 and None not in shapes
    record["plain_batches"] &= not used_up
    return Inspection(judge({**record, "first_nonfinite": origin.found}))
