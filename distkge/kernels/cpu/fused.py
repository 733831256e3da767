"""A whole step of the commonest objective, a chunk at a time, without leaving the cache.

The query q is the element-wise product of an anchor and a relation, real or complex. The loss is
the sampled softmax of dot products, plus N3. With p the softmax weights of the negatives and P
their sum, its gradient is sum(p k) - P t by q, p q by a negative k, and -P q by the target t.
The anchor may be one more negative.
"""

from typing import Any

import numpy as np
from numba import float32, prange

from distkge.kernels.cpu import simd
from distkge.kernels.cpu.comparators import multiply
from distkge.kernels.cpu.elementwise import complex_product, load_parts, store_parts
from distkge.kernels.cpu.rows import prefetch_row
from distkge.kernels.cpu.simd import LANES, load_row, multiply_add, splat
from distkge.kernels.cpu.softmax import exponentiate_row
from distkge.kernels.reference import TINY
from distkge.models.losses import MASKED
from distkge.support.jit import called, inline, kernel

WHOLE = 64  # scores are padded to whole steps of the vectorised loops


@called
def _gather(table: np.ndarray, rows: np.ndarray, out: np.ndarray) -> None:
    for i in range(len(rows)):
        prefetch_row(table, rows[min(i + 2, len(rows) - 1)])
        source, target = table[rows[i]], out[i]
        for x in range(len(target)):
            target[x] = source[x]


@called
def _dots(a: np.ndarray, b: np.ndarray, out: np.ndarray) -> None:
    for i in range(len(a)):
        total = splat(0)
        for x in range(0, a.shape[1], LANES):
            total = multiply_add(load_row(a, i, x), load_row(b, i, x), total)
        simd.store_sums(out, i, total)


@inline
def _softmax(scores: np.ndarray, negatives: tuple, queries: tuple, shift: float) -> float:
    """The weighted loss. The scores of negatives, targets and anchors become its gradients."""
    (ids, log_weights), (target_ids, weights, positives, selves) = negatives, queries
    loss = 0.0
    for i in range(len(scores)):
        row = scores[i, : len(ids)]
        top, total = exponentiate_row(row, ids, log_weights, target_ids[i])
        drawn, positive, itself = top + np.log(total) + shift, positives[i, 0], selves[i, 0]
        most = max(drawn, positive, itself)
        drawn, itself = np.exp(drawn - most), np.exp(itself - most)
        whole = drawn + itself + np.exp(positive - most)
        loss += weights[i] * (np.log(whole) + (most - positive))
        scale = weights[i] / whole
        positives[i, 0], selves[i, 0], share = (
            -scale * (drawn + itself),
            scale * itself,
            scale * drawn / total,
        )
        for j in range(len(row)):
            row[j] *= share
    return loss


@inline
def _cubed(re: Any, im: Any, weight: Any, by_re: Any, by_im: Any) -> tuple[Any, Any, Any]:
    """weight * |z|^3, and a gradient with that of this term added."""
    square = multiply_add(re, re, im * im)
    size = square * simd.rsqrt(square + splat(TINY))
    slope = splat(3) * weight * size
    return (
        weight * size * square,
        multiply_add(slope, re, by_re),
        multiply_add(slope, im, by_im),
    )


@called
def _queries(a: np.ndarray, r: np.ndarray, is_complex: bool, sign: float, q: np.ndarray) -> None:
    m, lanes = len(a), a.shape[1] // (1 + is_complex)
    for i in range(m):
        for x in range(0, lanes, LANES):
            a_re, a_im = load_parts(a, i, x, is_complex)
            r_re, r_im = load_parts(r, i, x, is_complex)
            re, im = complex_product(a_re, a_im, r_re, r_im * splat(sign))
            store_parts(q, i, x, is_complex, re, im)


@inline
def _add_parts(
    rows: np.ndarray, i: int, x: int, is_complex: bool, adds: bool, re: Any, im: Any
) -> None:
    """Store components, added to what is there already if `adds`."""
    if adds:
        old_re, old_im = load_parts(rows, i, x, is_complex)
        re, im = re + old_re, im + old_im
    store_parts(rows, i, x, is_complex, re, im)


@called
def _finish(rows: tuple, columns: tuple, is_complex: bool, sign: float, adds: bool) -> None:
    """The gradients of anchors and targets, with N3's. Those of the relations replace them."""
    (a, r, t, q, by_q, by_a, by_t), (pulls, pushes, cubes, penalties) = rows, columns
    m, lanes = len(a), a.shape[1] // (1 + is_complex)
    for i in range(m):
        penalty, weight = splat(0), splat(cubes[i, 0])
        pull, push = splat(pulls[i, 0]), splat(pushes[i, 0])
        for x in range(0, lanes, LANES):
            a_re, a_im = load_parts(a, i, x, is_complex)
            g_re, g_im = load_parts(by_q, i, x, is_complex)
            g_re, g_im = multiply_add(push, a_re, g_re), multiply_add(push, a_im, g_im)
            re, im = load_parts(t, i, x, is_complex)
            g_re, g_im = multiply_add(pull, re, g_re), multiply_add(pull, im, g_im)
            q_re, q_im = load_parts(q, i, x, is_complex)
            _add_parts(by_t, i, x, is_complex, adds, pull * q_re, pull * q_im)
            r_re, r_im = load_parts(r, i, x, is_complex)
            re, im = complex_product(g_re, g_im, r_re, r_im * splat(-sign))
            re, im = multiply_add(push, q_re, re), multiply_add(push, q_im, im)
            # An anchor is the other side's target too.
            term, re, im = _cubed(a_re, a_im, weight + weight, re, im)
            penalty = penalty + term
            _add_parts(by_a, i, x, is_complex, adds, re, im)
            re, im = complex_product(g_re, g_im, a_re, a_im * splat(-1))
            term, re, im = _cubed(r_re, r_im, weight, re, im * splat(sign))
            penalty = penalty + term
            store_parts(r, i, x, is_complex, re, im)
        simd.store_sums(penalties, i, penalty)


