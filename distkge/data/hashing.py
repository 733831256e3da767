"""Hashes of names. They decide ids and held-out splits, so they are ours, and never change."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

SEED = np.uint64(0x9E3779B97F4A7C15)
SLICE = 1 << 15  # strings hashed at a time, which keeps the temporaries in cache
BYTE_MASKS = np.array([(1 << 8 * count) - 1 for count in range(9)], np.uint64)


def mix(values: np.ndarray) -> np.ndarray:
    """The SplitMix64 finalizer, in place on uint64."""
    values ^= values >> np.uint64(30)
    values *= np.uint64(0xBF58476D1CE4E5B9)
    values ^= values >> np.uint64(27)
    values *= np.uint64(0x94D049BB133111EB)
    values ^= values >> np.uint64(31)
    return values


def hash_names(names: pa.LargeStringArray) -> np.ndarray:
    """Start from the length, and mix in each eight bytes as a little-endian word."""
    hashes = np.empty(len(names), np.uint64)
    for first in range(0, len(names), SLICE):
        offsets, text = string_buffers(names.slice(first, SLICE))
        padded = np.concatenate([text, np.zeros(8, np.uint8)])
        words = np.ndarray(len(text) + 1, "<u8", padded, strides=(1,))  # one at every byte
        at, left = offsets[:-1], np.diff(offsets)
        rows, state = np.arange(first, first + len(left)), left.astype(np.uint64) * SEED
        while len(rows):
            state = mix(state ^ (words[at] & BYTE_MASKS[np.minimum(left, 8)]))
            more = left > 8
            if not more.all():
                hashes[rows] = state
                rows, state, at, left = rows[more], state[more], at[more], left[more]
            at, left = at + 8, left - 8
    return hashes


def string_buffers(strings: pa.LargeStringArray) -> tuple[np.ndarray, np.ndarray]:
    """The offsets (from 0) and the bytes of an array of strings."""
    _, offsets, text = strings.buffers()
    bounds = np.frombuffer(offsets, np.int64, len(strings) + 1, 8 * strings.offset)
    return bounds - bounds[0], np.frombuffer(text or b"", np.uint8)[bounds[0] : bounds[-1]]


class NameIndex:
    """Finds names in a list by their hashes, with no pass over the list."""

    def __init__(self, names: pa.LargeStringArray) -> None:
        hashes = hash_names(names)
        self.names, self._order = names, np.argsort(hashes, kind="stable")
        self._hashes = hashes[self._order]

    def find(self, names: pa.LargeStringArray) -> np.ndarray:
        """The first place of each name in the list, or -1."""
        hashes, found = hash_names(names), np.full(len(names), -1)
        left, at = np.arange(len(names)), np.searchsorted(self._hashes, hashes)
        while len(left) and len(self._hashes):  # again only where two names have one hash
            near = (at < len(self._hashes)) & (self._hashes.take(at, mode="clip") == hashes[left])
            left, at = left[near], at[near]
            is_same = pc.equal(self.names.take(self._order[at]), names.take(left))
            is_same = is_same.to_numpy(zero_copy_only=False)
            found[left[is_same]] = self._order[at[is_same]]
            left, at = left[~is_same], at[~is_same] + 1
        return found
