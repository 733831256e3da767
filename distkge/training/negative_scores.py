"""Scores queries against their negatives, in whichever form a loss asks for."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from distkge.kernels.reference import excluded
from distkge.models.losses import MASKED
from distkge.parallel.group import Group
from distkge.training.task import Task


@dataclass
class NegativeScores:
    """The `Negatives` that a loss is given. Leading axes are [chunks, sides].

    Results are [chunks, sides, edges], with a last axis of n negatives where there is one.
    """

    task: Task
    queries: Tensor  # [.., tiles, tile size, width]
    relations: Tensor  # [.., tiles, 1, relation width]
    target_ids: Tensor  # [.., edges]
    candidates: Tensor  # [.., n, dim]; for a softmax over all entities, this worker's [n, dim]
    candidate_ids: Tensor  # [.., n]
    known: Tensor | None = None  # [.., edges, n]
    log_weights: Tensor | None = None  # [.., n]
    itself: Tensor | None = None  # [.., edges]: the anchor's score, if it is a negative too
    random_relations: Tensor | None = None  # as `relations`, for the reconstruction loss
    block: int = 0  # candidates at once, for a softmax over all entities

    def log_total(self) -> Tensor:
        if not self.task.shape.negatives:
            return _over_all_entities(self)
        total = self.logsumexp() + self.task.shift
        return total if self.itself is None else torch.logaddexp(total, self.itself)

    def squares(self) -> Tensor:
        """Uniform cells: a random relation, and the two sides' negatives as heads and as tails."""
        task, shape, relations = self.task, self.task.shape, self.random_relations
        assert relations is not None
        others = self.candidates.flip(1).repeat(1, 1, -(-shape.chunk_size // shape.negatives), 1)
        anchors = others[:, :, : shape.chunk_size].unflatten(2, (shape.tiles, shape.tile_size))
        cells = replace(self, queries=task.queries(anchors, relations), relations=relations)
        per_edge = task.entities**2 * shape.relations / task.edges
        return per_edge * cells.unmasked().square().mean(-1)

    def parts(self) -> list[tuple[Tensor, Tensor]]:
        drawn = self._masked(), self._log_weights[:, :, None]
        if self.itself is None:
            return [drawn]
        share = self.itself.new_full((), math.log(self.task.shape.negatives / self.task.entities))
        return [drawn, (self.itself[..., None], share)]

    @property
    def _log_weights(self) -> Tensor:
        if self.log_weights is None:
            return self.queries.new_zeros(self.candidate_ids.shape)
        return self.log_weights

    def _masked(self) -> Tensor:
        mask = excluded(self.target_ids.flatten(0, 1), self.candidate_ids.flatten(0, 1))
        mask = mask.unflatten(0, self.target_ids.shape[:2])
        mask = mask if self.known is None else mask | self.known
        return self.unmasked().masked_fill(mask, MASKED)

    def unmasked(self) -> Tensor:
        compared = self.task.kernels.pairwise(*self._groups(), self.task.model.comparator)
        return self.task.model.score(compared).view(*self.target_ids.shape, -1)

    def logsumexp(self) -> Tensor:
        weights = self._log_weights
        if self.task.model.is_distance or self.known is not None:
            return (self._masked() + weights[:, :, None]).logsumexp(-1)
        queries, candidates = self._groups()
        copies = len(queries) // len(weights.flatten(0, 1))
        by_candidate = (
            x.flatten(0, 1).repeat_interleave(copies, 0) for x in (self.candidate_ids, weights)
        )
        operands = queries, candidates, self.target_ids.reshape(queries.shape[:2]), *by_candidate
        return self.task.kernels.dot_logsumexp(*operands).view_as(self.target_ids)

    def _groups(self) -> tuple[Tensor, Tensor]:
        """Queries and candidates for the kernels: a group for each chunk and side, or each tile."""
        if not self.task.model.transforms:
            return self.queries.flatten(2, 3).flatten(0, 1), self.candidates.flatten(0, 1)
        seen = self.task.model.transform(self.candidates[:, :, None], self.relations)
        seen = seen.expand(*self.queries.shape[:3], -1, -1)
        return self.queries.flatten(0, 2), seen.flatten(0, 2)


def _over_all_entities(own: NegativeScores) -> Tensor:
    """Collective: every worker scores all workers' queries against the rows that it holds."""
    rows, ids, block, group = (
        own.candidates,
        own.candidate_ids[None, None],
        own.block,
        own.task.group,
    )

    def spread(values: Tensor) -> Tensor:
        """All workers' tiles, as one chunk with one side."""
        copies = values.flatten(0, 2).expand(group.size, *[-1] * (values.dim() - 2))
        return _swapped(copies, group).flatten(0, 1)[None, None]

    queries, relations, transforms = own.queries, own.relations, own.task.model.transforms
    if transforms:
        relations = spread(relations.expand(*queries.shape[:3], -1, -1))
    target_ids = spread(own.target_ids).flatten(2)
    pooled = replace(own, queries=spread(queries), relations=relations, target_ids=target_ids)

    def against(rows: Tensor, ids: Tensor) -> Tensor:
        return replace(pooled, candidates=rows[None, None], candidate_ids=ids).logsumexp()

    if block >= len(rows):
        totals = against(rows, ids)
    else:  # the backward pass computes each block again
        blocks = zip(rows.split(block), ids.split(block, 2), strict=True)
        again = partial(checkpoint, against, use_reentrant=False, preserve_rng_state=False)
        totals = torch.stack([again(*one) for one in blocks]).logsumexp(0)
    return _swapped(totals.view(group.size, -1), group).logsumexp(0).view_as(own.target_ids)


def _swapped(rows: Tensor, group: Group) -> Tensor:
    return rows if group.size == 1 else _AllToAll.apply(rows, group)


class _AllToAll(torch.autograd.Function):
    """`Group.all_to_all`, whose gradient takes the same way back."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, group: Group) -> Tensor:
        ctx.group = group
        return group.all_to_all(rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.group.all_to_all(grad), None
