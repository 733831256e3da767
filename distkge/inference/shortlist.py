"""One query's best answers from rows in host memory, at the speed of a matrix-vector product.

BLAS sums in an order of its own. So it only makes a shortlist, wide enough for its rounding, and
the exact kernel scores that: the answers are those of a sweep, to the bit.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from distkge.inference.scoring import Scorer
from distkge.kernels.cpu.comparators import CODES
from distkge.kernels.cpu.ranking import shortlisted
from distkge.models import Comparator


def can_shortlist(scorer: Scorer) -> bool:
    model, is_host = scorer.model, scorer.group.device.type == "cpu" and not scorer.plan.plain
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
        # A copy is laid out by columns, which BLAS multiplies in half the time.
        rows = (
            table.numpy()
            if ids is None
            else table.T.index_select(1, torch.from_numpy(ids)).numpy().T
        )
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
        slack, code = size * len(query) * 2.0**-21, CODES[comparator]
        ids, scores = shortlisted(
            rough, slack, self.ids, left_out, self.rows, query[None], code, top
        )
        order = (-scores).argsort(kind="stable")[:top]
        return ids[order], scores[order] + np.float32(scorer.model.margin)
