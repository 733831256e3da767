"""A prepared dataset, opened for reading. docs/formats.md describes the files."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from distkge.support.errors import UserError, summary
from distkge.support.storage import MANIFESTS, Location, PathLike, read_manifest

MANIFEST = MANIFESTS["dataset"]
FALSE_TRIPLES = "false.parquet"
TEXT = pa.large_string()  # of all names: `string` stops at 2 GiB
QUALIFIER = "::"  # between type and name, where names are unique only within a type
SPLITS = ("train", "valid", "test")
NO_EDGES = np.empty((0, 3), np.int32)
LASTING = (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.EACCES, errno.EPERM, errno.EINVAL)


@dataclass(frozen=True)
class Edges:
    triples: np.ndarray  # int32 [n, 3]: head, relation, tail
    weights: np.ndarray | None = None  # float32 [n]

    def __len__(self) -> int:
        return len(self.triples)


@dataclass(frozen=True)
class Cell:
    """One row group of an edge shard, with the id ranges that its edges lie in."""

    file: str
    group: int
    size: int
    heads: range
    tails: range


class Dataset:
    def __init__(self, folder: PathLike | Location) -> None:
        self.folder = Location.of(folder)
        self.manifest = read_manifest(self.folder / MANIFEST, "dataset")
        self.entities: int = self.manifest["entities"]
        self.relations: int = self.manifest["relations"]
        self.sizes: dict[str, int] = {split: self.manifest[split] for split in SPLITS}
        self.weighted: bool = self.manifest["weighted"]
        self.undirected: list[int] = self.manifest.get("undirected", [])  # format 1 has none
        self.fingerprint: str = self.manifest["fingerprint"]
        self._footers: dict[str, pq.FileMetaData] = {}
        self._cells: dict[str, list[Cell]] = {}

    def info(self) -> dict[str, Any]:
        return {"entities": self.entities, "relations": self.relations, **self.sizes}

    def cells(self, split: str) -> list[Cell]:
        if split not in self._cells:
            self._cells[split] = [x for name in self._files(split) for x in self._cells_of(name)]
        return self._cells[split]

    def read(self, cell: Cell) -> Edges:
        with self._parquet(cell.file) as file:
            table = file.read_row_group(cell.group, use_threads=False)
        columns = [table[name].to_numpy() for name in ("head", "relation", "tail")]
        weights = table["weight"].to_numpy() if "weight" in table.column_names else None
        return Edges(np.stack(columns, axis=1), weights)

    def stream(self, split: str) -> Iterator[np.ndarray]:
        """A split's triples, a cell at a time."""
        return (self.read(cell).triples for cell in self.cells(split))

    def triples(self, split: str) -> np.ndarray:
        """A whole split in memory, as int32 [n, 3]."""
        return np.concatenate([NO_EDGES, *self.stream(split)])

    def entity_rows(self, ids: range, columns: list[str] | None = None) -> Iterator[pa.Table]:
        """The names (with types and degrees) of a range of entities, in pieces, in id order."""
        for name, group, held in self._entity_groups():
            first, last = max(held.start, ids.start), min(held.stop, ids.stop)
            if first < last:
                with self._parquet(name) as file:
                    table = file.read_row_group(group, columns)
                yield table.slice(first - held.start, last - first)

    def degrees(self) -> np.ndarray:
        """The ends of train edges at each entity."""
        pieces = self.entity_rows(range(self.entities), ["degree"])
        return np.concatenate([piece["degree"].to_numpy() for piece in pieces])

    @cached_property
    def described_by(self) -> list[str]:
        """`name`, and whichever of `type` and `label` the entities have."""
        names = self._footer(self._files("entities")[0]).schema.names
        return [name for name in ("name", "type", "label") if name in names]

    def entity_rows_at(self, ids: np.ndarray) -> pa.Table:
        """The rows of one or more sorted ids."""
        found = []
        for _, _, held in self._entity_groups():
            first, last = np.searchsorted(ids, [held.start, held.stop])
            if first < last:
                found.append(next(self.entity_rows(held)).take(ids[first:last] - held.start))
        return pa.concat_tables(found)

    def _entity_groups(self) -> Iterator[tuple[str, int, range]]:
        held = range(0)
        for name in self._files("entities"):
            footer = self._footer(name)
            for group in range(footer.num_row_groups):
                held = range(held.stop, held.stop + footer.row_group(group).num_rows)
                yield name, group, held

    @cached_property
    def relation_rows(self) -> pa.Table:
        """The relations' names (with edge counts and types), in id order."""
        with self._parquet("relations.parquet") as file:
            return file.read()

    def table(self, name: str) -> Iterator[pa.Table]:
        """The pieces of an optional file, such as FALSE_TRIPLES; none if there is no such file."""
        for group in range(
            self._footer(name).num_row_groups if name in self.manifest["files"] else 0
        ):
            with self._parquet(name) as file:
                yield file.read_row_group(group)

    def _files(self, folder: str) -> list[str]:
        return sorted(name for name in self.manifest["files"] if name.startswith(f"{folder}/"))

    def _cells_of(self, name: str) -> Iterator[Cell]:
        footer = self._footer(name)
        for index in range(footer.num_row_groups):
            group = footer.row_group(index)
            if group.num_rows:
                heads, tails = group.column(0).statistics, group.column(2).statistics
                spans = range(heads.min, heads.max + 1), range(tails.min, tails.max + 1)
                yield Cell(name, index, group.num_rows, *spans)

    def _footer(self, name: str) -> pq.FileMetaData:
        if name not in self._footers:
            with self._parquet(name) as file:
                self._footers[name] = file.metadata
        return self._footers[name]

    @contextmanager
    def _parquet(self, name: str) -> Iterator[pq.ParquetFile]:
        """Each reader gets a handle of its own, so that threads can read side by side."""
        file = self.folder / name
        try:
            # An object store is asked once for a row group, and for no bytes beyond it.
            remote = {"cache_type": "none", "size": self.manifest["files"][name]["bytes"]}
            source = pa.OSFile(file.path) if file.is_local else file.open(**remote)
            with source:
                yield pq.ParquetFile(
                    source,
                    metadata=self._footers.get(name),
                    pre_buffer=not file.is_local,
                    page_checksum_verification=True,
                )
        except (OSError, pa.ArrowException) as error:
            cause = summary(error)
            is_network = isinstance(error, ConnectionError | TimeoutError)
            if is_network or getattr(error, "errno", None) not in (None, *LASTING):  # it may pass
                raise OSError(f"cannot read {file}: {cause}") from error
            raise UserError(
                f"{file} is missing or damaged ({cause}); prepare the dataset again"
            ) from error


def qualified(types: Any, names: Any) -> Any:
    """Arrow's TYPE::NAME, from columns of the two."""
    parts = types.cast(TEXT), names.cast(TEXT), pa.scalar(QUALIFIER, TEXT)
    return pc.binary_join_element_wise(*parts)


def find_dataset(data: Any) -> Dataset | None:
    """The dataset that `data` is or points to; None for raw input."""
    if isinstance(data, Dataset):
        return data
    if not isinstance(data, str | os.PathLike):
        return None
    folder = Location.of(data)
    is_dataset = not folder.fs.isfile(folder.path) and (folder / MANIFEST).exists()
    return Dataset(folder) if is_dataset else None
