"""Put a `SampleGuard` on one input of a model, which keeps its class, signature and keys."""

import inspect
import itertools
import warnings
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypedDict, Unpack

from torch import Tensor, nn

from trimnorm._torch import forward_pre_hooks
from trimnorm.common.batches import (
    Forward,
    call_model,
    check_batches,
    evaluating,
    model_device,
)
from trimnorm.common.state import random_state_kept
from trimnorm.errors import UserError
from trimnorm.guards.samples import SampleGuard

Arguments = tuple[tuple[object, ...], dict[str, object]]


class Settings(TypedDict, total=False):
    """The arguments of `SampleGuard`."""

    limit: float
    channels: int | None
    channel_dim: int | None


def add_guard(
    model: nn.Module,
    batches: Iterable[object],
    input: str | int | None = None,
    forward: Forward | None = None,
    **settings: Unpack[Settings],
) -> SampleGuard:
    """Guard one input of a model in place, and teach the guard from some batches.

    The model is not run, so its weights and statistics stay as they are. So do its class, its
    signature and its keys. The guard's own keys are added, and a checkpoint without them still
    loads. It acts on each `model(...)`, and goes on learning in train mode. A call of
    `model.forward` or of a submodule goes round it; training that way warns at the first backward.

    Args:
        model: the module whose input to guard, before it is compiled or wrapped for DDP.
        batches: a DataLoader or other iterable. Each batch is a tensor, a dict of the model's
            keyword arguments, or a tuple that starts with either. Most samples must be sound.
        input: the name or position of the argument to guard. By default, the first that is a
            floating-point tensor or a list of them.
        forward: called as `forward(model, batch)`, for batches of any other kind.
        **settings: `limit`, `channels` and `channel_dim`, as `SampleGuard` takes them.

    Returns:
        The guard, which is now a submodule of the model.

    Examples:
        >>> model = torch.nn.Linear(3, 1)
        >>> guard = trimnorm.add_guard(model, torch.randn(1000, 3).split(100))
        >>> bool(model(torch.tensor([[0.5, float("nan"), -9999]])).abs() < 10)
        True
    """
    check_batches(batches)
    probe = SampleGuard(**settings)
    if type(input) not in (str, int, type(None)):
        raise UserError(f"input must be an argument's name or position, got {type(input).__name__}")
    model = getattr(model, "_orig_mod", model)  # torch.compile's wrapper
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        model = model.module

    with evaluating(model), random_state_kept():  # a loader that shuffles draws random numbers
        calls = _calls(model, batches, forward)
        if (first := next(calls, None)) is None:
            raise UserError(
                "batches is empty; pass at least one batch (a generator runs only once)"
            )
        argument = _choose_argument(model, first, input)
        hooks = [hook for hook in forward_pre_hooks(model) if isinstance(hook, GuardHook)]
        if any(hook.argument in (None, argument) for hook in hooks):
            raise UserError(
                f"the model's input {argument} has a guard already; to teach that guard afresh, "
                "call guard.teach(inputs)"
            )
        example = argument.value_in(first)
        device = example.device if isinstance(example, Tensor) else example[0].device
        # Knowing the channels, the guard needs no more room than they take.
        settings["channels"] = settings.get("channels") or probe.count_channels(example)
        guard = SampleGuard(**settings).to(device)
        values = map(argument.value_in, itertools.chain([first], calls))
        guard.teach(value for value in values if value is not None)
    attach_guard(model, guard, argument)
    _warn_if_bypassed(model, guard)
    return guard


@dataclass(frozen=True)
class Argument:
    """One argument of a model's forward, which a call may pass by position or by name."""

    position: int | None
    name: str | None

    def __str__(self) -> str:
        return repr(self.name) if self.name else str(self.position)

    def is_positional_in(self, call: Arguments) -> bool:
        return self.position is not None and self.position < len(call[0])

    def value_in(self, call: Arguments) -> Any:
        """Its value, or None if the call leaves it out."""
        args, kwargs = call
        return (
            args[self.position or 0] if self.is_positional_in(call) else kwargs.get(self.name or "")
        )


