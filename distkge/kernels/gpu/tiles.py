"""How work is cut into tiles, and the tiles are dealt to a kernel's programs.

Every grid has one axis, since the other two stop at 65,535. Every index is int64, since offsets
pass 2^31.
"""

from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor


def launch(kernel: Any, programs: int, *arguments: Any, **options: Any) -> None:
    """Run a kernel on the device of its first argument."""
    options.setdefault("enable_fp_fusion", True)  # Triton is changing its default
    if programs:
        with torch.cuda.device_of(arguments[0]):
            kernel[(programs,)](*arguments, **options)


@triton.jit
def place(inner: tl.tensor, middle: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's (outer, middle, inner) coordinates, given the sizes of the last two axes."""
    program = tl.program_id(0)
    rest = program // inner
    outer = (rest // middle).to(tl.int64)
    return outer, (rest % middle).to(tl.int64), (program % inner).to(tl.int64)


def split_sum(length: int, programs: int, wanted: int, unit: int) -> tuple[int, int]:
    """Cut a long sum so that few programs become about `wanted`: (parts, length of a part)."""
    parts = triton.cdiv(wanted, max(1, programs))
    span = unit * triton.cdiv(length, parts * unit)
    return (triton.cdiv(length, span), span) if length else (1, unit)


def as_columns(vectors: Tensor, tile: int) -> Tensor:
    """[groups, rows, width] as float32 [groups, width, rows], zero-padded to whole tiles."""
    columns, extra = vectors.mT.float(), -vectors.shape[1] % tile
    return (F.pad(columns, (0, extra)) if extra else columns).contiguous()
