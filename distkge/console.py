"""Messages and progress bars. They go to stderr, and under torchrun only rank 0 shows them."""

import os
import sys

from tqdm import tqdm


def speaks() -> bool:
    return os.environ.get("RANK", "0") == "0"


def say(message: str) -> None:
    if speaks():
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
