"""The bytes that the compiled GPU objective moves, and its launches, counted with no card.

python -m benchmarks.gpu_bytes

Inductor generates its Triton code for tensors on the host, and counts what each kernel and each
library call reads and writes.
"""

import tempfile
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch._inductor import config
from torch._inductor.graph import GraphLowering
from torch.fx.experimental.proxy_tensor import make_fx

from benchmarks.common import table
from distkge.data.dataset import Dataset
from distkge.data.synthetic import generate
from distkge.kernels import gpu
from distkge.models.registry import find_model
from distkge.options import JobOptions
from distkge.parallel.group import Group
from distkge.sampling.batches import Batch
from distkge.training.objective import objective
from distkge.training.unsaved import fresh_trainer

LARGE = {"dim": 100, "batch_size": 10_000, "negatives": 1000, "chunk_size": 1000, "mask": "target"}
CASES = {
    "ComplEx, softmax": {},
    "The same with dropout": {"dropout": 0.2},
    "ComplEx, logistic": {"loss": "logistic"},
    "ComplEx, self-adversarial": {"loss": "self-adversarial"},
    "ComplEx, margin": {"loss": "margin"},
    "TransE L2, self-adversarial": {"model": "transe", "distance": "l2"},
}


def generated(function: Callable, *arguments: Any) -> tuple[str, int]:
    """Inductor's Triton code, and the bytes that it reads and writes."""
    found = []

    def instead_of_compiling(graph: GraphLowering) -> None:
        found.append((graph.codegen()[0].value, graph.count_bytes()[0]))
        raise InterruptedError

    torch.compiler.reset()
    with (
        config.patch(cpu_backend="triton", fx_graph_cache=False),
        mock.patch("torch.utils._triton.triton_hash_with_backend", return_value="no card"),
        mock.patch.object(GraphLowering, "compile_to_module", instead_of_compiling),
    ):
        try:
            torch.compile(function, dynamic=False)(*arguments)
        except Exception:
            if not found:
                raise
    return found[0]


def counted(dataset: Dataset, case: dict[str, Any]) -> tuple[float, str]:
    """The bytes for an edge, and the code, of the objective's gradients."""
    given, job = LARGE | case, JobOptions(device="cpu", plain=True)
    kind = find_model(given.get("model", "complex"))
    with fresh_trainer(dataset, kind, given, job, Group()) as trainer:
        batch, task = next(trainer.blocks()).batches[0], trainer.task
    task.kernels, task.model.times = gpu, gpu.times
    views = batch.views(of_rows=True).items()
    rows = {name: trainer.tables[of].values[at] for name, (of, at) in views if at.numel()}

    def gradients(tensors: dict[str, Any], rows: dict[str, Any]) -> Any:
        leaves = {name: value.detach().requires_grad_() for name, value in rows.items()}
        loss = objective(task, Batch(batch.shape, **tensors), leaves, torch.empty(0), 0)
        return torch.autograd.grad(loss, [*leaves.values()])

    with mock.patch.object(gpu.products, "has_bfloat16", lambda device: True):
        traced = make_fx(gradients, tracing_mode="fake")(batch.tensors(), rows)
        code, moved = generated(traced, batch.tensors(), rows)
    return moved / batch.shape.edges, code


def launches(code: str) -> int:
    calls = code[code.index("def call(") :]
    return calls.count(".run(") + calls.count("= torch.ops.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        graph = generate(folder, 2000, 10, 20_000)
        found = ((name, *counted(graph, case)) for name, case in CASES.items())
        rows = ([name, f"{moved / 1e3:.0f}", launches(code)] for name, moved, code in found)
        table(["Work", "kB an edge", "Launches"], rows)
