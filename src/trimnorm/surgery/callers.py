"""What a model's own code does with its children, read from its bytecode.

Tracing would need an example input, and would see only the branches that this input takes.
"""

import dis
import functools
import inspect
import itertools
from collections.abc import Iterator
from types import CodeType

from torch import nn


def taken_apart(model: nn.Module) -> set[nn.Module]:
    """The modules that some owner does more with than call.

    After `self.features[:3]`, `for layer in self.features` or `self.resnet.relu(x)`, values between
    the module's children may be in use.
    """
    found = set()

    def visit(owner: nn.Module, names: frozenset[str]) -> None:
        cls: type = type(owner)
        names |= _read_without_call(cls)
        for name, child in owner._modules.items():
            if child is not None:
                if name in names:
                    found.add(child)
                visit(child, names)

    visit(model, frozenset())
    return found


def passes_residual(owner: nn.Module) -> bool:
    """Whether any method calls something with `residual=`."""
    constants = (constant for code in _methods(type(owner)) for constant in code.co_consts)
    return any(isinstance(constant, tuple) and "residual" in constant for constant in constants)


@functools.lru_cache(maxsize=256)
def _read_without_call(cls: type) -> frozenset[str]:
    names = set()
    for code in _methods(cls):
        steps = (step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG")
        for step, following in itertools.pairwise(steps):
            # A call loads its method with LOAD_METHOD or, from Python 3.12, as "name + NULL|self".
            plain_read = step.opname == "LOAD_ATTR" and "NULL" not in step.argrepr
            if plain_read and not following.opname.endswith("_NONE"):
                names.add(step.argval)
    return frozenset(names)


def _methods(cls: type) -> Iterator[CodeType]:
    for base in cls.__mro__:
        if not base.__module__.startswith("torch.nn."):
            for name, member in vars(base).items():
                function = member.fget if isinstance(member, property) else member
                if name != "__init__" and inspect.isfunction(function):
                    yield from _with_nested(getattr(inspect.unwrap(function), "__code__", None))


def _with_nested(code: object) -> Iterator[CodeType]:
    if isinstance(code, CodeType):
        yield code
        for constant in code.co_consts:
            yield from _with_nested(constant)
