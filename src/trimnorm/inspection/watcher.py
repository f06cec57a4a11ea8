"""`watch`: follow a live training loop, with its gradients and its loss."""

from collections import deque
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from numbers import Real
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from trimnorm._torch import base_of_view
from trimnorm.common import hooks
from trimnorm.common.batches import map_tensors
from trimnorm.common.layer_patterns import Layers
from trimnorm.errors import UserError
from trimnorm.formats.catalog import USUAL_FORMATS
from trimnorm.inspection.findings import judge
from trimnorm.inspection.measure.collector import Collector
from trimnorm.inspection.measure.layers import channel_axis, float_tensors, hook_layers
from trimnorm.inspection.measure.padding import Masks, zero_padding
from trimnorm.inspection.measure.passes import extremes
from trimnorm.inspection.measure.samples import Names, as_labels, as_list
from trimnorm.inspection.measure.spikes import History, Spike, Step
from trimnorm.inspection.measure.suspects import describe_guard, find_guard
from trimnorm.inspection.measure.transfer import HostQueue
from trimnorm.inspection.record import LOSS, WatchRecord
from trimnorm.inspection.result import Inspection

# These bound the steps that are kept, since each holds a copy of its batch.
_MOST_IN_FLIGHT = 16  # whose figures are on their way from a GPU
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
    """Watch training for spikes, infs and NaNs, suspect inputs and outliers. Nothing is changed.

    A step is one call of `model` in train mode with gradients on, so validation is left out. At
    every step the watcher takes the largest |value| of each layer's input, output and gradient,
    and scores the inputs. Up to 16 forward passes may share a backward pass. On CUDA the figures
    are copied in the background, and only a step with full statistics waits for the GPU.

    With `torch.compile`, enter the block before the first compiled call; its hooks break the graph.

    Args:
        model: The module that the loop calls.
        every: Steps between full statistics, which start with step 0.
        threshold: As for `inspect`.
        layers: As for `inspect`.
        scaler: The loop's `GradScaler`. Gradients are then unscaled, and a step in which only they
            overflow is no spike, unless the scale is down to 1.
        spike_factor: A maximum this many times its usual level is a spike. That level is the upper
            decile of the 32 steps before, without earlier spikes. The first 5 steps only set it,
            and after 4 steps in a row at a higher level, that is the usual one.
        history: How many steps' maxima to keep.
        formats: As for `inspect`.

    Returns:
        A `Watcher`, to use as a context manager around the loop.

    Examples:
        >>> model = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16))
        >>> with trimnorm.watch(model) as watcher:
        ...     for step in range(10):
        ...         model(torch.randn(32, 8) * (100 if step == 7 else 1)).sum().backward()
        >>> [spike.step for spike in watcher.spikes]
        [7]
    """
    for name, value in (("every", every), ("history", history)):
        if not isinstance(value, int) or value < 1:
            raise UserError(f"{name} counts steps and must be at least 1, got {value!r}")
    if not isinstance(spike_factor, int | float) or not spike_factor > 1:
        raise UserError(f"spike_factor must be greater than 1, got {spike_factor!r}; try 5")
    collector = Collector(model, layers, threshold, formats)
    return Watcher(model, collector, History(history, spike_factor), every, scaler)


