"""A user's own Python files: which of them a module imports, and whether one has been edited."""

import ast
import hashlib
import importlib.util
import logging
import marshal
import os
import sys
import sysconfig
import time
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType, FunctionType, ModuleType

from trimnorm.common.user_code import file_of, find_module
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
# When this program began, near enough: torch and IPython import logging before any user's module.
_STARTED = time.time() - logging.makeLogRecord({}).relativeCreated / 1000


@dataclass(frozen=True, eq=False)
class UserFile:
    """One module's file, as it is on the disk now."""

    name: str
    path: Path
    digest: str
    tree: ast.Module | None  # None if it is compiled, or is not valid Python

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


def is_installed(path: Path) -> bool:
    """Tell the standard library and installed packages from a user's own files."""
    in_packages = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    return in_packages or path.is_relative_to(Path(sysconfig.get_path("stdlib")).resolve())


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


def overridden_constants(file: UserFile) -> dict[str, object]:
    """Return each `NAME = 0.1` of a file that has another value in its loaded module."""
    if file.tree is None or (module := file.module) is None:
        return {}
    # A name that the file assigns more than once is a variable, and any value of it is in order.
    assignments = Counter(
        node.id
        for node in ast.walk(file.tree)
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)
    )
    overridden = {}
    for node in file.tree.body:
        match node:
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, value) if (
                value and assignments[name] == 1
            ):
                with suppress(ValueError, TypeError):
                    written = ast.literal_eval(value)
                    hash(written)  # a list or a dict may have been filled since
                    if repr(loaded := vars(module).get(name)) != repr(written):
                        overridden[name] = loaded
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
    compiled = compile(file.path.read_bytes(), file.path, "exec", dont_inherit=True)
    now = {(code.co_qualname, code) for code in nested_code(compiled)}
    names = {name for name, _ in now}
    classes = (value for value in vars(module).values() if isinstance(value, type))
    for namespace in module, *classes:
        for value in vars(namespace).values():
            if type(value) is FunctionType and value.__globals__ is vars(module):
                code = value.__code__
                written_here = code.co_filename == module.__file__ and code.co_qualname in names
                if written_here and (code.co_qualname, code) not in now:
                    return True
    cached = Path(getattr(module, "__cached__", None) or "")
    if cached.is_file() and not sys.dont_write_bytecode:  # the import left what it compiled there
        return marshal.loads(cached.read_bytes()[16:]) != compiled
    return bool(overridden_constants(file))


def _package(file: UserFile) -> str:
    return file.name if file.path.stem == "__init__" else file.name.rpartition(".")[0]


def _origin(node: ast.ImportFrom, file: UserFile) -> str:
    """Return the absolute name in `from NAME import ...`, or "" if it leads out of the package."""
    try:
        return importlib.util.resolve_name("." * node.level + (node.module or ""), _package(file))
    except ImportError:
        return ""
