"""Watch the torch operations that one model runs. `simulate`, `smooth` and `compress` use this.

A function mode sees the operations. It is active only while one of the model's modules runs, so
other models, the loss and the optimizer are not affected.

Each module's `forward` is wrapped on the instance, since hooks cannot do the job: a graph that
`torch.compile` has already made ignores new hooks, and none runs after a KeyboardInterrupt.
"""

import functools
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from types import MethodType
from typing import Any
from weakref import WeakSet

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from trimnorm._torch import REPLICATE_METHOD, count_graph_breaks, innermost_function_mode
from trimnorm.errors import UserError

Handler = Callable[[Callable, tuple, dict], object]  # (operation, args, kwargs) to its result

EAGER_REASON = "trimnorm runs this model eagerly within its block; compile without fullgraph=True"
_WRAPPED_METHODS = "forward", "__getstate__", REPLICATE_METHOD
_watched: dict[str, WeakSet[nn.Module]] = defaultdict(WeakSet)


@contextmanager
def watch_operations(
    model: nn.Module,
    handlers: Mapping[Callable, Handler],
    *,
    block: str,
    otherwise: Handler | None = None,
    around: Callable[[str], AbstractContextManager] | None = None,
    outermost: Callable[[], AbstractContextManager] = nullcontext,
    when: Callable[[nn.Module, tuple, dict], bool] | None = None,
) -> Iterator[None]:
    """Within the block, let handlers run the operations of the model and of each module in it.

    The model runs eagerly meanwhile, even if it is compiled. Copies and pickles of it are not
    watched; the replicas of `nn.DataParallel` are, and so is checkpointing's second forward pass.

    Args:
        model: The model to watch.
        handlers: For an operation such as `F.linear`, a function `handler(operation, args, kwargs)`
            that returns its result. The operations that a handler runs are not watched.
        block: The public function that is watching, such as "simulate".
        otherwise: The handler of all other operations. By default they run as usual.
        around: `around(name)` gives a context manager to enter for each call of that module.
        outermost: Gives a context manager to enter for each call from outside the model.
        when: `when(module, args, kwargs)` says whether to watch that call. By default all are.

    Raises:
        UserError: If a part of the model is already in a block of the same name.
    """
    modules = {
        name: module
        for name, module in model.named_modules()
        if not isinstance(module, torch.jit.ScriptModule)  # its operations bypass Python
    }
    # Models may share a module without parameters, such as one activation.
    claimed = [model, *(each for each in modules.values() if list(each.parameters(recurse=False)))]
    if any(module in _watched[block] for module in claimed):
        raise UserError(
            f"this model is already inside trimnorm.{block}; leave that block first, "
            "or use a copy of the model"
        )
    mode = _Mode(handlers, otherwise, around, outermost, when)
    graph_breaks = count_graph_breaks(EAGER_REASON)
    _watched[block].update(claimed)
    try:
        for name, module in modules.items():
            _wrap(module, name, mode)
        yield
    finally:
        mode.is_open = False
        _watched[block].difference_update(claimed)
        for module in modules.values():
            _unwrap(vars(module), only_closed=True)
        if count_graph_breaks(EAGER_REASON) > graph_breaks:
            torch.compiler.reset()  # a compiled caller would keep the break for good


def has_replaced_forward(module: nn.Module) -> bool:
    """Whether anything but `watch_operations` has set `forward` on this instance."""
    forward = vars(module).get("forward")
    while wrapper := _wrapper_of(forward):
        forward = wrapper.replaced
    return forward is not None


