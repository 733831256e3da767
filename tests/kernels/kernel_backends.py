"""Call a kernel of any backend on CPU tensors, and get CPU tensors back."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch

from distkge.doctor.comparisons import call, deviation, outcome_deviation

BACKENDS = ["cpu", "interpreter", pytest.param("cuda", marks=pytest.mark.gpu)]


@contextmanager
def open_backend(name):
    """`call`, bound to a backend."""
    if name == "cpu":
        yield partial(call, "cpu", "cpu", torch.float32)
        return
    triton = pytest.importorskip("triton")
    if name == "cuda":
        yield partial(call, "gpu", "cuda", torch.float32)
        return
    if triton.__version__.startswith("3.6.") and np.lib.NumpyVersion(np.__version__) >= "2.4.0":
        pytest.skip("the interpreter of Triton 3.6 fails beside NumPy 2.4")
    # Triton chooses between compiler and interpreter on import, so this needs its own process.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with mock.patch.dict(os.environ, TRITON_INTERPRET="1", OMP_NUM_THREADS="1"):
            pool.submit(int).result()
        submit = partial(pool.submit, call, "gpu", "cpu", torch.float32)
        yield lambda *arguments, **options: submit(*arguments, **options).result()


def assert_near(actual, expected, tolerance):
    assert deviation(actual, expected) <= tolerance


def assert_same_outcome(actual, expected, tolerance):
    assert outcome_deviation(actual, expected) <= tolerance
