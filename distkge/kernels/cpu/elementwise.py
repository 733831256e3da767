"""Work along rows, in one pass where eager torch takes up to a dozen."""

from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor

from distkge.kernels import reference
from distkge.kernels.cpu import simd
from distkge.kernels.cpu.comparators import CODES, L1, L2, MODULI
from distkge.kernels.cpu.simd import LANES, load_row, multiply_add, splat, store
from distkge.kernels.cpu.threads import launch
from distkge.kernels.reference import TINY
from distkge.models.algebra import Comparator
from distkge.support.jit import inline, kernel


def _rows(values: Tensor) -> Tensor:
    return values.contiguous().view(-1, values.shape[-1])


@inline
def components(rows: np.ndarray, is_complex: bool) -> int:
    return rows.shape[1] // 2 if is_complex else rows.shape[1]


@inline
def load_parts(rows: np.ndarray, at: tuple) -> tuple[Any, Any]:
    """Some components of a row: their real parts, and their imaginary parts or else zeros.

    `at` is the row, the first component, the row's `components`, and whether they are complex.
    """
    i, x, count, is_complex = at
    re = simd.load_some(rows, i, x, count - x)
    return re, simd.load_some(rows, i, x + count, count - x) if is_complex else splat(0)


@inline
def store_parts(rows: np.ndarray, at: tuple, re: Any, im: Any) -> None:
    i, x, count, is_complex = at
    simd.store_some(rows, i, x, count - x, re)
    if is_complex:
        simd.store_some(rows, i, x + count, count - x, im)


@inline
def complex_product(a_re: Any, a_im: Any, b_re: Any, b_im: Any) -> tuple[Any, Any]:
    return a_re * b_re - a_im * b_im, a_re * b_im + a_im * b_re


@inline
def dot(a: np.ndarray, i: int, b: np.ndarray, j: int) -> float:
    total = splat(0)
    for x in range(0, a.shape[1], LANES):
        total = multiply_add(load_row(a, i, x), load_row(b, j, x), total)
    return simd.total(total)


@inline
def magnitude(re: Any, im: Any) -> Any:
    return simd.sqrt(multiply_add(re, re, im * im))


@kernel("void(f4[:, ::1], f4[:, ::1], f4, f4[:, ::1])", parallel=True)
def _multiply(a: np.ndarray, b: np.ndarray, sign: float, out: np.ndarray) -> None:
    count = components(a, True)
    for i in prange(len(a)):
        for x in range(0, count, LANES):
            at = np.intp(i), x, count, True
            a_re, a_im = load_parts(a, at)
            b_re, b_im = load_parts(b, at)
            re, im = complex_product(a_re, a_im, b_re, b_im * splat(sign))
            store_parts(out, at, re, im)


def _product(a: Tensor, b: Tensor, conjugate: bool) -> Tensor:
    out = a.new_empty(a.shape)
    launch(_multiply, _rows(a), _rows(b), -1.0 if conjugate else 1.0, _rows(out))
    return out


class _Times(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, conjugate: bool) -> Tensor:
        a, b, ctx.conjugate = a.contiguous(), b.contiguous(), conjugate
        ctx.save_for_backward(a, b)
        return _product(a, b, conjugate)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        (a, b), grad = ctx.saved_tensors, grad.contiguous()
        by_b = _product(a, grad, True) if ctx.conjugate else _product(grad, a, True)
        return _product(grad, b, not ctx.conjugate), by_b, None


def times(a: Tensor, b: Tensor, conjugate: bool = False) -> Tensor:
    if a.dtype != torch.float32:  # ranking makes its queries in float64
        return reference.times(a, b, conjugate)
    return _Times.apply(*torch.broadcast_tensors(a, b), conjugate)


@kernel("void(f4[:, ::1], b1, b1, f4[:, ::1], f4[:, ::1])", parallel=True)
def _cube(
    rows: np.ndarray, is_complex: bool, backward: bool, totals: np.ndarray, slopes: np.ndarray
) -> None:
    """Each row's sum of |z|^3; or backward, its gradient 3 |z| z times `totals`."""
    count = components(rows, is_complex)
    for i in prange(len(rows)):
        total = splat(0)
        for x in range(0, count, LANES):
            at = np.intp(i), x, count, is_complex
            re, im = load_parts(rows, at)
            size = magnitude(re, im)
            if backward:
                scale = splat(3 * totals[i, 0]) * size
                store_parts(slopes, at, scale * re, scale * im)
            else:
                total = multiply_add(size * size, size, total)
        if not backward:
            totals[i, 0] = simd.total(total)


class _Cubes(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, is_complex: bool) -> Tensor:
        totals, ctx.is_complex = rows.new_empty(rows.shape[:-1]), is_complex
        ctx.save_for_backward(rows)
        flat = _rows(rows)
        launch(_cube, flat, is_complex, False, totals.view(-1, 1), flat)
        return totals

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        (rows,) = ctx.saved_tensors
        slopes = rows.new_empty(rows.shape)
        launch(_cube, _rows(rows), ctx.is_complex, True, _rows(grad[..., None]), _rows(slopes))
        return slopes, None


def cubes(rows: Tensor, is_complex: bool) -> Tensor:
    return _Cubes.apply(rows, is_complex)


def paired(queries: Tensor, candidates: Tensor, comparator: Comparator) -> Tensor:
    if comparator == Comparator.DOT:
        return (queries * candidates).sum(-1)
    return _Length.apply(queries - candidates, CODES[comparator])


@kernel("void(f4[:, ::1], i8, f4[:, ::1])", parallel=True)
def _measure(rows: np.ndarray, comparator: int, totals: np.ndarray) -> None:
    """Each row's norm (squared, for L2). L1 and MODULI leave the norm's gradient in the rows."""
    count = components(rows, comparator == MODULI)
    for i in prange(len(rows)):
        total = splat(0)
        for x in range(0, count, LANES):
            if comparator == MODULI:
                at = np.intp(i), x, count, True
                re, im = load_parts(rows, at)
                square = multiply_add(re, re, im * im)
                inverse = simd.rsqrt(square + splat(TINY))
                total = multiply_add(square, inverse, total)
                store_parts(rows, at, re * inverse, im * inverse)
            elif comparator == L1:
                total = total + simd.absolute(load_row(rows, i, x))
                store(rows, i, x, simd.sign(load_row(rows, i, x)))
            else:
                total = multiply_add(load_row(rows, i, x), load_row(rows, i, x), total)
        totals[i, 0] = simd.total(total)


class _Length(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, differences: Tensor, comparator: int) -> Tensor:
        slopes, totals = _rows(differences), differences.new_empty(differences.shape[:-1])
        launch(_measure, slopes, comparator, totals.view(-1, 1))
        totals = (totals + TINY).sqrt() if comparator == L2 else totals
        ctx.save_for_backward(slopes.view_as(differences), totals if comparator == L2 else None)
        return totals

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        slopes, lengths = ctx.saved_tensors
        return slopes * (grad if lengths is None else grad / lengths)[..., None], None
