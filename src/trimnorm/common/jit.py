"""How this package's functions are compiled."""

from collections.abc import Callable
from typing import Any

import numba

# Called only by other compiled code, which needs neither Python wrappers nor reference counts.
_OPTIONS: dict[str, Any] = {
    "error_model": "numpy",
    "no_cpython_wrapper": True,
    "no_cfunc_wrapper": True,
    "_nrt": False,
}
compiled: Any = numba.njit(**_OPTIONS)
inlined: Any = numba.njit(forceinline=True, **_OPTIONS)


def cached(compiler: Any, *signature: Any, **options: Any) -> Callable[[Any], Any]:
    """For an entry point. Where no folder is writable, each process compiles it again."""

    def decorate(function: Any) -> Any:
        try:
            return compiler(*signature, cache=True, **options)(function)
        except RuntimeError:
            return compiler(*signature, **options)(function)

    return decorate


# Python calls it on threads of its own. It may reorder its sums, but keeps infs and NaNs.
serial_kernel = cached(
    numba.njit, nogil=True, error_model="numpy", fastmath={"reassoc", "contract", "nsz"}
)
