"""The parts of a fused step, for the rows of one chunk and side. Each has a gradient beside it.

A `model` is (is_complex, query, comparator, margin). Its query is the element-wise PRODUCT of an
anchor and a relation, real or complex; or their SUM; or it is GIVEN in the relation's place.
"""

from typing import Any

import numpy as np
from numba import float32

from distkge.kernels.cpu import bfloat16, simd
from distkge.kernels.cpu.comparators import DOT, L1, L2, MODULI, compare, pull
from distkge.kernels.cpu.elementwise import (
    complex_product,
    components,
    dot,
    load_parts,
    store_parts,
)
from distkge.kernels.cpu.losses import differentiate, mask
from distkge.kernels.cpu.simd import LANES, if_less, load_row, multiply_add, splat, store, strided
from distkge.kernels.reference import TINY
from distkge.models.losses import MASKED
from distkge.support.jit import apart, called, caller, inline, pasted

PRODUCT, SUM, GIVEN = range(3)
NOISE = 1e-6  # a squared L2 distance under this share of the squared norms is rounding


@inline
def _query(
    model: tuple, a_re: Any, a_im: Any, r_re: Any, r_im: Any, sign: float
) -> tuple[Any, Any]:
    """A sign of -1 asks for the head, with the relation that asks for the tail."""
    if model[1] == GIVEN:
        return r_re, r_im
    if model[1] == SUM:
        return multiply_add(r_re, splat(sign), a_re), a_im
    return complex_product(a_re, a_im, r_re, r_im * splat(sign))


@inline
def _term(comparator: int, q_re: Any, q_im: Any, re: Any, im: Any) -> Any:
    """What some components add to a dot product, or to a distance (squared, for L2)."""
    if comparator == DOT:
        return multiply_add(q_re, re, q_im * im)
    re, im = q_re - re, q_im - im
    if comparator == L1:
        return simd.absolute(re)
    square = multiply_add(re, re, im * im)
    return simd.sqrt(square) if comparator == MODULI else square


@inline
def _slopes(
    comparator: int, q_re: Any, q_im: Any, re: Any, im: Any, by: Any
) -> tuple[Any, Any, Any, Any]:
    """`by` times a score's gradient by the query, and by the candidate. L2's lacks 1 / distance."""
    if comparator == DOT:
        return by * re, by * im, by * q_re, by * q_im
    re, im = re - q_re, im - q_im
    if comparator == L1:
        re = simd.sign(re)
    elif comparator == MODULI:
        by = by * simd.rsqrt(multiply_add(re, re, multiply_add(im, im, splat(TINY))))
    return by * re, by * im, splat(0) - by * re, splat(0) - by * im


@inline
def _penalty(is_cubed: bool, re: Any, im: Any, weight: Any) -> tuple[Any, Any]:
    """weight * |z|^3 or weight * |z|^2, and its gradient over z."""
    square = multiply_add(re, re, im * im)
    if not is_cubed:
        return weight * square, weight + weight
    size = weight * square * simd.rsqrt(square + splat(TINY))
    return size * square, splat(3) * size


@called
def ask(model: tuple, sign: float, rows: tuple, pairs: np.ndarray) -> None:
    """Make the queries. `pairs` [m, 4] gets the target's and anchor's scores, and L2's 1 / d."""
    (a, r, t, q), (is_complex, _, comparator, margin) = rows, model
    count = components(a, is_complex)
    for i in range(len(a)):
        target, itself = splat(0), splat(0)
        for x in range(0, count, LANES):
            at = i, x, count, is_complex
            a_re, a_im = load_parts(a, at)
            re, im = load_parts(r, at)
            q_re, q_im = _query(model, a_re, a_im, re, im, sign)
            store_parts(q, at, q_re, q_im)
            re, im = load_parts(t, at)
            target = target + _term(comparator, q_re, q_im, re, im)
            itself = itself + _term(comparator, q_re, q_im, a_re, a_im)
        for which, total in enumerate((simd.total(target), simd.total(itself))):
            value = np.sqrt(total) if comparator == L2 else total
            pairs[i, which] = value if comparator == DOT else margin - value
            pairs[i, 2 + which] = 1 if comparator != L2 else 1 / value if value > 1e-15 else 0


@called
def _squares(rows: np.ndarray, out: np.ndarray) -> None:
    for i in range(len(rows)):
        out[0, i] = dot(rows, i, rows, i)


@pasted
def _multiply(a: np.ndarray, b: np.ndarray, work: tuple, out: np.ndarray) -> None:
    if len(work[3]):
        bfloat16.multiply(strided(a), strided(b), work[3], strided(out))
    else:
        compare(a, b, DOT, work[0], out)


