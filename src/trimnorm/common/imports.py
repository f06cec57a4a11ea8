"""Act once another library is imported, without importing it."""

import sys
import warnings
from collections.abc import Callable
from functools import partial
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def when_imported(name: str, action: Callable[[], None]) -> None:
    """Run `action` now if the module is loaded, and else as the last step of its import.

    If it fails, as with another release of that library, the import goes on, with a warning.
    """
    attempt = partial(_attempt, name, action)
    if sys.modules.get(name) is not None:
        attempt()
    else:
        sys.meta_path.insert(0, _Waiter(name, attempt))


def _attempt(name: str, action: Callable[[], None]) -> None:
    try:
        action()
    except Exception as error:
        warnings.warn(
            f"this release of {name} will not recognise filtered norms ({error!r}); "
            "call trimnorm.revert(model) before giving it a converted model",
            stacklevel=2,
        )


class _Waiter:
    """An import finder that finds one module, by asking the finders after it."""

    def __init__(self, name: str, action: Callable[[], None]) -> None:
        self.name, self.action = name, action

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name != self.name:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader, self.action)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, loader: Any, action: Callable[[], None]) -> None:
        self.loader, self.action = loader, action

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        module.__loader__ = module.__spec__.loader = self.loader  # leave no trace on the module
        self.loader.exec_module(module)
        self.action()
