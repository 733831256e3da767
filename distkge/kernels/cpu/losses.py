"""The sampled losses of one query. Each turns a row of scores into the loss's gradient by them.

A row is [1, n] with n a multiple of LANES, and has MASKED for the negatives that do not count.
`logs` has the logs of the negatives' weights. A score that is not finite makes the loss so.
"""

from typing import Any

import numpy as np
from numba import float32

from distkge.kernels.cpu import simd
from distkge.kernels.cpu.simd import LANES, if_less, load_row, multiply_add, splat, store
from distkge.models.losses import MASKED
from distkge.support.jit import called, inline

SOFTMAX, SIGMOID, MARGIN = range(3)
FLOOR = -60.0  # a weight below 2^FLOOR is zero: denormal numbers are slow
ROUNDER = 1.5 * 2**23 + 127  # added to a float, it leaves its whole part, biased, in the low bits


@inline
def _exp(x: Any) -> Any:
    """e^x for x < 88, to float32's precision."""
    y = x * splat(1.4426950408889634)
    is_kept, y = if_less(y, splat(FLOOR), splat(0), splat(1)), if_less(y, splat(FLOOR), splat(0), y)
    rounded = y + splat(ROUNDER)
    f = y - (rounded - splat(ROUNDER))
    p = multiply_add(splat(1.5403530e-4), f, splat(1.3400528e-3))  # 2^f on [-1/2, 1/2]
    p = multiply_add(multiply_add(p, f, splat(9.6181291e-3)), f, splat(5.5503272e-2))
    p = multiply_add(multiply_add(p, f, splat(2.4022651e-1)), f, splat(6.9314718e-1))
    return multiply_add(p, f, splat(1)) * simd.as_exponent(rounded) * is_kept


@inline
def _softplus(x: Any) -> tuple[Any, Any]:
    """log(1 + e^x), by the series of 2 atanh; and its slope."""
    e, zero = _exp(splat(0) - simd.absolute(x)), splat(0)
    both = splat(1) / ((splat(1) + e) * (splat(2) + e))
    z = e * (splat(1) + e) * both
    square = z * z
    p = multiply_add(multiply_add(splat(2 / 9), square, splat(2 / 7)), square, splat(2 / 5))
    p = multiply_add(multiply_add(p, square, splat(2 / 3)), square, splat(2))
    slope = if_less(x, zero, e, splat(1)) * (splat(2) + e) * both
    return multiply_add(p, z, if_less(x, zero, zero, x)), slope


@inline
def _top(row: np.ndarray, logs: np.ndarray, sharpness: float) -> float:
    top = splat(MASKED)
    for j in range(0, row.shape[1], LANES):
        value = multiply_add(load_row(row, 0, j), splat(sharpness), load_row(logs, 0, j))
        top = if_less(top, value, value, top)
    return simd.largest(top)


@inline
def exponentiate(row: np.ndarray, logs: np.ndarray) -> tuple[float, float]:
    """Turn the weighted scores into e^(score - top). Returns the top, and their total."""
    top, total = _top(row, logs, float32(1)), splat(0)
    for j in range(0, row.shape[1], LANES):
        score = load_row(row, 0, j)
        power = _exp(score + load_row(logs, 0, j) - splat(top))
        store(row, 0, j, power)
        total = multiply_add(score, splat(0), total + power)  # minus infinity shows too
    return top, simd.total(total)


@inline
def mask(scores: np.ndarray, ids: np.ndarray, target: int) -> None:
    """Of the target, of padding, and of the scores' rest. Both arrays must be contiguous."""
    for j in range(len(ids)):
        scores[j] = float32(MASKED) if (ids[j] == target) | (ids[j] < 0) else scores[j]
    for j in range(len(ids), len(scores)):
        scores[j] = MASKED


@called
def differentiate(
    loss: tuple, row: np.ndarray, logs: np.ndarray, positive: float
) -> tuple[float, float, float]:
    """The loss, its gradient by the positive score, and what the row is still to be multiplied by.

    `loss` is a kind and two numbers: SOFTMAX has a shift, and MARGIN a margin. SIGMOID is the
    self-adversarial loss, with a temperature and the negatives' weight; at 0 it is the logistic.
    """
    kind, setting, factor = loss
    if kind == SOFTMAX:
        top, total = exponentiate(row, logs)
        value, slope = _scalar_softplus(top + np.log(total) + setting - positive)
        return value, -slope, slope / total
    values, shares, zero = splat(0), splat(0), splat(0)
    if kind == MARGIN:
        for j in range(0, row.shape[1], LANES):
            excess = load_row(row, 0, j) + splat(setting - positive)
            share = if_less(zero, excess, _exp(load_row(logs, 0, j)), zero)
            store(row, 0, j, share)
            values, shares = multiply_add(share, excess, values), shares + share
        return simd.total(values), -simd.total(shares), float32(1)
    top = _top(row, logs, setting)
    for j in range(0, row.shape[1], LANES):
        score = load_row(row, 0, j)
        share = _exp(multiply_add(score, splat(setting), load_row(logs, 0, j)) - splat(top))
        terms, slopes = _softplus(score)
        store(row, 0, j, share * slopes)
        values, shares = multiply_add(share, terms, values), shares + share
    (value, slope), scale = _scalar_softplus(-positive), factor / simd.total(shares)
    return value + scale * simd.total(values), -slope, scale


@inline
def _scalar_softplus(x: float) -> tuple[float, float]:
    e = np.exp(-abs(x))
    return (x if x > 0 else float32(0)) + np.log1p(e), (float32(1) if x > 0 else e) / (
        float32(1) + e
    )
