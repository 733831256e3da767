"""The memory, threads and temporary files of an import."""

import mmap
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import IO, TypeVar

import numpy as np
import pyarrow as pa

from distkge.importing.pipeline.arrays import bin_order
from distkge.support.ahead import ahead
from distkge.support.console import progress

T = TypeVar("T")
R = TypeVar("R")
HASH_BITS = 12
HASH_BINS = 1 << HASH_BITS
MAX_THREADS = 8
GROWTH = 16  # a piece, its temporaries and the allocators' slack, over the piece's own bytes


def hash_bins(hashes: np.ndarray) -> np.ndarray:
    return (hashes >> np.uint64(64 - HASH_BITS)).astype(np.uint16)


@dataclass(frozen=True)
class _Run:
    """One batch in a spill file, sorted by bin."""

    offset: int
    size: int
    starts: np.ndarray


class Spill:
    """Rows in numbered bins, in a file with no name, which not even a killed import leaves."""

    def __init__(self, file: IO[bytes], bins: int) -> None:
        self.file = file
        self.bins = bins
        self.runs: list[_Run] = []
        self._bytes = np.zeros(bins)
        self._lock = threading.Lock()

    def add(self, batch: pa.RecordBatch, bins: np.ndarray | None = None) -> int:
        """Store rows, from any thread, and return the number of their run."""
        starts = np.array([0, len(batch)])
        if bins is not None and (bins[1:] >= bins[:-1]).all():
            starts = np.searchsorted(bins, np.arange(self.bins + 1))
        elif bins is not None:
            order, starts = bin_order(bins, self.bins)
            batch = batch.take(order)
        message = batch.serialize()
        with self._lock:
            self._schema = batch.schema
            offset = self.file.tell() + -self.file.tell() % mmap.ALLOCATIONGRANULARITY
            self.file.seek(offset)
            self.file.write(message)
            self.file.flush()
            self._bytes += np.diff(starts) * (len(message) / max(len(batch), 1))
            self.runs.append(_Run(offset, len(message), starts.astype(np.int32)))
            return len(self.runs) - 1

    def run(self, number: int) -> pa.RecordBatch:
        """The rows of one call of `add`."""
        run = self.runs[number]
        view = mmap.mmap(self.file.fileno(), run.size, offset=run.offset, access=mmap.ACCESS_READ)
        return pa.ipc.read_record_batch(pa.py_buffer(view), self._schema)

    def read(self, bins: range) -> pa.RecordBatch:
        """The rows of some bins, in any order."""
        pieces = []
        for number, run in enumerate(self.runs):
            start, stop = run.starts[bins.start], run.starts[bins.stop]
            if start < stop:
                # Copied at once, so that only one run is mapped at a time.
                pieces.append(pa.concat_batches([self.run(number)[start:stop]]))
        return pa.concat_batches(pieces)

    def groups(self, size: Callable[[float], float]) -> list[range]:
        """Ranges of bins that hold all the rows, each of about `size(total)` bytes."""
        filled = np.flatnonzero(self._bytes)
        before = np.cumsum(self._bytes) - self._bytes
        _, firsts = np.unique(before[filled] // size(self._bytes.sum()), return_index=True)
        bounds = [*filled[firsts].tolist(), self.bins]
        return [range(bounds[index], bounds[index + 1]) for index in range(len(firsts))]

    def close(self) -> None:
        self.file.close()


class Workspace(ExitStack):
    def __init__(self, memory: int, folder: str | None) -> None:
        super().__init__()
        self.memory = memory
        self.folder = folder
        self.threads = min(pa.cpu_count(), MAX_THREADS)
        self._files = self.enter_context(ExitStack())  # closed after the threads have ended
        self._pool = ThreadPoolExecutor(self.threads)
        self.callback(self._pool.shutdown, cancel_futures=True)

    def piece_bytes(self, total: float) -> float:
        """Small pieces keep threads busy and caches warm; large ones keep the reads few."""
        return min(self.memory / (GROWTH * (self.threads + 1)), max(total / 32, 4e6))

    def spill(self, bins: int = 1) -> Spill:
        return Spill(self._files.enter_context(tempfile.TemporaryFile(dir=self.folder)), bins)

    def map(self, work: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
        """Results in order, with few enough items under way to stay within the memory."""
        return ahead((partial(work, item) for item in items), self._pool, self.threads)

    def sweep(self, label: str, work: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
        """`map` with a progress bar."""
        items = list(items)
        with progress(label, len(items), "pieces") as advance:
            for result in self.map(work, items):
                yield result
                advance(1)
        pa.default_memory_pool().release_unused()

    def drain(self, label: str, work: Callable[[pa.RecordBatch], R], spill: Spill) -> Iterator[R]:
        """Work through a spill in bin order, then free its disk space."""
        groups = spill.groups(self.piece_bytes)
        yield from self.sweep(label, lambda bins: work(spill.read(bins)), groups)
        spill.close()
