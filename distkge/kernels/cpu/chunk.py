"""The parts of a fused step, for the rows of one chunk and side. Each has a gradient beside it.

A `model` is (is_complex, translates, comparator, margin). Its query is the sum of an anchor and a
relation if it translates, and otherwise their element-wise product, real or complex.
"""

from typing import Any

import numpy as np
from numba import float32

from distkge.kernels.cpu import simd
from distkge.kernels.cpu.comparators import DOT, L1, L2, MODULI, compare, pull
from distkge.kernels.cpu.elementwise import complex_product, load_parts, store_parts
from distkge.kernels.cpu.simd import LANES, if_less, load_row, multiply_add, splat, store
from distkge.kernels.reference import TINY
from distkge.support.jit import called, inline

NOISE = 1e-6  # a squared L2 distance under this share of the squared norms is rounding


@inline
def _query(
    model: tuple, a_re: Any, a_im: Any, r_re: Any, r_im: Any, sign: float
) -> tuple[Any, Any]:
    """A sign of -1 asks for the head, with the relation that asks for the tail."""
    if model[1]:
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
    for i in range(len(a)):
        target, itself = splat(0), splat(0)
        for x in range(0, a.shape[1] // (1 + is_complex), LANES):
            a_re, a_im = load_parts(a, i, x, is_complex)
            re, im = load_parts(r, i, x, is_complex)
            q_re, q_im = _query(model, a_re, a_im, re, im, sign)
            store_parts(q, i, x, is_complex, q_re, q_im)
            re, im = load_parts(t, i, x, is_complex)
            target = target + _term(comparator, q_re, q_im, re, im)
            itself = itself + _term(comparator, q_re, q_im, a_re, a_im)
        for at, total in enumerate((simd.total(target), simd.total(itself))):
            value = np.sqrt(total) if comparator == L2 else total
            pairs[i, at] = value if comparator == DOT else margin - value
            pairs[i, 2 + at] = 1 if comparator != L2 else 1 / value if value > 1e-15 else 0


@called
def _squares(rows: np.ndarray, out: np.ndarray) -> None:
    for i in range(len(rows)):
        total = splat(0)
        for x in range(0, rows.shape[1], LANES):
            total = multiply_add(load_row(rows, i, x), load_row(rows, i, x), total)
        out[0, i] = simd.total(total)


@called
def score(
    model: tuple,
    q: np.ndarray,
    k: np.ndarray,
    ones: np.ndarray,
    scores: np.ndarray,
    inverses: np.ndarray,
) -> None:
    """Each query against each negative. L2 goes through dot products, and keeps 1 / distance."""
    comparator, margin, n = model[2], splat(model[3]), len(k)
    compare(q, k.T, DOT if comparator == L2 else comparator, ones, scores[:, :n])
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


@called
def score_back(
    model: tuple,
    q: np.ndarray,
    k: np.ndarray,
    ones: np.ndarray,
    slopes: np.ndarray,
    by_q: np.ndarray,
    by_k: np.ndarray,
) -> None:
    """From `slopes`: the gradients by the scores, for L2 over the distances, or else by those."""
    is_complex, comparator, weights = model[0], model[2], slopes[:, : len(k)]
    if comparator in (L1, MODULI):
        for x in range(0, q.shape[1] // (1 + is_complex), LANES):
            pull(q, k, slopes, x, is_complex, by_q, by_k)
        return
    compare(weights, k, DOT, ones, by_q)
    compare(weights.T, q, DOT, ones, by_k)
    if comparator == L2:  # each row is also pushed back along itself
        columns = np.zeros((1, len(k)), np.float32)
        for i in range(len(q)):
            total = splat(0)
            for j in range(0, len(k), LANES):
                total = total + load_row(weights, i, j)
                store(columns, 0, j, load_row(columns, 0, j) + load_row(weights, i, j))
            _add_multiple(by_q[i], q[i], -simd.total(total))
        for j in range(len(k)):
            _add_multiple(by_k[j], k[j], -columns[0, j])


@inline
def _add_multiple(total: np.ndarray, row: np.ndarray, factor: float) -> None:
    for x in range(len(row)):
        total[x] += factor * row[x]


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
    (a, r, t, q, by_q, by_a, by_t), (is_complex, translates, comparator, _) = rows, model
    is_cubed, penalty = regularizer[0], splat(0)
    for i in range(len(a)):
        # An anchor is the other side's target too.
        of_anchor = splat(float32(2) * regularizer[1] * weights[i])
        of_relation = splat(regularizer[2] * weights[i])
        by_target, by_itself = splat(pairs[i, 0]), splat(pairs[i, 1])
        for x in range(0, a.shape[1] // (1 + is_complex), LANES):
            g_re, g_im = load_parts(by_q, i, x, is_complex)
            q_re, q_im = load_parts(q, i, x, is_complex)
            re, im = load_parts(t, i, x, is_complex)
            u_re, u_im, re, im = _slopes(comparator, q_re, q_im, re, im, by_target)
            _add_parts(by_t, i, x, is_complex, adds, re, im)
            g_re, g_im = g_re + u_re, g_im + u_im
            a_re, a_im = load_parts(a, i, x, is_complex)
            u_re, u_im, v_re, v_im = _slopes(comparator, q_re, q_im, a_re, a_im, by_itself)
            g_re, g_im = g_re + u_re, g_im + u_im
            r_re, r_im = load_parts(r, i, x, is_complex)
            if translates:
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
            _add_parts(by_a, i, x, is_complex, adds, re, im)
            store_parts(r, i, x, is_complex, u_re, u_im)
    return simd.total(penalty)
