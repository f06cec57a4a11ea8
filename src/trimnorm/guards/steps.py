"""A guard on the optimizer's step, against bad targets, wild gradients and spoiled statistics."""

import math
import warnings
from collections import Counter, deque
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from trimnorm.common.hooks import TransientHook
from trimnorm.errors import DivergenceError, UserError
from trimnorm.guards.steps_diagnosis import Diagnosis
from trimnorm.guards.steps_inputs import InputScale
from trimnorm.guards.steps_statistics import StatisticsBackup
from trimnorm.guards.targets import judge_targets, target_columns

WARMUP = 5  # sound steps, before which only what is not finite is skipped
WINDOW = 100  # steps; what half of them show is a lasting change, and is accepted
CLIP, SKIP = 30.0, 100.0  # times the usual gradient norm
VARIANCE_JUMP = 36.0
PATIENCE = 100  # steps in a row that are not finite
LISTED = 20  # events that are printed


class Event(NamedTuple):
    """Consecutive steps, counted from 1, that were clipped or skipped for one reason."""

    first: int
    last: int
    action: str
    reason: str
    ratio: float  # the largest multiple of the usual, or 0 where the reason has none


class StepGuard:
    """Clip or skip the training steps that would ruin a run, and leave all others bit for bit.

    It hooks `optimizer.step`, so a loop or a trainer needs no change. A gradient beyond 30 times
    the usual norm is clipped. A step is skipped if its gradient is beyond 100 times the usual or
    not finite, or if its batch made a norm's variance jump 36-fold; the norms then get their
    running statistics back. Once a process group exists, all its ranks must step together.

    Args:
        model: the model that is trained.
        optimizer: its optimizer.

    Attributes:
        clipped: how many steps were clipped.
        skipped: how many steps were skipped.
        dropped_rows: how many rows `sound` left out.

    Raises:
        DivergenceError: a RuntimeError from the 100th step in a row that is not finite. It says if
            the inputs, the outputs or only the gradients were at fault.

    Examples:
        >>> model = torch.nn.Linear(4, 1)
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        >>> steps = trimnorm.StepGuard(model, optimizer)
        >>> model(torch.randn(8, 4)).square().mean().backward()
        >>> optimizer.step()
        >>> print(steps)
        StepGuard: 1 step, 0 clipped, 0 skipped.
    """

    def __init__(self, model: nn.Module, optimizer: Optimizer) -> None:
        if not isinstance(model, nn.Module) or not isinstance(optimizer, Optimizer):
            raise UserError(
                "StepGuard takes a model and its optimizer, in that order, got "
                f"{type(model).__name__} and {type(optimizer).__name__}"
            )
        # Accelerate's and Lightning's wrappers leave the step to the optimizer that they hold.
        while isinstance(inner := getattr(optimizer, "optimizer", None), Optimizer):
            optimizer = inner
        self._model, self._optimizer = model, optimizer
        self._counts: Counter[str] = Counter()
        self._events: deque[Event] = deque(maxlen=LISTED)
        self._sound_norms: deque[float] = deque(maxlen=WINDOW)
        self._all_norms = deque([0.0] * WINDOW, maxlen=WINDOW)
        self._jumps = deque([False] * WINDOW, maxlen=WINDOW)
        self._peak_median = 0.0
        self._targets: dict[str, Tensor] = {}  # recent rows, by a row's shape
        self._emptied = ""  # why `sound` left no row of a batch since the last step
        self._stepping = False  # whether `optimizer.step` is running
        # Indices of parameters: the first that backward reaches, and the first whose gradient was
        # not finite since the last step.
        self._first_reached = len(self._parameters())
        self._overflowed: int | None = None
        self._diagnosis: Diagnosis | None = None
        self._statistics = StatisticsBackup(model)
        self._inputs = InputScale(None if self._statistics.saved else model, WINDOW)
        self._hooks: ExitStack | None = self._install_hooks()

    def _install_hooks(self) -> ExitStack:
        hooks = ExitStack()
        hooks.enter_context(self._optimizer.register_step_pre_hook(self._before_step))
        hooks.enter_context(self._optimizer.register_step_post_hook(self._after_step))
        for norm in self._statistics.saved:
            hook = TransientHook(self._statistics.save)
            hooks.enter_context(norm.register_load_state_dict_post_hook(hook))
        if (layer := self._inputs.layer) is not None:
            hook = TransientHook(self._inputs.measure)
            hooks.enter_context(layer.register_forward_pre_hook(hook))
        for index, parameter in enumerate(self._parameters()):
            if parameter.requires_grad and not nn.parameter.is_lazy(parameter):
                watch = partial(self._in_backward, index, parameter)
                hooks.enter_context(parameter.register_hook(watch))
        return hooks

    # Copies of optimizers and parameters have no hooks, so a copy of the guard installs its own.
    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_hooks": self._hooks is not None, "_diagnosis": None}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        self._hooks = self._install_hooks() if state["_hooks"] else None

    @property
    def clipped(self) -> int:
        return self._counts["clipped"]

    @property
    def skipped(self) -> int:
        return self._counts["skipped"]

    @property
    def dropped_rows(self) -> int:
        return self._counts["rows not finite"] + self._counts["rows apart"]

    def sound(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Leave out the rows whose target is not finite, or stands far apart from all the others.

        Each column is judged on its own, against the last 8,192 rows of that shape. Soft labels
        between 0 and 1 pass. Under `torch.no_grad` it judges, but neither learns nor counts.

        Args:
            outputs: the model's outputs, with a row for each sample.
            targets: their targets. Integers, such as class labels, pass.

        Returns:
            The outputs and the targets of the sound rows: the same two tensors if all are sound.

        Examples:
            >>> model = torch.nn.Linear(4, 1)
            >>> steps = trimnorm.StepGuard(model, torch.optim.SGD(model.parameters(), lr=0.1))
            >>> x, y = torch.randn(64, 4), torch.randn(64, 1)
            >>> y[3] = -9999
            >>> outputs, targets = steps.sound(model(x), y)
            >>> len(targets)
            63
        """
        if not isinstance(outputs, Tensor) or not isinstance(targets, Tensor):
            raise UserError(
                f"sound takes two tensors, got {type(outputs).__name__} and "
                f"{type(targets).__name__}; pass the output that the loss reads, such as its logits"
            )
        if not targets.is_floating_point():
            return outputs, targets
        if not targets.dim() or outputs.shape[:1] != targets.shape[:1]:
            raise UserError(
                "outputs and targets must both have a row for each sample, got shapes "
                f"{tuple(outputs.shape)} and {tuple(targets.shape)}"
            )
        if not targets.numel():
            return outputs, targets
        columns = target_columns(targets)
        shape = str([targets.dim(), *columns.shape[1:]])
        keep, history = judge_targets(columns, self._targets.get(shape, columns[:0]))
        if torch.is_grad_enabled():
            self._targets[shape] = history
            finite, kept = int(columns.isfinite().all((1, 2)).sum()), int(keep.sum())
            self._counts["rows not finite"] += len(keep) - finite
            self._counts["rows apart"] += finite - kept
            if not kept:
                self._emptied = "stood apart" if finite else "held a value that is not finite"
        if keep.all():
            return outputs, targets
        return outputs[keep.to(outputs.device)], targets[keep.to(targets.device)]

    def remove(self) -> None:
        """Unhook the guard. It still prints what it did."""
        if self._hooks is not None:
            self._hooks.close()
            self._hooks = None
        self._end_diagnosis()

    def state_dict(self) -> dict[str, Any]:
        """Return what the guard has learnt and done, to save beside the optimizer's state."""
        return {
            "format_version": 1,
            "counts": dict(self._counts),
            "events": [tuple(event) for event in self._events],
            "sound_norms": list(self._sound_norms),
            "all_norms": list(self._all_norms),
            "jumps": list(self._jumps),
            "peak_median": self._peak_median,
            "input_scales": list(self._inputs.recent),
            "overflowed": self._overflowed,
            "targets": dict(self._targets),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a saved state, with the decisions that the unbroken run would have made.

        Args:
            state: what `state_dict` returned.
        """
        if state.get("format_version") != 1 or self.state_dict().keys() - state.keys():
            raise UserError(
                "this is not a state that this release's StepGuard.state_dict() returns; pass "
                "that, or upgrade trimnorm"
            )
        self._counts = Counter(state["counts"])
        self._events = deque((Event(*event) for event in state["events"]), LISTED)
        self._sound_norms = deque(state["sound_norms"], WINDOW)
        self._all_norms = deque(state["all_norms"], WINDOW)
        self._jumps = deque(state["jumps"], WINDOW)
        self._peak_median, self._overflowed = state["peak_median"], state["overflowed"]
        self._inputs.recent = deque(state["input_scales"], WINDOW)
        self._targets = {shape: rows.cpu() for shape, rows in state["targets"].items()}

    def __repr__(self) -> str:
        counts = self._counts
        steps = f"{counts['steps']:,} step{'s' * (counts['steps'] != 1)}"
        lines = [f"StepGuard: {steps}, {self.clipped:,} clipped, {self.skipped:,} skipped."]
        if counts["overflows"]:
            lines[0] += f" GradScaler or the loop skipped {counts['overflows']:,}, as not finite."
        if self.dropped_rows:
            lines.append(
                f"Rows left out: {counts['rows not finite']:,} whose target was not finite, "
                f"{counts['rows apart']:,} whose target stood far apart."
            )
        if earlier := self.clipped + self.skipped - sum(e.last - e.first + 1 for e in self._events):
            lines.append(f"  ({earlier:,} earlier steps are not listed)")
        for first, last, action, reason, ratio in self._events:
            which = f"step {first}" if first == last else f"steps {first} to {last}"
            lines.append(f"  {which} {action}: {reason.format(ratio)}")
        return "\n".join(lines)

    def _parameters(self) -> list[Tensor]:
        return [p for group in self._optimizer.param_groups for p in group["params"]]

    def _before_step(self, _: Optimizer, args: tuple, kwargs: dict) -> tuple[tuple, dict] | None:
        if self._stepping:  # a subclass's `super().step()` runs the hooks again
            return None
        closure: Callable[[], object] | None = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            self._judge()
            self._stepping = True
            return None
        judged, self._stepping = False, True

        def closure_then_judge() -> object:
            nonlocal judged
            self._stepping = False  # in case the closure raises
            loss = closure()
            if not judged:  # the further calls are a line search's, which expects wild values
                judged = True
                self._judge()
            return loss

        if len(args) > 1:
            return (args[0], closure_then_judge, *args[2:]), kwargs
        return args, kwargs | {"closure": closure_then_judge}

    def _after_step(self, *_: object) -> None:
        self._stepping = False

    @torch.no_grad()
    def _judge(self) -> None:
        """Decide on the step that is about to be taken, and clip or remove its gradients."""
        emptied, self._emptied, self._overflowed = self._emptied, "", None
        parameters = self._parameters()
        gradients = [p.grad for p in parameters if p.grad is not None]
        total = nn.utils.get_total_norm([_values(gradient) for gradient in gradients])
        norm = float(total.full_tensor() if hasattr(total, "full_tensor") else total)  # FSDP's
        # GradScaler hands a fused optimizer scaled gradients, and leaves the skipping to it.
        if (scale := getattr(self._optimizer, "grad_scale", None)) is not None:
            norm /= float(scale)
        norm = math.inf if math.isnan(norm) else norm
        jump = self._variance_jump()
        if dist.is_available() and dist.is_initialized():
            figures = torch.tensor([norm, jump], device=parameters[0].device)
            group = getattr(self._model, "process_group", None)
            dist.all_reduce(figures, dist.ReduceOp.MAX, group)
            norm, jump = figures.tolist()
        jumped = jump > VARIANCE_JUMP
        if getattr(self._optimizer, "found_inf", False):
            if jumped:
                self._statistics.restore()
            self._inputs.end_step(taken=False)
            self._count_overflow()
            return

        self._counts["steps"] += 1
        finite = math.isfinite(norm) and math.isfinite(jump)
        ratio = norm / self._usual_norm()
        action, reason = "skipped", ""
        if not math.isfinite(norm):
            reason, ratio = "the gradient was not finite", 0.0
        elif not math.isfinite(jump):
            reason, ratio = "a norm's statistics were not finite", 0.0
        elif emptied and not norm:
            reason, finite = f"every target {emptied}", "finite" not in emptied
        elif jumped and sum(self._jumps) < WINDOW // 2:
            reason, ratio = "the batch's variance was {:,.0f} times the usual", jump
        elif ratio > CLIP:
            reason = "the gradient was {:,.0f} times the usual"
            action = "skipped" if ratio > SKIP else "clipped"

        if finite and norm:
            self._jumps.append(jumped)
            self._all_norms.append(norm)
            if not reason:
                self._sound_norms.append(norm)
        skip = bool(reason) and action == "skipped"
        self._inputs.end_step(taken=not skip)
        if skip:
            for parameter in parameters:
                parameter.grad = None
            self._statistics.restore()
        else:
            self._statistics.save(self._model)
            for gradient in gradients if reason else ():
                gradient.mul_(CLIP / ratio)
        if reason:
            self._record(action, reason, ratio)
        self._follow_streak(finite)

    def _usual_norm(self) -> float:
        """Return the gradient norm that the limits are multiples of; inf while it is unknown."""
        norms = sorted(self._sound_norms)
        if len(norms) < WARMUP:
            return math.inf
        median = norms[len(norms) // 2]
        self._peak_median = max(self._peak_median, median)
        return max(
            median,
            # Once a model fits most batches, the few hard ones are far above the median, and sound.
            norms[9 * (len(norms) - 1) // 10] / 2,
            self._peak_median / 10,
            sorted(self._all_norms)[WINDOW // 2],  # a lasting change
        )

    def _variance_jump(self) -> float:
        sound_steps = self._counts["steps"] - self.skipped
        jump = max(self._statistics.variance_jump(sound_steps), self._inputs.jump())
        return jump if sound_steps >= WARMUP or math.isinf(jump) else 0.0

    def _record(self, action: str, reason: str, ratio: float) -> None:
        step = self._counts["steps"]
        event = Event(step, step, action, reason, ratio)
        if self._events and self._events[-1][1:4] == (step - 1, action, reason):
            before = self._events.pop()
            event = event._replace(first=before.first, ratio=max(ratio, before.ratio))
        self._events.append(event)
        self._counts[action] += 1
        if action == "skipped" and self.skipped == 1:
            warnings.warn(
                f"StepGuard skipped step {step}: {reason.format(ratio)}. It will not warn again; "
                "print the guard to see all that it clips and skips",
                stacklevel=2,
            )

    def _in_backward(self, index: int, parameter: Tensor, gradient: Tensor | None) -> None:
        """Notice the steps that GradScaler drops, for which it never calls the optimizer.

        It looks only at the first parameter that is in use. Backward reaches that one last, so a
        NaN anywhere shows in its gradient.
        """
        self._stepping = False  # in case the last step raised
        if index > self._first_reached or gradient is None:
            return
        self._first_reached, earlier = index, parameter.grad
        if index == self._overflowed and (earlier is None or _values(earlier).isfinite().all()):
            self._overflowed = None  # the gradients were cleared without a step
            self._count_overflow()
        if not _values(gradient).isfinite().all():
            self._overflowed = index if self._overflowed is None else min(index, self._overflowed)
            if self._variance_jump() > VARIANCE_JUMP:
                self._statistics.restore()
            self._inputs.end_step(taken=False)

    def _count_overflow(self) -> None:
        self._counts.update(steps=1, overflows=1)
        self._follow_streak(finite=False)

    def _follow_streak(self, finite: bool) -> None:
        streak = self._counts["streak"] = 0 if finite else self._counts["streak"] + 1
        if finite:
            self._end_diagnosis()
        elif streak >= PATIENCE and self._diagnosis:
            cause = str(self._diagnosis)
            self._end_diagnosis()
            self._counts["streak"] = 0
            raise DivergenceError(f"{streak} steps in a row were not finite. {cause}.\n{self}")
        elif streak >= PATIENCE - 1:  # only now, since hooks undo fusion and slow the model
            self._diagnosis = Diagnosis(self._model)

    def _end_diagnosis(self) -> None:
        if self._diagnosis:
            self._diagnosis.close()
            self._diagnosis = None


def _values(gradient: Tensor) -> Tensor:
    return gradient.coalesce().values() if gradient.is_sparse else gradient
