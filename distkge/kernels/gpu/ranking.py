"""Evaluation: float32 scores whose bits depend on the pair alone, and the counting of rivals."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from distkge.kernels.gpu.distances import sum_components
from distkge.kernels.gpu.tiles import as_columns, launch, place
from distkge.models.algebra import Comparator

ROWS, COLUMNS, DEPTH = 64, 128, 16  # a tile of the product
BLOCK, SPAN = 1024, 16384  # the scores that a counting program reads at once, and in all


@triton.jit
def _exact_dot(
    queries: tl.tensor,
    candidates: tl.tensor,
    out: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """The vectors are columns, padded to whole tiles. A score is one chain of multiply-adds."""
    group, tile_j, tile_i = place(tl.cdiv(m, ROWS), tl.cdiv(n, COLUMNS))
    padded_m = tl.cast(tl.cdiv(m, ROWS), tl.int64) * ROWS
    padded_n = tl.cast(tl.cdiv(n, COLUMNS), tl.int64) * COLUMNS
    i = (tile_i * ROWS + tl.arange(0, ROWS))[:, None]
    j = (tile_j * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    x = tl.arange(0, DEPTH)
    query_at = queries + (group * WIDTH + x[None, :]) * padded_m + i
    candidate_at = candidates + (group * WIDTH + x[:, None]) * padded_n + j
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for start in range(0, WIDTH, DEPTH):
        query = tl.load(query_at, x[None, :] < WIDTH - start, other=0.0)
        candidate = tl.load(candidate_at, x[:, None] < WIDTH - start, other=0.0)
        total = tl.dot(query, candidate, total, input_precision="ieee")
        query_at += DEPTH * padded_m
        candidate_at += DEPTH * padded_n
    tl.store(out + (group * m + i) * n + j, total, (i < m) & (j < n))


def exact_scores(queries: Tensor, candidates: Tensor, comparator: Comparator) -> Tensor:
    """[groups, m, n]: dot products, or negated distances, in float32 and with no gradient."""
    queries, candidates = queries.detach(), candidates.detach()
    if comparator != Comparator.DOT:
        return sum_components(queries, candidates, comparator, exact=True)
    (groups, m, width), n = queries.shape, candidates.shape[1]
    left, right = as_columns(queries, ROWS), as_columns(candidates, COLUMNS)
    out = left.new_empty(groups, m, n)
    tiles = groups * triton.cdiv(m, ROWS) * triton.cdiv(n, COLUMNS)
    launch(_exact_dot, tiles, left, right, out, m, n, width, ROWS, COLUMNS, DEPTH)
    return out


@triton.jit
def _count(
    scores: tl.tensor,
    rows: tl.tensor,
    targets: tl.tensor,
    counts: tl.tensor,
    n: tl.tensor,
    BLOCK: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    at, _, part = place(tl.cdiv(n, SPAN), 1)
    row, target = tl.load(rows + at), tl.load(targets + at)
    length = tl.minimum(SPAN, n - part * SPAN).to(tl.int32)
    above = tl.zeros([BLOCK], tl.int32)
    equal = tl.zeros([BLOCK], tl.int32)
    invalid = tl.zeros([BLOCK], tl.int32)
    for start in range(0, length, BLOCK):
        j = start + tl.arange(0, BLOCK)
        score = tl.load(scores + row * n + part * SPAN + j, j < length, other=float("-inf"))
        above += (score > target).to(tl.int32)
        equal += ((score == target) & (j < length)).to(tl.int32)
        invalid += (score != score).to(tl.int32)
    tl.atomic_add(counts + 3 * at, tl.sum(above).to(tl.int64), sem="relaxed")
    tl.atomic_add(counts + 3 * at + 1, tl.sum(equal).to(tl.int64), sem="relaxed")
    tl.atomic_add(counts + 3 * at + 2, tl.sum(invalid).to(tl.int64), sem="relaxed")


def count_higher(scores: Tensor, rows: Tensor, targets: Tensor) -> Tensor:
    m, n = len(rows), scores.shape[1]
    counts = scores.new_zeros(m, 3, dtype=torch.int64)
    tensors = scores.contiguous(), rows.contiguous(), targets.contiguous(), counts
    launch(_count, m * triton.cdiv(n, SPAN), *tensors, n, BLOCK, SPAN)
    return counts
