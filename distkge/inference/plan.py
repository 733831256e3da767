"""How scoring is cut up to fit a workspace, and the memory that it then takes on the device.

A pass takes some queries over the whole table. A block is the scores of some of those queries
against some consecutive candidates. Each gets half of the workspace.
"""

from dataclasses import dataclass

import numpy as np
import torch

from distkge.models import Model
from distkge.models.algebra import Comparator

HOST_BLOCK = 512, 1 << 20  # the most queries, and the most scores, that stay in a CPU's cache
CARD_BLOCK = 8192, 1 << 28
TILE = 128  # queries that are made, or paired with their own candidates, at once
WIDENED = 8  # floats for each value of a row while a model works on it in float64


@dataclass(frozen=True)
class ScoringPlan:
    model: Model
    device: torch.device
    plain: bool
    workspace: int  # bytes

    def passes(self, directions: np.ndarray, top: int = 0) -> list[np.ndarray]:
        """The indexes of each pass's queries, sorted by direction. Each keeps `top` answers."""
        order = np.argsort(directions, kind="stable")
        is_first = np.diff(directions[order], prepend=-1) != 0
        floats = (self._query_floats(top) + is_first * self._relation_floats).cumsum()
        starts = np.flatnonzero(np.diff(floats // self._half, prepend=-1))
        return np.split(order, starts)[1:]

    def shape(self, queries: int) -> tuple[int, int]:
        """A block's queries and candidates."""
        height, area = HOST_BLOCK if self.device.type == "cpu" else CARD_BLOCK
        height = min(height, queries)
        in_cache = area // max(height, self.model.dim * self.model.transforms)
        return height, max(1, min(in_cache, int(self._half / self._candidate_floats(height))))

    def peak(self, queries: int, directions: int, span: int, top: int = 0, tallest: int = 0) -> int:
        """The bytes to answer so many queries, with so many distinct directions among them.

        The table comes `span` rows at a time, or with 0 is not swept. `tallest` is the most
        queries that share a direction, if that is known.
        """
        model, each = self.model, self._query_floats(top)
        width = model.query_width
        queries = min(queries, self._half // each + 1)
        relations = min(directions, queries) * self._relation_floats
        asking = min(queries * each + relations, self._half + each + self._relation_floats)
        asking += WIDENED * min(TILE, tallest or queries) * width + 3 * model.relation_width
        asking += 2 * TILE * width * self._is_padded
        own = 2 * sum(x.numel() for x in model.parameters())  # in float64
        if not span or not queries:
            return 4 * (own + asking) * bool(queries)
        height, step = self.shape(queries)
        step = min(step, span) + TILE * self._is_padded // 2
        sweeping = queries * (width + 16 * top) + model.transforms * relations // 2
        sweeping += 2 * (height + TILE * self._is_padded // 2) * width + min(step, span) * model.dim
        if model.transforms and tallest:  # a copy of scores is of one direction, and so shorter
            sweeping -= step * max(0, height - tallest) // 2
        return 4 * (own + max(asking, sweeping + int(step * self._candidate_floats(height))))

    @property
    def _half(self) -> int:
        return self.workspace // 8

    @property
    def _is_padded(self) -> bool:
        """Whether the kernels copy their operands, padded to whole tiles."""
        return self.device.type != "cpu" and not self.plain

    @property
    def _relation_floats(self) -> int:
        return 2 * self.model.relation_width

    def _query_floats(self, top: int) -> int:
        return (
            2 * self.model.dim
            + (2 + 12 * self.plain) * (self.model.query_width + TILE // 2)
            + 16 * top
        )

    def _candidate_floats(self, height: int) -> float:
        """The copies of a candidate's row, and its scores with a mask for them."""
        is_dot = self.model.comparator == Comparator.DOT
        per_score = 1.25 if is_dot and not self.model.transforms else 2.25
        copies = 2 + 2.5 * self.model.transforms
        if self.plain:
            per_score, copies = (5, copies) if is_dot else (10, copies + 8)
        elif self._is_padded and not is_dot:
            height += 32
        return (
            copies * self.model.query_width
            + self.model.dim * self.model.transforms
            + per_score * height
        )
