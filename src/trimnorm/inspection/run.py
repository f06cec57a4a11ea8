"""`inspect`: run a model over batches and measure it, without changing it."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor, nn
from torch.backends import mha

from trimnorm.common import hooks
from trimnorm.common.batches import (
    Forward,
    call_model,
    check_batches,
    evaluating,
    split_batch,
    state_kept,
)
from trimnorm.common.layer_patterns import Layers
from trimnorm.errors import UserError
from trimnorm.formats.catalog import USUAL_FORMATS
from trimnorm.inspection.findings import judge
from trimnorm.inspection.measure.collector import Collector
from trimnorm.inspection.measure.layers import hook_layers
from trimnorm.inspection.measure.nonfinite import NonFiniteFinder
from trimnorm.inspection.measure.samples import as_labels, as_list, file_names, find_inputs
from trimnorm.inspection.measure.suspects import Channels, describe_guard, find_guard
from trimnorm.inspection.record import InspectRecord
from trimnorm.inspection.result import Inspection


def inspect(
    model: nn.Module,
    batches: Iterable[object],
    threshold: float = 4.0,
    *,
    layers: Layers = None,
    forward: Forward | None = None,
    train: bool = False,
    ids: Sequence[object] | None = None,
    formats: Iterable[str] = USUAL_FORMATS,
) -> Inspection:
    """Find the suspect inputs, the model's outliers, and the number formats that fit it.

    Afterwards the model's buffers and modes and the random state are as they were, also after an
    exception. No activation is kept, so memory levels off however many batches there are.

    Args:
        model: Any module that takes hooks: not a scripted or an exported one.
        batches: Tensors, dicts of the model's arguments, or tuples of (inputs, labels, ids) of
            which only the first is needed. They are read once. Padding that a 2-D
            `attention_mask` or `src_key_padding_mask` marks is left out of every figure; a
            decoder's is marked by `decoder_attention_mask`, `tgt_key_padding_mask`, or the
            trailing −100s of `labels`.
        threshold: A value further than this many deviations from its channel's mean is an outlier.
        layers: Patterns for the layers' names or types, such as "layer4.*" or "Conv2d", or a
            function of (name, module). By default all norm layers, and in a model without batch
            norms the linear ones too.
        forward: Called as `forward(model, batch)`, for batches of any other kind. Suspects are
            still sought in the batch as it comes.
        train: Run in train mode and not in eval mode.
        ids: A name for each input, in the order seen. A `DataLoader` that reads an `ImageFolder`
            in order gives file names by itself.
        formats: The number formats to try: "int8", "int4", "float16", "bfloat16", and signed ones
            of up to 8 exponent and 5 mantissa bits. By default seven, from float16 to float4.

    Returns:
        An `Inspection`, to print, save or show in a notebook.

    Examples:
        >>> model = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16))
        >>> x = torch.randn(256, 8)
        >>> x[41, 2] = -9999
        >>> (suspect,) = trimnorm.inspect(model, x.split(64)).to_dict()["suspects"]
        >>> suspect["index"], suspect["channel"], suspect["value"]
        (41, 2, -9999.0)
    """
    collector = Collector(model, layers, threshold, formats)
    masks, nonfinite, screener = collector.masks, NonFiniteFinder(collector), collector.screener
    check_batches(batches)
    all_ids = file_names(batches) if ids is None else as_list(ids)
    guard = find_guard(model)
    shapes: set[torch.Size | None] = set()  # of one input; None where a batch is no plain tensor

    def observe(name: str, role: str, x: Tensor, source: object) -> None:
        collector.add(name, role, x, masks.masks_for(x, source))

    with ExitStack() as stack:
        stack.enter_context(state_kept(model))
        stack.enter_context(evaluating(model, train=train))
        # A transformer's fast path packs a padded batch, whose rows are then no longer inputs.
        stack.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
        mha.set_fastpath_enabled(False)
        masks.hook(stack)
        hook_layers(stack, collector.layers, observe)
        for name, module in model.named_modules():
            if not isinstance(module, torch.jit.ScriptModule):
                hooks.after(stack, module, partial(nonfinite.check_layer, name, module))

        for batch in batches:
            parts, first, number = split_batch(batch), collector.inputs, collector.batches
            inputs = find_inputs([batch if forward else parts.inputs])
            collector.start_batch(first, None if inputs is None else len(inputs))
            masks.start_batch(parts.inputs)
            given_masks = masks.input_masks
            summary = screener.summarise(inputs, given_masks)  # before the model can overwrite them
            call_model(model, batch, forward)
            if masks.input_masks and not given_masks:  # `forward` made a mask
                summary = screener.summarise(inputs, masks.input_masks)

            size = collector.batch_size or 0
            batch_ids = (
                as_labels(parts.ids, size) if all_ids is None else all_ids[first : first + size]
            )
            collector.finish_batch(inputs, as_labels(parts.targets, size), batch_ids)
            if summary is not None and inputs is not None:
                on_host = summary.cpu().numpy()
                screener.add(on_host, first, batch_ids)
                screener.draw_candidates(on_host, first, inputs)
                # A layer is not to blame for what the batch held.
                unexplained = nonfinite.first is None or nonfinite.first["batch"] == number
                if unexplained and guard is None and Channels.of(summary).nonfinite().any():
                    nonfinite.first = {"layer": None, "tensor": "batch", "batch": number}
                if len(shapes) < 2:
                    shapes.add(inputs[0].shape if torch.is_tensor(parts.inputs) else None)
        # `state_kept` began the guard's counts afresh.
        guard_figures = None if guard is None else describe_guard(guard, guard.counts)

    if not collector.batches:
        raise UserError("batches is empty; pass at least one batch (a generator runs only once)")
    record: InspectRecord = {**collector.record(), "mode": "train" if train else "eval"}
    if not record["layers"]:
        raise UserError(
            f"none of the {len(collector.layers)} chosen layers was called with a floating-point "
            "tensor; choose layers that the forward pass calls as modules"
        )
    record["guard"], record["first_nonfinite"] = guard_figures, nonfinite.first
    rereadable = forward is None and not isinstance(batches, Iterator)
    record["plain_batches"] = rereadable and len(shapes) == 1 and None not in shapes
    judge(record)
    return Inspection(record)
