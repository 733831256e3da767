"""Where every row of a table is during a stretch of steps. Each worker works it out alone."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from distkge.parallel.schedule import Pair, Partitioning, pairs

# The columns of `Directory.entries`. A partition shows LENGTH rows, from row BASE of its OWNER's
# table. They are its ids from START + SKIP on, wrapping around at START + SIZE.
START, SIZE, OWNER, BASE, SKIP, LENGTH = range(6)


@dataclass(frozen=True)
class Directory:
    entries: np.ndarray  # int64 [partitions, 6]

    @classmethod
    def whole(cls, layout: Partitioning) -> "Directory":
        """Every partition on its owner's device."""
        entries, numbers = np.zeros((layout.partitions, 6), np.int64), np.arange(layout.partitions)
        entries[:, START] = layout.count * numbers // layout.partitions
        entries[:, SIZE] = entries[:, LENGTH] = np.diff(entries[:, START], append=layout.count)
        entries[:, OWNER] = numbers % layout.workers
        entries[:, BASE] = numbers // layout.workers * layout.capacity
        return cls(entries)

    @classmethod
    def parked(cls, layout: Partitioning, pair: Pair, skips: np.ndarray) -> "Directory":
        """The pair's stripes whole, and of each other partition a sample from its skip on."""
        entries = cls.whole(layout).entries
        stripes, skips = (
            entries.reshape(layout.per_worker, -1, 6),
            skips.reshape(layout.per_worker, -1),
        )
        others = np.delete(np.arange(layout.per_worker), pair)
        stripes[pair, :, BASE] = [[0], [layout.capacity]]
        stripes[others, :, BASE] = (
            2 * layout.capacity + layout.sample * np.arange(len(others))[:, None]
        )
        stripes[others, :, SKIP] = skips[others] % stripes[others, :, SIZE].clip(min=1)
        stripes[others, :, LENGTH] = stripes[others, :, SIZE].clip(max=layout.sample)
        return cls(entries)


@dataclass(frozen=True)
class Subround:
    """A part of a round, in which the samples of the parked partitions stay the same."""

    pair: Pair
    directory: Directory


def subrounds(layout: Partitioning, seed: int, epoch: int, in_a_round: int) -> Iterator[Subround]:
    """An epoch's subrounds. A sample starts at random, which keeps the draw uniform.

    It then sweeps through its partition, which is more accurate than a new random start each time.
    """
    if not layout.sample:
        yield Subround((0, 1), Directory.whole(layout))
        return
    skips = np.random.default_rng([seed, epoch, 0, 1]).integers(1 << 62, size=layout.partitions)
    for pair in pairs(layout, seed, epoch):
        for _ in range(in_a_round):
            directory = Directory.parked(layout, pair, skips)
            skips += directory.entries[:, LENGTH]
            yield Subround(pair, directory)
