"""A table whose rows are spread over the workers, live or saved, as its readers see it."""

from collections.abc import Iterator
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from distkge.parallel.group import Group


class TableReader(Protocol):
    count: int
    width: int

    def spans(self) -> list[range]:
        """The ids that this worker answers for, in pieces small enough to read at once."""

    def read(self, span: range) -> Tensor:
        """The embeddings of one of the spans."""

    def peek(self, span: range, places: np.ndarray) -> Tensor:
        """Some of those, for a caller that will read the whole span too."""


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
