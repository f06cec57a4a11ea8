"""How this package's functions are compiled."""

import functools
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numba
from numba.core import event
from numba.extending import register_jitable

Function = Callable[..., object]

# Called only by other compiled code, which needs neither Python wrappers nor reference counts.
_OPTIONS: dict[str, object] = {
    "error_model": "numpy",
    "no_cpython_wrapper": True,
    "no_cfunc_wrapper": True,
    "_nrt": False,
}
# Unlike `njit`, this does not compile a function again for each constant that it is called with.
compiled: Callable[[Function], Callable] = register_jitable(**_OPTIONS)
inlined: Callable[[Function], Callable] = register_jitable(forceinline=True, **_OPTIONS)


def cached(compiler: Callable, *signature: object, **options: object) -> Callable[[Function], Any]:
    """Compile an entry point, and cache it on disk if a folder is writable."""

    def decorate(function: Function) -> object:
        try:
            return compiler(*signature, cache=True, **options)(function)
        except RuntimeError:
            return compiler(*signature, **options)(function)

    return decorate


class _Notice(event.Listener):
    def __init__(self, subject: str) -> None:
        self.subject, self.given = subject, False

    def on_start(self, _: event.Event) -> None:
        if not self.given:
            self.given = True
            print(
                f"trimnorm: compiling {self.subject}, which takes a few seconds; Numba caches them",
                file=sys.stderr,
            )

    def on_end(self, _: event.Event) -> None:
        pass


_notice_of = functools.cache(_Notice)


def announced(subject: str) -> AbstractContextManager[object]:
    """If Numba compiles inside this block, and does not just load, say so: once in a process."""
    return event.install_listener("numba:run_pass", _notice_of(subject))


# Python calls it on threads of its own. It may reorder its sums, but keeps infs and NaNs.
serial_kernel = cached(
    numba.njit, nogil=True, error_model="numpy", fastmath={"reassoc", "contract", "nsz"}
)
