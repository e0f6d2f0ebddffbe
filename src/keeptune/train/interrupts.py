"""Turning Ctrl-C and SIGTERM into a request to stop at the next safe point."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_MESSAGE = b"\nStopping after this step, to save it. Interrupt again to stop at once.\n"


@contextmanager
def deferred_interrupts() -> Iterator[threading.Event]:
    asked = threading.Event()
    if threading.current_thread() is not threading.main_thread():
        yield asked
        return

    def ask(*_: object) -> None:
        if asked.is_set():
            raise KeyboardInterrupt
        asked.set()
        os.write(2, _MESSAGE)  # a buffered stream may be in the middle of a write

    previous = {number: signal.signal(number, ask) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield asked
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
