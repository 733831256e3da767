"""Pairwise dot products and distances, and their gradients, with no m x n x width intermediate.

Every sum runs in order along its axis, so a result depends on neither the shape of the block nor
the number of threads.
"""

from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor

from distkge.jit import inline, kernel
from distkge.kernels.cpu import simd
from distkge.kernels.cpu.simd import LANES, ROWS, across, down, full, multiply_add
from distkge.kernels.cpu.threads import launch
from distkge.kernels.reference import TINY, Comparator

SPAN = 64 * ROWS  # the rows of one task
DOT, L1, L2, MODULI = range(4)
CODES = dict(zip(Comparator, (DOT, L1, L2, MODULI), strict=True))


@inline
def _tasks(groups: int, height: int, width: int) -> tuple[int, int, int]:
    spans, panels = -(-height // SPAN), -(-width // LANES)
    return groups * spans * panels, spans, panels


@inline
def _panel(matrix: np.ndarray, j: int) -> np.ndarray:
    """LANES columns of a matrix from the jth, padded with zeros and aligned to a cache line."""
    depth, width = matrix.shape[0], min(LANES, matrix.shape[1] - j)
    space = np.empty(depth * LANES + 16, np.float32)
    skip = -np.intp(space.ctypes.data) % 64 // 4
    panel = space[skip : skip + depth * LANES].reshape(depth, LANES)
    source = matrix[:, j:]
    for x in range(depth):
        for lane in range(width):
            panel[x, lane] = source[x, lane]
        for lane in range(width, LANES):
            panel[x, lane] = 0
    return panel


@inline
def _sum_terms(a: np.ndarray, i: int, panel: np.ndarray, comparator: int) -> Any:
    total, depth = full(0), len(panel)
    if comparator == DOT:
        for x in range(depth):
            total = multiply_add(down(a, i, x), across(panel, x), total)
    elif comparator == L1:
        for x in range(depth):
            total = total + simd.absolute(down(a, i, x) - across(panel, x))
    elif comparator == L2:
        for x in range(depth):
            difference = down(a, i, x) - across(panel, x)
            total = multiply_add(difference, difference, total)
        total = simd.sqrt(total)
    else:
        half = depth // 2
        for x in range(half):
            re = down(a, i, x) - across(panel, x)
            im = down(a, i, x + half) - across(panel, x + half)
            total = total + simd.sqrt(multiply_add(re, re, im * im))
    return total


@kernel("void(f4[:, :, :], f4[:, :, :], f4[:, :, :], i8, f4)", parallel=True)
def _contract(a: np.ndarray, b: np.ndarray, out: np.ndarray, comparator: int, scale: float) -> None:
    groups, height, width = out.shape
    tasks, spans, panels = _tasks(groups, height, width)
    for task in prange(tasks):
        group, span = divmod(np.intp(task) // panels, spans)
        j = np.intp(task) % panels * LANES
        left, panel, result = a[group], _panel(b[group], j), out[group]
        for i in range(span * SPAN, min(height, (span + 1) * SPAN), ROWS):
            simd.store(result, i, j, _sum_terms(left, i, panel, comparator) * full(scale))


@kernel("void(f4[:, :, ::1], f4[:, :, ::1], f4[:, :, :], f4[:, :, ::1], b1)", parallel=True)
def _pull(
    a: np.ndarray, b: np.ndarray, weights: np.ndarray, out: np.ndarray, is_complex: bool
) -> None:
    """out[i] = the sum over j of weights[i, j] * unit(a[i] - b[j]), component by component."""
    groups, height, width = a.shape
    if is_complex:
        width //= 2
    tasks, spans, panels = _tasks(groups, height, width)
    for task in prange(tasks):
        group, span = divmod(np.intp(task) // panels, spans)
        x = np.intp(task) % panels * LANES
        weight, panel = weights[group], _panel(b[group, :, :width], x)
        rows = range(span * SPAN, min(height, (span + 1) * SPAN), ROWS)
        if is_complex:
            panel_im = _panel(b[group, :, width:], x)
            for i in rows:
                a_re = simd.load(a[group, :, :width], i, x)
                a_im = simd.load(a[group, :, width:], i, x)
                total_re, total_im = full(0), full(0)
                for j in range(len(panel)):
                    re, im = a_re - across(panel, j), a_im - across(panel_im, j)
                    square = multiply_add(re, re, multiply_add(im, im, full(TINY)))
                    scale = down(weight, i, j) * simd.rsqrt(square)
                    total_re = multiply_add(scale, re, total_re)
                    total_im = multiply_add(scale, im, total_im)
                simd.store(out[group, :, :width], i, x, total_re)
                simd.store(out[group, :, width:], i, x, total_im)
        else:
            for i in rows:
                mine, total = simd.load(a[group], i, x), full(0)
                for j in range(len(panel)):
                    unit = simd.sign(mine - across(panel, j))
                    total = multiply_add(down(weight, i, j), unit, total)
                simd.store(out[group], i, x, total)


def product(a: Tensor, b: Tensor, comparator: int = DOT, scale: float = 1.0) -> Tensor:
    """a @ b, with a comparator in place of the dot product if one is given."""
    out = a.new_empty(*a.shape[:2], b.shape[2])
    launch(_contract, a, b, out, comparator, scale)
    return out


def _distance_gradient(a: Tensor, b: Tensor, weights: Tensor, comparator: Comparator) -> Tensor:
    if comparator == Comparator.L2:  # the weights are already divided by the distances
        return product(weights, b, scale=-1.0).addcmul_(weights.sum(-1, keepdim=True), a)
    out = a.new_empty(a.shape)
    launch(_pull, a.contiguous(), b.contiguous(), weights, out, comparator == Comparator.MODULI)
    return out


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
            _distance_gradient(queries, candidates, grad, ctx.comparator),
            _distance_gradient(candidates, queries, grad.mT, ctx.comparator),
            None,
        )


def pairwise(queries: Tensor, candidates: Tensor, comparator: Comparator) -> Tensor:
    return _Pairwise.apply(queries, candidates, comparator)


def exact_scores(queries: Tensor, candidates: Tensor, comparator: Comparator) -> Tensor:
    sign = 1.0 if comparator == Comparator.DOT else -1.0
    return product(queries, candidates.mT, CODES[comparator], sign)
