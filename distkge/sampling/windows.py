"""Reads a round's edges from the shards, in shuffled windows of bounded size."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from distkge.data.dataset import Cell, Dataset
from distkge.parallel.schedule import Bucket
from distkge.sampling.counter import below, new_key
from distkge.support.jit import kernel

CACHED_EDGES = 1 << 21  # a graph this small is decoded once
LEAST_PIECES = 16  # in a window, so that windows come out even and well mixed
NO_WEIGHTS = np.empty(0, np.float32)


@dataclass(frozen=True)
class CellSlice:
    """Every `stride`th edge of a cell from the `phase`th on, if it lies in the bucket."""

    cell: Cell
    bucket: Bucket
    stride: int
    phase: int


class Windows:
    def __init__(self, dataset: Dataset) -> None:
        self._cells = dataset.cells("train")
        self._sizes = np.array([cell.size for cell in self._cells])
        spans = [(cell.heads, cell.tails) for cell in self._cells]
        self._bounds = np.array([[(ids.start, ids.stop) for ids in pair] for pair in spans])
        small = dataset.sizes["train"] <= CACHED_EDGES
        self._read = lru_cache(None if small else 0)(dataset.read)

    def deal(
        self, buckets: list[Bucket], count: int, random: np.random.Generator
    ) -> list[list[CellSlice]]:
        """Deal the buckets' cells at random into `count` windows of about equal size."""
        found, sizes = [], []
        for bucket in buckets:
            starts, stops = np.array([(ids.start, ids.stop) for ids in bucket]).T
            lows, highs = self._bounds[..., 0], self._bounds[..., 1]
            shares = (np.minimum(highs, stops) - np.maximum(lows, starts)).clip(0) / (highs - lows)
            expected = shares.prod(1) * self._sizes
            found += [(self._cells[i], bucket) for i in np.flatnonzero(expected)]
            sizes += expected[expected > 0].tolist()
        stride = -(-LEAST_PIECES * count // max(1, len(found))) if count > 1 else 1
        order = random.permutation(len(found) * stride)
        shuffled = np.array(sizes)[order // stride]
        middles = (shuffled.cumsum() - shuffled / 2) / shuffled.sum()
        windows: list[list[CellSlice]] = [[] for _ in range(count)]
        for index, middle in zip(order.tolist(), middles, strict=True):
            cell, bucket = found[index // stride]
            piece = CellSlice(cell, bucket, stride, index % stride)
            windows[min(count - 1, int(middle * count))].append(piece)
        return windows

    def load(self, pieces: list[CellSlice], random: np.random.Generator) -> np.ndarray:
        """int32 [n, 4], shuffled: head, relation, tail, and the bits of a float32 weight."""
        room = sum(len(range(p.phase, p.cell.size, p.stride)) for p in pieces)
        edges, count = np.empty((room + 1, 4), np.int32), 0
        for piece in pieces:
            read, (heads, tails) = self._read(piece.cell), piece.bucket
            weights = NO_WEIGHTS if read.weights is None else np.array(read.weights)
            limits = heads.start, heads.stop, tails.start, tails.stop, piece.phase, piece.stride
            count += _select(read.triples, weights, limits, edges[count:])
        _shuffle(edges[:count].view(np.int64), new_key(random))
        return edges[:count]


def weights_of(edges: np.ndarray) -> np.ndarray:
    return edges[:, 3].view(np.float32)


def tiled(edges: np.ndarray, size: int, random: np.random.Generator) -> np.ndarray:
    """[tiles, size, 4] in random order, each of one relation, and padded with -1."""
    if size == 1:
        return edges[:, None]
    tiles = -(-np.bincount(edges[:, 1]) // size)
    out = np.full((int(tiles.sum()), size, 4), -1, np.int32)
    _deal(edges, (tiles.cumsum() - tiles) * size, random.permutation(len(out)), out)
    return out


@kernel("i8(i4[:, ::1], f4[::1], UniTuple(i8, 6), i4[:, ::1])")
def _select(triples: np.ndarray, weights: np.ndarray, limits: tuple, out: np.ndarray) -> int:
    head_start, head_stop, tail_start, tail_stop, phase, stride = limits
    count, out_weights = 0, out.view(np.float32)
    for i in range(phase, len(triples), stride):
        head, tail = triples[i, 0], triples[i, 2]
        out[count, 0], out[count, 1], out[count, 2] = head, triples[i, 1], tail
        out_weights[count, 3] = weights[i] if len(weights) else 1
        count += (head_start <= head < head_stop) & (tail_start <= tail < tail_stop)
    return count


@kernel("void(i8[:, ::1], i8)")
def _shuffle(edges: np.ndarray, key: int) -> None:
    for i in range(1, len(edges)):
        j = below(i + 1, key, i)
        edges[i, 0], edges[j, 0] = edges[j, 0], edges[i, 0]
        edges[i, 1], edges[j, 1] = edges[j, 1], edges[i, 1]


@kernel("void(i4[:, ::1], i8[::1], i8[::1], i4[:, :, ::1])")
def _deal(edges: np.ndarray, cursors: np.ndarray, order: np.ndarray, out: np.ndarray) -> None:
    for i in range(len(edges)):
        tile, seat = divmod(cursors[edges[i, 1]], out.shape[1])
        cursors[edges[i, 1]] += 1
        for column in range(4):
            out[order[tile], seat, column] = edges[i, column]
