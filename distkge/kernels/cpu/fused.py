"""A whole step of the commonest objective, a side of a chunk at a time, without leaving the cache.

The query q is the element-wise product of an anchor and a relation, real or complex. The loss is
the sampled softmax of dot products, plus N3. With p the softmax weights of the negatives and P
their sum, its gradient is sum(p k) - P t by q, p q by a negative k, and -P q by the target t.
"""

from typing import Any

import numpy as np
from numba import float32, prange

from distkge.kernels.cpu import simd
from distkge.kernels.cpu.comparators import multiply
from distkge.kernels.cpu.elementwise import complex_product, load_parts, magnitude, store_parts
from distkge.kernels.cpu.simd import LANES, ROWS, down, full, load, multiply_add
from distkge.kernels.cpu.softmax import exponentiate_row
from distkge.support.jit import called, inline, kernel

WHOLE = 64  # scores are padded to whole steps of the vectorised loops


@called
def _gather(table: np.ndarray, rows: np.ndarray, out: np.ndarray) -> None:
    for i in range(len(rows)):
        source, target = table[rows[i]], out[i]
        for x in range(len(target)):
            target[x] = source[x]


@called
def _dots(a: np.ndarray, b: np.ndarray, out: np.ndarray) -> None:
    for i in range(0, len(a), ROWS):
        total = full(0)
        for x in range(0, a.shape[1], LANES):
            total = multiply_add(load(a, i, x), load(b, i, x), total)
        simd.store_sums(out, i, total)


@called
def _softmax(
    scores: np.ndarray,
    rivals: np.ndarray,
    targets: np.ndarray,
    weights: np.ndarray,
    shift: float,
    positives: np.ndarray,
) -> float:
    """The weighted loss. The scores and the positives become its gradients by them."""
    loss = 0.0
    for i in range(len(scores)):
        row = scores[i, : len(rivals)]
        top, total = exponentiate_row(row, rivals, targets[i])
        gap = top + np.log(total) + shift - positives[i, 0]
        small = np.exp(-abs(gap))
        loss += weights[i] * (np.log1p(small) + (gap if gap > 0 else 0))
        pull = weights[i] * (float32(1) if gap > 0 else small) / (float32(1) + small)
        positives[i, 0], share = -pull, pull / total
        for j in range(len(row)):
            row[j] *= share
    return loss


@inline
def _cubed(re: Any, im: Any, weight: Any, by_re: Any, by_im: Any) -> tuple[Any, Any, Any]:
    """weight * |z|^3, and a gradient with that of this term added."""
    size = magnitude(re, im)
    slope = full(3) * weight * size
    return (
        weight * size * size * size,
        multiply_add(slope, re, by_re),
        multiply_add(slope, im, by_im),
    )


@called
def _queries(a: np.ndarray, r: np.ndarray, is_complex: bool, sign: float, q: np.ndarray) -> None:
    m, lanes = len(a), a.shape[1] // (1 + is_complex)
    for i in range(0, m, ROWS):
        for x in range(0, lanes, LANES):
            a_re, a_im = load_parts(a, i, x, is_complex)
            r_re, r_im = load_parts(r, i, x, is_complex)
            re, im = complex_product(a_re, a_im, r_re, r_im * full(sign))
            store_parts(q, i, x, is_complex, re, im)


