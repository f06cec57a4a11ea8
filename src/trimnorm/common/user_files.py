"""A user's own Python files: which of them a module imports, and whether one has been edited."""

import ast
import hashlib
import importlib.util
import inspect
import logging
import marshal
import os
import re
import sys
import time
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from trimnorm.common.user_code import file_of, find_module, is_installed
from trimnorm.errors import UserError

# A file that uses one of these may run any file beside it.
_DYNAMIC_IMPORTS = {
    "import_module",
    "__import__",
    "spec_from_file_location",
    "run_module",
    "run_path",
    "exec",
}
_MANGLED = re.compile(r"__\w*(?<!__)")  # a class stores such a method under another name
_PLAIN = str, bool, int, float, tuple, list, dict
_NOT_CONSTANT = ast.Call, ast.Lambda, ast.comprehension, ast.NamedExpr, ast.Set
# When this program began, near enough: torch and IPython import logging before any user's module.
_STARTED = time.time() - logging.makeLogRecord({}).relativeCreated / 1000


@dataclass(frozen=True, eq=False)
class UserFile:
    """One module's file, as it is on the disk now."""

    name: str
    path: Path
    digest: str
    tree: ast.Module | None  # None if it is installed, compiled, or not valid Python

    @cached_property
    def code(self) -> CodeType:
        """What `tree` compiles to."""
        return compile(self.tree or "", self.path, "exec", dont_inherit=True)

    @property
    def module(self) -> ModuleType | None:
        """The module that was loaded from this file, if there is one."""
        candidates = sys.modules.get(self.name), sys.modules["__main__"]
        return next((module for module in candidates if file_of(module) == self.path), None)


# For each loaded file: its module's spec, which a reload replaces, and the digests that it and
# the files that it copied names from had when it ran.
_loaded: dict[Path, tuple[object, dict[Path, str]]] = {}


def digest_source(path: Path) -> str:
    """Digest a file of code, whatever its line endings. A missing file gives ""."""
    try:
        return hashlib.sha256(path.read_bytes().replace(b"\r\n", b"\n")).hexdigest()
    except OSError:
        return ""


def locate(name: str) -> list[tuple[str, Path]]:
    """Return the user's files that `import name` runs, each with its module's name."""
    package = name.partition(".")[0]
    if package in ("", "__main__", "trimnorm", "torch"):
        return []
    try:
        top = importlib.util.find_spec(package)
    except (ImportError, ValueError):  # a module that was made by hand has no spec
        return []
    found = []
    for length in range(1, name.count(".") + 2):
        prefix = ".".join(name.split(".")[:length])
        spec = find_module(prefix, top)
        if spec and spec.origin and spec.has_location:
            if is_installed(path := Path(spec.origin).resolve()):
                break
            found.append((prefix, path))
    return found


def files_below(folder: Path, package: str) -> Iterator[tuple[str, Path]]:
    """Yield every module that could be imported from a folder, with its name under `package`."""
    for parent, folders, names in os.walk(folder):
        folders[:] = filter(str.isidentifier, folders)
        for path in (Path(parent, name) for name in names if name.endswith(".py")):
            parts = path.relative_to(folder).with_suffix("").parts
            name = ".".join(part for part in (package, *parts) if part not in ("", "__init__"))
            if not is_installed(path.resolve()):
                yield name, path.resolve()


def with_imports(modules: Iterable[tuple[str, Path]]) -> list[UserFile]:
    """Read these files and all the user's files that they import, also from within functions."""
    pending, found = list(modules), {}
    while pending:
        name, path = pending.pop()
        if path in found:
            continue
        tree = None
        if path.suffix == ".py" and not is_installed(path):
            with suppress(SyntaxError, ValueError, OSError):
                tree = ast.parse(path.read_bytes())
        file = found[path] = UserFile(name, path, digest_source(path), tree)
        for node in ast.walk(tree) if tree else ():
            if isinstance(node, ast.Import):
                pending += (each for alias in node.names for each in locate(alias.name))
            elif isinstance(node, ast.ImportFrom):
                origin = _origin(node, file)
                pending += (each for a in node.names for each in locate(f"{origin}.{a.name}"))
            elif isinstance(node, ast.Call):
                called = getattr(node.func, "attr", None) or getattr(node.func, "id", None)
                if called in _DYNAMIC_IMPORTS:
                    pending += files_below(path.parent, _package(file))
                    for constant in (arg for arg in node.args if isinstance(arg, ast.Constant)):
                        pending += locate(str(constant.value))
    return sorted(found.values(), key=lambda file: (file.name, file.digest))


def note_loaded(files: list[UserFile], stale: Collection[UserFile] = ()) -> None:
    """Remember what these files held, for each one that has been imported or reloaded since.

    Args:
        files: those that a study's function uses.
        stale: those of them that are known to have held something else.
    """
    by_name = {file.name: file for file in files}
    for file in files:
        if (module := file.module) is None or file in stale or _is_noted(file, module):
            continue
        # `from other import X` copies a value, which reloading the other module leaves as it was.
        sources = [file]
        for source in sources:
            for node in source.tree.body if source.tree else ():
                other = by_name.get(_origin(node, source)) if type(node) is ast.ImportFrom else None
                if other and other not in sources:
                    sources.append(other)
        digests = {source.path: "" if source in stale else source.digest for source in sources}
        _loaded[file.path] = module.__spec__, digests


