"""A table of entities, beside the edges: their readable labels, and their types if it has them."""

import re
import threading
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distkge.data.dataset import QUALIFIER, TEXT, qualified
from distkge.data.hashing import NameIndex
from distkge.importing.options import ImportOptions
from distkge.importing.readers import columns
from distkge.importing.readers.fields import split
from distkge.importing.readers.files import File, reporting
from distkge.importing.readers.jsonl import DECODER
from distkge.importing.readers.layout import dialect_of
from distkge.importing.readers.tables import batches_of
from distkge.support.errors import UserError

NODE_FILE = re.compile(r"(.*[-_. /])?(nodes?|vertices|vertex)([./].*)?")
KEY = re.compile(r"(node|entity|vertex)?id|identifier|curie|uri|iri|.*:id(\(.*\))?")
WORDS = {
    "name": "node entity name",
    "label": "label name title",
    "type": "type category kind nodetype",
}
UNLISTED = "other"  # the type of an entity that the table lacks


def is_node_table(name: str, file: File, options: ImportOptions) -> bool:
    """By its name, or by a first column of ids; unless it has a head and a tail."""
    is_named = bool(NODE_FILE.fullmatch(name.lower()))
    try:
        if not is_named and file.format(options) != "text":
            return False
        first = next(_tables(file, options))
    except (UserError, StopIteration):  # reading it as edges will say what is wrong
        return False
    header = first.column_names
    # With no header, an entity that comes first in many rows is the head of edges.
    repeats = len(_roles(header)) < 2 and len(first[0].unique()) < 0.9 * len(first)
    has_ends = repeats or columns.known_roles(header).keys() >= {"head", "tail"}
    has_key = _is_key(header[0]) and len(header) > 1 and bool(_roles(header).keys() - {"name"})
    return not has_ends and (is_named or (has_key and not options.columns))


class Nodes:
    """It is held in memory. `name` is as the edges have it, with or without a type."""

    def __init__(self, files: Sequence[File], options: ImportOptions) -> None:
        table = pa.concat_tables(
            (piece for file in files for piece in _read(file, options)), promote_options="default"
        )
        self._names = table["name"].combine_chunks()
        self._index = NameIndex(self._names)
        self._columns = {x: table[x].combine_chunks() for x in table.column_names if x != "name"}
        self.has_labels, self.has_types = "label" in self._columns, "type" in self._columns
        self._claims, self._lock = np.full(len(table), -1), threading.Lock()  # by a type, of a row

    def labels(self, entities: pa.Table, types: Sequence[str]) -> pa.Array:
        """Null for one that the table lacks. `types` are the graph's, if they can share names."""
        names = entities["name"].combine_chunks()
        rows = self._index.find(names)
        if types:
            kinds, known = entities["type"].cast(TEXT).combine_chunks(), pa.array(types, TEXT)
            exact = self._index.find(full := qualified(kinds, names))
            if self.has_types:
                exact = np.where(exact < 0, self._typed_index.find(full), exact)
                rows[pc.is_in(self._columns["type"], known).to_numpy(False)[rows]] = -1
            is_bare = (exact < 0) & (rows >= 0)
            self._claim(rows[is_bare], pc.index_in(kinds, known).to_numpy()[is_bare], types)
            rows = np.where(is_bare, rows, exact)
        return self._look_up("label", rows)

    def types(self, names: pa.Array) -> pa.Array:
        return self._look_up("type", self._index.find(names)).fill_null(UNLISTED)

    @cached_property
    def _typed_index(self) -> NameIndex:
        return NameIndex(qualified(self._columns["type"].fill_null(""), self._names))

    def _claim(self, rows: np.ndarray, codes: np.ndarray, types: Sequence[str]) -> None:
        """A row with a bare name may label an entity of only one type."""
        with self._lock:
            self._claims[rows] = np.where(self._claims[rows] < 0, codes, self._claims[rows])
        for at in np.flatnonzero(self._claims[rows] != codes)[:1]:
            name = QUALIFIER + self._names[rows[at]].as_py()
            one, other = sorted(types[code] + name for code in (codes[at], self._claims[rows[at]]))
            raise UserError(
                f"a row of the labels could be {one!r} or {other!r}; write its names so, or give"
                " the table a column named type"
            )

    def _look_up(self, column: str, rows: np.ndarray) -> pa.Array:
        found = self._columns[column].take(pa.array(rows, mask=rows < 0))
        return pc.if_else(pc.equal(found, ""), None, found)


def _read(file: File, options: ImportOptions) -> Iterator[pa.Table]:
    tables = _tables(file, options)
    if (first := next(tables, None)) is None or first.num_columns < 2:
        raise UserError(f"{file.name} needs a column of entities' names, and one of their labels")
    header = first.column_names
    roles = _roles(header)
    if len(roles) < 2:  # there is no header
        roles, is_text = {"name": 0, "label": 1}, file.format(options) == "text"
        if is_text and not _is_key(header[0]):
            yield pa.table({role: pa.array([header[at]], TEXT) for role, at in roles.items()})
    for table in chain([first], tables):
        yield pa.table({role: table[at].cast(TEXT).fill_null("") for role, at in roles.items()})


def _roles(header: list[str]) -> dict[str, int]:
    words = ["type" if name == ":LABEL" else columns.plain(name) for name in header]  # Neo4j's
    keys = [at for at, name in enumerate(header) if _is_key(name)]
    roles = {"name": keys[0]} if keys else {}
    for role, spellings in WORDS.items():
        found = (words.index(x) for x in spellings.split() if x in words)
        free = next((at for at in found if at not in roles.values()), None)
        if role not in roles and (free is not None or role == "name"):
            roles[role] = free or 0
    if "label" not in roles and roles["name"] and words[roles["name"]] == "name":
        roles |= {"name": 0, "label": roles["name"]}
    if "type" in roles and len(header) > 2 and 1 not in roles.values():
        roles.setdefault("label", 1)
    return roles


def _is_key(name: str) -> bool:
    return bool(KEY.fullmatch(name.lower()) or KEY.fullmatch(columns.plain(name)))


def _tables(file: File, options: ImportOptions) -> Iterator[pa.Table]:
    """Pieces of a table. A text file's first row names their columns."""
    with reporting(file.name):
        if file.format(options) in ("parquet", "arrow"):
            yield from map(pa.table, batches_of(file, options))
            return
        blocks, header = file.blocks(options.encoding), None
        if file.format(options) == "jsonl":
            yield from _objects(file.name, (line for block in blocks for line in block.lines()))
            return
        if not (first := next(blocks, None)):
            return
        dialect = dialect_of(first.lines()[:100], ImportOptions(quotes=options.quotes))
        for fields in split(file.name, chain([first], blocks), dialect):
            rows = np.flatnonzero(fields.filled())
            if header is None and len(rows):
                header, rows = fields.row(rows[0]), rows[1:]
            if header:
                yield pa.table([fields.column(at, rows) for at in range(len(header))], names=header)


def _objects(file: str, lines: Iterator[str]) -> Iterator[pa.Table]:
    """JSON Lines, with a column for each key. A list stands for its first value."""
    try:
        rows = [{**DECODER.decode(line)} for line in lines if line.strip()]
    except (ValueError, TypeError, RecursionError) as error:
        raise UserError(f"{file} needs a JSON object on each line ({error})") from error

    def text(value: object) -> str:
        first = next(iter(value), None) if isinstance(value, list) else value
        return "" if first is None else str(first)

    if keys := dict.fromkeys(chain.from_iterable(rows)):
        yield pa.table({key: pa.array([text(x.get(key)) for x in rows], TEXT) for key in keys})
