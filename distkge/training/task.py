"""What every step of a run computes, and where. It is the same from the first step to the last."""

import math
from dataclasses import dataclass, field
from types import ModuleType

import torch
from torch import Tensor

from distkge.kernels import reference
from distkge.models import Model
from distkge.options import TrainOptions
from distkge.parallel.group import Group
from distkge.sampling.shape import BatchShape
from distkge.tables.parameters import Parameters


@dataclass
class Task:
    model: Model
    options: TrainOptions
    shape: BatchShape
    kernels: ModuleType
    group: Group
    entities: int  # of the graph
    edges: int
    products: str = "auto"
    parameters: Parameters = field(init=False)  # once the plan has found room for them

    @property
    def shift(self) -> float:
        """The log of what a sampled softmax multiplies its negatives by."""
        return math.log(self.entities / self.shape.negatives) if self.options.correction else 0.0

    @property
    def floats_per_score(self) -> int:
        """The memory that a score takes, with its gradient; 0 if a kernel keeps none of them."""
        model, options = self.model, self.options
        extras = model.is_distance or options.mask == "known"
        fits = self.kernels.fuses_softmax(model.dim, self.group.device)
        if options.loss == "softmax" and fits and not extras:
            return 0
        differences = 5 * model.dim * (model.is_distance and self.kernels is reference)
        return (
            differences
            + 4
            + model.is_distance
            + (options.loss in ("self-adversarial", "logistic"))
            + options.anchor_negative
        )

    def queries(self, anchors: Tensor, relations: Tensor) -> Tensor:
        """For [chunks, sides, tiles, ...]. Side 0 asks for tails, and side 1 for heads."""
        if self.options.reciprocal:
            return self.model.query(anchors, relations)
        heads, tails = anchors.split(1, 1)
        sides = self.model.query(heads, relations), self.model.reverse_query(tails, relations)
        return torch.cat(sides, 1)
