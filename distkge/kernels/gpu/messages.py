"""Rows into and out of flat messages, with one launch whatever the number of ranks."""

import triton
import triton.language as tl
from torch import Tensor

from distkge.kernels.gpu.parts import ENDS, ROW_PARTS, in_three, item, places, tiling
from distkge.kernels.gpu.tiles import launch
from distkge.kernels.reference import SparseGradient


@triton.jit(do_not_specialize=["rows", "starts", "count"])
def _move(
    table: tl.tensor,
    message: tl.tensor,
    rows: tl.tensor,
    starts: tl.tensor,
    count: tl.tensor,
    PACKS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    i = places(ROWS)
    start = tl.load(starts + i, i < count, other=0)
    row = tl.load(rows + i, i < count, other=0).to(tl.int64) if PACKS else i
    for column in range(0, WIDTH, COLUMNS):
        x = column + tl.arange(0, COLUMNS)[None, :]
        mask = (i < count)[:, None] & (x < WIDTH)
        in_table, in_message = table + row[:, None] * WIDTH + x, message + start[:, None] + x
        if PACKS:
            tl.store(in_message, tl.load(in_table, mask), mask)
        else:
            tl.store(in_table, tl.load(in_message, mask), mask)


@triton.jit(do_not_specialize=["starts", "first", "size", *ROW_PARTS, *ENDS])
def _add(
    message: tl.tensor,
    starts: tl.tensor,
    first: tl.tensor,
    size: tl.tensor,
    rows_a: tl.tensor,
    rows_b: tl.tensor,
    rows_c: tl.tensor,
    end_a: tl.tensor,
    end_b: tl.tensor,
    count: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    c: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    i = places(ROWS)
    row = tl.load(item(rows_a, rows_b, rows_c, end_a, end_b, i, 1), i < count, other=-1) - first
    inside = (row >= 0) & (row < size)
    start, gradients = tl.load(starts + row, inside, other=0), item(a, b, c, end_a, end_b, i, WIDTH)
    for column in range(0, WIDTH, COLUMNS):
        x = column + tl.arange(0, COLUMNS)[None, :]
        mask = inside[:, None] & (x < WIDTH)
        gradient = tl.load(gradients[:, None] + x, mask)
        tl.atomic_add(message + start[:, None] + x, gradient, mask, sem="relaxed")


def pack_rows(table: Tensor, message: Tensor, rows: Tensor, starts: Tensor) -> None:
    _launch_move(table, message, rows, starts, True)


def unpack_rows(message: Tensor, table: Tensor, starts: Tensor) -> None:
    _launch_move(table, message, starts, starts, False)


def _launch_move(table: Tensor, message: Tensor, rows: Tensor, starts: Tensor, packs: bool) -> None:
    count, shape = len(starts), tiling(table.shape[1])
    launch(_move, triton.cdiv(count, shape[1]), table, message, rows, starts, count, packs, *shape)


def add_rows(first: int, message: Tensor, starts: Tensor, parts: SparseGradient) -> None:
    (rows, gradients, count), shape = in_three(parts), tiling(parts[0][1].shape[1])
    tiles = triton.cdiv(count, shape[1]) * bool(len(starts))
    launch(_add, tiles, message, starts, first, len(starts), *rows, *gradients, *shape)
