"""A copy of a dataset with more entities, which have no edges."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from distkge.data.dataset import FALSE_TRIPLES, SPLITS, Dataset, Edges
from distkge.data.writer import DatasetWriter
from distkge.support.storage import Location


def with_entities(dataset: Dataset, more: pa.Table, folder: Location) -> Dataset:
    """They are spread among the others, whose order stays: so do fair partitions, and the cells."""
    total, manifest = dataset.entities + len(more), dataset.manifest
    ids = (np.arange(dataset.entities) * total // dataset.entities).astype(np.int32)

    def renumbered(split: str) -> Iterator[Edges]:
        for edges in map(dataset.read, dataset.cells(split)):
            heads, relations, tails = edges.triples.T
            yield Edges(np.stack([ids[heads], relations, ids[tails]], 1), edges.weights)

    ours = pa.concat_tables(dataset.entity_rows(range(dataset.entities)))
    blanks = {"degree": pa.repeat(0, len(more)), "type": pa.repeat("other", len(more))}
    columns = {**blanks, "label": pa.nulls(len(more)), **{x: more[x] for x in more.column_names}}
    theirs = pa.table({name: columns[name] for name in ours.column_names}).cast(ours.schema)
    order = np.argsort(np.append(ids, np.setdiff1d(np.arange(total), ids, assume_unique=True)))
    writer = DatasetWriter(folder, total, dataset.weighted)
    for split in SPLITS:
        writer.edges(split, renumbered(split))
    if FALSE_TRIPLES in manifest["files"]:
        writer.table(FALSE_TRIPLES, dataset.table(FALSE_TRIPLES))
    for file in (x for x in manifest["files"] if x.startswith("candidates/")):
        writer.table(file, (_renumbered(table, ids) for table in dataset.table(file)))
    writer.entities([pa.concat_tables([ours, theirs]).take(order)])
    types = theirs["type"].unique().to_pylist() if manifest["types"] else []
    return writer.finish(
        dataset.relation_rows,
        **{key: manifest[key] for key in ("input", "qualified", "target_relations")},
        types=sorted({*manifest["types"], *types}),
        undirected=dataset.undirected,
        options=manifest.get("options"),
        counts=manifest["import"],
        extends=dataset.fingerprint,
    )


def _renumbered(candidates: pa.Table, ids: np.ndarray) -> pa.Table:
    def renumbered(column: pa.Array) -> pa.Array:
        if pa.types.is_nested(column.type):
            return pa.FixedSizeListArray.from_arrays(renumbered(column.flatten()), type=column.type)
        old = column.to_numpy()
        return pa.array(np.where(old < 0, old, ids[old]), column.type)

    columns = {name: candidates[name].combine_chunks() for name in candidates.column_names}
    return pa.table({k: v if k == "relation" else renumbered(v) for k, v in columns.items()})
