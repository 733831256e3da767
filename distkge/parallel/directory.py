"""Where every row of a table is during a window of steps. Each worker works it out alone."""

from dataclasses import dataclass

import numpy as np

from distkge.parallel.schedule import Layout, Round

# The columns of `Directory.entries`. A partition shows LENGTH rows, from row BASE of its OWNER's
# table. They are its ids from START + SKIP on, wrapping around at START + SIZE.
START, SIZE, OWNER, BASE, SKIP, LENGTH = range(6)


@dataclass(frozen=True)
class Directory:
    entries: np.ndarray  # int64 [partitions, 6]

    @classmethod
    def of(cls, layout: Layout, round_: Round, random: np.random.Generator) -> "Directory":
        """A parked partition shows a run of ids from a random start; one on its way shows none."""
        entries = cls.fixed(layout, round_.holdings).entries
        if layout.visitors:
            parked = np.delete(round_.holdings, round_.pair, axis=1)
            entries[round_.holdings[:, round_.pair], BASE] = 0, layout.capacity
            entries[parked, BASE] = 2 * layout.capacity + layout.visitors * np.arange(
                parked.shape[1]
            )
            entries[parked, SKIP] = random.integers(entries[parked, SIZE].clip(min=1))
            entries[parked, LENGTH] = entries[parked, SIZE].clip(max=layout.visitors)
        entries[round_.holdings[round_.moving], LENGTH] = 0
        return cls(entries)

    @classmethod
    def fixed(cls, layout: Layout, holdings: np.ndarray) -> "Directory":
        """Every partition whole, on its owner's device."""
        entries = np.zeros((layout.partitions, 6), np.int64)
        bounds = layout.count * np.arange(layout.partitions + 1) // layout.partitions
        entries[:, START] = bounds[:-1]
        entries[:, SIZE] = entries[:, LENGTH] = np.diff(bounds)
        entries[holdings, OWNER] = np.arange(layout.workers)[:, None]
        entries[holdings, BASE] = layout.capacity * np.arange(layout.places)
        return cls(entries)
