"""Readers of each input format. They yield `TextRows`, which `rows.checked` turns into triples."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import pyarrow as pa

from distkge.importing.options import ImportOptions
from distkge.importing.readers.delimited import read_delimited, read_sif
from distkge.importing.readers.files import File, reporting
from distkge.importing.readers.jsonl import read_jsonl
from distkge.importing.readers.openke import read_openke
from distkge.importing.readers.rdf import read_rdf
from distkge.importing.readers.rows import Part, TextRows, checked
from distkge.importing.readers.tables import InMemory, read_arrow, read_in_memory, read_npy
from distkge.importing.tally import Tally
from distkge.support.errors import UserError

READERS: dict[str, Callable[..., Iterator[TextRows]]] = {
    "text": read_delimited,
    "sif": read_sif,
    "jsonl": read_jsonl,
    "npy": read_npy,
    **dict.fromkeys(["parquet", "arrow"], read_arrow),
    **dict.fromkeys(["ntriples", "nquads", "turtle"], read_rdf),
}


def read(part: Part, options: ImportOptions, tally: Tally) -> Iterator[pa.RecordBatch]:
    """The triples of one part, in batches: head, relation, tail, [types], [weight], [false]."""
    with reporting(part.name):
        reader = _reader_of(part, options)
        chosen = options.columns or options.type_columns or options.weight_column
        if chosen and reader in (read_sif, read_rdf, read_openke):
            raise UserError(f"{part.name} has no columns to choose; leave out the column options")
        if isinstance(part, File) and part.relation and reader in (read_delimited, read_jsonl):
            options = replace(options, relation=part.relation)
        for rows in reader(part, options, tally):
            if len(batch := checked(rows, part.name, options, tally)):
                yield batch


def _reader_of(part: Part, options: ImportOptions) -> Callable[..., Iterator[TextRows]]:
    if isinstance(part, File):
        return READERS[part.format(options)]
    return read_in_memory if isinstance(part, InMemory) else read_openke
