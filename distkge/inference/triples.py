"""Reads triples to score or rank: in any input format, in their order, with repeats kept."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distkge.importing.options import ImportOptions
from distkge.importing.readers import read
from distkge.importing.readers.rows import TEXT, TRIPLE, TYPE_MARK
from distkge.importing.readers.tables import InMemory
from distkge.importing.sources import find_parts
from distkge.importing.tally import Tally
from distkge.inference.names import QUALIFIER, Names
from distkge.support.errors import UserError


def read_triples(source: Any, options: ImportOptions) -> list[pa.Array]:
    """The names of the heads, the relations and the tails."""
    tally = Tally(is_graph=False)
    with find_parts(source, options) as splits:
        parts = [part for parts in splits.values() for part in parts]
        batches = [batch.select(TRIPLE) for part in parts for batch in read(part, options, tally)]
    if not batches:
        if isinstance(parts[0], InMemory):
            return [pa.array([], TEXT)] * len(TRIPLE)
        raise UserError(f"{parts[0].name} has no triples")
    names = [column.combine_chunks() for column in pa.Table.from_batches(batches).columns]
    for side in (0, 2) if options.type_columns else ():
        names[side] = pc.replace_substring(names[side], TYPE_MARK, QUALIFIER, max_replacements=1)
    return names


def triple_ids(columns: list[pa.Array], names: Names, required: bool) -> np.ndarray:
    """int32 [n, 3], with -1 for an unknown name unless they are required."""
    heads, tails = names.entity_ids(pa.concat_arrays(columns[::2]), required).reshape(2, -1)
    return np.stack([heads, names.relation_ids(columns[1], required), tails], 1).astype(np.int32)
