"""Child processes that end when their parent says so, or dies."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing import resource_tracker


@contextmanager
def children_deaf_to(*numbers: signal.Signals) -> Iterator[None]:
    """Block these signals in every process that is started within, even during its imports."""
    resource_tracker.ensure_running()  # first, since starting it would clear the mask
    unblocked = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, unblocked)


def end_with_parent() -> None:
    """End this process when its parent ends, so that after `kill -9` no trial stays locked."""
    parent = multiprocessing.parent_process()
    assert parent is not None

    def wait() -> None:
        parent.join()
        os._exit(1)

    threading.Thread(target=wait, daemon=True).start()
