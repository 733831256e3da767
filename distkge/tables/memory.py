"""Memory for rows that are reached at random."""

import math

import numpy as np
import torch
from torch import Tensor


def zeros(*shape: int, like: Tensor) -> Tensor:
    """On the host it comes from NumPy, which asks Linux for huge pages, and torch does not."""
    if not like.is_cpu:
        return like.new_zeros(shape)
    space = np.empty(math.prod(shape) + 64, like.numpy().dtype)
    skip = -space.ctypes.data % 64 // space.itemsize  # to the start of a cache line
    return torch.from_numpy(space[skip : skip + math.prod(shape)].reshape(shape)).zero_()
