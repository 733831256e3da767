"""Draws negatives from all entities, whichever worker holds them."""

import numpy as np

from distkge.data.dataset import Dataset
from distkge.parallel.directory import LENGTH, SIZE, SKIP, START, Directory
from distkge.sampling.counter import below, bits, fraction
from distkge.support.jit import kernel

UNIFORM = np.empty(0)


class NegativeSampler:
    def __init__(self, dataset: Dataset, by_degree: float, pool: int | None) -> None:
        self._pool = pool or 0
        self._cumulative = UNIFORM  # the chances of the entities below each id
        if by_degree:
            pieces = dataset.entity_rows(range(dataset.entities), ["degree"])
            degrees = np.concatenate([piece["degree"].to_numpy() for piece in pieces])
            chances = by_degree * degrees / degrees.sum() + (1 - by_degree) / len(degrees)
            self._cumulative = np.append(0, chances.cumsum())

    def draw(
        self, ids: np.ndarray, directory: Directory, among: list[int] | None, key: int, step: int
    ) -> None:
        """Fill [steps, chunks, 2, negatives], from `step` on, except where ids are -1.

        `among` limits the draw to some partitions.
        """
        entries = directory.entries if among is None else directory.entries[among]
        entries = entries[entries[:, LENGTH] > 0]
        masses = entries[:, SIZE].astype(float)
        if len(self._cumulative):
            starts = entries[:, START]
            masses = self._cumulative[starts + entries[:, SIZE]] - self._cumulative[starts]
        _draw(ids, entries, np.append(0, masses.cumsum()), self._cumulative, self._pool, key, step)

    def log_weights(self, ids: np.ndarray) -> np.ndarray | None:
        """The log of how much rarer each negative is than under a uniform draw."""
        if not len(self._cumulative):
            return None
        chances = self._cumulative[ids + 1] - self._cumulative[ids]
        ratios = np.where(ids < 0, 1, chances * (len(self._cumulative) - 1))
        return -np.log(ratios).astype(np.float32)


@kernel("void(i4[:, :, :, :], i8[:, ::1], f8[::1], f8[::1], i8, i8, i8)")
def _draw(
    ids: np.ndarray,
    entries: np.ndarray,
    bounds: np.ndarray,
    cumulative: np.ndarray,
    pool: int,
    key: int,
    first_step: int,
) -> None:
    steps, chunks, _, count = ids.shape
    last = len(entries) - 1
    for step in range(steps):
        step_key = bits(key, first_step + step)
        for group in range(2 * chunks):
            out = ids[step, group // 2, group % 2]
            for i in range(count if count and out[0] >= 0 else 0):
                counter = group * count + i
                if pool:
                    counter = below(pool, step_key, -1 - counter)
                point = fraction(step_key, counter) * bounds[-1]
                at = min(last, int(fraction(step_key, counter) * len(entries)))  # nearly right
                while point < bounds[at]:
                    at -= 1
                while at < last and point >= bounds[at + 1]:
                    at += 1
                start, size, point = entries[at, START], entries[at, SIZE], point - bounds[at]
                offset = int(point)
                if len(cumulative):
                    among = cumulative[start + 1 : start + size]
                    offset = np.searchsorted(among, cumulative[start] + point, side="right")
                if entries[at, LENGTH] < size:  # parked: its run starts anywhere, so is uniform
                    offset = (entries[at, SKIP] + offset % entries[at, LENGTH]) % size
                out[i] = start + min(offset, size - 1)
