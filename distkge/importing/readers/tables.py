"""Parquet, Arrow and NumPy files, and the tables, arrays and lists that Python callers pass."""

import io
import itertools
import numbers
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from distkge.data.dataset import TEXT
from distkge.data.hashing import string_buffers
from distkge.importing.doubts import Columns
from distkge.importing.options import ImportOptions
from distkge.importing.readers import columns
from distkge.importing.readers.files import File
from distkge.importing.readers.rows import BATCH_ROWS, SAMPLE_ROWS, TextRows
from distkge.importing.tally import Tally
from distkge.support.errors import UserError


@dataclass(frozen=True, eq=False)
class InMemory:
    table: pa.Table
    name: str = "the input"

    @classmethod
    def of(cls, source: Any) -> "InMemory":
        if hasattr(source, "detach"):  # a tensor
            source = source.numpy(force=True)
        if isinstance(source, np.ndarray) and source.ndim == 2 and source.dtype.kind in "iuf":
            is_by_column = len(source) <= 3 and source.shape[1] > 8  # as PyG's edge_index
            return cls(_numbered(list(source if is_by_column else source.T)))
        try:
            if hasattr(source, "__arrow_c_stream__") or hasattr(source, "iloc"):
                return cls(pa.table(source))
        except (pa.ArrowException, TypeError, ValueError) as error:
            cause = "; ".join(map(str, error.args))
            raise UserError(f"cannot read the frame ({cause}); make its names strings") from error
        if not isinstance(source, Iterable) or isinstance(source, Mapping | bytes):
            raise UserError(f"cannot import a {type(source).__name__}; give a path, table or list")
        return cls(_table_of(list(source)))

    def content(self) -> Iterator[bytes]:
        """The values as text, which is the same however the table is laid out in memory."""
        yield repr(self.table.column_names).encode()
        for column in self.table.columns:
            for start in range(0, len(column), BATCH_ROWS):
                with suppress(pa.ArrowException):  # such a column cannot be imported either
                    text = pa.concat_arrays([*map(_as_text, column[start:][:BATCH_ROWS].chunks)])
                    yield from map(np.ndarray.tobytes, string_buffers(text.fill_null("")))


def _as_text(column: pa.Array) -> pa.Array:
    if pa.types.is_dictionary(column.type) and pa.types.is_string_view(column.type.value_type):
        return column.dictionary.cast(TEXT).take(column.indices)  # Arrow has no cast for Polars's
    return column.cast(TEXT)


def _table_of(rows: list) -> pa.Table:
    width = len(rows[0]) if rows and isinstance(rows[0], tuple | list | np.ndarray) else 3
    for number, row in enumerate(rows, 1):
        if not isinstance(row, tuple | list | np.ndarray) or len(row) != width:
            raise UserError(f"the input, row {number}: expected {width} values, not {row!r:.60}")

    def column(values: list) -> pa.Array:
        """Floats stay floats, which can be weights and cannot be names."""
        values = [v if isinstance(v, str | numbers.Real) and v == v else None for v in values]
        kinds = set(map(type, values))
        if any(issubclass(kind, float | np.floating) for kind in kinds):
            if not any(issubclass(kind, str) for kind in kinds):
                return pa.array([v if v is None else float(v) for v in values], pa.float64())
            found = next(v for v in values if isinstance(v, float | np.floating))
            raise UserError(f"the input has the float {found} among names; make it a string")
        return pa.array([v if v is None else str(v) for v in values], TEXT)

    try:
        return _numbered([column([row[at] for row in rows]) for at in range(width)])
    except UnicodeError as error:
        raise UserError(f"the input has a name that is not valid Unicode: {error}") from error


def _numbered(arrays: list) -> pa.Table:
    return pa.table(arrays, names=[f"column {at + 1}" for at in range(len(arrays))])


def read_in_memory(part: InMemory, options: ImportOptions, tally: Tally) -> Iterator[TextRows]:
    return _rows(part.name, iter(part.table.to_batches(BATCH_ROWS)), options, tally)


def read_npy(file: File, options: ImportOptions, tally: Tally) -> Iterator[TextRows]:
    try:
        with file.open() as source:
            array = np.load(io.BytesIO(source.read()), allow_pickle=False)
    except (ValueError, EOFError) as error:
        raise UserError(f"cannot read {file.name} ({error}); save integers or strings") from None
    return read_in_memory(InMemory(InMemory.of(array).table, file.name), options, tally)


def read_arrow(file: File, options: ImportOptions, tally: Tally) -> Iterator[TextRows]:
    if file.place.fs.size(file.place.path):  # or else it is an empty part
        yield from _rows(file.name, batches_of(file, options), options, tally, dict(file.keys))


def batches_of(file: File, options: ImportOptions) -> Iterator[pa.RecordBatch]:
    """Of a Parquet or Arrow file, with a column for each KEY=VALUE/ folder that it lies in."""
    kind = file.format(options)
    with file.place.open() as source:
        if kind == "arrow" and source.read(5) != b"ARROW":  # a stream, as Hugging Face saves
            source.seek(0)
            yield from pa.ipc.open_stream(source)
        elif kind == "parquet" and not file.keys:  # this reader keeps less in memory
            settings = {"buffer_size": 1 << 20, "page_checksum_verification": True}
            parquet = pq.ParquetFile(source, pre_buffer=False, **settings)
            yield from parquet.iter_batches(BATCH_ROWS, use_threads=False)
        else:
            import pyarrow.dataset as ds

            keys = ds.HivePartitioning(pa.schema((key, pa.string()) for key, _ in file.keys))
            table = ds.dataset(file.place.path, None, kind, file.place.fs, keys)
            yield from table.to_batches(batch_size=BATCH_ROWS, batch_readahead=1)


def _rows(
    file: str, batches: Iterator, options: ImportOptions, tally: Tally, folders: Collection = ()
) -> Iterator[TextRows]:
    """`folders` names the columns that come from the file's path."""
    if not (first := next(filter(len, batches), None)):
        return
    roles, done = columns.assign(_sample(file, first[:SAMPLE_ROWS], folders), options, tally), 0
    for role, at in roles.items():
        kind = first.schema[at].type
        kind = kind.value_type if pa.types.is_dictionary(kind) else kind
        # A float has lost how it was written, and the last digits of a long id.
        is_name = role not in ("weight", "truth", "relation" if options.columns else "")
        if pa.types.is_nested(kind) or (pa.types.is_floating(kind) and is_name):
            raise UserError(
                f"{file}: column {first.schema[at].name!r} holds {kind}, which cannot be the "
                f"{role}; make it strings or integers, or choose another with --columns"
            )
    for batch in itertools.chain([first], batches):
        text = {role: _as_text(batch.column(at)) for role, at in roles.items()}
        for column in text.values():
            column.validate(full=True)  # Parquet readers take UTF-8 on trust
        yield TextRows(text, done + 1 + np.arange(len(batch)), "row")
        done += len(batch)


def _sample(file: str, batch: pa.RecordBatch, folders: Collection) -> Columns:
    def as_shown(column: pa.Array) -> list[str]:
        with suppress(pa.ArrowException, UnicodeError):
            return _as_text(column).fill_null("").to_pylist()
        return [""] * len(column)

    names, rows = batch.schema.names, list(zip(*map(as_shown, batch.columns), strict=True))
    filled = [at for at, name in enumerate(names) if not name.startswith("__index_level_")]
    own = [at for at in filled if names[at] not in folders]
    return Columns(file, names, rows, True, own if len(own) > 2 else filled)
