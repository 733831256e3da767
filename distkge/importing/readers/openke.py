"""OpenKE folders: lists of names with ids, and triples of ids in the order head, tail, relation."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distkge.data.dataset import SPLITS, TEXT
from distkge.importing.options import ImportOptions
from distkge.importing.readers.fields import Dialect, split
from distkge.importing.readers.files import File, TextBlock
from distkge.importing.readers.rows import Fault, Part, TextRows, mask
from distkge.importing.tally import Tally
from distkge.support.errors import UserError

ID = r"^[0-9]{1,18}$"


@dataclass(eq=False)
class IdList:
    """One of the lists, read when first needed and kept for all three splits."""

    file: File
    _by_id: tuple[np.ndarray, pa.Array] | None = field(default=None, repr=False)

    def look_up(self, ids: pa.Array, encoding: str) -> tuple[pa.Array, Fault]:
        self._by_id = self._by_id or self._read(encoding)
        known, names = self._by_id
        numeric = pc.match_substring_regex(ids, ID)
        numbers = pc.if_else(numeric, ids, None).cast(pa.int64()).fill_null(-1).to_numpy()
        at = np.minimum(np.searchsorted(known, numbers), len(known) - 1)
        return names.take(at), (
            known[at] != numbers,
            lambda row: f"{self.file.name} has no id {ids[row].as_py()!r:.30}",
        )

    def _read(self, encoding: str) -> tuple[np.ndarray, pa.Array]:
        pieces = []
        for block in _counted(self.file, encoding):
            lines = pc.ascii_trim_whitespace(pa.array(block.lines(), TEXT))
            found = pc.extract_regex(lines, r"^(?P<name>.*?)[ \t]+(?P<id>[0-9]{1,18})$")
            bad = mask(found.is_null()) & mask(pc.not_equal(lines, ""))
            if bad.any():
                line = block.first + bad.argmax()
                raise UserError(f"{self.file.name}, line {line}: expected a name and its id")
            pieces.append(found.drop_null())
        if not sum(map(len, pieces)):
            raise UserError(f"{self.file.name} lists no names")
        names, ids = pa.concat_arrays(pieces).flatten()
        ids = ids.cast(pa.int64()).to_numpy()
        order = np.argsort(ids)
        if not np.diff(ids[order]).all() or len(names.unique()) < len(names):
            raise UserError(f"{self.file.name} lists a name or an id twice; make each unique")
        return ids[order], names.take(order)


@dataclass(frozen=True, eq=False)
class OpenKEFile:
    file: File
    entities: IdList
    relations: IdList

    @classmethod
    def splits(cls, files: dict[str, File]) -> dict[str, list[Part]]:
        for name in {"entity2id.txt", "relation2id.txt"} - files.keys():
            raise UserError(f"{files['train2id.txt'].name} is in OpenKE's format: it needs {name}")
        lists = IdList(files["entity2id.txt"]), IdList(files["relation2id.txt"])
        found = {split: files.get(f"{split}2id.txt") for split in SPLITS}
        return {split: [cls(file, *lists)] for split, file in found.items() if file}

    @property
    def name(self) -> str:
        return self.file.name

    def content(self) -> Iterator[bytes]:
        for file in (self.file, self.entities.file, self.relations.file):
            yield from file.content()


def read_openke(part: OpenKEFile, options: ImportOptions, tally: Tally) -> Iterator[TextRows]:
    blocks = _counted(part.file, options.encoding, tally)
    spaced = (TextBlock(block.data.replace(b"\t", b" "), block.first) for block in blocks)
    for fields in split(part.name, spaced, Dialect(" ", quotes="no")):
        rows = np.flatnonzero(fields.widths)
        tally.skip("blank", len(fields.lines) - len(rows))
        columns = {}
        faults: list[Fault] = [(fields.widths[rows] != 3, lambda _: "expected three ids")]
        lists = {"head": part.entities, "tail": part.entities, "relation": part.relations}
        for at, (role, names) in enumerate(lists.items()):
            columns[role], fault = names.look_up(fields.column(at, rows), options.encoding)
            faults.append(fault)
        yield TextRows(columns, fields.lines[rows], faults=faults)


def _counted(file: File, encoding: str, tally: Tally | None = None) -> Iterator[TextBlock]:
    """The lines after the first, which is their count and shows whether the file is whole."""
    stated, found = None, 0
    for block in file.blocks(encoding):
        first, _, rest = block.data.partition(b"\n")
        if block.first == 1 and first.strip().isdigit() and len(first) < 20:
            stated, block = int(first), TextBlock(rest, 2)
            if tally:
                tally.skip("header or title")
        found += sum(1 for line in block.data.split(b"\n") if line.strip())
        yield block
    if stated not in (None, found):
        raise UserError(f"{file.name}, line 1: it counts {stated} lines, but {found} follow it")
