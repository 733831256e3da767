"""One side of a chunk, for models whose relations are applied to a tile of edges at a time.

Neighbouring tiles of one relation are taken together. The first of them gets its gradient.
"""

import numpy as np
from numba import float32

from distkge.kernels.cpu.chunk import ARGUMENTS, GIVEN, add_multiple, contrast_at
from distkge.kernels.cpu.comparators import DOT, compare
from distkge.kernels.cpu.projections import project, project_back
from distkge.kernels.cpu.simd import strided
from distkge.support.jit import apart, called, caller, inline

SIGNATURE = (
    f"f8(Tuple(({ARGUMENTS})), Tuple((i8, i8, i8, f4[::1])),"
    " Tuple((f4[:, ::1], i4[::1], i4[::1], f4[:, ::1])))"
)
contrast_tiles_at = caller(SIGNATURE)
NO, YES = np.bool_(False), np.bool_(True)  # numba compiles a callee again for each literal


@inline
def _runs(relation_rows: np.ndarray, size: int, out_rows: np.ndarray) -> list[tuple[int, int, int]]:
    """Each run's first tile, and its span of edges."""
    found, first = [], 0
    for tile in range(len(relation_rows)):
        out_rows[tile] = relation_rows[tile] if tile == first else -1
        if tile + 1 == len(relation_rows) or relation_rows[tile + 1] != relation_rows[tile]:
            found.append((first, first * size, (tile + 1) * size))
            first = tile + 1
    return found


@called
def _add(total: np.ndarray, part: np.ndarray, keeps: bool) -> None:
    """Add the rows to `total`, or replace it unless it `keeps` its own."""
    for i in range(len(total)):
        target, source = total[i], part[i]
        for x in range(len(target)):
            target[x] = target[x] + source[x] if keeps else source[x]


@inline
def _carved(room: np.ndarray, count: int, width: int) -> tuple[np.ndarray, np.ndarray]:
    """A matrix, and the room that is left."""
    return room[: count * width].reshape(count, width), room[count * width :]


@apart(SIGNATURE)
def contrast_tiles(arguments: tuple, tiling: tuple, relations: tuple) -> float:
    """As `contrast` with these arguments, but that it finds the relations itself.

    `tiling` has the address of `contrast`, the projection, the queries' width, and room for
    11 m + 4 n rows. `relations` has their table, each tile's row, and the rows and gradients to be
    filled in.
    """
    settings, sign, (a, r, t, q, k), (by_a, by_t, _, by_k), ids, work, adds = arguments
    (table, at, out_rows, out), (contrast, kind, width, room) = relations, tiling
    (ones, scores, inverses, narrowed), dim, n, total = work, a.shape[1], len(k), 0.0
    runs = _runs(at, len(a) // len(at), out_rows)
    if settings[0][1] == GIVEN:  # RESCAL: the query is the anchor times a matrix
        for tile, i, j in runs:
            matrix = strided(table[at[tile]].reshape(dim, dim))
            compare(a[i:j], matrix if sign > 0 else matrix.T, DOT, ones, r[i:j])
        total = contrast_at(contrast, arguments)
        for tile, i, j in runs:
            matrix, (x, y) = (
                strided(table[at[tile]].reshape(dim, dim)),
                (a, r) if sign > 0 else (r, a),
            )
            compare(x[i:j].T, y[i:j], DOT, ones, out[tile].reshape(dim, dim))
            compare(r[i:j], matrix.T if sign > 0 else matrix, DOT, ones, q[i:j])
        _add(by_a, q, YES)
        return total
    for tile, i, j in runs:  # a translation among the transformed anchors, targets and negatives
        m, relation = j - i, table[at[tile]]
        stack, rest = _carved(room, 2 * m + n, dim)
        by_stack, rest = _carved(rest, 2 * m + n, dim)
        seen, rest = _carved(rest, 2 * m + n, width)
        by_seen, rest = _carved(rest, 2 * m + n, width)
        own = _carved(rest, 3 * m, width)[0]
        for start, part in (0, a[i:j]), (m, t[i:j]), (2 * m, k):
            _add(stack[start : start + len(part)], part, NO)
        project(kind, relation[width:], stack, seen)
        for edge in range(m):
            for x in range(width):
                own[edge, x] = relation[x]
        operands = seen[:m], own[:m], seen[m : 2 * m], own[m : 2 * m], seen[2 * m :]
        results = by_seen[:m], by_seen[m : 2 * m], own[2 * m :], by_seen[2 * m :]
        mine = ids[0][i:j], ids[1][i:j], ids[2][i:j], ids[3], ids[4], ids[5][i:j]
        scratch = ones, scores[:m], inverses[:m], narrowed
        total += contrast_at(contrast, (settings, sign, operands, results, mine, scratch, NO))
        project_back(kind, relation[width:], stack, by_seen, by_stack, out[tile, width:])
        for x in range(width):
            out[tile, x] = 0
        for edge in range(m):
            add_multiple(out[tile], own[edge], float32(1))
        _add(by_a[i:j], by_stack, adds)
        _add(by_t[i:j], by_stack[m:], adds)
        _add(by_k, by_stack[2 * m :], i > 0)
    return total
