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


def run_in_threads(work: Callable[[int, int], Result], items: int, values: int) -> list[Result]:
    """Call `work(first, last)` on consecutive ranges of `items`, the first on this thread.

    `values` gives the job's cost, as the number of values whose tails take as long to measure.
    A small job is not worth a second thread.
    """
    threads = max(1, min(torch.get_num_threads(), items, values // VALUES_PER_THREAD))
    if threads == 1:
        return [work(0, items)]
    own, *others = pairwise(items * part // threads for part in range(threads + 1))
    futures = [_pool(os.getpid()).submit(work, *span) for span in others]
    return [work(*own), *(future.result() for future in futures)]


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """Return the pool of the process with this id; a forked child lacks its parent's threads."""
    return ThreadPoolExecutor(os.cpu_count(), "trimnorm-inspect")
