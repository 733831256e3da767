"""The general step: gather the batch's rows, and differentiate the objective by them."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from distkge.kernels import reference
from distkge.kernels.reference import SparseGradient
from distkge.sampling.batches import Batch
from distkge.tables.reader import cut
from distkge.training.objective import objective
from distkge.training.steps.base import Footprint, Gradients, Step
from distkge.training.task import Task

CPU_SLICE_FLOATS = 1 << 20  # a CPU takes a batch a few chunks at a time, to stay in its caches
CARD_PADDING = 32  # the rows that a card's kernels add to a group of queries or of candidates
SPLIT_SUMS = 3 * 512 * 64  # vectors that the fused softmax may hold when it splits a long sum


class AutogradStep(Step):
    name = "autograd"

    def __post_init__(self) -> None:
        task, tables = self.task, self.tables
        build: Callable = partial(torch.compile, dynamic=False) if self.compiled else lambda f: f
        self._objective, self._gather = build(objective), build(_gather)

        # For a softmax over all entities: the rows that this worker holds, and their ids.
        self._resident_ids = (
            tables["entities"].resident_ids() if not task.shape.negatives else torch.empty(0)
        )
        self._resident_rows = torch.arange(
            len(self._resident_ids), dtype=torch.int32, device=task.group.device
        )

    def __call__(self, batch: Batch) -> Gradients:
        losses, found = [], {name: SparseGradient() for name in self.tables}
        for part in map(batch.chunks, cut(range(batch.shape.chunks), self.sizes.chunks)):
            views = part.views(of_rows=True) | {"resident": ("entities", self._resident_rows)}
            views = {name: view for name, view in views.items() if view[1].numel()}
            rows = {
                name: self._gather(self.tables[table].values, at).requires_grad_()
                for name, (table, at) in views.items()
            }
            loss = self._objective(self.task, part, rows, self._resident_ids, self.sizes.block)
            losses.append(loss.detach())
            inputs = [*rows.values(), *self.task.parameters.trained]
            gradients = torch.autograd.grad(loss, inputs, allow_unused=True)
            self.task.parameters.add(list(gradients[len(rows) :]), is_first=len(losses) == 1)
            for (table, at), values, gradient in zip(
                views.values(), inputs, gradients, strict=False
            ):
                gradient = torch.zeros_like(values) if gradient is None else gradient
                found[table].append((at.flatten(), gradient.flatten(0, -2).contiguous()))
        return torch.stack(losses).sum(), found

    @staticmethod
    def footprint(task: Task, workspace: int, resident: int) -> Footprint:
        model, shape, workers, per_score = (
            task.model,
            task.shape,
            task.group.size,
            task.floats_per_score,
        )
        width = max(model.relation_width, model.dim**2 * model.has_matrices)  # once it is a matrix
        dim, is_cpu = model.dim, task.group.device.type == "cpu"
        plain = task.kernels is reference
        groups = shape.tiles if model.transforms else 1
        padding = 0 if is_cpu or plain else CARD_PADDING

        def per_candidate(sets: int, queries: int) -> float:
            """For `sets` of `queries` that each see the candidate in their own way."""
            scores = per_score and per_score * queries + 2 * padding
            return sets * (6 * dim * model.transforms + scores)

        # Of one chunk: its rows, and all that is made from them on the way to their gradients.
        entities = 2 * (shape.chunk_size + shape.negatives) * dim
        relations = math.prod(shape.relation_ids[1:]) * width
        scored = 2 * shape.negatives * per_candidate(groups, shape.chunk_size // groups)
        between = 9 * shape.chunk_size * dim + 2 * entities + 4 * relations
        between += 4 * groups * padding * dim
        between += (entities + relations) * (bool(task.options.dropout) + shape.with_all_relations)
        per_chunk = (between + scored) * (1 + shape.with_cells)

        chunks = int(workspace / 4 / per_chunk)
        if is_cpu:
            cached = 2 * (shape.chunk_size + groups * shape.negatives) * dim
            chunks = min(chunks, CPU_SLICE_FLOATS // (cached + shape.chunk_size * shape.negatives))
        chunks = shape.chunks if shape.with_all_relations else min(shape.chunks, max(1, chunks))
        copies = 1 + (is_cpu or plain or chunks < shape.chunks)  # many parts are joined
        floats = chunks * per_chunk + copies * shape.chunks * (entities + relations)
        floats += 5 * shape.with_all_relations * shape.relation_rows * (2 * shape.edges + width)
        parts = 0 if per_score else (shape.negatives or resident) // 1024
        floats += min(SPLIT_SUMS, 6 * shape.edges * parts) * dim
        block = 0
        if not shape.negatives:
            sets = 2 * workers * groups if model.transforms else 1
            each = per_candidate(sets, 2 * workers * shape.edges // sets) + 3 * dim
            block = min(resident, max(1, int(workspace / 4 / each)))
            floats += block * each + 4 * resident * dim + (workers - 1) * between
        return Footprint(chunks, block, 4 * int(floats))


def _gather(values: Tensor, rows: Tensor) -> Tensor:
    return values.index_select(0, rows.flatten()).view(*rows.shape, -1)
