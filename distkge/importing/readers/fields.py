"""Cuts lines of text into fields."""

import csv
import itertools
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distkge.data.dataset import TEXT
from distkge.importing.readers.files import MAX_LINE_CHARACTERS, TextBlock
from distkge.importing.readers.rows import mask
from distkge.support.errors import UserError

BLANKS = " \t"
NUMBER = re.compile(r"[-+]?[\d.]+")


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    quotes: str  # "yes" as in CSV, "no", or "auto": on the lines that a CSV writer clearly quoted


@dataclass(frozen=True)
class Fields:
    """Rows of any number of fields, without the blanks around them."""

    values: pa.Array
    bounds: np.ndarray  # row i is values[bounds[i]:bounds[i + 1]]
    lines: np.ndarray  # where each row starts
    unquoted: bool = False  # whether quotes were taken off by a guess
    remarks: bool = False  # whether a line starts as a comment does

    @cached_property
    def widths(self) -> np.ndarray:
        return np.diff(self.bounds)

    @cached_property
    def _is_filled(self) -> np.ndarray:
        return pc.binary_length(self.values).to_numpy() > 0

    @cached_property
    def _filled_before(self) -> np.ndarray:
        return np.concatenate([[0], np.cumsum(self._is_filled)])

    def filled(self, start: int = 0) -> np.ndarray:
        """How many fields of each row are not empty, from a column on."""
        if self._is_filled.all():
            return np.maximum(self.widths - start, 0)
        first = np.minimum(self.bounds[:-1] + start, self.bounds[1:])
        return self._filled_before[self.bounds[1:]] - self._filled_before[first]

    def column(self, index: int | np.ndarray, rows: np.ndarray) -> pa.Array:
        """A column of some rows, with null where a row is too short."""
        short = self.widths[rows] <= index
        at = pa.array(self.bounds[rows] + index, mask=short if short.any() else None)
        return self.values.take(at)

    def row(self, index: int) -> list[str]:
        return self.values[self.bounds[index] : self.bounds[index + 1]].to_pylist()

    def without_empty(self) -> "Fields":
        values = self.values.filter(self._is_filled)
        return Fields(values, self._filled_before[self.bounds], self.lines)


def split(file: str, blocks: Iterator[TextBlock], dialect: Dialect) -> Iterator[Fields]:
    csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_LINE_CHARACTERS))
    if len(mark := dialect.delimiter.encode()) > 1:
        blocks = (TextBlock(x.data.replace(mark, b"\x1f"), x.first) for x in blocks)
        dialect = replace(dialect, delimiter="\x1f")
    for block in blocks:
        if dialect.quotes == "no" or b'"' not in block.data:
            fields = _split_lines(block, dialect.delimiter)
        else:
            quoted = _quoted_lines(block, dialect)
            if dialect.quotes == "yes" and not quoted.all() and b'\\"' in block.data:
                block, quoted = _unescaped(block, quoted, dialect)
            if dialect.quotes == "auto" or quoted.all():
                fields = _split_lines(block, dialect.delimiter, quoted)
                fields = replace(fields, unquoted=dialect.quotes == "auto" and bool(quoted.any()))
            else:
                fields = _split_irregular(file, block, blocks, dialect.delimiter)
        kept = fields.without_empty() if dialect.delimiter == " " else fields
        remarks = any(x in block.data and b"\n" + x in b"\n" + block.data for x in (b"#", b"%"))
        yield replace(kept, unquoted=fields.unquoted, remarks=remarks)


def _unescaped(block: TextBlock, regular: np.ndarray, dialect: Dialect) -> tuple[TextBlock, Any]:
    """Spark puts a backslash before a quote. A block that makes sense only so is put as in CSV."""
    with suppress(csv.Error):
        list(csv.reader(block.lines(), delimiter=dialect.delimiter, strict=True))
        return block, regular
    doubled = re.sub(rb'\\(["\\])', lambda x: x[1].replace(b'"', b'""'), block.data)
    lines = zip(block.data.split(b"\n"), doubled.split(b"\n"), regular, strict=False)
    mended = TextBlock(b"".join((x if kept else y) + b"\n" for x, y, kept in lines), block.first)
    return (mended, found) if (found := _quoted_lines(mended, dialect)).all() else (block, regular)


