"""Where every row of a table is during a stretch of steps. Each worker works it out alone."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from distkge.parallel.schedule import Partitioning, Round, rounds

# The columns of `Directory.entries`. A partition shows LENGTH rows, from row BASE of its OWNER's
# table. They are its ids from START + SKIP on, wrapping around at START + SIZE.
START, SIZE, OWNER, BASE, SKIP, LENGTH = range(6)


@dataclass(frozen=True)
class Directory:
    entries: np.ndarray  # int64 [partitions, 6]

    @classmethod
    def of(cls, layout: Partitioning, round_: Round, skips: np.ndarray) -> "Directory":
        """A parked partition shows a run of ids from its skip on; one on its way shows none."""
        entries = cls.fixed(layout, round_.holdings).entries
        if layout.sample:
            parked = np.delete(round_.holdings, round_.pair, axis=1)
            entries[round_.holdings[:, round_.pair], BASE] = 0, layout.capacity
            entries[parked, BASE] = 2 * layout.capacity + layout.sample * np.arange(parked.shape[1])
            entries[parked, SKIP] = skips[parked] % entries[parked, SIZE].clip(min=1)
            entries[parked, LENGTH] = entries[parked, SIZE].clip(max=layout.sample)
        entries[round_.holdings[round_.moving], LENGTH] = 0
        return cls(entries)

    @classmethod
    def fixed(cls, layout: Partitioning, holdings: np.ndarray) -> "Directory":
        """Every partition whole, on its owner's device."""
        entries = np.zeros((layout.partitions, 6), np.int64)
        bounds = layout.count * np.arange(layout.partitions + 1) // layout.partitions
        entries[:, START] = bounds[:-1]
        entries[:, SIZE] = entries[:, LENGTH] = np.diff(bounds)
        entries[holdings, OWNER] = np.arange(layout.workers)[:, None]
        entries[holdings, BASE] = layout.capacity * np.arange(layout.per_worker)
        return cls(entries)


@dataclass(frozen=True)
class Subround:
    """A part of a round, in which the samples of the parked partitions stay the same."""

    round: Round
    directory: Directory


def subrounds(layout: Partitioning, seed: int, epoch: int, in_a_round: int) -> Iterator[Subround]:
    """An epoch's subrounds. A sample starts at random, which keeps the draw uniform.

    It then sweeps through its partition, which is more accurate than a new random start each time.
    """
    skips = np.random.default_rng([seed, epoch, 0, 1]).integers(1 << 62, size=layout.partitions)
    for round_ in rounds(layout, seed, epoch):
        for _ in range(in_a_round):
            directory = Directory.of(layout, round_, skips)
            skips += directory.entries[:, LENGTH]
            yield Subround(round_, directory)
