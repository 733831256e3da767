"""What answering needs to know of a graph: its names, types, known edges and self-loops."""

import copy
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from distkge.data.answers import Answers, both_ways
from distkge.data.dataset import NO_EDGES, QUALIFIER, SPLITS, Dataset
from distkge.inference.names import Names
from distkge.inference.ranking import CandidateMask, known_answers
from distkge.support.errors import UserError
from distkge.tables.reader import overlap

KNOWN_BYTES = 130  # for an edge, while all are indexed


class Graph:
    """A dataset, and perhaps entities that were added to it since, with their edges."""

    def __init__(self, dataset: Dataset, names: Names) -> None:
        self.dataset, self.names, self.added = dataset, names, NO_EDGES
        self.entities, self.relations = dataset.entities, dataset.relations
        self.types: list[str] = dataset.manifest["types"]
        self.all_known: Answers | None = None

    def keep_known(self) -> None:
        if self.all_known is None:
            triples = np.concatenate([*map(self.dataset.triples, SPLITS), self.added])
            self.all_known = Answers.of(both_ways(triples, self.relations), self.relations)

    def known(self, queries: np.ndarray) -> Answers:
        return self.all_known or known_answers(self.dataset, queries, more=self.added)

    def extended(self, names: list[str], triples: np.ndarray) -> "Graph":
        """With new entities, whose ids follow. Each has the type of its name, or of its edges."""
        graph, codes = copy.copy(self), np.zeros(len(names), np.int32)
        if self.types:
            _, directions, answers = both_ways(triples, self.relations).T
            votes, is_new = np.zeros((len(names), len(self.types))), answers >= self.entities
            np.add.at(votes, answers[is_new] - self.entities, self.takes[directions[is_new]])
            mark = self.dataset.manifest.get("options", {}).get("type_separator") or QUALIFIER
            is_named = np.equal.outer([x.partition(mark)[0] for x in names], self.types)
            codes[:] = np.where(is_named, np.inf, votes).argmax(1)
            graph.type_codes = np.append(self.type_codes, codes)
        graph.names = self.names.extended(
            names, [self.types[x] for x in codes] if self.types else []
        )
        graph.entities, graph.all_known = self.entities + len(names), None
        graph.added = np.concatenate([self.added, triples])
        return graph

    @cached_property
    def has_loops(self) -> np.ndarray:
        """bool [relations]: whether train has an edge from an entity to itself."""
        found = np.zeros(self.relations, bool)
        for cell in self.dataset.cells("train"):
            if overlap(cell.heads, cell.tails):
                heads, relations, tails = self.dataset.read(cell).triples.T
                found[relations[heads == tails]] = True
        return found

    @cached_property
    def type_codes(self) -> np.ndarray:
        """Each entity's place in `types`."""
        if not self.types:
            raise UserError(
                "this graph has no types; import it with --type-columns or --type-separator"
            )
        pieces = self.dataset.entity_rows(range(self.dataset.entities), ["type"])
        return np.concatenate(
            [pc.index_in(x["type"], pa.array(self.types)).to_numpy() for x in pieces]
        )

    @cached_property
    def takes(self) -> np.ndarray:
        """bool [directions, types]: the types of a relation's tails, and from R on of its heads."""
        found, rows = (
            np.zeros((2, self.relations, len(self.types)), bool),
            self.dataset.relation_rows,
        )
        for side, name in enumerate(("tail_types", "head_types") if self.types else ()):
            kinds = rows[name].combine_chunks()
            codes = pc.index_in(kinds.flatten(), pa.array(self.types)).to_numpy()
            found[side, pc.list_parent_indices(kinds).to_numpy(), codes] = True
        return found.reshape(2 * self.relations, -1)

    def answering(self, direction: int) -> np.ndarray:
        """The entities of the types that a direction takes."""
        return np.flatnonzero(self.takes[direction][self.type_codes])

    def qualified(self, names: list[Any], relation: str, are_heads: bool) -> list[str]:
        """With their type, where entities of several types share names and the relation has one."""
        if not self.dataset.manifest["qualified"]:
            return names
        takes = self.takes[self.names.relation_ids([relation])[0] + are_heads * self.relations]
        whole, kind = tuple(x + QUALIFIER for x in self.types), self.types[takes.argmax()]
        if takes.sum() > 1 or all(str(x).startswith(whole) for x in names):
            return names
        typed = [f"{kind}{QUALIFIER}{x}" for x in names]
        ids = self.names.entity_ids(typed, required=False)
        return [x if at >= 0 else bare for x, bare, at in zip(typed, names, ids, strict=True)]

    def of_type(self, kind: str) -> np.ndarray:
        codes = self.type_codes
        if kind not in self.types:
            raise UserError(
                f"there is no type {kind!r}; the graph has {', '.join(self.types[:30])}"
            )
        return np.flatnonzero(codes == self.types.index(kind))

    def misfits(self, anchors: np.ndarray, directions: np.ndarray) -> np.ndarray:
        """Whether each anchor is of a type that its relation never has on that side."""
        if not self.types:
            return np.zeros(len(anchors), bool)
        return ~self.takes[
            (directions + self.relations) % len(self.takes), self.type_codes[anchors]
        ]

    def type_mask(self) -> CandidateMask:
        codes, others = self.type_codes, ~self.takes

        def mask(queries: np.ndarray, ids: range) -> Tensor:
            directions, places = np.unique(queries[:, 1], return_inverse=True)
            return torch.from_numpy(others[directions][:, codes[ids.start : ids.stop]][places])

        return mask


def list_mask(allowed: np.ndarray) -> CandidateMask:
    def mask(queries: np.ndarray, ids: range) -> Tensor:
        return torch.from_numpy(np.isin(np.arange(ids.start, ids.stop), allowed, invert=True))[None]

    return mask
