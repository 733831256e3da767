"""The schedule: which edges each worker trains, and when. It is a pure function of the seed.

Partitions never leave their worker. An edge is trained by the owner of its rarer end, and the
parameter server supplies the other. An edge between two hubs goes to any worker, in any round.

While the table fits, an epoch is one round. Otherwise the workers' partitions with one local index
form a stripe, and each round has a pair of stripes on the devices, with the hubs beside them.
"""

from dataclasses import dataclass
from itertools import combinations
from typing import NamedTuple

import numpy as np

Pair = tuple[int, int]  # the local indexes of the partitions in a worker's two slots


@dataclass(frozen=True)
class Partitioning:
    """How a table's ids are cut into partitions, and which rows a worker has on its device."""

    count: int
    workers: int
    per_worker: int
    sample: int = 0  # rows of each parked partition on the device, as negatives; 0 parks nothing
    hub_rows: int = 0  # a worker's room for its hubs, which never park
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
    def first_hub(self) -> int:
        """The device has the slots, then the samples, and from this row on the hubs."""
        return self.slots * self.capacity + (self.per_worker - self.slots) * self.sample

    @property
    def rows(self) -> int:
        """The writable rows on a worker's device."""
        return self.first_hub + self.hub_rows

    @property
    def staging(self) -> int:
        """The further rows on a worker's device: room for a partition and the samples."""
        return self.first_hub - self.capacity if self.staged else 0

    @property
    def rounds(self) -> int:
        return self.per_worker * (self.per_worker - 1) // 2

    def partition(self, worker: int, local: int) -> int:
        return local * self.workers + worker

    def ids(self, partition: int) -> range:
        return range(*(self.count * (partition + i) // self.partitions for i in (0, 1)))

    def held(self, worker: int) -> list[range]:
        """The ids of each of a worker's partitions."""
        return [self.ids(self.partition(worker, local)) for local in range(self.per_worker)]

    def stripe(self, local: int) -> range:
        return range(*(self.count * (local + i) // self.per_worker for i in (0, 1)))

    def partition_of(self, one: int) -> int:
        return ((one + 1) * self.partitions - 1) // self.count


class Bucket(NamedTuple):
    """The edges whose rarer end and whose other end have such ids, and such ranks by degree."""

    rarer: range
    other: range
    rarer_ranks: range
    other_ranks: range


class Share(NamedTuple):
    """One of `turns` equal parts of a bucket."""

    bucket: Bucket
    turn: int
    turns: int


def pairs(layout: Partitioning, seed: int, epoch: int) -> list[Pair]:
    """An epoch's rounds, in an order that mostly changes one of the two stripes at a time."""
    left = list(combinations(range(layout.per_worker), 2))
    left = [left[i] for i in np.random.default_rng([seed, epoch]).permutation(len(left))]
    order = [left.pop()]
    while left:
        near = (i for i, (a, b) in enumerate(left) if a in order[-1] or b in order[-1])
        a, b = left.pop(next(near, 0))
        order.append((b, a) if a == order[-1][1] or b == order[-1][0] else (a, b))  # keep a slot
    return order


def shares(layout: Partitioning, hubs: int, pair: Pair, worker: int) -> list[Share]:
    """What a worker trains in the round of a pair. The hubs are the ranks below `hubs`."""
    every, top, rest = range(layout.count), range(hubs), range(hubs, layout.count)
    if layout.workers == 1 and not layout.sample:
        return [Share(Bucket(every, every, every, every), 0, 1)]
    low, high = sorted(pair)
    turn = (high * (high - 1) // 2 + low) * layout.workers + worker
    found = [Share(Bucket(every, every, top, top), turn, layout.rounds * layout.workers)]
    for local, partner in pair, pair[::-1]:
        own = layout.ids(layout.partition(worker, local))
        if not layout.sample:
            found.append(Share(Bucket(own, every, rest, every), 0, 1))
            continue
        meeting = partner - (partner > local), layout.per_worker - 1  # of the stripe's rounds
        found += [
            Share(Bucket(own, layout.stripe(partner), rest, rest), 0, 1),
            Share(Bucket(own, layout.stripe(local), rest, rest), *meeting),
            Share(Bucket(own, every, rest, top), *meeting),
        ]
    return found
