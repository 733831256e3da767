"""A checksum of an import's input, and of the options that affect the dataset."""

import hashlib
import json
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import contextmanager

from distkge.importing.options import FILES, ImportOptions
from distkge.importing.readers.files import File
from distkge.importing.readers.rows import Part
from distkge.importing.sources import Parts
from distkge.support.console import progress


def fingerprint_of(
    parts: Parts, options: ImportOptions, stop: threading.Event | None = None
) -> str:
    # Defaults are left out, so that a new option does not make every input look changed.
    chosen = {k: v for k, v in options.chosen().items() if k not in FILES}
    with progress("Checking input", None, "B") as advance:

        def checksum(part: Part) -> str:
            digest = hashlib.sha256()
            for piece in part.content():
                if stop and stop.is_set():
                    raise CancelledError
                digest.update(piece)
                advance(len(piece))
            return digest.hexdigest()

        content = {split: sorted(map(checksum, files)) for split, files in parts.items()}
    return hashlib.sha256(json.dumps([chosen, content], sort_keys=True).encode()).hexdigest()


@contextmanager
def fingerprinting(parts: Parts, options: ImportOptions) -> Iterator[Callable[[], str]]:
    """Take it beside the import, so that a bad line is reported without waiting for it."""
    every = [part for files in parts.values() for part in files]
    if not all(isinstance(part, File) and part.place.is_local for part in every):
        # On some file systems two readers of a file share one handle.
        fingerprint = fingerprint_of(parts, options)
        yield lambda: fingerprint
        return
    stop = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        try:
            yield pool.submit(fingerprint_of, parts, options, stop).result
        finally:
            stop.set()