class Watcher:
    """The context manager that `trimnorm.watch` returns. Its results outlast the block.

    Examples:
        >>> with trimnorm.watch(model) as watcher:
        ...     train(model)
        >>> watcher.result().save("training.html")
    """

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
        self._screener, self._queue = collector.screener, HostQueue()
        self._guard = find_guard(model)
        self._guard_counts = self._counts_before = torch.zeros(4, dtype=torch.long, device="cpu")
        self._hooks: ExitStack | None = None
        self._steps = self._inputs = 0
        self._step: Step | None = None  # the latest
        self._open: deque[Step] = deque()  # that one, and earlier ones whose gradients may yet come
        self._in_backward: Step | None = None
        self._training = self._in_forward = False
        self._next_labels: tuple[Names | None, Names | None] = None, None
        self._spikes: list[Spike] = []
        self._spikes_as_of: tuple[int, ...] = ()

    def __enter__(self) -> Self:
        if self._hooks is not None:
            raise UserError("this watcher is already watching; leave its `with` block first")
        with ExitStack() as stack:
            # Ahead of a guard's hook, which would repair the batch before it was seen.
            hooks.before(stack, self._model, self._start_forward, prepend=True)
            self._collector.masks.hook(stack)
            hook_layers(stack, self._collector.layers, self._observe)
            hooks.after(stack, self._model, self._end_forward)
            self._hooks = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        assert self._hooks is not None
        self._hooks.close()
        self._hooks = None
        self._finish_step(wait_for_gradients=False)

    def label(self, labels: Names | None = None, ids: Names | None = None) -> None:
        """Give the classes and names of the next batch's inputs, for the report.

        Args:
            labels: A whole number or a string for each input.
            ids: A name for each input.

        Examples:
            >>> watcher.label(targets, ids=file_names)
            >>> loss = criterion(model(images), targets)
        """
        self._next_labels = labels, ids

    def loss(self, loss: Tensor | float) -> None:
        """Give this step's loss, so that a jump or a NaN in it is a spike too.

        Args:
            loss: As it is before any `GradScaler`. It is ignored in validation.

        Examples:
            >>> loss = criterion(model(images), targets)
            >>> watcher.loss(loss)
        """
        if not isinstance(loss, Tensor | Real):
            raise UserError(f"loss() takes a tensor or a number, got {type(loss).__name__}")
        if (step := self._step) is not None and self._training:
            # It comes ahead of the gradients that it causes, also if it is given after them.
            at = sum(not role.startswith("gradient") for _, role in step.tensors)
            step.tensors.insert(at, ("", LOSS))
            step.extremes.insert(at, extremes(torch.as_tensor(loss).detach().float().reshape(-1)))

    @property
    def spikes(self) -> list[Spike]:
        """The first spike and the seven largest later ones, among the steps that have ended."""
        self._queue.flush()
        # A loop may ask at every step, so the inputs are judged again only when it could matter.
        state = self._history.spike_count, self._inputs.bit_length(), self._hooks is None
        if self._history.spike_count and state != self._spikes_as_of:
            suspects, _ = self._screener.result()
            self._spikes, self._spikes_as_of = self._history.spikes(suspects), state
        return list(self._spikes)

    def result(self) -> Inspection:
        """Report on all steps so far. Inside the loop, call it after the backward pass.

        Returns:
            An `Inspection` that also has the spikes and each step's maxima. A sample counts again
            in each epoch.

        Examples:
            >>> print(watcher.result())
        """
        self._finish_step(wait_for_gradients=False)
        self._queue.flush()
        figures = self._collector.record()
        record: WatchRecord = {
            **figures,
            **self._history.record(figures["suspects"] or []),
            "mode": "training",
            "steps": self._steps,
            "every": self._every,
            "guard": describe_guard(self._guard, self._guard_counts) if self._guard else None,
            "first_nonfinite": self._history.first_nonfinite,
        }
        if not record["layers"]:
            raise UserError(
                "the watcher saw no training step; watch the module that the loop calls as "
                "model(x), in train mode with gradients on, and before any compiled call"
            )
        judge(record)
        return Inspection(record)

    def _start_forward(self, args: tuple, kwargs: dict) -> None:
        self._collector.masks.start_batch(kwargs)
        self._training = self._in_forward = self._model.training and torch.is_grad_enabled()
        if not self._training:
            return
        self._finish_step(wait_for_gradients=True)
        (labels, ids), self._next_labels = self._next_labels, (None, None)
        # Copies, since loaders reuse their buffers and a spike is known only later.
        args, kwargs = map_tensors(lambda x: x.detach().clone(), (args, kwargs))
        step = Step(self._steps, self._inputs, args, kwargs)
        step.labels, step.ids = (
            x.detach().clone() if isinstance(x, Tensor) else None if x is None else as_list(x)
            for x in (labels, ids)
        )
        size = None if step.inputs is None else len(step.inputs)
        for name, given in (("labels", step.labels), ("ids", step.ids)):
            if given is not None and size is not None and len(given) != size:
                raise UserError(
                    f"label() got {len(given)} {name} for a batch of {size}; "
                    "call it just before the forward pass, with one per input"
                )
        self._step, self._in_backward = step, None
        self._open.append(step)
        self._collector.start_batch(self._inputs, size)
        self._steps += 1
        if self._guard:
            self._counts_before = self._guard.counts.clone()

    def _end_forward(self, args: tuple, output: object) -> None:
        if self._in_forward and (step := self._step):
            step.summary = self._screener.summarise(step.inputs, self._collector.masks.input_masks)
            if self._guard:  # its own counts include validation, and `status` may reset them
                gained = self._guard.counts - self._counts_before.to(self._guard.counts.device)
                self._guard_counts = self._guard_counts.to(gained.device) + gained
            for _, x in float_tensors(output):
                _hook_gradient(x, partial(self._observe_gradient, step.number, None))
        self._in_forward = False

    def _observe(self, name: str, role: str, x: Tensor, source: object) -> None:
        # Checkpointing runs layers again outside the forward pass, for their gradients only.
        if (step := self._step if self._in_forward else self._in_backward or self._step) is None:
            return
        masks = self._collector.masks.masks_for(x, source)
        if self._in_forward:
            self._measure(step, name, role, masks, x)
        if self._training and role != "input" and x.requires_grad:
            tensor = name, "gradient" + role.removeprefix("output"), masks
            _hook_gradient(x, partial(self._observe_gradient, step.number, tensor))

    def _observe_gradient(
        self, number: int, tensor: tuple[str, str, Masks] | None, gradient: Tensor
    ) -> None:
        """Note that a step's backward pass is running, and measure the gradient of `tensor`.

        Hooks hold the step's number, since a graph that the loop keeps must not keep its batch.
        """
        step = self._in_backward = next((s for s in self._open if s.number == number), None)
        if step is None:
            return
        step.backward_began = True
        if tensor is not None:
            if step.scale is None and self._scaler and self._scaler.is_enabled():
                step.scale = self._scaler.scale(gradient.new_ones(()).float())  # get_scale() waits
            self._measure(step, *tensor, gradient)

    def _measure(self, step: Step, name: str, role: str, masks: Masks, x: Tensor) -> None:
        x = real = x.detach()
        if masks and x.dim() > 1:
            real = zero_padding(x, channel_axis(self._collector.layers[name], x), masks)
        step.tensors.append((name, role))
        step.extremes.append(extremes(real))
        if step.number % self._every == 0:
            if step.scale is not None and role.startswith("gradient"):
                x = x.float() / step.scale.to(x.device)
            self._collector.add(name, role, x, masks, step.first)

    def _finish_step(self, *, wait_for_gradients: bool) -> None:
        """End the latest step, and send off all steps but those whose gradients may yet come."""
        step, self._step = self._step, None
        if step is not None:
            step.size = self._collector.batch_size or 0
            if step.number % self._every == 0:
                ids = None if step.ids is None else as_list(step.ids)
                self._collector.finish_batch(step.inputs, as_labels(step.labels, step.size), ids)
            self._inputs += step.size
        while self._open and (
            not wait_for_gradients
            or len(self._open) >= _MOST_OPEN
            or any(each.backward_began for each in self._open)
        ):
            step = self._open.popleft()
            figures = [figure for pair in step.extremes for figure in pair]
            results = [step.summary, step.ids, step.scale, *figures]
            self._queue.put(partial(self._record_step, step), results)
        self._queue.flush(leave=_MOST_IN_FLIGHT)

    def _record_step(
        self,
        step: Step,
        summary: np.ndarray | None,
        ids: Names | None,
        scale: float | None,
        *figures: float,
    ) -> None:
        """Take in a step's results once they have reached the host."""
        names = None if ids is None else as_list(ids)
        if summary is not None:
            self._screener.add(summary, step.first, names)
        peaks, nonfinite = np.array(figures, np.float64).reshape(-1, 2).T
        self._history.add(step, names, peaks, nonfinite, 1.0 if scale is None else float(scale))


def _hook_gradient(x: Tensor, observe: Callable[[Tensor], None]) -> None:
    """Call `observe` with the gradient of x as it is now, even if x is later changed in place."""
    shape, base = x.shape, base_of_view(x)
    # Changing a view in place cuts its own node out of the graph, but not its base's.
    whole = base is not None and base.numel() == x.numel() and base.grad_fn is not None
    if base is not None and whole and base.is_contiguous() and x.is_contiguous():
        x = base

    def hook(gradient: Tensor | None) -> None:
        if gradient is not None:
            observe(gradient.reshape(shape))

    if x.grad_fn is not None:  # a hook on a leaf would outlive the step
        x.register_hook(hook)
