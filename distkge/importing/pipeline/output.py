"""Puts edges and names in the order of their final ids, and hands them to the writer."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import compress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distkge.data.dataset import SPLITS, Edges
from distkge.data.hashing import NameIndex
from distkge.data.writer import Grid
from distkge.importing.nodes import Nodes
from distkge.importing.pipeline.arrays import bin_order, columns_of, sort_order
from distkge.importing.pipeline.dealing import deal
from distkge.importing.pipeline.naming import Graph
from distkge.importing.pipeline.spill import HASH_BINS, Workspace
from distkge.importing.pipeline.splitting import Splits
from distkge.importing.readers.rows import TYPE_MARK


class Output:
    def __init__(self, graph: Graph, splits: Splits, space: Workspace) -> None:
        self.graph, self.splits, self.space = graph, splits, space
        used = splits.entity_used
        self.entity_count = int(used.sum())
        dealt = deal(splits.degrees if used.all() else splits.degrees[used])
        self.entity_ids = np.full(len(used), -1, np.int32)
        self.entity_ids[used] = dealt
        self.relation_ids = (np.cumsum(splits.relation_used) - 1).astype(np.int32)
        self.types = sorted({kind for pairs in graph.side_types.values() for _, kind in pairs})

    def cells(self) -> Iterator[tuple[str, Iterator[Edges]]]:
        """Each split, with its edges cell by cell."""
        grids = [Grid.fitting(self.entity_count, int(size)) for size in self.splits.sizes]
        spills = [self.space.spill(grid.cells) for grid in grids]

        def scatter(run: int) -> None:
            rows = columns_of(self.splits.edges.run(run))
            split = rows.pop("split")
            rows["head"], rows["tail"] = (
                self.entity_ids[rows["head"]],
                self.entity_ids[rows["tail"]],
            )
            rows["relation"] = self.relation_ids[rows["relation"]]
            for index, grid in enumerate(grids):
                part = pa.record_batch(rows).filter(split == index)
                cells = grid.cell_of(part["head"].to_numpy(), part["tail"].to_numpy())
                spills[index].add(part.append_column("cell", pa.array(cells, pa.int32())), cells)

        list(self.space.sweep("Placing edges", scatter, range(len(self.splits.edges.runs))))
        self.splits.edges.close()
        for name, spill in zip(SPLITS, spills, strict=True):
            groups = self.space.drain(f"Writing {name}", _sorted_cells, spill)
            yield name, (cell for group in groups for cell in group)

    def entities(self, nodes: Nodes | None, is_qualified: bool) -> Iterator[pa.Table]:
        by_id = self.space.spill(HASH_BINS)

        def scatter(run: int) -> None:
            batch = self.graph.names.run(run)
            old = batch["id"].to_numpy()
            ids, degrees = self.entity_ids[old], self.splits.degrees[old]
            batch = pa.record_batch({"id": ids, "name": batch["name"], "degree": degrees})
            bins = ids[ids >= 0].astype(np.int64) * HASH_BINS // self.entity_count
            by_id.add(batch.filter(ids >= 0), bins)

        def in_order(batch: pa.RecordBatch) -> pa.Table:
            table = pa.table(batch.drop_columns("id").take(np.argsort(batch["id"].to_numpy())))
            found = {"name": table["name"].combine_chunks(), "degree": table["degree"]}
            if self.types:
                parts = pc.split_pattern(found["name"], TYPE_MARK, max_splits=1)
                found |= {"name": pc.list_element(parts, 1), "type": pc.list_element(parts, 0)}
            if nodes and nodes.has_labels:
                found["label"] = nodes.labels(pa.table(found), self.types * is_qualified)
            return pa.table(found)

        list(self.space.sweep("Placing names", scatter, range(len(self.graph.names.runs))))
        self.graph.names.close()
        return self.space.drain("Writing names", in_order, by_id)

    def ids_of(self, names: pa.Array) -> np.ndarray:
        """The final ids of some names, as the readers gave them, or -1. Before `entities`."""
        index, found = NameIndex(names), np.full(len(names), -1, np.int32)
        for batch in map(self.graph.names.run, range(len(self.graph.names.runs))):
            places = index.find(batch["name"])
            found[places[places >= 0]] = self.entity_ids[batch["id"].to_numpy()[places >= 0]]
        return found

    def relations(self) -> pa.Table:
        columns = {"name": self.graph.relations, "edges": self.splits.relation_edges}
        both_ways = set(compress(self.graph.relations, self.splits.undirected))
        either = {x for pairs in self.graph.side_types.values() for x in pairs if x[0] in both_ways}
        for side, pairs in self.graph.side_types.items():
            seen = defaultdict(list)
            for relation, kind in sorted(pairs | either):
                seen[relation].append(kind)
            if seen:
                columns[f"{side}s"] = [seen[relation] for relation in self.graph.relations]
        return pa.table(columns).filter(self.splits.relation_used)

    def relations_among(self, marked: np.ndarray) -> list[int]:
        return self.relation_ids[marked & self.splits.relation_used].tolist()


def _sorted_cells(batch: pa.RecordBatch) -> list[Edges]:
    rows = columns_of(batch)
    cells = rows["cell"] - rows["cell"].min()
    order, starts = bin_order(cells, int(cells.max()) + 1)
    result = []
    for members in np.split(order, starts[1:-1]):
        columns = [rows[key][members] for key in ("head", "relation", "tail")]
        within = sort_order(*columns)
        weights = rows["weight"][members[within]] if "weight" in rows else None
        result.append(Edges(np.stack([column[within] for column in columns]).T, weights))
    return result