@called
def _finish(rows: tuple, columns: tuple, is_complex: bool, sign: float) -> None:
    """Replace the anchors, relations and targets by their gradients, with those of N3."""
    (a, r, t, q, by_q), (pulls, cubes, penalties) = rows, columns
    m, lanes = len(a), a.shape[1] // (1 + is_complex)
    for i in range(0, m, ROWS):
        penalty, pull, weight = full(0), down(pulls, i, 0), down(cubes, i, 0)
        for x in range(0, lanes, LANES):
            g_re, g_im = load_parts(by_q, i, x, is_complex)
            re, im = load_parts(t, i, x, is_complex)
            g_re, g_im = multiply_add(pull, re, g_re), multiply_add(pull, im, g_im)
            re, im = load_parts(q, i, x, is_complex)
            store_parts(t, i, x, is_complex, pull * re, pull * im)
            a_re, a_im = load_parts(a, i, x, is_complex)
            r_re, r_im = load_parts(r, i, x, is_complex)
            re, im = complex_product(g_re, g_im, r_re, r_im * full(-sign))
            # An anchor is the other side's target too.
            term, re, im = _cubed(a_re, a_im, weight + weight, re, im)
            penalty = penalty + term
            store_parts(a, i, x, is_complex, re, im)
            re, im = complex_product(g_re, g_im, a_re, a_im * full(-1))
            im = im * full(sign)
            term, re, im = _cubed(r_re, r_im, weight, re, im)
            penalty = penalty + term
            store_parts(r, i, x, is_complex, re, im)
        simd.store_sums(penalties, i, penalty)


@kernel(
    "void(f4[:, ::1], f4[:, ::1], i4[:, :, ::1], i4[:, :, ::1], i4[:, :, ::1], f4[:, ::1],"
    " b1, f4, f4, f8[::1], f4[:, :, ::1], f4[:, :, ::1])",
    parallel=True,
)
def product_softmax(
    entities: np.ndarray,
    relations: np.ndarray,
    ids: np.ndarray,
    entity_rows: np.ndarray,
    relation_rows: np.ndarray,
    weights: np.ndarray,
    is_complex: bool,
    shift: float,
    n3: float,
    losses: np.ndarray,
    by_entity: np.ndarray,
    by_relation: np.ndarray,
) -> None:
    """The outputs are by chunk and side. `by_entity` is for anchors, negatives, then targets.

    With one row of relations for both sides, the head side takes its conjugate.
    """
    m, width = weights.shape[1], entities.shape[1]
    n = ids.shape[2] - m
    padded = -(-n // WHOLE) * WHOLE
    for task in prange(len(losses)):
        chunk, side = divmod(np.intp(task), 2)
        if ids[chunk, side, 0] < 0:  # all padding, whose gradients nothing reads
            losses[task] = 0
            continue
        own = min(side, relation_rows.shape[1] - 1)
        sign = float32(1 if own == side else -1)
        # The rows are gathered into the places of their gradients.
        out, r = by_entity[task], by_relation[task]
        a, k, t = out[:m], out[m : m + n], out[m + n :]
        _gather(entities, entity_rows[chunk, side], out)
        _gather(entities, entity_rows[chunk, 1 - side, :m], t)
        _gather(relations, relation_rows[chunk, own], r)
        q, by_q = np.empty((2, m, width), np.float32)
        _queries(a, r, is_complex, sign, q)

        scores = np.empty((m, padded + 16), np.float32)  # an odd stride spares the cache's sets
        ones, pulls, cubes, penalties = np.empty((4, max(m, n), 1), np.float32)
        rivals = np.empty(padded, np.int32)
        for j in range(padded):
            rivals[j] = ids[chunk, side, m + j] if j < n else -1
        for i in range(len(ones)):
            ones[i, 0] = 1
        for i in range(m):
            cubes[i, 0] = n3 * weights[chunk, i]
            for j in range(n, padded):
                scores[i, j] = 0
        multiply(q, k.T, ones, scores[:, :n])
        _dots(q, t, pulls[:m])
        loss = _softmax(scores, rivals, ids[chunk, 1 - side], weights[chunk], shift, pulls)
        multiply(scores[:, :n], k, ones, by_q)
        multiply(scores[:, :n].T, q, ones, k)

        _finish((a, r, t, q, by_q), (pulls[:m], cubes[:m], penalties[:m]), is_complex, sign)
        for i in range(m):
            loss += penalties[i, 0]
        losses[task] = loss
