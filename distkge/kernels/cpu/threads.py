"""Runs parallel kernels on tensors, with as many threads as torch has."""

import threading
from collections.abc import Callable
from typing import Any

import numba
import torch

from distkge.support.jit import is_forked

_ONE_AT_A_TIME = threading.Lock()  # without OpenMP, numba's pool aborts if two threads use it


def launch(kernel: Callable, *arguments: Any) -> None:
    arrays = _as_arrays(arguments)
    if is_forked():
        return kernel(*arrays)
    threads, theirs = torch.get_num_threads(), numba.get_num_threads()
    wanted = min(threads, numba.config.NUMBA_NUM_THREADS)
    if theirs != wanted:
        numba.set_num_threads(wanted)
    with _ONE_AT_A_TIME:
        kernel(*arrays)
    if theirs != wanted:
        numba.set_num_threads(theirs)
    if torch.get_num_threads() != threads:  # numba resets OpenMP's count as its pool starts
        torch.set_num_threads(threads)


def _as_arrays(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_as_arrays, value))
    return value.detach().numpy() if isinstance(value, torch.Tensor) else value
