"""The losses. Each gives a value for every query, from its positive score and its negatives."""

from collections.abc import Callable
from typing import Protocol

from torch import Tensor
from torch.nn.functional import softplus

from distkge.options import TrainOptions
from distkge.support.errors import UserError

MASKED = -1e30  # the score of a masked negative: finite, so that no gradient turns into NaN
COLDEST = 1e-20  # a temperature of zero would let masked negatives in


class Negatives(Protocol):
    """A query's negatives. Each form is computed only if a loss asks for it."""

    def scores(self) -> Tensor:
        """[..., n], with MASKED for those that do not count."""

    def log_shares(self) -> Tensor:
        """What each of those counts for, as a log, where a uniform draw counts for 1."""

    def log_total(self) -> Tensor:
        """The log of the sum of e^score, scaled up to all entities if they were sampled."""

    def squares(self) -> Tensor:
        """An edge's share of the sum of squared scores over the whole adjacency tensor."""


def softmax(positive: Tensor, negatives: Negatives, options: TrainOptions) -> Tensor:
    return softplus(negatives.log_total() - positive)


def logistic(positive: Tensor, negatives: Negatives, options: TrainOptions) -> Tensor:
    scores = negatives.scores()
    shares = negatives.log_shares().exp() * (scores > MASKED)
    mean = (shares * softplus(scores)).sum(-1) / shares.sum(-1).clamp(min=1e-30)
    return softplus(-positive) + options.negative_weight * mean


def self_adversarial(positive: Tensor, negatives: Negatives, options: TrainOptions) -> Tensor:
    scores = negatives.scores()
    sharpened = max(options.temperature, COLDEST) * scores.detach()
    weights = (sharpened + negatives.log_shares()).softmax(-1)
    return softplus(-positive) + (weights * softplus(scores)).sum(-1)


def margin(positive: Tensor, negatives: Negatives, options: TrainOptions) -> Tensor:
    excesses = (negatives.scores() + (options.margin - positive)[..., None]).relu()
    return (excesses * negatives.log_shares().exp()).sum(-1)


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
        losses = self.function(positive, negatives.scores())
        if not isinstance(losses, Tensor) or losses.shape != positive.shape:
            raise UserError(
                f"the loss {self[7:]} must return a value for each positive score; sum or average"
                " over the negatives' last axis alone"
            )
        return losses
