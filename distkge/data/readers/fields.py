"""Cuts lines of text into fields."""

import csv
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distkge.data.readers.files import MAX_LINE_CHARACTERS, Block
from distkge.data.readers.rows import TEXT
from distkge.errors import UserError

BLANKS = " \t"


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    quoted: bool


@dataclass(frozen=True)
class Fields:
    """Rows of any number of fields, without the blanks around them."""

    values: pa.Array
    bounds: np.ndarray  # row i is values[bounds[i]:bounds[i + 1]]
    lines: np.ndarray  # where each row starts

    @cached_property
    def widths(self) -> np.ndarray:
        return np.diff(self.bounds)

    @cached_property
    def _filled_before(self) -> np.ndarray:
        return np.concatenate([[0], np.cumsum(pc.binary_length(self.values).to_numpy() > 0)])

    def filled(self, start: int = 0) -> np.ndarray:
        """How many fields of each row are not empty, from a column on."""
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
        values = self.values.filter(np.diff(self._filled_before) > 0)
        return Fields(values, self._filled_before[self.bounds], self.lines)


def split(file: str, blocks: Iterator[Block], dialect: Dialect) -> Iterator[Fields]:
    for block in blocks:
        if dialect.quoted and b'"' in block.data:
            fields = _split_quoted(file, block, blocks, dialect.delimiter)
        else:
            fields = _split_plain(block, dialect.delimiter)
        yield fields.without_empty() if dialect.delimiter == " " else fields


def _split_plain(block: Block, delimiter: str) -> Fields:
    data = np.frombuffer(block.data, np.uint8)
    ends = np.flatnonzero((data == ord(delimiter)) | (data == ord("\n")))
    offsets = pa.py_buffer(np.concatenate([[0], ends + 1]))
    with_ends = pa.Array.from_buffers(TEXT, len(ends), [None, offsets, pa.py_buffer(block.data)])
    bounds = np.concatenate([[0], np.flatnonzero(data[ends] == ord("\n")) + 1])
    values = pc.ascii_trim(with_ends, BLANKS + delimiter + "\n")
    return Fields(values, bounds, block.first + np.arange(len(bounds) - 1))


def _split_quoted(file: str, block: Block, later: Iterator[Block], delimiter: str) -> Fields:
    """By the csv module, which unlike Arrow refuses a stray quote. A field may span blocks."""
    taken = 0

    def lines_of(block: Block) -> list[str]:
        nonlocal taken
        lines = [line.rstrip(" ") + "\n" for line in block.lines()]
        taken += len(lines)
        return lines

    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))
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
