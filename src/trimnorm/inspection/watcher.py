"""`watch`: follow a live training loop, gradients too."""

from collections import deque
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from trimnorm._torch import tree_map_only
from trimnorm.common.layer_patterns import Layers
from trimnorm.errors import UserError
from trimnorm.formats.catalog import USUAL_FORMATS
from trimnorm.inspection.findings import judge
from trimnorm.inspection.measure import hooks
from trimnorm.inspection.measure.collector import Collector
from trimnorm.inspection.measure.passes import extremes
from trimnorm.inspection.measure.samples import labels_of, listed_ids
from trimnorm.inspection.measure.spikes import History, Spike, Step
from trimnorm.inspection.result import Inspection

_MOST_IN_FLIGHT = 16  # steps; each holds a copy of its batch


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
        self._step: Step | None = None
        self._training = self._in_forward = False
        self._next_labels: tuple[Any, Any] = None, None
        self._in_flight: deque[_Readout] = deque()

    def __enter__(self) -> Self:
        if self._hooks is not None:
            raise UserError("this watcher is already watching; leave its `with` block first")
        with ExitStack() as stack:
            hooks.before(stack, self._model, self._start_forward)
            for name, module in self._collector.layers.items():
                hooks.watch_layer(stack, name, module, self._see)
            hooks.after(stack, self._model, self._end_forward)
            self._hooks = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        assert self._hooks is not None
        self._hooks.close()
        self._hooks = None
        self._finish_step()

    def label(self, labels: Any = None, ids: Sequence[Any] | Tensor | None = None) -> None:
        """Give the classes and names of the next batch's inputs; the model sees neither."""
        self._next_labels = labels, ids

    @property
    def spikes(self) -> list[Spike]:
        """The first spike and the largest later ones, among the steps that have ended."""
        self._collect(wait=True)
        return self._history.spikes

    def result(self) -> Inspection:
        """What has been seen so far. Inside the loop, call it after the backward pass."""
        self._finish_step()
        self._collect(wait=True)
        record = self._collector.record("training")
        if not record["layers"]:
            raise UserError(
                "the watcher saw no training step; watch the module that the loop calls as "
                "model(x), in train mode with gradients on, and before any compiled call"
            )
        record["steps"], record["every"] = self._steps, self._every
        return Inspection(judge({**record, **self._history.record()}))

    def _start_forward(self, args: tuple, kwargs: dict) -> None:
        self._training = self._in_forward = self._model.training and torch.is_grad_enabled()
        if not self._training:
            return
        self._finish_step()
        # A copy, since loaders reuse their buffers and a spike is known only later.
        args, kwargs = tree_map_only(Tensor, lambda x: x.detach().clone(), (args, kwargs))
        step = self._step = Step(self._steps, args, kwargs)
        size = None if step.inputs is None else len(step.inputs)
        (step.labels, step.ids), self._next_labels = self._next_labels, (None, None)
        for name, given in (("labels", step.labels), ("ids", step.ids)):
            if given is not None and size is not None and len(given) != size:
                self._step = None
                raise UserError(
                    f"label() got {len(given)} {name} for a batch of {size}; "
                    "call it just before the forward pass, with one per input"
                )
        self._collector.start_batch(self._inputs, size)
        self._steps += 1

    def _end_forward(self, args: tuple, output: Any) -> None:
        self._in_forward = False

    def _see(self, name: str, role: str, x: Tensor) -> None:
        # Checkpointing runs layers again outside the forward pass, for their gradients only.
        if self._in_forward:
            self._measure(name, role, x)
        if self._training and role != "input" and x.requires_grad:
            gradient_role = "gradient" + role.removeprefix("output")
            hooks.on_gradient(x, partial(self._see_gradient, name, gradient_role))

    def _see_gradient(self, name: str, role: str, gradient: Tensor) -> None:
        step = self._step
        if step is not None and not step.scaled and self._scaler and self._scaler.is_enabled():
            # get_scale() would wait for the device.
            step.scale, step.scaled = self._scaler.scale(gradient.new_ones(()).float()), True
        self._measure(name, role, gradient)

    def _measure(self, name: str, role: str, x: Tensor) -> None:
        if (step := self._step) is None:
            return
        x = x.detach()
        peak, nonfinite = extremes(x)
        step.keys.append((name, role))
        step.peaks.append(peak)
        step.nonfinite.append(nonfinite)
        if step.number % self._every == 0:
            if step.scaled and role.startswith("gradient"):
                x = x.float() / torch.as_tensor(step.scale).to(x.device)
            self._collector.add(name, role, x)

    def _finish_step(self) -> None:
        step, self._step = self._step, None
        if step is None:
            return
        size = self._collector.batch_size
        if step.number % self._every == 0:
            ids = None if step.ids is None else listed_ids(step.ids)
            self._collector.finish_batch(step.inputs, labels_of(step.labels, size), ids)
        self._inputs += size
        self._in_flight.append(_Readout(step))
        self._collect(wait=False)

    def _collect(self, *, wait: bool) -> None:
        while self._in_flight and (
            wait or len(self._in_flight) > _MOST_IN_FLIGHT or self._in_flight[0].arrived()
        ):
            readout = self._in_flight.popleft()
            figures = readout.read()
            peaks, nonfinite = figures[:-1].reshape(2, -1)
            self._history.add(readout.step, peaks, nonfinite, figures[-1])


class _Readout:
    """A step's figures on their way to the host, in one copy per device and dtype."""

    def __init__(self, step: Step) -> None:
        self.step = step
        self._figures: list[Any] = [*step.peaks, *step.nonfinite, step.scale]
        groups: dict[tuple[torch.device, torch.dtype], list[int]] = {}
        for index, figure in enumerate(self._figures):
            if isinstance(figure, Tensor):
                groups.setdefault((figure.device, figure.dtype), []).append(index)
        self._copies, self._events = [], []
        for (device, _), indices in groups.items():
            stacked = torch.stack([self._figures[index] for index in indices])
            self._copies.append((indices, stacked.to("cpu", non_blocking=device.type == "cuda")))
            if device.type == "cuda":
                self._events.append(torch.cuda.current_stream(device).record_event())

    def arrived(self) -> bool:
        return all(event.query() for event in self._events)

    def read(self) -> np.ndarray:
        for event in self._events:
            event.synchronize()
        for indices, copy in self._copies:
            for index, value in zip(indices, copy.tolist(), strict=True):
                self._figures[index] = value
        return np.array(self._figures, np.float64)
