"""Ctrl-C and SIGTERM as one exception, which a training loop can put off until it has saved."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType


class Stopped(KeyboardInterrupt):
    """The sweep was interrupted by a signal."""

    def __init__(self, signal_number: int = signal.SIGTERM) -> None:
        super().__init__(signal_number)
        self.exit_code = 128 + signal_number


@contextmanager
def stop_at_once() -> Iterator[None]:
    """Raise `Stopped` on a signal. A repeated SIGTERM lets the cleanup finish."""
    stopping = False

    def stop(number: int, _: FrameType | None) -> None:
        nonlocal stopping
        if number == signal.SIGINT or not stopping:
            stopping = True
            raise Stopped(number)

    with _handling(stop):
        yield


@contextmanager
def stop_when_ready() -> Iterator[list[int]]:
    """Put off `Stopped` until the block ends, and yield the list of signals that have come so far.

    A second Ctrl-C does not wait.
    """
    received: list[int] = []

    def note(number: int, _: FrameType | None) -> None:
        if number == signal.SIGINT and number in received:
            raise Stopped(number)
        received.append(number)

    with _handling(note):
        try:
            yield received
        except Exception:
            # The same signal ends any process that a user's code has started, which
            # then looks like a crash.
            if not received:
                raise
    if received:
        raise Stopped(received[0])


@contextmanager
def _handling(handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    # Only the main thread is sent signals, or may set their handlers.
    in_main_thread = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if in_main_thread else ()
    previous = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, old_handler in previous.items():
            signal.signal(number, old_handler or signal.SIG_DFL)