@called
def _collect(
    rows: np.ndarray,
    gradients: np.ndarray,
    out_rows: np.ndarray,
    out: np.ndarray,
    used: int,
    sought: int,
) -> None:
    """Append gradients to `used` outputs. The first `sought` join any output of their row."""
    at = 0
    for i in range(len(rows)):
        tries = 0 if i < sought else used
        while tries < used and out_rows[at] != rows[i]:  # mostly at or just after the last match
            at, tries = at + 1 if at + 1 < used else 0, tries + 1
        source, target = gradients[i], out[at if tries < used else used]
        if tries < used:
            for x in range(len(source)):
                target[x] += source[x]
        else:
            for x in range(len(source)):
                target[x] = source[x]
            out_rows[used], used = rows[i], used + 1
    for i in range(used, len(out_rows)):
        out_rows[i] = -1


@kernel(
    "void(UniTuple(f4[:, ::1], 2), UniTuple(i4[:, :, ::1], 5), f4[:, ::1], f4[:, :, ::1],"
    " i8, b1, b1, f4, f4, f4[:, :, ::1], f8[::1], UniTuple(f4[:, :, :, ::1], 2))",
    parallel=True,
)
def product_softmax(
    tables: tuple,
    indexes: tuple,
    weights: np.ndarray,
    log_weights: np.ndarray,
    taken: int,
    with_anchor: bool,
    is_complex: bool,
    shift: float,
    n3: float,
    scratch: np.ndarray,
    losses: np.ndarray,
    gradients: tuple,
) -> None:
    """Each chunk's loss, and its gradients [chunks, sides, rows, width] by entity and by relation.

    `indexes` has the batch's entity ids, entity rows and relation rows, and then gets the row of
    each gradient, or -1. A chunk's repeats of a row are mostly summed. `scratch` has 5 m + n rows
    for each thread. With one row of relations for both sides, the head side takes its conjugate.
    """
    (entities, relations), (by_entity, by_relation) = tables, gradients
    ids, entity_rows, relation_rows, entity_outputs, relation_outputs = indexes
    m, n = weights.shape[1], log_weights.shape[2]
    padded = -(-n // WHOLE) * WHOLE
    for thread in prange(len(scratch)):
        own = scratch[thread]
        r, q, by_q, k = own[2 * m : 3 * m], own[3 * m : 4 * m], own[4 * m : 5 * m], own[5 * m :]
        scores = np.empty((m, padded + 16), np.float32)  # an odd stride spares the cache's sets
        ones, pulls, pushes, cubes, penalties = np.empty((5, max(m, n), 1), np.float32)
        drawn, logs = np.empty(padded, np.int32), np.empty(padded, np.float32)
        for i in range(len(ones)):
            ones[i, 0] = 1
        for chunk in range(np.intp(thread), len(losses), len(scratch)):
            losses[chunk], is_empty = 0, ids[chunk, 0, 0] < 0
            for side in range(2):
                for i in range(m + n):
                    entity_outputs[chunk, side, i] = -1 if is_empty else entity_rows[chunk, side, i]
                for i in range(m):
                    relation_outputs[chunk, side, i] = -1
            if is_empty:
                continue
            for side in range(2):
                _gather(entities, entity_rows[chunk, side, :m], own[side * m :])
            for side in range(2):
                a, t = own[side * m :][:m], own[(1 - side) * m :][:m]
                direction = min(side, relation_rows.shape[1] - 1)
                sign = float32(1 if direction == side else -1)
                _gather(entities, entity_rows[chunk, side, m:], k)
                _gather(relations, relation_rows[chunk, direction], r)
                _queries(a, r, is_complex, sign, q)
                multiply(q, k.T, ones, scores[:, :n])
                _dots(q, t, pulls[:m])
                _dots(q, a, pushes[:m])
                for j in range(padded):
                    drawn[j] = ids[chunk, side, m + j] if j < n else -1
                    logs[j] = log_weights[chunk, side, j] if j < n else 0
                for i in range(m):
                    cubes[i, 0] = n3 * weights[chunk, i]
                    for j in range(n, padded):
                        scores[i, j] = 0
                    if not with_anchor or ids[chunk, 0, i] == ids[chunk, 1, i]:
                        pushes[i, 0] = MASKED
                by_query = ids[chunk, 1 - side], weights[chunk], pulls, pushes
                loss = _softmax(scores, (drawn, logs), by_query, shift)
                multiply(scores[:, :n], k, ones, by_q)
                multiply(scores[:, :n].T, q, ones, k)

                by_a, by_t = by_entity[chunk, side], by_entity[chunk, 1 - side]
                columns = pulls[:m], pushes[:m], cubes[:m], penalties[:m]
                _finish((a, r, t, q, by_q, by_a[:m], by_t[:m]), columns, is_complex, sign, side > 0)
                # The first `taken` negatives are among the chunk's targets.
                _collect(
                    entity_rows[chunk, side, m:], k, entity_outputs[chunk, 1 - side], by_t, m, taken
                )
                outputs = relation_outputs[chunk, side], by_relation[chunk, side]
                _collect(relation_rows[chunk, direction], r, outputs[0], outputs[1], 0, m)
                for i in range(m):
                    loss += penalties[i, 0]
                losses[chunk] += loss
