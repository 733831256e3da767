"""What a model is: plain torch that turns an entity and a relation into a query."""

import copy
from collections.abc import Callable
from functools import cached_property
from typing import ClassVar

import torch
from torch import Tensor

from distkge.models.algebra import Comparator, times
from distkge.support.errors import UserError


class Model(torch.nn.Module):
    """score(h, r, t) compares `query(h, r)` with `transform(t, r)`.

    Entities come as [..., edges, dim] and relations as [..., 1, relation_width]: the edges of one
    call share a relation, and the leading axes broadcast. A model knows nothing of storage,
    devices or workers. Parameters and buffers of its own are trained and saved with the rows.
    """

    comparators: ClassVar[tuple[Comparator, ...]] = (Comparator.DOT,)  # the first is the default
    formula: ClassVar[str] = ""
    relation_layout: ClassVar[str] = "r"
    has_matrices: ClassVar[bool] = False  # relations are too wide to gather for each edge
    has_halves: ClassVar[bool] = False  # an entity's row is two vectors, so dim must be even
    is_complex: ClassVar[bool] = False
    has_angles: ClassVar[bool] = False  # relations are angles, which no penalty or dropout touches
    default_dim: ClassVar[int | None] = None
    least_tile: ClassVar[int] = 8  # edges, by default
    lr_share: ClassVar[float] = 1.0  # of the optimizer's usual rate
    regularization_share: ClassVar[float] = 1.0  # of the weight that the graph's density gives
    relation_lr_share: ClassVar[float] = 1.0  # of the entities' rate, by default
    sgd_lr_share: ClassVar[float] = 1.0

    def __init__(self, dim: int, distance: str | None = None, margin: float = 0.0) -> None:
        super().__init__()
        name = type(self).__name__
        if self.has_halves and dim % 2:
            raise UserError(f"{name} splits a row in two, so --dim must be even, not {dim}")
        if distance is not None and distance not in self.comparators:
            known = " or ".join(kind for kind in self.comparators if kind != Comparator.DOT)
            raise UserError(f"{name} takes {f'--distance {known}' if known else 'no --distance'}")
        self.dim = dim
        self.comparator = Comparator(distance or self.comparators[0])
        self.is_distance = self.comparator != Comparator.DOT
        self.margin = margin if self.is_distance else 0.0
        self.transforms = self.defines("transform")
        self.times: Callable[..., Tensor] = times  # the complex product; training may tune it

    @classmethod
    def defines(cls, method: str) -> bool:
        return getattr(cls, method) is not getattr(Model, method)

    @classmethod
    def is_tiled(cls) -> bool:
        """Whether batches are grouped by relation."""
        return cls.has_matrices or cls.defines("transform")

    @property
    def relation_width(self) -> int:
        return self.dim

    @cached_property
    def query_width(self) -> int:
        """The floats of a query, and so of a transformed candidate."""
        rows = (torch.zeros(1, n, dtype=torch.float64) for n in (self.dim, self.relation_width))
        return self.for_scoring(torch.device("cpu")).transform(*rows).shape[-1]

    def for_scoring(self, device: torch.device) -> "Model":
        """A copy as it is now: in evaluation mode, in float64, and with no gradients."""
        return copy.deepcopy(self).to(device, torch.float64).eval().requires_grad_(False)

    def init_entities(self, rows: Tensor, scale: float) -> None:
        rows.normal_(0, scale)

    def init_relations(self, rows: Tensor, scale: float) -> None:
        rows.normal_(0, scale)

    def query(self, head: Tensor, relation: Tensor) -> Tensor:
        """The query (h, r, ?)."""
        raise NotImplementedError

    def reverse_query(self, tail: Tensor, relation: Tensor) -> Tensor:
        """The query (?, r, t). Optional: reciprocal relations do without it."""
        raise NotImplementedError

    def transform(self, entity: Tensor, relation: Tensor) -> Tensor:
        """A candidate as the relation sees it."""
        return entity

    def relation_query(self, head: Tensor, tail: Tensor) -> Tensor:
        """The query (h, ?, t), to compare with relations. Optional: for relation prediction."""
        raise NotImplementedError

    def score(self, compared: Tensor) -> Tensor:
        """The score for a dot product or a distance."""
        return self.margin - compared if self.is_distance else compared
