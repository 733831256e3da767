"""Lays a window's tiles out as batches of one fixed shape."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from distkge.jit import kernel
from distkge.sampling.counter import below, bits
from distkge.sampling.shape import Shape


@dataclass(frozen=True)
class Batch:
    """A step's inputs; or a block's, with a leading axis of steps. Padding has id -1."""

    entity_ids: Tensor  # int32 [chunks, 2, edges + negatives]
    entity_rows: Tensor  # the same, as rows of this worker's table
    relation_ids: Tensor  # int32: `Shape.relation_ids`, flattened; then all relations, if used
    relation_rows: Tensor
    weights: Tensor  # float32 [chunks, edges]; 0 for padding
    known: Tensor | None = None  # bool [chunks, 2, edges, negatives]: true edges, to be masked
    log_weights: Tensor | None = None  # float32 [chunks, 2, negatives], unless drawn uniformly

    def tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if value is not None}

    def __getitem__(self, step: int) -> "Batch":
        return Batch(**{name: value[step] for name, value in self.tensors().items()})

    def to(self, device: torch.device) -> "Batch":
        return Batch(**{k: v.to(device, non_blocking=True) for k, v in self.tensors().items()})


def lay_out(
    tiles: np.ndarray, steps: range, total: int, shape: Shape, key: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Entity ids, relation ids and weights for some of the `total` steps that share the tiles.

    Negatives are left at 0, or at -1 in a chunk that is all padding.
    """
    entities = np.full((len(steps), *shape.entity_ids), -1, np.int32)
    relations = np.full((len(steps), *shape.relation_ids), -1, np.int32)
    weights = np.zeros((len(steps), shape.chunks, shape.chunk_size), np.float32)
    arguments = steps.start, total, shape.relations, key
    _lay_out(tiles, *arguments, entities, relations, weights.view(np.int32))
    return entities, relations, weights


@kernel("void(i4[:, :, ::1], i8, i8, i8, i8, i4[:, :, :, ::1], i4[:, :, :, ::1], i4[:, :, ::1])")
def _lay_out(
    tiles: np.ndarray,
    first: int,
    total: int,
    relation_count: int,
    key: int,
    entities: np.ndarray,
    relations: np.ndarray,
    weights: np.ndarray,
) -> None:
    steps, chunks, edges = weights.shape
    size = tiles.shape[1]
    per_chunk = edges // size
    for step in range(steps):
        start, stop = len(tiles) * (first + step) // total, len(tiles) * (first + step + 1) // total
        for chunk in range(chunks):
            mine = tiles[min(stop, start + chunk * per_chunk) : stop][:per_chunk]
            if len(mine):
                entities[step, chunk, :, edges:] = 0
            for t in range(len(mine)):
                for seat in range(size):
                    if mine[t, seat, 0] >= 0:
                        entities[step, chunk, 0, t * size + seat] = mine[t, seat, 0]
                        entities[step, chunk, 1, t * size + seat] = mine[t, seat, 2]
                        weights[step, chunk, t * size + seat] = mine[t, seat, 3]
                for side in range(relations.shape[2]):
                    relations[step, chunk, side, t] = mine[t, 0, 1] + side * relation_count
                    if relations.shape[3] > per_chunk:
                        counter = 2 * (chunk * per_chunk + t) + side
                        drawn = below(relation_count, bits(key, first + step), counter)
                        relations[step, chunk, side, per_chunk + t] = drawn + side * relation_count
