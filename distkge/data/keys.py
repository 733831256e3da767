"""Look-ups among sorted integer keys, for joins against a stream of edges."""

import numpy as np


class KeySet:
    """Sorted distinct keys, behind a hashed filter that spares most misses the binary search."""

    def __init__(self, keys: np.ndarray) -> None:
        keys = np.sort(keys)
        self.keys = keys[np.diff(keys, prepend=-1) != 0]
        self._bits = len(self.keys).bit_length() + 3
        self._filter = np.zeros(1 << self._bits, bool)
        self._filter[self._hash(self.keys)] = True

    def find(self, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Which of the given keys are in the set, and where they are in `self.keys`."""
        rows = np.flatnonzero(self._filter[self._hash(keys)])
        slots = np.searchsorted(self.keys, keys[rows]).clip(max=len(self.keys) - 1)
        present = self.keys[slots] == keys[rows]
        return rows[present], slots[present]

    def _hash(self, keys: np.ndarray) -> np.ndarray:
        mixed = keys.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
        return (mixed >> np.uint64(64 - self._bits)).view(np.int64)


def expand(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Every (i, j) with j < counts[i]."""
    owners = np.repeat(np.arange(len(counts)), counts)
    return owners, np.arange(len(owners)) - (np.cumsum(counts) - counts)[owners]
