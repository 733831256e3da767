"""Runs work on threads, ahead of the loop that needs its results."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future
from typing import TypeVar

T = TypeVar("T")


def ahead(tasks: Iterable[Callable[[], T]], pool: Executor, depth: int) -> Iterator[T]:
    """Results in order, with up to `depth` later tasks under way.

    `tasks` itself advances on the caller's thread, and at points that do not depend on timing.
    """
    running: deque[Future[T]] = deque()
    for task in tasks:
        running.append(pool.submit(task))
        if len(running) > depth:
            yield running.popleft().result()
    while running:
        yield running.popleft().result()
