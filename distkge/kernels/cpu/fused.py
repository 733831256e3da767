"""The sampled softmax loss of dot products with all its gradients, a group at a time in cache.

With p the softmax weights of a query's negatives and P their sum, the loss has the gradient
sum(p k) - P t by the query, p q by a negative k, and -P q by the target t.
"""

from typing import Any

import numpy as np
import torch
from numba import float32, prange
from torch import Tensor

from distkge.jit import inline, kernel
from distkge.kernels.cpu import simd
from distkge.kernels.cpu.comparators import multiply
from distkge.kernels.cpu.simd import LANES, ROWS, down, full, load, multiply_add, store
from distkge.kernels.cpu.softmax import exponentiate_row
from distkge.kernels.cpu.threads import launch

WHOLE = 64  # scores are padded to whole steps of the vectorised loops


@inline
def _dots(a: np.ndarray, b: np.ndarray, out: np.ndarray) -> None:
    for i in range(0, len(a), ROWS):
        total = full(0)
        for x in range(0, a.shape[1], LANES):
            total = multiply_add(load(a, i, x), load(b, i, x), total)
        simd.store_sums(out, i, total)


@kernel(
    "void(f4[:, :, ::1], f4[:, :, ::1], f4[:, :, ::1], i4[:, :, ::1], f4[:, ::1], f4, f8[::1],"
    " f4[:, :, ::1], f4[:, :, ::1], f4[:, :, ::1])",
    parallel=True,
)
def _softmax(
    queries: np.ndarray,
    anchors: np.ndarray,
    negatives: np.ndarray,
    ids: np.ndarray,
    weights: np.ndarray,
    shift: float,
    losses: np.ndarray,
    by_query: np.ndarray,
    by_anchor: np.ndarray,
    by_negative: np.ndarray,
) -> None:
    groups, m, width = queries.shape
    n = negatives.shape[1]
    padded = -(-n // WHOLE) * WHOLE
    for task in prange(groups):
        group = np.intp(task)
        chunk, side = divmod(group, 2)
        q, k, t = queries[group], negatives[group], anchors[group ^ 1]
        rivals = np.empty(padded, np.int32)
        scores = np.empty((m, padded + 16), np.float32)  # an odd stride spares the cache's sets
        ones, positives, pulls = np.empty((3, max(m, n), 1), np.float32)
        for j in range(padded):
            rivals[j] = ids[chunk, side, m + j] if j < n else -1
        for i in range(len(ones)):
            ones[i, 0] = 1
        multiply(q, k.T, ones, scores[:, :n])
        _dots(q, t, positives[:m])
        loss = 0.0
        for i in range(m):
            row = scores[i, :padded]
            for j in range(n, padded):
                row[j] = 0
            top, total = exponentiate_row(row, rivals, ids[chunk, 1 - side, i])
            gap = top + np.log(total) + shift - positives[i, 0]
            small = np.exp(-abs(gap))
            loss += weights[chunk, i] * (np.log1p(small) + (gap if gap > 0 else 0))
            pull = weights[chunk, i] * (float32(1) if gap > 0 else small) / (float32(1) + small)
            pulls[i, 0], share = -pull, pull / total
            for j in range(padded):
                row[j] *= share
        losses[group] = loss
        multiply(scores[:, :n], k, ones, by_query[group])
        multiply(scores[:, :n].T, q, ones, by_negative[group])
        for i in range(0, m, ROWS):
            for x in range(0, width, LANES):
                pulled = multiply_add(
                    down(pulls[:m], i, 0), load(t, i, x), load(by_query[group], i, x)
                )
                store(by_query[group], i, x, pulled)
                store(by_anchor[group ^ 1], i, x, down(pulls[:m], i, 0) * load(q, i, x))


class _DotSoftmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        *tensors, shift = arguments
        rows = [x.contiguous().flatten(0, 1) for x in tensors[:3]]
        gradients = [torch.empty_like(x) for x in rows]
        losses = torch.empty(len(rows[0]), dtype=torch.float64)
        launch(_softmax, *rows, *(x.contiguous() for x in tensors[3:]), shift, losses, *gradients)
        ctx.gradients = [g.view(x.shape) for g, x in zip(gradients, tensors[:3], strict=True)]
        return losses.sum().float()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None  # autograd may now add to them in place
        return *(g if grad == 1 else g * grad for g in gradients), None, None, None


def dot_softmax(
    queries: Tensor, anchors: Tensor, negatives: Tensor, ids: Tensor, weights: Tensor, shift: float
) -> Tensor:
    return _DotSoftmax.apply(queries, anchors, negatives, ids, weights, shift)
