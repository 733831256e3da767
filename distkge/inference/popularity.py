"""A baseline that learns nothing: a candidate scores how often it answers the relation."""

from types import ModuleType, SimpleNamespace

import numpy as np
import torch
from torch import Tensor

from distkge.data.answers import both_ways
from distkge.data.dataset import Dataset
from distkge.inference.plan import HOST_BLOCK
from distkge.inference.scoring import Visitor
from distkge.parallel.group import Group
from distkge.tables.reader import cut

MERGE_EDGES = 1 << 22
MANY = 1.5  # answers to a query, on average, from which a side counts as N (Bordes et al., 2013)


class Popularity:
    """Stands in for a `Scorer`, on one worker."""

    def __init__(self, dataset: Dataset, kernels: ModuleType) -> None:
        self._dataset, self.group = dataset, Group()
        self.kernels = kernels
        self.entities = SimpleNamespace(width=1, spans=lambda: [range(dataset.entities)])
        # Sorted keys, (direction << 32) + answer, and the edges of each.
        self._keys, self._counts = np.empty(0, np.int64), np.empty(0)
        waiting: list[np.ndarray] = []
        for triples in dataset.stream("train"):
            queries = both_ways(triples, dataset.relations).astype(np.int64)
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

    def passes(self, directions: np.ndarray) -> list[np.ndarray]:
        return [np.argsort(directions, kind="stable")]

    def ask(self, anchors: np.ndarray, directions: np.ndarray) -> np.ndarray:
        return directions.astype(np.int64)

    def paired(self, directions: np.ndarray, ids: np.ndarray) -> Tensor:
        keys = (directions << 32) + ids
        places = np.searchsorted(self._keys, keys).clip(max=len(self._keys) - 1)
        return torch.from_numpy(self._counts[places] * (self._keys[places] == keys)).float()

    def sweep(self, directions: np.ndarray, visit: Visitor) -> None:
        height, area = HOST_BLOCK
        for direction in np.unique(directions):
            members = range(*np.searchsorted(directions, [direction, direction + 1]))
            for ids in cut(range(self._dataset.entities), area // min(height, len(members))):
                start = (direction << 32) + ids.start
                first, last = np.searchsorted(self._keys, [start, start + len(ids)])
                scores = np.zeros(len(ids), np.float32)
                scores[self._keys[first:last] - start] = self._counts[first:last]
                for part in cut(members, height):
                    block = torch.from_numpy(np.tile(scores, (len(part), 1)))
                    visit(slice(part.start, part.stop), ids, block)

    def _merge(self, waiting: list[np.ndarray]) -> None:
        counts = np.append(self._counts, np.ones(sum(map(len, waiting))))
        self._keys, places = np.unique(np.concatenate([self._keys, *waiting]), return_inverse=True)
        self._counts = np.bincount(places, counts).astype(float)
        waiting.clear()
