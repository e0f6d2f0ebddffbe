"""Turning Ctrl-C and SIGTERM into a request to stop at the next safe point."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def deferred_interrupts(saving: bool) -> Iterator[threading.Event]:
    fate = ", to save it" if saving else "; this training cannot be resumed"
    message = f"\nStopping after this step{fate}. Interrupt again to stop at once.\n".encode()
    asked = threading.Event()
    if threading.current_thread() is not threading.main_thread():
        yield asked
        return

    def ask(*_: object) -> None:
        if asked.is_set():
            raise KeyboardInterrupt
        asked.set()
        os.write(2, message)  # a buffered stream may be in the middle of a write

    previous = {number: signal.signal(number, ask) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield asked
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
