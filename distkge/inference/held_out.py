"""Reads what the protocols need beside a split: false triples, and given candidates."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distkge.data.answers import both_ways
from distkge.data.dataset import FALSE_TRIPLES, NO_EDGES, SPLITS, TEXT
from distkge.importing.options import ImportOptions
from distkge.importing.readers.rows import TRIPLE
from distkge.importing.sources import split_files
from distkge.inference.graph import Graph
from distkge.inference.protocols import Given
from distkge.inference.ranking import as_records
from distkge.inference.triples import read_triples, triple_ids
from distkge.support.console import say
from distkge.support.errors import UserError
from distkge.support.storage import Location

SIDES = ("tail_candidates", "head_candidates")


def false_triples(graph: Graph, source: Any, split: str, reading: ImportOptions) -> np.ndarray:
    """Those of a folder's file for this split; or, with True, those that the import kept apart."""
    is_unsplit = False
    if source is True:
        tables = [*graph.dataset.table(FALSE_TRIPLES)]
        if not tables:
            raise UserError("the graph's input marked no false triples; name a folder of them")
        table = pa.concat_tables(tables)
        is_unsplit = not pc.any(pc.not_equal(table["split"], "train")).as_py()
        table = table if is_unsplit else table.filter(pc.equal(table["split"], split))
        columns = [table[role].combine_chunks() for role in TRIPLE]
    else:
        parts = (read_triples(x, reading, graph.dataset, False) for x in split_files(source, split))
        columns = [pa.concat_arrays(column) for column in zip(*parts, strict=True)]
    ids = triple_ids(columns, graph.names, required=False)
    known = ids[(ids >= 0).all(1)]
    if is_unsplit:
        return _share(known, split, graph.dataset.sizes[split])
    if not len(known):
        raise UserError(f"there is no false {split} triple whose names the run knows")
    if len(known) < len(ids):
        say(f"{len(ids) - len(known):,} false {split} triples have unknown names, and are left out")
    return known


def has_false(graph: Graph, split: str) -> bool:
    """Whether the import kept false triples apart that serve this split."""
    found = {
        x
        for table in graph.dataset.table(FALSE_TRIPLES)
        for x in table["split"].unique().to_pylist()
    }
    return split in found or found == {"train"}


def _share(triples: np.ndarray, split: str, size: int) -> np.ndarray:
    """Of false triples that came with no splits: as many as the split has true ones, up to half."""
    mixed = np.random.default_rng(0).permutation(np.unique(triples, axis=0))
    if len(mixed) < 2:
        raise UserError("fewer than two false triples have names that the run knows")
    return mixed[SPLITS.index(split) % 2 :: 2][:size]


def corrupted(graph: Graph, triples: np.ndarray) -> np.ndarray:
    """Stand-ins for false triples: each with one end from another of its relation, or at random."""
    random, found = np.random.default_rng(0), [NO_EDGES]
    grouped = triples[np.lexsort((random.random(len(triples)), triples[:, 1]))]
    for side in 0, 2:
        swapped, others = grouped.copy(), np.roll(grouped, 1, 0)
        drawn = random.integers(graph.entities, size=len(grouped))
        swapped[:, side] = np.where(others[:, 1] == grouped[:, 1], others[:, side], drawn)
        found.append(swapped)
    made = np.concatenate(found)
    known = graph.known(made)
    places = known.pairs >> 32
    true = np.stack(
        [*np.divmod(known.keys[places], 2 * graph.relations), known.pairs & 0xFFFFFFFF], 1
    )
    return made[~np.isin(as_records(made), as_records(true))]


def given_candidates(graph: Graph, source: Any, split: str) -> Iterator[tuple[int, Given]]:
    """Each side's pieces: from the import with True, or else from a table with lists of names."""
    if source is True:
        if f"candidates/{split}.parquet" not in graph.dataset.manifest["files"]:
            raise UserError(f"the graph came with no candidates for {split}; name a file of them")
        tables = graph.dataset.table(f"candidates/{split}.parquet")
    else:
        tables = iter([_table(source)])
    for table in tables:
        columns = [table[role].combine_chunks() for role in TRIPLE]
        triples = (
            np.stack(columns, 1)
            if source is True
            else triple_ids([x.cast(TEXT) for x in columns], graph.names, True)
        )
        for side, queries in enumerate(np.split(both_ways(triples, graph.relations), 2)):
            if len(table) and _has_lists(table, SIDES[side]):  # a row with no list is not ranked
                lists = table[SIDES[side]].combine_chunks()
                flat, sizes = lists.flatten(), pc.list_value_length(lists).fill_null(0).to_numpy()
                ids = np.full((len(table), sizes.max()), -1)
                values = flat if source is True else graph.names.entity_ids(flat.cast(TEXT))
                ids[np.arange(ids.shape[1]) < sizes[:, None]] = values
                yield side, (queries[sizes > 0], ids[sizes > 0])


def _has_lists(table: pa.Table, column: str) -> bool:
    return column in table.column_names and pa.types.is_nested(table[column].type)


def _table(source: Any) -> pa.Table:
    import pyarrow.json
    import pyarrow.parquet

    try:
        if isinstance(source, str) or hasattr(source, "__fspath__"):
            read = (
                pyarrow.parquet.read_table
                if str(source).endswith(".parquet")
                else pyarrow.json.read_json
            )
            source = read(pa.BufferReader(Location.of(source).read()))
        table = pa.Table.from_pylist(source) if isinstance(source, list) else pa.table(source)
    except (OSError, ValueError, TypeError, pa.ArrowException) as error:
        raise UserError(
            f"cannot read the candidates ({error}); give Parquet or JSON Lines"
        ) from None
    lists = any(_has_lists(table, x) for x in SIDES)
    if not lists or not len(table) or not {*TRIPLE} <= {*table.column_names}:
        raise UserError(
            f"the candidates need head, relation and tail, and lists as {' or '.join(SIDES)}"
        )
    return table
