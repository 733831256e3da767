"""Models that score by a dot product."""

import torch
from torch import Tensor

from distkge.models.base import Model


class DistMult(Model):
    """Yang et al., 2015."""

    formula = "sum(h * r * t)"

    def query(self, head: Tensor, relation: Tensor) -> Tensor:
        return head * relation

    reverse_query = relation_query = query  # type: ignore[assignment]


class ComplEx(Model):
    """Trouillon et al., 2016."""

    formula = "real(sum(h * r * conj(t)))"
    has_halves = is_complex = True

    def query(self, head: Tensor, relation: Tensor) -> Tensor:
        return self.times(head, relation)

    def reverse_query(self, tail: Tensor, relation: Tensor) -> Tensor:
        return self.times(tail, relation, conjugate=True)

    def relation_query(self, head: Tensor, tail: Tensor) -> Tensor:
        return self.times(tail, head, conjugate=True)


class RESCAL(Model):
    """Nickel et al., 2011."""

    formula = "h @ R @ t"
    relation_layout = "R, dim x dim, row by row"
    has_matrices = True
    relation_lr_share = 0.25  # matrices are touchy

    @property
    def relation_width(self) -> int:
        return self.dim * self.dim

    def query(self, head: Tensor, relation: Tensor) -> Tensor:
        return head @ self._matrix(relation)

    def reverse_query(self, tail: Tensor, relation: Tensor) -> Tensor:
        return tail @ self._matrix(relation).mT

    def _matrix(self, relation: Tensor) -> Tensor:
        return relation.squeeze(-2).unflatten(-1, (self.dim, self.dim))


class TuckER(RESCAL):
    """Balažević et al., 2019, with no batch norm. A relation mixes a shared core's matrices."""

    formula = "h @ sum(r[k] * core[k]) @ t; the core, relation_width x dim x dim, is a parameter"
    relation_layout = "r"
    default_dim, least_tile = 256, 32  # each tile mixes a matrix of its own
    lr_share, regularization_share = 0.6, 0.4

    def __init__(self, dim: int, distance: str | None = None, margin: float = 0.0) -> None:
        super().__init__(dim, distance, margin)
        self.core = torch.nn.Parameter(torch.randn(self.relation_width, dim, dim) * 0.05)

    @property
    def relation_width(self) -> int:
        return min(self.dim, 32)

    def init_relations(self, rows: Tensor, scale: float) -> None:
        rows.normal_(0, self.relation_width**-0.5)

    def _matrix(self, relation: Tensor) -> Tensor:
        return super()._matrix(relation @ self.core.flatten(1))
