"""One query's best answers from rows in host memory, at the speed of a matrix-vector product.

BLAS sums in an order of its own. So it only makes a shortlist, wide enough for its rounding, and
the exact kernel scores that: the answers are those of a sweep, to the bit.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from distkge.inference.scoring import Scorer
from distkge.models import Comparator


def can_shortlist(scorer: Scorer) -> bool:
    model, is_host = scorer.model, scorer.group.device.type == "cpu"
    return is_host and not model.transforms and model.comparator in (Comparator.DOT, Comparator.L2)


@dataclass(frozen=True)
class Pool:
    """Candidates, with their rows side by side."""

    ids: np.ndarray  # sorted
    rows: np.ndarray
    half_squares: np.ndarray  # of their lengths
    longest: float

    @classmethod
    def of(cls, table: Tensor, ids: np.ndarray | None) -> "Pool":
        rows = table.numpy() if ids is None else table.numpy()[ids]
        halves = np.einsum("ij,ij->i", rows, rows) / 2
        ids = np.arange(len(rows)) if ids is None else ids
        return cls(ids, rows, halves, float(2 * halves.max()) ** 0.5)

    def best(
        self, scorer: Scorer, vector: Tensor, top: int, left_out: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray] | None:
        """Ids and scores for a query [1, width]; None if its scores may not be finite."""
        query, comparator = vector.numpy()[0], scorer.model.comparator
        length = float(query @ query) ** 0.5
        rough, size = self.rows @ query, length * self.longest
        if comparator == Comparator.L2:  # |q - c|² = |q|² - 2 (q . c - |c|² / 2)
            rough -= self.half_squares
            size = (length + self.longest) ** 2
        if not size < 1e30:
            return None
        places = self.ids.searchsorted(left_out)
        rough[places[self.ids.take(places, mode="clip") == left_out]] = -np.inf
        cut = max(0, len(rough) - top)
        floor = np.partition(rough, cut)[cut] - np.float32(size * len(query) * 2.0**-21)
        near = np.flatnonzero(rough >= max(floor, np.float32(-3e38)))
        if not len(near):
            return near, rough[:0]
        rows = torch.from_numpy(self.rows[near][None])
        scores = scorer.kernels.exact_scores(vector[None], rows, comparator).numpy()[0, 0]
        order = np.argsort(-scores, kind="stable")[:top]
        return self.ids[near[order]], scores[order] + np.float32(scorer.model.margin)
