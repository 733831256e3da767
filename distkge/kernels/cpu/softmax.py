"""Dot products with a masked log-sum-exp: one pass over the scores turns them into weights."""

from typing import Any

import numpy as np
import torch
from numba import float32, int32, prange
from torch import Tensor

from distkge.kernels.cpu.comparators import product
from distkge.kernels.cpu.simd import float_from_bits
from distkge.kernels.cpu.threads import launch
from distkge.models.losses import MASKED
from distkge.support.jit import inline, kernel

FLOOR = -60.0  # a weight below 2^FLOOR is zero: denormal numbers are slow
INFINITY = 0x7F800000


@inline
def _exp(x: float) -> float:
    """e^x for x <= 0, to float32's precision, in a form that vectorises."""
    y = max(x * float32(1.4426950408889634), float32(FLOOR))
    whole = np.rint(y)
    f = y - whole
    p = float32(1.5403530e-4) * f + float32(1.3400528e-3)  # 2^f on [-1/2, 1/2]
    p = (p * f + float32(9.6181291e-3)) * f + float32(5.5503272e-2)
    p = ((p * f + float32(2.4022651e-1)) * f + float32(6.9314718e-1)) * f + float32(1)
    power = float_from_bits(int32((int32(whole) + int32(127)) << int32(23)))
    return p * power if y > float32(FLOOR) else float32(0)


# Inlined: a copy that is called may be optimised otherwise when it comes from the cache.
@inline(fastmath=True)
def exponentiate_row(
    row: np.ndarray, ids: np.ndarray, log_weights: np.ndarray, target: int
) -> tuple[float, float]:
    """Weigh and mask the scores, and turn them into e^(score - top).

    Returns the top and their total. The total is -1, whose log is NaN, if a score is not finite.
    """
    top, bits, largest = float32(MASKED), row.view(np.int32), int32(0)
    for j in range(len(row)):  # fast maths assumes that there is no NaN, so look at the bits
        largest = max(largest, int32(bits[j] & 0x7FFFFFFF))
    for j in range(len(row)):
        score = row[j] + log_weights[j]
        score = float32(MASKED) if (ids[j] == target) | (ids[j] < 0) else score
        row[j] = score
        top = score if score > top else top
    total = float32(0)
    for j in range(len(row)):
        row[j] = _exp(row[j] - top)
        total += row[j]
    return top, total if largest < INFINITY else float32(-1)


@kernel(
    "void(f4[:, :, ::1], i4[:, ::1], i4[:, ::1], f4[:, ::1], f4[:, ::1], f4[:, ::1])", parallel=True
)
def _exponentiate(
    scores: np.ndarray,
    target_ids: np.ndarray,
    candidate_ids: np.ndarray,
    log_weights: np.ndarray,
    tops: np.ndarray,
    totals: np.ndarray,
) -> None:
    groups, m, _ = scores.shape
    for task in prange(groups * m):
        group, i = divmod(np.intp(task), m)
        ids, weights = candidate_ids[group], log_weights[group]
        found = exponentiate_row(scores[group, i], ids, weights, target_ids[group, i])
        tops[group, i], totals[group, i] = found


class _DotLogSumExp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, queries: Tensor, candidates: Tensor, *others: Tensor) -> Tensor:
        weights = product(queries, candidates.mT)
        tops, totals = queries.new_empty(2, *queries.shape[:2])
        launch(_exponentiate, weights, *(x.contiguous() for x in others), tops, totals)
        ctx.save_for_backward(queries, candidates, weights, (tops > MASKED) / totals)
        return tops + totals.log()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None, None, None]:
        queries, candidates, weights, shares = ctx.saved_tensors
        scale = (grad * shares)[..., None]
        by_query = product(weights, candidates, scale=scale)
        return by_query, product(weights.mT, queries * scale), None, None, None


def dot_logsumexp(
    queries: Tensor,
    candidates: Tensor,
    target_ids: Tensor,
    candidate_ids: Tensor,
    log_weights: Tensor,
) -> Tensor:
    return _DotLogSumExp.apply(queries, candidates, target_ids, candidate_ids, log_weights)
