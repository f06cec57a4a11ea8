"""A `module:function` reference: the only way in which a study file runs a user's code."""

import importlib
import importlib.util
import inspect
import re
import symtable
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from trimnorm.common.code_digest import digest_code
from trimnorm.common.fingerprints import digest_file
from trimnorm.common.names import existing_path, nearest
from trimnorm.errors import UserError

# The top-level modules imported from beside a study, each with the folder it came from.
_imported_from: dict[str, Path] = {}
# The digest that each module's file had when it last ran.
_ran_as: dict[Path, str] = {}


@dataclass
class _Caller:
    """What the program that runs a study has in memory."""

    modules: set[str] = field(default_factory=set)  # imported before, maybe from an older file
    functions: dict[str, Callable[..., Any]] = field(default_factory=dict)  # by reference
    digests: dict[str, str] = field(default_factory=dict)


_callers: list[_Caller] = []


@contextmanager
def callers_functions() -> Iterator[None]:
    """Within, a function in memory keeps its first digest, even if it changes what it names."""
    _callers.append(_Caller(set(sys.modules)))
    try:
        yield
    finally:
        _callers.pop()


def reference_to(function: Callable[..., Any], spare_name: str) -> str:
    """One that stands for this very object, until `callers_functions` ends."""
    module, name = getattr(function, "__module__", None), getattr(function, "__name__", "")
    known = _callers[-1].functions
    if getattr(sys.modules.get(module or ""), name, None) is not function:
        module, name = "__main__", name if name.isidentifier() else re.sub(r"\W", "_", spare_name)
        while (
            hasattr(sys.modules[module], name)
            or known.get(f"{module}:{name}", function) is not function
        ):
            name += "_"
    known[f"{module}:{name}"] = function
    return f"{module}:{name}"


def is_reference(name: str) -> bool:
    return ":" in name


