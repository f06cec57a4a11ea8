"""`watch`: follow a live training loop, gradients too."""

from collections import deque
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from numbers import Real
from typing import Any, Self

import torch
from torch import Tensor, nn

from trimnorm._torch import tree_map_only
from trimnorm.common import hooks
from trimnorm.common.layer_patterns import Layers
from trimnorm.errors import UserError
from trimnorm.formats.catalog import USUAL_FORMATS
from trimnorm.inspection.findings import judge
from trimnorm.inspection.measure.collector import Collector
from trimnorm.inspection.measure.guards import guard_of
from trimnorm.inspection.measure.hooks import on_gradient, watch_layer
from trimnorm.inspection.measure.masks import Masks, blanked, padded_inputs
from trimnorm.inspection.measure.passes import extremes
from trimnorm.inspection.measure.readout import Readout
from trimnorm.inspection.measure.samples import labels_of, listed_ids
from trimnorm.inspection.measure.screen import Screen, sketch
from trimnorm.inspection.measure.selection import channel_axis, float_tensors
from trimnorm.inspection.measure.spikes import History, Spike, Step
from trimnorm.inspection.record import LOSS
from trimnorm.inspection.result import Inspection

# Steps; each holds a copy of its batch.
_MOST_IN_FLIGHT = 16  # to the host
_MOST_OPEN = 16  # forward passes that may share one backward pass


def watch(
    model: nn.Module,
    *,
    every: int = 50,
    threshold: float = 4.0,
    layers: Layers = None,
    scaler: torch.amp.GradScaler | None = None,
    spike_factor: float = 5.0,
    history: int = 1000,
    formats: Iterable[str] = USUAL_FORMATS,
) -> "Watcher":
    """Watch training, as a context manager. A step is a call of `model` in train mode.

        with trimnorm.watch(model) as watcher:
            train(model)
        watcher.result().save("training.html")

    Args:
        every: steps between full statistics. Maxima and non-finite counts are taken at each.
        scaler: the loop's `GradScaler`. Gradients are unscaled, and its overflows are no spikes.
        spike_factor: a maximum this many times the usual one is a spike.
        history: how many steps' maxima to keep.

    `threshold`, `layers` and `formats` are those of `inspect`.
    """
    for name, value in (("every", every), ("history", history)):
        if not isinstance(value, int) or value < 1:
            raise UserError(f"{name} counts steps and must be at least 1, got {value!r}")
    if not isinstance(spike_factor, int | float) or not spike_factor > 1:
        raise UserError(f"spike_factor must be greater than 1, got {spike_factor!r}; try 5")
    collector = Collector(model, layers, threshold, formats)
    return Watcher(model, collector, History(history, spike_factor), every, scaler)


