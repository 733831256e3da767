"""Messages and progress, on stderr and through `logging`. In a job only rank 0 shows them."""

import logging
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache

from tqdm import tqdm

LOG = logging.getLogger("distkge")
LINE_SECONDS = 30  # between lines of progress, where stderr is no terminal
_silencers: list[None] = []


def speaks() -> bool:
    return os.environ.get("RANK", "0") == "0"


@contextmanager
def silenced(quiet: bool = True) -> Iterator[None]:
    """No messages or progress inside, from any thread."""
    _silencers.extend([None] * quiet)
    try:
        yield
    finally:
        del _silencers[:quiet]


def say(message: str) -> None:
    if speaks() and not _silencers:
        LOG.info("%s", message)
        if sys.stderr and not _is_logged_on_stderr():
            with suppress(OSError, ValueError):  # a terminal that has gone must not end the run
                tqdm.write(message, file=sys.stderr)


_say_first = cache(say)


def say_once(message: str) -> None:
    """A silenced message does not count as said."""
    if not _silencers:
        _say_first(message)


def joined(facts: Mapping[str, object]) -> str:
    return ", ".join(
        f"{k.replace('_', '-')} {f'{v:g}' if isinstance(v, float) else v}" for k, v in facts.items()
    )


@contextmanager
def progress(label: str, total: float | None, unit: str) -> Iterator[Callable[[float], object]]:
    """Yields a function that counts work done. A terminal gets a bar once it has taken 2 s."""
    if speaks() and not _silencers and _is_terminal():
        with tqdm(None, label, total, leave=False, unit=f" {unit}", unit_scale=True, delay=2) as x:
            yield x.update
        return
    done, said = 0.0, time.monotonic()

    def advance(count: float) -> None:
        nonlocal done, said
        done += count
        if time.monotonic() - said > LINE_SECONDS:
            said = time.monotonic()
            say(f"{label}: {done:,.0f} {unit}" + (f", {done / total:.0%}" if total else ""))

    yield advance


def _is_terminal() -> bool:
    return bool(sys.stderr) and not sys.stderr.closed and sys.stderr.isatty()


def _is_logged_on_stderr() -> bool:
    handlers = [*LOG.handlers, *logging.getLogger().handlers * LOG.propagate]
    return LOG.isEnabledFor(logging.INFO) and any(
        getattr(one, "stream", None) is sys.stderr and one.level <= logging.INFO for one in handlers
    )
