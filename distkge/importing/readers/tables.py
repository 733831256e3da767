"""Parquet files, and the tables, frames and lists that Python callers pass."""

import numbers
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from distkge.data.writer import string_buffers
from distkge.importing.options import ImportOptions
from distkge.importing.readers import columns
from distkge.importing.readers.files import File
from distkge.importing.readers.rows import BATCH_ROWS, TEXT, TextRows
from distkge.importing.tally import Tally
from distkge.support.errors import UserError

ORDER_SAMPLE = 1000


@dataclass(frozen=True, eq=False)
class InMemory:
    table: pa.Table
    name: str = "the input"

    @classmethod
    def of(cls, source: Any) -> "InMemory":
        try:
            if hasattr(source, "__arrow_c_stream__") or hasattr(source, "iloc"):
                return cls(pa.table(source))
        except (pa.ArrowException, TypeError, ValueError) as error:
            cause = "; ".join(map(str, error.args))
            raise UserError(f"cannot read the frame ({cause}); make its names strings") from error
        if not isinstance(source, Iterable) or isinstance(source, Mapping | bytes):
            raise UserError(
                f"cannot import a {type(source).__name__}; give a path, a table or a list"
            )
        return cls(_table_of(list(source)))

    def content(self) -> Iterator[bytes]:
        """The values as text, which is the same however the table is laid out in memory."""
        yield repr(self.table.column_names).encode()
        for column in self.table.columns:
            for start in range(0, len(column), BATCH_ROWS):
                try:
                    text = pa.concat_arrays(
                        [*map(_as_text, column.slice(start, BATCH_ROWS).chunks)]
                    )
                except pa.ArrowException:
                    break  # such a column cannot be imported either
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
        arrays = [column([row[at] for row in rows]) for at in range(width)]
    except UnicodeError as error:
        raise UserError(f"the input has a name that is not valid Unicode: {error}") from error
    return pa.table(arrays, names=[f"column {at + 1}" for at in range(width)])


def read_in_memory(part: InMemory, options: ImportOptions, tally: Tally) -> Iterator[TextRows]:
    roles, assumed = _roles(part.name, part.table.schema, options)
    return _rows(
        part.name, part.table.to_batches(BATCH_ROWS), roles, assumed and tally.is_graph, roles
    )


def read_parquet(file: File, options: ImportOptions, tally: Tally) -> Iterator[TextRows]:
    if not file.place.fs.size(file.place.path):
        return  # an empty part
    with file.place.open() as source:
        parquet = pq.ParquetFile(
            source, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
        )
        if parquet.metadata.num_rows:
            names = parquet.schema_arrow.names
            roles, assumed = _roles(file.name, parquet.schema_arrow, options)
            keys = {role: names[at] for role, at in roles.items()}
            if any(names.count(key) > 1 for key in keys.values()):
                raise UserError(f"{file.name} has two columns of one name; rename one")
            batches = parquet.iter_batches(
                BATCH_ROWS, columns=[*{*keys.values()}], use_threads=False
            )
            yield from _rows(file.name, batches, roles, assumed and tally.is_graph, keys)


def _roles(file: str, schema: pa.Schema, options: ImportOptions) -> tuple[dict[str, int], bool]:
    filled = [at for at, name in enumerate(schema.names) if not name.startswith("__index_level_")]
    roles, assumed = columns.assign(file, schema.names, options, filled=filled)
    for role, at in roles.items():
        kind = schema[at].type
        kind = kind.value_type if pa.types.is_dictionary(kind) else kind
        # A float has lost how it was written, and the last digits of a long id.
        if pa.types.is_nested(kind) or (pa.types.is_floating(kind) and role != "weight"):
            raise UserError(
                f"{file}: column {schema.names[at]!r} holds {kind}, which cannot be the {role}; "
                "make it strings or integers, or choose another with --columns"
            )
    return roles, assumed


def _rows(
    file: str,
    batches: Iterable[pa.RecordBatch],
    roles: dict[str, int],
    assumed: bool,
    keys: Mapping[str, int | str],
) -> Iterator[TextRows]:
    done = 0
    for batch in batches:
        text = {role: _as_text(batch.column(key)) for role, key in keys.items()}
        for column in text.values():
            column.validate(full=True)  # Parquet readers take UTF-8 on trust
        if assumed and not done:
            samples = (text[role][:ORDER_SAMPLE].to_pylist() for role in ("relation", "tail"))
            columns.check_order(file, roles, *samples)
        yield TextRows(text, done + 1 + np.arange(len(batch)), "row")
        done += len(batch)
