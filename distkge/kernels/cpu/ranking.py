"""Counts the scores that beat or tie a target, in one pass; and finds the best few."""

import heapq

import numpy as np
import torch
from numba import int32, prange
from torch import Tensor

from distkge.kernels.cpu.comparators import DOT, compare
from distkge.kernels.cpu.threads import launch
from distkge.support.jit import kernel


@kernel("void(f4[:, ::1], i8[::1], f4[::1], i8[:, ::1])", parallel=True)
def _count(scores: np.ndarray, rows: np.ndarray, targets: np.ndarray, out: np.ndarray) -> None:
    for i in prange(len(rows)):
        row, target = scores[rows[i]], targets[i]
        above = equal = broken = int32(0)
        for j in range(len(row)):
            above = int32(above + (row[j] > target))
            equal = int32(equal + (row[j] == target))
            broken = int32(broken + (row[j] != row[j]))
        out[i, 0], out[i, 1], out[i, 2] = above, equal, broken


def count_higher(scores: Tensor, rows: Tensor, targets: Tensor) -> Tensor:
    out = torch.empty(len(rows), 3, dtype=torch.int64)
    launch(_count, scores.contiguous(), rows.contiguous(), targets.contiguous(), out)
    return out


@kernel("Tuple((i8[::1], f4[::1]))(f4[::1], f4, i8[::1], i8[::1], f4[:, :], f4[:, ::1], i8, i8)")
def shortlisted(
    rough: np.ndarray,
    slack: float,
    ids: np.ndarray,
    left_out: np.ndarray,
    rows: np.ndarray,
    query: np.ndarray,
    comparator: int,
    top: int,
) -> tuple[np.ndarray, np.ndarray]:
    """The ids and exact scores of the rows whose `rough` scores come within `slack` of the top."""
    for one in left_out:
        at = np.searchsorted(ids, one)
        if at < len(ids) and ids[at] == one:
            rough[at] = -np.inf
    heap, floor = [np.float32(-3e38) for _ in range(top)], np.float32(-3e38)  # the best so far
    places, count = np.empty(len(rough), np.int64), 0
    for i in range(len(rough)):
        if rough[i] >= floor:
            heapq.heappushpop(heap, rough[i])
            places[count], count, floor = i, count + 1, heap[0] - slack
    near = [i for i in places[:count] if rough[i] >= floor]
    found, chosen = np.empty(len(near), np.int64), np.empty((len(near), rows.shape[1]), np.float32)
    for row, i in enumerate(near):
        found[row] = ids[i]
        for x in range(rows.shape[1]):
            chosen[row, x] = rows[i, x]
    scores, sign = np.empty((1, len(near)), np.float32), np.empty((1, 1), np.float32)
    sign[0, 0] = 1 if comparator == DOT else -1
    compare(query, chosen.T, comparator, sign, scores)
    return found, scores[0]
