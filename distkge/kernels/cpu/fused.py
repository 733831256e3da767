"""A whole step, a chunk at a time, without leaving the cache.

It is made of a query, a comparator and a regulariser from `chunk`, a loss from `losses`, and for
some models a matrix or projection from `tiles`.
"""

import numpy as np
from numba import float32, prange

from distkge.kernels.cpu.chunk import SETTINGS, contrast_at
from distkge.kernels.cpu.rows import SOON, prefetch_row
from distkge.kernels.cpu.tiles import contrast_tiles_at
from distkge.support.jit import called, kernel


@called
def _gather(table: np.ndarray, rows: np.ndarray, out: np.ndarray) -> None:
    for i in range(len(rows)):
        prefetch_row(table, rows[min(i + SOON, len(rows) - 1)])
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
def _chunk(settings: tuple, tables: tuple, inputs: tuple, work: tuple, outputs: tuple) -> float:
    """A step for one chunk, with one thread's scratch."""
    anchor_log, taken, contrast, contrast_tiles, projection, width = settings[3:]
    (entities, relations, keeps), tiling = tables, (contrast, projection, width, work[4])
    ids, entity_rows, relation_rows, weights, log_weights, known, starts = inputs
    entity_outputs, relation_outputs, by_entity, by_relation = outputs
    own, m, n, total = work[0], len(weights), log_weights.shape[1], 0.0
    r, q, by_q, k = own[2 * m : 3 * m], own[3 * m : 4 * m], own[4 * m : 5 * m], own[5 * m :][:n]
    ones, logs = np.ones((1, 1), np.float32), np.empty((1, work[1].shape[1]), np.float32)
    for side in range(2):
        _gather(entities, entity_rows[side, :m], own[side * m :])
        _drop(own[side * m :], keeps, starts[side, :m])
    for side in range(2):
        by_k, direction = own[5 * m + (1 + side) * n :][:n], min(side, len(relation_rows) - 1)
        sign, at = float32(1 if direction == side else -1), relation_rows[direction]
        for_negatives, for_relations = starts[side, m : m + n], starts[direction, m + n :]
        _gather(entities, entity_rows[side, m:], k)
        _drop(k, keeps, for_negatives)
        for j in range(logs.shape[1]):
            logs[0, j] = log_weights[side, j] if j < n else anchor_log if j == n else 0
        rows = own[side * m :][:m], r, own[(1 - side) * m :][:m], q, k
        gradients = by_entity[side, :m], by_entity[1 - side, :m], by_q, by_k
        of_side = ids[side], ids[1 - side], weights, ids[side, m:], logs, known[side]
        arguments = settings[:3], sign, rows, gradients, of_side, (ones, *work[1:4]), side > 0
        if not contrast_tiles:
            _gather(relations, at, r)
            _drop(r, keeps, for_relations)
            total += contrast_at(contrast, arguments)
            _drop(r, keeps, for_relations)
            _collect(at, r, relation_outputs[side], by_relation[side], np.intp(0), m)
        else:
            of_tiles = relations, at, relation_outputs[side], by_relation[side]
            total += contrast_tiles_at(contrast_tiles, (arguments, tiling, of_tiles))
        _drop(by_k, keeps, for_negatives)
    for side in range(2):  # the first `taken` negatives are among the other side's anchors
        _drop(by_entity[side], keeps, starts[side, :m])
        for i in range(m):
            entity_outputs[side, i] = entity_rows[side, i]
        by_k = own[5 * m + (2 - side) * n :][:n]
        _collect(entity_rows[1 - side, m:], by_k, entity_outputs[side], by_entity[side], m, taken)
    return total


@kernel(
    f"void({SETTINGS}, Tuple((f4, i8, i8, i8, i8, i8)), f4[:, ::1], f4[:, ::1], f4[::1],"
    " UniTuple(i4[:, :, ::1], 6), f4[:, ::1], f4[:, :, ::1], b1[:, :, :, ::1],"
    " UniTuple(f4[:, :, ::1], 3), f4[:, ::1], f4[:, ::1], f8[::1], UniTuple(f4[:, :, :, ::1], 2))",
    parallel=True,
)
def fused_step(
    settings: tuple,
    others: tuple,
    entities: np.ndarray,
    relations: np.ndarray,
    keeps: np.ndarray,
    indexes: tuple,
    weights: np.ndarray,
    log_weights: np.ndarray,
    known: np.ndarray,
    scratch: tuple,
    narrowed: np.ndarray,
    tiled: np.ndarray,
    losses: np.ndarray,
    gradients: tuple,
) -> None:
    """Each chunk's loss, and its gradients [chunks, sides, rows, width] by entity and by relation.

    `settings` has the model, the loss and the regulariser. `others` has the anchor's log weight,
    the number of own negatives, the addresses of `contrast` and `contrast_tiles` (or 0), and a
    tiled model's projection and query width. `indexes` has the batch's entity ids, entity rows and
    relation rows; the starts in `keeps` of its anchors, negatives and relations, if they drop out;
    and then gets the row of each gradient, or -1. A chunk's repeats of a row are mostly summed, and
    a chunk of padding is left alone. For each thread, `scratch` has 5 m + 3 n rows and two matrices
    of m by more than n; `narrowed` and `tiled` have room for bfloat16 and for tiles, or none.
    """
    ids, entity_rows, relation_rows, starts, entity_outputs, relation_outputs = indexes
    (rows, scores, inverses), (by_entity, by_relation) = scratch, gradients
    flat = settings[0] + settings[1] + settings[2]  # numba passes no nested tuples into the loop
    for thread in prange(len(rows)):
        chosen = (flat[:4], flat[4:7], flat[7:], *others)
        work = rows[thread], scores[thread], inverses[thread], narrowed[thread], tiled[thread]
        for at in range(np.intp(thread), len(losses), len(rows)):
            if ids[at, 0, 0] >= 0:
                edges = ids[at], entity_rows[at], relation_rows[at], weights[at]
                inputs = (*edges, log_weights[at], known[at], starts[at])
                outputs = entity_outputs[at], relation_outputs[at], by_entity[at], by_relation[at]
                losses[at] = _chunk(chosen, (entities, relations, keeps), inputs, work, outputs)
