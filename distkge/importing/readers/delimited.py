"""TSV, CSV, space-separated text, and Cytoscape's SIF."""

import itertools
from collections.abc import Iterator

import numpy as np
import pyarrow.compute as pc

from distkge.data.keys import expand
from distkge.importing.options import ImportOptions
from distkge.importing.readers.columns import known_roles
from distkge.importing.readers.fields import Dialect, Fields, split
from distkge.importing.readers.files import File, TextBlock
from distkge.importing.readers.layout import REMARK, TextLayout, dialect_of, layout_of
from distkge.importing.readers.rows import SAMPLE_ROWS, TRIPLE, TextRows, mask
from distkge.importing.tally import Tally


def read_delimited(file: File, options: ImportOptions, tally: Tally) -> Iterator[TextRows]:
    lines, blocks = _peek(file, options.encoding, tally)
    dialect, layout = dialect_of(lines, options), None
    for fields in split(file.name, blocks, dialect):
        rows = _not_blank(fields, tally)
        if fields.unquoted:
            tally.note("Quotes around fields are removed; --quotes no keeps them in the names.")
        marked, remarks = _remarks(fields, rows)
        if layout is None and len(first := _sample(fields, rows, remarks, dialect)):
            layout = layout_of(file.name, [*map(fields.row, first)], dialect, options, tally)
            kept = rows > first[layout.start - 1] if layout.start else rows >= 0
            tally.skip("header or title", (~kept).sum())
            rows, marked, remarks = rows[kept], marked[kept], remarks[kept]
        if fields.remarks:  # a name may start with #, so a row that fits is a triple
            is_free = layout and "relation" in layout.roles and dialect.delimiter != " "
            misfits = marked & (fields.widths[rows] != layout.width if layout else True)
            comments = misfits | (remarks & (not is_free))
            tally.skip("comments", comments.sum())
            rows = rows[~comments]
        if layout is not None:
            yield _table_rows(fields, _not_header(fields, rows, layout, tally), layout, dialect)


def _remarks(fields: Fields, rows: np.ndarray) -> list[np.ndarray]:
    """The rows that start with # or %, and those of them that go on as a comment would."""
    if not fields.remarks:
        return [np.zeros(len(rows), bool)] * 2
    first = fields.column(0, rows)
    return [mask(pc.match_substring_regex(first, x)) for x in ("^[#%]", "^" + REMARK.pattern)]


def _sample(fields: Fields, rows: np.ndarray, remarks: np.ndarray, dialect: Dialect) -> np.ndarray:
    """The first that are no comments. One that names the columns is a header."""
    kept = ~remarks
    for at in np.flatnonzero(remarks)[:SAMPLE_ROWS]:
        kept[at] = len((row := fields.row(rows[at]))[0]) > 1 and len(known_roles(row)) > 1
    if not kept.any() and dialect.delimiter != " ":
        kept = fields.filled()[rows] >= len(TRIPLE)
    return rows[kept][:SAMPLE_ROWS]


def read_sif(file: File, options: ImportOptions, tally: Tally) -> Iterator[TextRows]:
    """A line is a node, a relation and any number of targets. With tabs, names may have spaces."""
    lines, blocks = _peek(file, options.encoding, tally)
    delimiter = "\t" if any("\t" in line.strip() for line in lines) else " "
    for number, fields in enumerate(split(file.name, blocks, Dialect(delimiter, quotes="no"))):
        rows = _not_blank(fields, tally)
        may_name = len(rows) and not number and options.header != "no"
        if may_name and (options.header == "yes" or len(known_roles(fields.row(rows[0]))) == 3):
            tally.skip("header or title")
            rows = rows[1:]
        alone = fields.filled(1)[rows] == 0
        tally.skip("nodes with no edge", alone.sum())
        # A row for each target, or one with an empty tail for a line that has none.
        targets = np.maximum(fields.filled(2)[rows[~alone]], 1)
        owners, offsets = expand(targets)
        rows = rows[~alone][owners]
        places = zip(TRIPLE, (0, 1, 2 + offsets), strict=True)
        yield TextRows({role: fields.column(at, rows) for role, at in places}, fields.lines[rows])


def _peek(file: File, encoding: str, tally: Tally) -> tuple[list[str], Iterator[TextBlock]]:
    """The first lines that are not blank, and the blocks from theirs on."""
    blocks = file.blocks(encoding)
    for block in blocks:
        if lines := [line for line in block.lines() if line.strip(" \t")]:
            return lines[:SAMPLE_ROWS], itertools.chain([block], blocks)
        tally.skip("blank", block.data.count(b"\n"))
    return [], blocks


def _not_blank(fields: Fields, tally: Tally) -> np.ndarray:
    rows = np.flatnonzero(fields.filled())
    tally.skip("blank", len(fields.lines) - len(rows))
    return rows


def _not_header(fields: Fields, rows: np.ndarray, layout: TextLayout, tally: Tally) -> np.ndarray:
    """Files that were joined with `cat` repeat their header."""
    if layout.header is None:
        return rows
    same = rows
    for at in layout.roles.values():
        values = pc.utf8_ltrim(fields.column(at, same), "\ufeff")
        same = same[mask(pc.equal(values, layout.header[at]).fill_null(False))]
    tally.skip("header or title", len(same))
    return rows[~np.isin(rows, same)]


def _table_rows(fields: Fields, rows: np.ndarray, layout: TextLayout, dialect: Dialect) -> TextRows:
    widths = fields.widths[rows]
    ragged = (widths < layout.width) | (fields.filled(layout.width)[rows] > 0)

    def cause(row: int) -> str:
        mark = "tabs" if dialect.delimiter == "\t" else repr(dialect.delimiter)
        hint = " (see --delimiter and --quotes)" if widths[row] == 1 or mark == "' '" else ""
        if any(map(REMARK.match, fields.row(rows[row])[layout.width :])):
            hint = " (a comment needs a line of its own)"
        return f"expected {layout.width} fields separated by {mark}, found {widths[row]}{hint}"

    columns = {role: fields.column(at, rows) for role, at in layout.roles.items()}
    return TextRows(columns, fields.lines[rows], faults=[(ragged, cause)])