def check_unedited(files: list[UserFile], imported_before: set[str]) -> None:
    """Refuse if a loaded module is not what its file now holds: results are filed by the files.

    Args:
        files: those that a study's function uses.
        imported_before: the names in `sys.modules` before that function was loaded.
    """
    stale, importers = [], []
    for file in files:
        if (module := file.module) and _is_noted(file, module):
            if _loaded[file.path][1][file.path] != file.digest:
                stale.append(file)
        elif module and module.__name__ in imported_before and _differs_from_file(file, module):
            stale.append(file)
    note_loaded(files, stale)
    for file in files:
        if (module := file.module) and file not in stale:
            digests = _loaded[file.path][1]
            if any(digest_source(path) != digest for path, digest in digests.items()):
                importers.append(file)
    # To be reloaded after those that they import from, which have fewer sources.
    stale += sorted(importers, key=lambda file: len(_loaded[file.path][1]))
    if stale:
        raise UserError(
            f"{stale[0].path} has changed since it was imported, or a file that it imports from "
            "has, so this program would train the old code. Restart Python, or call "
            f"importlib.reload on {', then on '.join(file.name for file in stale)}"
        )


def overridden_names(file: UserFile) -> dict[str, object]:
    """Return the loaded module's functions, constants and defaults that are not as in its file.

    Either the caller has set them, or the file has been edited since the import. What is assigned
    twice, filled later or computed by a call cannot be compared without running the module again.
    """
    if file.tree is None or (module := file.module) is None:
        return {}
    compiled = set(nested_code(file.code))
    writes: Counter[str] = Counter()
    for node in ast.walk(file.tree):
        match node:
            case (
                ast.Name(name, ast.Store() | ast.Del())
                | ast.Subscript(ast.Name(name), _, ast.Store() | ast.Del())
                | ast.Attribute(ast.Name(name), "append" | "extend" | "add" | "update" | "pop")
            ):
                writes[name] += 1
    overridden: dict[str, object] = {}

    def compare(label: str, loaded: object, written: ast.expr) -> None:
        for part in ast.walk(written):
            if isinstance(part, _NOT_CONSTANT):
                return
            if isinstance(part, ast.Name) and writes[part.id] > 1:
                return
        with suppress(Exception):  # it may name what is no longer there
            code = compile(ast.Expression(written), "", "eval")
            # Twice, since a new object's repr may hold its address. An empty one is filled later.
            value, again = map(repr, [eval(code, vars(module)) for _ in range(2)])
            if value == again and value not in (repr(loaded), "[]", "{}"):
                overridden[label] = loaded

    scopes = [("", file.tree.body, dict(vars(module)))]
    for prefix, body, scope in scopes:
        for node in body:
            match node:
                case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, value):
                    # An enum or a named tuple puts an object of its own in a constant's place.
                    plain = not prefix or type(scope.get(name)) in _PLAIN
                    if value and plain and writes[name] == 1 and not name.startswith("__"):
                        compare(prefix + name, scope.get(name), value)
                case ast.ClassDef(name) if isinstance(scope.get(name), type) and not writes[name]:
                    scopes.append((f"{prefix}{name}.", node.body, dict(vars(scope[name]))))
                case ast.FunctionDef(name, args, _, decorators) if not _MANGLED.fullmatch(name):
                    stored: Any = scope.get(name)
                    found = inspect.unwrap(getattr(stored, "fget", stored))
                    first_line = decorators[0].lineno if decorators else node.lineno
                    if getattr(found, "__code__", None) not in compiled:
                        # A decorator or a base class may have put a library's object there.
                        may_be_wrapped = decorators or writes[name] or (prefix and name in scope)
                        home = getattr(found, "__globals__", {}).get("__name__")
                        if home in (module.__name__, "__main__") or not may_be_wrapped:
                            overridden[prefix + name] = found
                    elif found.__code__.co_firstlineno == first_line:
                        by_name = found.__kwdefaults__ or {}
                        loaded = *(found.__defaults__ or ()), *by_name.values()
                        defaults = filter(None, args.defaults + args.kw_defaults)
                        for index, pair in enumerate(zip(loaded, defaults, strict=False)):
                            compare(f"{prefix}{name}({index})", *pair)
    return overridden


def nested_code(code: CodeType) -> Iterator[CodeType]:
    """Yield this code, and that of every function, class and comprehension within it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


def _is_noted(file: UserFile, module: ModuleType) -> bool:
    return file.path in _loaded and _loaded[file.path][0] is module.__spec__


def _differs_from_file(file: UserFile, module: ModuleType) -> bool:
    """Compare a module that the user imported with its file, if that was written since we began."""
    written = max(file.path.stat().st_mtime, file.path.stat().st_ctime)
    if written < _STARTED or type(module.__loader__) is not SourceFileLoader:
        return False
    if file.tree is None:
        return True
    overridden = overridden_names(file).values()
    cached = Path(getattr(module, "__cached__", None) or "")
    if not cached.is_file() or sys.dont_write_bytecode:  # a container is more likely to be filled
        return any(not isinstance(value, list | dict) for value in overridden)
    # The import left what it compiled there, unless another program has imported the file since.
    return marshal.loads(cached.read_bytes()[16:]) != file.code or any(
        getattr(value, "__globals__", None) is vars(module) for value in overridden
    )


def _package(file: UserFile) -> str:
    return file.name if file.path.stem == "__init__" else file.name.rpartition(".")[0]


def _origin(node: ast.ImportFrom, file: UserFile) -> str:
    """Return the absolute name in `from NAME import ...`, or "" if it leads out of the package."""
    try:
        return importlib.util.resolve_name("." * node.level + (node.module or ""), _package(file))
    except ImportError:
        return ""
