"""A whole step, a chunk at a time, without leaving the cache.

It is made of a query, a comparator and a regulariser from `chunk`, and a loss from `losses`.
"""

import numpy as np
from numba import float32, prange

from distkge.kernels.cpu.chunk import ask, ask_back, score, score_back
from distkge.kernels.cpu.comparators import DOT, L2
from distkge.kernels.cpu.losses import differentiate, mask
from distkge.kernels.cpu.rows import prefetch_row
from distkge.kernels.cpu.simd import LANES, load_row, splat, store
from distkge.models.losses import MASKED
from distkge.support.jit import called, kernel


@called
def _gather(table: np.ndarray, rows: np.ndarray, out: np.ndarray) -> None:
    for i in range(len(rows)):
        prefetch_row(table, rows[min(i + 2, len(rows) - 1)])
        source, target = table[rows[i]], out[i]
        for x in range(len(target)):
            target[x] = source[x]


@called
def _drop(rows: np.ndarray, keeps: np.ndarray, starts: np.ndarray) -> None:
    """Dropout, or its gradient: each row is multiplied by a stretch of `keeps`, from its start."""
    for i in range(len(starts)):
        row, factors = rows[i], keeps[starts[i] :]
        for x in range(len(row)):
            row[x] *= factors[x]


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


