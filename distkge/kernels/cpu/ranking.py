"""Counts the scores that beat or tie a target, in one pass."""

import numpy as np
import torch
from numba import int32, prange
from torch import Tensor

from distkge.kernels.cpu.threads import launch
from distkge.support.jit import kernel


@kernel("void(f4[:, ::1], f4[::1], i8[:, ::1])", parallel=True)
def _count(scores: np.ndarray, targets: np.ndarray, out: np.ndarray) -> None:
    for i in prange(len(scores)):
        row, target = scores[i], targets[i]
        above = equal = broken = int32(0)
        for j in range(len(row)):
            above = int32(above + (row[j] > target))
            equal = int32(equal + (row[j] == target))
            broken = int32(broken + (row[j] != row[j]))
        out[i, 0], out[i, 1], out[i, 2] = above, equal, broken


def count_higher(scores: Tensor, targets: Tensor) -> Tensor:
    out = torch.empty(len(scores), 3, dtype=torch.int64)
    launch(_count, scores.contiguous(), targets.contiguous(), out)
    return out
