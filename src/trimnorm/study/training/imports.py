"""The user's own modules that a trial's functions import.

A trial is not named after them, since those of the first release were not. It records them, so
that a later sweep can tell when its result comes from code that has changed since.
"""

import ast
import gc
import os
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from importlib.util import resolve_name
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

from trimnorm.common.fingerprints import digest_file
from trimnorm.common.user_code import UserFunction, is_reference
from trimnorm.study.store.records import Trial

# Each file's spec, digest and imports when first seen. A module runs that code until it is
# reloaded, which gives it another spec.
_seen: dict[Path, tuple[object, str, list[str]]] = {}


def imported_files(trial: Trial) -> dict[str, str]:
    """The digest of each that is loaded by now, by its path from the study's."""
    config, base = trial.config, Path(trial.base)
    given = config.data.name, config.model.name, config.model.loss, config.norm.norm
    digests: dict[Path, str] = {}
    for reference in *given, *trial.metric_functions.values():
        if reference and is_reference(reference):
            digests |= _imported_by(UserFunction("function", reference, base))
    return {os.path.relpath(file, base): digest for file, digest in sorted(digests.items())}


def _imported_by(function: UserFunction) -> dict[Path, str]:
    waiting, digests = {function.module, *_modules_named(function.load())}, {}
    while waiting:
        module = sys.modules.get(waiting.pop())
        if module and (file := _users_file(module)) and file not in digests:
            if file not in _seen or _seen[file][0] is not module.__spec__:
                _seen[file] = module.__spec__, digest_file(file), list(_imports(module, file))
            _, digests[file], names = _seen[file]
            waiting.update(names)
    named_after = _users_file(sys.modules.get(function.module))
    return {file: digest for file, digest in digests.items() if file != named_after}


def _users_file(module: ModuleType | None) -> Path | None:
    if module is None or module.__name__.partition(".")[0] in ("__main__", "trimnorm"):
        return None
    file = Path(getattr(module, "__file__", None) or "")
    installed = {"site-packages", "dist-packages"} & set(file.parts)
    if installed or file.is_relative_to(sysconfig.get_path("stdlib")):
        return None
    return file.absolute() if file.suffix == ".py" and file.is_file() else None


def _imports(module: ModuleType, file: Path) -> Iterator[str]:
    """Every name that may be a module's."""
    nodes: list[ast.AST] = []
    with suppress(SyntaxError):  # in the middle of an edit
        nodes += ast.walk(ast.parse(file.read_bytes()))
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            with suppress(ImportError):  # a relative one outside any package
                origin = resolve_name("." * node.level + (node.module or ""), module.__package__)
                yield from (origin, *(f"{origin}.{alias.name}" for alias in node.names))


def _modules_named(function: Any) -> Iterator[str]:
    """Follows what a notebook has defined, up to what it has imported."""
    waiting, seen = [function], {}
    while waiting:
        value = waiting.pop()
        if id(value) in seen or not gc.is_tracked(value):
            continue
        seen[id(value)] = value
        if isinstance(value, ModuleType):
            yield value.__name__
        elif isinstance(value, FunctionType | type) and value.__module__ != "__main__":
            yield value.__module__
            waiting.append(getattr(value, "__closure__", None))  # as a decorator's
        elif isinstance(value, FunctionType):
            waiting += [value.__globals__.get(name) for name in _names(value.__code__)]
            waiting += [value.__closure__, value.__defaults__, value.__kwdefaults__]
        else:
            waiting += gc.get_referents(value)


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names(inner)
