"""From names to ids and back, a piece of the dataset at a time."""

import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distkge.data.dataset import QUALIFIER, Dataset
from distkge.support.declare import suggestion
from distkge.support.errors import UserError

TEXT = pa.large_string()
MOST_CLOSE = 20_000  # names that are compared with an unknown one


def labels(rows: pa.Table, dataset: Dataset) -> pa.ChunkedArray:
    """What identifies each entity: its name, or TYPE::NAME on a graph with type columns."""
    if not dataset.manifest["qualified"]:
        return rows["name"]
    parts = rows["type"].cast(TEXT), rows["name"], pa.scalar(QUALIFIER, TEXT)
    return pc.binary_join_element_wise(*parts)


def text_array(names: Iterable[object]) -> pa.Array:
    """Integers stand for their digits, as they do in an import."""
    return names if isinstance(names, pa.Array) else pa.array(list(map(str, names)), TEXT)


def _hint(name: str, known: list[str]) -> str:
    """Names that are spelt much like this one, or else that contain it."""
    partly = [one for one in known if name.lower() in one.lower()]
    return suggestion(name, known[:MOST_CLOSE]) or suggestion(name, partly[:MOST_CLOSE], 0)


def _found(
    names: Sequence[str],
    find: Callable[[pa.Array], np.ndarray],
    required: str | bool,
    close: Callable[[str], list[str]],
) -> np.ndarray:
    """Ids by the exact name, or else by its other Unicode form. `required` says what they name."""
    wanted = text_array(names)
    ids = find(wanted)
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
    def __init__(self, dataset: Dataset) -> None:
        self._dataset = dataset
        self.relations: list[str] = dataset.relation_rows["name"].to_pylist()

    def entity_ids(self, names: Sequence[str], required: bool = True) -> np.ndarray:
        """-1 for an unknown name, unless they are required. A unique name needs no type."""
        return _found(names, self._entity_ids, required and "entity", self._close)

    def relation_ids(self, names: Sequence[str], required: bool = True) -> np.ndarray:
        return _found(names, self._relation_ids, required and "relation", lambda _: self.relations)

    def _entity_ids(self, names: pa.Array) -> np.ndarray:
        wanted = names.dictionary_encode()
        ids, matches = np.full(len(wanted.dictionary), -1), np.zeros(len(wanted.dictionary), int)
        bare = ids.copy()
        for start, rows in self._pieces():
            forms = (labels(rows, self._dataset), ids), (rows["name"], bare)
            for column, found in forms[: 1 + self._dataset.manifest["qualified"]]:
                places = pc.index_in(column, wanted.dictionary).fill_null(-1).to_numpy()
                hits = np.flatnonzero(places >= 0)
                found[places[hits]] = start + hits
                np.add.at(matches, places[hits], found is bare)
        for place in np.flatnonzero((ids < 0) & (matches > 1))[:1]:
            name, example = wanted.dictionary[place].as_py(), self.entities(bare[[place]])[0]
            raise UserError(f"{name!r} has several types; name one, as in {example!r}")
        return np.where(ids < 0, bare, ids)[wanted.indices.to_numpy()]

    def _relation_ids(self, names: pa.Array) -> np.ndarray:
        ids = pc.index_in(names, pa.array(self.relations, TEXT))
        return ids.fill_null(-1).to_numpy().astype(np.int64)

    def entities(self, ids: np.ndarray) -> list[str]:
        if not len(ids):
            return []
        wanted, places = np.unique(ids, return_inverse=True)
        return labels(self._dataset.entity_rows_at(wanted), self._dataset).take(places).to_pylist()

    def _pieces(self) -> Iterator[tuple[int, pa.Table]]:
        start, columns = 0, ["name", "type"][: 1 + self._dataset.manifest["qualified"]]
        for rows in self._dataset.entity_rows(range(self._dataset.entities), columns):
            yield start, rows
            start += len(rows)

    def _close(self, name: str) -> list[str]:
        """Names worth comparing: on a large graph, those that share one half with this one."""
        halves, found = (name[: len(name) // 2 + 1], name[len(name) // 2 :]), []
        for _, rows in self._pieces():
            names = labels(rows, self._dataset)
            if self._dataset.entities > MOST_CLOSE:
                tests = (pc.match_substring(names, half, ignore_case=True) for half in halves)
                names = names.filter(sum(test.to_numpy() for test in tests) > 0)
            found += names.to_pylist()
            if len(found) > MOST_CLOSE:
                break
        return found
