"""The general step as a CUDA graph: each call copies the batch in, and launches all at once."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from distkge.kernels import reference
from distkge.sampling.batches import Batch
from distkge.training.steps.autograd import AutogradStep
from distkge.training.steps.base import Gradients
from distkge.training.task import Task


class CudaGraphStep(AutogradStep):
    name = "CUDA graph"
    _graph: "torch.cuda.CUDAGraph | None" = None

    @staticmethod
    def obstacle(task: Task) -> str:
        if task.group.size > 1 and not task.shape.negatives:
            return "--negatives all has collectives inside the step"
        return "--plain" * (task.kernels is reference)

    def __call__(self, batch: Batch) -> Gradients:
        if self._graph is None:
            self._graph = self._capture(batch)
        for name, value in batch.tensors().items():
            getattr(self._inputs, name).copy_(value)
        self._graph.replay()
        return self._outputs

    def _capture(self, batch: Batch) -> torch.cuda.CUDAGraph:
        self._inputs: Batch = batch.map(torch.clone)
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):  # compiles what is to be captured; a step changes no row
            for _ in range(2):
                super().__call__(self._inputs)
        torch.cuda.current_stream().wait_stream(side)
        graph = torch.cuda.CUDAGraph()
        # Sampler threads pin memory meanwhile, which the default mode would not allow.
        with _no_collection(), torch.cuda.graph(graph, capture_error_mode="thread_local"):
            loss, found = super().__call__(self._inputs)
            # The kernels take three parts with no copy, and the third comes from other workers.
            few = {k: v if len(v) < 3 else [reference.joined(v)] for k, v in found.items()}
            self._outputs: Gradients = loss, few
        return graph


@contextmanager
def _no_collection() -> Iterator[None]:
    """Collect garbage first and not inside: freeing an old CUDA graph breaks a capture."""
    gc.collect()
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
