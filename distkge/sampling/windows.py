"""Reads a worker's edges from the shards, in shuffled windows of bounded size."""

from collections.abc import Iterator
from functools import lru_cache

import numpy as np

from distkge.data.dataset import Cell, Dataset
from distkge.parallel.schedule import Bucket, Share
from distkge.sampling.counter import below, new_key
from distkge.support.jit import kernel

CACHED_EDGES = 1 << 22  # a graph this small is decoded once
LEAST_SLICES = 64  # of a bucket in a window, so that windows come out even and well mixed
NO_WEIGHTS = np.empty(0, np.float32)


class Windows:
    def __init__(self, dataset: Dataset, ranks: np.ndarray) -> None:
        """`ranks` are the entities' by degree. With none, every edge is in every bucket."""
        self._cells, self._ranks = dataset.cells("train"), ranks
        spans = [(cell.heads, cell.tails) for cell in self._cells]
        self._bounds = np.array([[(ids.start, ids.stop) for ids in pair] for pair in spans])
        self._is_cached = dataset.sizes["train"] <= CACHED_EDGES
        self._read = lru_cache(None if self._is_cached else 0)(dataset.read)

    def load(self, shares: list[Share], epoch_key: int, random: np.random.Generator) -> np.ndarray:
        """int32 [n, 4], shuffled: head, relation, tail, and the bits of a float32 weight.

        All who take turns at a bucket must give the same `epoch_key`.
        """
        found = [np.empty((0, 4), np.int32)]
        for share in shares:
            limits = tuple(end for ids in share.bucket for end in (ids.start, ids.stop))
            for cell, phase, stride in self._slices(share, epoch_key):
                edges, out = self._read(cell), np.empty((cell.size // stride + 2, 4), np.int32)
                weights = (
                    NO_WEIGHTS if edges.weights is None else np.require(edges.weights, None, "W")
                )
                count = _select(edges.triples, weights, self._ranks, limits, phase, stride, out)
                found.append(out[:count].copy())
        window = np.concatenate(found)
        _shuffle(window.view(np.int64), new_key(random))
        return window

    def _slices(self, share: Share, epoch_key: int) -> Iterator[tuple[Cell, int, int]]:
        """A share's part of the bucket's cells: every `stride`th edge from the `phase`th on."""
        bucket, turn, turns = share
        random = np.random.default_rng([epoch_key, bucket.rarer.start, bucket.other.start])
        cells = random.permutation(self._near(bucket))
        stride = (
            turns if self._is_cached else min(turns, -(-LEAST_SLICES * turns // max(1, len(cells))))
        )
        offsets, slices = random.integers(stride, size=len(cells)), len(cells) * stride
        for index in range(slices * turn // turns, slices * (turn + 1) // turns):
            phase, at = divmod(index, len(cells))
            yield self._cells[cells[at]], (phase + offsets[at]) % stride, stride

    def _near(self, bucket: Bucket) -> np.ndarray:
        """The cells that may have edges of the bucket, whose rarer end is their head or tail."""
        lows, highs = self._bounds[..., 0], self._bounds[..., 1]
        rarer, other = ((lows < ids.stop) & (ids.start < highs) for ids in bucket[:2])
        return np.flatnonzero((rarer & other[:, ::-1]).any(1))


def weights_of(edges: np.ndarray) -> np.ndarray:
    return edges[:, 3].view(np.float32)


@kernel("i8(i4[:, ::1], f4[::1], i4[::1], UniTuple(i8, 8), i8, i8, i4[:, ::1])")
def _select(
    triples: np.ndarray,
    weights: np.ndarray,
    ranks: np.ndarray,
    limits: tuple,
    phase: int,
    stride: int,
    out: np.ndarray,
) -> int:
    """`limits` has the start and the stop of each of a bucket's ranges."""
    count, out_weights = 0, out.view(np.float32)
    for i in range(phase, len(triples), stride):
        head, tail = triples[i, 0], triples[i, 2]
        out[count, 0], out[count, 1], out[count, 2] = head, triples[i, 1], tail
        out_weights[count, 3] = weights[i] if len(weights) else 1
        is_inside = True
        if len(ranks):
            rarer, other = (head, tail) if ranks[head] > ranks[tail] else (tail, head)
            for at, value in enumerate((rarer, other, ranks[rarer], ranks[other])):
                is_inside &= (limits[2 * at] <= value) & (value < limits[2 * at + 1])
        count += is_inside
    return count


@kernel("void(i8[:, ::1], i8)")
def _shuffle(edges: np.ndarray, key: int) -> None:
    for i in range(1, len(edges)):
        j = below(i + 1, key, i)
        edges[i, 0], edges[j, 0] = edges[j, 0], edges[i, 0]
        edges[i, 1], edges[j, 1] = edges[j, 1], edges[i, 1]
