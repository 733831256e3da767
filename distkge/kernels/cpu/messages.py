"""Rows into and out of flat messages, in one pass. A bfloat16 is the high half of a float32."""

import numpy as np
import torch
from numba import carray, prange
from torch import Tensor

from distkge.kernels.cpu.bfloat16 import narrow
from distkge.kernels.cpu.rows import SOON, addressed, prefetch_row
from distkge.kernels.cpu.simd import floats_at
from distkge.kernels.cpu.threads import launch
from distkge.kernels.reference import SparseGradient
from distkge.support.jit import kernel


@kernel("void(f4[:, ::1], i2[::1], i4[::1], i8[::1], b1)", parallel=True)
def _pack(
    table: np.ndarray, halves: np.ndarray, rows: np.ndarray, starts: np.ndarray, is_narrow: bool
) -> None:
    for i in prange(len(rows)):
        prefetch_row(table, rows[min(np.intp(i) + SOON, len(rows) - 1)])  # type: ignore[call-overload]
        if is_narrow:
            narrow(table[rows[i]], halves[starts[i] :])
        else:
            both, out = table[rows[i]].view(np.int16), halves[2 * starts[i] :]
            for x in range(len(both)):
                out[x] = both[x]


@kernel("void(i2[::1], f4[:, ::1], i8[::1], b1)", parallel=True)
def _unpack(halves: np.ndarray, table: np.ndarray, starts: np.ndarray, is_narrow: bool) -> None:
    for i in prange(len(starts)):
        if is_narrow:
            source, bits = halves[starts[i] :], table[i].view(np.int32)
            for x in range(len(bits)):
                bits[x] = source[x] << 16
        else:
            source, both = halves[2 * starts[i] :], table[i].view(np.int16)
            for x in range(len(both)):
                both[x] = source[x]


@kernel("void(f4[::1], i8[::1], i4[::1], i8[::1], i8, i8, i8)", parallel=True)
def _add(
    message: np.ndarray,
    starts: np.ndarray,
    rows: np.ndarray,
    addresses: np.ndarray,
    first: int,
    width: int,
    threads: int,
) -> None:
    for thread in prange(threads):  # each has rows of its own, and adds in the batch's order
        low, high = (
            len(starts) * np.intp(thread) // threads,
            len(starts) * (np.intp(thread) + 1) // threads,
        )
        for i in range(len(rows)):
            if low <= rows[i] - first < high:
                total = message[starts[rows[i] - first] :]
                gradient = carray(floats_at(addresses[i]), width)
                for x in range(width):
                    total[x] += gradient[x]


def pack_rows(table: Tensor, message: Tensor, rows: Tensor, starts: Tensor) -> None:
    if len(rows):
        launch(_pack, table, message.view(torch.int16), rows, starts, message.itemsize == 2)


def unpack_rows(message: Tensor, table: Tensor, starts: Tensor) -> None:
    if len(starts):
        launch(_unpack, message.view(torch.int16), table, starts, message.itemsize == 2)


def add_rows(first: int, message: Tensor, starts: Tensor, parts: SparseGradient) -> None:
    with addressed(parts) as gradients:
        sizes = first, parts[0][1].shape[1], torch.get_num_threads()
        launch(_add, message, starts, *gradients, *sizes)
