"""The kernels that only the CPU has, against plain torch in float64."""

import pytest
import torch
from kernel_backends import assert_near

from distkge.doctor.comparisons import normal
from distkge.kernels import cpu, reference
from distkge.models.algebra import Comparator

SHAPES = [(1, 2), (3, 5, 6), (37, 66), (9, 200)]


def check(kernel, twin, *inputs):
    found = []
    for function, dtype in (kernel, torch.float32), (twin, torch.float64):
        leaves = [x.to(dtype).clone().requires_grad_() for x in inputs]
        value = function(*leaves)
        upstream = normal(*value.shape, seed=9).to(dtype)
        found.append([value.detach(), *torch.autograd.grad(value, leaves, upstream)])
    for actual, expected in zip(*found, strict=True):
        assert_near(actual, expected, 2e-5)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("conjugate", [False, True])
def test_complex_product(shape, conjugate):
    def twin(a, b):
        a, b = (torch.complex(*x.chunk(2, -1)) for x in (a, b))
        product = a * (b.conj() if conjugate else b)
        return torch.cat([product.real, product.imag], -1)

    for other in normal(*shape, seed=1), normal(1, shape[-1]):
        check(lambda a, b: cpu.times(a, b, conjugate), twin, normal(*shape), other)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("is_complex", [False, True])
def test_cubes(shape, is_complex):
    rows = normal(*shape)
    rows[1:2] = 0
    check(lambda x: cpu.cubes(x, is_complex), lambda x: reference.cubes(x, is_complex), rows)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("comparator", Comparator)
def test_paired(shape, comparator):
    queries, candidates = normal(*shape), normal(*shape, seed=1)
    candidates[1:2] = queries[1:2]
    kernel, twin = (lambda q, k, m=m: m.paired(q, k, comparator) for m in (cpu, reference))
    check(kernel, twin, queries, candidates)
