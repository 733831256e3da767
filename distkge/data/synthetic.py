"""Skewed random graphs of any shape, written straight to a dataset, for benchmarks.

An edge's head, relation and tail are independent, each of rank count * u^3 for a uniform u.
So there is nothing to learn, a triple may repeat, and a rare entity may have no edge.
"""

import itertools
import math
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from distkge.data.dataset import SPLITS, TEXT, Dataset, Edges
from distkge.data.destination import make_once
from distkge.data.writer import GROUP_EDGES, MAX_ENTITIES, MAX_RELATIONS, DatasetWriter, Grid
from distkge.support.console import progress
from distkge.support.errors import UserError
from distkge.support.storage import Location, PathLike

MAX_EDGES = 10**11
_HEADS, _TAILS, _RELATIONS, _SIZES, _OFFSETS = range(5)  # the streams of random numbers


def generate(
    out: PathLike | Location,
    entities: int,
    relations: int,
    edges: int,
    *,
    valid: int = 0,
    test: int = 0,
    seed: int = 0,
) -> Dataset:
    """Write a graph with `edges` training edges, or open it if `out` already holds it."""
    for name, value, least, most in (
        ("entities", entities, 1, MAX_ENTITIES),
        ("relations", relations, 1, MAX_RELATIONS),
        ("edges", edges, 1, MAX_EDGES),
        ("valid", valid, 0, MAX_EDGES),
        ("test", test, 0, MAX_EDGES),
        ("seed", seed, 0, 2**64 - 1),
    ):
        if not least <= value <= most:
            raise UserError(f"{name} must be from {least} to {most:,}, not {value:,}")
    folder = Location.of(out)
    recipe = f"generated: {entities=} {relations=} {edges=} {valid=} {test=} {seed=}"
    graph = _Graph(entities, relations, dict(zip(SPLITS, (edges, valid, test), strict=True)), seed)

    def make() -> Dataset:
        writer = DatasetWriter(folder, entities)
        for split in SPLITS:
            writer.edges(split, graph.cells(split))
        writer.entities(graph.entity_rows())
        names = _names(range(relations))
        return writer.finish(pa.table({"name": names, "edges": graph.counts}), input=recipe)

    return make_once(folder, lambda: recipe, make)


class _Stripe:
    """A range of ids that holds every `step`-th rank from `first`, spread evenly over it."""

    def __init__(self, ids: range, first: int, step: int, entities: int, offset: int) -> None:
        self.ids, self._offset = ids, offset
        self._scale = entities / step
        # A rank after the first takes 1/step of the chance of the `step` ranks around it.
        # The first takes its own chance, because the density is far from flat there.
        start = first + 0.5 + step / 2
        self._shift = 1 - start / step
        own = math.cbrt((first + 1) / entities) - math.cbrt(first / entities)
        self._low = math.cbrt(start / entities) - step * own
        self._high = math.cbrt((start + (len(ids) - 1) * step) / entities)
        self.mass = self._high - self._low if ids else 0
        # Steps of the golden ratio leave successive ranks far apart.
        strides = itertools.count(round(len(ids) * 0.618034))
        self._stride = next(stride for stride in strides if math.gcd(stride, len(ids)) == 1)

    def draw(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """Random places in the stripe's order of rank."""
        u = rng.uniform(self._low, self._high, count)
        return (u * u * u * self._scale + self._shift).clip(0, len(self.ids) - 1).astype(np.int64)

    def rows(self, places: np.ndarray) -> np.ndarray:
        """Where those places are among the stripe's ids."""
        return (places * self._stride + self._offset) % len(self.ids)


class _Graph:
    """Each stripe has its own streams, so its degrees can be counted by drawing them again."""

    def __init__(self, entities: int, relations: int, sizes: dict[str, int], seed: int) -> None:
        self.counts = np.zeros(relations, np.int64)  # training edges by relation
        self._sizes, self._seed = sizes, seed
        grid = Grid.fitting(entities, max(entities, *sizes.values()))
        offsets = self._rng("train", _OFFSETS).integers(entities, size=grid.side).tolist()
        # In bit-reversed order, the largest hubs are as far apart as they can be.
        bits = grid.side.bit_length() - 1
        firsts = [int(f"{index:0{bits}b}"[::-1], 2) for index in range(grid.side)]
        self._stripes = [
            _Stripe(grid.stripe(index), first, grid.side, entities, offsets[index])
            for index, first in enumerate(firsts)
        ]

    def cells(self, split: str) -> Iterator[Edges]:
        rng = self._rng(split, _RELATIONS)
        tail_rngs = [self._rng(split, _TAILS, index) for index in range(len(self._stripes))]

        def row(index: int, sizes: np.ndarray) -> Iterator[np.ndarray]:
            heads, head_rng = self._stripes[index], self._rng(split, _HEADS, index)
            for tails, tail_rng, size in zip(self._stripes, tail_rngs, sizes, strict=True):
                for count in _pieces(size):
                    columns = np.empty((3, count), np.int32)
                    u = rng.random(count)
                    columns[0] = heads.rows(heads.draw(head_rng, count)) + heads.ids.start
                    columns[1] = u * u * u * len(self.counts)
                    columns[2] = tails.rows(tails.draw(tail_rng, count)) + tails.ids.start
                    yield columns

        with progress(f"Generating {split}", self._sizes[split], "edges") as advance:
            for index, sizes in enumerate(self._cell_sizes(split)):
                if split == "train":
                    for columns in row(index, sizes):
                        np.add.at(self.counts, columns[1], 1)
                        yield Edges(columns.T)
                elif sizes.any():  # held-out cells are tiny, and nobody reads them by bucket
                    yield Edges(np.concatenate(list(row(index, sizes)), axis=1).T)
                advance(sizes.sum())

    def entity_rows(self) -> Iterator[pa.Table]:
        sizes = self._cell_sizes("train")
        with progress("Naming", self._stripes[-1].ids.stop, "entities") as advance:
            for index, stripe in enumerate(self._stripes):
                by_rank = np.zeros(len(stripe.ids), np.int64)
                for side, total in ((_HEADS, sizes[index].sum()), (_TAILS, sizes[:, index].sum())):
                    rng = self._rng("train", side, index)
                    for count in _pieces(total):
                        np.add.at(by_rank, stripe.draw(rng, count), 1)
                degrees = np.empty_like(by_rank)
                degrees[stripe.rows(np.arange(len(by_rank)))] = by_rank
                yield pa.table({"name": _names(stripe.ids), "degree": degrees})
                advance(len(degrees))

    def _cell_sizes(self, split: str) -> np.ndarray:
        masses = np.array([stripe.mass for stripe in self._stripes])
        chances, rng = masses / masses.sum(), self._rng(split, _SIZES)
        return rng.multinomial(rng.multinomial(self._sizes[split], chances), chances)

    def _rng(self, split: str, stream: int, stripe: int = 0) -> np.random.Generator:
        return np.random.default_rng([SPLITS.index(split), stream, stripe, self._seed])


def _pieces(total: int) -> Iterator[int]:
    return (min(GROUP_EDGES, total - done) for done in range(0, total, GROUP_EDGES))


def _names(ids: range) -> pa.Array:
    return pa.array(np.arange(ids.start, ids.stop)).cast(TEXT)
