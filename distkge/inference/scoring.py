"""Scores queries against a partitioned table, for evaluation and prediction alike.

A pair's score is the same to the bit wherever it is computed: queries and transformed candidates
are made in float64 and then rounded, and the kernels sum each pair in a fixed order.
"""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from distkge import kernels
from distkge.ahead import ahead
from distkge.models import Model
from distkge.parallel.group import Group
from distkge.parallel.rows import Rows, cut, look_up
from distkge.store.run import RunFolder

# The most queries, and the most scores, of one block.
BLOCKS = {"cpu": (512, 1 << 20), "cuda": (8192, 1 << 28)}


@dataclass(frozen=True)
class Queries:
    vectors: Tensor  # [n, width]
    # The queries that see the candidates alike, each set with the relation that transforms them.
    views: list[tuple[np.ndarray, Tensor | None]]


class Scorer:
    """Its scores leave out `model.margin`, which changes no rank. All workers call it together."""

    def __init__(
        self, model: Model, reciprocal: bool, entities: Rows, relations: Rows, group: Group
    ) -> None:
        self.model, self.entities, self.group = model, entities, group
        self.kernels = kernels.for_device(group.device)
        self._reciprocal, self._relations = reciprocal, relations

    @classmethod
    def of_run(cls, run: RunFolder, model: Model, group: Group) -> "Scorer":
        entities, relations = run.rows("entities", group), run.rows("relations", group)
        return cls(model, run.options.reciprocal, entities, relations, group)

    def ask(self, anchors: np.ndarray, directions: np.ndarray) -> Queries:
        """Direction r asks for the tails of (anchor, r, ?), and R + r for the heads."""
        model, count = self.model, self._relations.count
        entities = look_up(self.entities, anchors, self.group)
        order = np.argsort(directions, kind="stable")
        distinct, starts = np.unique(directions[order], return_index=True)
        relations = look_up(self._relations, distinct % count, self.group)[:, None]
        members = np.split(order, starts[1:])
        made = []
        for direction, relation, indexes in zip(distinct, relations, members, strict=True):
            query = model.query if self._reciprocal or direction < count else model.reverse_query
            made.append(query(entities[indexes].double(), relation.double()).float())
        vectors = torch.cat(made)[np.argsort(order)]
        if model.transforms:
            return Queries(vectors, list(zip(members, relations, strict=True)))
        return Queries(vectors, [(np.arange(len(anchors)), None)])

    def paired(self, queries: Queries, ids: np.ndarray) -> Tensor:
        """The score of each query's own candidate."""
        rows, seen = look_up(self.entities, ids, self.group), torch.empty_like(queries.vectors)
        for indexes, relation in queries.views:
            seen[indexes] = self._transform(rows[indexes], relation)
        scores = self.kernels.exact_scores(
            queries.vectors[:, None], seen[:, None], self.model.comparator
        )
        return scores.flatten()

    def sweep(self, queries: Queries) -> Iterator[tuple[np.ndarray, range, Tensor]]:
        """Blocks (indexes of queries, ids of candidates, scores) over this worker's entities."""
        height, area = BLOCKS[self.group.device.type]
        views = [
            (relation, [(part, queries.vectors[part][None]) for part in _parts(indexes, height)])
            for indexes, relation in queries.views
        ]
        tallest = min(height, max(len(indexes) for indexes, _ in queries.views))
        step = max(1, area // max(tallest, self.entities.width * self.model.transforms))
        for ids, rows in self._blocks(step):
            for relation, parts in views:
                seen = self._transform(rows, relation)[None]
                for indexes, vectors in parts:
                    scores = self.kernels.exact_scores(vectors, seen, self.model.comparator)
                    yield indexes, ids, scores[0]

    def _blocks(self, step: int) -> Iterator[tuple[range, Tensor]]:
        for span, piece in pieces(self.entities, self.group.device):
            yield from zip(cut(span, step), piece.split(step), strict=True)

    def _transform(self, rows: Tensor, relation: Tensor | None) -> Tensor:
        if relation is None:
            return rows
        return self.model.transform(rows.double(), relation.double()).float()


def pieces(rows: Rows, device: torch.device) -> Iterator[tuple[range, Tensor]]:
    """This worker's spans of a table, read ahead."""
    spans = rows.spans()
    with ThreadPoolExecutor(2) as pool:
        read = ahead((partial(rows.read, span) for span in spans), pool, 2)
        for span, piece in zip(spans, read, strict=True):
            yield span, piece.to(device)


def _parts(indexes: np.ndarray, size: int) -> list[np.ndarray]:
    return np.array_split(indexes, -(-len(indexes) // size))