@pasted
def score(model: tuple, q: np.ndarray, k: np.ndarray, work: tuple) -> None:
    """Each query against each negative. L2 goes through dot products, and keeps 1 / distance.

    `work` has a column of ones, the scores, the inverses, and room for bfloat16 if that is used.
    """
    (ones, scores, inverses, room), n = work, len(k)
    comparator, margin = model[2], splat(model[3])
    if len(room) and comparator == L2:  # the norms must be those of what is multiplied
        bfloat16.round_rows(q)
        bfloat16.round_rows(k)
    if comparator in (DOT, L2):
        _multiply(q, k.T, work, scores[:, :n])
    else:
        compare(q, k.T, comparator, ones, scores[:, :n])
    if comparator == DOT:
        return
    of_queries, of_negatives = np.empty((1, len(q)), np.float32), np.empty((1, n), np.float32)
    if comparator == L2:
        _squares(q, of_queries)
        _squares(k, of_negatives)
    for i in range(len(q)):
        for j in range(0, n, LANES):
            distance = load_row(scores, i, j)
            if comparator == L2:
                norms = load_row(of_negatives, 0, j) + splat(of_queries[0, i])
                square = multiply_add(distance, splat(-2), norms)
                floor = multiply_add(norms, splat(NOISE), splat(TINY))
                inverse = if_less(square, floor, splat(0), simd.rsqrt(square))
                store(inverses, i, j, inverse)
                distance = square * inverse
            store(scores, i, j, margin - distance)


@pasted
def score_back(
    model: tuple, q: np.ndarray, k: np.ndarray, work: tuple, by_q: np.ndarray, by_k: np.ndarray
) -> None:
    """The scores have become slopes: gradients by dot products, or by distances (L2: over them)."""
    _, slopes, _, room = work
    is_complex, comparator, weights = model[0], model[2], slopes[:, : len(k)]
    if comparator in (L1, MODULI):
        for x in range(0, components(q, is_complex), LANES):
            pull(q, k, slopes, x, is_complex, by_q, by_k)
        return
    if len(room) and comparator == L2:
        bfloat16.round_rows(slopes)
    _multiply(weights, k, work, by_q)
    _multiply(weights.T, q, work, by_k)
    if comparator == L2:  # each row is also pushed back along itself
        columns = np.zeros((1, len(k)), np.float32)
        for i in range(len(q)):
            total = splat(0)
            for j in range(0, len(k), LANES):
                total = total + load_row(weights, i, j)
                store(columns, 0, j, load_row(columns, 0, j) + load_row(weights, i, j))
            add_multiple(by_q[i], q[i], -simd.total(total))
        for j in range(len(k)):
            add_multiple(by_k[j], k[j], -columns[0, j])


@inline
def add_multiple(total: np.ndarray, row: np.ndarray, factor: float) -> None:
    for x in range(len(row)):
        total[x] += factor * row[x]


@inline
def _add_parts(rows: np.ndarray, at: tuple, adds: bool, re: Any, im: Any) -> None:
    """Store components, added to what is there already if `adds`."""
    if adds:
        old_re, old_im = load_parts(rows, at)
        re, im = re + old_re, im + old_im
    store_parts(rows, at, re, im)


@called
def ask_back(
    model: tuple,
    regularizer: tuple,
    sign: float,
    rows: tuple,
    pairs: np.ndarray,
    weights: np.ndarray,
    adds: bool,
) -> float:
    """Returns the penalty. Anchors and targets get gradients, and relations become theirs.

    `pairs` has the gradients by `ask`'s scores. `regularizer` is (is_cubed, an entity's weight, a
    relation's). Each edge has a weight too.
    """
    (a, r, t, q, by_q, by_a, by_t), (is_complex, query, comparator, _) = rows, model
    is_cubed, penalty, count = regularizer[0], splat(0), components(a, is_complex)
    for i in range(len(a)):
        # An anchor is the other side's target too.
        of_anchor = splat(float32(2) * regularizer[1] * weights[i])
        of_relation = splat(regularizer[2] * weights[i])
        by_target, by_itself = splat(pairs[i, 0]), splat(pairs[i, 1])
        for x in range(0, count, LANES):
            at = i, x, count, is_complex
            g_re, g_im = load_parts(by_q, at)
            q_re, q_im = load_parts(q, at)
            re, im = load_parts(t, at)
            u_re, u_im, re, im = _slopes(comparator, q_re, q_im, re, im, by_target)
            _add_parts(by_t, at, adds, re, im)
            g_re, g_im = g_re + u_re, g_im + u_im
            a_re, a_im = load_parts(a, at)
            u_re, u_im, v_re, v_im = _slopes(comparator, q_re, q_im, a_re, a_im, by_itself)
            g_re, g_im = g_re + u_re, g_im + u_im
            r_re, r_im = load_parts(r, at)
            if query == GIVEN:
                re, im, u_re, u_im = splat(0), splat(0), g_re, g_im
            elif query == SUM:
                re, im, u_re, u_im = g_re, g_im, g_re * splat(sign), g_im
            else:
                re, im = complex_product(g_re, g_im, r_re, r_im * splat(-sign))
                u_re, u_im = complex_product(g_re, g_im, a_re, splat(0) - a_im)
                u_im = u_im * splat(sign)
            re, im = re + v_re, im + v_im
            if regularizer[1]:
                term, slope = _penalty(is_cubed, a_re, a_im, of_anchor)
                re, im = multiply_add(slope, a_re, re), multiply_add(slope, a_im, im)
                other, slope = _penalty(is_cubed, r_re, r_im, of_relation)
                u_re, u_im = multiply_add(slope, r_re, u_re), multiply_add(slope, r_im, u_im)
                penalty = penalty + term + other
            _add_parts(by_a, at, adds, re, im)
            store_parts(r, at, u_re, u_im)
    return simd.total(penalty)


