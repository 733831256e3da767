"""One step's gradients: gather the rows, then differentiate the objective with respect to them."""

import gc
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor

from distkge.kernels.reference import Parts, joined
from distkge.parallel.rows import cut
from distkge.parallel.table import Table
from distkge.sampling.batches import Batch
from distkge.training.objective import Objective

Gradients = tuple[Tensor, Parts, Parts]  # the loss, and those of the entities and the relations


class Step:
    def __init__(
        self, objective: Objective, entities: Table, relations: Table, chunks: int, compiled: bool
    ) -> None:
        self._objective: Callable[..., Tensor] = objective
        self._gather: Callable[[Tensor, Tensor], Tensor] = _gather
        if compiled:
            self._objective = torch.compile(objective.__call__, dynamic=False)
            self._gather = torch.compile(_gather, dynamic=False)
        self._shape = shape = objective.shape
        self._entities, self._relations = entities, relations
        device, resident = entities.values.device, 0 if shape.negatives else entities.layout.rows
        # For a softmax over all entities: the rows that this worker holds, and their ids.
        self._resident_rows = torch.arange(resident, dtype=torch.int32, device=device)
        self.resident_ids = torch.empty_like(self._resident_rows)
        self.frozen: dict[Table, Tensor] = {}  # true for the ids that must not change
        self._slices = [slice(part.start, part.stop) for part in cut(range(shape.chunks), chunks)]

    def __call__(self, batch: Batch) -> Gradients:
        losses = []
        found: dict[Table, Parts] = {self._entities: [], self._relations: []}
        for chunks in self._slices:
            wanted = self._wanted(
                batch.entity_rows, batch.relation_rows, self._resident_rows, chunks
            )
            rows = {
                name: self._gather(table.values, at).requires_grad_()
                for name, (table, at) in wanted.items()
            }
            loss = self._objective(_sliced(batch, chunks), rows, self.resident_ids)
            gradients = torch.autograd.grad(loss, list(rows.values()))
            losses.append(loss.detach())
            if self.frozen:  # with no gradient ever, no optimizer moves a row
                ids = self._wanted(batch.entity_ids, batch.relation_ids, self.resident_ids, chunks)
                marks = (self.frozen[table][at][..., None] for table, at in ids.values())
                gradients = tuple(
                    g.masked_fill(m, 0) for g, m in zip(gradients, marks, strict=True)
                )
            for (table, at), gradient in zip(wanted.values(), gradients, strict=True):
                found[table].append((at.flatten(), gradient.reshape(-1, table.width).contiguous()))
        return torch.stack(losses).sum(), found[self._entities], found[self._relations]

    def _wanted(
        self, entities: Tensor, relations: Tensor, resident: Tensor, chunks: slice
    ) -> dict[str, tuple[Table, Tensor]]:
        """The objective's inputs, from a batch's rows or from its ids."""
        edges, split = self._shape.chunk_size, math.prod(self._shape.relation_ids)
        wanted = {
            "anchors": (self._entities, entities[chunks, :, :edges]),
            "negatives": (self._entities, entities[chunks, :, edges:]),
            "resident": (self._entities, resident),
            "relations": (
                self._relations,
                relations[:split].view(self._shape.relation_ids)[chunks],
            ),
            "all_relations": (self._relations, relations[split:]),
        }
        return {name: (table, at) for name, (table, at) in wanted.items() if at.numel()}


def _gather(values: Tensor, rows: Tensor) -> Tensor:
    return values.index_select(0, rows.flatten()).view(*rows.shape, -1)


def _sliced(batch: Batch, chunks: slice) -> Batch:
    by_chunk = {k: v[chunks] for k, v in batch.tensors().items() if not k.startswith("relation")}
    return replace(batch, **by_chunk)


class Replayed:
    """A step as a CUDA graph: each call copies the batch in, and launches everything at once."""

    def __init__(self, step: Callable[[Batch], Gradients]) -> None:
        self._step = step
        self._graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, batch: Batch) -> Gradients:
        if self._graph is None:
            self._graph = self._capture(batch)
        for name, value in batch.tensors().items():
            getattr(self._inputs, name).copy_(value)
        self._graph.replay()
        return self._outputs

    def _capture(self, batch: Batch) -> torch.cuda.CUDAGraph:
        self._inputs: Batch = Batch(**{k: v.clone() for k, v in batch.tensors().items()})
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):  # compiles what is to be captured; a step changes no row
            for _ in range(2):
                self._step(self._inputs)
        torch.cuda.current_stream().wait_stream(side)
        graph = torch.cuda.CUDAGraph()
        # Sampler threads pin memory meanwhile, which the default mode would not allow.
        with _no_collection(), torch.cuda.graph(graph, capture_error_mode="thread_local"):
            loss, entities, relations = self._step(self._inputs)
            self._outputs: Gradients = loss, [joined(entities)], [joined(relations)]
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
