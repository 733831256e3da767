"""Reads triples to score or rank: in any input format, in their order, with repeats kept."""

import re
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distkge.data.dataset import QUALIFIER, SPLITS, TEXT, Dataset
from distkge.importing.options import ImportOptions
from distkge.importing.readers import read
from distkge.importing.readers.rows import TRIPLE, TYPE_MARK
from distkge.importing.readers.tables import InMemory
from distkge.importing.sources import find_parts
from distkge.importing.tally import Tally
from distkge.inference.names import Names
from distkge.support.errors import UserError


def read_triples(
    source: Any, options: ImportOptions, dataset: Dataset, truth: bool | None = None
) -> list[pa.Array]:
    """The names of the heads, the relations and the tails. Pairs are read as the graph's were.

    Where rows are marked true or false, `truth` takes only those of one kind.
    """
    tally, relations = Tally(is_graph=False), dataset.relation_rows["name"]
    options = replace(options, relation=relations[0].as_py() if len(relations) == 1 else None)
    if not options.type_columns:
        given = dataset.manifest.get("options", {}).get("entity_types")
        options = replace(options, entity_types=given if dataset.manifest["qualified"] else "same")
    with find_parts(source, options) as splits:
        parts = [part for split in SPLITS for part in splits.get(split, [])]
        batches = [batch for part in parts for batch in read(part, options, tally)]
    is_typed = any("head_type" in batch.schema.names for batch in batches)
    for at, batch in enumerate(batches):
        if truth is not None and "false" in batch.schema.names:
            batch = batch.filter(pc.not_equal(batch["false"], truth))
        batches[at] = batch.select(TRIPLE)
    if not batches:
        if isinstance(parts[0], InMemory):
            return [pa.array([], TEXT)] * len(TRIPLE)
        raise UserError(f"{parts[0].name} has no triples")
    names = [column.combine_chunks() for column in pa.Table.from_batches(batches).columns]
    whole = "|".join([r"\?$", *(re.escape(x + QUALIFIER) for x in dataset.manifest["types"])])
    for side in (0, 2) if is_typed else ():
        # A ? needs no type, nor does a name that has one.
        names[side] = pc.replace_substring_regex(names[side], rf"^[^\x00]*\x00({whole})", r"\1")
        names[side] = pc.replace_substring(names[side], TYPE_MARK, QUALIFIER, max_replacements=1)
    return names


def triple_ids(columns: list[pa.Array], names: Names, required: bool) -> np.ndarray:
    """int32 [n, 3], with -1 for an unknown name unless they are required."""
    heads, tails = names.entity_ids(pa.concat_arrays(columns[::2]), required).reshape(2, -1)
    return np.stack([heads, names.relation_ids(columns[1], required), tails], 1).astype(np.int32)
