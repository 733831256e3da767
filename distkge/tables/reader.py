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


def cut(ids: range, step: int) -> Iterator[range]:
    return (ids[start : start + step] for start in range(0, len(ids), step))


def overlap(a: range, b: range) -> range:
    return range(max(a.start, b.start), min(a.stop, b.stop))


def look_up(rows: TableReader, ids: np.ndarray, group: Group) -> Tensor:
    """The embeddings of the ids, which are the same on every worker, on the group's device."""
    wanted, places = np.unique(ids, return_inverse=True)
    found = torch.zeros(len(wanted), rows.width, dtype=torch.float32, device=group.device)
    for span in rows.spans():
        first, last = np.searchsorted(wanted, [span.start, span.stop])
        if first < last:
            found[first:last] = rows.read(span)[torch.from_numpy(wanted[first:last] - span.start)]
    found = group.sum(found)
    return found[torch.from_numpy(places)]
