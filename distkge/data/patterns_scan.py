"""Samples of a dataset's edges and paths, and joins against its stream, in bounded memory.

Only the premises of a rule are sampled. Conclusions are looked up in the whole training split,
so a sample loses no mirror and no closing edge. Each sampled row carries the number of rows
that it stands for, which is 1 wherever everything fits.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from distkge.data.dataset import NO_EDGES, Dataset
from distkge.data.keys import KeySet, expand
from distkge.support.console import progress


@dataclass(frozen=True)
class Sample:
    triples: np.ndarray  # int32 [n, 3]
    weights: np.ndarray  # float64 [n]


@dataclass(frozen=True)
class Paths:
    """Paths x → y → z, and the edges x → z that close them."""

    bodies: np.ndarray  # the pair key of each path's two relations
    weights: np.ndarray
    closed: np.ndarray  # for each closing edge, its path's index
    thirds: np.ndarray  # and its relation


class Links:
    """The distinct relations that link some pairs of entities."""

    def __init__(self, triples: np.ndarray) -> None:
        pairs = pair_keys(triples[:, 0], triples[:, 2])
        order = np.lexsort((triples[:, 1], pairs))
        pairs, relations = pairs[order], triples[order, 1]
        new = (np.diff(pairs, prepend=-1) != 0) | (np.diff(relations, prepend=-1) != 0)
        self._relations = relations[new]
        self._pairs = KeySet(pairs)
        self._starts = np.searchsorted(pairs[new], self._pairs.keys)
        self._counts = np.diff(self._starts, append=len(self._relations))

    def count(self, pairs: np.ndarray) -> int:
        return int(self._counts[self._pairs.find(pairs)[1]].sum())

    def join(self, pairs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each link of each pair, the pair's index and the link's relation."""
        rows, slots = self._pairs.find(pairs)
        owners, offsets = expand(self._counts[slots])
        return rows[owners], self._relations[self._starts[slots][owners] + offsets]


class Scanner:
    """Passes over a dataset that hold about `limit` edges. Self-loops are left out."""

    def __init__(self, dataset: Dataset, limit: int, seed: int) -> None:
        self.dataset = dataset
        self.limit = limit
        self.sampled = False
        self._rng = np.random.default_rng(seed)

    def edges(self, split: str) -> Sample:
        """A sample that thins the frequent relations and keeps the rare ones whole."""
        counts = np.zeros(self.dataset.relations, np.int64)
        for triples in self._stream(split):
            np.add.at(counts, triples[:, 1], 1)
        rates = self._allot(counts, np.ones(len(counts)), self.limit) / np.maximum(counts, 1)
        kept = [self._thin(triples, rates[triples[:, 1]]) for triples in self._stream(split)]
        triples = np.concatenate([NO_EDGES, *kept])
        return Sample(triples, 1 / rates[triples[:, 1]])

    def links(self, pairs: np.ndarray) -> Links:
        """Every training edge between the given pairs."""
        wanted = KeySet(pairs)
        found = [
            triples[wanted.find(pair_keys(triples[:, 0], triples[:, 2]))[0]]
            for triples in self._stream("train")
        ]
        return Links(np.concatenate([NO_EDGES, *found]))

    def paths(self, firsts: Sample, most_blocks: int) -> Iterator[Paths]:
        """Blocks of the paths that start with the given edges and do not end where they start."""
        seconds = self._edges_from(firsts.triples[:, 2])
        starts = np.searchsorted(seconds.triples[:, 0], firsts.triples[:, 2])
        fans = np.searchsorted(seconds.triples[:, 0], firsts.triples[:, 2], "right") - starts
        # Each block costs a pass over the graph, so a large graph gets one.
        blocks = np.clip(
            most_blocks * self.limit // max(self.dataset.sizes["train"], 1), 1, most_blocks
        )
        size = 2 * self.limit
        takes = self._allot(fans, np.ones(len(fans)), blocks * size).astype(np.int64)
        takes = np.maximum(takes, fans > 0)
        # At a hub, take evenly spaced edges from a random start: each has the same chance.
        strides = fans / np.maximum(takes, 1)
        phases = self._rng.integers(np.maximum(fans, 1))
        cuts = np.searchsorted(np.cumsum(takes), np.arange(size, takes.sum(), size), "right")
        for block in np.split(np.arange(len(fans)), cuts):
            owners, steps = expand(takes[block])
            one = block[owners]
            two = starts[one] + (phases[one] + steps * fans[one]) // takes[one]
            apart = firsts.triples[one, 0] != seconds.triples[two, 2]
            one, two = one[apart], two[apart]
            yield self._close(
                pair_keys(firsts.triples[one, 0], seconds.triples[two, 2]),
                pair_keys(firsts.triples[one, 1], seconds.triples[two, 1]),
                firsts.weights[one] * seconds.weights[two] * strides[one],
                budget=8 * self.limit // max(len(cuts) + 1, 2),
            )

    def _close(
        self, ends: np.ndarray, bodies: np.ndarray, weights: np.ndarray, budget: int
    ) -> Paths:
        """Find the closing edges. Many relations can link two hubs: then keep fewer paths."""
        links = self.links(ends)
        if (count := links.count(ends)) > budget:
            self.sampled = True
            kept = self._thin(np.arange(len(ends)), budget / count)
            ends, bodies, weights = ends[kept], bodies[kept], weights[kept] * count / budget
        return Paths(bodies, weights, *links.join(ends))

    def _edges_from(self, heads: np.ndarray) -> Sample:
        """A sample of the edges that leave these heads, sorted. A repeated head gets more."""
        wanted = KeySet(heads.astype(np.int64))
        degrees = np.zeros(len(wanted.keys), np.int64)
        for triples in self._stream("train"):
            np.add.at(degrees, wanted.find(triples[:, 0])[1], 1)
        demand = np.bincount(wanted.find(heads)[1])
        rates = self._allot(degrees, demand, 2 * self.limit) / np.maximum(degrees, 1)
        kept = [NO_EDGES]
        for triples in self._stream("train"):
            rows, slots = wanted.find(triples[:, 0])
            kept.append(self._thin(triples[rows], rates[slots]))
        triples = np.concatenate(kept)
        triples = triples[np.argsort(pair_keys(triples[:, 0], triples[:, 1]), kind="stable")]
        return Sample(triples, 1 / rates[wanted.find(triples[:, 0])[1]])

    def _allot(self, needs: np.ndarray, shares: np.ndarray, budget: int) -> np.ndarray:
        """Divide a budget by shares, giving no one more than they need."""
        if needs.sum() <= budget:
            return needs
        self.sampled = True
        low, high = 0.0, float(needs.max())
        for _ in range(40):
            level = (low + high) / 2
            over = np.minimum(needs, level * shares).sum() > budget
            low, high = (low, level) if over else (level, high)
        return np.minimum(needs, high * shares)

    def _thin(self, rows: np.ndarray, rates: np.ndarray | float) -> np.ndarray:
        return rows.compress(self._rng.random(len(rows)) < rates, axis=0)

    def _stream(self, split: str) -> Iterator[np.ndarray]:
        with progress("scanning", self.dataset.sizes[split], "edges") as advance:
            for triples in self.dataset.stream(split):
                apart = triples[:, 0] != triples[:, 2]
                yield triples if apart.all() else triples.compress(apart, axis=0)
                advance(len(triples))


def pair_keys(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """One int64 for each pair of 32-bit ids."""
    return first.astype(np.int64) << 32 | second


def split_keys(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return keys >> 32, keys & 0xFFFFFFFF
