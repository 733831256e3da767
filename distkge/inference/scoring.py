"""Scores queries against a partitioned table, for evaluation and prediction alike.

A pair's score is the same to the bit wherever it is computed: queries and transformed candidates
are made in float64 and then rounded, and the kernels sum each pair in a fixed order.
"""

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
from distkge.tables.reader import TableReader, cut, look_up, overlap

# Takes a block: which of a pass's queries, the ids of the candidates, and their scores.
Visitor = Callable[[slice, range, Tensor], None]


@dataclass(frozen=True)
class Queries:
    vectors: Tensor  # [n, width]
    # The queries that see the candidates alike, each run with the relation that transforms them.
    views: list[tuple[range, Tensor | None]]
    swept: bool  # whether all candidates will be scored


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
        self.plan, self.model, self.entities, self.group = plan, plan.model, entities, group
        self.kernels = kernels.for_device(group.device, plan.plain)
        self.passes = plan.passes
        self._reciprocal, self._relations = reciprocal, relations

    @classmethod
    def of_run(
        cls, run: RunFolder, model: Model, job: JobOptions, group: Group, workspace: int = 0
    ) -> "Scorer":
        """Collective. Unless a workspace is given, it takes the largest that `job` has room for."""
        room, sizes = budget(job.memory, group) - overhead(group), workspaces(group.device)
        workspace = workspace or next((size for size in sizes if size < 0.9 * room), sizes[-1])
        tables = run.rows("entities", group), run.rows("relations", group)
        plan = ScoringPlan(model, group.device, job.plain, workspace)
        return cls(plan, run.options.reciprocal, *tables, group)

    def ask(self, anchors: np.ndarray, directions: np.ndarray, swept: bool = True) -> Queries:
        """The queries of one of the `passes`.

        Direction r asks for the tails of (anchor, r, ?), and R + r for the heads.
        """
        model, count = self.model, self._relations.count
        entities = look_up(self.entities, anchors, self.group, swept)
        distinct, starts = np.unique(directions, return_index=True)
        relations = look_up(self._relations, distinct % count, self.group)[:, None]
        vectors = entities.new_empty(len(anchors), model.query_width)
        runs = [range(*ends) for ends in pairwise([*starts, len(anchors)])]
        for direction, relation, run in zip(distinct, relations, runs, strict=True):
            query = model.query if self._reciprocal or direction < count else model.reverse_query
            for part in _slices(run, TILE):
                vectors[part] = query(entities[part].double(), relation.double())
        if model.transforms:
            return Queries(vectors, list(zip(runs, relations, strict=True)), swept)
        return Queries(vectors, [(range(len(anchors)), None)], swept)

    def paired(self, queries: Queries, ids: np.ndarray) -> Tensor:
        """The score of each query's own candidate."""
        seen = look_up(self.entities, ids, self.group, queries.swept)
        if self.model.transforms:
            rows, seen = seen, torch.empty_like(queries.vectors)
            for run, relation in queries.views:
                for part in _slices(run, TILE):
                    seen[part] = self._transform(rows[part], relation)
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
            operands = vectors[None, run.start : run.stop], self._transform(rows, relation)[None]
            return self.kernels.exact_scores(*operands, self.model.comparator)[0]

        return score(*views[0]) if len(views) == 1 else torch.cat([score(*x) for x in views])

    def _transform(self, rows: Tensor, relation: Tensor | None) -> Tensor:
        if relation is None:
            return rows
        return self.model.transform(rows.double(), relation.double()).float()


def pieces(rows: TableReader) -> Iterator[tuple[range, Tensor]]:
    """This worker's spans of a table, read ahead."""
    spans = rows.spans()
    with ThreadPoolExecutor(2) as pool:
        read = ahead((partial(rows.read, span) for span in spans), pool, 2)
        yield from zip(spans, read, strict=True)


def _slices(run: range, size: int) -> Iterator[slice]:
    return (slice(part.start, part.stop) for part in cut(run, size))
