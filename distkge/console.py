"""Messages and progress bars. They go to stderr, and under torchrun only rank 0 shows them."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from tqdm import tqdm

_quiet = ContextVar("quiet", default=False)


@contextmanager
def silenced() -> Iterator[None]:
    token = _quiet.set(True)
    try:
        yield
    finally:
        _quiet.reset(token)


def speaks() -> bool:
    return os.environ.get("RANK", "0") == "0"


def say(message: str) -> None:
    if speaks() and not _quiet.get():
        tqdm.write(message, file=sys.stderr)


def progress(label: str, total: float | None, unit: str) -> tqdm:
    """A bar that appears once the work has taken two seconds, and is sparse in a log file."""
    interval = 0.2 if sys.stderr.isatty() else 30
    return tqdm(
        desc=label,
        total=total,
        unit=f" {unit}",
        unit_scale=True,
        leave=False,
        delay=max(2, interval),
        mininterval=interval,
        maxinterval=max(10, interval),
        disable=not speaks(),
    )
