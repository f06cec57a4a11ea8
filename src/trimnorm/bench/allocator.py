"""Timing without page faults, as under an allocator that keeps its memory."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from malloc.h


def keep_freed_memory() -> bool:
    """Stop glibc from handing memory back, for the rest of this process. False without glibc.

    Otherwise each large tensor starts with a page fault for every 4 KiB, which takes longer than
    any kernel here, and which trainers avoid with tcmalloc or jemalloc.
    """
    if platform.libc_ver()[0] != "glibc":
        return False
    mallopt = ctypes.CDLL(None).mallopt
    return bool(mallopt(_M_MMAP_MAX, 0) and mallopt(_M_TRIM_THRESHOLD, -1))