@called
def _losses(comparator: int, loss: tuple, negatives: tuple, queries: tuple, work: tuple) -> float:
    """The weighted loss. `scores` and `pairs` become what `score_back` and `ask_back` take.

    The anchor follows the n negatives, as one more, unless its log weight is MASKED.
    """
    (ids, logs, known), (anchor_ids, target_ids, weights, pairs) = negatives, queries
    (_, scores, inverses, _), n, total = work, len(ids), 0.0
    has_anchor = logs[0, n] > MASKED
    width = -(-(n + has_anchor) // LANES) * LANES
    for i in range(len(scores)):
        row, flat = scores[i : i + 1, :width], scores[i, :width]
        mask(flat, ids, target_ids[i])
        for j in range(n if len(known) else 0):
            flat[j] = float32(MASKED) if known[i, j] else flat[j]
        if has_anchor and anchor_ids[i] != target_ids[i]:
            row[0, n] = pairs[i, 1]
        value, by_positive, scale = differentiate(loss, row, logs, pairs[i, 0])
        total, scale = total + weights[i] * value, scale * weights[i]
        pairs[i, 0] = weights[i] * by_positive * pairs[i, 2]
        pairs[i, 1] = scale * row[0, n] * pairs[i, 3] if has_anchor else 0
        factor = splat(scale if comparator in (DOT, L2) else -scale)
        for j in range(0, n, LANES):
            slopes = load_row(row, 0, j) * factor
            store(row, 0, j, slopes * load_row(inverses, i, j) if comparator == L2 else slopes)
    return total


SETTINGS = "Tuple((Tuple((b1, i8, i8, f4)), Tuple((i8, f4, f4)), Tuple((b1, f4, f4))))"
ARGUMENTS = (
    f"{SETTINGS}, f4, UniTuple(f4[:, ::1], 5), UniTuple(f4[:, ::1], 4),"
    " Tuple((i4[::1], i4[::1], f4[::1], i4[::1], f4[:, ::1], b1[:, ::1])),"
    " Tuple((f4[:, ::1], f4[:, ::1], f4[:, ::1], f4[::1])), b1"
)
contrast_at = caller(f"f8({ARGUMENTS})")


@apart(f"f8({ARGUMENTS})")
def contrast(
    settings: tuple, sign: float, rows: tuple, gradients: tuple, ids: tuple, work: tuple, adds: bool
) -> float:
    """Some queries against their negatives: the weighted loss and penalty, and all gradients.

    `rows` has the anchors, relations, targets, room for the queries, and the negatives. Relations
    become their gradients, and those of anchors and targets are added to what is there if `adds`.
    `ids` has the anchors', the targets' and the edges' weights; and the negatives', their log
    weights and the known ones.
    """
    (model, loss, regularizer), (a, r, t, q, k), (by_a, by_t, by_q, by_k) = (
        settings,
        rows,
        gradients,
    )
    pairs = np.empty((len(a), 4), np.float32)
    ask(model, sign, (a, r, t, q), pairs)
    score(model, q, k, work)
    total = _losses(model[2], loss, ids[3:], (*ids[:3], pairs), work)
    score_back(model, q, k, work, by_q, by_k)
    back = a, r, t, q, by_q, by_a, by_t
    return total + ask_back(model, regularizer, sign, back, pairs, ids[2], adds)
