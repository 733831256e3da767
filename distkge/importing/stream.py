"""All the true triples of an input, as batches of one schema, with their splits."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distkge.data.dataset import QUALIFIER, SPLITS, TEXT
from distkge.importing.nodes import Nodes
from distkge.importing.ogb import Candidates, OGBTable
from distkge.importing.options import ImportOptions
from distkge.importing.pipeline.splitting import MENTION
from distkge.importing.readers import read
from distkge.importing.readers.rows import TRIPLE, TYPE_MARK, constant
from distkge.importing.sources import Parts
from distkge.importing.tally import Tally
from distkge.support.console import progress
from distkge.support.errors import UserError


class Stream:
    """The first batch settles whether the graph has weights, and types from its columns."""

    def __init__(
        self, parts: Parts, options: ImportOptions, tally: Tally, nodes: Nodes | None
    ) -> None:
        self._parts, self._options, self._tally, self.nodes = parts, options, tally, nodes
        self._first: pa.RecordBatch | None = None
        self.false: list[pa.RecordBatch] = []  # head, relation, tail and split, by name
        self.candidates: dict[str, Candidates] = {
            split: part.candidates
            for split in SPLITS
            for part in parts.get(split, [])
            if isinstance(part, OGBTable) and part.candidates
        }

    @property
    def is_weighted(self) -> bool:
        return self._options.duplicates == "sum" or self._has("weight")

    @property
    def is_qualified(self) -> bool:
        """Whether a name is unique only within its type."""
        return self._has("head_type") and not self._options.type_separator

    def batches(self) -> Iterator[pa.RecordBatch]:
        options, tally = self._options, self._tally
        with progress("Reading", None, "triples") as advance:
            for split, parts in ((x, self._parts[x]) for x in SPLITS if x in self._parts):
                found = 0
                for part in parts:
                    for batch in read(part, options, tally):
                        advance(len(batch))
                        if len(batch := self._true(batch, split)):
                            found += len(batch)
                            last = self._uniform(batch, SPLITS.index(split), part.name)
                            yield last
                if not found:
                    first, more = parts[0].name, len(parts) - 1
                    where = f"{first} and {more} more files have" if more else f"{first} has"
                    cause = tally.equation(0) if tally.read and split == "train" else "it is empty"
                    raise UserError(f"{where} no edges for the {split} split: {cause}")
        if options.truth_column not in (None, "none") and not tally.has_truth:
            raise UserError(f"--truth-column: no file has a column {options.truth_column!r}")
        for candidates in self.candidates.values():
            yield _mentions(candidates, last)

    def _has(self, column: str) -> bool:
        return self._first is not None and column in self._first.schema.names

    def _true(self, batch: pa.RecordBatch, split: str) -> pa.RecordBatch:
        if "false" not in batch.schema.names:
            return batch
        false = batch.filter(batch["false"])
        self._tally.drop("false, and kept apart", len(false))
        names = {role: false[role] for role in TRIPLE} | {"split": constant(split, len(false))}
        for side in ("head", "tail") if "head_type" in false.schema.names else ():
            joint = (
                (f"^[^{TYPE_MARK}]*{TYPE_MARK}", "")
                if self._options.type_separator
                else (TYPE_MARK, QUALIFIER)
            )
            names[side] = pc.replace_substring_regex(false[side], *joint, max_replacements=1)
        self.false += [pa.record_batch(names)] * bool(len(false))
        return batch.filter(pc.invert(batch["false"])).drop_columns("false")

    def _uniform(self, batch: pa.RecordBatch, split: int, file: str) -> pa.RecordBatch:
        self._first = batch[:0] if self._first is None else self._first
        columns = dict(zip(batch.schema.names, batch.columns, strict=True))
        if ("head_type" in columns) != self._has("head_type"):
            raise UserError(
                f"{file} and the file before it differ in having type columns; add them to both,"
                " or ignore them with --entity-types same"
            )
        if self.nodes and self.nodes.has_types and "head_type" not in columns:
            for side in "head", "tail":
                kinds = columns[f"{side}_type"] = self.nodes.types(columns[side])
                mark = pa.scalar(TYPE_MARK, TEXT)
                columns[side] = pc.binary_join_element_wise(kinds, columns[side], mark)
        if self.is_weighted:
            columns.setdefault("weight", pa.array(np.ones(len(batch), np.float32)))
        elif columns.pop("weight", None) is not None:
            self._tally.note(f"The weights of {file} are ignored, as the first file has none.")
        columns["split"] = pa.array(np.full(len(batch), split, "i1"))
        return pa.record_batch(dict(sorted(columns.items())))


def _mentions(candidates: Candidates, like: pa.RecordBatch) -> pa.RecordBatch:
    """Rows that make an entity of each candidate, which may have no edge."""
    used = np.zeros(len(candidates.names), bool)
    for nodes in candidates.sides.values():
        used[nodes] = True
    names = candidates.names.filter(used)
    columns = {x: pa.repeat(like[x][0], len(names)) for x in like.schema.names}
    columns |= {"head": names, "tail": names, "split": pa.array(np.full(len(names), MENTION, "i1"))}
    return pa.record_batch(columns)