class Watcher:
    """Made by `watch`."""

    def __init__(
        self,
        model: nn.Module,
        collector: Collector,
        history: History,
        every: int,
        scaler: torch.amp.GradScaler | None,
    ) -> None:
        self._model, self._collector, self._history = model, collector, history
        self._every, self._scaler = every, scaler
        self._hooks: ExitStack | None = None
        self._steps = self._inputs = 0
        self._step: Step | None = None  # the latest
        self._open: deque[Step] = deque()  # that one, and earlier ones whose gradients may yet come
        self._in_backward: Step | None = None
        self._screen = Screen()
        self._spikes: list[Spike] = []
        self._spikes_as_of: tuple[int, ...] = ()
        self._training = self._in_forward = False
        self._next_labels: tuple[Any, Any] = None, None
        self._in_flight: deque[Readout] = deque()

    def __enter__(self) -> Self:
        if self._hooks is not None:
            raise UserError("this watcher is already watching; leave its `with` block first")
        with ExitStack() as stack:
            hooks.before(stack, self._model, self._start_forward)
            self._collector.masks.follow(stack)
            for name, module in self._collector.layers.items():
                watch_layer(stack, name, module, self._see)
            hooks.after(stack, self._model, self._end_forward)
            self._hooks = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        assert self._hooks is not None
        self._hooks.close()
        self._hooks = None
        self._finish_step(wait_for_gradients=False)

    def label(self, labels: Any = None, ids: Sequence[Any] | Tensor | None = None) -> None:
        """Give the classes and names of the next batch's inputs; the model sees neither."""
        self._next_labels = labels, ids

    def loss(self, loss: Tensor | float) -> None:
        """Give this step's loss, unscaled, so that a jump or a NaN in it is a spike too."""
        if not isinstance(loss, Tensor | Real):
            raise UserError(f"loss() takes a tensor or a number, got {type(loss).__name__}")
        if (step := self._step) is None or not self._training:  # as in validation
            return
        peak, nonfinite = extremes(torch.as_tensor(loss).detach().float().reshape(-1))
        # It comes ahead of the gradients that it causes, also if it is given after them.
        at = sum(not role.startswith("gradient") for _, role in step.keys)
        step.keys.insert(at, ("", LOSS))
        step.peaks.insert(at, peak)
        step.nonfinite.insert(at, nonfinite)

    @property
    def spikes(self) -> list[Spike]:
        """The first spike and the largest later ones, among the steps that have ended."""
        self._collect(wait=True)
        # A loop may ask at every step, so the inputs are judged again only when it could matter.
        state = self._history.spike_count, self._inputs.bit_length(), self._hooks is None
        if self._history.spike_count and state != self._spikes_as_of:
            self._spikes, self._spikes_as_of = self._history.spikes(self._screen.result()[0]), state
        return list(self._spikes)

    def result(self) -> Inspection:
        """What has been seen so far. Inside the loop, call it after the backward pass."""
        self._finish_step(wait_for_gradients=False)
        self._collect(wait=True)
        record = self._collector.record("training")
        if not record["layers"]:
            raise UserError(
                "the watcher saw no training step; watch the module that the loop calls as "
                "model(x), in train mode with gradients on, and before any compiled call"
            )
        record["steps"], record["every"] = self._steps, self._every
        record["suspects"], record["screening"] = self._screen.result()
        record["guard"], record["plain_batches"] = guard_of(self._model, counted=False), False
        return Inspection(judge({**record, **self._history.record(record["suspects"])}))

    def _start_forward(self, args: tuple, kwargs: dict) -> None:
        self._collector.masks.start_batch(kwargs)
        self._training = self._in_forward = self._model.training and torch.is_grad_enabled()
        if not self._training:
            return
        self._finish_step(wait_for_gradients=True)
        (labels, ids), self._next_labels = self._next_labels, (None, None)
        # Copies, since loaders reuse their buffers and a spike is known only later.
        args, kwargs = tree_map_only(Tensor, lambda x: x.detach().clone(), (args, kwargs))
        if ids is not None:
            ids = ids.detach().clone() if isinstance(ids, Tensor) else listed_ids(ids)
        step = Step(self._steps, self._inputs, args, kwargs, labels=labels, ids=ids)
        size = None if step.inputs is None else len(step.inputs)
        for name, given in (("labels", labels), ("ids", ids)):
            if given is not None and size is not None and len(given) != size:
                raise UserError(
                    f"label() got {len(given)} {name} for a batch of {size}; "
                    "call it just before the forward pass, with one per input"
                )
        self._step, self._in_backward = step, None
        self._open.append(step)
        self._collector.start_batch(self._inputs, size)
        self._steps += 1

    def _end_forward(self, args: tuple, output: Any) -> None:
        if self._in_forward and self._step:
            step, masks = self._step, self._collector.masks.of_inputs
            step.sketch = sketch(step.inputs, masks)
            step.padded = bool(padded_inputs(step.inputs, masks))
            for _, x in float_tensors(output):
                on_gradient(x, partial(self._see_output_gradient, step.number))
        self._in_forward = False

    def _see_output_gradient(self, number: int, gradient: Tensor) -> None:
        self._start_backward(number)

    def _start_backward(self, number: int) -> Step | None:
        """Hooks hold a step's number, since a graph that the loop keeps must not keep its batch."""
        step = self._in_backward = next((s for s in self._open if s.number == number), None)
        if step:
            step.backward_began = True
        return step

    def _see(self, name: str, role: str, x: Tensor, source: Any) -> None:
        # Checkpointing runs layers again outside the forward pass, for their gradients only.
        if (step := self._step if self._in_forward else self._in_backward or self._step) is None:
            return
        masks = self._collector.masks.of(x, source)
        if self._in_forward:
            self._measure(step, name, role, masks, x)
        if self._training and role != "input" and x.requires_grad:
            gradient_role = "gradient" + role.removeprefix("output")
            look = partial(self._see_gradient, step.number, name, gradient_role, masks)
            on_gradient(x, look)

    def _see_gradient(
        self, number: int, name: str, role: str, masks: Masks, gradient: Tensor
    ) -> None:
        if (step := self._start_backward(number)) is None:
            return
        if not step.scaled and self._scaler and self._scaler.is_enabled():
            # get_scale() would wait for the device.
            step.scale, step.scaled = self._scaler.scale(gradient.new_ones(()).float()), True
        self._measure(step, name, role, masks, gradient)

    def _measure(self, step: Step, name: str, role: str, masks: Masks, x: Tensor) -> None:
        x = x.detach()
        module, masked = self._collector.layers[name], masks and x.dim() > 1
        peak, nonfinite = extremes(blanked(x, channel_axis(module, x), masks) if masked else x)
        step.keys.append((name, role))
        step.peaks.append(peak)
        step.nonfinite.append(nonfinite)
        if step.number % self._every == 0:
            if step.scaled and role.startswith("gradient"):
                x = x.float() / torch.as_tensor(step.scale).to(x.device)
            self._collector.add(name, role, x, masks, step.first)

    def _finish_step(self, *, wait_for_gradients: bool) -> None:
        """End the latest step, and send off all but those whose backward pass may yet come."""
        step, self._step = self._step, None
        if step is not None:
            step.size = self._collector.batch_size
            if step.number % self._every == 0:
                ids = None if step.ids is None else listed_ids(step.ids)
                self._collector.finish_batch(step.inputs, labels_of(step.labels, step.size), ids)
            self._inputs += step.size
        while self._open and (
            not wait_for_gradients
            or len(self._open) >= _MOST_OPEN
            or any(each.backward_began for each in self._open)
        ):
            self._in_flight.append(Readout(self._open.popleft()))
        self._collect(wait=False)

    def _collect(self, *, wait: bool) -> None:
        while self._in_flight and (
            wait or len(self._in_flight) > _MOST_IN_FLIGHT or self._in_flight[0].arrived()
        ):
            readout = self._in_flight.popleft()
            figures, step = readout.read(), readout.step
            step.ids = None if step.ids is None else listed_ids(step.ids)
            if step.sketch is not None:
                self._screen.add(step.sketch, step.first, step.ids, step.padded)
            self._history.add(step, *figures)
