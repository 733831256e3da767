"""The layout of a step's messages: flat, rank after rank, and for each rank table after table."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from distkge.parallel.group import Group
from distkge.parallel.pinning import upload
from distkge.tables.spec import TableSpec


@dataclass(frozen=True)
class Requests:
    """The rows of a table that a worker needs from the others, for a block of steps."""

    counts: np.ndarray  # int64 [steps, workers]
    rows: np.ndarray  # int32: rows of the owners' tables, by step and then by owner


class Places(NamedTuple):
    """Where a table's rows start in the messages. A gradient takes the place of its row."""

    asked: Tensor  # int64: of the inbox's rows
    served: Tensor  # int64: of those that others asked for
    served_rows: Tensor  # int32: which those are


class StepMessages(NamedTuple):
    asked: list[int]  # the values that come from each rank
    served: list[int]  # and that go to each
    places: dict[str, Places]


def agree(
    requests: dict[str, Requests], specs: dict[str, TableSpec], group: Group
) -> list[StepMessages]:
    """Collective: owners learn what a block will need. Counts are [steps, workers, tables]."""
    asked = np.stack([requests[name].counts for name in specs], -1)
    served = group.all_to_all(torch.from_numpy(asked.swapaxes(0, 1).copy())).numpy().swapaxes(0, 1)
    widths = np.array([spec.width for spec in specs.values()])

    def by_step(values: np.ndarray, counts: np.ndarray) -> tuple[Tensor, ...]:
        return upload(torch.from_numpy(values), group.device).split(counts.sum(1).tolist())

    places = {}
    for table, name in enumerate(specs):
        ours, theirs = asked[..., table], served[..., table]
        arrivals = torch.empty(int(theirs.sum()), dtype=torch.int32)
        by_owner = torch.from_numpy(_regroup(requests[name].rows, ours))
        group.exchange(by_owner, ours.sum(0).tolist(), arrivals, theirs.sum(0).tolist())()
        parts = (
            by_step(_starts(asked, widths, table), ours),
            by_step(_starts(served, widths, table), theirs),
            by_step(_regroup(arrivals.numpy(), theirs.T), theirs),
        )
        places[name] = list(map(Places, *parts))
    sizes = zip((asked @ widths).tolist(), (served @ widths).tolist(), strict=True)
    return [
        StepMessages(*both, {name: places[name][step] for name in specs})
        for step, both in enumerate(sizes)
    ]


def _starts(counts: np.ndarray, widths: np.ndarray, table: int) -> np.ndarray:
    """For each row of one table, by step and then by rank: its start in that step's message."""
    sizes = (counts * widths).reshape(len(counts), -1)
    firsts = (sizes.cumsum(1) - sizes).reshape(counts.shape)[..., table].ravel()
    runs, width = counts[..., table].ravel(), widths[table]
    return (firsts - width * (runs.cumsum() - runs)).repeat(runs) + width * np.arange(runs.sum())


def _regroup(values: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Runs of values with lengths counts[i, j], from the order (i, j) into the order (j, i)."""
    starts = (counts.cumsum().reshape(counts.shape) - counts).T.ravel()
    runs = counts.T.ravel()
    return values[(starts - (runs.cumsum() - runs)).repeat(runs) + np.arange(len(values))]
