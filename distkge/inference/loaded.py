"""A run's model with its graph, ready to answer: streamed from its folder, or kept in memory."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from distkge.inference import prediction
from distkge.inference.classification import Calibration
from distkge.inference.graph import KNOWN_BYTES, Graph, list_mask
from distkge.inference.names import NAME_BYTES
from distkge.inference.scoring import Scorer
from distkge.inference.shortlist import Pool, can_shortlist
from distkge.options import JobOptions, TrainOptions
from distkge.parallel.budget import USABLE, budget, overhead
from distkge.support.machine import free_memory
from distkge.tables.reader import ResidentTable, TableReader

KEPT_SHARE = 0.5  # of what is free, where no --memory is given
FEW_QUERIES = 4  # that are quicker one by one than in a sweep
MOST_POOLS = 16


@dataclass
class Loaded:
    graph: Graph
    scorer: Scorer
    options: TrainOptions
    room: float = 0  # bytes that may still be kept
    calibrations: dict[str, Calibration] = field(default_factory=dict)  # by their false triples
    _pools: dict[bytes | int, Pool] = field(default_factory=dict)

    @cached_property
    def is_quick(self) -> bool:
        return self.is_resident and can_shortlist(self.scorer)

    @property
    def is_resident(self) -> bool:
        return isinstance(self.scorer.entities, ResidentTable)

    @property
    def held_bytes(self) -> int:
        return _bytes(self.scorer.entities) * self.is_resident

    def kept(self, job: JobOptions, taken: int = 0) -> "Loaded":
        """With what fits beside `taken` bytes in memory: the rows first, then names and filters."""
        graph, scorer, group = self.graph, self.scorer, self.scorer.group
        room: float = budget(job.memory, group) - overhead(group) - scorer.plan.workspace
        room = room - taken if job.memory else room * KEPT_SHARE
        tables = scorer.entities, scorer.relations
        if (size := sum(map(_bytes, tables))) <= room:
            scorer = scorer.with_tables(*(ResidentTable.of(x, group.device) for x in tables))
            room -= size
        room = room if group.device.type == "cpu" else KEPT_SHARE * USABLE * free_memory()
        edges = sum(graph.dataset.sizes.values())
        for keep, size in (
            (graph.names.keep, NAME_BYTES * graph.entities),
            (graph.keep_known, KNOWN_BYTES * edges),
        ):
            if size <= room:
                keep()
                room -= size
        return Loaded(graph, scorer, self.options, room)

    def answers(
        self,
        queries: np.ndarray,
        top: int,
        include_known: bool,
        among: np.ndarray | None,
        typed: bool,
    ) -> list[tuple[np.ndarray, np.ndarray]]:
        """Each query's best ids and scores: `among` sorted ids, or of its relation's types."""
        graph, scorer = self.graph, self.scorer
        if len(queries) <= FEW_QUERIES and self.is_quick:
            found = [
                self._shortlisted(x, y, top, include_known, among, typed)
                for x, y in queries.tolist()
            ]
            if all(found):
                return found  # type: ignore[return-value]
        mask = list_mask(among) if among is not None else graph.type_mask() if typed else None
        known = None if include_known else graph.known
        ids, scores = prediction.predict(graph, scorer, queries, top, known, mask)
        return [(a[b > -np.inf], b[b > -np.inf]) for a, b in zip(ids, scores, strict=True)]

    def _shortlisted(
        self,
        anchor: int,
        direction: int,
        top: int,
        include_known: bool,
        among: np.ndarray | None,
        typed: bool,
    ) -> tuple[np.ndarray, np.ndarray] | None:
        graph, scorer = self.graph, self.scorer
        if not (pool := self._pool(direction, among, typed)):
            return None
        row = direction % scorer.relations.count
        rows = (
            scorer.entities.read(range(anchor, anchor + 1)),
            scorer.relations.read(range(row, row + 1)),
        )
        left_out = np.array([-1 if graph.has_loops[direction % graph.relations] else anchor])
        if not include_known:
            known = graph.all_known or graph.known(np.array([[anchor, direction]]))
            left_out = np.concatenate(
                [left_out, known.of_query(2 * graph.relations * anchor + direction)]
            )
        return pool.best(scorer, scorer.vectors(rows[0], direction, rows[1]), top, left_out)

    def _pool(self, direction: int, among: np.ndarray | None, typed: bool) -> Pool | None:
        """The latest few sets of candidates are kept, as far as there is room."""
        by_type = self.graph.takes[direction].tobytes() if typed else b""
        key = by_type if among is None else id(among)  # which its pool keeps alive
        if pool := self._pools.get(key):
            return pool
        ids = self.graph.answering(direction) if among is None and typed else among
        table = self.scorer.entities.read(range(self.scorer.entities.count))
        room = self.room - (0 if ids is None else len(ids) * table[0].nbytes)
        if room < 0 or (ids is not None and not len(ids)):
            return None
        pools = list(self._pools.items())[1 - MOST_POOLS :]
        while sum(one.rows.nbytes for name, one in pools if name) > room:
            del pools[0]
        self._pools = dict([*pools, (key, pool := Pool.of(table, ids))])
        return pool


def _bytes(table: TableReader) -> int:
    return 4 * table.count * table.width
