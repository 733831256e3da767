"""Keeps the partitions that do not fit on the device: in host memory first, then on local disk."""

import os
import tempfile
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

PIECE = 1 << 23  # bytes that pass through the host at once


class Parking:
    """Equal places of float32. The file has no name, so that even a killed job leaves nothing."""

    def __init__(self, places: int, floats: int, in_memory: int, folder: str) -> None:
        self._floats, self._folder = floats, folder
        self._memory = torch.empty(in_memory, floats)
        self._file = tempfile.TemporaryFile(dir=folder) if places > in_memory else None  # noqa: SIM115
        self._reader = ThreadPoolExecutor(1)
        if in_memory and torch.cuda.is_initialized():
            # Locks these very pages: torch's pinned allocator would round up to a power of two.
            self._pin("cudaHostRegister", self._memory.nbytes, 0)

    def read(self, place: int, start: int, out: Tensor) -> None:
        out = out.view(-1)
        if place < len(self._memory):
            out.copy_(self._memory[place, start : start + len(out)])
            return
        for at, piece in self._pieces(place, start, out):
            host = torch.empty(len(piece)) if piece.is_cuda else piece
            if os.preadv(self._descriptor(), [host.numpy().data], at) != host.nbytes:
                raise OSError(f"the parked partitions in {self._folder} were cut off")
            piece.copy_(host)

    def write(self, place: int, start: int, values: Tensor) -> None:
        values = values.reshape(-1)
        if place < len(self._memory):
            self._memory[place, start : start + len(values)] = values
            return
        for at, piece in self._pieces(place, start, values):
            left = piece.cpu().numpy().data.cast("B")
            while left:
                try:
                    written = os.pwrite(self._descriptor(), left, at)
                except OSError as error:
                    cause = f"{error.strerror}, parking partitions; choose another --scratch"
                    raise OSError(error.errno, cause, self._folder) from error
                left, at = left[written:], at + written

    def prefetch(self, place: int, start: int, floats: int) -> None:
        """Have the system read ahead into its cache, which is coherent with later writes."""
        if place >= len(self._memory) and hasattr(os, "posix_fadvise"):
            self._reader.submit(self._advise, self._offset(place, start), 4 * floats)

    def close(self) -> None:
        self._reader.shutdown(cancel_futures=True)
        if self._file:
            self._file.close()
        if len(self._memory) and torch.cuda.is_initialized():
            self._pin("cudaHostUnregister")

    def _advise(self, start: int, size: int) -> None:
        step = 1 << 17  # Linux reads no more for one call than its read-ahead size
        for at in range(start, start + size, step):
            os.posix_fadvise(self._descriptor(), at, step, os.POSIX_FADV_WILLNEED)

    def _pieces(self, place: int, start: int, values: Tensor) -> list[tuple[int, Tensor]]:
        pieces = values.split(PIECE // 4) if len(values) else ()
        return [(self._offset(place, start) + i * PIECE, piece) for i, piece in enumerate(pieces)]

    def _offset(self, place: int, start: int) -> int:
        return 4 * ((place - len(self._memory)) * self._floats + start)

    def _descriptor(self) -> int:
        assert self._file
        return self._file.fileno()

    def _pin(self, call: str, *arguments: int) -> None:
        function = getattr(torch.cuda.cudart(), call)
        torch.cuda.check_error(int(function(self._memory.data_ptr(), *arguments)))
