"""Sorting of whole arrays."""

import numpy as np
import pyarrow as pa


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
