"""Digest the source text behind a user's function, so that changed code never shares a result.

A function in a module stands for that file, and for every file of the user's that it imports. One
in a notebook or a script stands for its own text, and for the definitions and values that it names.
"""

import ast
import copyreg
import dis
import hashlib
import linecache
import pickle
import sys
import weakref
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, reduce
from pathlib import Path
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import torch

from trimnorm.common import user_files
from trimnorm.common.fingerprints import digest_values
from trimnorm.common.user_code import UserFunction, is_installed
from trimnorm.common.user_files import UserFile, nested_code
from trimnorm.errors import UserError

# Digests that differ from an earlier one only by what the functions themselves did to their
# globals while they ran, such as filling a cache. Each maps to that earlier one.
_after_running: dict[str, str] = {}


@dataclass(frozen=True)
class Code:
    """A function's digest, and the files that it covers."""

    function: UserFunction
    digest: str
    files: list[UserFile]


def digest_code(function: UserFunction) -> Code:
    """Load a function, and digest its code.

    Raises:
        UserError: if it cannot be loaded, or one of its files has changed since it was imported.
    """
    imported_before = set(sys.modules)
    if function.given is None:
        function.import_module()
        named = user_files.locate(function.module)
        if not function.module.startswith("torch."):  # or its loss would retrain on each upgrade
            named.append((function.module, function.source.resolve()))
    else:
        named = _SourceHasher(function).modules
    files = user_files.with_imports(named)
    user_files.check_unedited(files, imported_before)
    function.load()
    digest = _digest(function, files)
    return Code(function, _after_running.get(digest, digest), files)


def note_run(codes: Iterable[Code]) -> None:
    """Record what running these functions has imported and changed, for the next sweep."""
    for code in codes:
        user_files.note_loaded(code.files)
        _after_running[_digest(code.function, code.files)] = code.digest


def _digest(function: UserFunction, files: list[UserFile]) -> str:
    hasher = _SourceHasher(function)
    for file in files:  # by name, not by path, so that a study can move
        hasher.clear_memo()
        hasher.dump([file.name, file.digest, user_files.overridden_names(file)])
    return hasher.hash.hexdigest()


class _SourceHasher(pickle.Pickler):
    """Pickles a function object into a hash, with source text for what `__main__` defines.

    What can be imported goes in by its name, and its module is noted in `modules`.
    """

    def __init__(self, function: UserFunction) -> None:
        self.hash, self.setting = hashlib.sha256(), function.setting
        self.modules: list[tuple[str, Path]] = []
        super().__init__(SimpleNamespace(write=self.hash.update), protocol=4)
        if not self._note_module_of(function.given):
            self.dump(function.given)

    def persistent_id(self, value: object) -> object:
        """Replace the values whose usual pickle differs from one process to the next."""
        if isinstance(value, set | frozenset):
            return sorted(value, key=repr)
        if not isinstance(value, torch.Tensor):
            return None
        empty = value.is_meta or torch.nn.parameter.is_lazy(value)
        return "no values" if empty else digest_values(value.resolve_conj())

    def reducer_override(self, value: object) -> Any:
        if value is list or type(value) in copyreg.dispatch_table:
            return NotImplemented
        parts: list[object]
        if isinstance(value, ModuleType):
            self.modules += user_files.locate(value.__name__)
            for folder in map(Path, vars(value).get("__path__", ())):  # any attribute may be used
                if value.__name__ != "trimnorm" and not is_installed(folder.resolve()):
                    self.modules += user_files.files_below(folder, value.__name__)
            parts = [value.__name__]
        elif self._note_module_of(value):
            parts = [f"{value.__module__}.{value.__qualname__}"]  # type: ignore[attr-defined]
        elif isinstance(value, FunctionType):
            parts = self._function_parts(value)
        elif isinstance(value, type):
            # Python's own notes there, such as the line number, are left out.
            members = {k: v for k, v in vars(value).items() if callable(v) or k[:2] != "__"}
            parts = [value.__qualname__, value.__bases__, members]
        else:
            try:
                reduced = value.__reduce_ex__(4)
            except Exception:  # a lock, an open file, a property: each raises its own
                reduced = None
            if isinstance(reduced, tuple):
                return reduced
            wrapped = [getattr(value, name, None) for name in ("__wrapped__", "fget", "fset")]
            opaque = reduced is None and not any(wrapped) and not isinstance(value, weakref.ref)
            if opaque and callable(value):
                raise UserError(
                    f"{self.setting} uses a {type(value).__name__}, whose code cannot be read to "
                    "tell whether it has changed; define it in a module, and import that"
                )
            parts = [type(value).__qualname__, reduced, wrapped]
        return list, (), None, iter(parts)  # in this form, the parts may refer back to the value

    def _note_module_of(self, value: object) -> bool:
        """Return whether a function or a class can be imported by its name."""
        module, name = getattr(value, "__module__", None), getattr(value, "__qualname__", None)
        if not (isinstance(module, str) and isinstance(name, str) and _is_imported(module)):
            return False
        found = reduce(
            lambda at, part: getattr(at, part, None), name.split("."), sys.modules.get(module)
        )
        if found is not value and not (module == "builtins" and isinstance(value, type)):
            return False
        self.modules += user_files.locate(module)
        return True

    def _function_parts(self, function: FunctionType) -> list[object]:
        scope, named, imported = function.__globals__, {}, ""
        module = scope.get("__name__", "__main__")
        if _is_imported(module) and vars(sys.modules[module]) is scope:
            self.modules += user_files.locate(module)  # its file stands for its globals
        else:
            for code in nested_code(function.__code__):
                for step in dis.get_instructions(code):
                    if step.opname in ("LOAD_GLOBAL", "LOAD_NAME") and step.argval in scope:
                        named[step.argval] = scope[step.argval]
                    elif step.opname == "IMPORT_NAME":
                        self.modules += user_files.locate(imported := step.argval)
                    elif step.opname == "IMPORT_FROM":
                        self.modules += user_files.locate(f"{imported}.{step.argval}")
        closure = []
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # not yet assigned
                closure.append(cell.cell_contents)
        defaults = function.__defaults__, function.__kwdefaults__
        return [_source_of(function.__code__), defaults, closure, named, vars(function)]


def _is_imported(module: str) -> bool:
    """Tell a module that an import made from `__main__`, and from one that was made by hand."""
    top = sys.modules.get(module.partition(".")[0])
    return module != "__main__" and module in sys.modules and bool(getattr(top, "__spec__", None))


def _source_of(code: CodeType) -> object:
    """Return a function's text without its comments; or its bytecode, as after `exec`."""
    compiled, definitions = _parse(code.co_filename)
    nodes = definitions.get(code.co_firstlineno, [])
    if code in compiled and len(nodes) == 1:
        return ast.unparse(nodes[0])
    return [
        [each.co_code, each.co_exceptiontable, each.co_names, each.co_varnames, each.co_argcount]
        + [constant for constant in each.co_consts if not isinstance(constant, CodeType)]
        for each in nested_code(code)
    ]


@cache
def _parse(filename: str) -> tuple[set[CodeType], dict[int, list[ast.AST]]]:
    """Return what a script or a notebook's cell compiles to, and its functions by first line."""
    try:
        tree = ast.parse("".join(linecache.getlines(filename)))
        compiled = compile(tree, filename, "exec", dont_inherit=True)
    except (SyntaxError, ValueError):
        return set(), {}
    definitions: dict[int, list[ast.AST]] = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.Lambda):
            first = min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))
            definitions.setdefault(first, []).append(node)
    return set(nested_code(compiled)), definitions
