"""Runs parallel kernels on tensors, with as many threads as torch has."""

from collections.abc import Callable
from typing import Any

import numba
import torch


def launch(kernel: Callable, *arguments: Any) -> None:
    threads = torch.get_num_threads()
    wanted = min(threads, numba.config.NUMBA_NUM_THREADS)
    if numba.get_num_threads() != wanted:
        numba.set_num_threads(wanted)
    kernel(*(x.detach().numpy() if isinstance(x, torch.Tensor) else x for x in arguments))
    if torch.get_num_threads() != threads:  # numba resets OpenMP's count as its pool starts
        torch.set_num_threads(threads)
