"""Lays a window's tiles out as batches of one fixed shape."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from distkge.sampling.counter import below, bits
from distkge.sampling.shape import BatchShape
from distkge.support.jit import kernel


@dataclass(frozen=True)
class Batch:
    """A step's inputs; or a block's, with a leading axis of steps. Padding has id -1.

    Side 0 asks for tails, so its anchors are the heads; side 1 is the reverse. An id is the
    graph's, and a row is where this worker's table has it in the step. `views` names the parts.
    """

    shape: BatchShape
    entity_ids: Tensor  # int32 [chunks, 2, edges + negatives]
    entity_rows: Tensor  # the same, as rows of this worker's table
    relation_ids: Tensor  # int32: `BatchShape.relation_ids`, flattened; then all relations, if used
    relation_rows: Tensor
    weights: Tensor  # float32 [chunks, edges]; 0 for padding
    known: Tensor | None = None  # bool [chunks, 2, edges, negatives]: true edges, to be masked
    log_weights: Tensor | None = None  # float32 [chunks, 2, negatives], unless drawn uniformly

    def views(self, of_rows: bool = False) -> dict[str, tuple[str, Tensor]]:
        """The ids, or the rows, of each kind of input in a step, with the name of their table."""
        entities = self.entity_rows if of_rows else self.entity_ids
        relations = self.relation_rows if of_rows else self.relation_ids
        edges, of_tiles = self.shape.chunk_size, math.prod(self.shape.relation_ids)
        return {
            "anchors": ("entities", entities[:, :, :edges]),
            "negatives": ("entities", entities[:, :, edges:]),
            "relations": ("relations", relations[:of_tiles].view(self.shape.relation_ids)),
            "all_relations": ("relations", relations[of_tiles:]),
        }

    def ids(self, name: str) -> Tensor:
        return self.views()[name][1]

    def chunks(self, part: range) -> "Batch":
        """Some of a step's chunks. A batch with all relations is never cut."""
        if len(part) == (total := self.shape.chunks):
            return self
        cut = self.map(lambda x: x[part.start * len(x) // total : part.stop * len(x) // total])
        return replace(cut, shape=replace(self.shape, chunks=len(part)))

    def sliced(self, slices: int) -> "Batch":
        """A step's, as `BatchShape.sliced`. Repeats of the last tile, of weight 0, fill it up."""
        if slices == 1:
            return self
        old, new = self.shape, self.shape.sliced(slices)
        edges, negatives, entities, tiles, is_real = _seating(old, slices)

        def cut(values: Tensor, places: Tensor) -> Tensor:
            return values[:, :, places].transpose(1, 2).flatten(0, 1).contiguous()

        def of_tiles(values: Tensor) -> Tensor:
            return cut(values.view(old.relation_ids), tiles).flatten()

        return Batch(
            new,
            cut(self.entity_ids, entities),
            cut(self.entity_rows, entities),
            of_tiles(self.relation_ids),
            of_tiles(self.relation_rows),
            (self.weights[:, edges] * is_real).flatten(0, 1),
            None if self.known is None else cut(self.known, edges),
            None if self.log_weights is None else cut(self.log_weights, negatives),
        )

    def tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if torch.is_tensor(value)}

    def map(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        return Batch(self.shape, **{name: change(value) for name, value in self.tensors().items()})

    def __getitem__(self, step: int) -> "Batch":
        return self.map(lambda values: values[step])


@lru_cache(4)
def _seating(shape: BatchShape, slices: int) -> tuple[Tensor, ...]:
    """Each slice's edges, negatives, both, and tiles in a chunk; and which edges count."""
    seats = torch.arange(slices * shape.sliced(slices).chunk_size).view(slices, -1)
    tiles = (seats // shape.tile_size).clamp(max=shape.tiles - 1)
    edges = tiles * shape.tile_size + seats % shape.tile_size
    negatives = torch.arange(shape.negatives).expand(slices, -1)
    entities = torch.cat([edges, shape.chunk_size + negatives], 1)
    return edges, negatives, entities, tiles[:, :: shape.tile_size], edges == seats


def lay_out(
    tiles: np.ndarray, steps: range, total: int, shape: BatchShape, key: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Entity ids, relation ids and weights for some of the `total` steps that share the tiles.

    Where chunks have their own negatives, a step takes whole chunks of the tiles as they come.
    Negatives are left at 0, or at -1 in a chunk that is all padding.
    """
    entities = np.full((len(steps), *shape.entity_ids), -1, np.int32)
    relations = np.full((len(steps), *shape.relation_ids), -1, np.int32)
    weights = np.zeros((len(steps), shape.chunks, shape.chunk_size), np.float32)
    arguments = steps.start, total, shape.tiles if shape.own else 1, shape.relations, key
    _lay_out(tiles, *arguments, entities, relations, weights.view(np.int32))
    return entities, relations, weights


@kernel(f"void(i4[:, :, ::1], {'i8, ' * 5}i4[:, :, :, ::1], i4[:, :, :, ::1], i4[:, :, ::1])")
def _lay_out(
    tiles: np.ndarray,
    first: int,
    total: int,
    unit: int,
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
        start = len(tiles) // unit * (first + step) // total * unit
        stop = len(tiles) // unit * (first + step + 1) // total * unit
        for chunk in range(chunks):
            mine = tiles[min(stop, start + chunk * per_chunk) : stop][:per_chunk]
            if len(mine):
                entities[step, chunk, :, edges:] = 0
            for t in range(len(mine)):
                if mine[t, 0, 0] < 0:
                    break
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
