"""The plain-torch twin of each kernel. These are the specification, and the `--plain` path.

Queries are [groups, m, width] and candidates [groups, n, width].
"""

import torch
from torch import Tensor

from distkge.models.algebra import Comparator
from distkge.models.algebra import times as times
from distkge.models.losses import MASKED
from distkge.optim import ADAGRAD_EPSILON, ADAM_BETAS, ADAM_EPSILON

TINY = 1e-30  # under every square root, for a zero gradient at zero distance

SparseGradient = list[
    tuple[Tensor, Tensor]
]  # int32 rows [n] with their gradients [n, width], in pieces


def paired(queries: Tensor, candidates: Tensor, comparator: Comparator) -> Tensor:
    """The dot product or distance of each query and its own candidate."""
    if comparator == Comparator.DOT:
        return (queries * candidates).sum(-1)
    difference = queries - candidates
    if comparator == Comparator.L1:
        return difference.abs().sum(-1)
    if comparator == Comparator.L2:
        return (difference.square().sum(-1) + TINY).sqrt()
    real, imaginary = difference.chunk(2, -1)
    return (real.square() + imaginary.square() + TINY).sqrt().sum(-1)


def pairwise(queries: Tensor, candidates: Tensor, comparator: Comparator) -> Tensor:
    """[groups, m, n]: the dot product or distance of every query and candidate of a group."""
    if comparator == Comparator.DOT:
        return queries @ candidates.mT
    return paired(queries[:, :, None], candidates[:, None], comparator)


def excluded(target_ids: Tensor, candidate_ids: Tensor) -> Tensor:
    """[groups, m, n]: true where a candidate is the query's target, or padding (id -1)."""
    return (target_ids[:, :, None] == candidate_ids[:, None]) | (candidate_ids[:, None] < 0)


def dot_logsumexp(
    queries: Tensor,
    candidates: Tensor,
    target_ids: Tensor,
    candidate_ids: Tensor,
    log_weights: Tensor,
) -> Tensor:
    """[groups, m]: the log of the sum of weight * e^(dot product), with the excluded MASKED.

    The ids and the `log_weights`, [groups, n], get no gradient.
    """
    scores = queries @ candidates.mT + log_weights[:, None]
    return scores.masked_fill(excluded(target_ids, candidate_ids), MASKED).logsumexp(-1)


def fuses_softmax(width: int, device: torch.device) -> bool:
    """Whether `dot_logsumexp` keeps no scores in memory, for vectors of this width."""
    return False


def cubes(rows: Tensor, is_complex: bool) -> Tensor:
    """The sum of the cubed magnitudes of each row's components, for the N3 regulariser."""
    if not is_complex:
        return rows.abs().pow(3).sum(-1)
    real, imaginary = rows.chunk(2, -1)
    squares = real.square() + imaginary.square()
    return (squares * (squares + TINY).sqrt()).sum(-1)


def exact_scores(queries: Tensor, candidates: Tensor, comparator: Comparator) -> Tensor:
    """[groups, m, n]: dot products, or negated distances, in full precision and with no gradient.

    A kernel's result for a pair depends on that pair alone, to the bit: never on its place in the
    block, nor on the block's shape. Ranks and ties rest on this. Here float64 stands in for it.
    """
    left, right = queries.detach().double(), candidates.detach().double()
    if comparator == Comparator.DOT:
        return (left @ right.mT).to(queries.dtype)
    # A few queries at a time, so that their differences take no more room than the result.
    parts = left.split(max(1, left.shape[1] // left.shape[2]), 1)
    return torch.cat([-pairwise(part, right, comparator).to(queries.dtype) for part in parts], 1)


def count_higher(scores: Tensor, rows: Tensor, targets: Tensor) -> Tensor:
    """int64 [targets, 3]: in a target's row of [m, n], the scores above it, equal, and NaN."""

    def count(own: Tensor, targets: Tensor) -> Tensor:
        tests = own > targets[:, None], own == targets[:, None], own.isnan()
        return torch.stack([test.sum(-1) for test in tests], -1)

    parts = zip(rows.split(len(scores)), targets.split(len(scores)), strict=True)
    return torch.cat([count(scores[at], some) for at, some in parts])


def joined(parts: SparseGradient) -> tuple[Tensor, Tensor]:
    if len(parts) == 1:
        return parts[0]
    rows, gradients = zip(*parts, strict=True)
    return torch.cat(rows), torch.cat(gradients)


def pack_rows(table: Tensor, message: Tensor, rows: Tensor, starts: Tensor) -> None:
    """Copy the table's `rows` to the int64 `starts` of a flat message, in the message's type."""
    message[_spread(starts, table.shape[1])] = table[rows].to(message.dtype)


def unpack_rows(message: Tensor, table: Tensor, starts: Tensor) -> None:
    """Fill the table's first rows from those `starts` of a flat message."""
    table[: len(starts)] = message[_spread(starts, table.shape[1])]


def add_rows(first: int, message: Tensor, starts: Tensor, parts: SparseGradient) -> None:
    """Add each gradient of row `first` + i to the message at starts[i]. Others are skipped."""
    rows, gradients = joined(parts)
    inside = (rows >= first) & (rows < first + len(starts))
    places = _spread(starts[rows[inside] - first], gradients.shape[1])
    message.index_add_(0, places.flatten(), gradients[inside].flatten())


def _spread(starts: Tensor, width: int) -> Tensor:
    return starts[:, None] + torch.arange(width, device=starts.device)


def update_rows(
    optimizer: str, table: Tensor, state: Tensor, parts: SparseGradient, rate: float, marks: Tensor
) -> None:
    """Sum the gradients of each row, then step in place. Rows outside the table are skipped.

    Adam's bias correction is part of `rate`. `marks` is the kernels' scratch, an int32 a row; they
    may also overwrite the gradients that they use.
    """
    rows, gradients = joined(parts)
    inside = (rows >= 0) & (rows < len(table))
    rows, places = rows[inside].long().unique(return_inverse=True)
    step = gradients.new_zeros(len(rows), table.shape[1]).index_add_(0, places, gradients[inside])
    if optimizer == "adam":
        mean, square = state[rows].chunk(2, -1)
        mean = mean.lerp(step, 1 - ADAM_BETAS[0])
        square = square.lerp(step.square(), 1 - ADAM_BETAS[1])
        state[rows] = torch.cat([mean, square], -1)
        step = mean / (square.sqrt() + ADAM_EPSILON)
    elif optimizer in ("adagrad", "row-adagrad"):
        squares = step.square()
        state[rows] += squares if optimizer == "adagrad" else squares.mean(-1, keepdim=True)
        step = step / (state[rows].sqrt() + ADAGRAD_EPSILON)
    elif optimizer != "sgd":
        raise NotImplementedError(f"there is no rule for {optimizer}")
    table[rows] -= rate * step
