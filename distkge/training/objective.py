"""A batch's objective: the weighted sum, over its edges and both sides, of loss and regulariser."""

import math
from dataclasses import dataclass, replace
from types import ModuleType

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, dropout

from distkge.models import Model
from distkge.models.losses import LOSSES
from distkge.options import TrainOptions
from distkge.parallel.group import Group
from distkge.sampling.batches import Batch
from distkge.sampling.shape import Shape
from distkge.training.contest import Contest, logsumexp_over_all


@dataclass
class Objective:
    model: Model
    options: TrainOptions
    shape: Shape
    kernels: ModuleType
    group: Group
    entities: int  # of the graph
    edges: int
    block: int  # the rows that a softmax over all entities scores at once

    def __call__(self, batch: Batch, rows: dict[str, Tensor], resident_ids: Tensor) -> Tensor:
        """`rows` has the batch's anchors and relations; its negatives, or else all the resident
        entities; and all relations, if they are predicted.
        """
        model, options, shape = self.model, self.options, self.shape
        sizes, tiles = [shape.chunk_size, shape.negatives], (shape.tiles, shape.tile_size)
        anchors, relations = rows["anchors"].unflatten(2, tiles), rows["relations"][:, :, :, None]
        negatives = rows["negatives" if shape.negatives else "resident"]
        if options.dropout:
            anchors, negatives = (dropout(x, options.dropout) for x in (anchors, negatives))
            if model.regularizes_relations:
                relations = dropout(relations, options.dropout)
        anchor_ids, negative_ids = batch.entity_ids.split(sizes, 2)
        random_relations = None
        if shape.with_cells:
            relations, random_relations = relations.chunk(2, 2)

        queries = self.queries(anchors, relations)
        targets = model.transform(anchors.flip(1), relations)
        positive = model.score(self.kernels.paired(queries, targets, model.comparator))
        contest = Contest(
            *(model, self.kernels, queries, relations, anchor_ids.flip(1)),
            *(negatives, negative_ids, batch.known, batch.log_weights),
        )
        rivals = _Rivals(self, contest, random_relations, resident_ids)
        losses = LOSSES[options.loss](positive.flatten(2), rivals, options)
        if options.regularization:
            penalties = self._penalties(anchors, relations, queries).flatten(2)
            losses = losses + options.regularization * penalties
        if options.relation_prediction:
            misses = self._relation_losses(anchors, rows["all_relations"], batch)
            losses = losses + options.relation_prediction * misses
        return (losses * batch.weights[:, None]).sum()

    @property
    def shift(self) -> float:
        """The log of what a sampled softmax multiplies its negatives by."""
        return math.log(self.entities / self.shape.negatives) if self.options.correction else 0.0

    def queries(self, anchors: Tensor, relations: Tensor) -> Tensor:
        """Side 0 asks for tails, and side 1 for heads."""
        if self.options.reciprocal:
            return self.model.query(anchors, relations)
        heads, tails = anchors.split(1, 1)
        sides = self.model.query(heads, relations), self.model.reverse_query(tails, relations)
        return torch.cat(sides, 1)

    def _penalties(self, anchors: Tensor, relations: Tensor, queries: Tensor) -> Tensor:
        model, kind = self.model, self.options.regularizer

        def size(rows: Tensor) -> Tensor:
            if kind == "n3":
                return self.kernels.cubes(rows, model.is_complex)
            return rows.square().sum(-1)

        total = size(anchors).sum(1, keepdim=True)  # the head and the tail
        if kind == "dura":
            return total + size(queries)
        return total + size(relations) if model.regularizes_relations else total

    def _relation_losses(self, anchors: Tensor, relations: Tensor, batch: Batch) -> Tensor:
        """A softmax over all relations, given the two entities."""
        shape, model = self.shape, self.model
        sides = slice(shape.directions)
        queries = model.relation_query(anchors[:, sides], anchors.flip(1)[:, sides]).flatten(0, 3)
        compared = self.kernels.pairwise(queries[None], relations[None], model.comparator)[0]
        labels = batch.relation_ids[: math.prod(shape.relation_ids)].view(shape.relation_ids)
        labels = labels[:, :, : shape.tiles].repeat_interleave(shape.tile_size, 2)
        scores = model.score(compared.to(queries.dtype))
        losses = cross_entropy(scores, labels.flatten().long(), ignore_index=-1, reduction="none")
        return losses.view(labels.shape)


@dataclass
class _Rivals:
    """The negatives, as `distkge.models.losses.Negatives`."""

    objective: Objective
    contest: Contest
    random_relations: Tensor | None
    resident_ids: Tensor

    def scores(self) -> Tensor:
        return self.contest.scores()

    def log_total(self) -> Tensor:
        objective = self.objective
        if not objective.shape.negatives:
            return logsumexp_over_all(
                self.contest, self.resident_ids, objective.block, objective.group
            )
        return self.contest.logsumexp() + objective.shift

    def squares(self) -> Tensor:
        """Uniform cells: a random relation, and the two sides' negatives as heads and as tails."""
        objective, shape, relations = self.objective, self.objective.shape, self.random_relations
        assert relations is not None
        others = self.contest.candidates.flip(1)
        others = others.repeat(1, 1, -(-shape.chunk_size // shape.negatives), 1)
        anchors = others[:, :, : shape.chunk_size].unflatten(2, (shape.tiles, shape.tile_size))
        cells = replace(
            self.contest, queries=objective.queries(anchors, relations), relations=relations
        )
        per_edge = objective.entities**2 * shape.relations / objective.edges
        return per_edge * cells.unmasked().square().mean(-1)
