"""What a table is, before any memory is given to it."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from distkge.optim import state_width
from distkge.parallel.schedule import Partitioning

PIECE_FLOATS = 1 << 22  # the size of what is read, sent or saved at once


@dataclass(frozen=True)
class TableSpec:
    layout: Partitioning  # of its ids over the workers, and of the rows on a device
    width: int
    optimizer: str
    lr: float
    init: Callable[[Tensor, float], None]  # fills rows, given the initial scale
    inbox: range  # rows of the device, for what a step fetches from other workers
    dtype: torch.dtype = torch.float32

    @property
    def widths(self) -> tuple[int, int]:
        """Of a row's values, and of its optimizer state."""
        return self.width, state_width(self.optimizer, self.width)

    @property
    def piece(self) -> int:
        """The rows that are read or saved at once."""
        return max(1, PIECE_FLOATS // max(self.widths))

    @property
    def row_bytes(self) -> int:
        return self.dtype.itemsize * sum(self.widths)

    @property
    def device_bytes(self) -> int:
        """The rows and their scratch slots; and the inbox, with its messages and gradients."""
        rows = self.layout.rows + self.layout.staging
        return (
            rows * (self.row_bytes + 4)
            + (6 * len(self.inbox) + 1) * self.dtype.itemsize * self.width
        )
