"""Keeps the partitions that do not fit on the device: in host memory first, then on local disk."""

import os
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch
from torch import Tensor

from distkge.parallel.pinning import pin_in_place, unpin
from distkge.parallel.schedule import Partitioning

PIECE = 1 << 23  # bytes that pass through the host at once

Area = dict[int, Tensor]  # rows on the device, by part: their values, their state, or both


class RowSpan(NamedTuple):
    """Consecutive rows of a worker's partition `local`, and where an area has the first of them."""

    local: int
    rows: range
    at: int

    def part(self, rows: range) -> "RowSpan":
        return RowSpan(self.local, rows, self.at + rows.start - self.rows.start)

    def of(self, values: Tensor) -> Tensor:
        return values[self.at : self.at + len(self.rows)]


class Parking:
    """A partition has all its values, then all its state.

    The file has no name, so that even a killed job leaves nothing.
    """

    def __init__(
        self, layout: Partitioning, widths: tuple[int, int], in_memory: int, folder: str, pin: bool
    ) -> None:
        self._capacity, self._widths, self._folder = layout.capacity, widths, folder
        self._memory = torch.empty(in_memory, layout.capacity * sum(widths), dtype=torch.float32)
        self._file = tempfile.TemporaryFile(dir=folder) if layout.per_worker > in_memory else None  # noqa: SIM115
        self._reader = ThreadPoolExecutor(1)
        self._is_pinned = bool(in_memory) and pin and pin_in_place(self._memory)

    def read(self, span: RowSpan, area: Area) -> None:
        for start, out in self._parts(span, area):
            if span.local < len(self._memory):
                out.copy_(self._memory[span.local, start : start + len(out)])
            else:
                self._read_file(self._offset(span.local, start), out)

    def write(self, span: RowSpan, area: Area) -> None:
        for start, values in self._parts(span, area):
            if span.local < len(self._memory):
                self._memory[span.local, start : start + len(values)] = values
            else:
                self._write_file(self._offset(span.local, start), values)

    def prefetch(self, span: RowSpan, area: Area) -> None:
        """Have the system read ahead into its cache, which is coherent with later writes."""
        if span.local >= len(self._memory) and hasattr(os, "posix_fadvise"):
            for start, out in self._parts(span, area):
                self._reader.submit(self._advise, self._offset(span.local, start), out.nbytes)

    def close(self) -> None:
        self._reader.shutdown(cancel_futures=True)
        if self._file:
            self._file.close()
        if self._is_pinned:
            unpin(self._memory)

    def _parts(self, span: RowSpan, area: Area) -> Iterator[tuple[int, Tensor]]:
        """Each part's first float in the partition, and its floats in the area."""
        for part, values in area.items():
            if width := self._widths[part]:
                start = self._capacity * sum(self._widths[:part]) + span.rows.start * width
                yield start, span.of(values).view(-1)

    def _read_file(self, at: int, out: Tensor) -> None:
        for piece in out.split(PIECE // 4):
            host = piece if piece.is_cpu else self._memory.new_empty(len(piece))
            if os.preadv(self._descriptor(), [host.numpy().data], at) != host.nbytes:
                raise OSError(f"the parked partitions in {self._folder} were cut off")
            piece.copy_(host)
            at += host.nbytes

    def _write_file(self, at: int, values: Tensor) -> None:
        for piece in values.split(PIECE // 4):
            left = piece.cpu().numpy().data.cast("B")
            while left:
                try:
                    written = os.pwrite(self._descriptor(), left, at)
                except OSError as error:
                    cause = f"{error.strerror}, parking partitions; choose another --scratch"
                    raise OSError(error.errno, cause, self._folder) from error
                left, at = left[written:], at + written

    def _advise(self, start: int, size: int) -> None:
        step = 1 << 17  # Linux reads no more for one call than its read-ahead size
        for at in range(start, start + size, step):
            os.posix_fadvise(self._descriptor(), at, step, os.POSIX_FADV_WILLNEED)

    def _offset(self, local: int, start: int) -> int:
        return 4 * ((local - len(self._memory)) * self._memory.shape[1] + start)

    def _descriptor(self) -> int:
        assert self._file
        return self._file.fileno()
