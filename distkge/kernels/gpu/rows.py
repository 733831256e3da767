"""The sparse optimizer step, with no sort and no wait for the device.

Three launches, each of which needs the one before it to have ended: elect one occurrence of each
row, add the other occurrences' gradients to the elected one's, and step the elected.
"""

import triton
import triton.language as tl
from torch import Tensor

from distkge import optim
from distkge.kernels.gpu.parts import ENDS, ROW_PARTS, TILE, in_three, item, places, tiling
from distkge.kernels.gpu.tiles import launch
from distkge.kernels.reference import SparseGradient

ADAGRAD_EPSILON = tl.constexpr(optim.ADAGRAD_EPSILON)
ADAM_EPSILON = tl.constexpr(optim.ADAM_EPSILON)
MEAN_RATE = tl.constexpr(1 - optim.ADAM_BETAS[0])
SQUARE_RATE = tl.constexpr(1 - optim.ADAM_BETAS[1])
VARYING = [*ROW_PARTS, *ENDS, "size"]


@triton.jit
def _occurrences(
    rows_a: tl.tensor,
    rows_b: tl.tensor,
    rows_c: tl.tensor,
    end_a: tl.tensor,
    end_b: tl.tensor,
    count: tl.tensor,
    size: tl.tensor,
    ROWS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's places in the batch, their rows, and which of those are in the table."""
    i = places(ROWS)
    row = tl.load(item(rows_a, rows_b, rows_c, end_a, end_b, i, 1), i < count, other=-1)
    return i, row.to(tl.int64), (row >= 0) & (row < size)


@triton.jit(do_not_specialize=VARYING)
def _elect(
    rows_a: tl.tensor,
    rows_b: tl.tensor,
    rows_c: tl.tensor,
    end_a: tl.tensor,
    end_b: tl.tensor,
    count: tl.tensor,
    marks: tl.tensor,
    size: tl.tensor,
    ROWS: tl.constexpr,
) -> None:
    """The occurrences of a row race to write its slot, and any winner will do."""
    i, row, inside = _occurrences(rows_a, rows_b, rows_c, end_a, end_b, count, size, ROWS)
    tl.store(marks + row, i.to(tl.int32), inside)


@triton.jit(do_not_specialize=VARYING)
def _merge(
    rows_a: tl.tensor,
    rows_b: tl.tensor,
    rows_c: tl.tensor,
    end_a: tl.tensor,
    end_b: tl.tensor,
    count: tl.tensor,
    marks: tl.tensor,
    size: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    c: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Elected gradients are only added to, and the others only read."""
    i, row, inside = _occurrences(rows_a, rows_b, rows_c, end_a, end_b, count, size, ROWS)
    slot = tl.load(marks + row, inside, other=0).to(tl.int64)
    own, elected = item(a, b, c, end_a, end_b, i, WIDTH), item(a, b, c, end_a, end_b, slot, WIDTH)
    for start in range(0, WIDTH, COLUMNS):
        x = start + tl.arange(0, COLUMNS)[None, :]
        repeated = (inside & (slot != i))[:, None] & (x < WIDTH)
        gradient = tl.load(own[:, None] + x, repeated)
        tl.atomic_add(elected[:, None] + x, gradient, repeated, sem="relaxed")


@triton.jit(do_not_specialize=VARYING)
def _step(
    rows_a: tl.tensor,
    rows_b: tl.tensor,
    rows_c: tl.tensor,
    end_a: tl.tensor,
    end_b: tl.tensor,
    count: tl.tensor,
    marks: tl.tensor,
    size: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    c: tl.tensor,
    table: tl.tensor,
    state: tl.tensor,
    rate: tl.tensor,
    OPTIMIZER: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """One program alone touches a row and its state."""
    i, row, inside = _occurrences(rows_a, rows_b, rows_c, end_a, end_b, count, size, ROWS)
    elected = tl.load(marks + row, inside, other=-1) == i
    gradients = item(a, b, c, end_a, end_b, i, WIDTH)[:, None]
    if OPTIMIZER == "row-adagrad":
        squares = tl.zeros([ROWS, COLUMNS], tl.float32)
        for start in range(0, WIDTH, COLUMNS):
            x = start + tl.arange(0, COLUMNS)[None, :]
            step = tl.load(gradients + x, elected[:, None] & (x < WIDTH), other=0.0)
            squares += step * step
        row_total = tl.load(state + row, elected, other=0.0) + tl.sum(squares, 1) / WIDTH
        row_scale = 1 / (tl.sqrt(row_total) + ADAGRAD_EPSILON)
    for start in range(0, WIDTH, COLUMNS):
        x = start + tl.arange(0, COLUMNS)[None, :]
        mask = elected[:, None] & (x < WIDTH)
        at = row[:, None] * WIDTH + x
        step = tl.load(gradients + x, mask, other=0.0)
        value = tl.load(table + at, mask, other=0.0)
        if OPTIMIZER == "row-adagrad":
            step *= row_scale[:, None]
        elif OPTIMIZER == "adagrad":
            total = tl.load(state + at, mask, other=0.0) + step * step
            tl.store(state + at, total, mask)
            step /= tl.sqrt(total) + ADAGRAD_EPSILON
        elif OPTIMIZER == "adam":
            moments = state + row[:, None] * (2 * WIDTH) + x
            mean = tl.load(moments, mask, other=0.0)
            square = tl.load(moments + WIDTH, mask, other=0.0)
            mean += MEAN_RATE * (step - mean)
            square += SQUARE_RATE * (step * step - square)
            tl.store(moments, mean, mask)
            tl.store(moments + WIDTH, square, mask)
            step = mean / (tl.sqrt(square) + ADAM_EPSILON)
        tl.store(table + at, value - rate * step, mask)
    if OPTIMIZER == "row-adagrad":
        tl.debug_barrier()  # every warp of a row reads its state before one of them writes it
        tl.store(state + row, row_total, elected)


def update_rows(
    optimizer: str, table: Tensor, state: Tensor, parts: SparseGradient, rate: float, marks: Tensor
) -> None:
    """Sum the gradients of each row, then step in place. Rows outside the table are skipped.

    `marks`, int32 [len(table)], is scratch, and so are the gradients of the rows not skipped.
    """
    (size, width), (rows, gradients, count) = table.shape, in_three(parts)
    assert table.is_contiguous() and state.is_contiguous() and len(marks) >= size
    assert state.shape[1] == optim.state_width(optimizer, width)
    batch, shape = (*rows, marks, size), tiling(width)
    tiles, warps = triton.cdiv(count, shape[1]), 8 if shape[2] > TILE else 4
    launch(_elect, triton.cdiv(count, TILE), *batch, TILE)
    launch(_merge, tiles, *batch, *gradients, *shape, num_warps=warps)
    update = table, state, float(rate), str(optimizer)
    launch(_step, tiles, *batch, *gradients, *update, *shape, num_warps=warps)
