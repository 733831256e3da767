"""The kernels that only the CPU has, against plain torch in float64."""

import time

import numba
import pytest
import torch
from kernel_backends import assert_near

from distkge.doctor.comparisons import normal
from distkge.kernels import cpu, reference
from distkge.kernels.cpu import bfloat16
from distkge.models.algebra import Comparator
from distkge.support import jit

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


@pytest.mark.parametrize("name", ["_by_pairs", "_by_mkl"][: 1 + bfloat16.HAS_MKL])
def test_bfloat16_products_are_those_of_the_rounded_operands(name):
    multiply = getattr(bfloat16, name)
    compiled = numba.njit(f"void({'f4[:, :], ' * 3}f4[::1])")(
        lambda a, b, out, room: multiply(a, b, room, out)
    )
    for height, depth, width in (1, 1, 1), (9, 65, 33), (40, 2, 3), (3, 130, 70):
        a, b = normal(height, depth), normal(depth, width, seed=1)
        expected = a.bfloat16().double() @ b.bfloat16().double()
        for left in a, a.T.contiguous().T:
            for right in b, b.T.contiguous().T:
                out = torch.zeros(height, width + 5)
                room = torch.full([bfloat16.room_for(height, depth, width)], torch.nan)
                compiled(left.numpy(), right.numpy(), out.numpy()[:, :width], room.numpy())
                assert_near(out[:, :width], expected, 1e-5)
                assert not out[:, width:].any()
    assert not bfloat16.HAS_MKL or bfloat16.gain() > 0


def test_the_clock_stands_still_while_a_kernel_compiles(monkeypatch):
    monkeypatch.setattr(jit, "_compile", lambda function, *_, **__: time.sleep(0.05) or function)
    behind = time.perf_counter() - jit.clock()
    assert jit.kernel("i8(i8)")(abs)(-1) == 1
    assert time.perf_counter() - jit.clock() - behind > 0.04
