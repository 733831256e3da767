"""A sparse gradient as kernels take it: in three parts that stay where they are, with no copy."""

import triton
import triton.language as tl

from distkge.kernels.reference import SparseGradient, joined

TILE = 1024  # the floats in a tile of narrow rows
WIDEST_TILE = 4096  # a wider row is walked in pieces
ENDS = ["end_a", "end_b", "count"]  # no value or alignment of these compiles a kernel again
ROW_PARTS = ["rows_a", "rows_b", "rows_c"]


def in_three(parts: SparseGradient) -> tuple[list, list, int]:
    """The rows of each part and where each ends; the gradients of each; and their count."""
    parts = [*parts[:2], joined(parts[2:])] if len(parts) > 3 else parts
    ends = [sum(len(rows) for rows, _ in parts[:count]) for count in (1, 2, 3)]
    whole = [(rows.contiguous(), gradients.contiguous()) for rows, gradients in parts]
    rows, gradients = zip(*(whole + whole[:1] * 2)[:3], strict=True)
    return [*rows, *ends], [*gradients], ends[-1]


def tiling(width: int) -> tuple[int, int, int]:
    """The width, and a tile's rows and columns."""
    columns = min(triton.next_power_of_2(width), WIDEST_TILE)
    return width, max(1, TILE // columns), columns


@triton.jit
def item(
    a: tl.tensor,
    b: tl.tensor,
    c: tl.tensor,
    end_a: tl.tensor,
    end_b: tl.tensor,
    i: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """The address of the ith item of the three parts together."""
    later = tl.where(i < end_b, b + (i - end_a) * WIDTH, c + (i - end_b) * WIDTH)
    return tl.where(i < end_a, a + i * WIDTH, later)


@triton.jit
def places(ROWS: tl.constexpr) -> tl.tensor:
    """This program's items."""
    return tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
