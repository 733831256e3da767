"""What Inductor makes of the step, and what bfloat16 does to a run, with no card."""

import re
from unittest import mock

import pytest
import torch

pytest.importorskip("triton")

from torch._inductor import config
from torch._inductor.graph import GraphLowering
from torch.fx.experimental.proxy_tensor import make_fx

import distkge
from distkge import kernels
from distkge.data.dataset import Dataset
from distkge.kernels import gpu
from distkge.models import ComplEx
from distkge.options import JobOptions
from distkge.parallel.group import Group
from distkge.sampling.batches import Batch
from distkge.training.objective import objective
from distkge.training.steps import autograd as step
from distkge.training.unsaved import fresh_trainer


def test_a_compiled_gather_has_64_bit_offsets_and_one_pass():
    values = torch.empty(0).set_(
        torch.UntypedStorage(4 * 100 * 2**25), 0, (2**25, 100)
    )  # untouched
    rows = torch.zeros(50, 2, 1000, dtype=torch.int32)
    (code,), moved = generated(step._gather, values, rows)
    assert code.count("@triton.jit") == 1 and "tl.int64" in code
    assert re.search(r"tl.program_id\(0\).to\(tl.int64\)", code)
    assert moved <= 2.1 * rows.numel() * 400


def test_the_bytes_that_the_compiled_objective_moves(graph, monkeypatch):
    """At the benchmark's shape, as a multiple of the rows that a step gathers."""
    monkeypatch.setattr(gpu.products, "has_bfloat16", lambda device: True)
    given = {"dim": 100, "batch_size": 10_000, "negatives": 1000, "chunk_size": 1000}
    with fresh_trainer(Dataset(graph), ComplEx, given, JobOptions(), Group()) as trainer:
        batch, task = next(trainer.blocks()).batches[0], trainer.task
    task.kernels, task.model.times = gpu, gpu.times
    views = batch.views(of_rows=True).items()
    rows = {
        k: step._gather(trainer.tables[table].values, at) for k, (table, at) in views if at.numel()
    }

    def gradients(tensors, rows):
        leaves = {name: value.detach().requires_grad_() for name, value in rows.items()}
        return torch.autograd.grad(
            objective(task, Batch(batch.shape, **tensors), leaves, None, 0), [*leaves.values()]
        )

    traced = make_fx(gradients, tracing_mode="fake")(batch.tensors(), rows)
    (code,), moved = generated(traced, batch.tensors(), rows)
    assert 2 < moved / sum(x.nbytes for x in rows.values()) < 12
    assert code.count("@triton.jit") <= 14


def generated(function, *arguments):
    """Inductor's Triton code, and the bytes that it reads and writes."""
    code, moved = [], []

    def instead_of_compiling(graph):
        code.append(graph.codegen()[0].value)
        moved.append(graph.count_bytes()[0])
        raise InterruptedError

    torch.compiler.reset()
    with (
        config.patch(cpu_backend="triton", fx_graph_cache=False),
        mock.patch("torch.utils._triton.triton_hash_with_backend", return_value="no card"),
        mock.patch.object(GraphLowering, "compile_to_module", instead_of_compiling),
        pytest.raises(Exception, match="InterruptedError"),
    ):
        torch.compile(function, dynamic=False)(*arguments)
    return code, sum(moved)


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
