"""The digest by which version 0.1 named the trials of a function that was given as an object.

It is computed only to find such trials in a stored study, so it must never change.
"""

import dis
import functools
import hashlib
from collections.abc import Iterator
from contextlib import suppress
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch

_PLAIN = str | int | float | complex | type(None) | type(...)


def released_digest(function: object) -> str:
    """Digest a function's bytecode, and the values and definitions that it names."""
    home = getattr(function, "__module__", None)
    digest, waiting = hashlib.sha256(), [function]
    seen: dict[int, tuple[int, Any]] = {}  # holding each object keeps its id from being reused
    while waiting:
        value = waiting.pop()
        digest.update(type(value).__qualname__.encode())
        if isinstance(value, bytes | bytearray | memoryview):
            digest.update(hashlib.sha256(value).digest())
        elif isinstance(value, _PLAIN):
            digest.update(ascii(value).encode())
        elif id(value) in seen:
            digest.update(str(seen[id(value)][0]).encode())
        else:
            if not isinstance(value, tuple | frozenset):  # a compiler may or may not share these
                seen[id(value)] = len(seen), value
            parts = _parts(value, ("__main__", home))
            waiting += [*parts, len(parts)]
    return digest.hexdigest()


def _parts(value: Any, homes: tuple[str | None, ...]) -> list[Any]:
    if isinstance(value, ModuleType):
        return [value.__name__]
    if isinstance(value, FunctionType | type):
        name = [value.__module__, value.__qualname__]
        if value.__module__ not in homes and "<" not in value.__qualname__:
            return name
        return name + (_of_class(value) if isinstance(value, type) else _of_function(value))
    if isinstance(value, CodeType):
        counts = value.co_argcount, value.co_kwonlyargcount
        return [value.co_code, value.co_consts, value.co_names, value.co_varnames, counts]
    if isinstance(value, torch.Tensor):
        if value.is_meta or torch.nn.parameter.is_lazy(value):
            return []
        flat = value.detach().to_dense().cpu().flatten().contiguous().view(torch.uint8)
        return [str(value.dtype), tuple(value.shape), flat.numpy().data]
    if isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    if isinstance(value, property):
        return [value.fget, value.fset]
    if isinstance(value, functools.cached_property):
        return [value.func]
    if isinstance(value, set | frozenset):
        return sorted(value, key=repr)
    if type(value) in (list, tuple, dict):
        return list(value.items() if isinstance(value, dict) else value)
    return _as_pickled(value)


def _of_function(function: FunctionType) -> list[Any]:
    scope = function.__globals__
    named = {name: scope[name] for name in _global_names(function.__code__) if name in scope}
    enclosed = []
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # not yet assigned
            enclosed.append(cell.cell_contents)
    return [function.__code__, function.__defaults__, function.__kwdefaults__, named, enclosed]


def _global_names(code: CodeType) -> Iterator[str]:
    loads = "LOAD_GLOBAL", "LOAD_NAME"
    yield from (step.argval for step in dis.get_instructions(code) if step.opname in loads)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _global_names(inner)


def _of_class(cls: type) -> list[Any]:
    members = vars(cls).items()
    return [cls.__bases__, {k: v for k, v in members if callable(v) or not k.startswith("__")}]


def _as_pickled(value: Any) -> list[Any]:
    try:
        reduced = value.__reduce_ex__(4)
    except Exception:  # an open file, a lock: each library raises its own
        return []
    if isinstance(reduced, str):  # known by its name, as a function in a cache is
        return [reduced, getattr(value, "__wrapped__", None)]
    return [type(value), *reduced[:3], *(list(items or ()) for items in reduced[3:5])]
