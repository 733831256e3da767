"""Fits rows for new entities to their few edges, against a model that does not change.

A new entity meets the softmax in three ways: its queries should find their answers, known entities'
queries should find it, and other queries of those relations should not. In place of all entities,
a query has a few rivals, which a sweep draws by their scores now and then.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import softplus

from distkge.data.answers import both_ways
from distkge.inference.graph import Graph
from distkge.inference.prediction import Best
from distkge.inference.scoring import Scorer
from distkge.kernels import reference
from distkge.options import TrainOptions
from distkge.support.console import progress
from distkge.tables.reader import look_up

RIVALS = 48
BYSTANDERS = 24  # queries of each direction, which stand for all that should not find it
SWEEPS, STEPS = 3, 8  # steps follow each sweep
RATE = 0.2  # of Adam, as a share of the size of a row's values
MOST_CELLS = 16  # of train, from which the bystanders are drawn


def fit_rows(
    graph: Graph, scorer: Scorer, options: TrainOptions, triples: np.ndarray, count: int
) -> Tensor:
    """[count, dim], for the ids that follow the graph's. Each needs an edge to a known entity."""
    edges = both_ways(triples, graph.relations)
    edges = edges[(edges[:, 0] >= graph.entities) & (edges[:, 2] < graph.entities)]
    edges = edges[np.argsort(edges[:, 0], kind="stable")] - [graph.entities, 0, 0]
    fitter = Fitter(
        graph, scorer, options, np.unique((edges[:, 1] + graph.relations) % (2 * graph.relations))
    )
    most = max(1, scorer.plan.workspace // (40 * RIVALS * scorer.entities.width))
    firsts = np.searchsorted(edges[:, 0], np.arange(count))
    starts = firsts[np.flatnonzero(np.diff(firsts // most, prepend=-1))]  # whole entities at a time
    with progress("fitting", len(edges), "edges") as advance, torch.enable_grad():
        parts = np.split(edges, starts[1:])
        return torch.cat([fitter.fit(part - [part[0, 0], 0, 0], advance) for part in parts])


@dataclass
class Asked:
    """Queries that do not change: [..., width], with their relations, and their log totals."""

    vectors: Tensor
    relations: Tensor
    log_totals: Tensor


class Fitter:
    def __init__(
        self, graph: Graph, scorer: Scorer, options: TrainOptions, finding: np.ndarray
    ) -> None:
        """`finding` are the directions, sorted, that have a new entity as an answer."""
        self._graph, self._scorer, self._options, self._finding = graph, scorer, options, finding
        self._model = scorer.model.for_scoring(scorer.group.device).float()
        self._random = np.random.default_rng(0)
        drawn = np.concatenate(list(_examples(graph, finding)))
        self._bystanders = self._asked(drawn[:, 0], drawn[:, 1])
        self._typical = self._rows(drawn[:, 2]).unflatten(0, (len(finding), -1))
        sizes = graph.dataset.relation_rows["edges"].to_numpy()[finding % graph.relations]
        self._stands_for = self._tensor(sizes / BYSTANDERS).float()

    def fit(self, edges: np.ndarray, advance: Callable[[float], object]) -> Tensor:
        """For (new entity from 0, direction, known entity), sorted."""
        owners, directions, known = edges.T
        back = (directions + self._graph.relations) % (2 * self._graph.relations)
        incoming, targets = self._asked(known, back), self._rows(known)
        relations, own = self._relations(directions), self._tensor(owners)
        degrees = own.bincount()[:, None]
        # An entity starts as the usual answer of its relations.
        usual = self._typical.mean(1)[self._tensor(np.searchsorted(self._finding, back))]
        rows = (
            usual.new_zeros(len(degrees), usual.shape[1]).index_add_(0, own, usual) / degrees
        ).requires_grad_()
        near = np.unique(np.stack([owners, np.searchsorted(self._finding, back)], 1), axis=0)
        mean, square, size = torch.zeros_like(rows), torch.zeros_like(rows), self._typical.std()
        for step in range(total := SWEEPS * STEPS):
            queries = self._queries(rows[own], directions, relations)
            if step % STEPS == 0:
                ids, _, logs = self._rivals(queries.detach(), directions)
                rivals = self._model.transform(
                    self._rows(ids.ravel()).unflatten(0, ids.shape), relations
                )
                is_target = self._tensor(ids == known[:, None])
            scores = (self._scores(queries, rivals) + logs).masked_fill(is_target, -1e30)
            found = self._scores(queries, self._model.transform(targets[:, None], relations))[:, 0]
            as_answer = self._model.transform(rows[own][:, None], incoming.relations)
            loss = softplus(scores.logsumexp(1) - found).sum()
            loss += softplus(
                incoming.log_totals - self._scores(incoming.vectors, as_answer)[:, 0]
            ).sum()
            loss += (
                self._intrusion(rows, near)
                + 2 * self._options.regularization * self._sizes(rows) @ degrees[:, 0].float()
            )
            (gradient,) = torch.autograd.grad(loss, rows)
            mean.lerp_(gradient, max(0.3, 1 / (step + 1)))
            square.lerp_(gradient.square().mean(1, keepdim=True), max(0.1, 1 / (step + 1)))
            rows.data -= RATE * size * (1 - step / total) * mean / (square.sqrt() + 1e-12)
        advance(len(edges))
        return rows.detach()

    def _intrusion(self, rows: Tensor, near: np.ndarray) -> Tensor:
        """What the rows cost other queries of their directions, for (entity, direction) pairs."""
        owners, kinds = self._tensor(near).T
        asked, shape = self._bystanders, (len(self._finding), BYSTANDERS)
        relations = asked.relations[::BYSTANDERS][kinds]
        seen = self._model.transform(rows[owners][:, None], relations)[:, 0]
        scores = self._scores(seen, asked.vectors.unflatten(0, shape)[kinds])
        return (
            softplus(scores - asked.log_totals.view(shape)[kinds]).sum(1) @ self._stands_for[kinds]
        )

    def _asked(self, anchors: np.ndarray, directions: np.ndarray) -> Asked:
        relations = self._relations(directions)
        vectors = self._queries(self._rows(anchors), directions, relations)
        _, scores, logs = self._rivals(vectors, directions)
        return Asked(vectors, relations, (scores + logs).logsumexp(1))

    def _rivals(self, vectors: Tensor, directions: np.ndarray) -> tuple[np.ndarray, Tensor, Tensor]:
        """Ids, scores and log weights [n, k], whose weighted sum estimates that over all entities.

        This is priority sampling (Duffield et al., 2007): a likely answer is sure to be taken.
        """
        count, order = self._graph.entities, np.argsort(directions, kind="stable")
        luck = self._tensor(self._random.standard_exponential(count, np.float32))
        best, at = Best(len(order), min(RIVALS + 1, count), vectors.device), self._tensor(order)

        def visit(part: slice, ids: range, scores: Tensor) -> None:
            best.add(part, ids, scores.add_(luck[ids.start : ids.stop]))

        self._scorer.sweep(self._scorer.grouped(vectors[at], directions[order]), visit)
        ids, priorities = (x[np.argsort(order)] for x in best.result())
        scores = self._tensor(priorities[:, :-1]) - luck[self._tensor(ids[:, :-1])]
        return ids[:, :-1], scores, (self._tensor(priorities[:, -1:]) - scores).relu()

    def _queries(self, anchors: Tensor, directions: np.ndarray, relations: Tensor) -> Tensor:
        forward = self._model.query(anchors[:, None], relations)[:, 0]
        if self._scorer.reciprocal:
            return forward
        reverse = self._model.reverse_query(anchors[:, None], relations)[:, 0]
        return torch.where(
            self._tensor(directions < self._graph.relations)[:, None], forward, reverse
        )

    def _scores(self, vectors: Tensor, candidates: Tensor) -> Tensor:
        """[n, k], for [n, width] and [n, k, width]; with no margin, as the scorer's."""
        compared = reference.pairwise(vectors[:, None], candidates, self._model.comparator)[:, 0]
        return -compared if self._model.is_distance else compared

    def _sizes(self, rows: Tensor) -> Tensor:
        is_cubed = self._options.regularizer == "n3"
        return reference.cubes(rows, self._model.is_complex) if is_cubed else rows.square().sum(1)

    def _rows(self, ids: np.ndarray) -> Tensor:
        return look_up(self._scorer.entities, ids, self._scorer.group)

    def _relations(self, directions: np.ndarray) -> Tensor:
        table = self._scorer.relations
        return look_up(table, directions % table.count, self._scorer.group)[:, None]

    def _tensor(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(np.ascontiguousarray(values)).to(self._scorer.group.device)


def _examples(graph: Graph, directions: np.ndarray) -> Iterator[np.ndarray]:
    """For each direction, some train edges as (anchor, direction, answer); or else random ones."""
    random, dataset = np.random.default_rng(0), graph.dataset
    cells = dataset.cells("train")
    some = (dataset.read(cells[at]).triples for at in random.permutation(len(cells))[:MOST_CELLS])
    is_wanted = np.isin(np.arange(graph.relations), directions % graph.relations)
    edges = both_ways(np.concatenate([x[is_wanted[x[:, 1]]] for x in some]), graph.relations)
    edges = edges[np.argsort(edges[:, 1], kind="stable")]
    for direction in directions:
        first, last = np.searchsorted(edges[:, 1], [direction, direction + 1])
        drawn = random.integers(dataset.entities, size=(BYSTANDERS, 3))
        drawn[:, 1] = direction
        yield edges[random.integers(first, last, BYSTANDERS)] if first < last else drawn
