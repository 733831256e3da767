"""What the interpreter cannot show and a CPU still can: compilation, and bfloat16 rounding."""

import pytest
import torch
from kernel_backends import assert_same_outcome

from distkge.doctor.comparisons import call, call_reference, cases, integers, normal, vectors
from distkge.models.algebra import Comparator
from distkge.optim import state_width

pytest.importorskip("triton")

from cross_compiler import compiling_for

from distkge.kernels import gpu

SHARED_KB = {75: 64, 80: 163, 86: 99, 90: 227}  # for a block; sm_89 is as sm_86


def run(*arguments, **options):
    return call("gpu", "cpu", torch.float32, *arguments, **options)


def launch_softmax(m, n, width):
    ids = integers(0, 9, 1, m), integers(0, 9, 1, n)
    run("dot_logsumexp", *vectors(1, m, n, width), *ids, normal(1, n), upstream=normal(1, m))


def launch_update(optimizer, size, width, count, rate=0.1):
    table, state = normal(size, width), normal(size, state_width(optimizer, width))
    rows, slots = integers(0, size, count + 1)[count % 2 :][:count], integers(0, 1, size)
    gpu.update_rows(optimizer, table, state, [(rows, normal(count, width))], rate, slots)


@pytest.mark.parametrize("capability", SHARED_KB)
def test_every_kernel_compiles(capability):
    """Sizes of 1 are among them, because Triton turns those into constants."""
    with compiling_for(capability) as binaries:
        for comparator, m, n in (Comparator.L1, 1, 1), (Comparator.MODULI, 48, 37):
            run("pairwise", *vectors(1, m, n, 100), comparator, upstream=normal(1, m, n))
        for comparator in Comparator:
            gpu.exact_scores(*vectors(1, 1, 1, 100), comparator)
        gpu.count_higher(normal(1, 1), torch.zeros(1, dtype=torch.int64), normal(1))
        fused = gpu.fuses_softmax(gpu.softmax.WIDEST, torch.device("cuda"))
        assert fused == (capability >= 80)
        for shape in [(1100, 1, 100), (70, 70, gpu.softmax.WIDEST)] * fused:
            launch_softmax(*shape)
        for optimizer, width in ("sgd", 1), ("row-adagrad", 100), ("adagrad", 1), ("adam", 5000):
            launch_update(optimizer, 1, width, 1)
        for case in cases():
            if case.name in ("pack_rows", "unpack_rows", "add_rows"):
                run(case.name, *case.arguments)
    assert {binary.name for binary in binaries} == {
        *("_distances", "_gradient", "_exact_dot", "_count", "_move", "_add"),
        *("_elect", "_merge", "_step", *("_query_pass", "_candidate_pass") * fused),
    }
    for binary in binaries:
        assert binary.asm["cubin"]
        assert binary.metadata.shared <= 1024 * SHARED_KB[capability]
        # The matrix units serve training, and never evaluation.
        assert ("mma." in binary.asm["ptx"]) == binary.name.endswith("_pass")


def test_no_count_or_rate_compiles_the_update_again():
    with compiling_for(90) as binaries:
        for size, count, rate in (1, 1, 1), (16, 32, 0.5), (7, 2001, 1e-3):
            launch_update("row-adagrad", size, 100, count, rate)
    assert len({binary.hash for binary in binaries}) == 3


@pytest.fixture
def bfloat16(monkeypatch):
    monkeypatch.setattr(gpu.products, "has_bfloat16", lambda device: True)


@pytest.mark.parametrize("comparator", [Comparator.DOT, Comparator.L2])
def test_products_in_bfloat16(bfloat16, comparator):
    arguments, upstream = ("pairwise", *vectors(2, 37, 33, 100), comparator), normal(2, 37, 33)
    expected = call_reference(*arguments, upstream=upstream)
    assert_same_outcome(run(*arguments, upstream=upstream), expected, 2e-2)


def test_large_scores_are_not_rounded_to_bfloat16(bfloat16):
    operands = [4 * x.bfloat16().float() for x in vectors(1, 20, 20, 400)]
    arguments = "pairwise", *operands, Comparator.DOT
    assert_same_outcome(run(*arguments), call_reference(*arguments), 1e-6)


def test_short_distances_between_long_vectors_survive_bfloat16(bfloat16):
    queries = normal(1, 50, 100)
    candidates = torch.cat([queries, queries + 0.05 * normal(1, 50, 100, seed=1)], 1)
    arguments = "pairwise", queries, candidates, Comparator.L2
    expected = call_reference(*arguments).value.float()
    torch.testing.assert_close(run(*arguments).value, expected, rtol=2e-2, atol=1e-6)
