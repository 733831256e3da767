"""From names to ids and back, a piece of the dataset at a time."""

import copy
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import count
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distkge.data.dataset import QUALIFIER, TEXT, Dataset, qualified
from distkge.support.declare import suggestion
from distkge.support.errors import UserError

if TYPE_CHECKING:
    from distkge.importing.nodes import Nodes

NAME_BYTES = 300  # of an entity whose name, type and label are kept
MOST_CLOSE = 20_000  # names that are compared with an unknown one


def full_names(rows: pa.Table, dataset: Dataset) -> pa.ChunkedArray:
    """What identifies each entity: its name, or TYPE::NAME on a graph with type columns."""
    return qualified(rows["type"], rows["name"]) if dataset.manifest["qualified"] else rows["name"]


def text_array(names: Iterable[object]) -> pa.Array:
    """Integers stand for their digits, as they do in an import."""
    return names if isinstance(names, pa.Array) else pa.array(list(map(str, names)), TEXT)


def _hint(name: str, known: list[str]) -> str:
    """Names that are spelt much like this one, or else that contain it."""
    partly = [one for one in known if name.lower() in one.lower()]
    return suggestion(name, known[:MOST_CLOSE]) or suggestion(name, partly[:MOST_CLOSE], 0)


def _found(
    names: Sequence[str],
    at_hand: dict[str, int],
    find: Callable[[pa.Array], np.ndarray],
    required: str | bool,
    close: Callable[[str], list[str]],
) -> np.ndarray:
    """Ids by the exact name, or else by its other Unicode form. `required` says what they name."""
    listed = names.to_pylist() if at_hand and isinstance(names, pa.Array) else names
    found = [at_hand.get(str(name), -1) for name in listed] if at_hand else [-1] * len(names)
    ids = np.array(found, np.int64)
    if -1 not in found:
        return ids
    wanted = text_array(names)
    ids[ids < 0] = find(wanted.filter(ids < 0))
    for form in "NFC", "NFD":
        missing = np.flatnonzero(ids < 0)
        others = [unicodedata.normalize(form, name) for name in wanted.take(missing).to_pylist()]
        if others != wanted.take(missing).to_pylist():
            ids[missing] = find(pa.array(others, TEXT))
    if required and (ids < 0).any():
        name = wanted[int(ids.argmin())].as_py()
        raise UserError(f"there is no {required} {name!r}{_hint(name, close(name))}")
    return ids


