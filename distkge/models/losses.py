"""The losses. Each gives a value for every query, from its positive score and its negatives."""

from collections.abc import Callable
from functools import reduce
from typing import Protocol

import torch
from torch import Tensor
from torch.nn.functional import softplus

from distkge.options import TrainOptions
from distkge.support.errors import UserError

MASKED = -1e30  # the score of a masked negative: finite, so that no gradient turns into NaN
COLDEST = 1e-20  # a temperature of zero would let masked negatives in


class Negatives(Protocol):
    """A query's negatives. Each form is computed only if a loss asks for it."""

    def parts(self) -> list[tuple[Tensor, Tensor]]:
        """Scores [..., n], with MASKED for those that do not count; and the logs of their weights.

        The anchor is a part of its own: joining it to the rest would copy them all.
        """

    def log_total(self) -> Tensor:
        """The log of the sum of e^score, scaled up to all entities if they were sampled."""

    def squares(self) -> Tensor:
        """An edge's share of the sum of squared scores over the whole adjacency tensor."""


def softmax(positive: Tensor, negatives: Negatives, options: TrainOptions) -> Tensor:
    return softplus(negatives.log_total() - positive)


def logistic(positive: Tensor, negatives: Negatives, options: TrainOptions) -> Tensor:
    return softplus(-positive) + options.negative_weight * _mean_softplus(negatives, 0)


def self_adversarial(positive: Tensor, negatives: Negatives, options: TrainOptions) -> Tensor:
    return softplus(-positive) + _mean_softplus(negatives, options.temperature)


def _mean_softplus(negatives: Negatives, temperature: float) -> Tensor:
    """Each negative's weight is multiplied by e^(temperature * score), with no gradient."""
    parts = [(x, max(temperature, COLDEST) * x.detach() + logs) for x, logs in negatives.parts()]
    top = reduce(torch.maximum, (logs.amax(-1, keepdim=True) for _, logs in parts))
    shares = [(x, (logs - top).exp()) for x, logs in parts]
    total = reduce(torch.add, ((share * softplus(x)).sum(-1) for x, share in shares))
    return total / sum(share.sum(-1) for _, share in shares)


def margin(positive: Tensor, negatives: Negatives, options: TrainOptions) -> Tensor:
    gap = (options.margin - positive)[..., None]
    terms = (((x + gap).relu() * logs.exp()).sum(-1) for x, logs in negatives.parts())
    return reduce(torch.add, terms)


def reconstruction(positive: Tensor, negatives: Negatives, options: TrainOptions) -> Tensor:
    """The sum of (s - A)^2 over all cells is that of s^2, plus that of 1 - 2s over the edges."""
    return 1 - 2 * positive + negatives.squares()


LOSSES: dict[str, Callable[[Tensor, Negatives, TrainOptions], Tensor]] = {
    "softmax": softmax,
    "logistic": logistic,
    "self-adversarial": self_adversarial,
    "margin": margin,
    "reconstruction": reconstruction,
}


class OwnLoss(str):
    """The name that a run stores for a user's loss, with the function for as long as it trains."""

    function: Callable[[Tensor, Tensor], Tensor]

    @classmethod
    def of(cls, function: Callable[[Tensor, Tensor], Tensor]) -> "OwnLoss":
        name = cls(f"custom:{getattr(function, '__name__', type(function).__name__)}")
        name.function = function
        return name

    def __call__(self, positive: Tensor, negatives: Negatives, options: TrainOptions) -> Tensor:
        losses = self.function(positive, torch.cat([x for x, _ in negatives.parts()], -1))
        if not isinstance(losses, Tensor) or losses.shape != positive.shape:
            raise UserError(
                f"the loss {self[7:]} must return a value for each positive score; sum or average"
                " over the negatives' last axis alone"
            )
        return losses