def _quoted_lines(block: TextBlock, dialect: Dialect) -> np.ndarray:
    """Whether each line is a whole row of CSV, whose quotes enclose fields.

    With "auto", quotes are text unless they enclose all but the numbers, or a field that needs
    them. Each line is judged alone, so that it reads the same in whichever file it is.
    """
    mark, auto = rf"\x{ord(dialect.delimiter):02x}", dialect.quotes == "auto"
    inner = r'(?:[^"\t]|"")*' if auto else '(?:[^"]|"")*'
    field = f'(?:"{inner}"|[^"{mark}]*)'
    row = f"(?:{field}{mark})*{field}"
    if auto:
        special = "[, ]" if dialect.delimiter == " " else ","
        needed = f'(?:{field}{mark})*"{inner}(?:""|{special}){inner}"(?:{mark}{field})*'
        number = NUMBER.pattern.replace(r"\d", r"\p{Nd}")  # the same digits, for Arrow
        other = f'(?:"{inner}"|{number})?'
        text = f'(?:{other}{mark})*"{inner}"{mark}(?:{other}{mark})*"{inner}"(?:{mark}{other})*'
        row = f"{needed}|{text}"
    lines = _pieces(block, np.flatnonzero(np.frombuffer(block.data, np.uint8) == ord("\n")))
    return mask(pc.match_substring_regex(lines, rf"^(?:{row})\n$"))


def _split_lines(block: TextBlock, delimiter: str, quoted: np.ndarray | None = None) -> Fields:
    """A row for each line. Quotes are text, except on the lines that are marked."""
    data = np.frombuffer(block.data, np.uint8)
    ends = np.flatnonzero((data == ord(delimiter)) | (data == ord("\n")))
    if quoted is not None:
        lengths = np.diff(ends[data[ends] == ord("\n")], prepend=-1)
        quotes = (data == ord('"')) & quoted.repeat(lengths)
        ends = ends[~np.logical_xor.accumulate(quotes)[ends]]
    bounds = np.concatenate([[0], np.flatnonzero(data[ends] == ord("\n")) + 1])
    values = pc.ascii_trim(_pieces(block, ends), BLANKS + delimiter + "\n")
    if quoted is not None:
        inner = pc.replace_substring(pc.utf8_slice_codeunits(values, 1, -1), '""', '"')
        enclosed = quotes[np.append(0, ends[:-1] + 1)]
        values = pc.if_else(enclosed, pc.ascii_trim(inner, BLANKS), values)
    return Fields(values, bounds, block.first + np.arange(len(bounds) - 1))


def _pieces(block: TextBlock, ends: np.ndarray) -> pa.Array:
    """The text up to and with each of these bytes."""
    offsets = pa.py_buffer(np.append(0, ends + 1))
    return pa.Array.from_buffers(TEXT, len(ends), [None, offsets, pa.py_buffer(block.data)])


def _split_irregular(file: str, block: TextBlock, later: Iterator, delimiter: str) -> Fields:
    """The csv module refuses a stray quote, and allows fields that span lines and blocks."""
    taken = 0

    def lines_of(block: TextBlock) -> list[str]:
        nonlocal taken
        lines = [line.rstrip(" ") + "\n" for line in block.lines()]
        taken += len(lines)
        return lines

    source = itertools.chain(lines_of(block), itertools.chain.from_iterable(map(lines_of, later)))
    reader = csv.reader(source, delimiter=delimiter, skipinitialspace=True, strict=True)
    values: list[str] = []
    bounds, starts = [0], [0]
    try:
        for row in reader:
            values += row
            bounds.append(len(values))
            starts.append(reader.line_num)
            if reader.line_num == taken:
                break
    except csv.Error as error:
        raise UserError(
            f"{file}, line {block.first + starts[-1]}: a quoted field does not end well ({error}); "
            "correct it, or give --quotes no if quotes are part of the names"
        ) from None
    trimmed = pc.ascii_trim(pa.array(values, TEXT), BLANKS)
    return Fields(trimmed, np.array(bounds), block.first + np.array(starts[:-1]))
