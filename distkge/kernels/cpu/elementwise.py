"""Complex products and cubed magnitudes in one pass each; eager torch takes a dozen."""

from typing import Any

import numpy as np
import torch
from numba import float32, prange
from torch import Tensor

from distkge.jit import kernel
from distkge.kernels.cpu.threads import launch


def _rows(values: Tensor) -> Tensor:
    return values.contiguous().view(-1, values.shape[-1])


@kernel("void(f4[:, ::1], f4[:, ::1], f4, f4[:, ::1])", parallel=True, fastmath={"contract"})
def _multiply(a: np.ndarray, b: np.ndarray, sign: float, out: np.ndarray) -> None:
    half = a.shape[1] // 2
    for i in prange(len(a)):
        a_re, a_im, b_re, b_im = a[i, :half], a[i, half:], b[i, :half], b[i, half:]
        re, im = out[i, :half], out[i, half:]
        for x in range(half):
            re[x] = a_re[x] * b_re[x] - sign * a_im[x] * b_im[x]
        for x in range(half):
            im[x] = a_im[x] * b_re[x] + sign * a_re[x] * b_im[x]


def _product(a: Tensor, b: Tensor, conjugate: bool) -> Tensor:
    out = a.new_empty(a.shape)
    launch(_multiply, _rows(a), _rows(b), -1.0 if conjugate else 1.0, _rows(out))
    return out


class _Times(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, conjugate: bool) -> Tensor:
        ctx.conjugate = conjugate
        ctx.save_for_backward(a, b)
        return _product(a, b, conjugate)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        a, b = ctx.saved_tensors
        by_b = _product(a, grad, True) if ctx.conjugate else _product(grad, a, True)
        return _product(grad, b, not ctx.conjugate), by_b, None


def times(a: Tensor, b: Tensor, conjugate: bool) -> Tensor:
    return _Times.apply(*torch.broadcast_tensors(a, b), conjugate)


@kernel(
    "void(f4[:, ::1], b1, f4[::1], f4[:, ::1])", parallel=True, fastmath={"reassoc", "contract"}
)
def _cube(rows: np.ndarray, is_complex: bool, totals: np.ndarray, slopes: np.ndarray) -> None:
    """Each row's sum of |z|^3, and its gradient 3 |z| z."""
    half = rows.shape[1] // 2
    for i in prange(len(rows)):
        row, slope, total = rows[i], slopes[i], float32(0)
        if is_complex:
            re, im, second = row[:half], row[half:], slope[half:]
            for x in range(half):
                second[x] = np.sqrt(re[x] * re[x] + im[x] * im[x])
            for x in range(half):
                total += second[x] * second[x] * second[x]
                slope[x] = float32(3) * second[x] * re[x]
            for x in range(half):
                second[x] *= float32(3) * im[x]
        else:
            for x in range(len(row)):
                total += abs(row[x]) * row[x] * row[x]
                slope[x] = float32(3) * abs(row[x]) * row[x]
        totals[i] = total


class _Cubes(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, is_complex: bool) -> Tensor:
        totals, slopes = rows.new_empty(rows.shape[:-1]), rows.new_empty(rows.shape)
        launch(_cube, _rows(rows), is_complex, totals.view(-1), _rows(slopes))
        ctx.save_for_backward(slopes)
        return totals

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.saved_tensors[0] * grad[..., None], None


def cubes(rows: Tensor, is_complex: bool) -> Tensor:
    return _Cubes.apply(rows, is_complex)