class Names:
    """`labels` stand in for the dataset's own. Entities that were added follow the dataset's."""

    def __init__(self, dataset: Dataset, labels: "Nodes | None" = None) -> None:
        self._dataset, self._labels = dataset, labels
        self.relations: list[str] = dataset.relation_rows["name"].to_pylist()
        self._relation_ids = {name: at for at, name in enumerate(self.relations)}
        self._added: list[dict[str, Any]] = []
        self._ids: dict[str, int] = {}  # of the added; and once they are kept, of all
        self._kept: dict[str, list[Any]] | None = None
        if labels and dataset.manifest["qualified"]:  # refuses a label that two types could have
            for rows in dataset.entity_rows(range(dataset.entities), dataset.described_by):
                self._described(rows)

    @property
    def is_described(self) -> bool:
        return len(self._dataset.described_by) > 1 or self._labels is not None

    def keep(self) -> None:
        """Hold all names in memory."""
        if self._kept is None:
            rows = self._dataset.entity_rows(
                range(self._dataset.entities), self._dataset.described_by
            )
            kept = self._described(pa.concat_tables(rows)).to_pydict()
            self._ids = dict(zip(kept["name"], count(), strict=False)) | self._ids
            self._kept = kept

    def extended(self, names: list[str], types: list[str]) -> "Names":
        other, first = copy.copy(self), self._dataset.entities + len(self._added)
        rows = [
            {"name": name} | ({"type": types[at]} if types else {}) for at, name in enumerate(names)
        ]
        other._added = self._added + rows
        other._ids = self._ids | dict(zip(names, count(first), strict=False))
        return other

    def entity_ids(self, names: Sequence[str], required: bool = True) -> np.ndarray:
        """-1 for an unknown name, unless they are required. A unique name needs no type."""
        return _found(names, self._ids, self._entity_ids, required and "entity", self._close)

    def relation_ids(self, names: Sequence[str], required: bool = True) -> np.ndarray:
        def find(wanted: pa.Array) -> np.ndarray:
            return (
                pc.index_in(wanted, pa.array(self.relations, TEXT))
                .fill_null(-1)
                .to_numpy()
                .astype(int)
            )

        return _found(
            names, self._relation_ids, find, required and "relation", lambda _: self.relations
        )

    def describe(self, ids: np.ndarray) -> list[dict[str, Any]]:
        """Each entity's `name`, and its `type` and `label` if the graph has those."""
        first, kept = self._dataset.entities, self._kept
        own = ids[ids < first]
        if kept is not None:
            rows = [{key: column[one] for key, column in kept.items()} for one in own.tolist()]
        elif len(own):
            wanted, places = np.unique(own, return_inverse=True)
            rows = self._described(self._dataset.entity_rows_at(wanted)).take(places).to_pylist()
        else:
            rows = []
        found = iter(rows)
        return [next(found) if one < first else self._added[one - first] for one in ids.tolist()]

    def entities(self, ids: np.ndarray) -> list[str]:
        return [row["name"] for row in self.describe(ids)]

    def table(self) -> pa.Table:
        """All entities, in the order of their ids, with their degrees."""
        pieces = self._dataset.entity_rows(range(self._dataset.entities))
        tables = [self._described(rows).append_column("degree", rows["degree"]) for rows in pieces]
        added = [pa.Table.from_pylist(self._added, tables[0].schema)] * bool(self._added)
        return pa.concat_tables([*tables, *added])

    def _described(self, rows: pa.Table) -> pa.Table:
        columns = {name: rows[name] for name in self._dataset.described_by}
        if self._labels and self._labels.has_labels:
            manifest = self._dataset.manifest
            columns["label"] = self._labels.labels(rows, manifest["types"] * manifest["qualified"])
        return pa.table(columns | {"name": full_names(rows, self._dataset)})

    def _entity_ids(self, names: pa.Array) -> np.ndarray:
        wanted = names.dictionary_encode()
        ids, matches = np.full(len(wanted.dictionary), -1), np.zeros(len(wanted.dictionary), int)
        bare = ids.copy()
        for start, rows in self._pieces():
            forms = (full_names(rows, self._dataset), ids), (rows["name"], bare)
            for column, found in forms[: 1 + self._dataset.manifest["qualified"]]:
                places = pc.index_in(column, wanted.dictionary).fill_null(-1).to_numpy()
                hits = np.flatnonzero(places >= 0)
                found[places[hits]] = start + hits
                np.add.at(matches, places[hits], found is bare)
        for place in np.flatnonzero((ids < 0) & (matches > 1))[:1]:
            name, example = wanted.dictionary[place].as_py(), self.entities(bare[[place]])[0]
            raise UserError(f"{name!r} has several types; name one, as in {example!r}")
        return np.where(ids < 0, bare, ids)[wanted.indices.to_numpy()]

    def _pieces(self) -> Iterator[tuple[int, pa.Table]]:
        start, columns = 0, ["name", "type"][: 1 + self._dataset.manifest["qualified"]]
        for rows in self._dataset.entity_rows(range(self._dataset.entities), columns):
            yield start, rows
            start += len(rows)
        if self._added and "type" in columns:
            bare = [
                {**x, "name": x["name"].removeprefix(x["type"] + QUALIFIER)} for x in self._added
            ]
            yield start, pa.Table.from_pylist(bare, rows.schema)

    def _close(self, name: str) -> list[str]:
        """Names worth comparing: on a large graph, those that share one half with this one."""
        halves, found = (name[: len(name) // 2 + 1], name[len(name) // 2 :]), []
        for _, rows in self._pieces():
            names = full_names(rows, self._dataset)
            if self._dataset.entities > MOST_CLOSE:
                tests = (pc.match_substring(names, half, ignore_case=True) for half in halves)
                names = names.filter(sum(test.to_numpy() for test in tests) > 0)
            found += names.to_pylist()
            if len(found) > MOST_CLOSE:
                break
        return found
