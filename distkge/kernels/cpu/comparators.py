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
from distkge.kernels.cpu.simd import LANES, ROWS, across, down, full, multiply_add
from distkge.kernels.cpu.threads import launch
from distkge.kernels.reference import TINY
from distkge.models.algebra import Comparator
from distkge.support.jit import called, inline, kernel

SPAN = 64 * ROWS  # the rows of one task
PLUS, MINUS = torch.tensor([1.0, -1.0], dtype=torch.float32, device="cpu")
DOT, L1, L2, MODULI = range(4)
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


@called
def multiply(a: np.ndarray, b: np.ndarray, scales: np.ndarray, out: np.ndarray) -> None:
    """out = scales * (a @ b), on one thread, for other kernels to call."""
    for j in range(0, out.shape[1], LANES):
        panel = _panel(b, j)
        for i in range(0, len(out), ROWS):
            simd.store(out, i, j, _sum_terms(a, i, panel, DOT) * down(scales, i, 0))


@kernel("void(f4[:, :, :], f4[:, :, :], f4[:, :, :], i8, f4[:, :, :])", parallel=True)
def _contract(
    a: np.ndarray, b: np.ndarray, out: np.ndarray, comparator: int, scales: np.ndarray
) -> None:
    groups, height, width = out.shape
    tasks, spans, panels = _tasks(groups, height, width)
    for task in prange(tasks):
        group, span = divmod(np.intp(task) // panels, spans)
        j = np.intp(task) % panels * LANES
        left, panel, result, scale = a[group], _panel(b[group], j), out[group], scales[group]
        for i in range(span * SPAN, min(height, (span + 1) * SPAN), ROWS):
            simd.store(result, i, j, _sum_terms(left, i, panel, comparator) * down(scale, i, 0))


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


def product(a: Tensor, b: Tensor, comparator: int = DOT, scale: Tensor = PLUS) -> Tensor:
    """scale * (a @ b), with a comparator in place of the dot product if one is given."""
    out = a.new_empty(*a.shape[:2], b.shape[2])
    b = b if 1 in b.stride()[1:] else b.contiguous()
    launch(_contract, a, b, out, comparator, scale.expand(*a.shape[:2], 1))
    return out


def _distance_gradient(a: Tensor, b: Tensor, weights: Tensor, comparator: Comparator) -> Tensor:
    if comparator == Comparator.L2:  # the weights are already divided by the distances
        return product(weights, b, scale=MINUS).addcmul_(weights.sum(-1, keepdim=True), a)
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
    sign = PLUS if comparator == Comparator.DOT else MINUS
    return product(queries, candidates.mT, CODES[comparator], sign)
