"""Rows of answers: as a list, as an Arrow table, as text, and as a file."""

import csv
import io
from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from distkge.outputs.escaping import as_cell
from distkge.support.errors import UserError
from distkge.support.storage import Location, PathLike

SUFFIXES = (".csv", ".parquet")


class Listing(list[dict[str, Any]]):
    """A list of dicts. In its table, each of a query's `answers` has a row, after the query."""

    def to_arrow(self) -> pa.Table:
        rows = [
            {key: value for key, value in row.items() if key != "answers"} | answer
            for row in self
            for answer in row.get("answers", [{}])
        ]
        names = dict.fromkeys(key for row in rows for key in row)
        return pa.table({name: [row.get(name) for row in rows] for name in names})

    def write(self, out: PathLike) -> None:
        write_table(self.to_arrow(), out)


def check_suffix(out: PathLike) -> None:
    if not str(out).lower().endswith(SUFFIXES):
        raise UserError(f"{out} must end in {' or '.join(SUFFIXES)}")


def write_table(table: pa.Table, out: PathLike) -> None:
    """It takes the place of any earlier file once it is whole."""
    check_suffix(out)
    with Location.of(out).create() as file:
        if str(out).lower().endswith(".parquet"):
            pq.write_table(table, file)
        else:
            file.writelines(line.encode() for line in lines(table, ","))


def lines(table: pa.Table, delimiter: str) -> Iterator[str]:
    """A header, and then a batch of rows at a time. No name is a formula to a spreadsheet."""

    def joined(rows: Iterable[Iterable[Any]]) -> str:
        cells = (map(_cell, row) for row in rows)
        if delimiter == "\t":
            return "".join("\t".join(row) + "\n" for row in cells)
        csv.writer(text := io.StringIO(), lineterminator="\n").writerows(cells)
        return text.getvalue()

    yield joined([table.column_names])
    for batch in table.to_batches(1 << 14):
        yield joined(zip(*(column.to_pylist() for column in batch.columns), strict=True))


def aligned(table: pa.Table) -> str:
    """For a terminal."""
    columns = []
    for name, column in zip(table.column_names, table.columns, strict=True):
        cells = [
            name,
            *(f"{x:.4f}" if isinstance(x, float) else _cell(x) for x in column.to_pylist()),
        ]
        is_number = pa.types.is_floating(column.type) or pa.types.is_integer(column.type)
        pad, width = str.rjust if is_number else str.ljust, max(map(len, cells))
        columns.append([pad(cell, width) for cell in cells])
    return "\n".join("  ".join(row).rstrip() for row in zip(*columns, strict=True))


def _cell(value: Any) -> str:
    if isinstance(value, list):
        value = " ".join(value)
    if isinstance(value, float):
        return f"{value:.9g}"
    return as_cell(value) if isinstance(value, str) else "" if value is None else str(value)
