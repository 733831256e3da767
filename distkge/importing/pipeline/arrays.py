"""Hashing and sorting of whole arrays.

The hashes decide ids and held-out splits, so they are ours: they never change with a library.
"""

import numpy as np
import pyarrow as pa

from distkge.data.writer import string_buffers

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


def sort_order(*columns: np.ndarray) -> np.ndarray:
    """The order of rows by non-negative int32 columns, the first foremost. Ties are in any order.

    Columns are packed into as few words as they fit: one word sorts many times faster than two.
    """
    keys: list[np.ndarray] = []
    room = 0
    for column in columns:
        low = int(column.min()) if len(column) else 0
        span = int(column.max(initial=low)) - low + 1
        if span > room:
            keys.append(np.zeros(len(column), np.int64))
            room = 2**63 - 1
        keys[-1] *= span
        keys[-1] += column - low
        room //= span
    return np.argsort(keys[0]) if len(keys) == 1 else np.lexsort(keys[::-1])


def bin_order(bins: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The stable order of rows by bin, and where each bin starts in it (with the end)."""
    order = np.argsort(bins.astype(np.uint16) if count <= 1 << 16 else bins, kind="stable")
    return order, np.concatenate([[0], np.cumsum(np.bincount(bins, minlength=count))])


def columns_of(batch: pa.RecordBatch) -> dict[str, np.ndarray]:
    return {name: batch[name].to_numpy() for name in batch.schema.names}
