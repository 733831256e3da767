"""Scores queries against a partitioned table, for evaluation and prediction alike.

A pair's score is the same to the bit wherever it is computed: queries and transformed candidates
are made in float64 and then rounded, and the kernels sum each pair in a fixed order.
"""

import copy
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from distkge import kernels
from distkge.inference.plan import TILE, ScoringPlan
from distkge.models import Model
from distkge.options import JobOptions
from distkge.parallel.budget import budget, overhead, workspaces
from distkge.parallel.group import Group
from distkge.store.run import RunFolder
from distkge.support.ahead import ahead
from distkge.tables.parameters import load_parameters
from distkge.tables.reader import TableReader, cut, look_up, overlap

# Takes a block: which of a pass's queries, the ids of the candidates, and their scores.
Visitor = Callable[[slice, range, Tensor], None]


@dataclass(frozen=True)
class Queries:
    vectors: Tensor  # [n, width]
    # The queries that see the candidates alike, each run with the relation that transforms them.
    views: list[tuple[range, Tensor | None]]
    swept: bool  # whether all candidates will be scored

    def only(self, places: np.ndarray) -> "Queries":
        """Those at some sorted places."""
        views = [(range(*places.searchsorted([x.start, x.stop])), y) for x, y in self.views]
        return Queries(self.vectors[places], views, self.swept)


class Scorer:
    """Its scores leave out `model.margin`, which changes no rank. All workers call it together."""

    def __init__(
        self,
        plan: ScoringPlan,
        reciprocal: bool,
        entities: TableReader,
        relations: TableReader,
        group: Group,
    ) -> None:
        self.plan, self.entities, self.relations, self.group = plan, entities, relations, group
        self.model = plan.model.for_scoring(group.device)
        self.kernels = kernels.for_device(group.device, plan.plain)
        self.passes = plan.passes
        self.reciprocal = reciprocal

    @classmethod
    def of_run(
        cls, run: RunFolder, model: Model, job: JobOptions, group: Group, workspace: int = 0
    ) -> "Scorer":
        """Collective. Unless a workspace is given, it takes the largest that `job` has room for."""
        if not workspace:
            room, sizes = budget(job.memory, group) - overhead(group), workspaces(group.device)
            workspace = next((size for size in sizes if size < 0.9 * room), sizes[-1])
        tables = run.rows("entities", group), run.rows("relations", group)
        scorer = cls(
            ScoringPlan(model, group.device, job.plain, workspace),
            run.options.reciprocal,
            *tables,
            group,
        )
        with group.sharing_errors():
            load_parameters(scorer.model, run.parameters())
        return scorer

    def with_tables(self, entities: TableReader, relations: TableReader) -> "Scorer":
        other = copy.copy(self)
        other.entities, other.relations = entities, relations
        return other

    def vectors(self, anchors: Tensor, direction: int, relation: Tensor) -> Tensor:
        """The queries of one direction, from the anchors' rows and the relation's [1, width]."""
        is_forward = self.reciprocal or direction < self.relations.count
        query = self.model.query if is_forward else self.model.reverse_query
        return query(anchors.double(), relation.double()).float()

    def seen(self, rows: Tensor, relation: Tensor | None) -> Tensor:
        """Candidates as a relation sees them."""
        if relation is None or not self.model.transforms:
            return rows
        return self.model.transform(rows.double(), relation.double()).float()

    def relation(self, direction: int) -> Tensor:
        return look_up(self.relations, np.array([direction % self.relations.count]), self.group)

    def ask(self, anchors: np.ndarray, directions: np.ndarray, swept: bool = True) -> Queries:
        """The queries of one of the `passes`.

        Direction r asks for the tails of (anchor, r, ?), and R + r for the heads.
        """
        entities, runs = look_up(self.entities, anchors, self.group, swept), self._runs(directions)
        vectors = entities.new_empty(len(anchors), self.plan.model.query_width)
        for run, relation in runs:
            for part in _slices(run, TILE):
                vectors[part] = self.vectors(entities[part], directions[run.start], relation)
        return Queries(
            vectors, runs if self.model.transforms else [(range(len(vectors)), None)], swept
        )

    def grouped(self, vectors: Tensor, directions: np.ndarray) -> Queries:
        """Queries that were made elsewhere, sorted by direction."""
        whole: list[tuple[range, Any]] = [(range(len(vectors)), None)]
        return Queries(vectors, self._runs(directions) if self.model.transforms else whole, True)

    def _runs(self, directions: np.ndarray) -> list[tuple[range, Any]]:
        distinct, starts = np.unique(directions, return_index=True)
        relations = look_up(self.relations, distinct % self.relations.count, self.group)[:, None]
        runs = (range(*ends) for ends in pairwise([*starts, len(directions)]))
        return list(zip(runs, relations, strict=True))

    def paired(self, queries: Queries, ids: np.ndarray) -> Tensor:
        """The score of each query's own candidate."""
        seen = look_up(self.entities, ids, self.group, queries.swept)
        if self.model.transforms:
            rows, seen = seen, torch.empty_like(queries.vectors)
            for run, relation in queries.views:
                for part in _slices(run, TILE):
                    seen[part] = self.seen(rows[part], relation)
            del rows
        # The kernels work on whole tiles, so pairs are scored as the diagonals of full ones.
        whole, scores = len(ids) - len(ids) % TILE, []
        for part, side in (slice(whole), TILE), (slice(whole, None), len(ids) - whole):
            if len(ids[part]):
                tiles = (x[part].unflatten(0, (-1, side)) for x in (queries.vectors, seen))
                found = self.kernels.exact_scores(*tiles, self.model.comparator)
                scores.append(found.diagonal(0, 1, 2).flatten())
        return torch.cat(scores)

    def sweep(self, queries: Queries, visit: Visitor) -> None:
        """Score the queries against this worker's entities, a block at a time."""
        height, step = self.plan.shape(len(queries.vectors))
        blocks = [
            (part, [(x, relation) for run, relation in queries.views if (x := overlap(run, part))])
            for part in cut(range(len(queries.vectors)), height)
        ]
        for span, piece in pieces(self.entities):
            for ids, rows in zip(cut(span, step), piece.split(step), strict=True):
                rows = rows.to(self.group.device)
                for part, views in blocks:
                    scores = self._block(queries.vectors, views, rows)
                    visit(slice(part.start, part.stop), ids, scores)
                    del scores

    def _block(self, vectors: Tensor, views: list[tuple[range, Any]], rows: Tensor) -> Tensor:
        """Many relations share a block, so that it is filtered and counted once."""

        def score(run: range, relation: Tensor | None) -> Tensor:
            operands = vectors[None, run.start : run.stop], self.seen(rows, relation)[None]
            return self.kernels.exact_scores(*operands, self.model.comparator)[0]

        return score(*views[0]) if len(views) == 1 else torch.cat([score(*x) for x in views])


def pieces(rows: TableReader) -> Iterator[tuple[range, Tensor]]:
    """This worker's spans of a table, read ahead."""
    spans = rows.spans()
    if len(spans) == 1:
        yield spans[0], rows.read(spans[0])
        return
    with ThreadPoolExecutor(2) as pool:
        read = ahead((partial(rows.read, span) for span in spans), pool, 2)
        yield from zip(spans, read, strict=True)


def _slices(run: range, size: int) -> Iterator[slice]:
    return (slice(part.start, part.stop) for part in cut(run, size))