@called
def _losses(
    comparator: int,
    loss: tuple,
    negatives: tuple,
    queries: tuple,
    scores: np.ndarray,
    inverses: np.ndarray,
) -> float:
    """The weighted loss. `scores` and `pairs` become what `score_back` and `ask_back` take.

    The anchor follows the n negatives, as one more, unless its log weight is MASKED.
    """
    (ids, logs, known), (anchor_ids, target_ids, weights, pairs) = negatives, queries
    n, total = len(ids), 0.0
    has_anchor = logs[0, n] > MASKED
    width = -(-(n + has_anchor) // LANES) * LANES
    for i in range(len(scores)):
        row = scores[i].reshape(1, -1)[:, :width]
        mask(row, ids, target_ids[i])
        for j in range(n if len(known) else 0):
            row[0, j] = float32(MASKED) if known[i, j] else row[0, j]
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


@called
def _chunk(settings: tuple, tables: tuple, inputs: tuple, work: tuple, outputs: tuple) -> float:
    """`fused_step` for one chunk, with one thread's scratch."""
    (model, loss, regularizer, anchor_log, taken), (entities, relations, keeps) = settings, tables
    ids, entity_rows, relation_rows, weights, log_weights, known, starts = inputs
    (own, scores, inverses), (entity_outputs, relation_outputs, by_entity, by_relation) = (
        work,
        outputs,
    )
    m, n, total = len(weights), log_weights.shape[1], 0.0
    r, q, by_q, k = own[2 * m : 3 * m], own[3 * m : 4 * m], own[4 * m : 5 * m], own[5 * m :][:n]
    pairs, ones = np.empty((m, 4), np.float32), np.empty((max(m, n), 1), np.float32)
    logs = np.empty((1, scores.shape[1]), np.float32)
    for i in range(len(ones)):
        ones[i, 0] = 1
    for side in range(2):
        _gather(entities, entity_rows[side, :m], own[side * m :])
        _drop(own[side * m :], keeps, starts[side, :m])
    for side in range(2):
        a, t, by_k = (
            own[side * m :][:m],
            own[(1 - side) * m :][:m],
            own[5 * m + (1 + side) * n :][:n],
        )
        direction = min(side, len(relation_rows) - 1)
        sign = float32(1 if direction == side else -1)
        for_negatives, for_relations = starts[side, m : m + n], starts[direction, m + n :]
        _gather(entities, entity_rows[side, m:], k)
        _drop(k, keeps, for_negatives)
        _gather(relations, relation_rows[direction], r)
        _drop(r, keeps, for_relations)
        for j in range(logs.shape[1]):
            logs[0, j] = log_weights[side, j] if j < n else anchor_log if j == n else 0

        ask(model, sign, (a, r, t, q), pairs)
        score(model, q, k, ones, scores, inverses)
        negatives, queries = (
            (ids[side, m:], logs, known[side]),
            (ids[side], ids[1 - side], weights, pairs),
        )
        total += _losses(model[2], loss, negatives, queries, scores, inverses)
        score_back(model, q, k, ones, scores, by_q, by_k)
        rows = a, r, t, q, by_q, by_entity[side, :m], by_entity[1 - side, :m]
        total += ask_back(model, regularizer, sign, rows, pairs, weights, side > 0)

        _drop(by_k, keeps, for_negatives)
        _drop(r, keeps, for_relations)
        _collect(relation_rows[direction], r, relation_outputs[side], by_relation[side], 0, m)
    for side in range(2):  # the first `taken` negatives are among the other side's anchors
        _drop(by_entity[side], keeps, starts[side, :m])
        for i in range(m):
            entity_outputs[side, i] = entity_rows[side, i]
        by_k = own[5 * m + (2 - side) * n :][:n]
        _collect(entity_rows[1 - side, m:], by_k, entity_outputs[side], by_entity[side], m, taken)
    return total


@kernel(
    "void(Tuple((Tuple((b1, b1, i8, f4)), Tuple((i8, f4, f4)), Tuple((b1, f4, f4)), f4, i8)),"
    " f4[:, ::1], f4[:, ::1], f4[::1], UniTuple(i4[:, :, ::1], 6), f4[:, ::1], f4[:, :, ::1],"
    " b1[:, :, :, ::1], UniTuple(f4[:, :, ::1], 3), f8[::1], UniTuple(f4[:, :, :, ::1], 2))",
    parallel=True,
)
def fused_step(
    settings: tuple,
    entities: np.ndarray,
    relations: np.ndarray,
    keeps: np.ndarray,
    indexes: tuple,
    weights: np.ndarray,
    log_weights: np.ndarray,
    known: np.ndarray,
    scratch: tuple,
    losses: np.ndarray,
    gradients: tuple,
) -> None:
    """Each chunk's loss, and its gradients [chunks, sides, rows, width] by entity and by relation.

    `settings` has the model, the loss, the regulariser, the anchor's log weight, and the number of
    own negatives. `indexes` has the batch's entity ids, entity rows and relation rows; the starts
    in `keeps` of its anchors, negatives and relations, if they drop out; and then gets the row of
    each gradient, or -1. A chunk's repeats of a row are mostly summed, and a chunk of padding is
    left alone. For each thread, `scratch` has 5 m + 3 n rows, and two matrices of m by more than n.
    """
    ids, entity_rows, relation_rows, starts, entity_outputs, relation_outputs = indexes
    (rows, scores, inverses), (by_entity, by_relation) = scratch, gradients
    (is_complex, translates, comparator, margin), (kind, setting, factor) = settings[:2]
    (is_cubed, of_entities, of_relations), anchor_log, taken = settings[2:]
    for thread in prange(len(rows)):  # numba passes no nested tuples into this loop
        model, loss = (is_complex, translates, comparator, margin), (kind, setting, factor)
        chosen = model, loss, (is_cubed, of_entities, of_relations), anchor_log, taken
        for at in range(np.intp(thread), len(losses), len(rows)):
            if ids[at, 0, 0] >= 0:
                inputs = (
                    ids[at],
                    entity_rows[at],
                    relation_rows[at],
                    weights[at],
                    log_weights[at],
                    known[at],
                    starts[at],
                )
                work = rows[thread], scores[thread], inverses[thread]
                outputs = entity_outputs[at], relation_outputs[at], by_entity[at], by_relation[at]
                losses[at] = _chunk(chosen, (entities, relations, keeps), inputs, work, outputs)
