"""The bucket schedule: who holds which partitions, and trains which edges, in each round.

The partitions form 2W sets for W workers, and the sets play a round-robin tournament. In a match,
a worker holds two sets and trains their partitions pair by pair, a pair a round. After a match it
keeps one set and sends the other on. Usually a set is one partition, and a match is one round.
The schedule is a pure function of the layout, the seed and the epoch: there is no lock server.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations, product

import numpy as np

Bucket = tuple[range, range]  # the edges with a head in the first range and a tail in the second


@dataclass(frozen=True)
class Partitioning:
    """How a table's ids are cut into partitions, and how many a worker has on its device."""

    count: int
    workers: int
    per_worker: int  # the partitions of a worker
    sample: int = 0  # rows of each parked partition on the device, as negatives; 0 parks nothing
    overlap: bool = False  # whether partitions move while others train
    staged: bool = False  # whether rows come from the parking, and go to it, while others train

    @property
    def partitions(self) -> int:
        return self.workers * self.per_worker

    @property
    def capacity(self) -> int:
        """The rows of the largest partition."""
        return -(-self.count // self.partitions)

    @property
    def slots(self) -> int:
        """The partitions on a worker's device."""
        return 2 if self.sample else self.per_worker

    @property
    def rows(self) -> int:
        """The writable rows on a worker's device."""
        return self.slots * self.capacity + (self.per_worker - self.slots) * self.sample

    @property
    def staging(self) -> int:
        """The further rows on a worker's device: room for a partition and the samples."""
        return self.rows - self.capacity if self.staged else 0

    @property
    def rounds(self) -> int:
        return self.per_worker * (self.partitions - 1) // 2

    def ids(self, partition: int) -> range:
        start, stop = (self.count * (int(partition) + i) // self.partitions for i in (0, 1))
        return range(start, stop)

    def partition_of(self, one: int) -> int:
        return ((one + 1) * self.partitions - 1) // self.count

    def home(self) -> np.ndarray:
        """[workers, places]: holdings in id order."""
        return np.arange(self.partitions).reshape(self.workers, self.per_worker)


@dataclass(frozen=True)
class Round:
    holdings: np.ndarray  # [workers, places]: the partition in each place as the round ends
    pair: tuple[int, int]  # the two places that every worker trains
    moving: np.ndarray  # [workers, places]: true where a partition arrives during the round
    strips: np.ndarray  # [workers, 2]: which part of each diagonal bucket is trained

    def partitions(self, worker: int) -> list[int]:
        return self.holdings[worker, self.pair].tolist()

    def buckets(self, worker: int, layout: Partitioning) -> list[Bucket]:
        """The two buckets between the pair, and a strip of each one's own bucket."""
        a, b = map(layout.ids, self.partitions(worker))
        buckets, meetings = [(a, b), (b, a)], layout.partitions - 1
        for ids, strip in zip((a, b), self.strips[worker].tolist(), strict=True):
            start, stop = len(ids) * strip // meetings, len(ids) * (strip + 1) // meetings
            buckets.append((ids[start:stop], ids))
        return buckets


def rounds(layout: Partitioning, seed: int, epoch: int) -> Iterator[Round]:
    random = np.random.default_rng([seed, epoch])
    size = layout.per_worker // 2
    order = random.permutation if layout.workers > 1 else np.arange  # one worker moves nothing
    sets = order(layout.partitions).reshape(-1, size)
    matches = [sets[x].reshape(layout.workers, -1) for x in _tournament(layout.workers, random)]
    met = np.zeros(layout.partitions, int)
    holdings, pair = matches[0], (0, size)
    for index, match in enumerate(matches):
        pairs = _pairs(size, index, len(matches), layout.overlap, random)
        for turn, (a, b) in enumerate(pairs):
            before, holdings = holdings, match
            if layout.overlap and turn == len(pairs) - 1 and index + 1 < len(matches):
                # The next match's first pair travels now, and the rest while that pair trains.
                holdings = match.copy()
                holdings[:, ::size] = matches[index + 1][:, ::size]
            pair = (b, a) if a == pair[1] or b == pair[0] else (a, b)  # what stays keeps its slot
            moving = (before != holdings) & layout.overlap
            yield Round(holdings, pair, moving, met[holdings[:, pair]])
            met[holdings[:, pair]] += 1


def _tournament(workers: int, random: np.random.Generator) -> Iterator[np.ndarray]:
    """[workers, 2] for each match: every two sets meet once, and each worker keeps one set."""
    last = 2 * workers - 1
    held = None
    for day in random.permutation(last):
        partner = np.append((2 * day - np.arange(last)) % last, day)  # the circle method
        partner[day] = last
        if held is None:
            held = np.array([(a, b) for a, b in enumerate(partner) if a < b])
        else:
            held = _keep_one(held, partner)
        yield held


def _keep_one(held: np.ndarray, partner: np.ndarray) -> np.ndarray:
    """Old and new pairs form cycles. Along each, a worker keeps a set and gets its new partner."""
    where = {int(one): place for place, one in np.ndenumerate(held)}
    result, done = held.copy(), set()
    for start in range(len(held)):
        worker, kept = start, 0
        while worker not in done:
            done.add(worker)
            wanted = result[worker, 1 - kept] = partner[held[worker, kept]]
            worker, given = where[int(wanted)]
            kept = 1 - given
    return result


def _pairs(
    size: int, match: int, matches: int, overlap: bool, random: np.random.Generator
) -> list[tuple[int, int]]:
    """A match's pairs of places, in an order that mostly changes one of the two at a time."""
    inner = list(combinations(range(size), 2))[match::matches]
    left = [*product(range(size), range(size, 2 * size)), *inner]
    left += [(a + size, b + size) for a, b in inner]
    left = [left[i] for i in random.permutation(len(left))]
    first, ending = ((0, size), [(size - 1, 2 * size - 1)]) if overlap else (left[0], [])
    left, order = [pair for pair in left if pair != first and pair not in ending], [first]
    while left:
        near = (i for i, (a, b) in enumerate(left) if a in order[-1] or b in order[-1])
        order.append(left.pop(next(near, 0)))
    return order + ending
