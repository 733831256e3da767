"""Models that score by a distance: the TransX family, and RotatE."""

import math

import torch
from torch import Tensor
from torch.nn.functional import normalize

from distkge.models.algebra import Comparator
from distkge.models.base import Model


class Translation(Model):
    """margin - |g(h) + r - g(t)|, where g is `transform` and r starts the relation's row."""

    comparators = (Comparator.L2, Comparator.L1)

    def query(self, head: Tensor, relation: Tensor) -> Tensor:
        head = self.transform(head, relation)
        return head + relation[..., : head.shape[-1]]

    def reverse_query(self, tail: Tensor, relation: Tensor) -> Tensor:
        tail = self.transform(tail, relation)
        return tail - relation[..., : tail.shape[-1]]


class TransE(Translation):
    """Bordes et al., 2013."""

    comparators = (Comparator.L1, Comparator.L2)
    formula = "margin - distance(h + r, t)"

    def relation_query(self, head: Tensor, tail: Tensor) -> Tensor:
        return tail - head


class TransH(Translation):
    """Wang et al., 2014."""

    formula = "margin - distance(g(h) + r, g(t)), g(e) = e - (u @ e) * u, u = w / |w|"
    relation_layout = "r, then w"

    @property
    def relation_width(self) -> int:
        return 2 * self.dim

    def transform(self, entity: Tensor, relation: Tensor) -> Tensor:
        normal = normalize(relation[..., self.dim :], dim=-1)
        return _add_outer(entity, entity, normal, -normal)


class TransR(Translation):
    """Lin et al., 2015. M is stored as a scaled offset from I, so that one rate suits r and M."""

    formula = "margin - distance(M @ h + r, M @ t), M = I + D / dim"
    relation_layout = "r, then D, dim x dim, row by row"
    has_matrices = True
    default_dim = 64  # each candidate is multiplied by a matrix

    @property
    def relation_width(self) -> int:
        return self.dim + self.dim * self.dim

    def init_relations(self, rows: Tensor, scale: float) -> None:
        rows.zero_()[:, : self.dim].normal_(0, scale)

    def transform(self, entity: Tensor, relation: Tensor) -> Tensor:
        offset = relation.squeeze(-2)[..., self.dim :].unflatten(-1, (self.dim, self.dim))
        return torch.add(entity, entity @ offset.mT, alpha=1 / self.dim)


class TransD(Translation):
    """Ji et al., 2015."""

    comparators = (Comparator.L1, Comparator.L2)
    formula = (
        "margin - distance(g(h) + r, g(t)), g(e) = e + (e_p @ e) * r_p;"
        " an entity's row is e, then e_p"
    )
    relation_layout = "r, then r_p"
    has_halves = True
    default_dim = 400
    sgd_lr_share = 0.5

    def transform(self, entity: Tensor, relation: Tensor) -> Tensor:
        vector, projection = entity.chunk(2, -1)
        return _add_outer(vector, vector, projection, relation[..., self.dim // 2 :])


def _add_outer(base: Tensor, a: Tensor, b: Tensor, direction: Tensor) -> Tensor:
    """base + (a . b) * direction"""
    return torch.addcmul(base, (a * b).sum(-1, keepdim=True), direction)


class RotatE(Model):
    """Sun et al., 2019."""

    comparators = (Comparator.MODULI, Comparator.L2)
    formula = "margin - distance(h * exp(i * theta), t)"
    relation_layout = "theta, dim / 2 angles in radians"
    has_halves = is_complex = has_angles = True

    @property
    def relation_width(self) -> int:
        return self.dim // 2

    def init_relations(self, rows: Tensor, scale: float) -> None:
        rows.uniform_(-math.pi, math.pi)

    def query(self, head: Tensor, relation: Tensor) -> Tensor:
        return self.times(head, self.rotations(relation))

    def reverse_query(self, tail: Tensor, relation: Tensor) -> Tensor:
        return self.query(tail, -relation)

    def rotations(self, angles: Tensor) -> Tensor:
        return torch.cat([angles.cos(), angles.sin()], -1)
