"""Scores queries against their negatives, in whichever form a loss asks for."""

from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from distkge.kernels import reference
from distkge.kernels.reference import MASKED, excluded
from distkge.models import Model
from distkge.options import TrainOptions
from distkge.parallel.group import Group


def is_fused(
    model: Model, options: TrainOptions, kernels: ModuleType, device: torch.device
) -> bool:
    """Whether the loss is computed by a kernel that keeps no scores in memory."""
    bare = options.loss == "softmax" and options.mask != "known" and not options.degree_negatives
    return bare and not model.is_distance and kernels.fuses_softmax(model.dim, device)


def floats_per_score(
    model: Model, options: TrainOptions, kernels: ModuleType, device: torch.device
) -> float:
    """The memory that a step takes for each score, with what its gradient needs."""
    if is_fused(model, options, kernels, device):
        return 0
    differences = 5 * model.dim * (model.is_distance and kernels is reference)
    return differences + 4 + model.is_distance + (options.loss == "self-adversarial")


@dataclass
class Contest:
    """Leading axes are [chunks, sides]. Results are [chunks, sides, edges], as losses take them."""

    model: Model
    kernels: ModuleType
    queries: Tensor  # [.., tiles, tile size, width]
    relations: Tensor  # [.., tiles, 1, relation width]
    target_ids: Tensor  # [.., edges]
    candidates: Tensor  # [.., n, dim]
    candidate_ids: Tensor  # [.., n]
    known: Tensor | None = None  # [.., edges, n]
    log_weights: Tensor | None = None  # [.., n]

    def unmasked(self) -> Tensor:
        compared = self.kernels.pairwise(*self._groups(), self.model.comparator)
        return self.model.score(compared.to(self.queries.dtype)).view(*self.target_ids.shape, -1)

    def scores(self) -> Tensor:
        mask = excluded(self.target_ids.flatten(0, 1), self.candidate_ids.flatten(0, 1))
        mask = mask.unflatten(0, self.target_ids.shape[:2])
        return self.unmasked().masked_fill(
            mask if self.known is None else mask | self.known, MASKED
        )

    def logsumexp(self) -> Tensor:
        if self.log_weights is not None:
            return (self.scores() + self.log_weights[:, :, None]).logsumexp(-1)
        if self.model.is_distance or self.known is not None:
            return self.scores().logsumexp(-1)
        queries, candidates = self._groups()
        target_ids, ids = (
            self.target_ids.reshape(queries.shape[:2]),
            self.candidate_ids.flatten(0, 1),
        )
        ids = ids.repeat_interleave(len(queries) // len(ids), 0)
        return self.kernels.dot_logsumexp(queries, candidates, target_ids, ids).view_as(
            self.target_ids
        )

    def _groups(self) -> tuple[Tensor, Tensor]:
        """Queries and candidates for the kernels: a group for each chunk and side, or each tile."""
        if not self.model.transforms:
            return self.queries.flatten(2, 3).flatten(0, 1), self.candidates.flatten(0, 1)
        seen = self.model.transform(self.candidates[:, :, None], self.relations)
        return self.queries.flatten(0, 2), seen.expand(*self.queries.shape[:3], -1, -1).flatten(
            0, 2
        )


def logsumexp_over_all(contest: Contest, ids: Tensor, block: int, group: Group) -> Tensor:
    """Collective: every worker scores all workers' queries against the rows that it holds.

    Those rows are the contest's candidates, as [n, dim]. They are scored `block` at a time.
    """
    rows = contest.candidates

    def spread(values: Tensor) -> Tensor:
        """All workers' tiles, as one chunk with one side."""
        copies = values.flatten(0, 2).expand(group.size, *[-1] * (values.dim() - 2))
        return _swapped(copies, group).flatten(0, 1)[None, None]

    queries, relations, transforms = contest.queries, contest.relations, contest.model.transforms
    if transforms:
        relations = spread(relations.expand(*queries.shape[:3], -1, -1))
    target_ids = spread(contest.target_ids).flatten(2)
    pooled = replace(contest, queries=spread(queries), relations=relations, target_ids=target_ids)

    def against(rows: Tensor, ids: Tensor) -> Tensor:
        return replace(
            pooled, candidates=rows[None, None], candidate_ids=ids[None, None]
        ).logsumexp()

    if block >= len(rows):
        totals = against(rows, ids)
    else:  # the backward pass computes each block again
        blocks = zip(rows.split(block), ids.split(block), strict=True)
        parts = [
            checkpoint(against, *one, use_reentrant=False, preserve_rng_state=False)
            for one in blocks
        ]
        totals = torch.stack(parts).logsumexp(0)
    return _swapped(totals.view(group.size, -1), group).logsumexp(0).view_as(contest.target_ids)


def _swapped(rows: Tensor, group: Group) -> Tensor:
    return rows if group.size == 1 else _Transpose.apply(rows, group)


class _Transpose(torch.autograd.Function):
    """`Group.transpose`, whose gradient takes the same way back."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, group: Group) -> Tensor:
        ctx.group = group
        return group.transpose(rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.group.transpose(grad), None
