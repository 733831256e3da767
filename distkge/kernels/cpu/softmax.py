"""Dot products with a masked log-sum-exp: one pass over the scores turns them into weights."""

from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor

from distkge.kernels.cpu.comparators import product
from distkge.kernels.cpu.losses import exponentiate, mask
from distkge.kernels.cpu.simd import LANES
from distkge.kernels.cpu.threads import launch
from distkge.models.losses import MASKED
from distkge.support.jit import kernel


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
        row = scores[group, i : i + 1]
        mask(scores[group, i], candidate_ids[group], target_ids[group, i])
        tops[group, i], totals[group, i] = exponentiate(row, log_weights[group : group + 1])


class _DotLogSumExp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, queries: Tensor, candidates: Tensor, *others: Tensor) -> Tensor:
        count = candidates.shape[1]
        padded = queries.new_empty(*queries.shape[:2], count + -count % LANES)
        weights = product(queries, candidates.mT, out=padded[..., :count])
        tops, totals = queries.new_empty(2, *queries.shape[:2])
        launch(_exponentiate, padded, *(x.contiguous() for x in others), tops, totals)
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
