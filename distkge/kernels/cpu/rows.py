"""The sparse row update. Repeats are summed in batch order, whatever the number of threads."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from numba import carray, float32, prange
from torch import Tensor

from distkge.kernels.cpu.simd import floats_at, prefetch
from distkge.kernels.cpu.threads import launch
from distkge.kernels.reference import SparseGradient
from distkge.optim import ADAGRAD_EPSILON, ADAM_BETAS, ADAM_EPSILON, OPTIMIZERS
from distkge.support.jit import inline, kernel

CODES = {name: code for code, name in enumerate(OPTIMIZERS)}
ADAGRAD, ROW_ADAGRAD, ADAM = CODES["adagrad"], CODES["row-adagrad"], CODES["adam"]
PREFETCHED, SOON = 256, 6  # the floats of a row, and how many rows ahead
MEAN_GAIN, SQUARE_GAIN = (1 - beta for beta in ADAM_BETAS)


@inline
def prefetch_row(matrix: np.ndarray, i: int) -> None:
    """Rows lie at random, so the processor cannot foresee them. It follows on from their start."""
    for x in range(0, min(matrix.shape[1], PREFETCHED), 16):
        prefetch(matrix, i, x)


@inline
def _step(optimizer: int, row: np.ndarray, state: np.ndarray, g: np.ndarray, rate: float) -> None:
    width = len(row)
    if optimizer == ADAGRAD:
        for x in range(width):
            state[x] += g[x] * g[x]
            row[x] -= rate * g[x] / (np.sqrt(state[x]) + float32(ADAGRAD_EPSILON))
    elif optimizer == ADAM:
        mean, square = state[:width], state[width:]
        for x in range(width):
            mean[x] += float32(MEAN_GAIN) * (g[x] - mean[x])
            square[x] += float32(SQUARE_GAIN) * (g[x] * g[x] - square[x])
            row[x] -= rate * mean[x] / (np.sqrt(square[x]) + float32(ADAM_EPSILON))
    else:
        scale = rate
        if optimizer == ROW_ADAGRAD:
            total = float32(0)
            for x in range(width):
                total += g[x] * g[x]
            state[0] += total / float32(width)
            scale = rate / (np.sqrt(state[0]) + float32(ADAGRAD_EPSILON))
        for x in range(width):
            row[x] -= scale * g[x]


@kernel(
    "void(i8, f4[:, ::1], f4[:, ::1], i4[::1], i8[::1], f4, i4[::1])",
    parallel=True,
    fastmath={"reassoc", "contract"},
)
def _update(
    optimizer: int,
    table: np.ndarray,
    state: np.ndarray,
    rows: np.ndarray,
    addresses: np.ndarray,
    rate: float,
    marks: np.ndarray,
) -> None:
    # Chain each row's occurrences: marks[row] is its first, and later[i] the one after i.
    count = len(rows)
    later, firsts = np.empty(count, np.int32), np.empty(count, np.int32)
    for row in rows:
        if 0 <= row < len(table):
            marks[row] = -1
    distinct = 0
    for i in range(count - 1, -1, -1):
        row = rows[i]
        if 0 <= row < len(table):
            later[i], marks[row] = marks[row], i
            firsts[distinct] = row
            distinct += later[i] < 0
    for task in prange(distinct):
        own, soon = firsts[task], firsts[min(np.intp(task) + SOON, distinct - 1)]  # type: ignore[call-overload]
        prefetch_row(table, soon)
        prefetch_row(state, soon)
        prefetch_row(carray(floats_at(addresses[marks[soon]]), (1, table.shape[1])), 0)
        total = carray(floats_at(addresses[marks[own]]), table.shape[1])
        repeat = later[marks[own]]
        while repeat >= 0:
            gradient = carray(floats_at(addresses[repeat]), table.shape[1])
            for x in range(len(total)):
                total[x] += gradient[x]
            repeat = later[repeat]
        _step(optimizer, table[own], state[own], total, rate)


def update_rows(
    optimizer: str, table: Tensor, state: Tensor, parts: SparseGradient, rate: float, marks: Tensor
) -> None:
    with addressed(parts) as gradients:
        launch(_update, CODES[optimizer], table, state, *gradients, rate, marks)


@contextmanager
def addressed(parts: SparseGradient) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Each gradient's row and address. Joining the parts would cost as much as using them."""
    pieces = [gradients.contiguous() for _, gradients in parts]
    addresses = [x.data_ptr() + 4 * x.shape[1] * np.arange(len(x)) for x in pieces]
    yield np.concatenate([rows.numpy() for rows, _ in parts]), np.concatenate(addresses)
