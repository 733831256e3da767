"""Dot products fused with their log-sum-exp: the [m, n] scores never reach device memory.

Queries and candidates are padded to whole tiles first, so that the kernels test no bounds.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from distkge.kernels import reference
from distkge.kernels.gpu import products
from distkge.kernels.gpu.products import as_operand, pairwise
from distkge.kernels.gpu.tiles import launch, place, split_sum
from distkge.models import Comparator, losses

LOG2E = tl.constexpr(math.log2(math.e))
MASKED = tl.constexpr(losses.MASKED)
TILE = 64
WIDEST = 256  # a wider tile does not fit in registers


@triton.jit
def _rows(
    vectors: tl.tensor, first: tl.tensor, TILE: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    """The addresses of a tile of rows."""
    offsets = tl.arange(0, TILE)[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]
    return vectors + first * WIDTH + offsets


@triton.jit
def _query_pass(
    queries: tl.tensor,
    candidates: tl.tensor,
    target_ids: tl.tensor,
    candidate_ids: tl.tensor,
    log_weights: tl.tensor,
    logsumexps: tl.tensor,
    means: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    parts: tl.tensor,
    span: tl.tensor,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """For each query and `span` candidates: the log-sum-exp, and their softmax-weighted mean."""
    group, part, tile = place(m // TILE, parts)
    lanes, i = tl.arange(0, TILE), group * m + tile * TILE
    query = tl.load(_rows(queries, i, TILE, WIDTH))
    target = tl.load(target_ids + i + lanes)
    top = tl.full([TILE], MASKED, tl.float32)  # finite, so that -inf less it is never NaN
    total = tl.zeros([TILE], tl.float32)
    weighted = tl.zeros([TILE, WIDTH], tl.float32)
    for step in range(tl.minimum(span, n - part * span).to(tl.int32) // TILE):
        j = group * n + part * span + step * TILE
        candidate = tl.load(_rows(candidates, j, TILE, WIDTH))
        ids = tl.load(candidate_ids + j + lanes)[None, :]
        scores = (
            tl.dot(query, tl.trans(candidate)) + tl.load(log_weights + j + lanes)[None, :]
        ) * LOG2E
        scores = tl.where((ids == target[:, None]) | (ids < 0), float("-inf"), scores)
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights = tl.exp2(scores - new_top[:, None])
        shrink = tl.exp2(top - new_top)
        total = total * shrink + tl.sum(weights, 1)
        weighted = tl.dot(weights.to(candidate.dtype), candidate, weighted * shrink[:, None])
        top = new_top
    empty = total == 0
    total = tl.where(empty, 1.0, total)
    at = (group * parts + part) * m + tile * TILE
    tl.store(logsumexps + at + lanes, tl.where(empty, MASKED, (top + tl.log2(total)) / LOG2E))
    tl.store(_rows(means, at, TILE, WIDTH), weighted / total[:, None])


@triton.jit
def _candidate_pass(
    queries: tl.tensor,
    candidates: tl.tensor,
    target_ids: tl.tensor,
    candidate_ids: tl.tensor,
    log_weights: tl.tensor,
    logsumexps: tl.tensor,
    gradients: tl.tensor,
    out: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    parts: tl.tensor,
    span: tl.tensor,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    SPLIT: tl.constexpr,
) -> None:
    """For each candidate: the sum over `span` queries of gradient * softmax weight * query."""
    group, part, tile = place(n // TILE, parts)
    lanes, j = tl.arange(0, TILE), group * n + tile * TILE
    candidate = tl.load(_rows(candidates, j, TILE, WIDTH))
    ids = tl.load(candidate_ids + j + lanes)[:, None]
    log_weight = tl.load(log_weights + j + lanes)[:, None]
    total = tl.zeros([TILE, WIDTH], tl.float32)
    for step in range(tl.minimum(span, m - part * span).to(tl.int32) // TILE):
        i = group * m + part * span + step * TILE
        query = tl.load(_rows(queries, i, TILE, WIDTH))
        target = tl.load(target_ids + i + lanes)[None, :]
        logsumexp = tl.load(logsumexps + i + lanes)[None, :]
        gradient = tl.load(gradients + i + lanes)[None, :]
        scores = tl.dot(candidate, tl.trans(query)) + log_weight
        weights = tl.exp2((scores - logsumexp) * LOG2E) * gradient
        weights = tl.where(ids == target, 0.0, weights)
        total = tl.dot(weights.to(query.dtype), query, total)
    total = tl.where(ids < 0, 0.0, total)  # a padding row may have overflowed, but only into itself
    at = _rows(out, j, TILE, WIDTH)
    if SPLIT:
        tl.atomic_add(at, total, sem="relaxed")
    else:
        tl.store(at, total)


@torch.library.custom_op("distkge_gpu::logsumexp", mutates_args=())
def _logsumexp(
    queries: Tensor,
    candidates: Tensor,
    target_ids: Tensor,
    candidate_ids: Tensor,
    log_weights: Tensor,
) -> tuple[Tensor, Tensor]:
    """Each query's log-sum-exp, and its derivative: the softmax-weighted mean of the candidates."""
    (groups, m, width), n = queries.shape, candidates.shape[1]
    tiles = groups * (m // TILE)
    parts, span = split_sum(n, tiles, 512, 16 * TILE)
    logsumexps = queries.new_empty(groups, parts, m, dtype=torch.float32)
    means = queries.new_empty(groups, parts, m, width)
    inputs = [x.contiguous() for x in (queries, candidates, target_ids, candidate_ids, log_weights)]
    sizes = m, n, parts, span, width, TILE
    stages = 3 if width <= 128 else 2  # sm_86 and sm_89 have 99 KB of shared memory
    launch(_query_pass, tiles * parts, *inputs, logsumexps, means, *sizes, num_stages=stages)
    if parts == 1:
        return logsumexps.view(groups, m), means.view(queries.shape)
    mean = (logsumexps.softmax(1)[..., None] * means).sum(1)
    return logsumexps.logsumexp(1), mean.to(queries.dtype)


@torch.library.custom_op("distkge_gpu::logsumexp_gradient", mutates_args=())
def _candidate_gradient(
    queries: Tensor,
    candidates: Tensor,
    target_ids: Tensor,
    candidate_ids: Tensor,
    log_weights: Tensor,
    logsumexps: Tensor,
    gradients: Tensor,
) -> Tensor:
    (groups, m, width), n = queries.shape, candidates.shape[1]
    tiles = groups * (n // TILE)
    parts, span = split_sum(m, tiles, 2048, 16 * TILE)
    allocate = candidates.new_zeros if parts > 1 else candidates.new_empty
    out = allocate(candidates.shape, dtype=torch.float32)
    inputs = queries, candidates, target_ids, candidate_ids, log_weights, logsumexps, gradients
    tensors = [*(x.contiguous() for x in inputs), out]
    sizes = m, n, parts, span, width, TILE, parts > 1
    launch(_candidate_pass, tiles * parts, *tensors, *sizes, num_stages=2)
    return out


def _save(ctx: Any, inputs: tuple[Tensor, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs, *output)
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, gradients: Tensor, _: None) -> tuple[Tensor, Tensor, None, None, None]:
    *inputs, logsumexps, means = ctx.saved_tensors
    of_candidates = _candidate_gradient(*inputs, logsumexps, gradients)
    return means * gradients[..., None], of_candidates, None, None, None


_logsumexp.register_fake(
    lambda queries, *_: (
        queries.new_empty(queries.shape[:2], dtype=torch.float32),
        queries.new_empty(queries.shape),
    )
)
_logsumexp.register_autograd(_backward, setup_context=_save)
_candidate_gradient.register_fake(
    lambda _, candidates, *__: candidates.new_empty(candidates.shape, dtype=torch.float32)
)


def fuses_softmax(width: int, device: torch.device) -> bool:
    # An older card has no room for float32 tiles in its shared memory. A CPU is the interpreter.
    return width <= WIDEST and (device.type == "cpu" or products.has_bfloat16(device))


def dot_logsumexp(
    queries: Tensor,
    candidates: Tensor,
    target_ids: Tensor,
    candidate_ids: Tensor,
    log_weights: Tensor,
) -> Tensor:
    """float32 [groups, m]: the log-sum-exp of a query's dot products, less the excluded ones."""
    if not fuses_softmax(queries.shape[-1], queries.device):
        scores = pairwise(queries, candidates, Comparator.DOT) + log_weights[:, None]
        excluded = reference.excluded(target_ids, candidate_ids)
        return scores.masked_fill(excluded, losses.MASKED).logsumexp(-1)
    width = 16
    while width < queries.shape[-1]:
        width *= 2
    m, n = queries.shape[1], candidates.shape[1]
    return _logsumexp(
        as_operand(queries, width, -m % TILE),
        as_operand(candidates, width, -n % TILE),
        F.pad(target_ids, (0, -m % TILE), value=-1),
        F.pad(candidate_ids, (0, -n % TILE), value=-1),
        F.pad(log_weights, (0, -n % TILE)),
    )[0][:, :m]