class UserFunction:
    """Found without running anything.

    It is in the caller's memory, beside the study, in the working folder, or installed.
    """

    def __init__(self, key: str, reference: str, base: Path) -> None:
        self.setting = f'{key} "{reference}"'
        self.module, _, self.name = reference.rpartition(":")
        self._caller, self._reference = _callers[-1] if _callers else _Caller(), reference
        given = self._caller.functions.get(reference)
        self._live = self._in_main() if given is None else given
        if self._live is None:
            self._find(key, base)

    def _in_main(self) -> Callable[..., Any] | None:
        if self.module != "__main__":
            return None
        if not callable(function := getattr(sys.modules["__main__"], self.name, None)):
            raise UserError(
                f'{self.setting}: this program has no function "{self.name}". One from a notebook '
                "or a script can be used only there, once it is defined; to use it elsewhere, "
                "put it in a module"
            )
        return function

    def _find(self, key: str, base: Path) -> None:
        folders = [base.absolute(), Path.cwd()]
        if self.module.endswith(".py"):
            file = existing_path(key, self.module, base)
            self.module, folders = file.stem, [file.parent]
        if not all(self.module.split(".")) or not self.name.isidentifier():
            raise UserError(f'{self.setting} must have the form "module:function"')
        self.package = self.module.partition(".")[0]
        importlib.invalidate_caches()
        self.folder = next((f for f in folders if self._is_in(f)), None)
        self.source = self._find_source(folders[0])
        self._check_name()

    def fingerprint(self) -> str:
        if self._live is None:
            return digest_file(self.source) if self.source.is_file() else ""
        if self._reference not in self._caller.digests:
            self._caller.digests[self._reference] = digest_code(self._live)
        return self._caller.digests[self._reference]

    def load(self) -> Callable[..., Any]:
        if self._live is not None:
            return self._live
        function = getattr(self._module(), self.name, None)
        if not callable(function):
            raise UserError(f'{self.setting}: "{self.name}" in {self.source} is not a function')
        return function

    def call(self, arguments: dict[str, Any], offered: dict[str, Any] | None = None) -> Any:
        """Call it with `arguments`, and with those of `offered` that it has a parameter for."""
        function = self.load()
        signature = inspect.signature(function)
        wanted = {k: v for k, v in (offered or {}).items() if k in signature.parameters}
        try:
            signature.bind(**(wanted | arguments))
        except TypeError as error:
            raise UserError(f"{self.setting} takes {signature}: {error}; check its args") from error
        return function(**(wanted | arguments))

    def check_call(self, expected: str, positional: int, named: dict[str, Any]) -> None:
        """Refuse a function that cannot be called with that many arguments, and then these."""
        function = self.load()
        try:
            signature = inspect.signature(function)
        except ValueError:  # some that are written in C have none
            return
        try:
            signature.bind(*[None] * positional, **named)
        except TypeError as error:
            raise UserError(
                f"{self.setting} takes {signature}, but is called with {expected}: {error}"
            ) from error

    def _module(self) -> ModuleType:
        if self._is_file_of(sys.modules["__main__"]) and _callers:
            return sys.modules["__main__"]  # importing the script would run its sweep again
        if self.folder is not None:
            self._put_on_path(self.folder)
        unknown = self.folder and self.module in self._caller.modules & sys.modules.keys()
        try:
            module = importlib.import_module(self.module)
        except ImportError as error:
            raise UserError(f"{self.setting} cannot be imported: {error}") from error
        if not self._is_file_of(module):
            raise UserError(f"{self.setting}: another module has that name; rename {self.source}")
        # A trial is named after the file, so it must run what the file holds now.
        digest = self.fingerprint()
        ran_as = _ran_as.get(self.source, None if unknown else digest)
        if ran_as != digest and self.source.suffix == ".py":
            # Not importlib.reload, whose cache misses an edit within the same second.
            exec(compile(self.source.read_bytes(), self.source, "exec"), vars(module))
        _ran_as[self.source] = digest
        return module

    def _is_file_of(self, module: ModuleType) -> bool:
        return Path(getattr(module, "__file__", None) or "").resolve() == self.source.resolve()

    def _is_in(self, folder: Path) -> bool:
        spec = PathFinder.find_spec(self.package, [str(folder)])
        # A bare folder, such as data/, is a package only to a reference that goes into it.
        return spec is not None and (spec.origin is not None or self.module != self.package)

    def _find_source(self, base: Path) -> Path:
        if self.folder is None:
            installed = self.package not in _imported_from
            spec = importlib.util.find_spec(self.package) if installed else None
        else:
            spec = PathFinder.find_spec(self.package, [str(self.folder)])
        for part in self.module.split(".")[1:]:
            locations = spec.submodule_search_locations if spec else None
            spec = PathFinder.find_spec(part, list(locations or []))
        if spec is None or spec.origin is None:
            neighbours = sorted(path.stem for path in base.glob("*.py"))
            raise UserError(
                f'{self.setting}: no module "{self.module}" is in {base} or installed'
                f"{nearest(self.module, neighbours)}"
            )
        return Path(spec.origin)

    def _check_name(self) -> None:
        if self.source.suffix != ".py":
            return
        try:
            text = importlib.util.decode_source(self.source.read_bytes())
            names = symtable.symtable(text, str(self.source), "exec").get_identifiers()
        except (SyntaxError, ValueError) as error:
            raise UserError(
                f"{self.setting}: {self.source} is not valid Python: {error}"
            ) from error
        if self.name not in names and "__getattr__" not in names and "import *" not in text:
            raise UserError(
                f'{self.setting}: {self.source} has no "{self.name}"{nearest(self.name, names)}'
            )

    def _put_on_path(self, folder: Path) -> None:
        """It stays there, for the module's own imports and for workers that are spawned."""
        if _imported_from.get(self.package, folder) != folder:  # another study's, of the same name
            for name in [n for n in sys.modules if n.partition(".")[0] == self.package]:
                del sys.modules[name]
        if self.package not in sys.modules:
            _imported_from[self.package] = folder
            sys.path.insert(0, str(folder))
