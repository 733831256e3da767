"""Limits the candidates of a query: to the types that its relation takes, or to a list."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from distkge.data.dataset import Dataset
from distkge.inference.ranking import CandidateMask
from distkge.support.errors import UserError


def by_type(dataset: Dataset) -> CandidateMask:
    types = dataset.manifest["types"]
    if not types:
        raise UserError(
            "this graph has no types; import it with --type-columns or --type-separator"
        )
    pieces = dataset.entity_rows(range(dataset.entities), ["type"])
    codes = np.concatenate([pc.index_in(p["type"], pa.array(types)).to_numpy() for p in pieces])
    # By direction: the types of the tails, then those of the heads.
    taken = [
        one
        for side in ("tail", "head")
        for one in dataset.relation_rows[f"{side}_types"].to_pylist()
    ]
    place = {name: code for code, name in enumerate(types)}

    def mask(queries: np.ndarray, ids: range) -> Tensor:
        directions, places = np.unique(queries[:, 1], return_inverse=True)
        others = np.ones((len(directions), len(types)), bool)
        for row, direction in zip(others, directions, strict=True):
            row[[place[name] for name in taken[direction]]] = False
        return torch.from_numpy(others[:, codes[ids.start : ids.stop]][places])

    return mask


def by_list(allowed: np.ndarray) -> CandidateMask:
    def mask(queries: np.ndarray, ids: range) -> Tensor:
        return torch.from_numpy(np.isin(np.arange(ids.start, ids.stop), allowed, invert=True))[None]

    return mask
