"""Arithmetic on complex vectors, stored as their real half and then their imaginary half."""

import torch
from torch import Tensor

from distkge.kernels.cpu import elementwise


def times(a: Tensor, b: Tensor, conjugate: bool = False) -> Tensor:
    """a * b, or a * conj(b)."""
    if a.is_cpu and a.dtype == torch.float32 and not torch.compiler.is_compiling():
        return elementwise.times(a, b, conjugate)
    (a_re, a_im), (b_re, b_im) = a.chunk(2, -1), b.chunk(2, -1)
    b_im = -b_im if conjugate else b_im
    return torch.cat([a_re * b_re - a_im * b_im, a_re * b_im + a_im * b_re], -1)
