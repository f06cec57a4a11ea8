"""Plain threads, to share out the work of serial kernels that release the GIL.

Unlike Numba's own pool, this leaves torch's thread count alone and survives a fork.
"""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import pairwise
from typing import TypeVar

import torch

Result = TypeVar("Result")

VALUES_PER_THREAD = 1 << 16


def share_out(work: Callable[[int, int], Result], items: int, values: int) -> list[Result]:
    """Call `work(first, last)` on consecutive ranges of `items`, the first on this thread.

    The job costs as much as the tails of `values` values; a small one is not worth a thread.
    """
    threads = max(1, min(torch.get_num_threads(), items, values // VALUES_PER_THREAD))
    if threads == 1:
        return [work(0, items)]
    own, *others = pairwise(items * part // threads for part in range(threads + 1))
    futures = [_pool(os.getpid()).submit(work, *span) for span in others]
    return [work(*own), *(future.result() for future in futures)]


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), "trimnorm-inspect")
