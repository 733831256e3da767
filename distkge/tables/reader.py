"""A table whose rows are spread over the workers, live or saved, as its readers see it."""

from collections.abc import Iterator
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from distkge.parallel.group import Group
from distkge.tables.memory import zeros


class TableReader(Protocol):
    count: int
    width: int

    def spans(self) -> list[range]:
        """The ids that this worker answers for, in pieces small enough to read at once."""

    def read(self, span: range) -> Tensor:
        """The embeddings of one of the spans."""

    def peek(self, span: range, places: np.ndarray) -> Tensor:
        """Some of those, for a caller that will read the whole span too."""


class ResidentTable:
    """All the rows in one tensor, on the host or on a card."""

    def __init__(self, values: Tensor) -> None:
        self.values, (self.count, self.width) = values, values.shape

    @classmethod
    def of(cls, rows: TableReader, device: torch.device) -> "ResidentTable":
        values = zeros(
            rows.count, rows.width, like=torch.empty(0, dtype=torch.float32, device=device)
        )
        for span in rows.spans():
            values[span.start : span.stop] = rows.read(span)
        return cls(values)

    def spans(self) -> list[range]:
        return [range(self.count)]

    def read(self, span: range) -> Tensor:
        return self.values[span.start : span.stop]

    def peek(self, span: range, places: np.ndarray) -> Tensor:
        return self.read(span)[torch.from_numpy(places)]


class ExtendedTable:
    """A table, followed by some more rows."""

    def __init__(self, table: TableReader, more: Tensor) -> None:
        self._table, self._more = table, more
        self.count, self.width = table.count + len(more), table.width

    def spans(self) -> list[range]:
        return [*self._table.spans(), range(self._table.count, self.count)]

    def read(self, span: range) -> Tensor:
        return self._more if span.start == self._table.count else self._table.read(span)

    def peek(self, span: range, places: np.ndarray) -> Tensor:
        return (
            self._more[places]
            if span.start == self._table.count
            else self._table.peek(span, places)
        )


def cut(ids: range, step: int) -> Iterator[range]:
    return (ids[start : start + step] for start in range(0, len(ids), step))


def overlap(a: range, b: range) -> range:
    return range(max(a.start, b.start), min(a.stop, b.stop))


def look_up(rows: TableReader, ids: np.ndarray, group: Group, swept: bool = False) -> Tensor:
    """The embeddings of the ids, which are the same on every worker, on the group's device.

    If the whole table is to be `swept` afterwards, damage will show then, and a peek will do.
    """
    wanted, places = np.unique(ids, return_inverse=True)
    found = torch.zeros(len(wanted), rows.width, dtype=torch.float32, device=group.device)
    for span in rows.spans():
        first, last = np.searchsorted(wanted, [span.start, span.stop])
        if first < last:
            at = wanted[first:last] - span.start
            found[first:last] = (
                rows.peek(span, at) if swept else rows.read(span)[torch.from_numpy(at)]
            )
    found = group.sum(found)
    return found[torch.from_numpy(places)]
