"""Writes a dataset folder piece by piece. docs/formats.md describes the files.

writer = DatasetWriter(folder, entities=1000)
grid = Grid.fitting(entities=1000, edges=50_000)
writer.edges("train", (edges_of(cell) for cell in range(grid.cells)))
writer.entities([pa.table({"name": ..., "degree": ...})])
dataset = writer.finish(pa.table({"name": ..., "edges": ...}), input="what it was made from")
"""

import hashlib
import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from distkge.data.dataset import MANIFEST, SPLITS, TEXT, Dataset, Edges
from distkge.data.hashing import string_buffers
from distkge.support.storage import Location, write_manifest

MAX_ENTITIES = 2**31 - 2
MAX_RELATIONS = 1_000_000
CELL_EDGES = 1 << 16  # the mean cell holds between a quarter of this and all of it
GROUP_EDGES = 1 << 18
GROUP_NAMES = 1 << 16
FILE_ROWS = 1 << 25
# Plain and uncompressed: training decodes the shards every epoch.
EDGE_ENCODING = {"compression": "none", "use_dictionary": False}
NAME_ENCODING = {"compression": "snappy", "use_dictionary": ["type"], "write_statistics": False}


@dataclass(frozen=True)
class Grid:
    """Cuts the (head, tail) square into side x side cells, numbered row by row."""

    entities: int
    side: int

    @classmethod
    def fitting(cls, entities: int, edges: int) -> "Grid":
        side = 1
        while edges > CELL_EDGES * side * side:
            side *= 2
        return cls(entities, side)

    @property
    def cells(self) -> int:
        return self.side * self.side

    def stripe(self, index: int) -> range:
        return range(self.entities * index // self.side, self.entities * (index + 1) // self.side)

    def cell_of(self, heads: np.ndarray, tails: np.ndarray) -> np.ndarray:
        return self.stripe_of(heads) * self.side + self.stripe_of(tails)

    def stripe_of(self, ids: np.ndarray) -> np.ndarray:
        return (ids.astype(np.int64) * self.side + (self.side - 1)) // self.entities


class DatasetWriter:
    """Fills a folder that the caller has claimed. It is a dataset only after `finish`."""

    def __init__(self, folder: Location, entities: int, weighted: bool = False) -> None:
        self.folder = folder
        self.entity_count = entities
        self.weighted = weighted
        self._sizes = dict.fromkeys(SPLITS, 0)
        self._files: dict[str, Any] = {}
        self._digests: dict[str, Any] = {}

    def edges(self, split: str, cells: Iterable[Edges]) -> None:
        """Write a split from the edges of each grid cell. A split left out is empty."""
        names = ["head", "relation", "tail"]
        fields = [pa.field(name, pa.int32(), nullable=False) for name in names]
        schema = pa.schema(fields + [pa.field("weight", pa.float32(), False)] * self.weighted)

        def groups() -> Iterator[pa.Table]:
            for cell in cells:
                columns = [*cell.triples.T, *[cell.weights] * self.weighted]
                table = pa.table(columns, schema=schema)
                yield from (table.slice(at, GROUP_EDGES) for at in range(0, len(cell), GROUP_EDGES))

        self._sizes[split] = self._write_parts(split, groups(), EDGE_ENCODING)

    def entities(self, pieces: Iterable[pa.Table]) -> None:
        """Write `name`, `degree` and, if typed, `type`, given in id order in pieces of any size."""
        groups = (_with_large_names(group) for group in _regrouped(pieces, GROUP_NAMES))
        written = self._write_parts("entities", groups, NAME_ENCODING)
        if written != self.entity_count:
            raise ValueError(f"{written} names were given for {self.entity_count} entities")

    def table(self, name: str, pieces: Iterator[pa.Table]) -> None:
        """Write a file that only evaluation reads."""
        self._write_file(name, pieces, {"compression": "snappy"})

    def finish(
        self,
        relations: pa.Table,
        *,
        input: str,
        types: Sequence[str] = (),
        qualified: bool = False,
        target_relations: Sequence[int] = (),
        undirected: Sequence[int] = (),
        options: dict[str, Any] | None = None,
        counts: dict[str, Any] | None = None,
        extends: str | None = None,
    ) -> Dataset:
        """Write the relations (`name`, `edges`, and their types), then the manifest."""
        self._write_file("relations.parquet", iter([_with_large_names(relations)]), NAME_ENCODING)
        digests = {name: digest.hexdigest() for name, digest in sorted(self._digests.items())}
        content = json.dumps([digests, relations.to_pydict(), list(target_relations)])
        manifest = {
            "entities": self.entity_count,
            "relations": len(relations),
            **self._sizes,
            "weighted": self.weighted,
            "types": list(types),
            "qualified": qualified,
            "target_relations": list(target_relations),
            "undirected": list(undirected),
            "fingerprint": hashlib.sha256(content.encode()).hexdigest(),
            "input": input,
            **({"extends": extends} if extends else {}),
            "options": options or {},
            "import": counts or {},
            "files": dict(sorted(self._files.items())),
        }
        write_manifest(self.folder / MANIFEST, "dataset", manifest)
        return Dataset(self.folder)

    def _write_parts(self, folder: str, groups: Iterator[pa.Table], encoding: dict) -> int:
        rows = 0

        def of_one_file(first: pa.Table) -> Iterator[pa.Table]:
            nonlocal rows
            end = rows + FILE_ROWS
            for group in itertools.chain([first], groups):
                self._digest(folder, group)
                rows += len(group)
                yield group
                if rows >= end:
                    return

        for index, first in enumerate(groups):
            self._write_file(f"{folder}/part-{index:05}.parquet", of_one_file(first), encoding)
        return rows

    def _write_file(self, name: str, groups: Iterator[pa.Table], encoding: dict) -> None:
        file, first = self.folder / name, next(groups)
        with (
            file.create() as sink,
            pq.ParquetWriter(sink, first.schema, write_page_checksum=True, **encoding) as writer,
        ):
            for group in itertools.chain([first], groups):
                writer.write_table(group)
        self._files[name] = file.describe()

    def _digest(self, folder: str, group: pa.Table) -> None:
        """The fingerprint is of the values, so that a new Parquet library does not change it."""
        digest = self._digests.setdefault(folder, hashlib.sha256())
        for column in group.columns:
            values = column.combine_chunks()
            if pa.types.is_primitive(values.type):
                digest.update(values.to_numpy())
            else:
                offsets, text = string_buffers(values.cast(TEXT).fill_null(""))
                digest.update(np.diff(offsets))
                digest.update(text)


def _with_large_names(table: pa.Table) -> pa.Table:
    index = table.column_names.index("name")
    return table.set_column(index, "name", table["name"].cast(TEXT))


def _regrouped(pieces: Iterable[pa.Table], rows: int) -> Iterator[pa.Table]:
    rest: list[pa.Table] = []
    for piece in pieces:
        table = pa.concat_tables([*rest, piece])
        whole = len(table) - len(table) % rows
        yield from (table.slice(at, rows).combine_chunks() for at in range(0, whole, rows))
        rest = [table.slice(whole)] if whole < len(table) else []
    yield from (table.combine_chunks() for table in rest)
