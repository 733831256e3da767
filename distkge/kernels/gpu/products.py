"""Training scores. Dot products and L2 distances are matrix products of bfloat16 operands."""

import torch
import torch.nn.functional as F
from torch import Tensor

from distkge.kernels.gpu.distances import distances
from distkge.kernels.reference import TINY, Comparator

RESOLUTION = 2.0**-8  # an L2 distance under this share of the query's norm is rounding noise


@torch.compiler.assume_constant_result
def has_bfloat16(device: torch.device) -> bool:
    """Whether the device multiplies bfloat16 matrices in hardware: Ampere and later."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8


def as_operand(vectors: Tensor, width: int, extra_rows: int = 0) -> Tensor:
    """Vectors in the type that the matrix units take, zero-padded to `width`."""
    dtype = torch.bfloat16 if has_bfloat16(vectors.device) else torch.float32
    return F.pad(vectors.to(dtype), (0, width - vectors.shape[-1], 0, extra_rows))


def pairwise(queries: Tensor, candidates: Tensor, comparator: Comparator) -> Tensor:
    """[groups, m, n]: float32 distances, or dot products in the operands' type."""
    if comparator == Comparator.DOT:
        return _dot(queries, candidates)
    if comparator == Comparator.L2:
        return _euclidean(queries, candidates)
    return distances(queries.float(), candidates.float(), comparator.value)


def _dot(queries: Tensor, candidates: Tensor) -> Tensor:
    width = (queries.shape[-1] + 7) // 8 * 8  # the fast products need rows of whole 16 bytes
    return as_operand(queries, width) @ as_operand(candidates, width).mT


def _euclidean(queries: Tensor, candidates: Tensor) -> Tensor:
    """|q - c|² = [-2q, |q|², 1] · [c, 1, |c|²].

    The terms cancel inside the product's float32 sum, and only the result is rounded.
    """
    queries, candidates = _rounded(queries), _rounded(candidates)
    query_norms, candidate_norms = _squared_norms(queries), _squared_norms(candidates)
    left = torch.cat([-2 * queries, query_norms, torch.ones_like(query_norms)], -1)
    right = torch.cat([candidates, torch.ones_like(candidate_norms), candidate_norms], -1)
    squares = _dot(left, right).float()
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
