"""Call a kernel of any backend on CPU tensors, and get CPU tensors back."""

import importlib
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch

BACKENDS = ["cpu", "interpreter", pytest.param("cuda", marks=pytest.mark.gpu)]


@dataclass
class Outcome:
    value: torch.Tensor | None
    gradients: list  # of the queries and the candidates, if there was an upstream gradient
    arguments: list  # as the call left them


def call(package, device, dtype, name, *arguments, upstream=None, strided=False, compiler=None):
    """Run `name` of a kernel package on copies of the arguments."""

    def copy(value):
        if isinstance(value, list | tuple):
            return [copy(item) for item in value]
        if not torch.is_tensor(value):
            return value
        value = value.to(device, dtype if value.is_floating_point() else None, copy=True)
        return torch.stack([value, value], -1)[..., 1] if strided else value

    def fetch(value):
        if isinstance(value, list):
            return [fetch(item) for item in value]
        return value.detach().cpu() if torch.is_tensor(value) else value

    function = getattr(importlib.import_module(f"distkge.kernels.{package}"), name)
    if compiler:
        torch.compiler.reset()
        function = torch.compile(function, fullgraph=True, backend=compiler)
    arguments = [copy(argument) for argument in arguments]
    leaves = [] if upstream is None else [x.requires_grad_() for x in arguments[:2]]
    value = function(*arguments)
    gradients = torch.autograd.grad(value, leaves, copy(upstream).to(value.dtype)) if leaves else []
    return Outcome(fetch(value), [*map(fetch, gradients)], [*map(fetch, arguments)])


call_reference = partial(call, "reference", "cpu", torch.float64)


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


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def integers(low, high, *shape, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(low, high, shape, generator=generator, dtype=torch.int32)


def vectors(groups, m, n, width):
    """Queries and candidates whose dot products have a variance of one."""
    scale = width**-0.25
    return normal(groups, m, width, seed=1) * scale, normal(groups, n, width, seed=2) * scale


def assert_near(actual, expected, tolerance):
    """Every element is within `tolerance` of the expected one, as a share of the largest."""
    bound = tolerance * expected.abs().max().item()
    torch.testing.assert_close(actual.double(), expected.double(), rtol=0, atol=bound)


def assert_same_outcome(actual, expected, tolerance):
    pairs = zip(
        [actual.value, *actual.gradients], [expected.value, *expected.gradients], strict=True
    )
    for found, wanted in pairs:
        assert_near(found, wanted, tolerance)
