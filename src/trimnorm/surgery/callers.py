"""What a model's own code does with its children, read from its bytecode.

`revert` puts a stock activation after each layer that was built with `activation=`, which would
shift the indices of `self.features[:3]` in a forward without any error. Tracing would need an
example input, and see only the branches that it takes; source text is missing at a prompt and in a
frozen program. So this is a guess, and a wary one: a false alarm makes `revert` refuse such a
layer. It misses code outside the model's classes, and computed names.
"""

import dis
import functools
import inspect
import itertools
from collections import Counter
from collections.abc import Iterator
from types import CodeType
from typing import NamedTuple

from torch import nn

from trimnorm._torch import child_slots
from trimnorm.surgery.kinds import is_norm
from trimnorm.surgery.owners import unfused_class

_CONTAINERS = nn.Sequential, nn.ModuleList, nn.ModuleDict
_SETUP = {"__init__", "_load_from_state_dict"}  # these pass no values through the children
_OPENING = {"BINARY_SUBSCR", "BINARY_SLICE", "GET_ITER", "UNPACK_SEQUENCE", "UNPACK_EX"}
_LOOP_HELPERS = {"enumerate", "zip", "range", "items"}  # each adds an opening, not of a module


class _Reach(NamedTuple):
    """What the methods of one class may get at."""

    depths: Counter[str]  # attributes that are not just called: how deep they may be opened
    foreign: frozenset[str]  # attributes of objects other than `self`
    opens: bool  # whether anything is indexed, iterated or unpacked


def taken_apart(model: nn.Module) -> set[nn.Module]:
    """The modules that some owner may do more with than call.

    After `self.features[:3]`, `for norm, act in self.stages`, `self.resnet.relu(x)` or
    `block.bn2(x)`, values between the module's children may be in use.
    """
    found = set()

    def visit(owner: nn.Module, depth: int, depths: Counter[str], foreign: frozenset[str]) -> None:
        reach = _reach(unfused_class(owner))
        depths, foreign = depths | reach.depths, foreign | reach.foreign
        if depth > 0 or (reach.opens and isinstance(owner, nn.Sequential)):
            found.add(owner)
        for name, child in child_slots(owner).items():
            if child is None:
                continue
            if name in foreign and is_norm(child):
                found.add(owner)
            nested = isinstance(owner, _CONTAINERS) and isinstance(child, _CONTAINERS)
            visit(child, max(depths[name], depth - 1 if nested else 0), depths, foreign)

    visit(model, 0, Counter(), frozenset())
    return found


def passes_residual(owner: nn.Module) -> bool:
    """Whether any method calls something with `residual=`."""
    codes = itertools.chain.from_iterable(_methods(type(owner)))
    constants = (constant for code in codes for constant in code.co_consts)
    return any(isinstance(constant, tuple) and "residual" in constant for constant in constants)


@functools.lru_cache(maxsize=256)
def _reach(cls: type) -> _Reach:
    depths: Counter[str] = Counter()
    foreign, opens = set(), False
    for codes in _methods(cls):
        steps = [
            step
            for code in codes
            for step in dis.get_instructions(code)
            if step.opname != "EXTENDED_ARG"
        ]
        # A method cannot go more levels into a container than it has openings.
        openings = sum(step.opname in _OPENING or step.argrepr == "[]" for step in steps)
        opens |= openings > 0
        openings -= sum(name in _LOOP_HELPERS for code in codes for name in code.co_names)
        for previous, step, following in zip(steps, steps[1:], steps[2:], strict=False):
            if step.opname not in ("LOAD_ATTR", "LOAD_METHOD"):
                continue
            if previous.argrepr.split(", ")[-1] != "self":
                foreign.add(step.argval)
            # A call loads its method with LOAD_METHOD or, from Python 3.12, as "name + NULL|self".
            called = step.opname == "LOAD_METHOD" or "NULL" in step.argrepr
            if not called and not following.opname.endswith("_NONE"):
                depths[step.argval] = max(depths[step.argval], openings, 1)
    return _Reach(depths, frozenset(foreign), opens)


def _methods(cls: type) -> Iterator[list[CodeType]]:
    """The code of each method, with that of the functions and comprehensions in it."""
    for base in cls.__mro__:
        if not base.__module__.startswith("torch.nn."):
            for name, member in vars(base).items():
                function = member.fget if isinstance(member, property) else member
                if name not in _SETUP and inspect.isfunction(function):
                    yield list(_with_nested(getattr(inspect.unwrap(function), "__code__", None)))


def _with_nested(code: object) -> Iterator[CodeType]:
    if isinstance(code, CodeType):
        yield code
        for constant in code.co_consts:
            yield from _with_nested(constant)
