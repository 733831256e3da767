"""Turns SIGTERM, SIGHUP and Ctrl-C into a request to save and stop. A second Ctrl-C is final."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

STOPPING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@contextmanager
def handling(react: Callable[[int], None]) -> Iterator[None]:
    """Call `react` with the number of each signal to stop. Under nohup, SIGHUP stays ignored."""
    on_main = threading.current_thread() is threading.main_thread()  # only it can have handlers
    ignored = [signal.SIGHUP] * (signal.getsignal(signal.SIGHUP) == signal.SIG_IGN)
    numbers = [number for number in STOPPING if on_main and number not in ignored]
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
