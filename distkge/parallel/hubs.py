"""Entities ranked by degree. That tells an edge's rarer end, and which entities are hubs."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from distkge.data.dataset import Dataset
from distkge.parallel.schedule import Partitioning
from distkge.support.jit import kernel

# While the table fits, the hubs are this share of the entities, and all with at least this degree.
HUB_SHARE, HUB_DEGREE = 1 / 32, 128
FEW_HUBS = 4096  # so many cost little memory or traffic, and a small graph needs a larger share
TOP_DEGREE = 1 << 20  # higher ones count as equal
NONE = np.empty(0, np.int32)


@dataclass(frozen=True)
class Hubs:
    ranks: np.ndarray  # int32 [entities], from 0 for the highest degree; empty if nothing needs it
    count: int
    rows: np.ndarray  # int32 [count], by rank: a hub's row on its owner, if partitions park
    own: np.ndarray  # the ids in this worker's hub rows, in order

    @classmethod
    def of(cls, dataset: Dataset, layout: Partitioning, worker: int) -> "Hubs":
        if layout.workers == 1 and not layout.sample:
            return NO_HUBS
        ranks = degree_ranks(dataset)
        if layout.sample:
            return cls._resident(ranks, layout, worker)
        busy = sum(int(np.count_nonzero(degrees >= HUB_DEGREE)) for degrees in _degrees(dataset))
        return cls(
            ranks, max(int(HUB_SHARE * layout.count), busy, least_hubs(layout.count)), NONE, NONE
        )

    @classmethod
    def _resident(cls, ranks: np.ndarray, layout: Partitioning, worker: int) -> "Hubs":
        """As many as every worker has room for."""
        count = min(layout.count, layout.hub_rows * layout.workers)
        ids = np.flatnonzero(ranks < count)
        owners = layout.partition_of(ids) % layout.workers  # type: ignore[arg-type]
        by_owner = [ids[owners == owner] for owner in range(layout.workers)]
        for held in by_owner:
            if len(held) > layout.hub_rows:
                count = min(count, int(np.partition(ranks[held], layout.hub_rows)[layout.hub_rows]))
        rows, by_owner = np.empty(count, np.int32), [x[ranks[x] < count] for x in by_owner]
        for held in by_owner:
            rows[ranks[held]] = layout.first_hub + np.arange(len(held))
        return cls(ranks, count, rows, by_owner[worker])


NO_HUBS = Hubs(NONE, 0, NONE, NONE)


def least_hubs(entities: int) -> int:
    return min(FEW_HUBS, entities // 3)


def degree_ranks(dataset: Dataset) -> np.ndarray:
    """int32 [entities]. Steps of the golden ratio break ties evenly over the partitions."""
    ranks = np.concatenate(list(_degrees(dataset)))
    steps = range(round(0.618034 * len(ranks)), 2 * len(ranks) + 1)
    _rank(ranks, next(step for step in steps if math.gcd(step, len(ranks)) == 1))
    return ranks


def _degrees(dataset: Dataset) -> Iterator[np.ndarray]:
    for piece in dataset.entity_rows(range(dataset.entities), ["degree"]):
        yield piece["degree"].to_numpy().clip(0, TOP_DEGREE).astype(np.int32)


def host_bytes(layout: Partitioning) -> int:
    """The most that `Hubs.of` takes."""
    return (
        8 * layout.count + 40 * layout.hub_rows * layout.workers
        if layout.workers > 1 or layout.sample
        else 0
    )


@kernel("void(i4[::1], i8)")
def _rank(degrees: np.ndarray, step: int) -> None:
    """Replace each degree by its rank: a counting sort, which takes the ids `step` apart."""
    following = np.zeros(TOP_DEGREE + 2, np.int64)
    for degree in degrees:
        following[degree] += 1
    above = 0
    for degree in range(TOP_DEGREE, -1, -1):
        following[degree], above = above, above + following[degree]
    one = 0
    for _ in range(len(degrees)):
        degree = degrees[one]
        degrees[one] = following[degree]
        following[degree] += 1
        one = (one + step) % len(degrees)
