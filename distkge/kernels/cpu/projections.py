"""How a relation of the TransX family transforms entities, and the gradients of that.

A relation's row starts with its translation, which is as wide as a transformed entity. The rest of
the row is what these functions take as its `shape`.
"""

import numpy as np
from numba import float32

from distkge.kernels.cpu.comparators import DOT, compare
from distkge.kernels.cpu.elementwise import dot
from distkge.kernels.cpu.simd import LANES, load_row, multiply_add, splat, store
from distkge.support.jit import called, inline

HYPERPLANE, DYNAMIC, MATRIX = range(3)  # TransH, TransD and TransR
LEAST_NORM = 1e-12  # as in torch's `normalize`


@inline
def _put(out: np.ndarray, base: np.ndarray, i: int, factor: float, of: np.ndarray, j: int) -> None:
    """out[i] = base[i] + factor * of[j]"""
    for x in range(0, out.shape[1], LANES):
        store(out, i, x, multiply_add(splat(factor), load_row(of, j, x), load_row(base, i, x)))


@inline
def _inverse_square(normal: np.ndarray) -> float:
    return float32(1) / max(dot(normal, 0, normal, 0), float32(LEAST_NORM**2))


@called
def project(kind: int, shape: np.ndarray, rows: np.ndarray, out: np.ndarray) -> None:
    width = out.shape[1]
    shape = shape.reshape(-1, width)
    if kind == MATRIX:
        compare(rows, shape.T, DOT, np.full((1, 1), 1 / width, np.float32), out)
        for i in range(len(rows)):
            _put(out, out, i, float32(1), rows, i)
    elif kind == HYPERPLANE:
        scale = -_inverse_square(shape)
        for i in range(len(rows)):
            _put(out, rows, i, scale * dot(rows, i, shape, 0), shape, 0)
    else:
        vectors, others = rows[:, :width], rows[:, width:]
        for i in range(len(rows)):
            _put(out, vectors, i, dot(vectors, i, others, i), shape, 0)


@called
def project_back(
    kind: int,
    shape: np.ndarray,
    rows: np.ndarray,
    by_out: np.ndarray,
    by_rows: np.ndarray,
    by_shape: np.ndarray,
) -> None:
    width = by_out.shape[1]
    shape, sums = shape.reshape(-1, width), by_shape.reshape(-1, width)
    if kind == MATRIX:
        scale = np.full((1, 1), 1 / width, np.float32)
        compare(by_out.T, rows, DOT, scale, sums)
        compare(by_out, shape, DOT, scale, by_rows)
        for i in range(len(rows)):
            _put(by_rows, by_rows, i, float32(1), by_out, i)
        return
    for x in range(width):
        sums[0, x] = 0
    if kind == HYPERPLANE:
        scale, along = -_inverse_square(shape), float32(0)
        for i in range(len(rows)):
            of_row, of_slope = scale * dot(rows, i, shape, 0), scale * dot(by_out, i, shape, 0)
            _put(by_rows, by_out, i, of_slope, shape, 0)
            _put(sums, sums, 0, of_row, by_out, i)
            _put(sums, sums, 0, of_slope, rows, i)
            along += of_row * of_slope
        _put(sums, sums, 0, float32(2) * along, shape, 0)  # the normal's length does not matter
    else:
        vectors, others, zeros = rows[:, :width], rows[:, width:], np.zeros((1, width), np.float32)
        for i in range(len(rows)):
            of_slope = dot(by_out, i, shape, 0)
            _put(by_rows[:, :width], by_out, i, of_slope, others, i)
            _put(by_rows[:, width:], zeros, i, of_slope, vectors, i)
            _put(sums, sums, 0, dot(vectors, i, others, i), by_out, i)
