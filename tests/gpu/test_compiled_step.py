"""What Inductor makes of the step, and what bfloat16 does to a run, with no card."""

import re

import pytest
import torch

pytest.importorskip("triton")


import distkge
from benchmarks.gpu_bytes import counted, generated, launches
from distkge import kernels
from distkge.data.dataset import Dataset
from distkge.kernels import gpu
from distkge.training.steps import autograd as step


def test_a_compiled_gather_has_64_bit_offsets_and_one_pass():
    values = torch.empty(0).set_(
        torch.UntypedStorage(4 * 100 * 2**25), 0, (2**25, 100)
    )  # untouched
    rows = torch.zeros(50, 2, 1000, dtype=torch.int32)
    code, moved = generated(step._gather, values, rows)
    assert code.count("@triton.jit") == 1 and "tl.int64" in code
    assert re.search(r"tl.program_id\(0\).to\(tl.int64\)", code)
    assert moved <= 2.1 * rows.numel() * 400


@pytest.mark.parametrize(("case", "most"), [({}, 28_800), ({"loss": "self-adversarial"}, 62_000)])
def test_the_bytes_that_the_compiled_objective_moves(graph, case, most):
    """At the benchmark's shape, where an edge gathers 2,400 bytes of rows."""
    moved, code = counted(Dataset(graph), case)
    assert 5000 < moved < most
    assert code.count("@triton.jit") <= 14 and 3 < launches(code) < 30


@pytest.mark.parametrize("case", [{}, {"model": "transe", "distance": "l2"}], ids=str)
def test_bfloat16_products_cost_no_accuracy(tmp_path, monkeypatch, case):
    def mrr(name):
        options = {"dim": 64, "epochs": 8, "batch_size": 512, "eval_every": 0, "device": "cpu"}
        return distkge.train("demo", tmp_path / name, **options, **case).evaluate()["mrr"]

    exact, calls, product = mrr("float32"), [], gpu.products._product
    monkeypatch.setattr(gpu.products, "has_bfloat16", lambda device: True)
    monkeypatch.setattr(
        gpu.products, "_product", lambda a, b: calls.append(a.dtype) or product(a, b)
    )
    monkeypatch.setattr(gpu.softmax, "WIDEST", 0)
    monkeypatch.setattr("distkge.training.steps.fused.MOST_SCORES", 0)
    for name in "pairwise", "dot_logsumexp":
        monkeypatch.setattr(kernels.cpu, name, getattr(gpu, name))
    assert mrr("bfloat16") == pytest.approx(exact, abs=0.01) and exact > 0.3
    assert set(calls) == {torch.bfloat16}
