"""Holding Ctrl-C back until the work can be saved."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress


class Stopped(KeyboardInterrupt):
    """The work is saved. Leaving `deferred` with this delivers the signal."""


@contextmanager
def deferred() -> Iterator[list[int]]:
    """Note SIGINT or SIGTERM in the list, and deliver it on leaving. A second acts at once."""
    received: list[int] = []
    is_main = threading.current_thread() is threading.main_thread()
    before = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    before = {n: old for n, old in before.items() if is_main and old not in (None, signal.SIG_IGN)}

    def restore() -> None:
        for number, handler in before.items():
            signal.signal(number, handler)

    def collect(number: int, _: object) -> None:
        received.append(number)
        restore()

    for number in before:
        signal.signal(number, collect)
    try:
        with suppress(Stopped):
            yield received
    finally:
        restore()
    if received:
        signal.raise_signal(received[0])
        raise KeyboardInterrupt  # a handler that returns must not pass the work off as done
