"""Adds up where the time goes."""

import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager


class Stopwatch:
    def __init__(self) -> None:
        self._seconds: Counter[str] = Counter()
        self._lock = threading.Lock()

    @contextmanager
    def __call__(self, phase: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        with self._lock:
            self._seconds[phase] += time.perf_counter() - started  # type: ignore[assignment]

    def seconds(self) -> dict[str, float]:
        with self._lock:
            return dict(self._seconds)

    def take(self) -> dict[str, float]:
        """The seconds in each phase since the last call."""
        with self._lock:
            seconds, self._seconds = self._seconds, Counter()
        return dict(seconds)
