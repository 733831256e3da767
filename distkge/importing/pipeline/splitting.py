"""Drops repeats, and settles which split each edge belongs to."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from distkge.data.dataset import SPLITS
from distkge.data.hashing import mix
from distkge.importing.doubts import shown
from distkge.importing.options import ImportOptions
from distkge.importing.pipeline.arrays import columns_of, sort_order
from distkge.importing.pipeline.naming import Graph
from distkge.importing.pipeline.spill import Spill, Workspace
from distkge.importing.tally import Tally
from distkge.support.declare import suggestion
from distkge.support.errors import UserError

Rows = dict[str, np.ndarray]
TRAIN = SPLITS.index("train")
MENTION = len(SPLITS)  # in place of a split: the row is no edge, and only brings in its entity
DEFAULT_SHARE = 0.1
DEFAULT_MOST = 20_000
# With --target-relation, more is held out where a tenth would be too few to choose a model by.
TARGET_LEAST, TARGET_SHARE = 2000, 0.3


@dataclass
class Splits:
    edges: Spill  # head, relation, tail, split, [weight], in provisional ids
    sizes: np.ndarray  # edges in each split
    degrees: np.ndarray  # train edges at each entity
    relation_edges: np.ndarray  # train edges of each relation
    entity_used: np.ndarray  # whether any kept edge has it
    relation_used: np.ndarray
    targets: np.ndarray  # whether each relation was named as a target
    undirected: np.ndarray  # and whether it holds both ways


class Splitter:
    """Two passes over the edges: the first finds the anchors, the second holds edges out.

    Each unordered pair of entities has a lot, which is a hash of their names. Pairs with low lots
    are held out, with all their edges. The anchor of an entity or relation is its train pair with
    the highest lot. Anchors stay in train, so that train lacks nothing.
    """

    def __init__(self, graph: Graph, options: ImportOptions, to_fill: list[str]) -> None:
        self.graph, self.options = graph, options
        self.to_fill = np.array([SPLITS.index(split) for split in to_fill], np.int8)
        self.targets = _named(graph.relations, options.target_relation, "--target-relation")
        every = options.undirected == ("all",) and "all" not in graph.relations
        self.undirected = (
            _named(graph.relations, options.undirected * (not every), "--undirected") | every
        )
        self.scored = self.targets if self.targets.any() else ~self.targets
        # Lots are above 0, so 0 marks what train lacks.
        self.entity_anchors = np.zeros(len(graph.hashes), np.uint64)
        self.relation_anchors = np.zeros(len(graph.relations), np.uint64)

    def run(self, space: Workspace, tally: Tally) -> Splits:
        distinct, candidates = space.spill(), 0
        for rows, repeats, leaks, overlap in space.drain(
            "Sorting edges", self._unique, self.graph.edges
        ):
            tally.drop("repeats", repeats)
            tally.drop("mirrors of an earlier split", leaks)
            tally.overlap += overlap
            distinct.add(pa.record_batch(rows))
            train = rows["split"] == TRAIN
            lots = np.where(train, rows["lot"], np.uint64(0))
            np.maximum.at(self.entity_anchors, rows["head"], lots)
            np.maximum.at(self.entity_anchors, rows["tail"], lots)
            np.maximum.at(self.relation_anchors, rows["relation"], lots)
            candidates += int(np.count_nonzero(train & self.scored[rows["relation"]]))
        self.graph.hashes = np.empty(0, np.uint64)  # frees 8 bytes an entity

        share = self.options.holdout
        if share is None:
            share = min(DEFAULT_SHARE, DEFAULT_MOST / max(candidates, 1))
            if self.targets.any():
                share = max(share, min(TARGET_SHARE, TARGET_LEAST / max(candidates, 1)))
        threshold = np.uint64(share * 2**64 if len(self.to_fill) else 0)
        entities, relations = len(self.entity_anchors), len(self.relation_anchors)
        splits = Splits(
            space.spill(),
            sizes=np.zeros(len(SPLITS), np.int64),
            degrees=np.zeros(entities, np.int64),
            relation_edges=np.zeros(relations, np.int64),
            entity_used=self.entity_anchors > 0,
            relation_used=self.relation_anchors > 0,
            targets=self.targets,
            undirected=self.undirected,
        )

        def settle(run: int) -> tuple[Rows, Counter[str], int]:
            return self._settle(columns_of(distinct.run(run)), threshold)

        for rows, dropped, unseen in space.sweep("Splitting", settle, range(len(distinct.runs))):
            tally.dropped += dropped
            tally.unseen += unseen
            is_edge = rows["split"] != MENTION
            splits.entity_used[rows["head"][~is_edge]] = True
            rows = rows if is_edge.all() else _take(rows, is_edge)
            if self.undirected.any():
                back = _take(
                    rows, self.undirected[rows["relation"]] & (rows["head"] != rows["tail"])
                )
                tally.mirrors += len(back["head"])
                _record(splits, back | {"head": back["tail"], "tail": back["head"]})
            _record(splits, rows)
        distinct.close()
        return splits

    def _unique(self, batch: pa.RecordBatch) -> tuple[Rows, int, int, int]:
        """Distinct edges with their lots; and counts of repeats, and of edges in two splits.

        Of the latter, undirected ones are dropped from the later split, and the others kept.
        """
        rows = columns_of(batch)
        if self.undirected.any():  # an edge and its mirror become one
            turns = self.undirected[rows["relation"]] & (rows["head"] > rows["tail"])
            ends = rows["head"], rows["tail"]
            rows["head"], rows["tail"] = np.where(turns, ends[::-1], ends)
        keys = [rows["head"], rows["relation"], rows["tail"], rows["split"]]
        rows = _take(rows, sort_order(*keys))
        same_triple = np.zeros(len(batch), bool)
        same_triple[1:] = True
        for key in ("head", "relation", "tail"):
            same_triple[1:] &= rows[key][1:] == rows[key][:-1]
        repeat = same_triple & (rows["split"] == np.roll(rows["split"], 1))
        weights = rows.get("weight")
        rows = _take(rows, ~repeat)
        if weights is not None:
            rows["weight"] = _sums(weights, repeat)
        hashes = self.graph.hashes
        rows["lot"] = np.maximum(mix(hashes[rows["head"]] + hashes[rows["tail"]]), np.uint64(1))
        again = same_triple[~repeat] & (rows["split"] != MENTION)
        leaks = again & self.undirected[rows["relation"]]
        rows = _take(rows, ~leaks) if leaks.any() else rows
        return rows, int(repeat.sum()), int(leaks.sum()), int((again & ~leaks).sum())

    def _settle(self, rows: Rows, threshold: np.uint64) -> tuple[Rows, Counter[str], int]:
        """The kept edges with their splits, the counts of the dropped, and the count of unseen."""
        lots, split = rows.pop("lot"), rows["split"].copy()
        head, relation, tail = rows["head"], rows["relation"], rows["tail"]
        drops = {}

        given = np.flatnonzero((split != TRAIN) & (split != MENTION))
        drops["not of a target relation"] = given[~self.scored[relation[given]]]
        given = given[self.scored[relation[given]]]
        anchors = np.minimum(self.entity_anchors[head[given]], self.entity_anchors[tail[given]])
        unseen = given[(anchors == 0) | (self.relation_anchors[relation[given]] == 0)]
        if self.options.unseen == "drop":
            drops["unseen in train"], unseen = unseen, unseen[:0]

        low = np.flatnonzero((lots < threshold) & (split == TRAIN))
        anchors = np.minimum(self.entity_anchors[head[low]], self.entity_anchors[tail[low]])
        low = low[(lots[low] < anchors) & ~np.isin(lots[low], self.relation_anchors)]
        held, others = low[self.scored[relation[low]]], low[~self.scored[relation[low]]]
        if len(held):
            split[held] = self.to_fill[lots[held] % np.uint64(len(self.to_fill))]
        # An inverse relation between the same two entities would give the answer away.
        drops["joining a held-out pair"] = others[np.isin(lots[others], lots[held])]

        keep = np.ones(len(split), bool)
        keep[np.concatenate(list(drops.values()))] = False
        dropped = Counter({reason: len(edges) for reason, edges in drops.items()})
        return _take(rows | {"split": split}, keep), dropped, len(unseen)


def _record(splits: Splits, rows: Rows) -> None:
    splits.edges.add(pa.record_batch(rows))
    splits.sizes += np.bincount(rows["split"], minlength=len(SPLITS))
    train = rows["split"] == TRAIN
    for side in ("head", "tail"):
        np.add.at(splits.degrees, rows[side][train], 1)
        splits.entity_used[rows[side][~train]] = True
    np.add.at(splits.relation_edges, rows["relation"][train], 1)
    splits.relation_used[rows["relation"][~train]] = True


def _take(rows: Rows, which: np.ndarray) -> Rows:
    return {key: column[which] for key, column in rows.items()}


def _sums(weights: np.ndarray, repeat: np.ndarray) -> np.ndarray:
    """Each edge's total weight, added smallest first so that the input's order cannot show."""
    edge = np.cumsum(~repeat) - 1
    order = sort_order(edge, weights.view(np.int32))
    totals = np.bincount(edge, weights[order])
    if totals.max() > np.finfo(np.float32).max:
        raise UserError("the weights of a repeated triple add up past float32; scale them down")
    return totals.astype(np.float32)


def _named(relations: list[str], names: tuple[str, ...], flag: str) -> np.ndarray:
    for name in set(names).difference(relations):
        more = f" and {len(relations) - 30:,} more" * (len(relations) > 30)
        listed = f"; it has {', '.join(map(shown, relations[:30]))}{more}"
        hint = suggestion(name, relations) or listed
        raise UserError(f"{flag}: the input has no relation {name!r}{hint}")
    return np.array([name in names for name in relations], bool)