@dataclass(eq=False)
class _Mode(TorchFunctionMode):
    handlers: Mapping[Callable, Handler]
    otherwise: Handler | None
    around: Callable[[str], AbstractContextManager] | None
    outermost: Callable[[], AbstractContextManager]
    when: Callable[[nn.Module, tuple, dict], bool] | None
    is_open: bool = True
    threads: set[int] = field(default_factory=set)  # in which the mode is on

    allows_fusion = True  # no handler needs to see a norm and its activation as two calls

    def __torch_function__(
        self, func: Callable, types: object, args: tuple = (), kwargs: dict | None = None
    ) -> object:
        handler = self.handlers.get(func, self.otherwise)
        return handler(func, args, kwargs or {}) if handler else func(*args, **kwargs or {})

    def run(
        self, name: str, module: nn.Module, forward: Callable, args: tuple, kwargs: dict
    ) -> object:
        """Call a module's forward. The outermost call in a thread turns the mode on."""
        thread = threading.get_ident()
        if self.when and not self.when(module, args, kwargs):
            if innermost_function_mode() is not self:
                return forward(*args, **kwargs)
            # Torch's transformer layers leave their fast path under any mode.
            self.threads.discard(thread)
            self.__exit__(None, None, None)
            try:
                return forward(*args, **kwargs)
            finally:
                self.__enter__()
                self.threads.add(thread)
        if thread in self.threads:
            with self.around(name) if self.around else nullcontext():
                return forward(*args, **kwargs)
        try:
            self.threads.add(thread)
            with (
                _eager,
                self.outermost(),
                self.around(name) if self.around else nullcontext(),
                self,
            ):
                return forward(*args, **kwargs)
        finally:
            self.threads.discard(thread)


class _Eager:
    """Makes compiled functions inside a watched model run eagerly while that model runs.

    The compiler's stance is global, so the first thread sets it and the last one restores it.
    """

    def __init__(self) -> None:
        self.lock, self.calls, self.stance = threading.Lock(), 0, ExitStack()

    def __enter__(self) -> None:
        with self.lock:
            if not self.calls:
                self.stance.enter_context(torch.compiler.set_stance("force_eager"))
            self.calls += 1

    def __exit__(self, *error: object) -> None:
        with self.lock:
            self.calls -= 1
            if not self.calls:
                self.stance.close()


_eager = _Eager()


@dataclass
class _Wrapper:
    """Marks a method that `_wrap` set on a module."""

    mode: _Mode
    function: Callable
    replaced: Callable | None  # what the instance held under that name before


def _wrap(module: nn.Module, name: str, mode: _Mode) -> None:
    replaced = {key: vars(module).get(key) for key in _WRAPPED_METHODS}

    def original(self: nn.Module, key: str) -> Callable:
        # Looked up at each call, since `convert` may change the class within the block.
        method = next(vars(kind)[key] for kind in type(self).__mro__ if key in vars(kind))
        return replaced[key] or method.__get__(self, type(self))

    def forward(self: nn.Module, /, *args: object, **kwargs: object) -> object:
        if mode.is_open and self is module:
            return mode.run(name, self, original(self, "forward"), args, kwargs)
        return original(self, "forward")(*args, **kwargs)

    def getstate(self: nn.Module) -> object:
        state = original(self, "__getstate__")()
        return _unwrap(dict(state)) if isinstance(state, dict) else state

    def replicate(self: nn.Module) -> nn.Module:
        replica = original(self, REPLICATE_METHOD)()
        if (
            vars(replica).get(REPLICATE_METHOD) is vars(self)[REPLICATE_METHOD]
        ):  # else another block did this
            _unwrap(vars(replica))
        _wrap(replica, name, mode)
        return replica

    # Trainers read the signature of `forward`, to choose the columns of a data set.
    signed = getattr(module.forward, "__func__", type(module).forward)
    functools.update_wrapper(forward, signed, updated=())
    forward.__name__ = "forward"
    functions = torch.compiler.disable(forward, reason=EAGER_REASON), getstate, replicate
    for key, function in zip(_WRAPPED_METHODS, functions, strict=True):
        vars(function)["trimnorm_wrapper"] = _Wrapper(mode, function, replaced[key])
        vars(module)[key] = MethodType(function, module)


def _unwrap(attributes: dict[str, Any], *, only_closed: bool = False) -> dict[str, Any]:
    """Put back what the wrappers replaced. One that a tool has wrapped in turn stays, inert."""
    for key in _WRAPPED_METHODS:
        while wrapper := _wrapper_of(attributes.get(key)):
            if only_closed and wrapper.mode.is_open:
                break
            del attributes[key]
            if wrapper.replaced is not None:
                attributes[key] = wrapper.replaced
    return attributes


def _wrapper_of(method: object) -> _Wrapper | None:
    function = getattr(method, "__func__", None)
    wrapper = getattr(function, "trimnorm_wrapper", None)
    # `functools.wraps` copies the mark to another tool's function.
    return wrapper if wrapper and wrapper.function is function else None