@dataclass(frozen=True)
class GuardHook:
    """A forward pre-hook. It looks its guard up by path, so that each replica uses its own."""

    path: str
    argument: Argument | None  # None for the first of each call that holds floats

    def __call__(
        self, model: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> Arguments:
        call = args, kwargs
        argument = self.argument or _first_floats(call, [])
        if argument is None or (value := argument.value_in(call)) is None:
            return call
        value = self._guard_in(model)(value)
        if argument.is_positional_in(call):
            return tuple(value if i == argument.position else x for i, x in enumerate(args)), kwargs
        return args, {**kwargs, argument.name or "": value}

    def _guard_in(self, model: nn.Module) -> nn.Module:
        try:
            return model.get_submodule(self.path)
        except AttributeError:  # a tool such as peft has wrapped the layer that holds it
            ending = "." + self.path.rpartition(".")[2]
            for path, module in model.named_modules():
                if path.endswith(ending):
                    return module
        raise UserError(
            f"the model's guard {self.path!r} is gone, with the layer that held it; "
            "replace layers first, and call add_guard last"
        )


def attach_guard(
    model: nn.Module, guard: SampleGuard | None = None, argument: Argument | None = None
) -> SampleGuard:
    """Add a guard, by default an untaught one, to the model and hook it to an input."""
    if guard is None:
        guard = SampleGuard().to(model_device(model))
    # A Sequential would call a new child, and count it as its last layer.
    path, holder = next(
        ((path, module) for path, module in model.named_modules() if not _is_container(module)),
        ("", None),
    )
    if holder is None:
        raise UserError("the model has no layer to guard")
    numbered = (f"sample_guard_{number}" for number in itertools.count(2))
    name = next(n for n in itertools.chain(["sample_guard"], numbered) if not hasattr(holder, n))
    guard.state_is_optional = True
    holder.add_module(name, guard.train(model.training))
    hook = GuardHook(f"{path}.{name}".lstrip("."), argument)
    model.register_forward_pre_hook(hook, prepend=True, with_kwargs=True)
    if isinstance(model, nn.Sequential):
        # torch.compile takes no notice of a Sequential's hooks, and would reuse the graph of an
        # unguarded twin. It does notice this attribute, which Python's `for` ignores.
        vars(model)["__iter__"] = model.__iter__
    return guard


def _warn_if_bypassed(model: nn.Module, guard: SampleGuard) -> None:
    """Warn if the model's first gradient comes before the guard has seen a batch.

    Gradients show this whatever route the call took. It is no error, since a graph exported from
    the model shares its parameters, and guards without counting.
    """
    taught, owner = int(guard.num_batches_tracked), weakref.ref(model)  # a cycle would leak it

    def check(parameter: Tensor) -> None:
        for handle in handles:
            handle.remove()
        if (model := owner()) is None or guard not in model.modules():  # it was taken out
            return
        if not guard.counts[0] or (guard.training and guard.num_batches_tracked == taught):
            warnings.warn(
                f"{type(model).__name__} is being trained, but its guard has not seen the input. "
                "The guard acts on model(...), or self(...) in a training_step; if your code calls "
                "forward or a submodule, call the model instead, or give add_guard that submodule",
                stacklevel=1,
            )

    handles = [
        parameter.register_post_accumulate_grad_hook(check)
        for parameter in model.parameters()
        if parameter.requires_grad and not nn.parameter.is_lazy(parameter)
    ]


class _Called(BaseException):
    """Ends a call of the model before it starts. A user's `except Exception` lets it through."""

    def __init__(self, call: Arguments) -> None:
        self.call = call


def _calls(
    model: nn.Module, batches: Iterable[object], forward: Forward | None
) -> Iterator[Arguments]:
    """Yield the arguments that the model gets for each batch, without running it."""

    def stop(model: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
        raise _Called((args, kwargs))

    for batch in batches:
        try:
            with model.register_forward_pre_hook(stop, prepend=True, with_kwargs=True):
                call_model(model, batch, forward)
        except _Called as called:
            yield called.call
        else:
            raise UserError(
                "forward did not call the model itself, so a guard on it would see nothing; call "
                "model(...), or give add_guard the submodule that takes the input"
            )


def _choose_argument(model: nn.Module, call: Arguments, input: str | int | None) -> Argument:
    parameters = inspect.signature(model.forward).parameters.values()
    positional = [
        p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)
    ]
    if input is None and (found := _first_floats(call, [p.name for p in parameters])):
        input = found.name or found.position
    if isinstance(input, str):
        argument = Argument(positional.index(input) if input in positional else None, input)
    elif input is not None and input >= 0:
        argument = Argument(input, positional[input] if input < len(positional) else None)
    else:
        argument = Argument(None, None)
    if _holds_floats(argument.value_in(call)):
        return argument
    passed = [
        *zip(itertools.chain(positional, itertools.count(len(positional))), call[0], strict=False),
        *call[1].items(),
    ]
    given = ", ".join(f"{key} ({getattr(x, 'dtype', type(x).__name__)})" for key, x in passed)
    wanted = "no argument of the model is" if input is None else f"input={input!r} is not"
    raise UserError(
        f"{wanted} a floating-point tensor or a list of them; the first batch gave it {given}. "
        "To guard a tensor inside the model, call a SampleGuard there, as x = self.guard(x)"
    )


def _first_floats(call: Arguments, names: list[str]) -> Argument | None:
    """The first argument that holds floats. Keywords count in the order of `names`."""
    args, kwargs = call
    for position, value in enumerate(args):
        if _holds_floats(value):
            return Argument(position, None)
    for name in [*names, *kwargs]:
        if _holds_floats(kwargs.get(name)):
            return Argument(None, name)
    return None


def _holds_floats(value: object) -> bool:
    tensors = value if isinstance(value, list | tuple) and value else [value]
    return all(isinstance(x, Tensor) and x.is_floating_point() for x in tensors)


def _is_container(module: nn.Module) -> bool:
    return isinstance(module, nn.Sequential | nn.ModuleList | nn.ModuleDict | SampleGuard)
