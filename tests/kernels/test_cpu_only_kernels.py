"""The kernels that only the CPU has, against plain torch in float64."""

import pytest
import torch
from kernel_backends import assert_near, integers, normal

from distkge.kernels import cpu, reference
from distkge.kernels.complex import times
from distkge.kernels.reference import Comparator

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
        check(lambda a, b: times(a, b, conjugate), twin, normal(*shape), other)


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


@pytest.mark.parametrize("shape", [(1, 1, 1, 2), (3, 5, 7, 6), (2, 37, 65, 50), (1, 9, 130, 200)])
def test_fused_softmax(shape):
    chunks, m, n, width = shape
    ids, weights = integers(-1, 6, chunks, 2, m + n), normal(chunks, m).abs()
    ids[:, :, m] = 6  # so that each query has a rival

    def twin(queries, anchors, negatives):
        target_ids, negative_ids = ids[..., :m].flip(1), ids[..., m:]
        arguments = (x.flatten(0, 1) for x in (queries, negatives, target_ids, negative_ids))
        rivals = reference.dot_logsumexp(*arguments).view(chunks, 2, m) + 0.7
        positive = (queries * anchors.flip(1)).sum(-1)
        return ((positive.logaddexp(rivals) - positive) * weights[:, None]).sum()

    rows = [normal(chunks, 2, k, width, seed=i) / width**0.25 for i, k in enumerate((m, m, n))]
    check(lambda *rows: cpu.dot_softmax(*rows, ids, weights, 0.7), twin, *rows)
