"""Turns SIGTERM and Ctrl-C into a request to save and stop. A second Ctrl-C stops at once."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def handling(react: Callable[[int], None]) -> Iterator[None]:
    """Call `react` with the number of each SIGINT or SIGTERM."""
    on_main = threading.current_thread() is threading.main_thread()  # only it can have handlers
    numbers = (signal.SIGINT, signal.SIGTERM) if on_main else ()
    before = {number: signal.signal(number, lambda got, _: react(got)) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


class StopRequest:
    number = 0  # the signal, once one has come

    def __call__(self, number: int) -> None:
        if self.number == number == signal.SIGINT:
            raise KeyboardInterrupt
        self.number = number
