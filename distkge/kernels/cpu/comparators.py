"""Pairwise dot products and distances, and their gradients, with no m x n x width intermediate.

Every sum runs in order along its axis, so a result depends on neither the shape of the block nor
the number of threads.
"""

from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor

from distkge.kernels.cpu import simd
from distkge.kernels.cpu.simd import (
    LANES,
    ROWS,
    across,
    down,
    full,
    line,
    load_some,
    multiply_add,
    set_line,
    splat,
    store_some,
    strided,
)
from distkge.kernels.cpu.threads import launch
from distkge.kernels.reference import TINY
from distkge.models.algebra import Comparator
from distkge.support.jit import called, inline, kernel, pasted

SPAN = 64 * ROWS  # the most rows of one task
CACHED = 1 << 17  # floats of an operand that stay in a core's cache while the other passes by
PLUS, MINUS = torch.tensor([1.0, -1.0], dtype=torch.float32, device="cpu")
DOT, L1, L2, MODULI, PAIRS = range(5)  # the last is DOT, for pairs of bfloat16
CODES = dict(zip(Comparator, (DOT, L1, L2, MODULI), strict=True))


@inline
def _tasks(groups: int, height: int, width: int) -> tuple[int, int, int]:
    spans, panels = -(-height // SPAN), -(-width // LANES)
    return groups * spans * panels, spans, panels


@called
def _panel(matrix: np.ndarray, j: int) -> np.ndarray:
    """LANES columns of a matrix from the jth, aligned to a cache line.

    The matrix is contiguous along one of its axes. Columns past its end are filler.
    """
    depth = len(matrix)
    room = -(-depth // LANES) * LANES
    space = np.empty(room * LANES + 16, np.float32)
    skip = -np.intp(space.ctypes.data) % 64 // 4
    panel = space[skip : skip + room * LANES].reshape(room, LANES)
    if matrix.strides[1] == 4:
        for x in range(0, depth, ROWS):
            simd.store(panel, x, 0, simd.load(matrix, x, j))
    else:
        for x in range(0, depth, LANES):
            simd.transpose(matrix.T, j, x, panel)
    return panel[:depth]


@inline
def _add_terms(a: np.ndarray, i: int, panel: np.ndarray, x: int, comparator: int, to: Any) -> Any:
    if comparator == DOT:
        return multiply_add(down(a, i, x), across(panel, x), to)
    if comparator == PAIRS:
        return simd.multiply_add_pairs(down(a, i, x), across(panel, x), to)
    re = down(a, i, x) - across(panel, x)
    if comparator == L1:
        return to + simd.absolute(re)
    if comparator == L2:
        return multiply_add(re, re, to)
    im = down(a, i, x + len(panel) // 2) - across(panel, x + len(panel) // 2)
    return to + simd.sqrt(multiply_add(re, re, im * im))


@called
def _sweep(
    a: np.ndarray, panel: np.ndarray, comparator: int, scales: np.ndarray, out: np.ndarray, j: int
) -> None:
    for i in range(0, len(out), ROWS):
        for row in range(i, i + ROWS):
            for lane in range(0, LANES, 16):
                simd.prefetch(out, row, j + lane)
        total = full(0)
        for x in range(len(panel) // (1 + (comparator == MODULI))):
            total = _add_terms(a, i, panel, x, comparator, total)
        total = simd.sqrt(total) if comparator == L2 else total
        simd.store(out, i, j, total * down(scales, i, 0))


@pasted
def compare(
    a: np.ndarray, b: np.ndarray, comparator: int, scales: np.ndarray, out: np.ndarray
) -> None:
    """out = scales * (a @ b), with a comparator in place of the dot product, on one thread."""
    _compare(strided(a), strided(b), np.intp(comparator), strided(scales), strided(out))


@called
def _compare(
    a: np.ndarray, b: np.ndarray, comparator: int, scales: np.ndarray, out: np.ndarray
) -> None:
    spans = 1 + a.size // CACHED
    size = -(-len(a) // (spans * ROWS)) * ROWS
    for i in range(0, len(a), max(1, size)):
        span = slice(i, i + size)
        _compare_span(a[span], b, comparator, scales[min(i, len(scales) - 1) :], out[span])


@inline
def _compare_span(
    a: np.ndarray, b: np.ndarray, comparator: int, scales: np.ndarray, out: np.ndarray
) -> None:
    for j in range(0, out.shape[1], LANES):
        panel = _panel(b, j)
        # Each is compiled by itself. In one function for all, LLVM keeps some sums in memory.
        if comparator == DOT:
            _sweep(a, panel, DOT, scales, out, j)
        elif comparator == PAIRS:
            _sweep(a, panel, PAIRS, scales, out, j)
        elif comparator == L1:
            _sweep(a, panel, L1, scales, out, j)
        elif comparator == L2:
            _sweep(a, panel, L2, scales, out, j)
        else:
            _sweep(a, panel, MODULI, scales, out, j)


@kernel("void(f4[:, :, :], f4[:, :, :], f4[:, :, :], i8, f4[:, :, :])", parallel=True)
def _contract(
    a: np.ndarray, b: np.ndarray, out: np.ndarray, comparator: int, scales: np.ndarray
) -> None:
    groups, height, width = out.shape
    tasks, spans, panels = _tasks(groups, height, width)
    size = -(-height // (max(1, spans) * ROWS)) * ROWS  # equal spans, as threads get equal numbers
    for task in prange(tasks):
        group, span = divmod(np.intp(task) // panels, spans)
        j = np.intp(task) % panels * LANES
        rows = slice(span * size, (span + 1) * size)
        columns, result = b[group, :, j : j + LANES], out[group, rows, j : j + LANES]
        compare(a[group, rows], columns, comparator, scales[group, rows], result)


@called
def pull(
    a: np.ndarray,
    b: np.ndarray,
    weights: np.ndarray,
    x: int,
    is_complex: bool,
    by_a: np.ndarray,
    by_b: np.ndarray,
) -> None:
    """The gradients of the weighted sum of all L1 or MODULI distances, for components x on.

    A pair's unit vector is made once, and serves both. `by_b` may be `b`.
    """
    width = a.shape[1] // (1 + is_complex)
    left = width - x
    re, sums_re = _panel(b[:, :width], x), np.zeros((len(b), LANES), np.float32)
    im, sums_im = _panel(b[:, -width:], x), np.zeros((len(b), LANES), np.float32)
    for i in range(len(a)):
        a_re, total_re = load_some(a, i, x, left), splat(0)
        if is_complex:
            a_im, total_im = load_some(a, i, width + x, left), splat(0)
            for j in range(len(b)):
                d_re, d_im = a_re - line(re, j), a_im - line(im, j)
                square = multiply_add(d_re, d_re, multiply_add(d_im, d_im, splat(TINY)))
                scale = splat(weights[i, j]) * simd.rsqrt(square)
                total_re = multiply_add(scale, d_re, total_re)
                total_im = multiply_add(scale, d_im, total_im)
                set_line(sums_re, j, multiply_add(scale, d_re, line(sums_re, j)))
                set_line(sums_im, j, multiply_add(scale, d_im, line(sums_im, j)))
            store_some(by_a, i, width + x, left, total_im)
        else:
            for j in range(len(b)):
                unit = splat(weights[i, j]) * simd.sign(a_re - line(re, j))
                total_re = total_re + unit
                set_line(sums_re, j, line(sums_re, j) + unit)
        store_some(by_a, i, x, left, total_re)
    for j in range(len(b)):
        store_some(by_b, j, x, left, splat(0) - line(sums_re, j))
        if is_complex:
            store_some(by_b, j, width + x, left, splat(0) - line(sums_im, j))


@kernel(f"void({'f4[:, :, ::1], ' * 5}b1)", parallel=True)
def _pull(
    a: np.ndarray,
    b: np.ndarray,
    weights: np.ndarray,
    by_a: np.ndarray,
    by_b: np.ndarray,
    is_complex: bool,
) -> None:
    panels = -(-(a.shape[2] // (1 + is_complex)) // LANES)
    for task in prange(len(a) * panels):
        at, panel = divmod(np.intp(task), panels)
        pull(a[at], b[at], weights[at], panel * LANES, is_complex, by_a[at], by_b[at])


def product(
    a: Tensor, b: Tensor, comparator: int = DOT, scale: Tensor = PLUS, out: Tensor | None = None
) -> Tensor:
    """scale * (a @ b), with a comparator in place of the dot product if one is given."""
    out = a.new_empty(*a.shape[:2], b.shape[2]) if out is None else out
    b = b if 1 in b.stride()[1:] else b.contiguous()
    launch(_contract, a, b, out, comparator, scale.expand(*a.shape[:2], 1))
    return out


def _l2_gradient(a: Tensor, b: Tensor, weights: Tensor) -> Tensor:
    """The weights are already divided by the distances."""
    return product(weights, b, scale=MINUS).addcmul_(weights.sum(-1, keepdim=True), a)


class _Pairwise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, queries: Tensor, candidates: Tensor, comparator: Comparator) -> Tensor:
        out = product(queries, candidates.mT, CODES[comparator])
        ctx.comparator = comparator
        ctx.save_for_backward(queries, candidates, out)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        queries, candidates, out = ctx.saved_tensors
        if ctx.comparator == Comparator.DOT:
            return product(grad, candidates), product(grad.mT, queries), None
        if ctx.comparator == Comparator.L2:
            grad = (grad / out).nan_to_num_(0, 0, 0)  # no direction at zero distance
            return (
                _l2_gradient(queries, candidates, grad),
                _l2_gradient(candidates, queries, grad.mT),
                None,
            )
        inputs = [x.contiguous() for x in (queries, candidates, grad)]
        by_query, by_candidate = map(torch.empty_like, inputs[:2])
        launch(_pull, *inputs, by_query, by_candidate, ctx.comparator == Comparator.MODULI)
        return by_query, by_candidate, None


def pairwise(queries: Tensor, candidates: Tensor, comparator: Comparator) -> Tensor:
    return _Pairwise.apply(queries, candidates, comparator)


def exact_scores(queries: Tensor, candidates: Tensor, comparator: Comparator) -> Tensor:
    sign = PLUS if comparator == Comparator.DOT else MINUS
    return product(queries, candidates.mT, CODES[comparator], sign)
