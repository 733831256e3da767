"""Turns ids into rows of this worker's table, and lists those to be fetched from other workers."""

import numpy as np

from distkge.parallel.directory import BASE, OWNER, SIZE, SKIP, START, Directory
from distkge.parallel.hubs import Hubs
from distkge.support.jit import kernel
from distkge.tables.messages import Requests


def route(
    ids: np.ndarray, directory: Directory, hubs: Hubs, rank: int, workers: int, inbox: range
) -> tuple[np.ndarray, Requests]:
    """For ids [steps, ...]. A step fetches a row once. Id -1 gets the row after the inbox."""
    flat = ids.reshape(len(ids), -1)
    rows, counts = np.empty_like(flat), np.zeros((len(ids), workers), np.int64)
    wanted = np.empty(len(ids) * len(inbox), np.int32)
    where = directory.entries, hubs.ranks, hubs.rows
    total = _route(flat, *where, rank, inbox.start, inbox.stop, rows, counts, wanted)
    return rows.reshape(ids.shape), Requests(counts, wanted[:total])


@kernel("i8(i4[:, ::1], i8[:, ::1], i4[::1], i4[::1], i8, i8, i8, i4[:, ::1], i8[:, ::1], i4[::1])")
def _route(
    ids: np.ndarray,
    entries: np.ndarray,
    degree_ranks: np.ndarray,
    hub_rows: np.ndarray,
    rank: int,
    inbox_start: int,
    padding: int,
    rows: np.ndarray,
    counts: np.ndarray,
    wanted: np.ndarray,
) -> int:
    room, last = padding - inbox_start, len(entries) - 1
    density = len(entries) / (entries[last, START] + entries[last, SIZE])
    buckets = 2
    while buckets < 2 * room:
        buckets *= 2
    seen = np.empty(buckets, np.int32)  # a hash table of places in `fetched`
    fetched = np.empty((room, 4), np.int32)  # id, owner, the owner's row, place among the owner's
    total = 0
    for step in range(len(ids)):
        seen[:] = -1
        distinct = 0
        for i in range(ids.shape[1]):
            one = ids[step, i]
            if one < 0:
                rows[step, i] = padding
                continue
            at = min(last, int((one + 0.5) * density))
            while one < entries[at, START]:
                at -= 1
            while at < last and one >= entries[at + 1, START]:
                at += 1
            offset = one - entries[at, START] - entries[at, SKIP]
            row = entries[at, BASE] + (offset + entries[at, SIZE] if offset < 0 else offset)
            if len(hub_rows) and degree_ranks[one] < len(hub_rows):
                row = hub_rows[degree_ranks[one]]
            owner = entries[at, OWNER]
            if owner == rank:
                rows[step, i] = row
                continue
            bucket = (one * 0x9E3779B1 >> 8) & (buckets - 1)
            while seen[bucket] >= 0 and fetched[seen[bucket], 0] != one:
                bucket = (bucket + 1) & (buckets - 1)
            if seen[bucket] < 0:
                assert distinct < room, "the inbox is too small"
                seen[bucket] = distinct
                fetched[distinct, 0], fetched[distinct, 1], fetched[distinct, 2] = one, owner, row
                fetched[distinct, 3] = counts[step, owner]
                counts[step, owner] += 1
                distinct += 1
            rows[step, i] = -1 - seen[bucket]
        if distinct:  # the inbox is filled owner by owner
            starts = np.cumsum(counts[step]) - counts[step]
            for i in range(distinct):
                fetched[i, 3] += starts[fetched[i, 1]]
                wanted[total + fetched[i, 3]] = fetched[i, 2]
            for i in range(ids.shape[1]):
                if rows[step, i] < 0:
                    rows[step, i] = inbox_start + fetched[-1 - rows[step, i], 3]
            total += distinct
    return total
