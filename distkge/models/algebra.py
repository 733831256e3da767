"""What models are made of. A complex vector holds its real half, then its imaginary half."""

from enum import StrEnum

import torch
from torch import Tensor


class Comparator(StrEnum):
    """How a query meets a candidate: by a dot product, or by one of three distances."""

    DOT = "dot"
    L1 = "l1"
    L2 = "l2"
    MODULI = "moduli"  # the sum of the moduli of a complex difference


def times(a: Tensor, b: Tensor, conjugate: bool = False) -> Tensor:
    """The complex product a * b, or a * conj(b), of each component."""
    (a_re, a_im), (b_re, b_im) = a.chunk(2, -1), b.chunk(2, -1)
    b_im = -b_im if conjugate else b_im
    return torch.cat([a_re * b_re - a_im * b_im, a_re * b_im + a_im * b_re], -1)
