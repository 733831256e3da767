"""A baseline that learns nothing: a candidate scores how often it answers the relation."""

import numpy as np

from distkge.data.answers import both_ways
from distkge.data.dataset import Dataset
from distkge.inference.ranking import Ranking

MERGE_EDGES = 1 << 22
MANY = 1.5  # answers to a query, on average, from which a side counts as N (Bordes et al., 2013)
LOW = 0xFFFFFFFF


class Popularity:
    def __init__(self, dataset: Dataset, most: int | None = None) -> None:
        """It counts all train edges, or every nth so as to count about the `most`."""
        self._dataset, stride = dataset, -(-dataset.sizes["train"] // most) if most else 1
        # Sorted keys, (direction << 32) + answer, and the edges of each.
        self._keys, self._counts = np.empty(0, np.int64), np.empty(0, np.int64)
        waiting: list[np.ndarray] = []
        for triples in dataset.stream("train"):
            queries = both_ways(triples[::stride], dataset.relations).astype(np.int64)
            waiting.append((queries[:, 1] << 32) + queries[:, 2])
            if sum(map(len, waiting)) > max(MERGE_EDGES, len(self._keys)):
                self._merge(waiting)
        self._merge(waiting)

    def relation_kinds(self) -> list[str]:
        """For each relation: 1-1, 1-N (a head has many tails), N-1 or N-N."""
        count = self._dataset.relations
        distinct = np.bincount(self._keys >> 32, minlength=2 * count).clip(min=1).reshape(2, count)
        many = self._dataset.relation_rows["edges"].to_numpy() / distinct >= MANY
        return [f"{'1N'[int(heads)]}-{'1N'[int(tails)]}" for heads, tails in many.T]

    def ranks(self, ranking: Ranking, candidates: np.ndarray | None = None) -> np.ndarray:
        """As `Ranking.ranks`, with no sweep. `candidates` has their number for each direction."""
        known, (_, directions, targets) = ranking.known, ranking.queries.astype(np.int64).T
        own = self._count(directions, targets)
        above, equal = _tally(self._keys - (self._keys & LOW) + self._counts, directions, own)
        total = self._dataset.entities if candidates is None else candidates[directions]
        equal = np.where(own, equal, total - above)  # all that are never an answer
        places = known.pairs >> 32
        counts = self._count(known.keys[places] % (2 * self._dataset.relations), known.pairs & LOW)
        known_above, known_equal = _tally((places << 32) + counts, ranking.places, own)
        return (1 + above - known_above + (equal - known_equal).clip(min=0) / 2).reshape(2, -1)

    def _count(self, directions: np.ndarray, ids: np.ndarray) -> np.ndarray:
        keys = (directions << 32) + ids
        places = np.searchsorted(self._keys, keys).clip(max=len(self._keys) - 1)
        return self._counts[places] * (self._keys[places] == keys)

    def _merge(self, waiting: list[np.ndarray]) -> None:
        keys, counts = np.unique(np.concatenate([self._keys[:0], *waiting]), return_counts=True)
        self._keys, places = np.unique(np.append(self._keys, keys), return_inverse=True)
        self._counts = np.bincount(places, np.append(self._counts, counts)).astype(np.int64)
        waiting.clear()


def _tally(
    items: np.ndarray, groups: np.ndarray, counts: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Among items of (group << 32) + count: each group's that are above its count, and equal."""
    items, keys = np.sort(items), (groups << 32) + counts
    first, last, end = (np.searchsorted(items, x) for x in (keys, keys + 1, groups + 1 << 32))
    return end - last, last - first
