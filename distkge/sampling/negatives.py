"""A chunk's negatives: its own targets, and a draw from all entities, whoever holds them.

Each is weighed by one over the number of times that it is expected among them, so that a weighted
sum over the negatives estimates the sum over all entities.
"""

import numpy as np

from distkge.data.dataset import Dataset
from distkge.optim import OPTIMIZERS
from distkge.options import TrainOptions
from distkge.parallel.directory import LENGTH, SIZE, SKIP, START, Directory
from distkge.parallel.group import Group
from distkge.sampling.counter import below, bits, fraction
from distkge.sampling.counts import count_answers, count_of
from distkge.sampling.grouping import relation_groups
from distkge.sampling.plan import SamplerPlan
from distkge.support.jit import kernel

UNIFORM = np.empty(0)


class NegativeSampler:
    def __init__(
        self, dataset: Dataset, options: TrainOptions, plan: SamplerPlan, group: Group
    ) -> None:
        """Collective."""
        self._pool, self._shape, self._entities = (
            options.negative_pool or 0,
            plan.shape,
            dataset.entities,
        )
        self._cumulative = UNIFORM  # the chances of the entities below each id
        if share := options.degree_negatives:
            degrees = dataset.degrees()
            chances = share * degrees / degrees.sum() + (1 - share) / len(degrees)
            self._cumulative = np.append(0, chances.cumsum())
        self._is_weighed = plan.shape.own or (
            options.degree_negatives and options.loss == "softmax"
        )
        edges = dataset.relation_rows["edges"].to_numpy()
        chunks = OPTIMIZERS[options.optimizer].least_chunks
        least = plan.shape.chunk_size * max(1 / plan.window_edges, chunks / edges.sum())
        self.groups = relation_groups(edges / edges.sum(), least)
        self._group_edges = np.bincount(self.groups, edges)
        self._counts = (
            count_answers(dataset, self.groups, group)
            if plan.shape.own
            else np.zeros(16, np.uint32)
        )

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

    def take_own(self, entities: np.ndarray, relations: np.ndarray) -> np.ndarray | None:
        """Put each chunk's own targets in the place of its first negatives, once those are drawn.

        Returns the log of each negative's weight over that of a uniform draw; None if all are 0.
        """
        shape = self._shape
        if not self._is_weighed:
            return None
        weights = np.empty((*entities.shape[:3], shape.negatives), np.float32)
        groups = self.groups[relations[:, :, 0, : shape.tiles]]
        facts = self._counts, self._group_edges, self._cumulative, self._entities
        _take_own(entities, groups, shape.own, *facts, weights)
        return np.log(weights, out=weights)


@kernel(
    "void(i4[:, :, :, ::1], i4[:, :, ::1], i8, u4[::1], f8[::1], f8[::1], i8, f4[:, :, :, ::1])"
)
def _take_own(
    ids: np.ndarray,
    groups: np.ndarray,
    own: int,
    counts: np.ndarray,
    group_edges: np.ndarray,
    cumulative: np.ndarray,
    entities: int,
    weights: np.ndarray,
) -> None:
    """expected(e) = drawn * chance(e) + the sum over groups g of taken(g) * n(g, e) / n(g)"""
    steps, chunks, _, total = weights.shape
    edges, tiles = ids.shape[3] - total, groups.shape[2]
    kinds, rates, source = np.empty(own, np.int64), np.empty(own), np.empty(total, np.int64)
    for at in range(steps * chunks):
        step, chunk = divmod(at, chunks)
        sides, seats = ids[step, chunk], np.flatnonzero(ids[step, chunk, 0, :edges] >= 0)
        taken, distinct = min(own, len(seats)), 0
        source[:] = -1
        for i in range(taken):  # evenly along the chunk, in which a group's edges lie together
            seat = seats[i * len(seats) // taken]
            sides[0, edges + i], sides[1, edges + i] = sides[1, seat], sides[0, seat]
            kind = groups[step, chunk, seat * tiles // edges]
            if not distinct or kinds[distinct - 1] != kind:
                kinds[distinct], rates[distinct] = kind, 0
                distinct += 1
            rates[distinct - 1] += 1 / group_edges[kind]
            source[i] = distinct - 1
        for side in range(2):
            for i in range(total):
                one, expected = max(0, sides[side, edges + i]), (total - taken) / entities
                if len(cumulative):
                    expected = (total - taken) * (cumulative[one + 1] - cumulative[one])
                for k in range(distinct):  # an edge's own answer counts, even if its count was lost
                    expected += rates[k] * max(
                        count_of(counts, kinds[k], side, one), k == source[i]
                    )
                weights[step, chunk, side, i] = (
                    total / entities / max(expected, 1e-30) if len(seats) else 1
                )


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
