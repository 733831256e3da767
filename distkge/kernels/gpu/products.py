"""Training scores. Dot products and L2 distances have bfloat16 operands and float32 sums."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from distkge.kernels.gpu.distances import distances
from distkge.kernels.reference import TINY
from distkge.models.algebra import Comparator

RESOLUTION = 2.0**-8  # an L2 distance under this share of the query's norm is rounding noise


@torch.compiler.assume_constant_result
def has_bfloat16(device: torch.device) -> bool:
    """Whether the device multiplies bfloat16 matrices in hardware: Ampere and later."""
    return device.type != "cpu" and torch.cuda.get_device_capability(device)[0] >= 8


def as_operand(vectors: Tensor, width: int, extra_rows: int = 0) -> Tensor:
    """Vectors in the type that the matrix units take, zero-padded to `width`."""
    dtype = torch.bfloat16 if has_bfloat16(vectors.device) else torch.float32
    return F.pad(vectors.to(dtype), (0, width - vectors.shape[-1], 0, extra_rows))


def pairwise(queries: Tensor, candidates: Tensor, comparator: Comparator) -> Tensor:
    """[groups, m, n]: float32 dot products or distances."""
    if comparator == Comparator.DOT:
        return _dot(queries, candidates)
    if comparator == Comparator.L2:
        return _euclidean(queries, candidates)
    return distances(queries.float(), candidates.float(), comparator.value)


def _dot(queries: Tensor, candidates: Tensor) -> Tensor:
    width = (queries.shape[-1] + 7) // 8 * 8  # the fast products need rows of whole 16 bytes
    return _product(as_operand(queries, width), as_operand(candidates, width).mT)


@torch.library.custom_op("distkge_gpu::product", mutates_args=())
def _product(left: Tensor, right: Tensor) -> Tensor:
    """left @ right, summed and returned in float32. As bfloat16, a score of 16 is off by 0.06."""
    if left.is_cpu or left.dtype == torch.float32:
        return left.float() @ right.float()
    return torch.bmm(left, right, out_dtype=torch.float32)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
    left, right = ctx.saved_tensors
    gradient = gradient.to(left.dtype)
    return _product(gradient, right.mT), _product(gradient.mT, left).mT


_product.register_fake(
    lambda left, right: left.new_empty(*left.shape[:2], right.shape[2], dtype=torch.float32)
)
_product.register_autograd(
    _backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs)
)


def _euclidean(queries: Tensor, candidates: Tensor) -> Tensor:
    """|q - c|² = [-2q, |q|², 1] · [c, 1, |c|²].

    The terms cancel inside the product's float32 sum.
    """
    queries, candidates = _rounded(queries), _rounded(candidates)
    query_norms, candidate_norms = _squared_norms(queries), _squared_norms(candidates)
    left = torch.cat([-2 * queries, query_norms, torch.ones_like(query_norms)], -1)
    right = torch.cat([candidates, torch.ones_like(candidate_norms), candidate_norms], -1)
    squares = _dot(left, right)
    noise = RESOLUTION**2 * query_norms[..., :1].detach()
    return squares.masked_fill(squares <= noise + TINY, TINY).sqrt()


def _squared_norms(vectors: Tensor) -> Tensor:
    """[..., 2]: each squared norm as two terms, which keep twice the digits of one operand."""
    norms = vectors.square().sum(-1, keepdim=True)
    leading = _rounded(norms)
    return torch.cat([leading, (norms - leading).detach()], -1)


def _rounded(values: Tensor) -> Tensor:
    """The float32 values that `as_operand` keeps exactly; the gradient passes straight through.

    It works on the bits, because torch.compile drops a cast to bfloat16 and back.
    """
    if not has_bfloat16(values.device):
        return values
    fixed = values.detach()
    nearest = ((fixed.view(torch.int32) + 0x8000) & -0x10000).view(torch.float32)
    return values + (nearest - fixed)
